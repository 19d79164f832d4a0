"""Limits: ten times the usual sizes, and what each thing costs in Redis's memory."""

import asyncio
import gc
import random
import time
import tracemalloc
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from acmi_bus.bus import Bus, BusError, Settings
from acmi_bus.schemas import limits
from benchmarks.harness import Call, RedisServer, Report, ms, volatile_redis

THREAD = "thread:agent-coordination"
TEXT = (
    "Reviewed the retry logic in the payments client; two tests still fail on timeouts, so look there first."
)

_BLOCK_MS, _CLIENT_MB, _REFUSAL_MS = 50, 50, 250
_IN_FLIGHT = 500
_LONG_FILL = 200_000


class Gauge:
    def __init__(self, bus: Bus, server: RedisServer, report: Report) -> None:
        self.bus, self.redis, self.report = bus, server.client, report
        self.redis.config_set("slowlog-log-slower-than", 1_000)
        self.redis.config_set("slowlog-max-len", 100_000)

    def longest_block_ms(self) -> float:
        """Since it was last asked. Anything under a millisecond counts as one."""
        slow = self.redis.slowlog_get(-1)
        self.redis.slowlog_reset()
        return float(max((entry["duration"] for entry in slow), default=1_000)) / 1000

    def used_bytes(self) -> int:
        memory = self.redis.info("memory")
        return int(memory["used_memory"] - memory["mem_clients_normal"])

    async def fill(
        self, name: str, count: int, write: Callable[[int], Awaitable[Any]], at_most: int | None = None
    ) -> None:
        engine = self.bus._handle.engine
        roll = engine.log.on_growth
        if count < _LONG_FILL:  # sealing older events would free as much as a short fill adds
            await engine.roller.close()
            engine.log.on_growth = lambda *_: None
        self.longest_block_ms()
        before = self.used_bytes()
        for start in range(0, count, _IN_FLIGHT):
            await asyncio.gather(*map(write, range(start, min(start + _IN_FLIGHT, count))))
            await self.bus.timeline.size(THREAD)  # the views are part of the cost
        engine.log.on_growth = roll
        block_ms = self.longest_block_ms()
        each = (self.used_bytes() - before) / count
        if at_most is None:
            self.report.figure(f"Redis memory for {name}", f"{each:,.0f} bytes")
        else:
            self.report.target(f"Redis memory for {name}", each, at_most=at_most, unit="bytes")
        self.report.target(f"Longest block while writing {count:,}", block_ms, at_most=_BLOCK_MS, unit="ms")

    async def call(self, name: str, call: Call) -> None:
        self.longest_block_ms()
        peak_mb = await _peak_mb(call)
        self.report.target(f"{name}: longest block", self.longest_block_ms(), at_most=_BLOCK_MS, unit="ms")
        self.report.target(f"{name}: client memory", peak_mb, at_most=_CLIENT_MB, unit="MB")

    async def refusal(self, name: str, call: Call) -> None:
        async def refused() -> None:
            try:
                await call()
            except BusError:
                return
            raise RuntimeError(f"{name} was accepted")

        started = time.perf_counter()
        await refused()
        seconds, peak_mb = time.perf_counter() - started, await _peak_mb(refused)
        self.report.target(
            f"Refusing {name}", seconds * 1000, at_most=_REFUSAL_MS, unit="ms", detail=f"{peak_mb:.1f} MB"
        )


async def _peak_mb(call: Call) -> float:
    """The most that the call held at once."""
    gc.collect()
    tracemalloc.start()
    await call()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 1e6


async def _fill(gauge: Gauge, agents: int, entities: int, events: int, others: int) -> None:
    bus = gauge.bus

    async def join(index: int) -> None:
        await bus.profile.set(f"agent:coder-{index}", {"role": TEXT})
        await bus.subscriptions.add(f"coder-{index}", THREAD)
        await post(index, "thread:greetings", to=[f"coder-{index}"])  # its feeds start here

    def post(index: int, entity: str = THREAD, **fields: Any) -> Awaitable[Any]:
        return bus.timeline.append(entity, source=f"coder-{index % agents}", summary=TEXT, **fields)

    def reply(index: int) -> Awaitable[Any]:
        ids = {"correlation_id": f"review-{index}", "parent_correlation_id": f"review-{index // 2}"}
        return post(index, "thread:reviews", to=[f"coder-{(index + 1) % agents}"], **ids)

    await gauge.fill("an agent, with a profile, a subscription and its first mail", agents, join, 4_000)
    await gauge.fill(
        "an entity with a profile", entities, lambda i: bus.profile.set(f"customer:c{i}", {"note": TEXT})
    )
    await gauge.fill("a broadcast", events, post)
    await gauge.fill("a direct message in a chain", others, reply)
    await gauge.fill(
        "a signal update", others, lambda i: bus.signals.update(f"agent:coder-{i % agents}", {"step": i})
    )
    await gauge.fill(
        "an ack", others, lambda i: bus.inbox(f"coder-{i % agents // 2 + agents // 2}").ack("all")
    )
    await gauge.fill("a memory, without its embedding", others, lambda i: bus.memory.store(f"{TEXT} {i}"))


