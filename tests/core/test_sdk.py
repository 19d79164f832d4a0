"""The SDK as a program meets it: its names, its types, its errors and its limits."""

import asyncio
import inspect
import pydoc
import runpy
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import acmi_bus.bus as sdk
from acmi_bus.bus import BlockingBus, Bus, Inbox, Internal, InvalidArgument, TooLarge, Unavailable
from acmi_bus.bus.core import Part
from acmi_bus.bus.memory import projections
from acmi_bus.bus.redis import reads
from acmi_bus.schemas import limits
from support.processes import eventually

ROOT = Path(__file__).parents[2]


def parts_of(kind):
    for name, member in inspect.getmembers(kind):
        if isinstance(member, Part) and not name.startswith("_"):
            yield member.build
            yield from parts_of(member.build)


def own_types_in(annotation, found):
    for inner in (typing.get_origin(annotation), *typing.get_args(annotation)):
        if inner is not None:
            own_types_in(inner, found)
    if (
        isinstance(annotation, type)
        and annotation.__module__.startswith("acmi_bus")
        and annotation not in found
    ):
        found.add(annotation)
        for name, field in typing.get_type_hints(annotation).items():
            if not name.startswith("_"):
                own_types_in(field, found)


def test_every_type_that_a_method_returns_is_exported():
    returned = set()
    for kind in (Bus, Inbox, *parts_of(Bus)):
        for name, method in inspect.getmembers(kind, inspect.isfunction):
            if not name.startswith("_"):
                own_types_in(typing.get_type_hints(method).get("return"), returned)
    assert {sdk.Claim, sdk.Message, sdk.Page} <= returned
    assert {kind.__name__ for kind in returned if getattr(sdk, kind.__name__, None) is not kind} == set()


def test_help_describes_every_part():
    text = pydoc.plain(pydoc.render_doc(Bus))
    for name, member in vars(Bus).items():
        if isinstance(member, Part) and not name.startswith("_"):
            assert f"{name} = {member!r}\n |      {member.build.__doc__.splitlines()[0]}" in text


def test_the_blocking_types_are_up_to_date():
    generator = runpy.run_path(str(ROOT / "ops/dev/blocking_types.py"))
    assert generator["STUB"].read_text() == generator["stub"](), "run ops/dev/blocking_types.py"


def test_a_blocking_handle_of_another_agent_makes_batches(settings):
    with BlockingBus.connect(settings=settings) as bus:
        with bus.as_agent("a") as own:
            (posted,) = own.batch(own.later.timeline.append("thread:t", summary="one"))
        assert posted.event["source"] == "a"
        assert bus.timeline.size("thread:t") == 1


async def test_only_the_owner_closes_the_connections(settings, server):
    others = len(server.client.client_list())
    async with Bus.connect(settings=settings) as bus:
        async with bus.as_agent("a") as borrowed:
            await borrowed.signals.set("agent:a", "step", 1)
        for step in range(2, 50):
            await bus.signals.set("agent:a", "step", step)
    assert server.client.get("acmi:agent:a:signals") == b'{"step":49}'
    async with bus:
        for step in range(50, 60):
            await bus.signals.set("agent:a", "step", step)
    assert server.client.get("acmi:agent:a:signals") == b'{"step":59}'
    await eventually(lambda: len(server.client.client_list()) == others)


