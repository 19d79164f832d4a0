"""Reaching Redis: settings, topologies, round trips, typed replies and the embedded store."""
