"""Scrapes and console pages as the log grows"""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import httpx

from acmi_bus.bus import Bus, Settings
from benchmarks.harness import Report, medians, ms, volatile_redis
from tests.support.service import serving

_AGENTS, _THREADS, _MEMORIES = 50, 20, 200
_SMALL = 10_000
_PATHS = {
    "Scrape": "/metrics",
    "Console, waiting for the log": "/console/api/pulse",
    "Console overview": "/console/api/overview",
    "Console inbox": "/console/api/inbox",
    "Console thread": "/console/api/threads?entity=thread:t0",
    "Console chain": "/console/api/chain?id=c7-1",
    "Console work board": "/console/api/work",
    "Console fleet": "/console/api/fleet",
    "Console entity and history": "/console/api/entity?entity=agent:a1&position=5000",
    "Console memory search": "/console/api/memory?query=retry",
    "Console health": "/console/api/health",
}


def _round(bus: Bus, number: int) -> Iterator[Any]:
    """About 40 events: a work item, a heartbeat, a chain of three, and posts."""
    agent, thread = f"a{number % _AGENTS}", f"thread:t{number % _THREADS}"
    post = partial(bus.timeline.append, thread, source=agent, summary="The retry fix is ready to read")
    yield bus.work.create(f"w{number}", {"title": "Retry", "status": "open" if number % 10 else "done"})
    yield bus.signals.update(f"agent:{agent}", {"focus": f"w{number}"})
    yield post(kind="handoff", correlation_id=f"c{number}-0")
    for step in (1, 2):
        yield post(correlation_id=f"c{number}-{step}", parent_correlation_id=f"c{number}-{step - 1}")
    for _ in range(34):
        yield post()


async def _fill(env: dict[str, str], events: int) -> None:
    """Work items, open handoffs, chains, history and unread mail all grow with the log."""
    async with Bus.connect(settings=Settings.from_env(env)) as bus:
        await bus.consumers.run("audit", lambda entry: None, follow=False)
        for number in range(_AGENTS):
            await bus.subscriptions.add(f"a{number}", f"t{(number + 1) % _THREADS}")
            await bus.claims.acquire(f"path:src/{number}", agent=f"a{number}", ttl_s=3_600)
        await bus.memory.store_many([{"content": f"Retry lesson {number}"} for number in range(_MEMORIES)])
        done = 0
        while await bus.log.head() < events:
            await asyncio.gather(*[call for number in range(done, done + 20) for call in _round(bus, number)])
            done += 20


async def run(report: Report) -> None:
    large = report.size(1_000_000, 30_000)
    with ExitStack() as stack:
        urls = []
        for events in (large, _SMALL):
            _, env = stack.enter_context(volatile_redis())
            await _fill(env, events)
            urls.append(stack.enter_context(serving(env, "--no-workers")).url)
        async with httpx.AsyncClient(trust_env=False, timeout=60) as http:

            async def fetch(url: str) -> None:
                (await http.get(url)).raise_for_status()

            for name, path in _PATHS.items():
                calls = [partial(fetch, url + path) for url in urls]
                at_large, at_small = await medians(*calls, times=report.size(50, 10))
                report.target(
                    f"{name}, {large:,} events against {_SMALL:,}",
                    at_large / at_small,
                    at_most=2,
                    detail=f"{ms(at_large)} and {ms(at_small)}",
                )
