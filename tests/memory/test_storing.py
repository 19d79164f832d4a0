import asyncio
import json

from acmi_bus.bus import Bus


async def test_a_memory_comes_back_as_it_went_in_with_its_author(tools, bus):
    metadata = {"big": 2**70, "none": None, "empty": [], "ratio": 0.1, "字": {}}
    stored = await bus.as_agent("coder").memory.store(
        "12345", memory_class="entity", context="web", metadata=metadata
    )
    read = await tools.memory_get(memory_id=stored["id"])
    expected = {
        "content": "12345",
        "class": "entity",
        "context": "web",
        "metadata": metadata,
        "author": "coder",
    }
    for memory in (stored, read):
        assert memory.items() >= (expected | {"tokenEstimate": 2, "revision": 0, "suppressed": False}).items()
    assert read["createdAt"] == stored["createdAt"] < 1e11


async def test_the_very_same_store_again_reinforces_one_memory(tools):
    first, second = [
        await tools.memory_store(content="Use uv", metadata=order)
        for order in ({"a": 1, "b": 2}, {"b": 2, "a": 1})
    ]
    assert (second["id"], second["reinforced"]) == (first["id"], True)
    assert second["activation"] > first["activation"]
    assert (await tools.memory_store(content="Use uv", context="other"))["id"] != first["id"]


async def test_simultaneous_identical_stores_from_two_connections_make_one_memory(bus, settings):
    async with Bus.connect(settings=settings) as other:
        stored = await asyncio.gather(*(each.memory.store("same") for each in (bus, other) * 5))
    assert len({memory["id"] for memory in stored}) == (await bus.memory.stats())["memories"] == 1


async def test_a_repeat_is_noticed_while_the_views_are_behind(bus, server):
    first = await bus.memory.store("same")
    await bus.memory.stats()
    server.client.delete("acmi-bus:checkpoints", *server.client.scan_iter("acmi-bus:memory:*"))
    assert (await bus.memory.store("same"))["id"] == first["id"]


async def test_a_store_leaves_its_projection_to_a_batch_however_long_its_writer_paused(bus, monkeypatch):
    pauses = []
    monkeypatch.setattr(bus._handle.engine.log, "on_append", lambda *told: pauses.append(told[-1]))
    await bus.memory.store("Prices are in cents")
    await bus.work.create("one", {"title": "Someone may wait for this"})
    assert pauses[0] == 0 < pauses[-1]


async def test_an_idempotency_key_repeats_the_result_and_not_the_effect(tools, bus):
    memory = await tools.memory_store(content="once", idempotencyKey="store")
    assert await tools.memory_store(content="once", idempotencyKey="store") == memory
    for call, arguments in (
        (tools.memory_feedback, {"useful": True}),
        (tools.memory_suppress, {"amount": 0.1}),
    ):
        arguments |= {"memory_id": memory["id"], "idempotencyKey": str(arguments)}
        assert await call(**arguments) == await call(**arguments)
    assert await bus.log.head() == 3
    await tools.refused("memory_store", "conflict", content="other", idempotencyKey="store")


async def test_bad_memories_are_refused_by_field(tools):
    for field, arguments in (
        ("content", {"content": " \n"}),
        ("memory_class", {"content": "x", "memory_class": "preference"}),
        ("confidence", {"content": "x", "confidence": 1.5}),
        ("context", {"content": "x", "context": "a\x00b"}),
    ):
        assert (await tools.refused("memory_store", "invalid_argument", **arguments)).startswith(field)
    assert "1 MiB" in await tools.refused("memory_store", "too_large", content="x" * (2**20 + 1))


async def test_a_large_memory_is_read_in_parts(tools):
    content = "长 long text " * 8_000
    stored = await tools.memory_store(content=content)
    assert len(tools.last_text.encode()) <= 24_000
    arguments, text = (await tools.memory_get(memory_id=stored["id"]))["truncated"]["arguments"], ""
    assert len(tools.last_text.encode()) <= 24_000
    while arguments["cursor"]:
        part = await tools.memory_get(**arguments)
        text, arguments["cursor"] = text + part["value"], part.get("next_cursor")
    assert json.loads(text)["content"] == content


