"""The Notion mirror's private state: which rows are behind, and where each one is in Notion."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic_core import from_json, to_json

from acmi_bus.bus.consumers import keys
from acmi_bus.bus.consumers.progress import Progress
from acmi_bus.bus.core import Engine, Entry
from acmi_bus.bus.redis import Argument, Script, reads

CONSUMER = "notion-sync"

_DIRTY = Script(__file__, "notion_dirty.lua")


class Latest(NamedTuple):
    """An entity's latest change."""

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
    latest: Latest | None = None
    parked: int | None = None


class Behind(NamedTuple):
    entity: str
    latest: Latest
    row: Row


class NotionState:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._store = store = engine.store
        self._dirty, self._changes = store.prefix + keys.NOTION_DIRTY, store.prefix + keys.NOTION_CHANGES
        self._rows, self._databases = store.prefix + keys.NOTION_ROWS, store.prefix + keys.NOTION_DATABASES
        self._error = store.prefix + keys.NOTION_ERROR
        self._progress = Progress(engine, CONSUMER)

    async def note_changes(self, changes: Iterable[tuple[str, Entry]]) -> None:
        first: dict[str, int] = {}
        last: dict[str, Entry] = {}
        for entity, entry in changes:
            first.setdefault(entity, entry.position)
            last[entity] = entry
        await self._note_behind(
            "changed",
            [
                (entity, first[entity], Latest(entry.position, entry.stamp, entry.type, entry.at))
                for entity, entry in last.items()
            ],
        )

    async def _note_behind(self, cause: str, rows: Iterable[tuple[str, int, Latest]]) -> None:
        arguments: list[Argument] = []
        for entity, first, latest in rows:
            arguments += (entity, first, to_json(latest))
        if arguments:
            await self._store.call(*_DIRTY([self._dirty, self._changes], [cause, *arguments]))

    async def behind(self, count: int) -> Sequence[Behind]:
        """The furthest behind first."""
        if not (entities := await self._store.call("ZRANGE", self._dirty, 0, count - 1)):
            return []
        changes, rows = await self._store.pipeline(
            [("HMGET", self._changes, *entities), ("HMGET", self._rows, *entities)]
        )
        return [
            Behind(entity.decode(), Latest(*from_json(change)), _parse_row(row))
            for entity, change, row in zip(entities, changes, rows, strict=True)
            if change
        ]

    async def backlog(self) -> tuple[int | None, str | None]:
        """The first position that Notion lacks, and why."""
        oldest, error = await self._store.pipeline(
            [("ZRANGE", self._dirty, 0, 0, "WITHSCORES"), ("GET", self._error)]
        )
        return int(oldest[1]) if oldest else None, error and error.decode()

    async def note_error(self, error: str | None) -> None:
        await self._store.call(*(("SET", self._error, error) if error else ("DEL", self._error)))

    async def save_row(self, entity: str, row: Row) -> None:
        await self._store.call("HSET", self._rows, entity, to_json(row))

    async def settle(self, behind: Behind, through: int, refusal: str | None = None) -> None:
        """The row holds the log up to `through`; or Notion refused it, and it is parked."""
        entity, latest, row = behind
        await self._progress.unpark([row.parked] if row.parked else [])
        row.latest, row.parked = latest, latest.position if refusal else None
        if refusal:
            await self._progress.park(
                {
                    "position": latest.position,
                    "stamp": latest.stamp,
                    "type": latest.type,
                    "attempts": 1,
                    "error": refusal,
                    "parked_at": self._engine.views.now_ms(),
                }
            )
        if row.page or row.doubt_until_s or row.parked:
            await self.save_row(entity, row)
        else:
            await self._store.call("HDEL", self._rows, entity)
        arguments = ("written", entity, through + 1, to_json(latest))
        await self._store.call(*_DIRTY([self._dirty, self._changes], arguments))

    async def database(self, namespace: str) -> Database | None:
        stored = await self._store.call("HGET", self._databases, namespace)
        return Database(**from_json(stored)) if stored else None

    async def save_database(self, namespace: str, database: Database) -> None:
        await self._store.call("HSET", self._databases, namespace, to_json(database))

    async def forget_database(self, namespace: str) -> None:
        """Every row that it held is behind from now on."""
        cursor, following = b"0", await self._engine.log.head() + 1
        while True:
            cursor, found = await self._store.call(
                "HSCAN", self._rows, cursor, "MATCH", f"{namespace}:*", "COUNT", 500
            )
            rows = [(entity.decode(), _parse_row(stored)) for entity, stored in reads.pairs(found)]
            await self._note_behind(
                "lost", [(entity, following, row.latest) for entity, row in rows if row.latest]
            )
            if cursor == b"0":
                break
        await self._store.call("HDEL", self._databases, namespace)

    async def forget(self) -> None:
        await self._store.call("UNLINK", self._dirty, self._changes, self._rows, self._databases, self._error)


def _parse_row(stored: bytes | None) -> Row:
    row = Row(**from_json(stored)) if stored else Row()
    row.latest = row.latest and Latest(*row.latest)
    return row
