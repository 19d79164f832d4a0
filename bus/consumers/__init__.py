"""Delivering the log to other code: consumers, webhooks and the state of the Notion mirror."""
