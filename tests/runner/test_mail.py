"""A runner and its agent's direct mail."""

import asyncio
import json
from pathlib import Path

import pytest

from support.background import in_background
from support.processes import eventually
from support.traces import UNTIL_GO, endings, lines, written

pytestmark = pytest.mark.anyio

KEEP = "tail -n 1 >> briefs"


async def send(bus, summary, source="peer"):
    await bus.timeline.append("thread:talk", source=source, summary=summary)


def briefed():
    return [[message["summary"] for message in json.loads(line)["mail"]] for line in lines("briefs")]


async def unread(bus, agent="coder"):
    return [
        message.event["summary"] for message in (await bus.inbox(agent).read(order="direct_only")).messages
    ]


async def test_mail_is_acknowledged_only_once_dealt_with_and_by_one_runner(bus, run):
    await send(bus, "@coder one")
    await send(bus, "@coder two")
    script = f"{KEEP}; {UNTIL_GO}"
    async with in_background(run(script, jobs=2)) as one, in_background(run(script)) as other:
        await written("briefs")
        await send(bus, "@coder three")
        assert len(await unread(bus)) == 3
        Path("go").touch()
        assert await one and await other
    assert briefed() == [["@coder one", "@coder two"], ["@coder three"]]
    assert await unread(bus) == [] and (await bus.claims.list()).rows == []


async def test_a_bad_message_is_tried_three_times_even_across_runners_and_takes_no_other_with_it(bus, run):
    await send(bus, "@coder poison")
    await send(bus, "@coder fine")
    script = "tail -n 1 | tee -a briefs | grep -v poison"
    assert await run(script, starts_per_hour=2) is False
    assert await run(script)
    assert briefed() == [
        ["@coder poison", "@coder fine"],
        ["@coder poison"],
        ["@coder poison"],
        ["@coder fine"],
    ]
    [request] = (await bus.fleet.get()).needs_human.rows
    assert "failed 3 times on mail from peer on thread:talk" in request["summary"]
    assert await unread(bus) == [] and len(await endings(bus, "agent:coder")) == 4


async def test_a_runner_that_is_stopped_leaves_the_mail_as_it_was(bus, run):
    await send(bus, "@coder hello")
    async with in_background(run(f"{KEEP}; sleep 600")):
        await written("briefs")
    assert await unread(bus) == ["@coder hello"] and (await bus.claims.list()).rows == []
    await run(KEEP)
    assert [json.loads(line)["failed_attempts"] for line in lines("briefs")] == [0, 0]


async def test_an_assignment_is_one_start(bus, run):
    await bus.sessions.spawn("coder")
    await bus.as_agent("planner").work.create("a", {"owner": "coder"})
    assert len(await unread(bus)) == 1
    await run(KEEP)
    assert [json.loads(line)["work_id"] for line in lines("briefs")] == ["a"] and await unread(bus) == []


async def test_mail_is_left_to_a_process_that_waits_for_it_until_that_exits(bus, run):
    coder = bus.as_agent("coder")
    await coder.inbox().read(wait_s=0.01)
    await send(bus, "@coder hello")
    await run(KEEP)
    assert briefed() == []
    await coder.fleet.note_exit()
    await run(KEEP)
    assert briefed() == [["@coder hello"]]


async def test_a_groups_mail_is_taken_only_if_no_window_got_it(bus, run):
    shop = bus.in_project("shop")
    await send(shop, "@coder before it opened")
    window = await shop.windows.open("coder")
    await send(shop, "@coder while it was open")
    await run(KEEP, bus=shop)
    await (await bus.as_window(window.name)).windows.close(window.lease)
    await send(shop, "@coder after it closed")
    await run(KEEP, bus=shop)
    assert briefed() == [["@coder after it closed"]]
    assert "@coder after it closed" not in await unread(bus, (await shop.windows.open("coder")).name)


async def test_a_runner_stands_in_for_a_window_once_that_has_closed(bus, run):
    shop = bus.in_project("shop")
    window = await shop.windows.open("codex")
    await send(shop, f"@{window.name} yours")
    await run(KEEP, agent=window.name)
    assert briefed() == []
    await (await bus.as_window(window.name)).windows.close(window.lease)
    await send(shop, "@codex anyone")
    await run(KEEP, agent=window.name)
    assert briefed() == [[f"@{window.name} yours", "@codex anyone"]]


async def test_agents_cannot_wake_a_runner_for_ever_but_people_and_items_still_can(bus, run):
    async def answer_each():
        await send(bus, "@coder ping")
        async for entry in bus.log.follow(0):
            if entry.data.get("event", {}).get("kind") == "run-done" and len(lines("briefs")) <= 3:
                await send(bus, "@coder ping")

    async def requests():
        return (await bus.fleet.get()).needs_human.rows

    async with in_background(run(KEEP, wakes_per_hour=3, drain=False)), in_background(answer_each()):
        await eventually(requests)
        await asyncio.sleep(0.1)
        assert briefed() == [["@coder ping"]] * 3
        await send(bus, "@coder stop that", source="user:ada")
        await written("briefs", 4)
        await bus.work.create("a", {"title": "A"})
        await eventually(lambda: endings(bus, "work:a"))
    assert len(await requests()) == 1
