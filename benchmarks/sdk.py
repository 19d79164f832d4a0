"""The SDK: concurrent writers, fan-out and memory"""

import json
import statistics
import time
from functools import partial
from itertools import count

import redis.asyncio

from acmi_bus.bus import Bus, Settings
from benchmarks.harness import (
    OUR_SERVER,
    RedisServer,
    Report,
    medians,
    ms,
    rate,
    stdio_client,
    volatile_redis,
)
from benchmarks.workloads import SUMMARY, fill_timelines
from tests.support.processes import environment, eventually, running

WRITERS = 64


async def run(report: Report) -> None:
    for part in (writers, broadcasts, subscriptions, bytes_an_event):
        with volatile_redis() as (server, env):
            async with Bus.connect(settings=Settings.from_env(env)) as bus:
                await part(report, bus, server)


async def plain_rate(server: RedisServer, total: int) -> float:
    """The baseline: the writes that acmi-mcp makes for an event, from as many tasks, with plain redis-py."""
    numbers = count()
    async with redis.asyncio.Redis(host="127.0.0.1", port=server.port) as client:

        async def post() -> None:
            number, ts = next(numbers), int(time.time() * 1000)
            event = {
                "ts": ts,
                "source": "agent:writer",
                "kind": "note",
                "correlationId": f"c{number}",
                "summary": SUMMARY,
            }
            await client.zadd(f"plain:thread:t{number % 8}:timeline", {json.dumps(event): ts})
            await client.sadd("plain:thread:list", f"t{number % 8}")

        return await rate(post, in_flight=WRITERS, total=total)


async def writers(report: Report, bus: Bus, server: RedisServer) -> None:
    numbers, total = count(), report.size(64_000, 12_800)

    async def post() -> None:
        await bus.timeline.append(
            f"thread:t{next(numbers) % 8}", source="agent:writer", kind="note", summary=SUMMARY
        )

    await bus.batch(*[bus.subscriptions.add("reader", f"t{number}") for number in range(8)])
    rounds = []
    for _ in range(3):
        plain = await plain_rate(server, total // 5)
        started = time.perf_counter()
        acknowledged = await rate(post, in_flight=WRITERS, total=total)
        await bus.timeline.size("thread:t0")
        rounds.append((plain, acknowledged, total / (time.perf_counter() - started)))
    plain, acknowledged, visible = map(statistics.median, zip(*rounds, strict=True))
    report.figure("Plain redis-py ZADD + SADD, 64 tasks", f"{plain:,.0f}/s")
    report.target(
        "64 writers, acknowledged / plain", acknowledged / plain, at_least=5, detail=f"{acknowledged:,.0f}/s"
    )
    report.target(
        "64 writers, visible in every view / plain", visible / plain, at_least=2.5, detail=f"{visible:,.0f}/s"
    )

    with running(environment(ACMI_REDIS_URL=server.url, ACMI_LOG_LEVEL="error"), "worker"):
        await eventually(lambda: server.client.exists("acmi-bus:lease:fanout"))
        beside_worker = await rate(post, in_flight=WRITERS, total=total)
        await bus.timeline.size("thread:t0")
    bus._handle.engine.log.on_append = lambda *_: None  # leaves the views to the next reader
    log_only = await rate(post, in_flight=WRITERS, total=total)
    for case, own in (("beside a worker", beside_worker), ("while nothing projects", log_only)):
        report.figure(f"64 writers, acknowledged {case}", f"{own / plain:.2f} × ({own:,.0f}/s)")


def used_bytes(server: RedisServer) -> int:
    memory = server.client.info("memory")
    return memory["used_memory"] - memory["mem_clients_normal"]


async def broadcasts(report: Report, bus: Bus, server: RedisServer) -> None:
    async def broadcast(audience: int) -> None:
        posted = await bus.timeline.append(f"thread:to{audience}", source="agent:writer", summary=SUMMARY)
        assert (await bus.inbox("agent0").read(limit=1, cursor=str(posted.position - 1))).messages

    sizes = []
    for audience in (10, 1_000):
        await bus.batch(
            *[bus.subscriptions.add(f"agent{number}", f"to{audience}") for number in range(audience)]
        )
        await fill_timelines(bus, [f"thread:to{audience}"], 500)
        before = used_bytes(server)
        await fill_timelines(bus, [f"thread:to{audience}"], 5_000)
        sizes.append((used_bytes(server) - before) / 5_000)
    few, many = await medians(partial(broadcast, 10), partial(broadcast, 1_000))
    report.target(
        "A broadcast to 1,000 subscribers / to 10, time until readable",
        many / few,
        at_most=1.5,
        detail=ms(many),
    )
    report.target("A broadcast to 1,000 subscribers / to 10, Redis memory", sizes[1] / sizes[0], at_most=1.5)


async def subscriptions(report: Report, bus: Bus, server: RedisServer) -> None:
    threads = [f"thread:t{number}" for number in range(200)]
    await bus.batch(*[bus.subscriptions.add("wide", thread) for thread in threads])
    await bus.batch(*[bus.subscriptions.add("narrow", thread) for thread in threads[:2]])
    await fill_timelines(bus, threads, 5)
    for agent in ("wide", "narrow"):
        await bus.inbox(agent).ack("all")
    async with stdio_client(OUR_SERVER, environment(ACMI_REDIS_URL=server.url)) as ours:
        interfaces = {
            "SDK": [bus.inbox(agent).read for agent in ("narrow", "wide")],
            "MCP": [partial(ours.call, "acmi_inbox", agentId=agent) for agent in ("narrow", "wide")],
        }
        for news, where in (([], "nothing unread"), (threads[:2], "news on 2"), (threads, "news on all")):
            if news:
                await fill_timelines(bus, news, 50)
            for interface, reads in interfaces.items():
                narrow, wide = await medians(*reads)
                name = f"An inbox of 200 subscriptions / of 2, {where}, {interface}"
                report.target(name, wide / narrow, at_most=3, detail=ms(wide))


async def bytes_an_event(report: Report, bus: Bus, server: RedisServer) -> None:
    total, numbers = report.size(100_000, 10_000), count()

    async def post(linked: bool) -> None:
        number = next(numbers)
        ids = {"correlation_id": f"task-{number:012d}"} if linked else {}
        await bus.timeline.append(
            f"thread:t{number % 20}", source="agent:writer", kind="note", summary=SUMMARY, **ids
        )

    await bus.batch(*[bus.subscriptions.add("reader", f"t{number}") for number in range(20)])
    for linked, name in ((False, "generated"), (True, "its own")):
        before = used_bytes(server)
        await rate(partial(post, linked), in_flight=100, total=total)
        (event,) = await bus.timeline.read("thread:t0", limit=1, reverse=True)
        detail = f"event of {len(json.dumps(event, separators=(',', ':')))} B"
        size = (used_bytes(server) - before) / total
        report.target(
            f"Redis memory an event, with {name} correlation id", size, at_most=1_024, unit="B", detail=detail
        )
