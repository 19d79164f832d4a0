"""The SDK's lists for a person: narrowed to a project, paged, and counted truly."""

import pytest

from acmi_bus.bus import Conflict
from acmi_bus.schemas import limits


async def pages_of(read, **options):
    pages = [await read(limit=2, **options)]
    while pages[-1].next_cursor:
        pages.append(await read(limit=2, cursor=pages[-1].next_cursor, **options))
    return [row for page in pages for row in page.rows], {page.total for page in pages}


@pytest.fixture
async def shop(bus):
    """Five of everything, each after two of another project's."""
    for number in range(15):
        project = "blog" if number % 3 < 2 else "shop"
        window = await bus.as_window((await bus.in_project(project).windows.open("codex")).name)
        await window.claims.acquire(f"path:{number}")
        await window.memory.store(f"Lesson {number}", context="even" if number % 2 == 0 else None)
        for kind in ("handoff", "hitl-required"):
            await window.timeline.append(f"thread:{number}", kind=kind, summary="A request", due="0s")
    return bus.in_project("shop")


async def test_each_page_of_a_projects_list_has_the_count_of_all(shop):
    fleet = shop.fleet
    for read in (fleet.agents, fleet.claims, fleet.handoffs, shop.people.questions, shop.memory.browse):
        rows, totals = await pages_of(read)
        assert ([row["project"] for row in rows], totals) == (["shop"] * 5, {5})
    threads, totals = await pages_of(shop.measures.recent_threads)
    assert ({thread.entity for thread in threads}, totals) == ({f"thread:{n}" for n in range(2, 15, 3)}, {5})
    first = await fleet.get(limit=2)
    later = await fleet.get(limit=2, section="claims", cursor=first.claims.next_cursor)
    counts = dict.fromkeys(("agents_alive", "claims", "handoffs", "overdue_handoffs", "needs_human"), 5)
    assert first.counts == later.counts == counts | {"stalled_work": 0}
    memories, totals = await pages_of(shop.memory.browse, context="even")
    assert ([row["content"] for row in memories], totals) == (["Lesson 14", "Lesson 8", "Lesson 2"], {3})


async def test_paging_reaches_every_row_of_a_list_that_is_too_long_to_count(shop, monkeypatch):
    monkeypatch.setattr(limits, "SCANNED_ROWS", 4)
    rows, _ = await pages_of(shop.fleet.claims)
    assert [row["resource"] for row in rows] == [f"path:{number}" for number in range(2, 15, 3)]


async def test_agents_that_have_gone_are_listed_apart(bus):
    for name in "abcde":
        await bus.as_agent(name).signals.update(f"agent:{name}", {"focus": name})
    for name in "abc":
        await bus.fleet.note_exit(name)
    for alive, names in ((True, "ed"), (False, "cba")):
        rows, totals = await pages_of(bus.fleet.agents, alive=alive)
        assert ("".join(row["agent_id"] for row in rows), totals) == (names, {len(names)})


async def test_a_write_is_compared_with_what_it_replaced_on_any_page(bus):
    await bus.profile.write("work:a", {"title": "A", "size": 1, "note": None}, mode="replace")
    await bus.profile.write("work:a", {"size": True}, mode="merge")
    last = await bus.profile.write("work:a", {"title": "B", "size": True, "owner": "x"}, mode="replace")
    for limit in (1, 3):
        changes = await bus.history.changes("work:a", limit=limit)
        found = await bus.history.differences("work:a", changes.rows)
        assert found[last.position] == [
            {"field": "title", "before": "A", "after": "B"},
            {"field": "note", "before": None},
            {"field": "owner", "after": "x"},
        ]
    assert found[last.position - 1] == [{"field": "size", "before": 1, "after": True}]


async def test_what_an_agent_said_is_paged_without_what_was_deleted(bus):
    for name in "abcde":
        await bus.timeline.append(f"thread:{name}", source="coder", summary=name)
    await bus.keys.delete("acmi:thread:d:timeline")
    rows, _ = await pages_of(bus.history.said, agent="coder")
    assert [post.event["summary"] for post in rows] == ["e", "c", "b", "a"]
    merged = await bus.timeline.search(["thread:a", "thread:e"])
    assert merged.positions == [rows[0].position, rows[-1].position]


async def test_a_retired_memory_is_browsed_but_not_recalled_also_after_a_rebuild(bus):
    old, new = [(await bus.memory.store(f"The port is {port}"))["id"] for port in (80, 443)]
    assert await bus.memory.retire(old) == await bus.memory.retire(old) == await bus.log.head()
    await bus.as_operator().custody.rebuild()
    assert [found["id"] for found in (await bus.memory.recall("port")).items] == [new]
    assert [found.get("withdrawn") for found in (await bus.memory.browse()).rows] == [None, True]
    with pytest.raises(Conflict, match="already withdrawn; store a new one"):
        await bus.memory.supersede(new, old)


async def test_the_posts_of_every_timeline_are_paged_by_project_without_the_deleted(shop, monkeypatch):
    await shop.keys.delete("acmi:thread:8:timeline")
    for scanned in (10_000, 7):
        monkeypatch.setattr(limits, "SCANNED_ROWS", scanned)
        rows, _ = await pages_of(shop.history.latest)
        assert [post.entity for post in rows] == [f"thread:{n}" for n in (14, 14, 11, 11, 5, 5, 2, 2)]
    assert (await shop.history.latest(through=rows[3].position)).rows[0] == rows[3]


async def test_one_section_of_the_fleet_is_as_the_whole_shows_it(shop):
    await shop.work.create("silent", {"title": "Silent"})
    whole = await shop.fleet.get(limit=2, stalled_after="0s")
    for name in ("agents", "claims", "handoffs", "needs_human", "stalled_work"):
        page, expected = await shop.fleet.section(name, limit=2, stalled_after="0s"), getattr(whole, name)
        assert page.rows and (page.rows, page.next_cursor) == (expected.rows, expected.next_cursor)
