"""Mail that closes the loop."""

import time

import pytest

from acmi_bus.bus import InvalidArgument


async def direct(bus, agent):
    return [
        message.event["summary"] for message in (await bus.inbox(agent).read(order="direct_only")).messages
    ]


@pytest.mark.parametrize(
    ("ask", "answer"), [("handoff", "handoff-complete"), ("hitl-required", "hitl-resolved")]
)
async def test_an_answer_is_direct_mail_to_whoever_asked(bus, ask, answer):
    await bus.timeline.append("thread:a", source="asker", kind=ask, correlation_id="q", summary="May I?")

    await bus.timeline.append(
        "thread:b", source="user:ada", kind=answer, parent_correlation_id="q", summary="Yes"
    )

    assert await direct(bus, "asker") == ["Yes"]


async def test_an_accepted_handoff_is_its_accepters_until_it_is_completed(bus):
    await bus.timeline.append("thread:t", source="a", kind="handoff", summary="@b or @c", due="0s")
    await bus.timeline.append("thread:t", source="b", kind="handoff-ack", summary="On it")

    (row,) = (await bus.sessions.bootstrap("b")).handoffs
    assert row["accepted_by"] == "b" and (await bus.sessions.bootstrap("c")).handoffs == []
    assert (await bus.fleet.sweep()).overdue_requests == 1

    await bus.timeline.append("thread:t", source="b", kind="handoff-complete", summary="Done")
    assert (await bus.fleet.get()).handoffs.rows == []
    accepted, overdue, completed = await direct(bus, "a")
    assert (accepted, completed) == ("On it", "Done") and "b has accepted but not completed it" in overdue


async def test_a_handoff_on_an_agents_timeline_is_for_it_whatever_words_it_holds(bus):
    await bus.timeline.append(
        "agent:reviewer", source="a", kind="handoff", summary="check the @property on User"
    )

    assert [row["to"] for row in (await bus.fleet.get()).handoffs.rows] == [["reviewer"]]
    assert await direct(bus, "reviewer") == ["check the @property on User"]


async def test_a_post_to_someone_who_is_not_there_says_so(bus, tools):
    await bus.timeline.append("thread:t", source="a", summary="before any window", to=["codex"])
    window = await bus.windows.open("codex")
    for agent in ("here", "left"):
        await bus.sessions.bootstrap(agent)
    await bus.fleet.note_exit("left")
    post = {
        "namespace": "thread",
        "id": "t",
        "source": "a",
        "summary": "hello",
        "to": ["here", "left", "codex"],
    }
    assert (await tools.acmi_event(**post))["absent"] == ["left"]
    assert {row["agent_id"] for row in (await bus.fleet.get()).agents.rows if not row["alive"]} == {"left"}

    await (await bus.as_window(window.name)).windows.close(window.lease)
    await bus.sessions.spawn("left")
    assert "nobody is there now as codex;" in (await tools.acmi_event(**post))["warning"]


@pytest.mark.parametrize(
    ("agent", "summary"),
    [
        ("codex", "@Codex look"),
        ("codex", "＠codex look"),
        ("Reviewer", "@reviewer look"),
        ("小林", "请@小林看一下"),
    ],
)
async def test_a_mention_reaches_the_agent_that_it_means(bus, agent, summary):
    await bus.sessions.bootstrap(agent)

    posted = await bus.timeline.append("thread:t", source="a", summary=summary)

    assert (await direct(bus, agent), posted.unknown_mentions) == ([summary], [])


@pytest.mark.parametrize(
    ("given", "unit"),
    [({"ts": time.time()}, "seconds"), ({"ts": time.time() * 1e6}, "microseconds"), ({"due": 3600}, "3600s")],
    ids=["seconds", "microseconds", "a bare number"],
)
async def test_a_time_in_another_unit_is_refused(bus, given, unit):
    with pytest.raises(InvalidArgument, match=unit):
        await bus.timeline.append("thread:t", source="a", kind="handoff", summary="s", **given)
