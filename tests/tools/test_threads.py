import asyncio
import random

import pytest

from support.mcp_client import stdio_tools

FLEET = {"namespace": "thread", "id": "agent-coordination"}


def summaries(reply):
    return [row["summary"] for row in reply.get("messages", reply.get("events"))]


async def test_two_hosts_hear_each_other_with_no_configuration(env):
    async with stdio_tools(env) as coder, stdio_tools(env, mode="legacy") as reviewer:
        await coder.acmi_bootstrap(agentId="coder")
        await reviewer.acmi_bootstrap(agentId="reviewer")
        waiting = asyncio.create_task(reviewer.acmi_inbox(wait=40))
        await coder.acmi_event(**FLEET, summary="ready")
        (message,) = (await waiting)["messages"]
        assert (message["source"], message["summary"], message["direct"]) == ("coder", "ready", False)
        assert (await coder.acmi_inbox())["messages"] == []


async def test_a_waiter_is_woken_rather_than_left_to_poll(bus, monkeypatch):
    monkeypatch.setattr("acmi_bus.bus.core.listener._SILENCE_S", 600)
    for number in range(20):
        waiting = asyncio.create_task(bus.inbox("b").read(wait_s=50))
        await asyncio.sleep(number / 2000)
        await bus.subscriptions.add("b", f"t{number}")
        await bus.timeline.append(f"thread:t{number}", source="a", summary="x")
        await (await asyncio.wait_for(waiting, 30)).messages[0].ack()


async def test_a_message_between_a_read_and_its_ack_stays_unread(tools):
    await tools.acmi_event(**FLEET, source="a", summary="before joining")
    await tools.acmi_bootstrap(agentId="b")
    await tools.acmi_event(**FLEET, source="a", summary="first")
    page = await tools.acmi_inbox(agentId="b")
    assert page == await tools.acmi_inbox(agentId="b")
    await tools.acmi_event(**FLEET, source="a", summary="second")
    await tools.acmi_active(agentId="b", threadKey="agent-coordination", role="lead")
    assert (summaries(page), summaries(await tools.acmi_inbox(agentId="b", ack=page["ack_token"]))) == (
        ["first"],
        ["second"],
    )
    for token in (page["ack_token"], "nonsense"):
        assert "ack" in await tools.refused("acmi_inbox", "invalid_argument", agentId="c", ack=token)


async def test_a_long_wait_is_clamped_and_a_cancelled_one_leaks_nothing(tools, bus, monkeypatch):
    waiting = asyncio.create_task(bus.inbox("b").read(wait_s=3600))
    await asyncio.sleep(0.05)
    waiting.cancel()
    await asyncio.wait([waiting])
    assert not bus._handle.engine.listener._watches
    await tools.acmi_event(**FLEET, source="a", summary="@b hello")
    mail = await tools.acmi_inbox(agentId="b", wait=3600)
    assert summaries(mail) == ["@b hello"]
    monkeypatch.setattr("acmi_bus.schemas.limits.WAIT_SECONDS", 0.1)
    assert summaries(await tools.acmi_inbox(agentId="b", wait=3600, ack=mail["ack_token"])) == []


async def test_a_misspelt_recipient_is_refused_with_the_nearest_name(tools):
    for agent in ("engineer", "designer", "pm"):
        await tools.acmi_bootstrap(agentId=agent)
    error = await tools.refused(
        "acmi_event", "invalid_argument", **FLEET, source="pm", summary="x", to=["enginer"]
    )
    assert "names are engineer" in error
    await tools.acmi_event(**FLEET, source="pm", summary="@engineer x", to=["agent:engineer"])
    assert [message["direct"] for message in (await tools.acmi_inbox(agentId="engineer"))["messages"]] == [
        True
    ]


@pytest.mark.parametrize(
    ("summary", "delivered"),
    [
        ("mail al@bob.com", False),
        ("npm i @bob/lib", False),
        ("@bobby", False),
        ("@bob-2", False),
        ("@bob, look", True),
        ("ask @bob.", True),
        ("[handoff @bob]", True),
        ("请@bob 看", True),
        ("@agent:bob: hi", True),
    ],
)
async def test_a_mention_reaches_an_agent_that_connects_later(tools, summary, delivered):
    await tools.acmi_event(namespace="work", id="w", source="a", summary=summary)
    assert summaries((await tools.acmi_bootstrap(agentId="bob"))["inbox"]) == [summary] * delivered


