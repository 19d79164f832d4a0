"""The log as it is stored, read whole: what export, import and purge share."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable, Iterator

from acmi_bus.bus.core import Engine, Entry, Mark
from acmi_bus.bus.core.chunks import chunks
from acmi_bus.bus.core.entry import Row as Row
from acmi_bus.bus.core.entry import decode, encode
from acmi_bus.bus.core.log import BATCH_ENTRIES, Log
from acmi_bus.bus.custody.workspace import OnProgress
from acmi_bus.schemas import limits
from acmi_bus.schemas.errors import Unavailable
from acmi_bus.schemas.events import Erased, Event, KeyDeleted

LOST = "the log changed underneath, as in a failover; run it again"

_ROWS_PER_COPY = 900  # each is three arguments of a request
_COPY_BYTES = 2 * limits.MIB


def heading(event: type[Event]) -> bytes:
    """How its stored form starts, so that it can be found without parsing every entry."""
    return b'{"type":"%b"' % event.event_type.encode()


def fields_of(rows: Iterable[Row]) -> list[bytes]:
    return [field for row in rows for field in row[1:]]


def copy_chunks(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Each is as much as one request may add to a copy of the log."""
    return chunks(rows, lambda row: len(row.stored), _ROWS_PER_COPY, _COPY_BYTES)


async def read_rows(log: Log, after: int, through: int) -> AsyncIterator[list[Row]]:
    while after < through:
        if not (rows := (await log.tail(after, min(BATCH_ENTRIES, through - after))).rows()):
            raise Unavailable(LOST)
        after = rows[-1].position
        yield rows


class Deletions:
    """Read from the log itself: a damaged view must neither leak deleted content nor erase what is live."""

    def __init__(self) -> None:
        self.floors: dict[str, int] = {}
        self.last = Mark(0, "")

    @classmethod
    async def of(cls, engine: Engine, report: OnProgress) -> Deletions:
        deletions, (_, head), deleting = cls(), await engine.log.extent(), heading(KeyDeleted)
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
        if entry is None:
            return row
        return row._replace(stored=encode(Erased(was=entry.data.get("was", entry.type)), entry.author))

    async def check_log_unchanged(self, log: Log) -> None:
        if not await log.holds(self.last):
            raise Unavailable(LOST)
