"""An archiver of a fault run, as a process. It archives again and again, and once more after SIGTERM."""

import asyncio
import random
import signal
import sys

import pytest
from faults.client import FAILED, Diary

from acmi_bus.bus import Bus
from acmi_bus.bus.core import segments
from acmi_bus.bus.custody import index_edits, trimming, workspace


def scale_down(monkeypatch):
    """So that a run of a few seconds crosses every boundary."""
    monkeypatch.setattr(trimming, "KEPT", 100)
    monkeypatch.setattr(index_edits, "CHUNK_ROWS", 200)
    monkeypatch.setattr(segments, "_SEGMENT_BLOCKS", 4)


async def main(name, life, seed, diary_path, *options):
    if "small" in options:
        scale_down(pytest.MonkeyPatch())
        workspace._LOCK_MS = 1_000
    diary, dice, stopping = Diary(diary_path), random.Random(f"{seed} {name} {life}"), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    async with Bus.connect() as bus:

        def archive(span):
            return diary.call("archive", bus.custody.archive(older_than=span), lambda done: done.through)

        while not stopping.is_set():
            await archive(dice.choice(("0s", "0s", "1s")))
            await asyncio.sleep(dice.uniform(0, 0.5))
        while await archive("0s") is FAILED:
            pass


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
