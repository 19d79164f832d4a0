"""Archiving on a small scale, so that a few dozen events cross every boundary."""

from acmi_bus.bus.custody import index_edits, replay, trimming
from acmi_bus.bus.custody.workspace import unreported

KEPT = 6


def scale_down(monkeypatch):
    for name, value in {"KEPT": KEPT, "_MEMBERS_PER_STEP": 5}.items():
        monkeypatch.setattr(trimming, name, value)
    monkeypatch.setattr(index_edits, "CHUNK_ROWS", 8)
    monkeypatch.setattr(replay, "_EVENTS_BETWEEN_TRIMS", 1)


async def trim(bus, through=2**40):
    """Only the timelines' part of an archive, up to a position."""
    return await trimming.trim_timelines(bus.custody._engine, through, unreported)
