"""Subscriptions, the fan-out and inboxes."""
