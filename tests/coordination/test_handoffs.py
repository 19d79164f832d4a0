import time

import pytest

from acmi_bus.workers.jobs import escalate
from support.background import in_background
from support.processes import eventually

THREAD = "thread:agent-coordination"


async def post(bus, kind, name=None, *, source="a", on="thread:t", summary="@b over to you", **options):
    return await bus.timeline.append(
        on, source=source, kind=kind, summary=summary, correlation_id=name, **options
    )


async def open_ids(bus, section="handoffs"):
    return [row["correlationId"] for row in getattr(await bus.fleet.get(), section).rows]


@pytest.mark.parametrize("ask", ["handoff", "handoff-request"])
async def test_a_handoff_is_open_until_an_answer_with_the_same_or_a_child_id(bus, ask):
    answer = "handoff-complete"
    for name in ("same", "parent", "unanswered"):
        await post(bus, ask, name)
    generated = (await post(bus, ask)).event["correlationId"]

    await post(bus, answer, "same", source="b")
    await post(bus, answer, "child", source="b", on="agent:b", parent_correlation_id="parent")
    await post(bus, answer, generated, source="b")
    await post(bus, "note", "unanswered", source="b")
    await post(bus, "hitl-resolved", "unanswered", source="b")

    assert await open_ids(bus) == ["unanswered"]
    await post(bus, ask, "same")
    assert await open_ids(bus) == ["unanswered", "same"]


async def test_an_answer_need_not_repeat_the_parent_that_its_id_already_has(bus):
    for name, kind in (("begun", "note"), ("acked", "handoff-ack")):
        await post(bus, "handoff", name)
        await post(bus, kind, f"{name}-child", source="b", parent_correlation_id=name)
    await post(bus, "handoff", "sub-task", source="b", summary="@c a part", parent_correlation_id="begun")
    await post(bus, "handoff-complete", "sub-task", source="c")
    assert await open_ids(bus) == ["begun", "acked"]

    for name in ("begun", "acked"):
        completed = await post(bus, "handoff-complete", f"{name}-child", source="b")
        assert (completed.event["parentCorrelationId"], completed.notes) == (name, {})
    assert await open_ids(bus) == []


async def test_a_request_for_a_human_is_open_until_it_is_resolved(bus):
    await post(bus, "hitl-required", "one", summary="May I?")
    await post(bus, "hitl-required", "two", summary="And this?")
    await post(bus, "handoff-ack", "one", source="b")
    assert (await open_ids(bus), await open_ids(bus, "needs_human")) == ([], ["one", "two"])

    await post(bus, "hitl-resolved", "one", source="user:ada")
    await post(bus, "hitl-resolved", source="a")

    assert await open_ids(bus, "needs_human") == []


async def test_an_answer_with_no_id_is_linked_only_if_there_is_no_doubt(bus, tools):
    answer = {"namespace": "thread", "id": "t", "kind": "handoff-complete", "summary": "done"}
    await post(bus, "handoff", "for-c", summary="@c yours")
    await post(bus, "handoff", "first")
    await post(bus, "handoff", "second", on="agent:b", summary="left on your timeline")

    unsure = await tools.acmi_event(source="b", **answer)
    assert [row["correlationId"] for row in unsure["open_handoffs"]] == ["first", "second"]
    assert len((await tools.acmi_event(source="a", **answer))["open_handoffs"]) == 3

    linked = await tools.acmi_event(source="agent:c", idempotencyKey="k", **answer)
    assert linked["event"]["parentCorrelationId"] == "for-c" and "open_handoffs" not in linked
    assert await tools.acmi_event(source="agent:c", idempotencyKey="k", **answer) == linked
    assert await open_ids(bus) == ["first", "second"]


async def test_an_answer_that_matches_nothing_is_stored_but_completing_after_an_ack_is_no_mistake(bus):
    await post(bus, "handoff", "review")
    await post(bus, "handoff", "other")

    typo = await post(bus, "handoff-ack", "reveiw", source="b")

    assert [row["correlationId"] for row in typo.notes["open_requests"]] == ["review", "other"]
    assert (await bus.timeline.read("thread:t"))[-1] == typo.event
    for kind in ("handoff-ack", "handoff-complete"):
        assert (await post(bus, kind, "review", source="b")).notes == {}


