import asyncio
import time

import pytest

from acmi_bus.bus import Bus
from acmi_bus.bus.core.change import Change
from acmi_bus.bus.memory import keys, learning
from acmi_bus.bus.memory.index.activation import DAY_MS, HOUR_MS
from acmi_bus.bus.memory.index.weights import MAX_WEIGHT, MIN_WEIGHT
from acmi_bus.schemas.errors import Conflict
from acmi_bus.schemas.memory import MemoryImported
from benchmarks.recall_quality import feedback_stream
from support.processes import cli_json


async def aged(bus, name, content, age_ms, memory_class="semantic", activation=0.8, inhibition=0.0):
    """Redis's clock cannot be set, so an old memory is written the way an import writes one."""
    then = int(time.time() * 1000) - age_ms
    event = MemoryImported(
        key=f"memory:{name}",
        content=content,
        memory_class=memory_class,
        activation=activation,
        inhibition=inhibition,
        created_ms=then,
        at_ms=then,
        revision=0,
    )
    await bus._handle.writer.write(Change([event]))


async def recalled(bus, query):
    return [item["id"] for item in (await bus.memory.recall(query)).items]


async def test_activation_halves_by_class(bus):
    half_lives = {
        "episodic": 12 * HOUR_MS,
        "semantic": 7 * DAY_MS,
        "procedural": 7 * DAY_MS,
        "entity": 30 * DAY_MS,
    }
    for name, age_ms in half_lives.items():
        await aged(bus, name, f"about {name}", age_ms, name)
        assert (await bus.memory.get(name))["activation"] == pytest.approx(0.4, abs=0.001)


async def test_age_reorders_equals_and_never_buries_the_only_answer(bus):
    await aged(bus, "fresh", "the proxy timeout is 30", HOUR_MS)
    await aged(bus, "stale", "the proxy timeout is 60", 40 * DAY_MS)
    await aged(bus, "ancient", "the proxy certificate lives in vault", 3_000 * DAY_MS, "episodic")
    for number in range(30):
        await aged(bus, f"hot{number}", f"proxy note {number}", 0, activation=1.0)
    assert (await recalled(bus, "proxy timeout"))[:2] == ["fresh", "stale"]
    assert (await recalled(bus, "proxy certificate"))[0] == "ancient"
    assert len((await bus.memory.context(limit=100)).items) == 33


async def test_feedback_lifts_and_lowers_even_a_faded_memory(tools, bus):
    for name in "abc":
        await aged(bus, name, f"lint rule {name}{name}", 900 * DAY_MS)
    first, middle, last = await recalled(bus, "lint rule")
    lifted = await tools.memory_feedback(memory_id=last, useful=True)
    assert lifted["activation_after"] > lifted["activation_before"]
    assert (await tools.memory_get(memory_id=last))["activation"] == pytest.approx(
        lifted["activation_after"], abs=1e-3
    )
    for _ in range(12):
        await tools.memory_feedback(memory_id=first, useful="false")
    assert await recalled(bus, "lint rule") == [last, middle, first]


async def test_weights_changed_is_truthful_and_weights_stay_within_bounds(bus):
    judged = await bus.memory.store("queue depth alarm", confidence=0.0)
    await bus.memory.store("queue notes", confidence=1.0)
    assert not (await bus.memory.feedback(judged["id"], True))["weights_changed"]
    changes = []
    for _ in range(120):
        before = (await bus.memory.stats())["weights"]
        await bus.memory.recall("queue depth alarm")
        changes.append((await bus.memory.feedback(judged["id"], True))["weights_changed"])
        after = (await bus.memory.stats())["weights"]
        assert changes[-1] == (after != before)
    assert changes[0]
    assert (after["lexical"], after["confidence"]) == (MAX_WEIGHT, MIN_WEIGHT)


