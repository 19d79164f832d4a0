"""The work queue"""

import asyncio
import json
import statistics
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import batched
from typing import Any

from acmi_bus.bus import Bus, Settings
from benchmarks.harness import OUR_SERVER, Call, RawClient, Report, ms, stdio_client, volatile_redis
from benchmarks.workloads import SUMMARY

READY_ITEMS = 10
SETTLE_S = 0.03  # for a waiter to begin its wait


async def run(report: Report) -> None:
    await _growth(report)
    await _unblocking(report)


def _item(number: int, items: int) -> dict[str, Any]:
    """Only the newest few are ready. The others are more urgent, but blocked or waiting for a time.

    A real back-off ends in seconds, so the waiting ones have a `not_before`, which the queue treats alike.
    """
    item = {"id": f"w{number}", "title": SUMMARY, "priority": number % 3}
    if number >= items - READY_ITEMS:
        return item | {"priority": 3}
    return item | ({"depends_on": [f"w{number - 1}"]} if number % 2 else {"not_before": "1d"})


@asynccontextmanager
async def _queue(items: int) -> AsyncIterator[RawClient]:
    with volatile_redis() as (_, env):
        async with Bus.connect(settings=Settings.from_env(env)) as bus:
            for numbers in batched(range(items), 500, strict=False):
                await bus.work.plan([_item(number, items) for number in numbers])
            await bus.work.board()
        async with stdio_client(OUR_SERVER, env | {"ACMI_AGENT_ID": "runner"}) as client:
            yield client


async def _timed(call: Call) -> float:
    started = time.perf_counter()
    await call()
    return time.perf_counter() - started


async def _next_s(client: RawClient) -> float:
    taken_s = await _timed(lambda: client.call("acmi_claim", action="next"))
    if not json.loads(await client.call("acmi_claim", action="release"))["released"]:
        raise RuntimeError("`next` found nothing")
    return taken_s


async def _board_s(client: RawClient) -> float:
    return await _timed(lambda: client.call("acmi_work_list", limit=50))


async def _growth(report: Report) -> None:
    items = report.size(100_000, 2_000)
    async with _queue(100) as small, _queue(items) as large:
        for name, measure in (("`next`", _next_s), ("A page of the board", _board_s)):
            pairs = [(await measure(small), await measure(large)) for _ in range(report.size(300, 30))]
            few_s, many_s = map(statistics.median, zip(*pairs, strict=True))
            detail = f"{ms(many_s)} against {ms(few_s)}"
            report.target(f"{name}: {items:,} items, to 100", many_s / few_s, at_most=2, detail=detail)


async def _arrival_s(wait: Call, cause: Call) -> tuple[float, Any]:
    """From the start of `cause` to the reply of the call that was waiting."""
    waiting = asyncio.ensure_future(wait())
    await asyncio.sleep(SETTLE_S)
    started = time.perf_counter()
    causing = asyncio.ensure_future(cause())
    reply = await waiting
    taken_s = time.perf_counter() - started
    await causing
    return taken_s, json.loads(reply)


async def _unblocking(report: Report) -> None:
    with volatile_redis() as (_, env):
        async with (
            stdio_client(OUR_SERVER, env | {"ACMI_AGENT_ID": "first"}) as first,
            stdio_client(OUR_SERVER, env | {"ACMI_AGENT_ID": "second"}) as second,
        ):
            await second.call("acmi_bootstrap")

            async def post_s() -> float:
                taken_s, mail = await _arrival_s(
                    lambda: second.call("acmi_inbox", wait=10),
                    lambda: first.call(
                        "acmi_event", namespace="thread", id="t", summary=SUMMARY, to=["second"]
                    ),
                )
                await second.call("acmi_inbox", ack=mail["ack_token"])
                return taken_s

            async def unblock_s(number: int) -> float:
                needed, blocked = f"a{number}", f"b{number}"
                await first.call(
                    "acmi_work_create", items=[{"id": needed}, {"id": blocked, "dependsOn": [needed]}]
                )
                await first.call("acmi_claim", action="next")
                taken_s, claim = await _arrival_s(
                    lambda: second.call("acmi_claim", action="next", wait=10),
                    lambda: first.call("acmi_work_signal", id=needed, signals={"status": "done"}),
                )
                await second.call("acmi_work_signal", id=claim["work_id"], signals={"status": "done"})
                await first.call("acmi_inbox", ack="all")
                return taken_s

            pairs = [(await post_s(), await unblock_s(number)) for number in range(report.size(200, 30))]
    mail_s, item_s = map(statistics.median, zip(*pairs, strict=True))
    report.target(
        "An unblocked item reaches a waiting `next`, to a post a waiting inbox",
        item_s / mail_s,
        at_most=2,
        detail=f"{ms(item_s)} against {ms(mail_s)}",
    )