async def test_a_handoff_stays_visible_behind_any_traffic_and_on_a_tight_budget(bus, tools):
    await tools.acmi_bootstrap(agentId="b")
    await post(bus, "handoff", "later", on=THREAD, summary="@b " + "long " * 5000)
    await post(bus, "handoff", "urgent", on=THREAD, due="1h")
    await bus.inbox("b").ack("all")
    await bus.batch(*[post(bus, "note", on=THREAD, summary="noise " * 20) for _ in range(1000)])
    await bus.rollups.set("b", {"notes": "x" * 100_000})
    await bus.work.create("owned", {"title": "Owned"}, signals={"owner": "b"})
    await bus.work.create("finished", {}, signals={"owner": "b", "status": "done"})
    await bus.work.create("claimed", {})
    await bus.claims.acquire("work:claimed", agent="b")

    whole = await tools.acmi_bootstrap(agentId="b")
    tight = await tools.acmi_bootstrap(agentId="b", max_bytes=3000)

    assert [row["correlationId"] for row in whole["handoffs"]] == ["urgent", "later"]
    assert [row["work_id"] for row in whole["active_work"]] == ["claimed", "owned"]
    assert (tight["handoffs"][0]["correlationId"], tight["claims"][0]["resource"]) == (
        "urgent",
        "work:claimed",
    )
    assert len(tools.last_text.encode()) <= 3000


async def test_reads_show_what_is_overdue_and_a_sweep_announces_it_once(bus):
    yesterday = int(time.time() * 1000) - 25 * 3_600_000
    await post(bus, "handoff", "old", ts=yesterday)
    await post(bus, "handoff", "fresh")
    await post(bus, "handoff", "answered-late", due="0s")
    await post(bus, "handoff-complete", "answered-late", source="b")
    await post(bus, "hitl-required", "person", due="0s", summary="May I?")
    old, fresh = (await bus.fleet.get()).handoffs.rows
    assert (old["overdue"], old["escalated"], fresh["overdue"]) == (True, False, False)
    assert fresh["due"] - fresh["ts"] == 24 * 3_600_000

    assert [(await bus.fleet.sweep()).overdue_requests for _ in range(2)] == [2, 0]
    await bus.custody.rebuild()

    assert await bus.fleet.sweep() == (0, 0, 0)
    told = [(event["parentCorrelationId"], event["to"]) for event in await bus.timeline.read(THREAD)]
    assert told == [("old", ["a", "b"]), ("person", ["a"])]
    assert [row["escalated"] for row in (await bus.fleet.get()).handoffs.rows] == [True, False]


async def test_deleting_a_timeline_removes_its_requests_and_reopens_none(bus, views_text):
    await post(bus, "handoff", "one", on="thread:gone", summary="@b SECRET", due="0s")
    await post(bus, "handoff", "two")
    await post(bus, "handoff-complete", "two", source="b", on="thread:gone")
    await bus.fleet.sweep()

    await bus.keys.delete("acmi:thread:gone:timeline")

    assert await open_ids(bus) == [] and "SECRET" not in views_text()
    await bus.custody.purge()
    assert await open_ids(bus) == [] and (await bus.sessions.bootstrap("b")).handoffs == []


async def test_the_worker_outlasts_a_full_redis_and_still_logs_lapses(bus, server, caplog):
    caplog.set_level("INFO", "acmi_bus.workers.jobs")
    await post(bus, "handoff", "late", due="0s")
    await bus.claims.acquire("deploy", agent="holder", ttl_s=0.001)
    await bus.fleet.get()

    server.client.config_set("maxmemory", 1)
    try:
        async with in_background(escalate(bus)):
            await eventually(lambda: "waiting for the bus" in caplog.text)
            await eventually(
                lambda: any(
                    b"claim.lapsed" in row[b"event"] for _, row in server.client.xrange("acmi-bus:log")
                )
            )
            server.client.config_set("maxmemory", 0)
            (told,) = await eventually(lambda: bus.timeline.read(THREAD))
    finally:
        server.client.config_set("maxmemory", 0)

    assert told["parentCorrelationId"] == "late"