@pytest.mark.parametrize(
    ("call", "field"),
    [
        (lambda bus: bus.log.read(-5), "after"),
        (lambda bus: bus.log.read(True), "after"),
        (lambda bus: bus.claims.blocking("Makefile"), "paths"),
        (lambda bus: bus.log.read("5"), "after"),
        (lambda bus: bus.history.state("agent:a", position=-1), "position"),
        (lambda bus: bus.inbox("a").read(order="newest"), "order"),
        (lambda bus: bus.inbox("a").read(wait_s=-1), "wait_s"),
        (lambda bus: bus.profile.write("agent:a", {}, mode="append"), "mode"),
        (lambda bus: bus.claims.acquire("x", agent="a", ttl_s=0), "ttl_s"),
        (lambda bus: bus.claims.acquire("x"), "agent"),
        (
            lambda bus: bus.timeline.append("thread:t", source="a", summary="s", correlation_id=""),
            "correlation_id",
        ),
        (lambda bus: bus.work.create("w", {}, depends_on=["w"]), "depends_on"),
        (lambda bus: bus.memory.store_many([{"content": " "}]), "memories.0.content"),
    ],
)
async def test_an_error_names_pythons_argument(bus, call, field):
    with pytest.raises(InvalidArgument, match=f"^{field}: ") as refusal:
        await call(bus)
    assert refusal.value.field == field


async def test_a_bad_command_is_a_bug_and_no_outage(bus):
    with pytest.raises(Internal):
        await bus._handle.engine.store.call("XRANGE", "acmi-bus:log", "nonsense", "+")
    with pytest.raises(Internal):
        await bus._handle.engine.views.get(reads.number("ZCOUNT", "acmi:x", "nonsense", 1).or_else(0))


async def test_a_search_with_no_room_for_a_row_still_ends(bus):
    await bus.timeline.append("thread:t", source="a", summary="only")
    page = await asyncio.wait_for(bus.timeline.search(["thread:t"], max_bytes=0), 60)
    assert [row["summary"] for row in page.rows] == ["only"]


async def test_the_limit_of_subscriptions_holds_under_a_race(bus, settings, monkeypatch):
    monkeypatch.setattr(limits, "SUBSCRIPTIONS", 40)
    async with Bus.connect(settings=settings) as other:
        adds = [handle.subscriptions.add("a", f"t{n}") for n, handle in enumerate([bus, other] * 36)]
        outcomes = await asyncio.gather(*adds, return_exceptions=True)
    assert len(await bus.subscriptions.all("a")) == 40
    assert sum(isinstance(outcome, TooLarge) for outcome in outcomes) == 32


async def test_the_limits_hold_within_a_batch(bus, monkeypatch):
    monkeypatch.setattr(limits, "SUBSCRIPTIONS", 3)
    with pytest.raises(TooLarge):
        await bus.batch(*(bus.subscriptions.add("a", f"t{n}") for n in range(4)))
    with pytest.raises(TooLarge):
        await bus.batch(*(bus.signals.set("agent:a", name, "x" * 400_000) for name in "abc"))
    assert await bus.log.head() == 0


async def test_racing_merges_cannot_grow_a_document_past_the_limit(bus):
    merges = [bus.signals.set("agent:a", f"k{n}", "x" * 200_000) for n in range(12)]
    outcomes = await asyncio.gather(*merges, return_exceptions=True)
    assert len(await bus.signals.all("agent:a")) == 5
    assert sum(isinstance(outcome, TooLarge) for outcome in outcomes) == 7


@pytest.mark.parametrize(("stored", "size"), [(0, 100), (0, 1_500), (900_000, 5)])
async def test_racing_merges_are_decided_again_only_once_they_may_have_used_the_room(
    bus, monkeypatch, stored, size
):
    await bus.signals.set("agent:a", "base", "x" * stored)
    await bus.signals.all("agent:a")
    log, sent = bus._handle.engine.log, []
    append = log.append
    monkeypatch.setattr(log, "append", lambda each: sent.append(each) or append(each))
    await asyncio.gather(*(bus.signals.set("agent:a", f"k{n % 5}", "x" * size) for n in range(2_000)))
    assert len(sent) <= (2_000 if size < 1_000 else 6_000)


async def test_a_merge_must_fit_beside_a_replacement_that_races_it(bus):
    large = {"large": "x" * 600_000}
    await bus.batch(*(bus.profile.set("agent:a", large) for _ in range(2)))
    with pytest.raises(TooLarge):
        await bus.batch(bus.profile.set("agent:b", large), bus.profile.merge("agent:b", {"more": large}))
    with pytest.raises(TooLarge):
        await asyncio.gather(bus.profile.set("agent:b", large), bus.profile.merge("agent:b", {"more": large}))
    assert "more" not in await bus.profile.get("agent:b")


