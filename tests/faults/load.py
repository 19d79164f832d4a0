"""Writers that keep going while a test breaks something."""

import json
from contextlib import asynccontextmanager, suppress
from itertools import count

import anyio

from acmi_bus.schemas.errors import Unavailable
from support.processes import eventually

THREAD = "thread:load"


class Load:
    def __init__(self):
        self.acknowledged = []

    async def goes_on(self, writes=100):
        wanted = len(self.acknowledged) + writes
        await eventually(lambda: len(self.acknowledged) >= wanted, timeout_s=90)


@asynccontextmanager
async def under_load(bus):
    """On leaving, every acknowledged write must be there once, and the views must match the log."""
    load, numbers, stopping = Load(), count(), False

    async def write():
        while not stopping:
            summary = str(next(numbers))
            with suppress(Unavailable):
                await bus.timeline.append(THREAD, source="writer", summary=summary)
                load.acknowledged.append(summary)
            await anyio.sleep(0.005)

    await bus.subscriptions.add("reader", THREAD)
    async with anyio.create_task_group() as writers:
        for _ in range(8):
            writers.start_soon(write)
        await load.goes_on()
        yield load
        await load.goes_on()
        stopping = True
    stored = await assert_views_match_log(bus)
    assert len(set(stored)) == len(stored)
    assert set(load.acknowledged) <= set(stored)


async def assert_views_match_log(bus):
    """The summaries on THREAD, which the log, the timeline and the reader's inbox must agree on."""
    rows = await bus._handle.engine.store.call("XRANGE", bus._handle.engine.log.key, "-", "+")
    events = [json.loads(fields[5])["data"] for _, fields in rows]
    logged = [event["event"]["summary"] for event in events if event.get("key") == f"acmi:{THREAD}:timeline"]
    assert [event["summary"] for event in await bus.timeline.read(THREAD)] == logged
    delivered, after = [], 0
    while messages := (await bus.inbox("reader").read(limit=1000, cursor=str(after))).messages:
        delivered += [message.event["summary"] for message in messages]
        after = messages[-1].position
    assert delivered == logged
    return logged