async def test_feedback_teaches_the_ranking_once_whichever_process_served_the_recall(bus, settings, server):
    judged = (await bus.memory.store("queue depth alarm", confidence=0.0))["id"]
    await bus.memory.store("queue notes")
    async with Bus.connect(settings=settings, agent="coder") as replica:
        await replica.memory.recall("queue depth alarm")
        async with asyncio.timeout(30):
            while not server.client.exists(keys.IMPRESSIONS):
                await asyncio.sleep(0.01)
        assert not (await bus.as_agent("stranger").memory.feedback(judged, True))["weights_changed"]
        assert (await bus.as_agent("coder").memory.feedback(judged, True))["weights_changed"]
        assert not (await replica.memory.feedback(judged, True))["weights_changed"]


def test_the_command_retires_a_memory(env):
    old = cli_json(env, "memory", "store", "The port is 80")["id"]
    assert cli_json(env, "memory", "retire", old)["retired"] == old
    assert cli_json(env, "memory", "get", old)["withdrawn"]


def test_the_commands_feedback_teaches_the_ranking(env):
    judged = cli_json(env, "memory", "store", "queue depth alarm", "--confidence", "0")["id"]
    cli_json(env, "memory", "recall", "queue depth alarm")
    assert cli_json(env, "memory", "feedback", judged, "useful")["weights_changed"]


async def test_what_recalls_showed_is_bounded_and_a_full_redis_still_recalls(settings, server, monkeypatch):
    monkeypatch.setattr(learning, "_KEPT", 25)
    async with Bus.connect(settings=settings) as bus:
        await bus.memory.store_many([{"content": f"note {number}"} for number in range(10)])
    for agent in "abcd":
        async with Bus.connect(settings=settings, agent=agent) as bus:
            await bus.memory.recall("note")
    assert server.client.hlen(keys.IMPRESSIONS) == 25
    server.client.config_set("maxmemory", 1)
    try:
        async with Bus.connect(settings=settings) as bus:
            assert len(await recalled(bus, "note")) == 10
    finally:
        server.client.config_set("maxmemory", 0)


async def test_a_stream_of_feedback_improves_the_ranking_of_memories_that_got_none(bus):
    before, after = await feedback_stream(bus, topics=60)
    assert after > before + 0.1


async def test_suppression_inhibits_by_its_amount_and_fades(tools, bus):
    for name in ("plain", "slight", "hidden"):
        await aged(bus, name, f"flaky test {name}", 0)
    assert (await tools.memory_suppress(memory_id="slight", amount=0.25))["activation"] == pytest.approx(
        0.6, abs=1e-3
    )
    await tools.memory_suppress(memory_id="hidden")
    plain, slight = (await bus.memory.recall("flaky test", semantic=False)).items
    assert (slight["id"], slight["suppressed"]) == ("slight", True)
    assert slight["score"] == pytest.approx(0.75 * plain["score"], rel=0.03)
    assert (await tools.memory_get(memory_id="hidden"))["suppressed"]
    await aged(bus, "returning", "flaky test again", 14 * DAY_MS, inhibition=1.0)
    await aged(bus, "recovered", "flaky test healed", 60 * DAY_MS, inhibition=1.0)
    found = {item["id"]: item["suppressed"] for item in (await bus.memory.recall("flaky")).items}
    assert (found["returning"], found["recovered"]) == (True, False)
    await tools.refused("memory_suppress", "invalid_argument", memory_id="plain", amount=2)


