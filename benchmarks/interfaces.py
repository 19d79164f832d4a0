"""Every feature through every interface

Each row gives p50 in ms through the SDK, the blocking SDK, MCP over stdio, MCP over HTTP and the CLI (a new
process a call). A dash means that the interface does not offer the feature.
"""

import subprocess
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import count
from typing import Any, NamedTuple

from acmi_bus.bus import BlockingBus, Bus, Settings
from benchmarks.harness import ACMI_BUS, OUR_SERVER, Call, Report, medians, stdio_client, volatile_redis
from benchmarks.service import Connections, request
from benchmarks.workloads import SUMMARY, fill_timelines
from tests.support.processes import running
from tests.support.service import create_token, serving

LARGE = "A line of a build log, with paths/and/numbers 12345. " * 1_900


class Feature(NamedTuple):
    name: str
    sdk: Callable[[Any], Any]  # of either bus
    tool: str
    arguments: dict[str, Any]
    command: list[str] | None = None


def post(name: str, thread: str, summary: str) -> Feature:
    arguments = {"namespace": "thread", "id": thread, "summary": summary}
    return Feature(
        name,
        lambda bus: bus.timeline.append(f"thread:{thread}", summary=summary),
        "acmi_event",
        arguments,
        ["post", thread, summary],
    )


def features(n: int) -> Iterator[Feature]:
    """`n` makes a call new where a repeat would be a different job."""
    entity, note = {"namespace": "work", "id": "w"}, f"{SUMMARY} in module m{n}x"
    yield post("Post 20 B, 3 subscribers", "few", "The build is green..")
    yield post("Post 20 B, 1,000 subscribers", "many", "The build is green..")
    yield post("Post 100 KB", "large", LARGE)
    yield Feature(
        "Set a signal",
        lambda bus: bus.signals.set("work:w", "n", n),
        "acmi_signal",
        entity | {"signals": {"n": n}},
    )
    yield Feature(
        "Set a profile",
        lambda bus: bus.profile.set("work:w", {"n": n}),
        "acmi_profile",
        entity | {"profile": {"n": n}},
    )
    yield Feature(
        "Set a rollup", lambda bus: bus.rollups.set(None, {"n": n}), "acmi_rollup_set", {"rollup": {"n": n}}
    )
    yield Feature(
        "Create work",
        lambda bus: bus.work.create(f"w{n}", {"title": "W"}),
        "acmi_work_create",
        {"id": f"w{n}", "title": "W"},
    )
    yield Feature(
        "List 100 ids",
        lambda bus: bus.entities.list("work", limit=100),
        "acmi_list",
        {"namespace": "work", "limit": 100},
    )
    for name, thread in (("Get an entity", "t0"), ("Get an entity of 100 KB events", "large")):
        yield Feature(
            name,
            lambda bus, thread=thread: bus.entities.get(f"thread:{thread}"),
            "acmi_get",
            {"namespace": "thread", "id": thread},
            ["get", thread],
        )
    keys = ["thread:t0", "thread:t1", "thread:t2"]
    yield Feature(
        "Merge 3 timelines, 50 rows",
        lambda bus: bus.timeline.search(keys),
        "acmi_cat",
        {"keys": keys},
        ["tail", *keys, "-n", "50", "--no-follow"],
    )
    yield Feature(
        "Search, no match",
        lambda bus: bus.timeline.search(keys, query="absent"),
        "acmi_cat",
        {"keys": keys, "query": "absent"},
    )
    yield Feature("Read an inbox", lambda bus: bus.inbox().read(), "acmi_inbox", {}, ["inbox"])
    yield Feature("Bootstrap", lambda bus: bus.sessions.bootstrap(), "acmi_bootstrap", {})
    yield Feature(
        "A chain of 20",
        lambda bus: bus.chains.get("c9"),
        "acmi_chain",
        {"correlationId": "c9"},
        ["chain", "c9"],
    )
    yield Feature(
        "Acquire a claim",
        lambda bus: bus.claims.acquire(f"r{n}", ttl_s=600),
        "acmi_claim",
        {"action": "acquire", "resource": f"r{n}"},
        ["claim", "acquire", f"r{n}"],
    )
    yield Feature("Fleet", lambda bus: bus.fleet.get(), "acmi_fleet", {}, ["fleet"])
    yield Feature(
        "History", lambda bus: bus.history.changes("work:w"), "acmi_history", entity, ["history", "work:w"]
    )
    yield Feature(
        "Store a memory",
        lambda bus: bus.memory.store(note),
        "memory_store",
        {"content": note},
        ["memory", "store", note],
    )
    yield Feature(
        "Recall",
        lambda bus: bus.memory.recall("retry logic"),
        "memory_recall",
        {"query": "retry logic"},
        ["memory", "recall", "retry logic"],
    )


