"""Claims, the work queue, the fleet and history"""

import json
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from functools import partial
from itertools import count
from typing import Any

from acmi_bus.bus import Bus, Settings
from benchmarks.harness import OUR_SERVER, Call, RawClient, Report, medians, ms, stdio_client, volatile_redis
from benchmarks.workloads import SUMMARY, fill_timelines

CHAIN_LENGTH = 20
AGENTS = 20
TIMELINES = 100


async def run(report: Report) -> None:
    await _uncontended_acquire(report)
    await _growth(report)


async def _granted(client: RawClient, **arguments: object) -> dict[str, object]:
    claim: dict[str, object] = json.loads(await client.call("acmi_claim", agentId="runner", **arguments))
    if not claim["granted"]:
        raise RuntimeError(f"not granted: {claim}")
    return claim


async def _uncontended_acquire(report: Report) -> None:
    resources = {"a name": "name-{}", "a work item": "work:w{}", "a path": "path:src/payments/client_{}.py"}
    with volatile_redis() as (_, env):
        async with Bus.connect(settings=Settings.from_env(env)) as bus:
            for start in range(0, 2_000, 500):
                await bus.work.plan([{"id": f"w{number}"} for number in range(start, start + 500)])
        async with stdio_client(OUR_SERVER, env) as client:

            def acquire(resource: str) -> Call:
                numbers = count()
                return lambda: _granted(client, action="acquire", resource=resource.format(next(numbers)))

            post = partial(
                client.call, "acmi_event", namespace="thread", id="t", source="runner", summary=SUMMARY
            )

            async def acquire_and_release() -> None:
                await _granted(client, action="acquire", resource="deploy")
                await client.call("acmi_claim", agentId="runner", action="release", resource="deploy")

            event_s, cycle_s, *acquires_s = await medians(
                post, acquire_and_release, *map(acquire, resources.values()), times=report.size(1_000, 100)
            )
    for name, acquire_s in zip(resources, acquires_s, strict=True):
        detail = f"{ms(acquire_s)} against {ms(event_s)}"
        report.target(f"Acquiring {name}, to an `acmi_event`", acquire_s / event_s, at_most=3, detail=detail)
    report.figure("Acquiring one name and releasing it, again and again", ms(cycle_s))


@asynccontextmanager
async def _fleet(events: int, items: int) -> AsyncIterator[RawClient]:
    """A third of the items are done and a third blocked, and all of those are older than the ready ones."""
    with volatile_redis() as (_, env):
        async with Bus.connect(settings=Settings.from_env(env)) as bus:

            def create(number: int) -> Coroutine[Any, Any, object]:
                third = 3 * number // items
                return bus.work.create(
                    f"w{number}",
                    {"title": f"Item {number}", "tags": ["payments"]},
                    signals={"status": "open" if third else "done"},
                    depends_on=[[], ["never"], [f"w{number % (items // 3)}"]][third],
                )

            for start in range(0, items, 100):
                await bus.batch(*map(create, range(start, start + 100)))
            # The chain and the history that are read lie spread over the whole log.
            threads = [f"thread:t{number}" for number in range(TIMELINES)]
            for step in range(CHAIN_LENGTH):
                await bus.timeline.append(
                    threads[step],
                    source="agent-0",
                    summary=SUMMARY,
                    correlation_id=f"step-{step}",
                    parent_correlation_id=f"step-{step - 1}" if step else None,
                )
                await bus.signals.update(threads[0], {"step": step})
                await fill_timelines(bus, threads, events // CHAIN_LENGTH // TIMELINES)
            for number in range(AGENTS):
                await bus.claims.acquire(f"path:src/part{number}", agent=f"agent-{number}")
                await bus.timeline.append(
                    threads[1], source=f"agent-{number}", kind="handoff", summary="@writer"
                )
        async with stdio_client(OUR_SERVER, env) as client:
            yield client


def _calls(client: RawClient) -> dict[str, Call]:
    async def take_and_give_back() -> None:
        claim = await _granted(client, action="next")
        await client.call("acmi_claim", action="release", fence=claim["fence"])

    return {
        "`next`, then its release": take_and_give_back,
        "`acmi_fleet`": partial(client.call, "acmi_fleet"),
        "A page of history": partial(client.call, "acmi_history", namespace="thread", id="t0"),
        f"A chain of {CHAIN_LENGTH}": partial(client.call, "acmi_chain", correlationId="step-10"),
    }


async def _growth(report: Report) -> None:
    events, items = report.size(1_000_000, 30_000), report.size(10_000, 1_000)
    async with _fleet(10_000, 100) as small, _fleet(events, items) as large:
        for (name, few), many in zip(_calls(small).items(), _calls(large).values(), strict=True):
            few_s, many_s = await medians(few, many, times=report.size(300, 50))
            report.target(
                f"{name}: {events:,} events and {items:,} items, to 10,000 and 100",
                many_s / few_s,
                at_most=2,
                detail=f"{ms(many_s)} against {ms(few_s)}",
            )