async def test_supersession_lasts_and_writes_both_edges(tools, bus):
    old, new = [
        (await tools.memory_store(content=f"Deploys go out on {day}"))["id"] for day in ("Monday", "Friday")
    ]
    for _ in range(2):
        await tools.memory_supersede(new_memory_id=new, old_memory_id=old)
    await tools.memory_feedback(memory_id=old, useful=True)
    assert await recalled(bus, "deploys monday") == [new]
    assert (await tools.memory_get(memory_id=old))["supersededBy"] == new
    edges = (await tools.graph_query(operation="neighbors", id=old))["neighbors"]
    assert {(e["source"], e["type"]) for e in edges} == {(new, "SUPERSEDES"), (old, "SUPERSEDED_BY")}
    history = await tools.memory_recall(query="deploys", include_neighbors=True, edge_types=["SUPERSEDES"])
    assert [item["id"] for item in history["items"]] == [new, old]
    assert len((await tools.memory_recall(query="deploys", include_neighbors=True))["items"]) == 1
    await tools.refused("memory_supersede", "conflict", new_memory_id=old, old_memory_id=new)
    await tools.refused("memory_supersede", "invalid_argument", new_memory_id=new, old_memory_id=new)
    assert (await tools.memory_store(content="Deploys go out on Monday"))["id"] != old


async def test_of_rival_replacements_one_wins(bus):
    old, *rivals = [(await bus.memory.store(f"version {number}"))["id"] for number in range(9)]
    outcomes = await asyncio.gather(
        *(bus.memory.supersede(new, old) for new in rivals), return_exceptions=True
    )
    assert sum(isinstance(outcome, Conflict) for outcome in outcomes) == 7
    assert len((await bus.memory.graph.edges(old)).rows) == 2


async def test_a_summary_comes_in_place_of_its_sources(tools):
    sources = [
        (await tools.memory_store(content=f"invoice rule {n}", context="billing"))["id"] for n in range(3)
    ]
    summary = await tools.memory_consolidate(source_ids=sources, content="All the invoice rules")
    assert (summary["provenance"]["derivedFrom"], summary["context"]) == (sources, "billing")
    for reply in (await tools.memory_context(context="billing"), await tools.memory_recall(query="invoice")):
        assert [item["id"] for item in reply["items"]] == [summary["id"]]
    again = await tools.memory_consolidate(source_ids=sources, content="All the invoice rules")
    assert again["id"] == summary["id"]
    edges = (await tools.graph_query(operation="neighbors", id=summary["id"]))["neighbors"]
    assert sorted((e["type"], e["target"]) for e in edges) == [
        ("CONSOLIDATED_FROM", s) for s in sorted(sources)
    ]
    await tools.refused("memory_consolidate", "invalid_argument", source_ids=[], content="of nothing")


async def test_a_summary_takes_its_sources_context_however_they_spell_it(bus):
    sources = await bus.memory.store_many(
        [{"content": "net 30", "context": "Billing"}, {"content": "in euros", "context": "billing"}]
    )
    summary = await bus.memory.consolidate([source["id"] for source in sources], "All the rules")
    assert summary["context"].lower() == "billing"


async def test_an_unknown_id_is_refused_and_nothing_is_written(tools, bus):
    known = (await tools.memory_store(content="known"))["id"]
    head = await bus.log.head()
    for tool, field, arguments in (
        ("memory_feedback", "memory_id", {"useful": True}),
        ("memory_suppress", "memory_id", {}),
        ("memory_get", "memory_id", {}),
        ("memory_delete", "memory_id", {}),
        ("memory_update", "memory_id", {"patch": {"confidence": 0.5}}),
        ("memory_link", "target_memory_id", {"source_memory_id": known}),
        ("memory_link", "source_memory_id", {"target_memory_id": known}),
        ("memory_unlink", "target_memory_id", {"source_memory_id": known}),
        ("memory_supersede", "old_memory_id", {"new_memory_id": known}),
        ("memory_supersede", "new_memory_id", {"old_memory_id": known}),
        ("memory_consolidate", "source_ids", {"content": "summary"}),
        ("memory_store_with_link", "target_memory_id", {"content": "reply"}),
        ("memory_thread", "start_id", {}),
        ("graph_query", "id", {"operation": "neighbors"}),
    ):
        assert (await tools.refused(tool, "not_found", **arguments, **{field: "nope"})).startswith(field)
    assert await bus.log.head() == head
