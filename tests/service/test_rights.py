"""What a token may do, tried through every tool that the server lists."""

import json

import pytest
from mcp.shared.exceptions import MCPError

from support.http_client import http_tools
from support.service import create_token

BOSS = {"namespace": "agent", "id": "boss"}
THREAD = {"namespace": "thread", "id": "plans"}
SECRET = "aubergine"


@pytest.fixture
async def world(service, token_for):
    """The agent `boss` has one of everything. Gives the ids that calls need."""
    async with http_tools(service, await token_for("boss")) as boss:
        await boss.acmi_bootstrap()
        await boss.acmi_profile(**BOSS, profile={"role": SECRET})
        await boss.acmi_signal(**BOSS, signals={"focus": SECRET})
        await boss.acmi_rollup_set(rollup={"done": SECRET})
        await boss.acmi_spawn()
        await boss.acmi_active(threadKey="plans")
        await boss.acmi_event(**THREAD, summary=SECRET, correlationId="plan")
        for item in ("login", "spare"):
            await boss.acmi_work_create(id=item, title=SECRET)
        claim = await boss.acmi_claim(action="acquire", resource="work:login")
        await boss.acmi_claim(action="acquire", resource="path:src")
        one, two = [(await boss.memory_store(content=f"{SECRET} {word}", context="c"))["id"] for word in "ab"]
        await boss.memory_link(source_memory_id=one, target_memory_id=two)
    return {"fence": claim["fence"], "one": one, "two": two}


def every_call(world):
    """A call of each tool that a writer in this tenant could make."""
    one, two = world["one"], world["two"]
    link = {"source_memory_id": two, "target_memory_id": one}
    key = "acmi:thread:plans:timeline"
    return [
        ("acmi_bootstrap", {}),
        ("acmi_get", BOSS),
        ("acmi_get", {"key": "acmi:agent:boss:profile"}),
        ("acmi_list", {"namespace": "agent"}),
        ("acmi_cat", {"keys": ["thread:plans"]}),
        ("acmi_chain", {"correlationId": "plan"}),
        ("acmi_history", BOSS),
        ("acmi_fleet", {}),
        ("acmi_work_get", {"id": "login"}),
        ("acmi_work_list", {}),
        ("acmi_inbox", {"wait": 0.01}),
        ("acmi_inbox", {"ack": "all"}),
        ("acmi_spawn", {}),
        ("acmi_active", {"threadKey": "plans"}),
        ("acmi_active", {"threadKey": "plans", "action": "remove"}),
        ("acmi_rollup_set", {"rollup": {"a": 1}}),
        ("acmi_profile", THREAD | {"profile": {"a": 1}}),
        ("acmi_signal", THREAD | {"signals": {"a": 1}}),
        ("acmi_event", THREAD | {"summary": "hi"}),
        ("acmi_work_create", {"id": "new", "title": "New"}),
        ("acmi_work_event", {"id": "spare", "summary": "hi", "sessionId": "s"}),
        ("acmi_work_signal", {"id": "spare", "signals": {"a": 1}}),
        ("acmi_claim", {"action": "list"}),
        ("acmi_claim", {"action": "acquire", "resource": "deploy"}),
        ("acmi_claim", {"action": "renew"}),
        ("acmi_claim", {"action": "release", "resource": "deploy"}),
        ("acmi_claim", {"action": "next"}),
        ("acmi_delete", {"key": key}),
        ("acmi_delete", {"key": key, "confirm": key}),
        ("memory_recall", {"query": SECRET, "include_neighbors": True}),
        ("memory_context", {"context": "c"}),
        ("memory_get", {"memory_id": one}),
        ("memory_thread", {"start_id": one}),
        ("memory_list_contexts", {}),
        ("graph_query", {"operation": "neighbors", "id": one}),
        ("graph_query", {"operation": "add_edge", "source": one, "target": two, "type": "CITES"}),
        ("memory_store", {"content": "new"}),
        ("memory_store_batch", {"memories": [{"content": "newer"}]}),
        ("memory_store_with_link", {"content": "newest", "target_memory_id": one}),
        ("memory_feedback", {"memory_id": one, "useful": True}),
        ("memory_suppress", {"memory_id": one, "amount": 0.1}),
        ("memory_update", {"memory_id": one, "patch": {"confidence": 0.5}}),
        ("memory_link", link),
        ("memory_unlink", link),
        ("memory_link_batch", {"links": [link]}),
        ("memory_supersede", {"new_memory_id": two, "old_memory_id": one}),
        ("memory_consolidate", {"source_ids": [two], "content": "in short"}),
        ("memory_delete", {"memory_id": one}),
        ("memory_delete", {"memory_id": one, "confirm": one}),
    ]