async def test_batches_are_atomic(tools, bus):
    error = await tools.refused(
        "memory_store_batch",
        "invalid_argument",
        memories=[{"content": "good"}, {"content": "x", "colour": 1}],
    )
    assert error.startswith("memories.1.colour")
    assert await bus.log.head() == 0
    batch = [
        {"content": "a", "id": "first"},
        {"content": "b", "memoryClass": "entity"},
        {"content": "c"},
        {"content": "c"},
    ]
    a, b, c, again = (await tools.memory_store_batch(memories=batch))["items"]
    assert (a["id"], b["class"], again["id"]) == ("first", "entity", c["id"])
    await tools.refused("memory_store_batch", "conflict", memories=[{"content": "usurper", "id": "first"}])
    links = [
        {"source_memory_id": "first", "target_memory_id": target} for target in (b["id"], c["id"], "nope")
    ]
    await tools.refused("memory_link_batch", "not_found", links=links)
    assert (await bus.memory.stats())["edges"] == 0
    assert (
        len((await tools.memory_link_batch(links=links[:2]))["items"])
        == (await bus.memory.stats())["edges"]
        == 2
    )


async def test_an_update_moves_a_memory_and_checks_its_revision(tools):
    memory_id = (await tools.memory_store(content="portable", context="a"))["id"]
    await tools.memory_store(content="everywhere")
    assert (await tools.memory_recall(query="portable", context="a"))["items"]
    updated = await tools.memory_update(memory_id=memory_id, patch={"context": "b"}, expected_revision=0)
    assert (updated["context"], updated["revision"]) == ("b", 1)
    assert not (await tools.memory_recall(query="portable", context="a"))["items"]
    assert await tools.memory_list_contexts() == {
        "ok": True,
        "contexts": ["b"],
        "counts": {"b": 1},
        "unscopedCount": 1,
    }
    await tools.refused(
        "memory_update", "conflict", memory_id=memory_id, patch={"confidence": 0}, expected_revision=0
    )
    assert "supersedes" in await tools.refused(
        "memory_update", "invalid_argument", memory_id=memory_id, patch={"content": "x"}
    )
    await tools.memory_update(memory_id=memory_id, patch={"context": None})
    assert (await tools.memory_recall(query="portable", context="a"))["items"]


async def test_deleting_takes_two_calls_and_removes_the_edges(tools):
    kept = (await tools.memory_store(content="secret's neighbour"))["id"]
    doomed = (await tools.memory_store_with_link(content="secret token", target_memory_id=kept))["memory"][
        "id"
    ]
    await tools.refused("memory_delete", "invalid_argument", memory_id=doomed, confirm=doomed)
    assert (await tools.memory_delete(memory_id=doomed))["dry_run"]
    await tools.refused("memory_delete", "invalid_argument", memory_id=doomed, confirm=True)
    await tools.refused("memory_delete", "conflict", memory_id=doomed, confirm=doomed, expected_revision=3)
    assert (await tools.memory_recall(query="token"))["items"]
    deleted = await tools.memory_delete(memory_id=doomed, confirm=doomed)
    assert (deleted["deleted"], deleted["removedEdges"]) == (doomed, 1)
    assert not (await tools.memory_recall(query="token"))["items"]
    assert (await tools.graph_query(operation="neighbors", id=kept))["neighbors"] == []
    assert (await tools.memory_store(content="secret token"))["id"] != doomed


async def test_a_memory_with_more_edges_than_one_append_holds_can_be_deleted(bus):
    hub, *others = [
        memory["id"] for memory in await bus.memory.store_many([{"content": f"n{n}"} for n in range(601)])
    ]
    for relationship in ("A", "B"):
        await bus.memory.graph.link_many([(other, hub, relationship) for other in others])
    assert (await bus.memory.delete(hub)).removed_edges == 1_200
    assert await bus.memory.graph.edge_types() == {}
