import asyncio
import contextlib
import random
import subprocess
import sys
from dataclasses import replace

import pytest

from acmi_bus.bus import Bus
from acmi_bus.schemas.errors import Conflict, Forbidden, InvalidArgument, NotFound
from support.processes import cli_json, environment, run_cli
from support.redis_server import RedisServer

WORDS = ["cache", "deploy", "queue", "token", "index", "schema", "retry", "alert"]


async def ranking(bus, query):
    return {item["id"]: item["score"] for item in (await bus.memory.recall(query, limit=100)).items}


async def churn(bus, rng, ids, steps):
    """Every kind of write, on memories chosen at random."""
    memory = bus.memory
    for _ in range(steps):
        text, context = " ".join(rng.choices(WORDS, k=3)), rng.choice([None, "a", "b"])
        if len(ids) < 6 or rng.random() < 0.35:
            provenance = {"responds_to": rng.choice(ids)} if ids else None
            ids.append((await memory.store(text, context=context, provenance=provenance, work_id="w"))["id"])
            continue
        one, other = rng.sample(ids, 2)
        with contextlib.suppress(Conflict, NotFound, InvalidArgument):
            match rng.randrange(9):
                case 0:
                    await memory.delete(one)
                case 1:
                    await memory.supersede(one, other)
                case 2:
                    ids.append((await memory.consolidate([one, other], text))["id"])
                case 3:
                    await memory.suppress(one, 0.3)
                case 4:
                    await memory.update(one, {"context": context, "provenance": {"responds_to": other}})
                case 5:
                    for edge in (await memory.graph.edges(one)).rows[:1]:
                        await memory.graph.unlink(edge["source"], edge["target"])
                case 6:
                    for item in (await memory.recall(text)).items[:1]:
                        await memory.feedback(item["id"], rng.random() < 0.5)
                case _:
                    await memory.graph.link(one, other)


async def test_processes_share_one_memory_and_a_replay_gives_the_same_state(bus, settings):
    ids = []
    async with Bus.connect(settings=settings, agent="other") as other:
        await asyncio.gather(churn(bus, random.Random(1), ids, 150), churn(other, random.Random(2), ids, 150))
        followed = [pytest.approx(await ranking(other, word), abs=0.002) for word in WORDS]
        assert followed == [await ranking(bus, word) for word in WORDS]
    async with Bus.connect(settings=settings) as newcomer:
        assert followed == [await ranking(newcomer, word) for word in WORDS]
    assert (await bus.log.status())["parked"] == {}
    stats = await bus.memory.stats()
    assert (await bus.custody.verify()).difference_count == 0
    await bus.custody.purge()
    assert (await bus.custody.verify()).difference_count == 0
    await bus.custody.rebuild()
    assert await bus.memory.stats() == stats


async def test_a_purge_leaves_nothing_of_a_deleted_memory(bus, server):
    memory = await bus.memory.store("hunter2 is the password", context="hunter2", metadata={"a": "hunter2"})
    await bus.memory.update(memory["id"], {"provenance": {"said": "hunter2"}})
    await bus.memory.store("another memory")
    await bus.memory.delete(memory["id"])
    await bus.custody.purge()
    server.client.config_set("rdbcompression", "no")
    stored = b"".join(key + server.client.dump(key) for key in server.client.scan_iter())
    assert b"another memory" in stored
    assert b"hunter2" not in stored


async def test_the_index_forgets_what_the_log_has_lost(tmp_path):
    with RedisServer() as server:
        async with Bus.connect(server.url) as bus:
            await bus.memory.store("note that is saved")
            await bus.memory.recall("note")
            server.client.save()
            await bus.memory.store("note that is lost")
            await bus.memory.recall("note")
            server.kill()
            server.start()
            await bus.memory.store("note in its position")
            found = (await bus.memory.recall("note")).items
    assert {item["content"] for item in found} == {"note that is saved", "note in its position"}


async def test_a_recall_catches_up_on_more_changes_than_one_page(bus):
    await bus.memory.recall("anything")
    for start in (0, 1_000, 2_000):
        await bus.memory.store_many([{"content": f"item n{n}"} for n in range(start, start + 700)])
    replies = await asyncio.gather(*(bus.memory.recall("item") for _ in range(4)))
    assert [reply.metadata["candidateCount"] for reply in replies] == [2_100] * 4


