"""The log as it is stored, read whole and copied: what export, import and purge share."""

from collections.abc import AsyncIterator, Iterable, Sequence
from itertools import batched
from typing import NamedTuple

from acmi_bus.bus.core import Engine, Entry, Mark, keys
from acmi_bus.bus.core.entry import decode, encode
from acmi_bus.bus.core.log import BATCH_ENTRIES, LOG_FUNCTIONS, Log
from acmi_bus.bus.custody.workspace import OnProgress, Workspace, whole_log_head
from acmi_bus.bus.redis import Argument, Script
from acmi_bus.schemas.errors import Unavailable
from acmi_bus.schemas.events import Erased, Event, KeyDeleted

_COPY = Script(__file__, "copy.lua")
_SWAP = Script(__file__, "swap.lua", LOG_FUNCTIONS)

_LOST = "the log changed underneath, as in a failover; run it again"


class Row(NamedTuple):
    position: int
    at: bytes
    stamp: bytes
    stored: bytes

    @property
    def mark(self) -> Mark:
        return Mark(self.position, self.stamp.decode())


def heading(event: type[Event]) -> bytes:
    """How its stored form starts, so that it can be found without parsing every entry."""
    return b'{"type":"%b"' % event.event_type.encode()


def fields_of(rows: Iterable[Row]) -> list[bytes]:
    return [field for row in rows for field in row[1:]]


async def read_rows(log: Log, after: int, through: int) -> AsyncIterator[list[Row]]:
    while after < through:
        fields = (await log.tail(after, min(BATCH_ENTRIES, through - after))).fields
        if not fields:
            raise Unavailable(_LOST)
        rows = [
            Row(position, *row) for position, row in enumerate(batched(fields, 3, strict=True), after + 1)
        ]
        after = rows[-1].position
        yield rows


class Deletions:
    """Read from the log itself: a damaged view must neither leak deleted content nor erase what is live."""

    def __init__(self) -> None:
        self.floors: dict[str, int] = {}
        self.last = Mark(0, "")

    @classmethod
    async def of(cls, engine: Engine, report: OnProgress) -> Deletions:
        deletions, head, deleting = cls(), await whole_log_head(engine.store), heading(KeyDeleted)
        async for rows in read_rows(engine.log, 0, head):
            for row in rows:
                if row.stored.startswith(deleting) and (target := decode(*row).data.get("target")):
                    deletions.floors[target] = row.position
            deletions.last = rows[-1].mark
            report("finding deletions", rows[-1].position, head)
        return deletions

    def deleted(self, row: Row) -> Entry | None:
        """The row's entry, if its key has been deleted since."""
        if not self.floors:
            return None
        entry = decode(*row)
        key = entry.data.get("key")
        return entry if isinstance(key, str) and row.position < self.floors.get(key, 0) else None

    def erased(self, row: Row) -> Row:
        """A placeholder if the row is deleted, or else the row itself. Its position and stamp stay."""
        entry = self.deleted(row)
        return row if entry is None else row._replace(stored=encode(Erased(was=entry.type), entry.author))

    async def check_log_unchanged(self, log: Log) -> None:
        if not await log.holds(self.last):
            raise Unavailable(_LOST)


class LogCopy:
    """A log that is built aside, and takes the place of the real one in a single step."""

    def __init__(self, space: Workspace) -> None:
        self.last = Mark(0, "")
        self._space = space
        self._key = space.new_prefix() + keys.LOG

    async def add(self, fields: Sequence[bytes]) -> None:
        """The `fields_of` the next rows."""
        arguments: list[Argument] = [self.last.position + 1, *fields]
        if not await self._space.store.call(*self._space.script(_COPY, [self._key], arguments)):
            raise Unavailable(_LOST)
        self.last = Mark(self.last.position + len(fields) // 3, fields[-2].decode())

    async def swap(self, *, replacing: bool) -> bool:
        """False if the real log is in the way: too far ahead when `replacing`, and otherwise not empty."""
        space, log = self._space, self._space.engine.log
        swap_keys = [self._key, log.key, space.store.prefix + keys.HEADS]
        outcome = await space.store.call(*space.script(_SWAP, swap_keys, [*self.last, int(replacing)]))
        if outcome < 0 or (outcome and not await log.confirm(self.last)):
            raise Unavailable(_LOST)
        return bool(outcome)
