"""Adaptive memory."""
