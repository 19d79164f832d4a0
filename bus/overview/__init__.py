"""Reads across capabilities: bootstrap, the fleet, history and health."""
