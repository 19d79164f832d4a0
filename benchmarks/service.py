"""The shared service over HTTP, with a token."""

import asyncio
import json
import resource
import statistics
import subprocess
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing
from functools import partial
from typing import Any

from acmi_bus.bus import Bus, Settings
from benchmarks.harness import STOCK_SERVER, Report, ms, rate, resident_mb, volatile_redis
from tests.support.redis_server import free_port
from tests.support.service import serving

REVISIONS = ("2025-06-18", "2026-07-28")
EVENT = {"namespace": "thread", "id": "load", "kind": "note", "summary": "the login fix is ready for review"}
IN_FLIGHT = 32
TURNS = 5


def request(
    port: int,
    revision: str,
    tool: str,
    arguments: dict[str, Any],
    token: str = "",
    more: dict[str, str] | None = None,
) -> bytes:
    params: dict[str, Any] = {"name": tool, "arguments": arguments}
    headers = {
        "Host": f"127.0.0.1:{port}",
        "Content-Type": "application/json",
        "Accept": "application/json, text/event-stream",
        "MCP-Protocol-Version": revision,
        **(more or {}),
    }
    if token:
        headers["Authorization"] = f"Bearer {token}"
    if revision >= "2026":
        headers |= {"Mcp-Method": "tools/call", "Mcp-Name": tool}
        params["_meta"] = {
            "io.modelcontextprotocol/protocolVersion": revision,
            "io.modelcontextprotocol/clientCapabilities": {},
        }
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"POST /mcp HTTP/1.1\r\n{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()


class Connections:
    """Kept-alive connections to one server, with as little cost of their own as Python allows."""

    def __init__(self, port: int) -> None:
        self.port = port
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def send(self, message: bytes) -> bytes:
        """The reply's body. A failed call stops the benchmark."""
        while self._idle and self._idle[-1][0].at_eof():  # the stock server closes idle ones after 5 s
            self._idle.pop()[1].close()
        reader, writer = (
            self._idle.pop() if self._idle else await asyncio.open_connection("127.0.0.1", self.port)
        )
        writer.write(message)
        head = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(head.partition(b"content-length: ")[2].partition(b"\r")[0]))
        self._idle.append((reader, writer))
        if b'"isError":false' not in body:
            raise RuntimeError(f"a call failed: {head + body!r}")
        return body

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].close()


@asynccontextmanager
async def stock_server() -> AsyncIterator[Connections]:
    with subprocess.Popen([*STOCK_SERVER, str(port := free_port())]) as process:
        try:
            with closing(Connections(port)) as stock:
                while process.poll() is None:
                    try:
                        await stock.send(request(port, REVISIONS[0], "noop", {}))
                        break
                    except ConnectionError:
                        await asyncio.sleep(0.1)
                yield stock
        finally:
            process.kill()


async def run(report: Report) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(4_096, hard)), hard))
    async with stock_server() as stock:
        with ExitStack() as stack:
            redis, env = stack.enter_context(volatile_redis())
            service = stack.enter_context(serving(env))
            ours = stack.enter_context(closing(Connections(int(service.url.rpartition(":")[2]))))
            async with Bus.connect(settings=Settings.from_env(env)) as bus:
                token = (await bus.tokens.create("coder")).secret
                await _calls(report, stock, ours, token)
                agents = [f"agent-{number}" for number in range(report.size(1_000, 100))]
                tokens = [(await bus.tokens.create(agent)).secret for agent in agents]
                await asyncio.gather(*(bus.subscriptions.add(agent, "all-hands") for agent in agents))
            connections = []
            for revision in REVISIONS:
                connections += await _broadcasts(report, stock, ours, revision, token, tokens, redis.client)
            waiting = f"{len(agents):,} inboxes wait"
            report.target(f"Redis connections while {waiting}", max(connections), at_most=20, unit="open")
            report.target(f"Memory after {waiting}", resident_mb(service.process.pid), at_most=400, unit="MB")


async def _calls(report: Report, stock: Connections, ours: Connections, token: str) -> None:
    for revision in REVISIONS:
        calls = (
            partial(stock.send, request(stock.port, revision, "noop", {})),
            partial(ours.send, request(ours.port, revision, "acmi_event", EVENT, token)),
        )
        for in_flight, total in ((1, report.size(400, 40)), (IN_FLIGHT, report.size(1_280, 128))):
            stock.close()
            turns = [
                [await rate(call, in_flight=in_flight, total=total) for call in calls]
                for _ in range(TURNS + 1)
            ]
            floor, events = map(statistics.median, zip(*turns[1:], strict=True))
            report.target(
                f"`acmi_event` calls/s over a stock no-op's, {in_flight} in flight, revision {revision}",
                events / floor,
                at_least=0.9,
                detail=f"{events:,.0f} and {floor:,.0f}",
            )


async def _broadcasts(
    report: Report,
    stock: Connections,
    ours: Connections,
    revision: str,
    sender: str,
    tokens: list[str],
    redis: Any,
) -> list[int]:
    """Returns how many connections Redis had, but ours, each time that every inbox was waiting."""
    noop = partial(stock.send, request(stock.port, revision, "noop", {}))
    call = partial(request, ours.port, revision)
    took_s, floor_s, connections = [], [], []
    for turn in range(report.size(TURNS, 2)):
        stock.close()
        await rate(noop, in_flight=IN_FLIGHT, total=IN_FLIGHT)
        floor_s.append(len(tokens) / await rate(noop, in_flight=IN_FLIGHT, total=len(tokens)))
        await asyncio.gather(*(ours.send(call("acmi_inbox", {"ack": "all"}, token)) for token in tokens))
        waits = asyncio.gather(*(ours.send(call("acmi_inbox", {"wait": 50}, token)) for token in tokens))
        await asyncio.sleep(
            report.size(3, 1)
        )  # long enough for each to be waiting; if not, it counts against us
        connections.append(len(redis.client_list()) - 1)
        summary = f"broadcast {revision} {turn}"
        started_s = time.perf_counter()
        await ours.send(
            call("acmi_event", {"namespace": "thread", "id": "all-hands", "summary": summary}, sender)
        )
        replies = await waits
        took_s.append(time.perf_counter() - started_s)
        connections.append(len(redis.client_list()) - 1)
        if not all(summary.encode() in reply for reply in replies):
            raise RuntimeError("an inbox missed the broadcast")
    took, floor = statistics.median(took_s), statistics.median(floor_s)
    report.target(
        f"A broadcast to {len(tokens):,} waiting inboxes over as many stock no-ops, revision {revision}",
        took / floor,
        at_most=1,
        detail=f"{ms(took)} and {ms(floor)}, {IN_FLIGHT} in flight",
    )
    return connections