async def test_a_handoff_behind_500_broadcasts_comes_first_and_skips_none(tools, bus):
    await tools.acmi_bootstrap(agentId="b")
    await bus.batch(
        *[
            bus.timeline.append("thread:agent-coordination", source="a", summary=str(number))
            for number in range(500)
        ]
    )
    await tools.acmi_event(**FLEET, source="a", kind="handoff", summary="yours", to=["b"])
    assert summaries((await tools.acmi_bootstrap(agentId="b", max_bytes=2000))["inbox"])[0] == "yours"
    direct = await tools.acmi_inbox(agentId="b", directOnly=True)
    assert summaries(direct) == ["yours"]
    page = await tools.acmi_inbox(agentId="b", ack=direct["ack_token"], limit=200)
    seen = []
    while page["messages"]:
        seen += summaries(page)
        page = await tools.acmi_inbox(agentId="b", ack=page["ack_token"], limit=200)
    assert seen == list(map(str, range(500)))


async def test_many_feeds_merge_in_log_order(bus):
    chance = random.Random(1)
    await bus.batch(*[bus.subscriptions.add("b", f"t{number}") for number in range(80)])
    posts = [
        (f"thread:t{min(int(chance.expovariate(0.1)), 79)}", chance.choice("abb"), str(number))
        for number in range(900)
    ]
    await bus.batch(
        *[bus.timeline.append(entity, source=source, summary=text) for entity, source, text in posts]
    )
    expected, seen = [text for _, source, text in posts if source == "a"], []
    async for message in bus.inbox("b"):
        seen.append(message.event["summary"])
        if len(seen) == len(expected):
            break
    assert seen == expected


async def test_leaving_reports_what_it_dropped_and_bootstrap_does_not_rejoin(tools):
    await tools.acmi_bootstrap(agentId="b")
    for summary in ("one", "two", "@b three"):
        await tools.acmi_event(**FLEET, source="a", summary=summary)
    assert (await tools.acmi_active(agentId="b", action="remove", threadKey="thread:agent-coordination"))[
        "dropped_unread"
    ] == 2
    assert summaries((await tools.acmi_bootstrap(agentId="b"))["inbox"]) == ["@b three"]
    assert (await tools.acmi_active(agentId="b", action="list"))["active_context"] == {}


@pytest.mark.parametrize(
    ("links", "root", "depths"),
    [
        ([("a", "a")], "a", [0]),
        ([("a", "c"), ("b", "a"), ("c", "b"), ("d", "b")], "a", [0, 1, 2, 2]),
        ([("c", "b"), ("a", None), ("d", "a"), ("b", "a"), ("a", None)], "a", [2, 0, 1, 1, 0]),
        ([("b", "never-posted"), ("c", "never-posted")], "never-posted", [1, 1]),
    ],
    ids=["own parent", "cycle", "parent comes later", "missing parent"],
)
async def test_a_chain_is_the_same_finite_tree_from_any_member(tools, links, root, depths):
    await tools.acmi_event(**FLEET, source="x", summary="unrelated", correlationId="ab")
    for number, (own, parent) in enumerate(links):
        await tools.acmi_event(
            namespace="work",
            id=f"w{number}",
            source="x",
            summary=own,
            correlationId=own,
            parentCorrelationId=parent,
        )
    for own, _ in links:
        chain = await tools.acmi_chain(correlationId=own)
        assert (chain["root"], summaries(chain)) == (root, [own for own, _ in links])
        assert [event["depth"] for event in chain["events"]] == depths


async def test_a_chain_ten_thousand_deep_is_paged_whole(tools, bus):
    for start in range(0, 10_000, 1000):
        await bus.batch(
            *[
                bus.timeline.append(
                    "thread:t",
                    source="a",
                    summary="x",
                    correlation_id=f"c{n}",
                    parent_correlation_id=f"c{n - 1}" if n else None,
                )
                for n in range(start, start + 1000)
            ]
        )
    depths, cursor = [], None
    while cursor or not depths:
        page = await tools.acmi_chain(correlationId="c5000", limit=1000, max_bytes=400_000, cursor=cursor)
        depths += [event["depth"] for event in page["events"]]
        cursor = page.get("next_cursor")
    assert (page["root"], depths) == ("c0", list(range(10_000)))


async def test_a_cursor_skips_no_mail_that_was_not_shown(tools):
    await tools.acmi_bootstrap(agentId="b")
    for summary in ("broadcast", "@b direct"):
        await tools.acmi_event(**FLEET, source="a", summary=summary)
    cursor = (await tools.acmi_inbox(agentId="b", directOnly=True))["next_cursor"]
    assert summaries(await tools.acmi_inbox(agentId="b", directOnly=True, cursor=cursor)) == []
    assert "direct mail only" in await tools.refused(
        "acmi_inbox", "invalid_argument", agentId="b", cursor=cursor, ack="all"
    )
    position = (await tools.acmi_inbox(agentId="b"))["next_cursor"].partition("-")[0]
    lost_in_a_failover = f"{position}-0000000000"
    assert len(summaries(await tools.acmi_inbox(agentId="b", cursor=lost_in_a_failover))) == 2