async def test_whatever_a_token_writes_has_its_agent_as_author(service, operator, token_for, world):
    before = await operator.log.head()
    async with http_tools(service, await token_for("coder")) as tools:
        listed = {tool.name for tool in (await tools.client.list_tools()).tools}
        assert listed == {name for name, _ in every_call(world)}, "add a call of the new tool"
        for name, arguments in every_call(world):
            await getattr(tools, name)(**arguments)
    assert {entry.author for entry in (await operator._handle.engine.log.tail(before)).entries()} == {"coder"}


@pytest.mark.parametrize("agent", ["boss", "newcomer"])
async def test_a_read_only_token_changes_nothing_with_any_tool(service, operator, token_for, world, agent):
    before = await operator.log.head()
    async with http_tools(service, await token_for(agent, read_only=True)) as tools:
        listed = (await tools.client.list_tools()).tools
        replies = [(name, await tools.call(name, **arguments)) for name, arguments in every_call(world)]
    assert await operator.log.head() == before
    assert {reply["code"] for _, reply in replies if not reply["ok"]} == {"forbidden"}
    readers = {tool.name for tool in listed if tool.annotations.read_only_hint} | {"acmi_bootstrap"}
    assert readers <= {name for name, reply in replies if reply["ok"]}


@pytest.mark.parametrize("tenant", ["of its own", None])
async def test_another_tenant_sees_and_changes_nothing(deployment, operator, world, tenant):
    before = await operator.log.head()
    own = operator.settings.tenant
    token = create_token(deployment.env, "boss", *["--tenant", f"{own}-b"] * bool(tenant))
    async with http_tools(deployment.replicas[0], token) as tools:
        for name, arguments in every_call(world):
            assert SECRET not in json.dumps(await tools.call(name, **arguments)), name
        for key in (f"{own}:acmi:agent:boss:profile", "acmi-bus:{access}:tokens"):
            await tools.refused("acmi_get", "invalid_argument", key=key)
        await tools.refused("acmi_signal", "fenced", **THREAD, signals={"a": 1}, fence=world["fence"])
        for uri in ("acmi://entity/agent/boss", "polypack://memory/active", "polypack://memory/context/c"):
            assert SECRET not in (await tools.client.read_resource(uri)).contents[0].text
    assert await operator.log.head() == before


def calls_as_boss(world):
    keys = [
        f"acmi:agent:boss:{slot}"
        for slot in ("profile", "signals", "rollup:latest", "active_context", "timeline", "spawns")
    ]
    claim = {"resource": "work:login"}
    return [
        *[
            ("acmi_event", THREAD | {"source": source, "summary": "hi"})
            for source in ("boss", "agent:boss", "user:ada", "Coder")
        ],
        ("acmi_work_event", {"id": "login", "source": "boss", "summary": "hi"}),
        ("acmi_bootstrap", {"agentId": "boss"}),
        ("acmi_inbox", {"agentId": "boss"}),
        ("acmi_inbox", {"agentId": "boss", "ack": "all"}),
        ("acmi_spawn", {"agentId": "boss"}),
        ("acmi_rollup_set", {"agentId": "boss", "rollup": {"a": 1}}),
        ("acmi_profile", BOSS | {"profile": {"a": 1}}),
        ("acmi_profile", BOSS | {"profile": {"a": 1}, "mode": "merge"}),
        ("acmi_signal", BOSS | {"signals": {"a": 1}}),
        ("acmi_signal", BOSS | {"unset": ["focus"]}),
        ("acmi_active", {"agentId": "boss", "threadKey": "other"}),
        ("acmi_active", {"agentId": "boss", "threadKey": "plans", "action": "remove"}),
        *[("acmi_delete", {"key": key} | confirm) for key in keys for confirm in ({}, {"confirm": key})],
        ("acmi_claim", claim | {"action": "acquire", "agentId": "boss", "takeover": True}),
        ("acmi_claim", claim | {"action": "release", "agentId": "boss"}),
        ("acmi_claim", {"action": "renew", "agentId": "boss"}),
        ("acmi_claim", {"action": "next", "agentId": "boss"}),
        ("acmi_work_signal", {"id": "login", "signals": {"status": "done"}, "fence": world["fence"]}),
        ("memory_store", {"content": "fenced", "fence": world["fence"]}),
        ("memory_feedback", {"memory_id": world["one"], "useful": False, "agent_id": "boss"}),
    ]


