"""One holder at a time for a name or a path."""
