"""ACMI_REPLIES=brief. `python -m benchmarks tokens` counts tokens; these tests count bytes."""

import json

import pytest

from acmi_bus.mcp_server.brief import briefly
from acmi_bus.mcp_server.toolbox import Toolbox
from acmi_bus.mcp_server.toolsets import TOOLSETS
from benchmarks.recall_sets import coding_notes
from support.mcp_client import stdio_tools
from support.processes import run_cli

FLEET = {"namespace": "thread", "id": "agent-coordination"}
# Empty values, and the names and values that the rule leaves out where they are ours.
AWKWARD = {"none": None, "list": [], "text": "", "zero": 0, "off": False, "position": 1, "score": 2}
AWKWARD |= {"status": "open", "items": [{"author": None}], "metadata": {}, "class": "semantic"}
TOOLBOX = Toolbox([tool for tools in TOOLSETS.values() for tool in tools])


class Agent:
    """A call gives the brief reply, and keeps the full one that it was made of."""

    def __init__(self, bus, name, project="shop"):
        self.bus = bus.as_agent(name).in_project(project)

    def __getattr__(self, tool):
        async def call(**arguments):
            full = await TOOLBOX.call(self.bus, tool, arguments)
            self.full, self.text = json.loads(full.text), briefly(full, tool, arguments, "shop").text
            return json.loads(self.text)

        return call


@pytest.fixture
async def agents(bus):
    fleet = [Agent(bus, name) for name in ("coder", "reviewer", "planner")]
    for agent in fleet:
        await agent.acmi_bootstrap()
    return fleet


def rows(reply, name):
    return [reply.get(f"{name}_defaults", {}) | row for row in reply[name]]


async def test_a_write_says_only_what_is_new(agents):
    coder, *_ = agents
    assert await coder.acmi_work_create(id="w", title="Fix") == {"ok": True}
    assert await coder.acmi_rollup_set(rollup={"next": "test"}) == {"ok": True}
    assert await coder.acmi_active(threadKey="releases") == {"ok": True}
    assert (await coder.memory_store(content="Prices are in cents", context="cart")).keys() == {"ok", "id"}
    assert (await coder.acmi_event(**FLEET, summary="Hello"))["event"].keys() == {"correlationId"}
    assert (await coder.memory_store(content="long " * 9_000)).keys() == {"ok", "id"}
    assert (await coder.acmi_event(**FLEET, summary="long " * 9_000)).keys() == {"ok", "event"}
    for arguments in ({"resource": "work:w"}, {"paths": ["src/cart.py"]}):
        granted = await coder.acmi_claim(action="acquire", **arguments)
        assert granted == {"ok": True, "granted": True, "fence": coder.full["fence"]}
    await coder.acmi_work_signal(id="w", signals={f"key-{number}": 1 for number in range(500)})
    written = await coder.acmi_work_signal(id="w", signals={"step": 2}, fence=granted["fence"])
    assert written == {"ok": True, "version": coder.full["version"]}


async def test_a_bootstrap_names_the_project_that_other_replies_leave_out(agents):
    assert (await agents[0].acmi_bootstrap())["project"] == "shop"


async def test_refusals_warnings_and_errors_stay(agents):
    coder, reviewer, _ = agents
    outer = await coder.acmi_claim(action="acquire", resource="deploy")
    inner = await coder.acmi_claim(action="acquire", resource="migrate", fence=outer["fence"])
    assert inner["fence"] not in (None, outer["fence"])
    refused = await reviewer.acmi_claim(action="acquire", resource="deploy")
    assert (refused["granted"], refused["holder"]) == (False, "coder")
    assert refused["reason"] == reviewer.full["reason"]
    assert (await coder.acmi_event(**FLEET, summary="@nobody hello"))["unknown_mentions"] == ["nobody"]
    warning = (await coder.acmi_event(**FLEET, summary="x", kind="handoff-ack"))["warning"]
    assert "answers nothing" in warning and "again" not in warning
    assert (await coder.memory_store(content=f"The token is ghp_{'a1B2' * 9}"))["masked"] == 1
    old = await coder.memory_store(content="The on-call lead is Dana")
    assert (await coder.memory_store(content="The on-call lead is now Robin"))["similar"][0]["id"] == old[
        "id"
    ]
    assert await coder.acmi_get(namespace="a:b", id="c") == coder.full != {"ok": True}


async def test_users_data_is_never_changed(agents):
    coder, reviewer, _ = agents
    await coder.acmi_work_create(id="w", profile=AWKWARD | {"title": "T"}, signals={})
    await coder.acmi_rollup_set(rollup=AWKWARD)
    await coder.memory_store(content="Prices are in cents", provenance=AWKWARD, metadata=AWKWARD)
    own = {name: value for name, value in AWKWARD.items() if value is not None}
    for _ in range(3):
        await coder.acmi_work_event(id="w", summary="hi", to=["reviewer"], payload=AWKWARD, tags=[], **own)

    item = await reviewer.acmi_work_get(id="w")
    assert (item["profile"], item["signals"]) == (AWKWARD | {"title": "T"}, {})
    assert (await reviewer.acmi_claim(action="next"))["item"]["profile"] == item["profile"]
    assert (await coder.acmi_bootstrap())["rollup_latest"] == AWKWARD
    (memory,) = (await reviewer.memory_recall(query="prices"))["items"]
    assert (memory["provenance"], memory["metadata"]) == (AWKWARD, AWKWARD)
    for event in (
        *item["timeline"],
        *(await reviewer.acmi_inbox())["messages"],
        *(await reviewer.acmi_cat(keys=["work:w"]))["events"],
    ):
        assert json.dumps({name: event[name] for name in own}) == json.dumps(own)
        assert (event["payload"], event["tags"]) == (AWKWARD, [])
    assert await coder.memory_get(memory_id=memory["id"]) == coder.full
    assert await coder.acmi_get(key="acmi:work:w:timeline") == coder.full


