"""Old members leave their sorted sets, and no reader can tell."""

import asyncio
import json
import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from acmi_bus.bus import Bus
from acmi_bus.bus.core import projector
from acmi_bus.bus.core.trimmed import Trimmed, index_key
from acmi_bus.bus.core.trimmed_format import IndexRow, pack_chunk, unpack_chunk
from acmi_bus.bus.custody import replay_trimming, trimming
from acmi_bus.schemas.errors import Unavailable
from support.archiving import KEPT, scale_down, trim

THREAD, KEY = "thread:t", "acmi:thread:t:timeline"
INDEX, T0 = index_key(KEY), 1_700_000_000_000


@pytest.fixture
def small(monkeypatch):
    scale_down(monkeypatch)


async def post(bus, count, entity=THREAD, **fields):
    appends = (bus.timeline.append(entity, source="a", summary=f"n{n}", **fields) for n in range(count))
    return await asyncio.gather(*appends)


async def mixed(bus, server, chance, count=40):
    """Posts with and without a time of their own, and adopted members, with many ties among them."""
    times = [T0 + chance.choice([0, 0, 0, 1, 2.5, 7, 7, 40]) for _ in range(count)]
    for number in range(count // 2):
        event = {"summary": f"old {number} {chance.random()}", "kind": "old"}
        member = chance.choice([json.dumps(event), f"text {event['summary']}", f"~{event['summary']}"])
        server.client.zadd(KEY, {member: chance.choice([*times, 0, -math.inf])})
    await bus.custody.adopt()
    appends = [
        bus.timeline.append(
            chance.choice([THREAD, THREAD, "thread:u"]),
            source="a",
            summary=f"new {chance.random()}",
            kind=chance.choice("xy"),
            ts=chance.choice([ts, ts, None]),
        )
        for ts in times
    ]
    await asyncio.gather(*appends)


async def pages(bus, cursor=None, entities=(THREAD, "thread:u"), **options):
    found = [await bus.timeline.search(entities, cursor=cursor, **options)]
    while cursor := found[-1].next_cursor:
        found.append(await bus.timeline.search(entities, cursor=cursor, **options))
    return [(page.rows, page.positions, page.next_cursor) for page in found]


async def answers(bus):
    found = [await bus.timeline.size(THREAD), await bus.entities.get(THREAD, events=100)]
    found += [(await bus.keys.get(KEY)).page.rows, (await bus.measures.recent_threads(5)).rows]
    for reverse in (False, True):
        for options in ({}, {"limit": 9}, {"since": T0 + 1}, {"until": T0 + 2}, {"since": T0, "until": T0}):
            found.append(await bus.timeline.read(THREAD, reverse=reverse, **options))
        for options in ({"limit": 5}, {"max_bytes": 900}, {"query": "old", "limit": 9}):
            found.append(await pages(bus, reverse=reverse, **options))
    return [*found, (await bus.search("old", entities=[THREAD])).unsearched]


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.tuples(st.floats(allow_nan=False), st.integers(1, 2**53), st.integers(0, 65_535)), min_size=1)
)
def test_a_chunk_holds_any_score_and_position(rows):
    assert unpack_chunk(pack_chunk([IndexRow(*row) for row in rows])[1]).rows() == rows


async def test_every_read_and_cursor_is_the_same_after_each_of_several_archives(bus, server, small):
    chance = random.Random(1)
    for _ in range(2):  # the second round's old times fall among those that are archived
        await mixed(bus, server, chance, count=24)
        before, head = await answers(bus), await bus.custody._engine.log.head()
        for through in (head - 15, head):
            assert await trim(bus, through)
            assert await answers(bus) == before
        assert server.client.zcard(KEY) == KEPT
        assert await bus.custody._engine.log.head() == head
        assert (await bus.custody.verify()).differences == []


async def test_a_set_keeps_its_newest_thousand_and_the_rest_take_a_few_bytes_each(bus, server):
    await post(bus, 2_200)
    before = await bus.timeline.read(THREAD)
    assert (await trim(bus, 500), await trim(bus), await trim(bus)) == (500, 700, 0)
    assert server.client.zcard(KEY) == 1_000
    assert server.client.memory_usage(INDEX, samples=0) < 1_200
    assert await bus.timeline.read(THREAD) == before


