"""Tokens, and what their holders lend to OAuth clients and browsers."""
