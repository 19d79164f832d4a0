"""The part of `interfaces` that is no single call: from a cause to its effect in another process."""

import asyncio
import json
import statistics
import subprocess
import time
from collections.abc import Awaitable, Callable
from functools import partial
from threading import Event

import redis

from acmi_bus.bus import Bus
from benchmarks.harness import OUR_SERVER, Report, ms, stdio_client
from benchmarks.used_store import text
from tests.support.loopback import LoopbackServer, Request
from tests.support.processes import run_cli, running
from tests.support.service import create_token

_PATIENCE_S = 120


class Phone(LoopbackServer):
    def __init__(self) -> None:
        super().__init__()
        self.has_rung = Event()

    def answer(self, request: Request) -> tuple[int, object, object]:
        self.has_rung.set()
        return 200, {}, {}


async def run(report: Report, size: str, env: dict[str, str], bus: Bus, url: str) -> None:
    report.figure(f"**{size}: across processes**", "")
    await _window(report, "stdio", env)
    relayed = env | {"ACMI_TOKEN": create_token(env, "codex")}
    await _window(report, "HTTP", relayed, "--url", url)
    await _drain(report, env, bus)
    await _notification(report, env, bus)
    await _bridge(report, env, bus)


async def _p50(times: int, call: Callable[[int], Awaitable[object]]) -> str:
    """After a first call, which also waits for the other process to start."""
    samples = []
    for number in range(1 + times):
        started_s = time.perf_counter()
        await call(number)
        samples.append(time.perf_counter() - started_s)
    return ms(statistics.median(samples[1:]))


async def _window(report: Report, transport: str, env: dict[str, str], *options: str) -> None:
    started_s = time.perf_counter()
    async with stdio_client([*OUR_SERVER, "--host", "codex", *options], env) as window:
        if "codex-shop-" not in await window.call("acmi_bootstrap"):
            raise RuntimeError("no window was opened")
        opened_s = time.perf_counter()
    name = f"A window over {transport}: from its start to its bootstrap; from its closing to its exit"
    report.figure(name, f"{ms(opened_s - started_s)}; {ms(time.perf_counter() - opened_s)}")


async def _drain(report: Report, env: dict[str, str], bus: Bus) -> None:
    async def drain_s(items: int) -> float:
        project = bus.in_project(name := f"drain{items}")
        await project.work.plan([{"id": f"{name}-{n}", "title": text(n)} for n in range(items)])
        started_s = time.perf_counter()
        run_cli(env, "run", "--agent=runner", "--project", name, "--drain", "--done-on-success", "--", "true")
        taken_s = time.perf_counter() - started_s
        if len((await project.work.list(status="done")).rows) != items:
            raise RuntimeError("the runner left items")
        return taken_s

    more = report.size(100, 10)
    one_s, all_s = await drain_s(1), await drain_s(1 + more)
    report.figure(
        "`run --drain` of one item; each further item", f"{ms(one_s)}; {ms((all_s - one_s) / more)}"
    )


async def _notification(report: Report, env: dict[str, str], bus: Bus) -> None:
    async def ask(number: int) -> None:
        phone.has_rung.clear()
        await bus.timeline.append("thread:mail", summary=text(number), kind="hitl-required")
        if not await asyncio.to_thread(phone.has_rung.wait, _PATIENCE_S):
            raise RuntimeError("no notification came")

    with Phone() as phone, running(env, "worker"):
        run_cli(env, "notify", "add", phone.url.replace("http", "json"))
        report.figure("From a question to its notification, which waits 2 s for more", await _p50(1, ask))


async def _bridge(report: Report, env: dict[str, str], bus: Bus) -> None:
    async def arrive(script: redis.Redis, number: int) -> None:
        post = {"ts": (now_ms := bus.now_ms()), "source": "script", "summary": text(number), "to": ["reader"]}
        script.zadd("acmi:thread:t0:timeline", {json.dumps(post): now_ms})
        page = await bus.inbox("reader").read(wait_s=50)
        if not page.messages:
            raise RuntimeError("the bridge delivered nothing")
        await bus.inbox("reader").ack("all")

    started_s = time.perf_counter()
    with (
        redis.Redis.from_url(env["ACMI_REDIS_URL"]) as script,
        running(env, "adopt", "--follow", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL),
    ):
        while not (await bus.bridge.status()).running:
            await asyncio.sleep(0.05)
        await arrive(script, -1)
        report.figure("From `adopt --follow` to its first delivery", ms(time.perf_counter() - started_s))
        delay = await _p50(report.size(10, 1), partial(arrive, script))
        report.figure("From an old program's post to a waiting inbox", delay)