async def _new_things(gauge: Gauge, count: int, server: str) -> None:
    """What windows and work make many of."""
    bus, shop = gauge.bus, gauge.bus.in_project("shop")
    few_at_once = asyncio.Semaphore(20)

    def timeline(poster: Bus, name: str) -> Callable[[int], Awaitable[Any]]:
        return lambda index: poster.timeline.append(f"thread:{name}-{index}", source="coder", summary=TEXT)

    async def window(index: int) -> None:
        async with few_at_once:  # each process opens one
            opened = await shop.windows.open(f"host{index}")
        await (await bus.as_window(opened.name)).subscriptions.add(None, THREAD)
        await shop.timeline.append("thread:greetings", source="coder", summary=TEXT, to=[opened.name])

    async def work(index: int) -> None:
        await shop.work.create(f"item-{index}", {"title": TEXT})
        await shop.claims.acquire(f"work:item-{index}", agent="coder")
        await shop.timeline.append(f"work:item-{index}", source="coder", summary=TEXT)
        await shop.signals.update(f"work:item-{index}", {"status": "DONE"})

    for write in (timeline(shop, "first"), window, work):
        await write(count)  # Redis allocates for each command's first use, which is not part of the cost
    await bus.timeline.size(THREAD)
    await gauge.fill(f"a new timeline with its first event, {server}", count, timeline(bus, "plain"), 1_500)
    await gauge.fill(f"the same in a project, {server}", count, timeline(shop, "shop"))
    await gauge.fill(f"a window, with a subscription and its first mail, {server}", count, window)
    await gauge.fill(f"a work item, claimed, posted on and done, {server}", count, work)


async def _indexes(gauge: Gauge, writes: int, own_ids: bool) -> None:
    """What the views keep of an event for good, by the mix in the scaling page, in two projects."""
    chance, agents = random.Random(0), [f"claude-code-shop-{number}" for number in range(10)]
    projects = [gauge.bus.in_project(name) for name in ("shop", "blog")]
    asked = ["first"]

    async def write(index: int) -> None:
        agent, kind = chance.choice(agents), chance.random()
        bus, thread = projects[agents.index(agent) % 2], f"thread:topic-{chance.randrange(20)}"
        ids: dict[str, Any] = {"correlation_id": f"review-{index}"} if own_ids else {}
        if kind < 0.5:
            await bus.timeline.append(thread, source=agent, summary=TEXT, **ids)
        elif kind < 0.7:
            ids |= {"to": [chance.choice(agents)], "parent_correlation_id": chance.choice(asked[-20:])}
            posted = await bus.timeline.append(thread, source=agent, summary=TEXT, **ids)
            asked.append(posted.event["correlationId"])
        elif kind < 0.95:
            await bus.signals.update(f"agent:{agent}", {"step": index, "doing": TEXT})
        else:  # a memory is state, and none of these indexes has a row for it
            await bus.inbox(agent).ack("all")
        await bus.inbox(agent).ack("all")

    for agent in agents:
        await gauge.bus.subscriptions.add(agent, THREAD)
    for start in range(0, writes, _IN_FLIGHT):
        await asyncio.gather(*map(write, range(start, start + _IN_FLIGHT)))
    await gauge.bus.timeline.size(THREAD)
    sizes = {
        name: sum(
            gauge.redis.memory_usage(key, samples=0) for key in gauge.redis.scan_iter(f"acmi-bus:{name}*")
        )
        for name in ("feeds", "chain", "history")
    }
    gauge.report.target(
        f"Indexes for an event, of {2 * writes:,}, with {'their own' if own_ids else 'generated'} ids",
        sum(sizes.values()) / (2 * writes),
        at_most=15,
        unit="bytes",
        detail=", ".join(f"{name} {size / (2 * writes):.1f}" for name, size in sizes.items()),
    )


