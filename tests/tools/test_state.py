"""Toolset `acmi`. The first five tests are the uses that acmi-mcp documents."""

import asyncio

import pytest

from support.mcp_client import in_process_tools, stdio_tools

FLEET = {"namespace": "thread", "id": "agent-coordination"}


async def test_a_fresh_agent_bootstraps_to_nulls_and_the_fleets_thread(tools):
    briefing = await tools.acmi_bootstrap(agentId="pm")
    assert [briefing[name] for name in ("profile", "signals", "rollup_latest", "tenant")] == [None] * 4
    for name in ("timeline_recent", "recent_spawns", "active_work", "claims", "handoffs", "memories"):
        assert briefing[name] == []
    assert (briefing["agent_id"], list(briefing["active_context"])) == ("pm", ["thread:agent-coordination"])


async def test_a_handoff_is_seen_by_others_and_by_its_author(tools):
    handoff = {
        "source": "agent:pm",
        "kind": "handoff",
        "summary": "[handoff @checker @owner] draft done",
        "correlationId": "h-1",
        "parentCorrelationId": "d-1",
    }
    await tools.acmi_bootstrap(agentId="checker")
    posted = await tools.acmi_event(**FLEET, **handoff)
    assert (posted["key"], posted["unknown_mentions"]) == (
        "acmi:thread:agent-coordination:timeline",
        ["owner"],
    )
    (seen,) = (await tools.acmi_cat(keys=["thread:agent-coordination"]))["events"]
    assert seen == handoff | {
        "ts": seen["ts"],
        "timestamp": seen["ts"],
        "speaker_type": "agent",
        "source_key": posted["key"],
    }
    assert (await tools.acmi_bootstrap(agentId="pm"))["timeline_recent"][0]["correlationId"] == "h-1"


async def test_a_work_item_is_tracked_end_to_end(tools):
    profile = {"title": "Enterprise tier", "owner": "sales", "value_usd": 47000}
    assert (await tools.acmi_work_create(id="deal", profile=profile))["work_id"] == "deal"
    await tools.acmi_work_event(id="deal", source="agent:sales", summary="Call done", sessionId="s1")
    await tools.acmi_work_signal(id="deal", signals='{"stage":"eval","blockers":[]}')
    deal = await tools.acmi_work_get(id="deal")
    assert (deal["profile"], deal["signals"], deal["sessions"]) == (
        profile,
        {"stage": "eval", "blockers": []},
        ["s1"],
    )
    assert [event["summary"] for event in deal["timeline"]] == ["Call done"]
    assert (await tools.acmi_work_list()).items() >= {"ok": True, "ids": ["deal"], "count": 1}.items()
    await tools.acmi_work_create(id="deal", profile=profile)
    await tools.refused("acmi_work_create", "conflict", id="deal", title="Another")


async def test_timelines_merge_newest_first_within_a_span(tools):
    await tools.acmi_event(**FLEET, source="a", summary="long ago", ts=1000)
    for namespace, name in (("thread", "deals"), ("agent", "pm"), ("thread", "agent-coordination")):
        await tools.acmi_event(namespace=namespace, id=name, source="a", summary=name)
    keys = [
        "thread:agent-coordination",
        "acmi:thread:deals",
        "thread:silent",
        "acmi:agent:pm:timeline",
        "agent:pm",
    ]
    recent = await tools.acmi_cat(keys=keys, since="24h", limit=100)
    assert [event["summary"] for event in recent["events"]] == ["agent-coordination", "pm", "deals"]
    assert (await tools.acmi_cat(keys=keys, until="2001-01-01T00:00:00Z"))["count"] == 1
    assert "24h" in await tools.refused("acmi_cat", "invalid_argument", keys=keys, since="yesterday-ish")


async def test_the_next_session_gets_the_rollup_and_the_spawns(tools):
    rollup = {"shipped": ["draft"], "session_window": {"start_iso": "2026-05-14T16:30Z"}}
    assert (await tools.acmi_rollup_set(agentId="pm", rollup=rollup))["key"] == "acmi:agent:pm:rollup:latest"
    for number in range(7):
        await tools.acmi_spawn(agentId="pm", sessionId=f"s{number}", modelId="m")
    briefing = await tools.acmi_bootstrap(agentId="pm")
    assert briefing["rollup_latest"] == rollup
    assert [spawn["data"]["session_id"] for spawn in briefing["recent_spawns"]] == [
        "s6",
        "s5",
        "s4",
        "s3",
        "s2",
    ]
    assert briefing["recent_spawns"][0]["data"] == {
        "ts": briefing["recent_spawns"][0]["ts"],
        "session_id": "s6",
        "model_id": "m",
    }


