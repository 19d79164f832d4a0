"""A read of timelines passes over what it need not read, and gives what reading each row would."""

import asyncio
import json
import random

import pytest

from acmi_bus.bus.state import timelines
from acmi_bus.bus.state.search import distant
from acmi_bus.schemas import limits
from acmi_bus.schemas.errors import TooLarge
from support import archiving

THREADS = ["thread:a", "thread:b", "thread:c"]


async def post_among_others(bus, count=600):
    """Many at once, so that they share a millisecond. Few are of the project `shop`, or of none."""
    chance = random.Random(1)

    def post(number):
        (project,) = chance.choices(["blog", "Shop", None], [94, 4, 2]) if number > 5 else [None]
        (thread,) = (
            chance.choices(THREADS, [9, 9, 2]) if project == "blog" else chance.choices(THREADS, [9, 1, 0])
        )
        summary = f"{number} {'hay' if project == 'blog' else 'needle'}"
        return bus.timeline.append(thread, source="peer", summary=summary, project=project)

    for start in range(0, count, 50):
        await asyncio.gather(*map(post, range(start, start + 50)))


async def paged(bus, threads, **options):
    rows, cursor = [], None
    while True:
        page = await bus.timeline.search(threads, cursor=cursor, **options)
        rows += page.rows
        if (cursor := page.next_cursor) is None:
            return rows


async def assert_pages_are_whole(bus):
    for threads in (THREADS, THREADS[:1]):
        for reverse in (True, False):
            everything = await paged(bus, threads, limit=1_000, reverse=reverse)
            seen = [row for row in everything if row.get("project") != "blog"]
            assert len(seen) > 20
            assert await paged(bus.in_project("shop"), threads, limit=3, reverse=reverse) == seen


async def test_a_project_finds_its_posts_behind_any_number_of_others(bus, monkeypatch):
    monkeypatch.setattr(limits, "SCANNED_ROWS", 200)
    shop = bus.as_agent("a").in_project("shop")
    await shop.timeline.append(THREADS[0], summary="ours")
    await asyncio.gather(
        *(bus.timeline.append(THREADS[0], source="b", summary="x", project="blog") for _ in range(400))
    )

    assert [row["summary"] for row in (await shop.entities.get(THREADS[0]))["timeline_recent"]] == ["ours"]
    page = await shop.timeline.search(THREADS, limit=5)
    assert ([row["summary"] for row in page.rows], page.next_cursor) == (["ours"], None)


async def test_a_projects_pages_are_whole_and_in_order_also_once_archived(bus, monkeypatch):
    await post_among_others(bus)
    await assert_pages_are_whole(bus)

    archiving.scale_down(monkeypatch)
    await bus.custody.archive(older_than="0s")
    await assert_pages_are_whole(bus)
    assert (await bus.custody.verify()).differences == []


@pytest.mark.parametrize("writer", ["the bus", "a script", "an adopted script"])
async def test_a_post_that_is_dated_back_keeps_its_place(bus, server, writer):
    await post_among_others(bus, 400)
    ts = (await bus.timeline.read(THREADS[0], limit=100))[-1]["ts"] + 0.5
    if writer == "the bus":
        await bus.timeline.append(THREADS[0], source="peer", summary="late", ts=ts)
    else:
        member = json.dumps({"ts": ts, "source": "peer", "summary": "late"})
        server.client.zadd(f"acmi:{THREADS[0]}:timeline", {member: ts})
    if writer == "an adopted script":
        await bus.custody.adopt()
    await assert_pages_are_whole(bus)


async def test_pages_of_a_word_in_several_timelines_repeat_nothing(bus, monkeypatch):
    for module in (timelines, distant):
        monkeypatch.setattr(module, "FEW_ROWS", 5)
    await post_among_others(bus)

    expected = [row for row in await paged(bus, THREADS, limit=1_000) if "needle" in row["summary"]]
    assert await paged(bus, THREADS, query="needle", limit=3) == expected


async def bury(bus, server, stray):
    """The project's two posts, and one that no lane has in its place, each behind more than a page scans."""
    shop = bus.as_agent("a").in_project("shop")
    if stray == "dated back":
        await bus.timeline.append(THREADS[0], source="b", summary="x", project="blog")
        await bus.timeline.append(THREADS[0], source="b", summary="stray", ts=1_700_000_000_000)
    else:
        if stray == "bridged":
            await bus.custody.adopt()
        member = json.dumps({"ts": 1_700_000_000_000, "source": "b", "summary": "stray"})
        server.client.zadd(f"acmi:{THREADS[0]}:timeline", {member: 1_700_000_000_000})
        await bus.custody.adopt()
    for summary in ("first", "second"):
        others = (bus.timeline.append(THREADS[0], source="b", summary="x", project="blog") for _ in range(60))
        await shop.timeline.append(THREADS[0], summary=summary)
        await asyncio.gather(*others)
    return shop


@pytest.mark.parametrize("stray", ["adopted", "bridged", "dated back"])
async def test_a_project_finds_its_posts_on_a_thread_that_lanes_cannot_order(bus, server, monkeypatch, stray):
    monkeypatch.setattr(limits, "SCANNED_ROWS", 20)
    shop = await bury(bus, server, stray)

    for count, expected in ((10, ["second", "first", "stray"]), (2, ["second", "first"])):
        recent = (await shop.entities.get(THREADS[0], events=count))["timeline_recent"]
        assert [row["summary"] for row in recent] == expected
    assert [row["summary"] for row in (await shop.timeline.search(THREADS)).rows] == ["second"]

    monkeypatch.setattr(limits, "SEARCH_SECONDS", 0)
    with pytest.raises(TooLarge, match="acmi_cat"):
        await shop.entities.get(THREADS[0])


@pytest.mark.parametrize("reverse", [True, False])
async def test_timelines_that_were_filled_in_turn_merge_by_time(bus, reverse):
    """As by an import: each is in order by itself, but positions say nothing of the order between them."""
    for offset, thread in enumerate(THREADS):
        await asyncio.gather(
            *(
                bus.timeline.append(
                    thread,
                    source="peer",
                    summary=str(number),
                    ts=1_700_000_000_000 + number * 3 + offset,
                    project="blog" if number % 10 else "shop",
                )
                for number in range(100)
            )
        )
    everything = await paged(bus, THREADS, limit=1_000, reverse=reverse)
    seen = [row for row in everything if row["project"] == "shop"]
    assert await paged(bus.in_project("shop"), THREADS, limit=7, reverse=reverse) == seen