async def test_tenants_share_no_memory_and_a_reader_writes_none(bus, settings):
    memory = await bus.memory.store("ours alone")
    async with Bus.connect(settings=settings, tenant="other") as other:
        assert (await other.memory.recall("alone")).items == []
    reader = bus.as_caller(replace(bus.caller, read_only=True))
    assert (await reader.memory.recall("alone")).items
    for write in (
        reader.memory.store("x"),
        reader.memory.feedback(memory["id"], True),
        reader.memory.delete(memory["id"]),
    ):
        with pytest.raises(Forbidden):
            await write


async def test_bootstrap_brings_what_is_known_of_the_agents_work_then_its_own(tools, bus):
    coder, reviewer = bus.as_agent("coder"), bus.as_agent("reviewer")
    await reviewer.memory.store("not the coder's business")
    await reviewer.memory.store("login needs the new cookie flag", work_id="login")
    await reviewer.memory.store("the handoff is about flaky tests", correlation_id="c-1")
    own = [await coder.memory.store(f"own note {number}") for number in range(20)]
    await coder.memory.store("oversized " * 1_000)
    await coder.memory.feedback(own[0]["id"], True)
    await coder.memory.suppress(own[19]["id"])
    await tools.acmi_bootstrap(agentId="coder")
    await tools.acmi_work_create(id="login", title="Fix login")
    await tools.acmi_claim(agentId="coder", action="acquire", resource="work:login")
    handoff = {"kind": "handoff", "summary": "@coder yours", "correlationId": "c-1"}
    await tools.acmi_event(namespace="thread", id="t", source="reviewer", **handoff)
    briefed = [memory["content"] for memory in (await tools.acmi_bootstrap(agentId="coder"))["memories"]]
    assert set(briefed[:2]) == {"login needs the new cookie flag", "the handoff is about flaky tests"}
    assert briefed[2] == "own note 0"
    assert len(briefed) == 8
    assert all(text.startswith("own note") and text != "own note 19" for text in briefed[2:])


async def test_memories_are_found_by_what_they_cite(tools):
    cited = await tools.memory_store(
        content="learned", work_id="work:login", provenance={"correlation_id": "c-7"}
    )
    assert cited["provenance"]["workId"] == "login"
    for source, expected in (("work:login", [cited["id"]]), ("c-7", [cited["id"]]), ("c-8", [])):
        assert [
            item["id"] for item in (await tools.graph_query(operation="citing", id=source))["items"]
        ] == expected


async def test_a_cut_page_of_citations_goes_on_past_those_that_the_caller_does_not_see(bus):
    for number in range(8):
        await bus.in_project("blog" if number % 2 else "shop").memory.store(f"note {number}", work_id="w")
    memory = bus.in_project("shop").memory
    whole = await memory.citing("work:w")
    rest = await memory.citing("work:w", cursor=whole.cursor_keeping(3))
    assert len(whole.rows) == 4
    assert [row["id"] for row in rest.rows] == [whole.rows[3]["id"]]


def test_a_process_that_stores_and_bootstraps_loads_no_index(env):
    script = """
import asyncio, sys
from acmi_bus.bus import Bus
async def main():
    async with Bus.connect(agent="coder") as bus:
        await bus.memory.store("remember this")
        assert len((await bus.sessions.bootstrap()).memories) == 1
asyncio.run(main())
assert not {"numpy", "fastembed"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], env=env | environment(ACMI_EMBEDDING_MODEL=""), check=True)


def test_the_command_stores_recalls_and_deletes(env):
    first = run_cli(
        env, "memory", "store", "-", "-c", "web", stdin="Use \x1b[31m uv to install\n"
    ).stdout.strip()
    second = cli_json(env, "memory", "store", "Agreed", "--class", "episodic", "--metadata", '{"n":1}')
    run_cli(env, "memory", "link", second["id"], first)
    shown = run_cli(env, "memory", "recall", "installing", "--neighbors", "1").stdout
    assert "\\x1b[31m uv" in shown
    assert "RESPONDS_TO, distance 1" in shown
    assert "--yes" in run_cli(env, "memory", "delete", first).stdout
    assert cli_json(env, "memory", "delete", first, "--yes")["removedEdges"] == 1
    assert cli_json(env, "memory", "get", first, status=1)["code"] == "not_found"