async def test_a_lists_defaults_lose_nothing(agents, bus):
    coder, reviewer, planner = agents
    await reviewer.acmi_active(threadKey="releases")
    for number in range(5):
        await coder.acmi_event(**FLEET, summary=f"note {number}", kind="decision", to=["reviewer"])
    await planner.acmi_event(namespace="thread", id="releases", summary="plain")
    await Agent(bus, "writer", "blog").acmi_event(
        **FLEET, summary="old", to=["reviewer"], ts=1_700_000_000_000
    )

    page = await reviewer.acmi_inbox()
    assert page["messages_defaults"].keys() == {"source", "source_key", "kind", "direct"}
    usual = {"kind": "event", "direct": False, "project": "shop"}
    for brief, full in zip(rows(page, "messages"), reviewer.full["messages"], strict=True):
        for name in full.keys() - {"ts", "correlationId"}:
            assert (usual | brief)[name] == full[name]
    assert [message.get("ts") for message in page["messages"]] == [None] * 6 + [1_700_000_000_000]
    assert (await reviewer.acmi_inbox(cursor=page["next_cursor"]))["messages"] == []
    assert await reviewer.acmi_inbox(ack=page["ack_token"]) == {"ok": True, "messages": []}


async def test_each_sender_of_plain_direct_mail_can_be_answered(agents):
    coder, reviewer, planner = agents
    for sender, summary in ((coder, "Hello"), (planner, "Which port?"), (coder, "Which file?")):
        await sender.acmi_event(namespace="thread", id="unfollowed", summary=summary, to=["reviewer"])

    older, *newest = (await reviewer.acmi_inbox())["messages"]

    assert "correlationId" not in older
    for asker, message in zip((planner, coder), newest, strict=True):
        reply = {"summary": f"Re: {message['summary']}", "parentCorrelationId": message["correlationId"]}
        await reviewer.acmi_event(namespace="thread", id="unfollowed", **reply)
        assert [mail["summary"] for mail in (await asker.acmi_inbox())["messages"]] == [reply["summary"]]


async def test_the_ids_of_brief_replies_serve_the_next_call(agents):
    coder, reviewer, _ = agents
    short = (await coder.acmi_event(**FLEET, summary="@reviewer which?", kind="question"))["event"][
        "correlationId"
    ]
    whole = coder.full["event"]["correlationId"]
    await coder.acmi_event(**FLEET, summary="Review it", kind="handoff", to=["reviewer"])
    await coder.acmi_event(**FLEET, summary="Named", correlationId="evt-1-mine")
    question, handoff, named = (await reviewer.acmi_inbox())["messages"]
    assert (question["correlationId"], named["correlationId"]) == (short, "evt-1-mine")
    assert len(short) < len(whole)

    await reviewer.acmi_event(**FLEET, summary="The first", parentCorrelationId=short)
    assert reviewer.full["event"]["parentCorrelationId"] == whole
    assert len((await coder.acmi_chain(correlationId=short))["events"]) == 2
    await coder.memory_store(content="We took the first", correlation_id=short)
    assert len((await coder.graph_query(operation="citing", id=short))["items"]) == 1
    await reviewer.acmi_event(
        **FLEET, summary="OK", kind="handoff-complete", correlationId=handoff["correlationId"]
    )
    assert (await coder.acmi_fleet())["counts"]["handoffs"] == 0
    for wrong in (short[:-1] + ("1" if short[-1] == "0" else "0"), "~99900"):
        assert (await coder.acmi_chain(correlationId=wrong))["code"] == "not_found"


async def test_most_of_a_recall_and_of_a_page_of_mail_is_the_text(agents):
    coder, reviewer, planner = agents
    notes = coding_notes().notes[:20]
    await coder.memory_store_batch(memories=[{"content": note} for note in notes])
    for number, note in enumerate(notes):
        await (coder, planner)[number % 2].acmi_event(**FLEET, summary=note)
    await reviewer.acmi_inbox()
    assert sum(map(len, notes)) > 0.7 * len(reviewer.text)
    found = (await coder.memory_recall(query="payment gateway retry"))["items"]
    assert sum(len(item["content"]) for item in found) > 0.6 * len(coder.text)


async def test_the_setting_decides_and_a_misspelt_one_is_refused(env):
    async with stdio_tools(env | {"ACMI_REPLIES": "brief"}) as tools:
        assert "profile" not in await tools.acmi_bootstrap(agentId="coder")
        assert await tools.acmi_spawn() == {"ok": True}
    assert "brief, full" in run_cli(env | {"ACMI_REPLIES": "short"}, "mcp", status=2, stdin="").stderr
