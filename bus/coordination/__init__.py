"""Who does what: claims, work, handoffs and presence."""
