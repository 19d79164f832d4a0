"""A chain that takes several pages."""

import asyncio

from acmi_bus.bus import Bus, ChainTotals
from acmi_bus.bus.core import Entries
from acmi_bus.schemas import limits

START_MS = 1_700_000_000_000


async def write_chain(bus, name, count, entity="thread:t"):
    def link(number):
        parent = f"{name}{number - 1}" if number else None
        ids = {"correlation_id": f"{name}{number}", "parent_correlation_id": parent}
        return bus.timeline.append(entity, source="coder", summary="step", **ids)

    await asyncio.gather(*map(link, range(count)))


async def pages_of(bus, correlation_id, limit):
    pages = [await bus.chains.get(correlation_id, limit=limit)]
    while cursor := pages[-1].next_cursor:
        pages.append(await bus.chains.get(correlation_id, limit=limit, cursor=cursor))
    return pages


async def test_every_page_has_the_totals_of_the_whole_chain(bus, settings):
    await bus.timeline.append("thread:t", source="lead", summary="@coder go", correlation_id="a", ts=START_MS)
    await write_chain(bus, "a", 258)
    await bus.timeline.append(
        "thread:t", source="coder", summary="on it", correlation_id="a0", parent_correlation_id="a"
    )
    last = await bus.timeline.append(
        "work:w", source="coder", summary="@qa done", parent_correlation_id="a257"
    )
    first, second = await pages_of(bus, "a5", 200)
    async with Bus.connect(settings=settings) as another:
        elsewhere = await another.chains.get("a5", cursor=first.next_cursor)
    totals = ChainTotals(
        261, START_MS, last.event["ts"], ["thread:t", "work:w"], ["lead", "coder"], ["coder", "lead", "qa"]
    )
    assert [(page.total, page.totals) for page in (first, second, elsewhere)] == [(261, totals)] * 3
    assert (len(first.rows), len(second.rows), elsewhere.rows) == (200, 61, second.rows)
    assert (second.posts[-1].position, second.posts[-1].recipients) == (last.position, ["qa"])


async def test_later_pages_follow_posts_and_deletions_made_meanwhile(bus):
    await write_chain(bus, "a", 6)
    await bus.timeline.append("thread:gone", source="x", summary="@qa", parent_correlation_id="a5")
    first = await bus.chains.get("a0", limit=2)
    await bus.keys.delete("acmi:thread:gone:timeline")
    second = await bus.chains.get("a0", limit=2, cursor=first.next_cursor)
    assert (first.total, second.total, second.totals.recipients) == (7, 6, [])
    await bus.timeline.append("thread:t", source="x", summary="late", parent_correlation_id="a5")
    third = await bus.chains.get("a0", limit=3, cursor=second.next_cursor)
    assert ([row["summary"] for row in third.rows], third.next_cursor) == (["step", "step", "late"], None)


async def test_reading_a_whole_chain_costs_in_proportion_to_its_length(bus, server):
    costs = []
    for name, count in (("a", 100), ("b", 1_000)):
        await write_chain(bus, name, count)
        await bus.timeline.size("thread:t")
        before = server.client.info()["total_commands_processed"]
        assert sum(len(page.rows) for page in await pages_of(bus, f"{name}0", 20)) == count
        costs.append(server.client.info()["total_commands_processed"] - before)
    assert costs[1] < 11 * costs[0]


async def test_more_events_than_the_limit_are_all_read_but_have_no_totals(bus, monkeypatch):
    monkeypatch.setattr(limits, "CHAIN_LINKS", 5)
    for number in range(13):
        await bus.timeline.append("thread:t", source="a", summary=str(number), correlation_id="same")
    pages = await pages_of(bus, "same", 3)
    assert [row["summary"] for page in pages for row in page.rows] == list(map(str, range(13)))
    assert {page.total for page in pages} == {None}


async def test_a_short_chains_events_are_read_once(bus, monkeypatch):
    for own, parent in (("a", None), ("b", "a")):
        await bus.timeline.append(
            "thread:t", source="s", summary=own, correlation_id=own, parent_correlation_id=parent
        )
    read, at = [], Entries.at

    async def counted(self, positions, *bounds):
        read.extend(positions)
        return await at(self, positions, *bounds)

    monkeypatch.setattr(Entries, "at", counted)

    assert ((await bus.chains.get("b")).totals.events, read) == (2, [1, 2])