async def _call(gauge: Gauge) -> None:
    bus = gauge.bus
    calls: dict[str, Call] = {
        "Bootstrap, all of the thread unread": lambda: bus.sessions.bootstrap("coder-1"),
        "The largest inbox page": lambda: bus.inbox("coder-1").read(limit=limits.PAGE_ROWS),
        "The thread's latest events": lambda: bus.entities.get(THREAD, events=limits.PAGE_ROWS),
        "A search that matches nothing": lambda: bus.timeline.search([THREAD], query="absent"),
        "Listing entities": lambda: bus.entities.list("customer"),
        "A long chain": lambda: bus.chains.get("review-7"),
        "The fleet": bus.fleet.get,
        "The thread's history": lambda: bus.history.changes(THREAD),
        "An agent's earlier state": lambda: bus.history.state("agent:coder-1", as_of="1s"),
        "Status": bus.log.status,
        "Leaving the thread": lambda: bus.subscriptions.remove("coder-2", THREAD),
    }
    for name, call in calls.items():
        await gauge.call(name, call)

    # Tracing would slow these many times over; the custody benchmark measures their memory.
    started = time.perf_counter()
    await bus.custody.verify()
    took = ms(time.perf_counter() - started)
    gauge.report.target(
        "Verify: longest block", gauge.longest_block_ms(), at_most=_BLOCK_MS, unit="ms", detail=took
    )

    async def delete() -> None:
        await bus.keys.delete(f"acmi:{THREAD}:timeline")
        await bus.sessions.bootstrap("coder-3")

    await gauge.call("Deleting the thread", delete)


async def _stretch(gauge: Gauge) -> None:
    """Calls right at their limits."""
    bus, append = gauge.bus, gauge.bus.timeline.append
    large = "x" * (limits.DOCUMENT_BYTES - 1_000)
    threads = [f"thread:wide-{index}" for index in range(limits.MERGED_TIMELINES)]
    crowd = " ".join(f"@coder-{index}" for index in range(limits.RECIPIENTS))
    await bus.subscriptions.add("heavy", "thread:large")

    async def project(*writes: Awaitable[Any]) -> None:
        await asyncio.gather(*writes)
        await bus.timeline.size(THREAD)

    async def post_large() -> None:
        for _ in range(25):
            await project(*(append("thread:large", source="a", summary=large) for _ in range(4)))

    calls: dict[str, Call] = {
        "A batch of 1,000": lambda: project(
            bus.batch(*(append(thread, source="a", summary=TEXT) for thread in threads * 5))
        ),
        "100 posts that each name 1,000 agents": lambda: project(
            *(append("thread:crowd", source="a", summary=crowd) for _ in range(100))
        ),
        "100 posts of 1 MiB": post_large,
        "An inbox of 1 MiB posts": lambda: bus.inbox("heavy").read(limit=100),
        "A timeline of 1 MiB posts": lambda: bus.timeline.search(["thread:large"], limit=100),
        "200 timelines as one": lambda: bus.timeline.search(threads, limit=limits.PAGE_ROWS),
    }
    for name, call in calls.items():
        await gauge.call(name, call)


async def _refuse(gauge: Gauge) -> None:
    bus, append = gauge.bus, gauge.bus.timeline.append
    huge, deep = "x" * 10 * limits.DOCUMENT_BYTES, dict[str, Any]()
    for _ in range(1_000 * limits.JSON_DEPTH):
        deep = {"in": deep}
    crowd = " ".join(f"@coder-{index}" for index in range(10 * limits.RECIPIENTS))
    many = range(10 * limits.BATCH_ITEMS)
    refusals: dict[str, Call] = {
        "a 10 MiB summary": lambda: append(THREAD, source="a", summary=huge),
        "a 10 MiB profile": lambda: bus.profile.set("agent:a", {"text": huge}),
        "a 10 MiB memory": lambda: bus.memory.store(huge),
        "a 10 MiB id": lambda: bus.profile.get(f"agent:{huge}"),
        "JSON 64,000 deep": lambda: bus.signals.update("agent:a", deep),
        "10,000 mentions": lambda: append(THREAD, source="a", summary=crowd),
        "a batch of 10,000": lambda: bus.batch(*(append(THREAD, source="a", summary="s") for _ in many)),
        "a misspelt agent": lambda: append(THREAD, source="a", summary="s", to=["codr-77"]),
    }
    for name, call in refusals.items():
        await gauge.refusal(name, call)


@asynccontextmanager
async def _new_gauge(report: Report) -> AsyncIterator[Gauge]:
    with volatile_redis() as (server, _):
        async with Bus.connect(settings=Settings(server.url, durable=False, timeout_s=60)) as bus:
            yield Gauge(bus, server, report)


async def _small_things(report: Report) -> None:
    for server, longest_packed in (("on a stock Redis", 64), ("set as the embedded store is", 1024)):
        async with _new_gauge(report) as gauge:
            gauge.redis.config_set("zset-max-listpack-value", longest_packed)
            await _new_things(gauge, report.size(2_000, 20), server)
    for own_ids in (False, True):
        async with _new_gauge(report) as gauge:
            await _indexes(gauge, report.size(100_000, 500), own_ids)


async def run(report: Report) -> None:
    await _small_things(report)
    async with _new_gauge(report) as gauge:
        await _fill(
            gauge,
            agents=report.size(10_000, 200),
            entities=report.size(100_000, 1_000),
            events=report.size(1_000_000, 5_000),
            others=report.size(20_000, 1_000),
        )
        await _refuse(gauge)
        await _stretch(gauge)
        await _call(gauge)
