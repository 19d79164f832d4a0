"""A store that a fleet has worked in, where every kind of thing grows with the log.

Its texts and paths are those of the installed packages: the lines of their READMEs, and their files.
No other benchmark uses them.
"""

import asyncio
import random
from collections.abc import Awaitable, Iterator
from functools import cache
from importlib.metadata import distributions
from itertools import batched
from typing import Any

from acmi_bus.bus import Bus, Settings

AGENT, PERSON, PROJECT = "agent0", "ada", "shop"
LARGE = "A line of a build log, with paths/and/numbers 12345. " * 1_900
LESSON = "The invoice exporter times out when a customer has more than {} open orders"

_PROJECTS = (PROJECT, "blog", "infra", "app", "docs")
_AGENTS, _THREADS = 50, 4
_ROUND_EVENTS = 500


@cache
def lines() -> list[str]:
    readmes = (str(package.metadata.get("Description", "")) for package in distributions())
    found = {" ".join(line.split()) for readme in readmes for line in readme.splitlines()}
    return sorted(line for line in found if line.count(" ") >= 7 and line.isprintable() and "@" not in line)


@cache
def paths() -> list[str]:
    files = (file for package in distributions() for file in package.files or ())
    found = sorted({str(file) for file in files if file.suffix == ".py" and ".." not in file.parts})
    random.Random(1).shuffle(found)
    return found


def text(number: int) -> str:
    """Two lines, so that few texts are the same."""
    return " ".join(line[:200] for line in random.Random(number).sample(lines(), 2))


async def fill(settings: Settings, events: int) -> None:
    async with Bus.connect(settings=settings) as bus:
        await _landmarks(bus.in_project("*"))
        for number in range(events // _ROUND_EVENTS):
            home = bus.in_project(_PROJECTS[number % len(_PROJECTS)])
            window = await home.windows.open(f"host{number // 100}")
            author = await home.as_window(window.name)
            await _work(author, number)
            for calls in batched(_talk(author, number), 250, strict=False):
                await asyncio.gather(*calls)
            await author.windows.close(window.lease)
            holder = f"agent{1 + number % _AGENTS}"
            await home.claims.acquire(f"path:{paths()[number]}", agent=holder, ttl_s=3_600)
        await bus.search("absent")  # which builds the index, as `search` measures


async def _landmarks(bus: Bus) -> None:
    """What the features name."""
    for thread, subscribers in (("few", 3), ("many", 1_000), ("t0", 1), ("t1", 1)):
        await bus.batch(*[bus.subscriptions.add(f"agent{number}", thread) for number in range(subscribers)])
    author = bus.as_agent("agent1")
    for number in range(20):
        parent = f"c{number - 1}" if number else None
        await author.timeline.append(
            "thread:chain", summary=text(number), correlation_id=f"c{number}", parent_correlation_id=parent
        )
        await author.timeline.append("thread:large", summary=LARGE)
        await author.signals.set("project:site", "build", number)
    await author.timeline.append("thread:t0", summary="The canary in Trondheim has been rolled back")
    await author.memory.store(LESSON.format("a hundred"))


async def _work(author: Bus, number: int) -> None:
    """Ten items in a row, of which two stay open, and ten memories."""
    numbers = range(number * 10, number * 10 + 10)
    await author.work.plan(
        [
            {"id": f"w{n}", "title": text(n), "priority": n % 5, "depends_on": [f"w{n - 1}"][: n % 10]}
            for n in numbers
        ]
    )
    await asyncio.gather(*(author.work.update(f"w{n}", status="done", result=text(-n)) for n in numbers[:8]))
    await author.memory.store_many([{"content": text(n)} for n in numbers])


def _talk(author: Bus, number: int) -> Iterator[Awaitable[Any]]:
    """Posts, of which a few are mail, decisions, and requests that stay open."""
    kinds: list[dict[str, Any]] = [
        {"kind": "hitl-required", "choices": ["Yes", "No"]},
        {"kind": "handoff", "to": [f"agent{number % _AGENTS}"]},
        *[{"kind": "decision"}] * 2,
        *[{"to": [f"user:{PERSON}"]}] * 3,
        *[{"to": [AGENT]}] * 3,
        *[{}] * (_ROUND_EVENTS - 50),
    ]
    for n, fields in enumerate(kinds, number * _ROUND_EVENTS):
        yield author.timeline.append(f"thread:t{n % _THREADS}", summary=text(n), **fields)
