"""Every feature through every interface

Each row gives p50 in ms through the SDK, the blocking SDK, MCP over stdio, MCP over HTTP and the CLI (a new
process a call). A dash means that the interface does not offer the feature. Every caller is in a project.

Other benchmarks time the console's pages (`observability`), hooks (`hook`), the search that builds the index
(`search`), and verify, rebuild, import and purge (`custody`).
"""

import asyncio
import statistics
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, chdir, closing, contextmanager
from itertools import count
from typing import Any, NamedTuple

from acmi_bus.bus import BlockingBus, Bus, Settings
from benchmarks import delays, features
from benchmarks.features import Table
from benchmarks.harness import ACMI_BUS, OUR_SERVER, Report, stdio_client, volatile_redis
from benchmarks.service import REVISIONS, Connections, request
from benchmarks.used_store import AGENT, PERSON, PROJECT, fill
from tests.support.processes import running
from tests.support.service import serving

_ENOUGH_S = 1  # of samples for one figure, so a slow call is repeated less
_REFUSED = 3  # the status of `claim check` for a claimed file
_NUMBERS = count(1)


class Interface(NamedTuple):
    spelling: str  # the field of a feature that it takes
    call: Callable[[Any], Awaitable[Any]]


class Timer(NamedTuple):
    report: Report
    other: Bus  # an agent that prepares what a feature needs

    async def table(self, title: str, table: Table, interfaces: list[Interface | None], times: int) -> None:
        self.report.figure(f"**{title}**", "SDK · blocking · stdio · HTTP · CLI")
        for index, feature in enumerate(table(0, None)):
            p50s = [interface and await self.p50(table, index, interface, times) for interface in interfaces]
            shown = [f"{p50 * 1000:,.{2 if p50 < 0.01 else 0}f}" if p50 else "–" for p50 in p50s]
            self.report.figure(feature.name, " · ".join(shown))

    async def p50(self, table: Table, index: int, interface: Interface, times: int) -> float | None:
        samples: list[float] = []
        warm_ups = int(times > 1 and interface.spelling != "command")
        while len(samples) < warm_ups + times and sum(samples[warm_ups:]) < _ENOUGH_S:
            feature = list(table(n := next(_NUMBERS), None))[index]
            if (spelt := getattr(feature, interface.spelling)) is None:
                return None
            if feature.before:
                spelt = getattr(list(table(n, await feature.before(self.other)))[index], interface.spelling)
                await self.other.inbox().unread()  # which waits for the views
            started_s = time.perf_counter()
            reply = await interface.call(spelt)
            samples.append(time.perf_counter() - started_s)
            if feature.shows and feature.shows not in str(reply):
                raise RuntimeError(f"{feature.name}: no {feature.shows!r} in {str(reply)[:1_000]}")
        return statistics.median(samples[warm_ups:])


@asynccontextmanager
async def interfaces(
    env: dict[str, str], port: int, *, is_person: bool = False, replies: str = "full"
) -> AsyncIterator[list[Interface | None]]:
    """A person has no stdio server."""
    env = env | {"ACMI_REPLIES": replies} | ({"LOGNAME": PERSON} if is_person else {"ACMI_AGENT_ID": AGENT})
    words = ["--human", PERSON] if is_person else ["--agent", AGENT]
    token = subprocess.check_output([ACMI_BUS, "token", "create", *words], env=env, stderr=subprocess.DEVNULL)
    headers = {"X-Acmi-Project": PROJECT, "X-Acmi-Replies": replies}
    settings = Settings.from_env(env)
    with BlockingBus.connect(settings=settings) as blocking, closing(Connections(port)) as http:
        async with Bus.connect(settings=settings) as bus, stdio_client(OUR_SERVER, env) as stdio:
            handles = [handle.as_person(PERSON) if is_person else handle for handle in (bus, blocking)]

            async def through_blocking(call: Callable[[Any], Any]) -> Any:
                return call(handles[1])

            def through_http(tool: dict[str, Any]) -> Awaitable[bytes]:
                secret = token.decode().strip()
                return http.send(
                    request(port, REVISIONS[1], tool["name"], tool["arguments"], secret, headers)
                )

            async def through_cli(command: list[str]) -> str:
                done = await asyncio.to_thread(
                    subprocess.run, [ACMI_BUS, *command], env=env, input="", capture_output=True, text=True
                )
                if done.returncode != (_REFUSED if command[:2] == ["claim", "check"] else 0):
                    raise RuntimeError(f"{command[:3]} failed: {done.stdout}{done.stderr}")
                return done.stdout + done.stderr

            yield [
                Interface("sdk", lambda call: call(handles[0])),
                Interface("sdk", through_blocking),
                None
                if is_person
                else Interface("tool", lambda tool: stdio.call(tool["name"], **tool["arguments"])),
                Interface("tool", through_http),
                Interface("command", through_cli),
            ]


@contextmanager
def workplace() -> Iterator[dict[str, str]]:
    """An empty store, a scratch home, and a repository as the current folder."""
    with volatile_redis() as (_, env), tempfile.TemporaryDirectory() as home:
        subprocess.run(["git", "init", "--quiet", f"{home}/{PROJECT}"], check=True)
        env = {name: value for name, value in env.items() if not name.startswith(("XDG_", "CLAUDE_"))}
        with chdir(f"{home}/{PROJECT}"):
            yield env | {"HOME": home, "ACMI_PROJECT": PROJECT}


async def run(report: Report) -> None:
    for events in (1_000,) if report.quick else (1_000, 200_000):
        with workplace() as env:
            await fill(Settings.from_env(env), events)
            await time_store(report, env, f"{events:,} events")


async def time_store(report: Report, env: dict[str, str], size: str) -> None:
    """Reads come first, since the writes add to a small store."""
    times = report.size(30, 1)
    with serving(env, "--no-workers") as service:
        port = int(service.url.rpartition(":")[2])
        async with (
            Bus.connect(agent="agent1", settings=Settings.from_env(env)) as other,
            interfaces(env, port) as agent,
            interfaces(env, port, replies="brief") as brief,
            interfaces(env, port, is_person=True) as person,
        ):
            table = Timer(report, other).table
            await table(f"{size}: reads", features.reads, agent, times)
            await table(f"{size}: brief replies", features.brief, brief, times)
            await table(f"{size}: a person", features.people, person, times)
            for _ in range(3):
                await other.windows.open(features.GROUP)
            await table(f"{size}: writes", features.writes, agent, times)
            with running(env, "worker"):
                await table(f"{size}: writes, with a worker", features.writes, [*agent[:4], None], times)
            await table(f"{size}: jobs, once each", features.jobs, person, 1)
            await table(f"{size}: archived", features.archived, agent, times)
            await delays.run(report, size, env, other, service.url)
            await table(f"{size}: forgetting", features.forgetting, person, 1)