async def test_signals_merge_and_profiles_replace_by_default(tools):
    entity = {"namespace": "project", "id": "p"}
    for value in ({"a": 1, "b": 2}, {"c": None}):
        await tools.acmi_profile(**entity, profile=value)
        written = await tools.acmi_signal(**entity, signals=value)
    assert (await tools.acmi_profile(**entity))["profile"] == {"c": None}
    assert await tools.acmi_signal(**entity) == {
        "ok": True,
        "signals": {"a": 1, "b": 2, "c": None},
        "version": written["version"],
    }
    await tools.acmi_signal(**entity, unset=["a"], expectedVersion=written["version"])
    assert str(written["version"]) in await tools.refused(
        "acmi_signal", "conflict", **entity, signals={}, expectedVersion=written["version"]
    )
    assert (await tools.acmi_get(key="acmi:project:p:signals"))["value"] == {"b": 2, "c": None}
    assert await tools.acmi_get(key="acmi:project:q:signals") == {
        "ok": True,
        "key": "acmi:project:q:signals",
        "type": "none",
        "value": None,
    }


async def test_a_thousand_identical_events_are_all_stored_in_order(env, bus):
    async with stdio_tools(env) as tools:

        async def post(count):
            return [await tools.acmi_event(**FLEET, source="a", summary="same") for _ in range(count)]

        runs = await asyncio.gather(*(post(32 if index < 8 else 31) for index in range(32)))
    replies = sorted((reply for run in runs for reply in run), key=lambda reply: reply["position"])
    assert len(replies) == 1000
    assert await bus.timeline.read("thread:agent-coordination") == [reply["event"] for reply in replies]


async def test_three_processes_lose_none_of_each_others_signals(env, bus):
    async def process(name):
        async with stdio_tools(env) as tools:
            for number in range(100):
                await tools.acmi_signal(namespace="project", id="p", signals={f"{name}{number}": number})

    await asyncio.gather(*map(process, "abc"))
    assert len(await bus.signals.all("project:p")) == 300


async def test_deleting_takes_the_same_callers_preview_of_that_key(tools, bus, server):
    key = "acmi:thread:agent-coordination:timeline"
    await tools.acmi_bootstrap(agentId="b")
    posted = await tools.acmi_event(**FLEET, source="a", summary="a secret for @b")
    await tools.acmi_delete(key="acmi:other:key")
    assert "preview" in await tools.refused("acmi_delete", "invalid_argument", key=key, confirm=key)
    for confirm in (True, key):
        assert await tools.acmi_delete(key=key, dryRun=True, confirm=confirm) == {
            "ok": True,
            "dry_run": True,
            "key": key,
            "exists": True,
            "type": "zset",
        }
    await tools.refused("acmi_delete", "invalid_argument", key=key, confirm=True)
    assert all(0 < server.client.ttl(preview) <= 600 for preview in server.client.keys("acmi-bus:preview:*"))
    async with in_process_tools(bus.as_caller(type(bus.caller)(session="another"))) as stranger:
        await stranger.refused("acmi_delete", "invalid_argument", key=key, confirm=key)

    assert (await tools.acmi_delete(key=key, confirm=key))["deleted"] is True
    assert (await tools.acmi_inbox(agentId="b"))["unread"] == 0
    assert (await tools.acmi_chain(correlationId=posted["event"]["correlationId"]))["events"] == []
    assert (await tools.acmi_bootstrap(agentId="a"))["timeline_recent"] == []
    assert (await tools.acmi_list(namespace="thread"))["ids"] == []
    assert "secret" not in repr(await bus.log.read())


@pytest.mark.parametrize(
    ("search", "found"),
    [
        ({"kind": "decision"}, ["Use Redis"]),
        ({"source": "agent:b"}, ["deploy done", "Use Redis"]),
        ({"tag": "ops"}, ["deploy done"]),
        ({"query": "REDIS use"}, ["Use Redis"]),
        ({"query": "数据库"}, ["deploy done"]),
        ({"query": "summary"}, []),
        ({"source": "b", "kind": "event"}, ["deploy done"]),
    ],
)
async def test_a_search_filters_by_kind_source_tag_and_words(tools, search, found):
    await tools.acmi_event(**FLEET, source="b", kind="decision", summary="Use Redis")
    await tools.acmi_event(**FLEET, source="a", summary="redis is up")
    await tools.acmi_event(
        **FLEET, source="agent:b", summary="deploy done", tags=["ops"], payload={"note": "新数据库"}
    )
    page = await tools.acmi_cat(keys=["thread:agent-coordination"], **search)
    assert [event["summary"] for event in page["events"]] == found


async def test_a_search_of_a_long_timeline_is_bounded_and_continues(tools, bus):
    await bus.timeline.append("thread:t", source="a", kind="decision", summary="needle")
    for _ in range(11):
        await asyncio.gather(
            *(bus.timeline.append("thread:t", source="a", summary="hay") for _ in range(1000))
        )
    first = await tools.acmi_cat(keys=["thread:t"], kind="decision")
    second = await tools.acmi_cat(keys=["thread:t"], kind="decision", cursor=first["next_cursor"])
    assert (first["count"], second["count"], "next_cursor" in second) == (0, 1, False)
    # Words are found in one call: by the index, and also when they are too short for it.
    for query in ("needle", "ee"):
        found = await tools.acmi_cat(keys=["thread:t"], query=query)
        assert (found["count"], "next_cursor" in found) == (1, False)