async def test_a_query_of_many_words_is_refused_before_any_search(bus):
    with pytest.raises(TooLarge, match=r"^query: takes at most 50 words"):
        await bus.timeline.search(["thread:t"], query=" ".join(f"w{n}" for n in range(20_000)))


@pytest.mark.parametrize("fault", [OSError(24, "Too many open files"), MemoryError()])
async def test_a_fault_of_the_process_parks_nothing(bus, monkeypatch, fault):
    def fail(record):
        raise fault

    with monkeypatch.context() as patched:
        patched.setattr(projections, "_packed", fail)
        stored = await bus.memory.store("The deploy key is in the vault.")
        with pytest.raises(Unavailable, match="nothing is lost"):
            await bus.memory.get(stored["id"])
    assert (await bus.memory.get(stored["id"]))["content"] == stored["content"]
    assert (await bus.log.pulse())["parked_count"] == 0


OUT_OF_DESCRIPTORS = """
import asyncio, os, resource, sys
from acmi_bus.bus import Bus, Unavailable

async def main():
    async with Bus.connect() as bus:
        await bus.log.head()
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        held = []
        try:
            while True:
                held.append(os.dup(0))
        except OSError:
            pass
        try:
            await bus.memory.get(sys.argv[1])
        except Unavailable:
            print("refused")
        for descriptor in held:
            os.close(descriptor)
        print((await bus.memory.get(sys.argv[1]))["content"])

asyncio.run(main())
"""


async def test_a_reader_that_is_out_of_file_descriptors_hides_no_memory(settings, server, env):
    async with Bus.connect(settings=settings) as writer:
        stored = await writer.memory.store("The deploy key is in the vault.")
    server.client.delete(*set(server.client.keys()) - {b"acmi-bus:log"})  # as if nobody had projected it
    run = subprocess.run(
        [sys.executable, "-c", OUT_OF_DESCRIPTORS, stored["id"]],
        env=env,
        capture_output=True,
        text=True,
        input="",
    )
    assert run.stdout.splitlines() == ["refused", "The deploy key is in the vault."], run.stderr


async def test_a_tool_spells_the_argument_its_own_way(tools):
    assert (await tools.refused("acmi_claim", "invalid_argument", action="next")).startswith("agentId: ")
    arguments = {"action": "acquire", "agentId": "a", "resource": "x", "ttl": -1}
    assert (await tools.refused("acmi_claim", "invalid_argument", **arguments)).startswith("ttl: ")


@pytest.mark.parametrize(
    ("words", "option"),
    [
        (["claim", "acquire", "x", "--agent", "a", "--ttl", "-1"], "--ttl"),
        (["claim", "acquire", "x"], "--agent"),
        (["post", "t", "hello", "--parent", ""], "--parent"),
        (["history", "agent:a", "--as-of", "soon"], "--as-of"),
        (["adopt", "--from", "nonsense"], "--from"),
        (["get", "agent:a", "--limit", "-1"], "--limit"),
        (["inbox", "a", "--ack", "nonsense"], "--ack"),
        (["memory", "thread", "m", "--depth", "0"], "--depth"),
        (["memory", "context", "x" * 300], "context"),
    ],
)
def test_a_command_names_its_option(env, words, option):
    run = subprocess.run(
        [sys.executable, "-m", "acmi_bus.cli", *words], env=env, capture_output=True, text=True
    )
    assert (run.returncode, run.stderr.split(": ")[1]) == (2, option)


def test_names_that_are_imported_on_first_use_are_listed_too():
    names = {}
    exec("from acmi_bus.bus import *", names)
    assert {"Bus", "BlockingBus", "Token"} <= names.keys() & set(dir(sdk))
    assert not {"redis", "client", "import_module"} & names.keys()
    assert not hasattr(sdk, "Missing")
