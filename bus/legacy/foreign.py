"""Reading keys that other programs wrote, whatever shape they gave them."""

import hashlib
import math
from collections import Counter
from collections.abc import AsyncIterator
from functools import partial
from typing import Any, NamedTuple, cast

from pydantic_core import to_json

from acmi_bus.bus.redis import Command, OtherType, Store
from acmi_bus.bus.redis.reads import pairs, text
from acmi_bus.schemas.errors import InvalidArgument
from acmi_bus.schemas.times import moment_ms
from acmi_bus.schemas.values import parse_stored
from acmi_bus.schemas.views import TimelineEvent

Row = tuple[bytes, ...]

_CHUNK = 500
_SCANS = {"set": "SSCAN", "hash": "HSCAN", "zset": "ZSCAN"}
_SPAWN_FIELDS = {"ts", "sessionId", "modelId", "session_id", "model_id"}
_BITS_AS_BLANKS = bytes.maketrans(b"01", b" \t")  # JSON allows trailing blanks, so they can number repeats


class Member(NamedTuple):
    value: bytes
    score: str | None = None
    field: bytes | None = None


def digest(value: bytes) -> bytes:
    return hashlib.blake2b(value, digest_size=12).digest()


def json_or_text(raw: bytes | None) -> Any:
    if raw is None:
        return None
    try:
        return parse_stored(raw)
    except ValueError:
        return text(raw)


def is_spawn(value: Any) -> bool:
    """acmi-mcp 2.0 puts spawns on the agent's timeline, with nothing to mark them but their fields."""
    return isinstance(value, dict) and "ts" in value and value.keys() <= _SPAWN_FIELDS


def as_event(member: bytes, score: float) -> TimelineEvent:
    """Fill in the five fields that every event has from the names that older writers used."""
    value = json_or_text(member)
    event: dict[str, Any] = value if isinstance(value, dict) else {"summary": text(member)}
    started = _spawn_summary(event) if is_spawn(event) else None
    if event.get("ts") is None:
        event["ts"] = int(score) if score.is_integer() else score if math.isfinite(score) else 0
    if event.get("source") is None:
        event["source"] = "unknown"
    if event.get("kind") is None:
        event["kind"] = "spawn" if started else event.get("type") or "event"
    if event.get("correlationId") is None:
        payload = event["payload"] if isinstance(event.get("payload"), dict) else {}
        event["correlationId"] = event.get("correlation_id") or payload.get("correlation_id") or ""
    if event.get("summary") is None:
        event["summary"] = started or event.get("message") or ""
    return cast(TimelineEvent, event)


def _spawn_summary(spawn: dict[str, Any]) -> str:
    session, model = (spawn.get(f"{name}Id") or spawn.get(f"{name}_id") for name in ("session", "model"))
    started = f"started session {session}" if session else "started a session"
    return f"{started} on {model}" if model else started


async def stored_rows(store: Store, key: str | bytes, kind: str) -> AsyncIterator[list[Row]]:
    """Everything in a key of this type, a few hundred rows a round trip. `key` includes any prefix.

    A row is `(value,)`, a hash's `(field, value)`, a sorted set's `(member, score)` or a stream's
    `(id, field, value, ...)`.
    """
    if kind == "string":
        if (value := await store.call("GET", key)) is not None:
            yield [(value,)]
    elif kind == "list":
        start = 0
        while values := await store.page(partial(_list_rows, key, start), _CHUNK):
            start += len(values)
            yield [(value,) for value in values]
    elif kind == "stream":
        after = b"-"
        while rows := await store.page(partial(_counted, ("XRANGE", key, after, "+")), _CHUNK):
            after = b"(" + rows[-1][0]
            yield [(stream_id, *fields) for stream_id, fields in rows]
    elif scan := _SCANS.get(kind):
        cursor = None
        while cursor != b"0":
            cursor, found = await store.page(partial(_counted, (scan, key, cursor or 0)), _CHUNK)
            if found:
                yield [(value,) for value in found] if kind == "set" else list(pairs(found))


def _list_rows(key: str | bytes, start: int, count: int) -> Command:
    return ("LRANGE", key, start, start + count - 1)


def _counted(command: Command, count: int) -> Command:
    return (*command, "COUNT", count)


async def members(store: Store, key: str) -> AsyncIterator[Member]:
    """Everything in a key, whatever its type. `key` includes any prefix."""
    kind = (await store.call("TYPE", key)).decode()
    async for rows in stored_rows(store, key, kind):
        for row in rows:
            yield member_in(kind, row)


def member_in(kind: str, row: Row) -> Member:
    """One of the `stored_rows` of a key of this type."""
    if kind == "zset":
        return Member(row[0], text(row[1]))
    if kind == "hash":
        return Member(row[1], field=row[0])
    if kind == "stream":
        stream_id = text(row[0])
        event = {text(name): json_or_text(value) for name, value in pairs(row[1:])}
        return Member(to_json(event | {"stream_id": stream_id}), stream_id.partition("-")[0])
    return Member(row[0])


async def fields(store: Store, key: str) -> AsyncIterator[tuple[bytes, bytes]]:
    """Each field and value of a hash of any size; none if it has another type. `key` includes any prefix."""
    async for member in members(store, key):
        if member.field is not None:
            yield member.field, member.value


async def document(store: Store, key: str) -> bytes:
    """As JSON, a profile or signals that was stored as a hash, or as any other collection."""
    found = [member async for member in members(store, key)]
    if all(member.field is not None for member in found):
        return to_json({text(member.field or b""): json_or_text(member.value) for member in found})
    return to_json([json_or_text(member.value) for member in found])


async def value_of(store: Store, key: str, visible: bytes | OtherType | None) -> Any:
    """The value of one of the tenant's documents, also where another program chose a different type."""
    stored = await document(store, store.prefix + key) if isinstance(visible, OtherType) else visible
    return json_or_text(stored)


async def timeline(store: Store, key: str) -> AsyncIterator[Member]:
    """A timeline of any type, as the members and scores of a sorted set."""
    seen = Counter[bytes]()
    async for member in members(store, key):
        value = member.value
        if member.score is None:  # a list may hold the same text twice; a sorted set would keep one
            identity = digest(value.rstrip(b" \t"))
            if repeats := seen[identity]:
                value = value.rstrip(b" \t") + b"\t" + f"{repeats:b}".encode().translate(_BITS_AS_BLANKS)
            seen[identity] += 1
        yield Member(value, member.score or _own_time(value))


def _own_time(member: bytes) -> str:
    event = json_or_text(member)
    if not isinstance(event, dict):
        return "0"
    try:
        return str(moment_ms(event.get("ts") or event.get("timestamp") or 0, "ts", 0))
    except InvalidArgument:
        return "0"
