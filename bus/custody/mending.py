"""Puts back the damaged parts of the archive from a backup, and leaves all else as it is."""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, groupby

from acmi_bus.bus.core import keys
from acmi_bus.bus.core.archive import Damaged
from acmi_bus.bus.core.chunks import chunks
from acmi_bus.bus.core.entry import Row
from acmi_bus.bus.core.log import BATCH_ENTRIES
from acmi_bus.bus.core.sealing import SEGMENT_FUNCTIONS, segment_writes
from acmi_bus.bus.core.segments import Block, blocks_of, fitting
from acmi_bus.bus.custody import archiving, snapshots
from acmi_bus.bus.custody.backup_file import File, Section, check
from acmi_bus.bus.custody.rows import LOST, read_rows
from acmi_bus.bus.custody.spool import Spool
from acmi_bus.bus.custody.workspace import Workspace, fenced_script
from acmi_bus.bus.redis.backups import BackupFolder
from acmi_bus.schemas import limits
from acmi_bus.schemas.errors import InvalidArgument, Unavailable

_MEND_SEGMENT = fenced_script(__file__, "mend_segment.lua", SEGMENT_FUNCTIONS)


async def mend(space: Workspace, file: File) -> list[tuple[int, int]]:
    """Returns the ranges of positions that it put back: those that the backup reaches past."""
    await archiving.mend_catalog(space)
    if not (damage := await archiving.damage(space)):
        return []
    with Spool.open() as spool:
        section = await _section_with(space, damage[0], file, spool)
        damage = [damaged for damaged in damage if damaged.last <= section.last.position]
        fields = (
            row
            for some in spool.read(section.start, section.keys_start)
            for row in batched(some, 3, strict=True)
        )
        rows = (Row(position, *row) for position, row in enumerate(fields, 1))
        for damaged, lost in groupby(_within(damage, rows), lambda found: found[0]):
            await _store(space, damaged, (row for _, row in lost), [])
            space.report("mending the archive", damaged.last, damage[-1].last)
    await archiving.drop_strays(space)
    if not await space.engine.log.confirm(section.last):
        raise Unavailable(LOST)
    return [(damaged.first, damaged.last) for damaged in damage]


async def mend_from_own_backups(space: Workspace) -> list[tuple[int, int]]:
    """Like `mend`, with the embedded store's. Each range that one of them has is put back."""
    await archiving.mend_catalog(space)
    engine, mended = space.engine, list[tuple[int, int]]()
    damage = await archiving.damage(space)
    for backup in await snapshots.reaching(engine, damage[0].last) if damage else ():
        end = backup.heads[engine.settings.tenant or ""][0]
        if not (reached := [damaged for damaged in damage[len(mended) :] if damaged.last <= end]):
            break
        if not await asyncio.to_thread(BackupFolder(engine.settings.home).is_intact, backup):
            continue
        async with snapshots.opened(engine, backup) as copy:
            for damaged in reached:
                blocks: list[Block] = []
                async for rows in read_rows(copy.log, damaged.first - 1, damaged.last):
                    await _store(space, damaged, rows, blocks)
                mended.append((damaged.first, damaged.last))
                space.report("mending the archive", damaged.last, reached[-1].last)
        await archiving.drop_strays(space)
    return mended


async def _section_with(space: Workspace, damaged: Damaged, file: File, spool: Spool) -> Section:
    """One whose last event this log holds, and therefore all that it has before that."""
    for section in (await check(file, spool, space.report)).tenants:
        if section.last.position >= damaged.last and await space.engine.log.holds(section.last):
            return section
    raise InvalidArgument(
        f"is not a backup of this log that reaches past events {damaged.first:,} to {damaged.last:,}",
        field="file",
    )


def _within(damage: list[Damaged], rows: Iterator[Row]) -> Iterator[tuple[Damaged, Row]]:
    for damaged in damage:
        for row in rows:
            if row.position >= damaged.first:
                yield damaged, row
            if row.position >= damaged.last:
                break


async def _store(space: Workspace, damaged: Damaged, rows: Iterable[Row], blocks: list[Block]) -> None:
    """The next rows of a damaged range. `blocks` holds those that wait for their segment to fill."""
    for some in chunks(rows, lambda row: len(row.stored), BATCH_ENTRIES, limits.MIB):
        blocks += await asyncio.to_thread(blocks_of, some)
        while (count := fitting(blocks)) < len(blocks) or (blocks and blocks[-1].last == damaged.last):
            await store_segment(space, blocks[:count], damaged)
            del blocks[:count]


async def store_segment(space: Workspace, blocks: Sequence[Block], damaged: Damaged) -> None:
    """It takes the place of whatever the catalog lists from its first position to the end of the damage."""
    prefix = space.store.prefix
    written, values = segment_writes(prefix, blocks)
    arguments = [blocks[0].first, damaged.last, *values]
    await space.store.call(*space.script(_MEND_SEGMENT, [prefix + keys.CATALOG, *written], arguments))
