"""A tenant's log: sealed segments, then a Redis Stream whose entry ids are dense positions.

Every read of it comes through here, and none need know where an event is kept.
"""

import random
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from operator import attrgetter
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from acmi_bus.bus.core import keys, telemetry
from acmi_bus.bus.core.archive import LOG_FUNCTIONS as LOG_FUNCTIONS
from acmi_bus.bus.core.archive import SEALED_THROUGH, Archive, Damaged
from acmi_bus.bus.core.coalescer import Coalescer
from acmi_bus.bus.core.entry import Entry, Mark, Row, decode
from acmi_bus.bus.core.projection import GROUPS
from acmi_bus.bus.core.recent import RecentRows
from acmi_bus.bus.core.segments import PAGE_STAMPS, STAMP_BYTES, packed_stamp, stamp_pages
from acmi_bus.bus.redis import Command, Read, Script, Store, reads, together
from acmi_bus.bus.redis.safety import Safety
from acmi_bus.schemas import limits
from acmi_bus.schemas.errors import Unavailable, quoted
from acmi_bus.schemas.events import Erased

_APPEND = Script(__file__, "append.lua", LOG_FUNCTIONS)
_TAIL = Script(__file__, "tail.lua", LOG_FUNCTIONS)
_EXTENT = Script(__file__, "extent.lua", LOG_FUNCTIONS)

_NOTICE_ROWS = 3  # as in log.lua
BATCH_ENTRIES = 1_000
_BATCH_BYTES = limits.MIB // 2  # a commit holds Redis for as long as its batch is large
# Bytes added for each event or key, so that a round trip holds few even if they are tiny.
_ITEM_WEIGHT = 2_048
_IS_AWAITED = attrgetter("is_awaited")
_WOKEN_ROWS = 4  # few, since any may be megabytes


class Condition(NamedTuple):
    """Holds if `since` is still in the log, no subject has moved past it, and `before_ms` has not come."""

    since: Mark
    subjects: Sequence[str] = ()
    before_ms: int = 0
    shown: str = ""  # a document whose key must hold what the views say, and so nothing foreign


class Quota(NamedTuple):
    """Keeps a limit when writers race, without making them take turns while there is plenty of room.

    It holds if `subject` has not moved past `position`, or if `amount` still fits beside all that other
    writers have taken since. `append.lua` keeps that total.
    """

    subject: str
    position: int
    used: int  # as of that position
    amount: int  # the most that this write adds
    limit: int
    replaces: bool = False  # the write replaces what was there, so nothing earlier counts


class Refusal(IntEnum):
    MOVED = -1  # a condition no longer holds
    FOREIGN = -2  # a key holds what others wrote, and must be adopted first
    REPEATED = -3  # the idempotency key has been used
    FULL = -4


@dataclass(slots=True)
class Append:
    """Events that join the log together or not at all."""

    events: list[bytes]
    touches: list[str]
    conditions: Sequence[Condition] = ()
    quotas: Sequence[Quota] = ()
    adopt: Sequence[str] = ()
    essential: bool = False
    once: tuple[str, str] | None = None  # the idempotency key's digest, and what to note beside the position
    is_awaited: bool = True


class Appended(NamedTuple):
    outcome: int  # the first event's position, or a Refusal
    at: int
    stamp: str


