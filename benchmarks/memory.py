"""Memory beside polypack-mcp, over stdio, both durable."""

import asyncio
import json
import random
import tempfile
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from itertools import accumulate, count, islice
from statistics import median

from acmi_bus.bus import Bus, Settings
from acmi_bus.bus.redis.embedded import EmbeddedServer
from acmi_bus.schemas.limits import BATCH_ITEMS
from benchmarks.harness import (
    OUR_SERVER,
    RawClient,
    Report,
    environment,
    medians,
    ms,
    resident_mb,
    stdio_client,
)
from benchmarks.installs import from_pypi
from benchmarks.recall_sets import coding_notes

CONTEXT = "project"

# polypack-mcp writes its whole store again after each memory, so it is filled with that switched off.
_FILL_POLYPACK = """
import json, sys
from polypack import PolyGraph
from polypack_mcp.backend import PolypackBackend
graph = PolyGraph.open(sys.argv[1])
backend = PolypackBackend(graph)
backend._checkpoint = lambda: None
for content in json.load(sys.stdin):
    backend.store(content, context=sys.argv[2])
graph.checkpoint()
graph.close_store()
"""


def texts(words: int, seed: int) -> Iterator[str]:
    """Distinct texts whose words follow Zipf's law, over real notes' words and a long tail of identifiers."""
    vocabulary = list(dict.fromkeys(" ".join(coding_notes().notes).split()))
    vocabulary += [f"handle_{number:x}" for number in range(30_000)]
    weights, rng = list(accumulate(1 / rank for rank in range(1, len(vocabulary) + 1))), random.Random(seed)
    return (
        " ".join([*rng.choices(vocabulary, cum_weights=weights, k=words), f"#{seed}x{n}"]) for n in count()
    )


@asynccontextmanager
async def our_store(size: int) -> AsyncIterator[dict[str, str]]:
    """The environment of an embedded store, which syncs each write. Its filler never recalls."""
    with tempfile.TemporaryDirectory(prefix="acmi-bus-") as home:
        env = environment(ACMI_HOME=home)
        settings = Settings.from_env(env)
        try:
            async with Bus.connect(settings=settings) as bus:
                contents = texts(24, seed=1)
                for _ in range(size // BATCH_ITEMS):
                    batch = islice(contents, BATCH_ITEMS)
                    await bus.memory.store_many([{"content": text, "context": CONTEXT} for text in batch])
            yield env
        finally:
            EmbeddedServer(settings.home).stop()


@asynccontextmanager
async def polypack_store(size: int) -> AsyncIterator[list[str]]:
    """The command that serves a filled store."""
    programs = from_pypi("polypack-mcp", "polypack-mcp[polypack]==0.1.31", "pydantic<2.14")
    with tempfile.TemporaryDirectory(prefix="polypack-") as folder:
        filling = await asyncio.create_subprocess_exec(
            programs / "python", "-c", _FILL_POLYPACK, folder, CONTEXT, stdin=asyncio.subprocess.PIPE
        )
        await filling.communicate(json.dumps(list(islice(texts(24, seed=1), size))).encode())
        if filling.returncode:
            raise RuntimeError("could not fill the polypack store")
        yield [str(programs / "polypack-mcp"), "--store", folder]


class Agent:
    def __init__(self, client: RawClient) -> None:
        self._client = client
        self._contents, self._queries = texts(24, seed=2), texts(6, seed=3)

    async def store(self) -> None:
        await self._client.call("memory_store", content=next(self._contents), context=CONTEXT)

    async def recall(self) -> None:
        await self._client.call("memory_recall", query=next(self._queries), context=CONTEXT)

    async def until_hybrid(self) -> None:
        """A large store is embedded behind the first recall, which goes by words."""
        while '"hybrid"' not in await self._client.call("memory_recall", query="idempotency key"):
            await asyncio.sleep(0.5)

    async def recall_after_store_s(self) -> float:
        await self.store()
        started = time.perf_counter()
        await self.recall()
        return time.perf_counter() - started


async def start_s(command: Sequence[str], env: dict[str, str] | None, *, recall: bool) -> float:
    samples = []
    for _ in range(3):
        started = time.perf_counter()
        async with stdio_client(command, env) as client:
            if recall:
                await client.call("memory_recall", query="idempotency key timeout", context=CONTEXT)
            samples.append(time.perf_counter() - started)
    return median(samples)


async def beside_polypack(report: Report, ours: Agent, size: int, at_least: int) -> None:
    times = report.size(300, 50)
    async with polypack_store(size) as command, stdio_client(command) as their_client:
        theirs = Agent(their_client)
        their_times = await medians(theirs.store, theirs.recall, times=times // 10)
        our_times = await medians(ours.store, ours.recall, times=times)
    for name, their_s, our_s in zip(("Store", "Recall"), their_times, our_times, strict=True):
        detail = f"{ms(our_s)} against {ms(their_s)}"
        report.target(
            f"{name} at {size:,} memories, times faster", their_s / our_s, at_least=at_least, detail=detail
        )


async def resident_sizes(report: Report, client: RawClient, ours: Agent, size: int) -> None:
    """Of a new server."""
    for call, when, at_most in (
        (ours.store, "before its first recall", 120),
        (ours.recall, "once it recalls", 180),
    ):
        for _ in range(report.size(300, 50)):
            await call()
        name = f"Resident size of a server at {size:,}, {when}"
        report.target(name, resident_mb(client.process.pid), at_most=at_most, unit="MB")


async def run(report: Report) -> None:
    async with our_store(1_000) as env, stdio_client(OUR_SERVER, env) as client:
        await beside_polypack(report, Agent(client), 1_000, at_least=8)
    small = report.size(10_000, 2_000)
    large, times = 10 * small, report.size(300, 50)
    async with our_store(small) as small_env, stdio_client(OUR_SERVER, small_env) as small_client:
        ours = Agent(small_client)
        await resident_sizes(report, small_client, ours, small)
        await beside_polypack(report, ours, small, at_least=50)

        async with our_store(large) as large_env:
            async with stdio_client(OUR_SERVER, large_env) as large_client:
                grown = Agent(large_client)
                await grown.until_hybrid()
                settled = await medians(ours.recall, grown.recall, times=times)
                pairs = [
                    [await agent.recall_after_store_s() for agent in (ours, grown)] for _ in range(times)
                ]
                resident = resident_mb(large_client.process.pid)
            first_recall_s = await start_s(OUR_SERVER, large_env, recall=True)

    after_write = [median(samples) for samples in zip(*pairs, strict=True)]
    for name, (small_s, large_s) in (("Recall", settled), ("Recall right after a write", after_write)):
        detail = f"{ms(large_s)} against {ms(small_s)}"
        report.target(f"{name} at {large:,}, over {small:,}", large_s / small_s, at_most=3, detail=detail)
    async with polypack_store(large // 2) as command:
        their_start_s = await start_s(command, None, recall=False)
    report.target(
        f"A new process's first recall at {large:,}, over polypack-mcp's start at {large // 2:,}",
        first_recall_s / their_start_s,
        at_most=1,
        detail=f"{ms(first_recall_s)} against {ms(their_start_s)}",
    )
    report.target(f"Resident size of the server at {large:,}", resident, at_most=350, unit="MB")