async def run(report: Report) -> None:
    for events in (1_000, report.size(1_000_000, 10_000)):
        with volatile_redis() as (_, base):
            await fill(Settings.from_env(base), events)
            for with_worker in (False, True):
                env = base | {"ACMI_AGENT_ID": "agent0"}
                report.figure(
                    f"**{events:,} events, {'a' if with_worker else 'no'} worker**",
                    "SDK · blocking · stdio · HTTP · CLI",
                )
                with running(env, "worker") if with_worker else nullcontext():
                    await time_features(report, env)


async def fill(settings: Settings, events: int) -> None:
    async with Bus.connect(settings=settings) as bus:
        for thread, subscribers in (("few", 3), ("many", 1_000), ("t0", 1)):
            await bus.batch(
                *[bus.subscriptions.add(f"agent{number}", thread) for number in range(subscribers)]
            )
        await fill_timelines(bus, [f"thread:t{number}" for number in range(4)], events // 4)
        for number in range(20):
            parent = f"c{number - 1}" if number else None
            await bus.timeline.append(
                "thread:chain",
                source="a",
                summary=SUMMARY,
                correlation_id=f"c{number}",
                parent_correlation_id=parent,
            )


NUMBERS = count()


async def time_features(report: Report, env: dict[str, str]) -> None:
    settings, times = Settings.from_env(env), report.size(50, 10)
    with BlockingBus.connect(settings=settings) as blocking, serving(env, "--no-workers") as service:
        token = create_token(env, "agent0")
        http = Connections(int(service.url.rpartition(":")[2]))
        async with Bus.connect(settings=settings) as bus, stdio_client(OUR_SERVER, env) as stdio:

            async def through_blocking(feature: Feature) -> None:
                feature.sdk(blocking)

            async def through_cli(feature: Feature) -> None:
                subprocess.run([ACMI_BUS, *feature.command], env=env, check=True, stdout=subprocess.DEVNULL)

            interfaces = [
                lambda feature: feature.sdk(bus),
                through_blocking,
                lambda feature: stdio.call(feature.tool, **feature.arguments),
                lambda feature: http.send(
                    request(http.port, "2025-06-18", feature.tool, feature.arguments, token)
                ),
            ]
            for index, feature in enumerate(features(0)):
                p50s = await medians(
                    *(varied(interface, index, times) for interface in interfaces), times=times
                )
                p50s += await medians(varied(through_cli, index, 5), times=1) if feature.command else []
                shown = [f"{p50 * 1000:.2f}" if p50 < 0.01 else f"{p50 * 1000:.0f}" for p50 in p50s]
                report.figure(feature.name, " · ".join([*shown, "–"][:5]))
        http.close()


def varied(interface: Callable[[Feature], Any], index: int, times: int) -> Call:
    """A call that takes a new instance of the feature each time, all made beforehand."""
    instances = iter([list(features(next(NUMBERS)))[index] for _ in range(times * 2)])
    return lambda: interface(next(instances))