async def test_what_the_log_does_not_hold_stays_in_the_set(bus, server, small):
    await post(bus, 20)
    await bus.timeline.size(THREAD)
    ((first, score),) = server.client.zrange(KEY, 0, 0, withscores=True)
    theirs = {b"a script's": score, first.replace(b"n0", b"edited"): score}
    server.client.zadd(KEY, theirs)
    before = await answers(bus)
    await trim(bus)
    assert server.client.zmscore(KEY, [first, *theirs]) == [None, score, score]
    assert await answers(bus) == before


async def test_a_repeat_of_an_archived_post_is_still_one_event(bus, server, small):
    first = await post(bus, 30, ts=T0)
    await trim(bus)
    assert server.client.hlen(f"acmi-bus:dated:{KEY}") == KEPT
    assert [one.position for one in await post(bus, 30, ts=T0)] == [one.position for one in first]
    await bus.timeline.append(THREAD, source="a", summary="another", ts=T0)
    assert await bus.timeline.size(THREAD) == 31


async def test_adopting_again_neither_brings_members_back_nor_logs_them_twice(bus, server, small):
    old = {json.dumps({"summary": number}): T0 + number // 9 for number in range(30)}
    server.client.zadd("acmi:old:thread:t:timeline", old)
    await bus.custody.adopt(prefix="acmi:old:")
    before = await bus.timeline.read(THREAD)
    await trim(bus)
    assert (await bus.custody.adopt(prefix="acmi:old:")).events == 0
    assert server.client.zcard(KEY) == server.client.hlen(f"acmi-bus:adopted:{KEY}") == KEPT

    server.client.delete("acmi:old:thread:t:timeline")
    server.client.zadd(KEY, old)  # as a script that is run again does
    assert (await bus.custody.adopt()).events == 0
    assert [row["summary"] for page in await pages(bus, limit=2) for row in page[0]] == [
        event["summary"] for event in reversed(before)
    ]
    await trim(bus)
    assert (server.client.zcard(KEY), await bus.timeline.size(THREAD)) == (KEPT, 30)
    assert (await bus.custody.verify()).differences == []


async def test_an_archived_member_can_be_told_from_a_deleted_one(bus, small):
    posted = await post(bus, 10)
    await trim(bus)
    asked = [(one.event["ts"], one.position) for one in posted]
    assert await bus.custody._handle.part(Trimmed).holds(KEY, asked) == [True] * 4 + [False] * KEPT


async def test_spawns_are_archived_too(bus, server, small):
    key = "acmi:agent:a:spawns"
    await asyncio.gather(*(bus.sessions.spawn("a", session_id=f"s{number}") for number in range(20)))
    first = (await bus.keys.get(key, limit=12)).page
    rest = (await bus.keys.get(key, cursor=first.next_cursor)).page
    await trim(bus)
    assert (server.client.zcard(key), len(first.rows + rest.rows)) == (KEPT, 20)
    assert (await bus.keys.get(key, limit=12)).page.rows == first.rows
    assert (await bus.keys.get(key, cursor=first.next_cursor)).page.rows == rest.rows


async def test_a_recent_page_costs_one_round_trip(bus, server, small):
    for number in range(20):
        await bus.timeline.append(THREAD, source="a", summary="x", ts=T0 + number)
    await trim(bus)
    server.client.config_resetstat()
    await bus.timeline.read(THREAD, reverse=True, limit=3)
    await bus.timeline.read(THREAD, since=T0 + 15)
    assert server.client.info("commandstats")["cmdstat_evalsha"]["calls"] == 2


async def test_an_archive_that_stops_after_any_step_leaves_all_in_order(bus, server, small, monkeypatch):
    await mixed(bus, server, random.Random(5), count=16)
    before, move, stops = await bus.timeline.read(THREAD), trimming.Trimmer._move, 0

    async def dying(self, *arguments):
        await move(self, *arguments)
        raise InterruptedError

    monkeypatch.setattr(trimming._CheckingTrimmer, "_move", dying)
    while server.client.zcard(KEY) > KEPT:
        with pytest.raises(InterruptedError):
            await trim(bus)
        stops += 1
        assert await bus.timeline.read(THREAD) == before
        assert (await bus.custody.verify()).differences == []
    assert stops > 2


async def test_readers_and_late_writes_race_with_an_archive(bus, settings, small):
    await post(bus, 150, ts=T0 + 5)
    await bus.timeline.size(THREAD)
    async with Bus.connect(settings=settings) as another:
        archiving, late = asyncio.create_task(trim(another)), 0
        while not archiving.done():
            await bus.timeline.append(THREAD, source="a", summary=f"late {late}", ts=T0 + late % 10)
            late += 1
            found = [row["summary"] for page in await pages(bus, limit=40) for row in page[0]]
            assert len(found) == len(set(found)) == await bus.timeline.size(THREAD) == 150 + late
        await archiving
    assert (await bus.custody.verify()).differences == []


async def test_a_step_that_a_delete_overtakes_moves_nothing(bus, server, small, monkeypatch):
    old = {f"old {number}": T0 for number in range(20)}
    server.client.zadd(KEY, old)
    await post(bus, 1)
    with_rows = trimming.with_rows

    async def overtaken(*arguments):
        monkeypatch.setattr(trimming, "with_rows", with_rows)
        await bus.keys.delete(KEY)
        await bus.timeline.size(THREAD)
        server.client.zadd(KEY, old)
        await post(bus, 1)
        await bus.timeline.size(THREAD)
        return await with_rows(*arguments)

    monkeypatch.setattr(trimming, "with_rows", overtaken)
    assert await trim(bus) == 0
    assert (await bus.custody.verify()).differences == []


async def test_deletion_and_purge_cover_what_was_archived(bus, server, small):
    await post(bus, 20, ts=T0)
    await post(bus, 20, "thread:u")
    await trim(bus)
    await bus.keys.delete(KEY)
    assert (await bus.timeline.read(THREAD), server.client.exists(INDEX)) == ([], 0)
    await post(bus, 2, ts=T0)
    await bus.custody.purge()
    assert [await bus.timeline.size(entity) for entity in (THREAD, "thread:u")] == [2, 20]
    assert server.client.zcard("acmi:thread:u:timeline") == KEPT
    assert (await bus.custody.verify()).differences == []


def _chunk_of(client):
    return next(name for name in client.hkeys(INDEX) if name not in (b"summary", b"directory"))


DAMAGE = {
    "a recent member": (KEY, lambda client: client.zpopmax(KEY)),
    "the set": (KEY, lambda client: client.delete(KEY)),
    "the index": (INDEX, lambda client: client.delete(INDEX)),
    "its type": (INDEX, lambda client: client.set(INDEX, "text")),
    "a lost chunk": (INDEX, lambda client: client.hdel(INDEX, _chunk_of(client))),
    "a changed chunk": (INDEX, lambda client: client.hset(INDEX, _chunk_of(client), "garbage")),
    "the directory": (INDEX, lambda client: client.hset(INDEX, "directory", "garbage")),
    "the summary": (INDEX, lambda client: client.hset(INDEX, "summary", "garbage")),
    "its count": (INDEX, lambda client: client.hset(INDEX, "summary", b"9" + client.hget(INDEX, "summary"))),
    "a stray index": (
        index_key("acmi:x:y:timeline"),
        lambda c: c.copy(INDEX, index_key("acmi:x:y:timeline")),
    ),
}


async def test_verify_finds_damage_and_a_rebuild_mends_it_without_undoing_the_archive(bus, server, small):
    await bus.bridge.switch_off()  # or what it lacks would be another program's deletion
    await mixed(bus, server, random.Random(3), count=16)
    before = await bus.timeline.read(THREAD)
    await trim(bus)
    for name, (key, damage) in DAMAGE.items():
        damage(server.client)
        assert [found.key for found in (await bus.custody.verify()).differences] == [key], name
        await bus.custody.rebuild()
        assert (await bus.timeline.read(THREAD), server.client.zcard(KEY)) == (before, KEPT), name
    assert (await bus.custody.verify()).differences == []


async def test_a_damaged_index_is_named_and_recent_events_stay_readable(bus, server, small):
    for number in range(20):
        await bus.timeline.append(THREAD, source="a", summary="x", ts=T0 + number)
    await trim(bus)
    server.client.hset(INDEX, _chunk_of(server.client), "garbage")
    with pytest.raises(Unavailable, match=f"{KEY} is damaged; run `acmi-bus rebuild`"):
        await bus.timeline.read(THREAD)
    assert len(await bus.timeline.read(THREAD, reverse=True, limit=3)) == 3


@pytest.mark.parametrize("job", ["verify", "rebuild of lost views", "upgrade"])
async def test_a_replay_trims_as_it_goes(bus, server, settings, monkeypatch, job):
    scale_down(monkeypatch)
    monkeypatch.setattr(projector, "BATCH_ENTRIES", 20)
    await post(bus, 70)
    before = await bus.timeline.read(THREAD)
    await trim(bus)
    sizes, trim_set = [], replay_trimming.ReplayTrimmer.trim

    async def watched(self, key):
        sizes.append(server.client.zcard(self._prefix + key))
        return await trim_set(self, key)

    monkeypatch.setattr(replay_trimming.ReplayTrimmer, "trim", watched)
    if job == "verify":
        assert (await bus.custody.verify()).differences == []
    elif job == "upgrade":
        position, stamp, _, generation = server.client.hget("acmi-bus:checkpoints", "views").split()
        server.client.hset("acmi-bus:checkpoints", "views", b" ".join((position, stamp, b"1", generation)))
    else:
        server.client.delete(
            *(key for key in server.client.scan_iter() if not key.startswith(b"acmi-bus:log"))
        )
        await bus.custody.rebuild()
    assert (await bus.timeline.read(THREAD), server.client.zcard(KEY)) == (before, KEPT)
    assert 0 < max(sizes) <= 20 + KEPT


async def test_a_replay_archives_no_member_that_a_later_event_moves(bus, server, small, monkeypatch):
    monkeypatch.setattr(projector, "BATCH_ENTRIES", 10)
    await bus.bridge.switch_off()  # or what it lacks would be another program's deletion
    server.client.zadd(KEY, {"beat": T0})
    await post(bus, 30)
    server.client.zadd(KEY, {"beat": T0 + 1})
    await bus.custody.adopt()
    await trim(bus)
    server.client.delete(KEY, INDEX)
    await bus.custody.rebuild()
    assert (await bus.timeline.size(THREAD), server.client.zcard(KEY)) == (31, KEPT)


async def test_an_archived_member_that_is_posted_again_later_is_a_second_event(bus, server, small):
    server.client.zadd(KEY, {"beat": T0})
    await post(bus, 10)
    await trim(bus)
    server.client.zadd(KEY, {"beat": T0 + 1})
    await bus.custody.adopt()
    assert [event["ts"] for event in await bus.timeline.read(THREAD, limit=2)] == [T0, T0 + 1]
    assert (await bus.custody.verify()).differences == []


async def test_a_set_that_another_program_deletes_reads_as_empty(bus, server, small):
    await post(bus, 10)
    await trim(bus)
    server.client.delete(KEY)
    assert (await bus.timeline.read(THREAD), await bus.timeline.size(THREAD)) == ([], 0)


async def test_a_restore_is_archived_as_far_as_its_store_was(bus, server, small, tmp_path):
    await mixed(bus, server, random.Random(4))
    before = await bus.timeline.read(THREAD)
    await bus.custody.export(tmp_path / "whole")
    archived = await bus.custody.archive(older_than="0s")
    await bus.custody.export(tmp_path / "archived")
    for name, size in (("whole", len(before)), ("archived", KEPT)):
        server.client.flushall()
        await bus.custody.restore(tmp_path / name)
        assert (await bus.timeline.read(THREAD), server.client.zcard(KEY)) == (before, size)
    assert await bus.custody._engine.log.extent() == (archived.through, archived.head)
    assert (await bus.custody.verify()).differences == []


async def test_an_archive_and_a_rebuild_take_turns(bus, server, small, monkeypatch):
    monkeypatch.setattr(trimming, "_TURN_S", 0.01)
    monkeypatch.setattr(trimming, "_PAUSE_S", 0.08)
    await post(bus, 60)
    _, rebuilt = await asyncio.gather(bus.custody.archive(older_than="0s"), bus.custody.rebuild())
    assert (rebuilt.differences, server.client.zcard(KEY), await bus.timeline.size(THREAD)) == ([], KEPT, 60)


async def test_a_full_redis_is_archived(bus, server, small):
    await post(bus, 20)
    await bus.timeline.size(THREAD)
    server.client.config_set("maxmemory", 1)
    try:
        assert await trim(bus) == 20 - KEPT
        assert len(await bus.timeline.read(THREAD)) == 20
    finally:
        server.client.config_set("maxmemory", 0)
