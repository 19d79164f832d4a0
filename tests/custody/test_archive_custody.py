"""Damage, purge, export and import of a sealed log."""

import io
from compression import zstd

import pytest

from acmi_bus.bus import Bus
from acmi_bus.bus.core import keys, segments
from acmi_bus.bus.core.archive import Damaged
from acmi_bus.bus.core.entries import Entries
from acmi_bus.bus.core.segments import Segment
from acmi_bus.bus.custody import log_copy
from acmi_bus.bus.custody.rewriting import rewrite_log
from acmi_bus.bus.custody.workspace import Workspace
from acmi_bus.schemas.errors import Conflict, InvalidArgument, UpgradeRequired
from support.archives import THREAD, all_rows, post, seal, stored_segments, use_small_segments
from support.processes import run_cli
from support.stored_data import without_the_clock
from support.stores import contents

SECRET = "hunter2"
SECOND = keys.segment(33)


@pytest.fixture(autouse=True)
def small(monkeypatch):
    use_small_segments(monkeypatch)


@pytest.fixture
async def sealed(bus):
    """100 posts, in segments that start at 1, 33 and 65."""
    await post(bus, 100)
    await bus.timeline.size(THREAD)
    await seal(bus, 90)
    return await all_rows(bus)


async def exported(bus):
    await bus.custody.export(file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def data_of(client):
    """All but the note of the damage that a check leaves."""
    return {key: value for key, value in contents(client).items() if "custody:damage" not in repr(key)}


def flip_a_bit(client, key, offset):
    client.setbit(key, offset * 8, 1 - client.getbit(key, offset * 8))


def forget_and_delete(client):
    client.zremrangebyscore(keys.CATALOG, 64, 64)
    client.delete(SECOND)


DAMAGE = {
    "deleted": lambda client: client.delete(SECOND),
    "changed": lambda client: flip_a_bit(client, SECOND, 100),
    "cut short": lambda client: client.set(SECOND, client.get(SECOND)[:80]),
    "another's": lambda client: client.set(SECOND, client.get(keys.segment(1))),
    "another type": lambda client: client.delete(SECOND) and client.rpush(SECOND, "x"),
    "a stamp changed": lambda client: flip_a_bit(client, keys.stamps(0), 35 * segments.STAMP_BYTES),
    "unlisted too": forget_and_delete,
}


@pytest.mark.parametrize("harm", DAMAGE.values(), ids=DAMAGE)
async def test_damage_is_named_by_its_range_spares_the_rest_and_is_mended(bus, server, sealed, harm):
    backup = await exported(bus)
    harm(server.client)
    before, entries = contents(server.client), bus._handle.part(Entries)
    for need in (
        lambda: bus.log.read(32),
        lambda: entries.at([1, 35]),
        lambda: exported(bus),
        lambda: bus.custody.rebuild(force=True),
        bus.custody.purge,
    ):
        with pytest.raises(Damaged, match="events 33 to 64 "):
            await need()
    found = await bus.custody.verify()
    assert (found.damaged, found.difference_count) == ([(33, 64)], 1)
    assert data_of(server.client) == before
    assert await bus.custody.known_damage() == [(33, 64)]

    assert (await bus.log.read(0)).position == 32
    assert (await bus.log.read(64)).position == 100
    assert [entry.position for entry in await entries.at([95, 32, 65])] == [95, 32, 65]
    await post(bus, 1)
    assert await seal(bus) == 100

    assert await bus.custody.mend_archive(backup) == [(33, 64)]
    assert await bus.custody.known_damage() == []
    assert (await all_rows(bus))[:100] == sealed
    assert (await bus.custody.verify()).differences == []


async def test_only_a_backup_of_this_log_that_has_the_range_mends_it(bus, server, settings):
    await post(bus, 40)
    too_early = await exported(bus)
    await post(bus, 60)
    await seal(bus)
    async with Bus.connect(server.url, tenant="other") as other:
        await post(other, 70)
        anothers = await exported(other)
    server.client.delete(SECOND)
    for backup in (too_early, anothers):
        with pytest.raises(InvalidArgument, match="33 to 64"):
            await bus.custody.mend_archive(backup)
    with pytest.raises(InvalidArgument, match="no backup of its own"):
        await bus.custody.mend_archive()
    assert not server.client.exists(SECOND)


async def test_a_backup_mends_the_damage_that_it_reaches_past(bus, server, env):
    await post(bus, 40)
    backup = await exported(bus)
    await post(bus, 60)
    await seal(bus)
    server.client.delete(keys.segment(1), keys.segment(65))
    assert await bus.custody.mend_archive(backup) == [(1, 32)]
    assert "32 events of the archive, from position 65," in run_cli(env, "status").stdout
    assert (await bus.custody.verify()).damaged == [(65, 96)]


@pytest.mark.parametrize("harm", DAMAGE)
async def test_a_write_off_gives_up_only_what_cannot_be_read(bus, server, sealed, harm):
    DAMAGE[harm](server.client)
    last = 40 if "changed" in harm else 64
    before = contents(server.client)
    assert (await bus.custody.write_off_damage(dry_run=True)).lost == [(33, last)]
    assert data_of(server.client) == before

    assert (await bus.custody.write_off_damage()).lost == [(33, last)]
    assert await bus.custody.known_damage() == []
    now = await all_rows(bus)
    assert now[:32] + now[last:] == sealed[:32] + sealed[last:]
    assert (now[32].stamp, now[32].at) == (sealed[32].stamp, sealed[31].at)
    await bus.custody.rebuild()
    assert (await bus.custody.verify()).differences == []
    assert await bus.timeline.size(THREAD) == 100 - (last - 32)
    assert await exported(bus)


async def test_a_write_off_lets_a_store_with_no_views_be_rebuilt(server, sealed):
    server.client.delete(SECOND, *(key for key in contents(server.client) if not key.startswith(keys.LOG)))
    async with Bus.connect(server.url) as fresh:
        assert (await fresh.custody.write_off_damage()).lost == [(33, 64)]
        await fresh.custody.rebuild()
        assert await fresh.timeline.size(THREAD) == 68


async def test_a_write_off_of_lost_stamps_loses_no_event(bus, server, sealed):
    server.client.delete(keys.stamps(0))
    found = await bus.custody.write_off_damage()
    assert (len(found.damaged), found.lost) == (3, [])
    assert [(row.at, row.stored) for row in await all_rows(bus)] == [(row.at, row.stored) for row in sealed]
    await bus.custody.rebuild()
    assert await bus.timeline.size(THREAD) == 100
    assert (await bus.custody.verify()).differences == []


async def test_a_write_off_keeps_documents_memories_and_deletions(bus, server):
    await post(bus, 32, "thread:leak", SECRET)
    await bus.keys.delete("acmi:thread:leak:timeline")
    await bus.signals.update("agent:coder", {"lost": 1})
    await bus.rollups.set("coder", {"done": ["login"]})
    stored = await bus.as_agent("coder").memory.store("The port is 6432.", context="db")
    memory = await bus.memory.get(stored["id"])
    await post(bus, 32)
    await bus.signals.update("agent:coder", {"later": 2})
    await seal(bus)
    server.client.delete(SECOND)

    found = await bus.custody.write_off_damage()
    assert (found.deletions, found.memories, found.documents) == (1, 1, 2)
    await bus.custody.rebuild()
    await bus.custody.purge()
    assert SECRET.encode() not in every_byte(server.client)
    assert (await bus.entities.list("thread")).rows == ["builds"]
    assert (await bus.signals.read("agent:coder")).value == {"lost": 1, "later": 2}
    assert await bus.rollups.get("coder") == {"done": ["login"]}
    assert without_the_clock(await bus.memory.get(memory["id"])) == without_the_clock(memory)
    assert (await bus.custody.verify()).differences == []


async def test_a_write_off_keeps_registry_entries(bus, server):
    registry = bus.as_operator().registry
    await registry.write("earlier", {"sound": 1})
    await post(bus, 31)
    await registry.write("lost", {"lost": 1})
    await registry.write("merged", {"lost": 1})
    await post(bus, 32)
    await registry.write("merged", {"later": 2}, mode="merge")
    await seal(bus)
    server.client.delete(SECOND)
    head = await bus.log.head()

    assert (await bus.custody.write_off_damage()).documents == 2
    assert {entry.type for entry in (await bus.log.read(head)).entries} == {"profile.written"}
    await bus.custody.rebuild()
    values = [(await registry.read(name)).value for name in ("earlier", "lost", "merged")]
    assert values == [{"sound": 1}, {"lost": 1}, {"lost": 1, "later": 2}]


async def test_a_lost_catalog_is_made_again_from_the_segments(bus, server, sealed):
    server.client.delete(keys.CATALOG)
    server.client.zadd(keys.CATALOG, {"junk": 40})
    assert (await bus.custody.verify()).damaged == [(1, 90)]
    assert [key for key, _ in (await bus.custody.rebuild()).differences] == [keys.CATALOG]
    assert await all_rows(bus) == sealed


async def test_a_segment_of_a_later_format_asks_for_an_upgrade(bus, server, sealed):
    (heading,) = server.client.zrange(keys.CATALOG, 0, 0)
    server.client.zrem(keys.CATALOG, heading)
    server.client.zadd(keys.CATALOG, {heading[:4] + bytes([segments.FORMAT + 1]) + heading[5:]: 32})
    with pytest.raises(UpgradeRequired):
        await bus.log.read(0)


def every_byte(client):
    """Of the log, with segments unpacked, and the stream as Redis keeps it, trimmed entries and all."""
    client.config_set("rdbcompression", "no")
    found = [client.dump(keys.RECENT) or b"", client.dump(keys.LOG)]
    for stored in map(client.get, stored_segments(client).values()):
        found += [zstd.decompress(stored[place.start + 4 : place.end]) for place in Segment(stored).places()]
    return b"".join(found)


async def leak(bus):
    await post(bus, 40)
    await post(bus, 30, "thread:leak", SECRET)
    await bus.keys.delete("acmi:thread:leak:timeline")
    await post(bus, 2)


async def test_a_purge_erases_from_segments_and_from_what_was_trimmed(bus, server):
    await leak(bus)
    await seal(bus, 70)
    before, first = await all_rows(bus), server.client.get(keys.segment(1))
    assert SECRET.encode() in every_byte(server.client)
    assert (await bus.custody.purge()).events == 30
    assert SECRET.encode() not in every_byte(server.client)
    after = await all_rows(bus)
    assert [row[:3] for row in after] == [row[:3] for row in before]
    assert after[:40] + after[70:] == before[:40] + before[70:]
    assert server.client.get(keys.segment(1)) == first
    assert (await bus.custody.verify()).differences == []


async def test_a_purge_that_is_cut_short_is_finished_by_the_next(bus, server):
    await leak(bus)
    await seal(bus)

    def stop(stage, done, total):
        if stage == "rewriting the archive" and done == 64:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        await bus.custody.purge(on_progress=stop)
    assert len(await all_rows(bus)) == 73
    assert (await bus.custody.purge()).events == 6
    assert SECRET.encode() not in every_byte(server.client)


@pytest.mark.parametrize("already", [0, 50])
async def test_a_seal_that_read_before_a_purge_stores_nothing_of_it(bus, server, monkeypatch, already):
    await leak(bus)
    await seal(bus, already)
    log = bus._handle.engine.log

    async def purge_after_reading(*arguments):
        del log.tail
        tail = await log.tail(*arguments)
        await bus.custody.purge()
        return tail

    log.tail = purge_after_reading
    assert await seal(bus) == 72
    assert SECRET.encode() not in every_byte(server.client)


async def test_what_is_sealed_while_a_purge_copies_the_stream_is_erased_too(bus, server, monkeypatch):
    await leak(bus)
    swap = log_copy.StreamCopy.swap

    async def seal_first(copy, **options):
        await seal(bus, 60)
        return await swap(copy, **options)

    monkeypatch.setattr(log_copy.StreamCopy, "swap", seal_first)
    await bus.custody.purge()
    assert await bus._handle.engine.log.extent() == (60, 73)
    assert SECRET.encode() not in every_byte(server.client)


async def test_a_read_that_races_a_rewrite_sees_no_damage(bus, sealed, monkeypatch):
    engine = bus._handle.engine
    archive = engine.log.archive

    def grown(row):  # so that segments split
        return row._replace(stored=row.stored + b" " * 40_000) if row.position <= 40 else row

    async def rewrite_first(places):
        del archive.blocks
        async with Workspace.open(engine, None) as space:
            await rewrite_log(space, grown, 40, sealed[-1].mark)
        return await archive.blocks(places)

    archive.blocks = rewrite_first
    assert await all_rows(bus) == list(map(grown, sealed))


async def test_a_long_import_goes_straight_into_segments(bus, server, sealed, monkeypatch):
    monkeypatch.setattr(log_copy, "UNSEALED_BYTES", 1_000)
    server.client.set(f"copy:{keys.segment(7)}", "of an import that was killed")
    async with Bus.connect(server.url, tenant="copy") as copy:
        await copy.custody.restore(await exported(bus))
        assert await all_rows(copy) == sealed
        assert server.client.xlen(f"copy:{keys.RECENT}") <= 50
        assert 7 not in stored_segments(server.client, "copy:")
        await post(copy, 1)
        assert await copy.timeline.size(THREAD) == 101
        assert (await copy.custody.verify()).differences == []


async def test_a_write_during_a_long_import_wins_and_leaves_no_segment(bus, server, sealed, monkeypatch):
    monkeypatch.setattr(log_copy, "UNSEALED_BYTES", 1_000)
    swap = log_copy.LogCopy.swap
    async with Bus.connect(server.url, tenant="copy") as copy:

        async def write_first(log):
            assert stored_segments(server.client, "copy:")
            await post(copy, 1)
            return await swap(log)

        monkeypatch.setattr(log_copy.LogCopy, "swap", write_first)
        with pytest.raises(Conflict, match="during the import"):
            await copy.custody.restore(await exported(bus))
        assert await copy.log.head() == 1
    assert server.client.keys(f"copy:{keys.LOG}:*") == []
