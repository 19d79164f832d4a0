import asyncio
from collections import Counter

from acmi_bus.bus.core.entry import Entry
from acmi_bus.bus.core.projection import Group
from acmi_bus.bus.overview.measures import counts


async def populate(bus):
    coder = bus.as_agent("coder")
    await coder.sessions.bootstrap()
    await coder.work.create("login", {"title": "Fix the login"})
    await coder.claims.acquire("work:login")
    await coder.memory.store("The login needs a cookie")
    for thread in ("kept", "secret", "secret"):
        await coder.timeline.append(f"thread:{thread}", summary="hello")
    await coder.signals.update("work:login", {"status": "done"})


async def test_counts_equal_a_tally_of_the_log(bus):
    await populate(bus)
    tally = Counter(entry.type for entry in (await bus.log.read()).entries)
    assert len(tally) > 6
    assert {kind: count for kind, count in (await bus.measures.events()).items() if count} == tally


async def test_no_count_falls_through_deletion_purge_and_rebuild(bus):
    await populate(bus)
    for key in ("acmi:thread:secret:timeline", "acmi:work:login:signals"):
        await bus.keys.delete(key)
    before, custody = await bus.measures.events(), bus.as_operator().custody
    assert (before["timeline.appended"], before["signals.written"], before["key.deleted"]) == (3, 1, 2)
    assert not (await custody.verify()).differences
    await custody.purge()
    assert not (await custody.verify()).differences
    await custody.rebuild()
    assert await bus.measures.events() == before


async def test_a_deleted_thread_leaves_the_recent_lists(bus):
    await populate(bus)
    await bus.keys.delete("acmi:thread:secret:timeline")
    threads = await bus.measures.recent_threads(10)
    assert ([(thread.entity, thread.size) for thread in threads.rows], threads.total) == (
        [("thread:kept", 1)],
        1,
    )
    assert await bus.measures.recent_timelines(10) == ["thread:kept"]


async def test_the_board_has_each_states_true_count_and_what_ended_last_first(bus):
    shop = bus.in_project("shop")
    for name, status in zip("abcdef", ("todo", "pending", "open", "open", "review", "failed"), strict=True):
        await shop.work.create(name, {"status": status, "priority": "high" if name == "b" else 2})
    await bus.in_project("blog").work.create("other", {})
    for name in "cd":
        await asyncio.sleep(0.002)  # so that they end in different milliseconds
        await bus.signals.update(f"work:{name}", {"status": "Completed"})
    columns = {state: page for state, page in (await shop.measures.board(1)).items() if page.total}
    assert {state: (page.rows[0].item["work_id"], page.total) for state, page in columns.items()} == {
        "failed": ("f", 1),
        "ready": ("b", 2),
        "held": ("e", 1),
        "done": ("d", 2),
    }
    rest = await shop.measures.board(5, state="ready", cursor=columns["ready"].next_cursor)
    assert [card.item["work_id"] for card in rest["ready"].rows] == ["a"]


def test_counting_a_post_reads_nothing():
    post = Entry(1, 1, "stamp", "timeline.appended", 1, None, {"key": "acmi:thread:a:timeline", "event": {}})
    draft = Group("views", 1, [counts]).fold([post], {})
    assert not draft.missing
    assert {command for command, _, arguments in draft.mutations() if arguments} == {"ZADD"}


async def test_the_name_that_windows_took_over_is_no_backlog_once_it_is_silent(bus):
    await bus.sessions.bootstrap("codex")
    await bus.in_project("shop").windows.open("codex")
    await bus.timeline.append("thread:t", source="cron:night", summary="@codex hello")
    agents = (await bus.fleet.get()).agents.rows
    assert await bus.measures.backlog(agents) == {"codex": 1, "codex-shop-1": 1}

    later = [row | {"alive": "group" in row} for row in agents]
    assert await bus.measures.backlog(later) == {"codex-shop-1": 1}