async def test_a_token_cannot_act_as_another_agent(service, operator, token_for, world):
    before = await operator.log.head()
    async with http_tools(service, await token_for("coder")) as tools:
        for name, arguments in calls_as_boss(world):
            await tools.refused(name, "forbidden", **arguments)
        with pytest.raises(MCPError, match="belongs to 'coder'"):
            await tools.client.read_resource("acmi://inbox/boss")
    assert await operator.log.head() == before


async def test_a_token_cannot_end_anothers_claim_by_a_detour(service, operator, token_for, world):
    held, login = (await operator.claims.list()).rows, {"namespace": "work", "id": "login"}
    keys = [f"acmi:work:login:{slot}" for slot in ("signals", "profile")]
    async with http_tools(service, await token_for("coder")) as tools:
        for name, arguments in [
            ("acmi_claim", {"action": "release", "resource": "work:login"}),
            ("acmi_claim", {"action": "release", "fence": world["fence"]}),
            ("acmi_claim", {"action": "renew", "fence": world["fence"], "ttl": 0.001}),
            ("acmi_claim", {"action": "acquire", "resource": "work:login", "takeover": True}),
            ("acmi_claim", {"action": "acquire", "resource": "path:src/a.py", "takeover": True}),
            ("acmi_work_signal", {"id": "login", "signals": {"status": "done"}}),
            ("acmi_signal", login | {"signals": {"status": " Cancelled "}, "mode": "replace"}),
            ("acmi_profile", login | {"profile": {"title": "t", "status": "done"}}),
            ("acmi_work_create", {"id": "login", "title": SECRET, "signals": {"status": "done"}}),
            ("acmi_work_event", {"id": "login", "kind": "handoff", "summary": "@coder take it"}),
            *[("acmi_delete", {"key": key} | confirm) for key in keys for confirm in ({}, {"confirm": key})],
        ]:
            await tools.call(name, **arguments)
            assert (await operator.claims.list()).rows == held, (name, arguments)


async def test_a_memory_cannot_be_given_another_author(service, token_for):
    async with http_tools(service, await token_for("coder")) as tools:
        stored = await tools.memory_store(
            content="a", provenance={"author": "boss"}, metadata={"author": "boss"}
        )
        await tools.refused(
            "memory_store_batch", "invalid_argument", memories=[{"content": "b", "author": "boss"}]
        )
        await tools.refused(
            "memory_update", "invalid_argument", memory_id=stored["id"], patch={"author": "boss"}
        )
        assert (await tools.memory_get(memory_id=stored["id"]))["author"] == "coder"


async def test_a_preview_and_an_idempotency_key_do_not_carry_over_to_another_agent(service, token_for, world):
    key = "acmi:thread:plans:timeline"
    async with (
        http_tools(service, await token_for("boss")) as boss,
        http_tools(service, await token_for("coder")) as coder,
    ):
        await boss.acmi_delete(key=key)
        assert not (await coder.call("acmi_delete", key=key, confirm=key))["ok"]
        renewal = {"action": "renew", "resource": "work:login", "idempotencyKey": "step-1"}
        await boss.acmi_claim(**renewal)
        await coder.refused("acmi_claim", "conflict", **renewal)
        post = THREAD | {"summary": "done", "idempotencyKey": "step-2"}
        sources = [(await tools.acmi_event(**post))["event"]["source"] for tools in (boss, coder)]
        assert sources == ["boss", "coder"]
