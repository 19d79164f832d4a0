"""Gives up the events of a damaged archive that no backup holds, so that all else can go on.

It saves what it can: every block that still reads, and the deletions, memories and documents that the views
know of. Each segment is replaced in one step, so the work can stop anywhere.
"""

import asyncio
import struct
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import batched

from pydantic_core import from_json

from acmi_bus.bus.core import Capability, Handle, keys
from acmi_bus.bus.core.archive import Damaged
from acmi_bus.bus.core.caller import Caller
from acmi_bus.bus.core.change import Change
from acmi_bus.bus.core.compression import zstd
from acmi_bus.bus.core.entry import UNREADABLE, Row, decode, encode
from acmi_bus.bus.core.segments import STAMP_BYTES, Block, Place, stamp_pages
from acmi_bus.bus.custody import archiving, mending, snapshots
from acmi_bus.bus.custody.replay import live_checkpoints
from acmi_bus.bus.custody.workspace import Workspace
from acmi_bus.bus.legacy import foreign
from acmi_bus.bus.legacy.adoption import document_state, value_adopted
from acmi_bus.bus.legacy.key_names import key_name
from acmi_bus.bus.legacy.overtaken import write_type_of
from acmi_bus.bus.memory import keys as memory_keys
from acmi_bus.bus.memory.records import ANONYMOUS, Record
from acmi_bus.bus.overview.changes import changed_between
from acmi_bus.bus.redis import each, reads
from acmi_bus.bus.state.entities import sorted_key
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.events import Erased, Event, KeyDeleted
from acmi_bus.schemas.memory import MemoryImported

_LOST = encode(Erased(was="lost"), None)
_NO_STAMP, _NEW_STAMP = bytes(STAMP_BYTES), b"\xff" * STAMP_BYTES
_GAP_ROWS, _GAP_BLOCKS = 256, 32  # of each block and segment that fills a gap in the catalog

type Positions = tuple[int, int]  # the first and last position


@dataclass(slots=True)
class WrittenOff:
    """What a write-off has given up and saved, or would."""

    damaged: list[Positions] = field(default_factory=list)
    lost: list[Positions] = field(default_factory=list)  # the parts of those that cannot be read
    deletions: int = 0  # these three were among the lost events, and are made again from the views
    memories: int = 0
    documents: int = 0
    is_in_own_backup: bool = False  # some of the damage, which is then mended rather than written off


async def write_off(space: Workspace, *, dry_run: bool) -> WrittenOff:
    await archiving.mend_catalog(space)
    if not dry_run:  # the backups that hold the events could be rotated away afterwards
        await mending.mend_from_own_backups(space)
    if not (damage := await archiving.damage(space)):
        return WrittenOff()
    found = WrittenOff([(one.first, one.last) for one in damage])
    found.is_in_own_backup = dry_run and bool(await snapshots.reaching(space.engine, damage[0].last))
    for damaged in damage:
        async for part in _salvage(space, damaged):
            if isinstance(part, range):
                first = found.lost.pop()[0] if found.lost and found.lost[-1][1] + 1 == part[0] else part[0]
                found.lost.append((first, part[-1]))
    views = _SurvivingViews(Handle(space.engine, Caller()), found.lost)
    deletions, memories = await views.deletions(), await views.memories()
    # A read of views that are half rebuilt or outdated would wait for the lock that we hold.
    versions = [checkpoint.version for checkpoint in await live_checkpoints(space)]
    documents = (
        await views.documents() if versions == [group.version for group in space.engine.groups] else []
    )
    found.deletions, found.memories, found.documents = len(deletions), len(memories), len(documents)
    if dry_run:
        return found
    for key in documents:  # first, since afterwards a second run would find no damage
        await views.write_again(key)
    for damaged in damage:
        await _replace(space, damaged, deletions | memories, await _time_near(space, damaged, damage))
        space.report("writing off", damaged.last, damage[-1].last)
    await archiving.drop_strays(space)
    return found


async def _replace(space: Workspace, damaged: Damaged, known: dict[int, bytes], at: int) -> None:
    is_listed, blocks = bool(await _places(space, damaged)), list[Block]()
    async for part in _salvage(space, damaged):
        if isinstance(part, range):
            stamps = batched(await _stamps(space, part[0], part[-1]), STAMP_BYTES, strict=True)
            rows = [
                Row(position, b"%d" % at, bytes(stamp).hex().encode(), known.get(position, _LOST))
                for position, stamp in zip(part, stamps, strict=True)
            ]
            part = await asyncio.to_thread(Block.of, rows)
        blocks.append(part)
        # A listed segment is replaced whole, since its key is the only place that holds its sound blocks.
        if part.last == damaged.last or (not is_listed and len(blocks) == _GAP_BLOCKS):
            await mending.store_segment(space, blocks, damaged)
            blocks = []


async def _salvage(space: Workspace, damaged: Damaged) -> AsyncIterator[Block | range]:
    """In order, each block that can be read, and the positions of each that cannot."""
    if not (places := await _places(space, damaged)):
        for first in range(damaged.first, damaged.last + 1, _GAP_ROWS):
            yield range(first, min(first + _GAP_ROWS, damaged.last + 1))
    for place in places:
        stored = await _bytes(space, keys.segment(place.segment.first), place.start, place.end)
        block = Block(place.first, place.last, await _stamps(space, place.first, place.last), stored)
        yield _readable(block) or range(place.first, place.last + 1)