class Tail(NamedTuple):
    head: int
    checkpoints: list[bytes | None]
    fields: list[bytes]  # at, stamp and stored event of each entry
    after: int

    def entries(self) -> list[Entry]:
        return self._each(decode)

    def rows(self) -> list[Row]:
        return self._each(Row)

    def _each[T](self, make: Callable[[int, bytes, bytes, bytes], T]) -> list[T]:
        fields = self.fields
        positions = range(self.after + 1, self.after + 1 + len(fields) // 3)
        return list(map(make, positions, fields[0::3], fields[1::3], fields[2::3]))


ENTRIES = "ENTRIES"

# Reads with several commands look in the order in which events move, so a seal between two hides nothing.
_LAST_RECENT = reads.command(list, "XREVRANGE", keys.RECENT, "+", "-", "COUNT", 1)
HEAD = together(reads.number("XLEN", keys.LOG), _LAST_RECENT).then(
    lambda found: int(found[1][0][0][:-2]) if found[1] else found[0]
)


def entries_at(positions: Sequence[int], max_bytes: int) -> Read[tuple[list[Entry], int]]:
    """For `Views.read`: the entries, fewer once past `max_bytes`, and their size."""

    def decode_rows(rows: list[Any]) -> tuple[list[Entry], int]:
        # A position can be absent only if a failover has lost it since the view was read.
        entries = [
            decode(position, *row) if row else Entry(position, 0, "", Erased.event_type, 1, None, {})
            for position, row in zip(positions, rows, strict=False)
        ]
        return entries, sum(len(row[2]) for row in rows if row)

    return reads.command(decode_rows, ENTRIES, keys.LOG, max_bytes, positions)


def mark_at(position: int) -> Read[Mark | None]:
    if not position:
        return reads.constant(Mark(0, ""))

    def choose(found: tuple[list[Any], list[Any], int, bytes]) -> Mark | None:
        unsealed, recent, sealed, packed = found
        if (rows := recent or unsealed) and rows[0][1][0] != b"notice":
            return Mark(position, rows[0][1][3].decode())
        return Mark(position, packed.hex()) if position <= sealed and len(packed) == STAMP_BYTES else None

    unsealed, recent = (
        reads.command(list, "XRANGE", key, position, position) for key in (keys.LOG, keys.RECENT)
    )
    ((page, start, end),) = stamp_pages(position, position)
    packed = reads.command(bytes, "GETRANGE", keys.stamps(page), start, end - 1)
    return together(unsealed, recent, SEALED_THROUGH, packed).then(choose)


def holds(mark: Mark) -> Read[bool]:
    """False if a failover has lost that entry, whether or not its position has been used again."""
    stamps = (mark.stamp, packed_stamp(mark.stamp.encode()).hex())
    return mark_at(mark.position).then(
        lambda found: not mark.position or bool(found and found.stamp in stamps)
    )


def _overflowing(refusals: dict[str, str]) -> str | None:
    if not refusals:
        return None
    key, said = min(refusals.items())
    return (
        f"the host lets {quoted(key)} grow no further ({said.removeprefix('ERR ')}), so it lacks the latest "
        "writes, which the log has; delete that key, or else run `acmi-bus archive` or take a larger plan, "
        "and then run `acmi-bus rebuild`"
    )


OVERFLOWING = reads.all_fields(keys.OVERFLOW, reads.text).then(_overflowing)


class Log:
    def __init__(self, store: Store, safety: Safety, check_store: Callable[[], Awaitable[None]]) -> None:
        self._check_store = check_store
        self.archive = Archive(store)
        self._names = [store.prefix + key for key in (keys.LOG, keys.RECENT, keys.CATALOG)]
        self.key = self._names[0]  # the stream, as last seen. Scripts find it by either name, at a small cost
        self.on_growth: Callable[[int, int, int], None] = lambda *_: None  # the head, events added, bytes
        # Told the last position, Redis's time, whether workers are live, and our pause for each append.
        self.on_append: Callable[[int, int, bool, float], None] = lambda *_: None
        self.is_shared = False  # with other programs, as of our last append
        self._store = store
        self._safety = safety
        sent = keys.sent(secrets.token_hex(12))
        own_keys = (keys.HEADS, keys.OWNED, sent, *map(keys.lease, GROUPS), keys.SHARED, keys.DOCUMENTS)
        self._keys = [store.prefix + key for key in (*own_keys, keys.OVERFLOW)]
        self.recent = RecentRows()
        self._failures = 0  # as of the latest of those
        self._chance = random.Random()  # seeded by the system, which it then need not call for each stamp
        self._sequence = 0
        self._last_reply_s = 0.0
        self._appends = Coalescer(self._send, limits.BATCH_BYTES)

    def keys_for(self, positions: Iterable[int] = ()) -> list[str]:
        """What a script must declare beside `key`, to find the stream and check marks at these positions."""
        pages = {position // PAGE_STAMPS for position in positions}
        return self._names + [self._store.prefix + keys.stamps(page) for page in pages]

    def found_stream(self, is_sealed: bool) -> None:
        self.key = self._names[is_sealed]

    def append(self, append: Append) -> Awaitable[Appended]:
        items = max(len(append.events), len(append.adopt) + len(append.conditions) + bool(append.once))
        weight = sum(map(len, append.events)) + sum(map(len, append.touches)) + _ITEM_WEIGHT * items
        for condition in append.conditions:
            weight += sum(map(len, condition.subjects))
        return self._appends.submit(append, weight)

    async def confirm(self, mark: Mark) -> bool:
        """For a write that finds its work done: whether the log up to `mark` is as safe as an append."""
        if not await self._safety.check():
            return True
        return (await self.append(Append([], [], [Condition(mark)], essential=True))).outcome > 0

    async def why_full(self) -> str | None:
        """On a hosted server, which has other limits than `maxmemory`."""
        return await self._store.fetch(OVERFLOWING) or self._safety.why_full

    async def holds(self, mark: Mark) -> bool:
        return await self._store.fetch(self.has_in_stream(mark)) or await self._store.fetch(holds(mark))

    def has_in_stream(self, mark: Mark) -> Read[bool]:
        """One command where `holds` takes four. False says nothing, since the entry may have been sealed."""
        if not mark.position:
            return reads.constant(True)
        key, stamped = self.key.removeprefix(self._store.prefix), [b"stamp", mark.stamp.encode()]
        rows = reads.command(list, "XRANGE", key, mark.position, mark.position)
        return rows.then(lambda found: bool(found) and found[0][1][2:4] == stamped)

    async def flush(self) -> None:
        await self._appends.idle()

    async def head(self) -> int:
        return (await self.tail(0, 0)).head

    async def extent(self) -> tuple[int, int]:
        """The last position that has left the stream, and the head."""
        sealed, head, length = await self._store.call(*_EXTENT(self._names))
        if length != head - sealed:
            raise Unavailable(
                "entries have been removed from the log, as by XDEL or XTRIM; "
                "leave this store as it is, and import the latest backup into an empty tenant"
            )
        return sealed, head

    async def last_before(self, moment_ms: int) -> int:
        """The position of the last event stored by then, or 0. If the clock went back, one near it."""

        async def is_old(position: int) -> bool:
            try:
                return any(entry.at <= moment_ms for entry in await self.entries_from(position, 1))
            except Damaged:
                return False  # of unknown age

        sealed, head = await self.extent()
        old, newest = (sealed + 1, head) if await is_old(sealed + 1) else (0, sealed)
        while old < newest:
            middle = (old + newest + 1) // 2
            old, newest = (middle, newest) if await is_old(middle) else (old, middle - 1)
        return old

    async def age_s(self, position: int, now_ms: int) -> float:
        """Of the event at a position; 0 if there is none yet."""
        found = (await self.tail(position - 1, 1)).entries()
        return max(now_ms - found[0].at, 0) / 1000 if found and found[0].at else 0.0

    async def tail(
        self, after: int = 0, count: int = BATCH_ENTRIES, *, checkpoints: str = "", groups: Sequence[str] = ()
    ) -> Tail:
        """Up to `count` entries, fewer if they are large. Deleted content is included."""
        while True:
            tail = await self._from_stream(after, count, _BATCH_BYTES, checkpoints, groups)
            if tail.fields or not count or tail.after >= tail.head:
                return tail
            if (sealed := await self._from_archive(tail, count)) is not None:
                return sealed

    async def entries_from(self, position: int, count: int) -> list[Entry]:
        """All of them, unless the log ends first."""
        entries: list[Entry] = []
        while len(entries) < count:
            if not (found := (await self.tail(position - 1 + len(entries), count - len(entries))).entries()):
                break
            entries += found
        return entries

    async def with_sealed(self, found: list[Any], max_bytes: int, positions: Sequence[int]) -> list[Any]:
        """Completes a reply to `entries_at`, which lacks what has left the stream."""
        lacking = [position for position, fields in zip(positions, found, strict=False) if not fields]
        sealed, rows = iter(await self.archive.rows(lacking, max_bytes)), []
        for position, fields in zip(positions, found, strict=False):
            if not fields:  # if it is not sealed either, a failover has lost the event, or only the seal
                fields = row[1:] if (row := next(sealed)) else (await self.tail(position - 1, 1)).fields
            rows.append(fields)
            if fields and (max_bytes := max_bytes - len(fields[2])) <= 0:
                break
        return rows

    async def wait(self, after: int, timeout_s: float = limits.BLOCK_SECONDS) -> bool:
        """Hold a connection until the log grows past `after`. False if the time ran out first."""
        return await self._woken(after, 1, timeout_s) is not None

    async def news(self, after: int, timeout_s: float) -> Tail | None:
        """Like `wait`, with the new entries if they are few. None if the time ran out first."""
        if (streams := await self._woken(after, _WOKEN_ROWS, timeout_s)) is None:
            return None
        rows = streams[0][1] if len(streams) == 1 else []
        is_whole = 0 < len(rows) < _WOKEN_ROWS and rows[-1][0] == b"%d-0" % (after + len(rows))
        if not is_whole or any(row[0::2] != [b"at", b"stamp", b"event"] for _, row in rows):
            rows = []
        return Tail(after + len(rows), [], [field for _, row in rows for field in row[1::2]], after)

    async def _woken(self, after: int, count: int, timeout_s: float) -> Any:
        # The stream may change its name meanwhile. But the notice under its old one is no news.
        streams = self._names[:2] if after >= _NOTICE_ROWS else {self.key, self._names[1]}
        block: Command = (
            "XREAD",
            "COUNT",
            count,
            "BLOCK",
            max(1, int(timeout_s * 1000)),
            "STREAMS",
            *streams,
        )
        return await self._store.call(*block, *[after] * len(streams), blocks_s=timeout_s)

    async def _from_stream(
        self, after: int, count: int, max_bytes: int, checkpoints: str = "", groups: Sequence[str] = ()
    ) -> Tail:
        script = _TAIL([self.key, checkpoints or self.key, *self._names], [after, count, max_bytes, *groups])
        head, after, stored_checkpoints, fields, is_sealed = await self._store.call(*script)
        self.found_stream(bool(is_sealed))
        return Tail(head, stored_checkpoints, fields, after)

    async def _from_archive(self, tail: Tail, count: int) -> Tail | None:
        """And on into the stream, so that the seam shortens no page. None if the log moved meanwhile."""
        first, last = tail.after + 1, min(tail.after + count, tail.head)
        try:
            found = await self.archive.rows(range(first, last + 1), _BATCH_BYTES)
        except Damaged as damage:
            if damage.first <= first:
                raise
            return await self._from_archive(tail, damage.first - first)
        rows = list(filter(None, found))
        if not rows:
            await self.extent()  # raises if they are missing from the stream itself
            return None
        fields = [field for row in rows for field in row[1:]]
        if len(rows) < len(found):
            room = _BATCH_BYTES - sum(map(len, fields[2::3]))
            fields += (await self._from_stream(rows[-1].position, count - len(rows), room)).fields
            if not await self.holds(rows[-1].mark):
                return None
        return tail._replace(fields=fields)

    async def _send(self, appends: list[Append]) -> list[Appended]:
        await self._check_store()
        started_s = time.perf_counter()
        stamp = self._chance.randbytes(STAMP_BYTES).hex()
        script_keys, plan, events = self._plan(appends)
        self._sequence += 1
        await self._safety.admit()
        is_full = int(self._safety.why_full is not None)
        arguments = (self._sequence, stamp, self._store.prefix, plan, b"".join(events), is_full)
        try:
            reply = await self._safety.write(_APPEND(script_keys, arguments))
        except Unavailable as error:
            hint = "The write may have been stored; an idempotency key makes a retry safe"
            raise type(error)(f"{error}. {hint}") from error
        at, present, follows, outcomes = from_json(reply)
        self.is_shared, workers = present > len(GROUPS), present % (len(GROUPS) + 1)
        quiet_s, self._last_reply_s = started_s - self._last_reply_s, time.perf_counter()
        telemetry.record("append", (), self._last_reply_s - started_s)
        if not follows or self._failures != self._store.failures:  # a failover may have lost earlier rows
            self.recent, self._failures = RecentRows(), self._store.failures
        if (first := min(outcomes)) < 0:
            first = next((outcome for outcome in outcomes if outcome > 0), 0)
            events = [e for one, to in zip(appends, outcomes, strict=True) if to > 0 for e in one.events]
        if first:
            size_bytes = self.recent.add(first, at, stamp, events)
            last = self.recent.last
            # What nobody waits for is always left for a batch, like the events of a writer that never pauses.
            is_awaited = any(map(_IS_AWAITED, appends))
            self.on_append(last, at, workers == len(GROUPS), quiet_s / len(appends) if is_awaited else 0)
            self.on_growth(last, len(events), size_bytes)
        return [Appended(outcome, at, stamp) for outcome in outcomes]

    def _plan(self, appends: list[Append]) -> tuple[list[str], bytes, list[bytes]]:
        """The keys, the plan and the events that append.lua takes."""
        named: dict[str, int] = {}
        plan, events, rests_on = [], list[bytes](), list[int]()
        for one in appends:
            plan.append(([*map(len, one.events)], one.touches, self._checks(one, named)))
            events += one.events
            for condition in one.conditions:
                rests_on.append(condition.since.position)
        named_keys = [self._store.prefix + key for key in named]
        return [self.key, *self._keys, *named_keys, *self.keys_for(rests_on)], to_json(plan), events

    def _checks(self, append: Append, named: dict[str, int]) -> dict[str, Any]:
        def index_of(key: str) -> int:
            return named.setdefault(key, len(self._keys) + 2 + len(named))

        checks: dict[str, Any] = {}
        if append.adopt:
            checks["adopt"] = list(map(index_of, append.adopt))
        if append.conditions:
            checks["conditions"] = [
                (*since, before_ms, subjects, bool(shown) and index_of(shown))
                for since, subjects, before_ms, shown in append.conditions
            ]
        if append.quotas:
            checks["quotas"] = append.quotas
        if append.once:
            checks["once"] = (index_of(keys.idempotency(append.once[0])), append.once[1])
        if append.essential:
            checks["essential"] = True
        return checks
