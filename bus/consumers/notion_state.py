"""The Notion mirror's private state: which rows are behind, and where each one is in Notion."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from pydantic_core import from_json, to_json

from acmi_bus.bus.consumers import keys
from acmi_bus.bus.consumers.progress import Progress
from acmi_bus.bus.consumers.upkeep import even_if_full
from acmi_bus.bus.core import Engine, Entry
from acmi_bus.bus.redis import Argument, Script, reads, together

CONSUMER = "notion-sync"

_SETTLE = Script(__file__, "notion_settle.lua")


class LatestChange(NamedTuple):
    position: int
    stamp: str
    type: str
    at: int


@dataclass(slots=True)
class Database:
    parent: str
    source: str | None = None
    id: str = ""
    columns: dict[str, str] = field(default_factory=dict)  # our name -> Notion's id, which outlives a rename
    doubt_until_s: float = 0  # a request to create it may still take effect until then


@dataclass(slots=True)
class Row:
    source: str | None = None
    page: str | None = None
    doubt_until_s: float = 0
    not_before_s: float = 0
    latest: LatestChange | None = None
    parked: int | None = None


class StaleRow(NamedTuple):
    entity: str
    latest: LatestChange
    row: Row


class Mirror(Protocol):
    async def note(self, entries: Sequence[Entry]) -> None:
        """Record which rows these events make stale."""

    async def write_next(self) -> float | None:
        """Write a stale row, if one is due. Returns the seconds to pause, or None if no row is stale."""


class NotionState:
    """Its writes pass on a full Redis too. They are bounded by the number of entities."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._store = engine.store
        self._progress = Progress(engine, CONSUMER)

    async def _write(self, *commands: tuple[Argument, ...]) -> None:
        """Each command is a name, a key without the tenant's prefix, and arguments."""
        prefix = self._store.prefix
        if commands:
            await self._store.pipeline(
                [even_if_full(name, f"{prefix}{key!s}", *rest) for name, key, *rest in commands]
            )

    async def note_changes(self, changes: Sequence[tuple[str, Entry]]) -> None:
        first = {entity: entry.position for entity, entry in reversed(changes)}
        latest = {entity: LatestChange(e.position, e.stamp, e.type, e.at) for entity, e in changes}
        await self._write(
            *(("HSET", keys.NOTION_CHANGES, entity, to_json(change)) for entity, change in latest.items()),
            *(("ZADD", keys.NOTION_DIRTY, "LT", position, entity) for entity, position in first.items()),
        )

    async def stale_rows(self, count: int) -> Sequence[StaleRow]:
        """The furthest behind first."""
        entities = await self._store.fetch(reads.names("ZRANGE", keys.NOTION_DIRTY, 0, count - 1))
        changes, rows = await self._store.fetch(
            together(
                reads.fields(keys.NOTION_CHANGES, entities, from_json),
                reads.fields(keys.NOTION_ROWS, entities, _parse_row),
            )
        )
        return [
            StaleRow(entity, LatestChange(*change), row or Row())
            for entity, change, row in zip(entities, changes, rows, strict=True)
            if change
        ]

    async def backlog(self) -> tuple[int | None, str | None]:
        """The first position that Notion lacks, and why."""
        oldest, error = await self._store.fetch(
            together(reads.scored(keys.NOTION_DIRTY, 0, 0), reads.string(keys.NOTION_ERROR))
        )
        return int(oldest[0].score) if oldest else None, error.decode() if error else None

    async def note_error(self, error: str | None) -> None:
        await self._write(("SET", keys.NOTION_ERROR, error) if error else ("DEL", keys.NOTION_ERROR))

    async def save_row(self, entity: str, row: Row) -> None:
        await self._write(("HSET", keys.NOTION_ROWS, entity, to_json(row)))

    async def settle(self, stale: StaleRow, refusal: str | None = None) -> None:
        """The row has been written; or Notion refused it, and its latest change is parked."""
        entity, latest, row = stale
        await self._progress.unpark([row.parked] if row.parked else [])
        row.latest, row.parked = latest, latest.position if refusal else None
        if refusal:
            await self._progress.park(self._progress.parking_note(*latest[:3], 1, refusal))
        if row.page or row.doubt_until_s or row.parked:
            await self.save_row(entity, row)
        else:
            await self._write(("HDEL", keys.NOTION_ROWS, entity))
        stale_keys = [self._store.prefix + key for key in (keys.NOTION_DIRTY, keys.NOTION_CHANGES)]
        await self._store.call(*_SETTLE(stale_keys, [entity, to_json(latest)]))

    async def database(self, namespace: str) -> Database | None:
        stored = await self._store.fetch(reads.json_field(keys.NOTION_DATABASES, namespace))
        return Database(**stored) if stored else None

    async def save_database(self, namespace: str, database: Database) -> None:
        await self._write(("HSET", keys.NOTION_DATABASES, namespace, to_json(database)))

    async def forget_database(self, namespace: str) -> None:
        """Every row that it held is stale from now on."""
        cursor, following = None, await self._engine.log.head() + 1
        while cursor != 0:
            scan = ("HSCAN", keys.NOTION_ROWS, cursor or 0, "MATCH", f"{namespace}:*", "COUNT", 500)
            cursor, rows = await self._store.fetch(reads.command(_scanned_rows, *scan))
            await self._write(
                *(("HSETNX", keys.NOTION_CHANGES, entity, to_json(row.latest)) for entity, row in rows),
                *(("ZADD", keys.NOTION_DIRTY, "LT", following, entity) for entity, _ in rows),
            )
        await self._write(("HDEL", keys.NOTION_DATABASES, namespace))

    async def forget(self) -> None:
        await self._write(*(("UNLINK", key) for key in keys.NOTION))


def _scanned_rows(reply: tuple[bytes, list[bytes]]) -> tuple[int, list[tuple[bytes, Row]]]:
    """HSCAN's next cursor, and those of its rows that have been written."""
    rows = ((entity, _parse_row(stored)) for entity, stored in reads.pairs(reply[1]))
    return int(reply[0]), [(entity, row) for entity, row in rows if row.latest]


def _parse_row(stored: bytes) -> Row:
    row = Row(**from_json(stored))
    row.latest = row.latest and LatestChange(*row.latest)
    return row