def _readable(block: Block) -> Block | None:
    """The checksum covers the stamps too, so where those are gone, it is enough that the rows decode."""
    if block.is_intact:
        return block
    if _NEW_STAMP in block.stamps:
        with suppress(zstd.ZstdError, struct.error, ValueError, IndexError, TypeError):
            if all(decode(*row).type != UNREADABLE for row in block.rows()):
                return Block.of(block.rows())
    return None


async def _places(space: Workspace, damaged: Damaged) -> list[Place]:
    """Empty if the catalog has a gap there."""
    async for segment in space.engine.log.archive.segments(damaged.first - 1):
        return segment.places() if segment.first == damaged.first else []
    return []


async def _stamps(space: Workspace, first: int, last: int) -> bytes:
    """Those that remain keep fences and consumers' positions valid. Each of the others gets a new one."""
    pages = [await _bytes(space, keys.stamps(page), *span) for page, *span in stamp_pages(first, last)]
    stamps = map(bytes, batched(b"".join(pages), STAMP_BYTES, strict=True))
    return b"".join(_NEW_STAMP if stamp == _NO_STAMP else stamp for stamp in stamps)


async def _bytes(space: Workspace, key: str, start: int, end: int) -> bytes:
    """With zeros for whatever is missing."""
    is_string = await space.store.fetch(reads.kind(key)) == "string"
    stored: bytes = (
        await space.store.call("GETRANGE", space.store.prefix + key, start, end - 1) if is_string else b""
    )
    return stored.ljust(end - start, b"\0")


async def _time_near(space: Workspace, damaged: Damaged, damage: Sequence[Damaged]) -> int:
    """For the events that stand in: that of the one before them, or else of the next that can be read."""
    for position in filter(None, (damaged.first - 1, *(one.last + 1 for one in damage))):
        with suppress(Damaged):
            return (await space.engine.log.entries_from(position, 1))[0].at
    return await space.store.fetch(reads.CLOCK_MS)


class _SurvivingViews(Capability):
    """What the views still know of lost events."""

    def __init__(self, handle: Handle, lost: Sequence[Positions]) -> None:
        super().__init__(handle)
        self._store = handle.engine.store
        self._lost = lost

    async def deletions(self) -> dict[int, bytes]:
        """By position. Without them, a rebuild would bring back what was deleted."""
        found = {}
        async for key, floor in self._fields(keys.FLOORS):
            if self._is_lost(int(floor)):
                namespace, _, entity_id = (ids.split_key(key)[0] or "").partition(":")
                listed = reads.command(bool, "ZSCORE", sorted_key(ids.list_key(namespace)), entity_id)
                last = bool(entity_id) and not await self._store.fetch(listed)
                found[int(floor)] = encode(KeyDeleted(target=key, last=last), None)
        return found

    async def memories(self) -> dict[int, bytes]:
        """By position, each current one as it is now."""
        found = {}
        async for _, stored in self._fields(memory_keys.RECORDS):
            record: Record = from_json(stored)
            if self._is_lost(record["position"]) and "retired" not in record:
                author = None if record["author"] == ANONYMOUS else record["author"]
                found[record["position"]] = encode(_imported(record), author)
        return found

    async def documents(self) -> list[str]:
        """Those that a lost event changed, or may have."""
        found = []
        with suppress(Damaged):  # the views have yet to get past it
            async for key, version in self._fields(keys.VERSIONS):
                if self._lost and await self._rests_on_lost(key, int(version)):
                    found.append(key)
        return found

    async def _rests_on_lost(self, key: str, version: int) -> bool:
        if ids.split_key(key)[1] not in ids.DOCUMENT_SLOTS:
            # A registry entry has no history, and its last write may be a merge into a lost one.
            return version >= self._lost[0][0]
        return any(await self._get(each(changed_between(key, *one) for one in self._lost)))

    async def write_again(self, key: str) -> None:
        """At the end of the log, since what it held at the lost position is not known."""
        await self._write_now(partial(self._same_value, key))

    async def _same_value(self, key: str) -> Change:
        snapshot = await self._read(document_state(key))
        if (logged := snapshot.value.logged) is None:
            return Change([])
        event: Event = value_adopted(key, logged)
        if len(logged) <= limits.DOCUMENT_BYTES and isinstance(value := foreign.json_or_text(logged), dict):
            event = write_type_of(key)(key=key, value=value, mode="replace")
        return Change([event], [snapshot.unchanged(key)], essential=True)

    def _is_lost(self, position: int) -> bool:
        return any(first <= position <= last for first, last in self._lost)

    async def _fields(self, key: str) -> AsyncIterator[tuple[str, bytes]]:
        async for name, value in foreign.fields(self._store, self._store.prefix + key):
            yield key_name(name), value


def _imported(record: Record) -> MemoryImported:
    activation, inhibition, at_ms = record["standing"]
    return MemoryImported.model_validate(
        {name: value for name, value in record.items() if name in MemoryImported.model_fields}
        | {
            "key": memory_keys.subject(record["id"]),
            "activation": activation,
            "inhibition": inhibition,
            "at_ms": at_ms,
        }
    )
