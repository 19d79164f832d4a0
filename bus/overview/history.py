"""An entity's past: every change, and its documents as they stood at any time or position."""

import asyncio
import heapq
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NotRequired, TypedDict, cast

from pydantic import Field
from pydantic_core import from_json

from acmi_bus.bus.coordination.claims import resources
from acmi_bus.bus.core import Capability, Entries, Entry, Part
from acmi_bus.bus.core.feeds import Chunk, Span
from acmi_bus.bus.core.outlines import UNTIL, outlined
from acmi_bus.bus.legacy import foreign
from acmi_bus.bus.legacy.adoption import adopted_bytes
from acmi_bus.bus.mail.feeds import authored
from acmi_bus.bus.mail.keys import FEEDS
from acmi_bus.bus.overview.changes import CHANGES, copies_key, time_of, was_merge
from acmi_bus.bus.redis import reads, together
from acmi_bus.bus.state import posts
from acmi_bus.bus.state.document_writes import apply_write
from acmi_bus.bus.state.posts import StoredPost
from acmi_bus.schemas import events, ids, limits
from acmi_bus.schemas.coordination import ChangeRow, PastState
from acmi_bus.schemas.errors import InvalidArgument, NotFound
from acmi_bus.schemas.events import KeyDeleted, TimelineAppended, ValueAdopted
from acmi_bus.schemas.paging import Page, decode_cursor, encode_cursor
from acmi_bus.schemas.times import Moment, moment_ms
from acmi_bus.schemas.values import check_choice, check_count, check_position, digest

Slot = Literal["profile", "signals", "rollup", "timeline", "claims"]

_ROWS_PER_READ = 200
_Position = Annotated[int, Field(ge=0, le=limits.POSITIONS)]


class FieldChange(TypedDict):
    """A new field has no `before`, and a removed one no `after`. A bare value is the field ""."""

    field: str
    before: NotRequired[Any]
    after: NotRequired[Any]


def _compared(before: Any, after: Any) -> list[FieldChange]:
    old, new = (
        each if isinstance(each, dict) else {} if each is None else {"": each} for each in (before, after)
    )
    changes: list[Any] = [
        {"field": name}
        | {side: fields[name] for side, fields in (("before", old), ("after", new)) if name in fields}
        for name in old | new
        if name not in old or name not in new or digest(old[name]) != digest(new[name])
    ]
    return changes


class History(Capability):
    """What an entity was, and who changed it."""

    _entries = Part(Entries)

    async def changes(
        self,
        entity: str,
        *,
        slot: Slot | None = None,
        limit: int = 50,
        cursor: str | None = None,
        max_bytes: int = limits.MAX_REPLY_BYTES,
    ) -> Page[ChangeRow]:
        """Newest first. Of a deleted key, only the deletion is left."""
        entity, limit = ids.entity(entity), check_count(limit, "limit")
        if slot is not None:
            check_choice(slot, Slot, "slot")
        last = decode_cursor(cursor, _Position) if cursor else limits.POSITIONS
        of_work = ["claims", "dependencies"] if entity.startswith(resources.WORK) else []
        slots = [*ids.SLOTS, *of_work, "deletions"] if slot is None else [_stored_as(slot)]
        spans = [
            Span(ids.slot_key(entity, name), limit + 1, last=last) for name in slots if name != "timeline"
        ]
        timeline = [Span(entity, limit + 1, last=last)] * ("timeline" in slots)
        written, posted = await self._get(
            together(CHANGES.read_each(spans, reverse=True), FEEDS.read_each(timeline, reverse=True))
        )
        positions = heapq.nlargest(limit + 1, (row.position for rows in written + posted for row in rows))
        entries = await self._entries.at(positions[:limit], max_bytes)
        rows = list(map(_row, await self._entries.undeleted(entries, forgotten=True)))
        following = encode_cursor(positions[len(entries)]) if len(positions) > len(entries) else None
        return Page(rows, following, lambda count: encode_cursor(rows[count - 1]["position"] - 1))

    async def differences(self, entity: str, changes: Sequence[ChangeRow]) -> dict[int, list[FieldChange]]:
        """By position, what each write among a page of `changes` did to its document's fields."""
        entity, found = ids.entity(entity), {}
        documents: dict[str, Any] = {}
        for change in reversed(changes):
            if "slot" not in change:
                continue
            key = ids.slot_key(entity, _stored_as(change["slot"]))
            if "value" not in change:
                documents.pop(key, None)
                continue
            try:
                before = (
                    documents[key]
                    if key in documents
                    else await self._value(key, change["position"] - 1, None)
                )
            except NotFound:  # it has been forgotten
                continue
            documents[key] = apply_write(before, {"mode": "replace", **change, "key": key})
            found[change["position"]] = _compared(before, documents[key])
        return found

    async def said(self, agent: str, *, limit: int = 50, cursor: str | None = None) -> Page[StoredPost]:
        """An agent's posts on every timeline but its own, newest first."""
        limit, last = (
            check_count(limit, "limit"),
            decode_cursor(cursor, _Position) if cursor else limits.POSITIONS,
        )
        positions = await self._get(authored(ids.agent(agent), limit + 1, last))
        entries = await self._entries.at(positions[:limit])
        rows = list(filter(None, map(posts.post_in, await self._entries.undeleted(entries))))
        following = encode_cursor(positions[len(entries)]) if len(positions) > len(entries) else None
        return Page(rows, following, lambda count: encode_cursor(rows[count - 1].position - 1))

    async def latest(
        self, *, limit: int = 50, cursor: str | None = None, through: int | None = None
    ) -> Page[StoredPost]:
        """The posts of every timeline, newest first, from the position `through` down.

        A call reads at most 10,000 events, so follow `next_cursor` even after an empty page.
        """
        limit, last = check_count(limit, "limit"), await self._engine.log.head()
        if through is not None:
            last = min(last, check_position(through, "through"))
        if cursor:
            last = min(last, decode_cursor(cursor, _Position))
        rows: list[StoredPost] = []
        floor = max(last - limits.SCANNED_ROWS, 0)
        while last > floor and len(rows) <= limit:
            wanted = list(range(last, max(last - _ROWS_PER_READ, floor), -1))
            entries = await self._entries.at(wanted)
            found = filter(None, map(posts.post_in, await self._entries.undeleted(entries)))
            rows += [post for post in found if self._caller.sees(post.event.get("project"))]
            last = (entries[-1].position if entries else wanted[-1]) - 1
        following = encode_cursor(last) if last else None
        return Page(rows, following, lambda count: encode_cursor(rows[count - 1].position - 1)).first(limit)

    async def state(
        self, entity: str, *, as_of: Moment | None = None, position: int | None = None
    ) -> PastState:
        """The documents just after that position, or at the end of that millisecond."""
        entity = ids.entity(entity)
        if (as_of is None) == (position is None):
            raise InvalidArgument("give either this or a position", field="as_of")
        if position is not None:
            check_position(position, "position")
        now = await self._engine.views.current()
        at_ms = None if as_of is None else moment_ms(as_of, "as_of", now.now_ms)
        last = now.mark.position if position is None else min(position, now.mark.position)
        slots = ["profile", "signals", "rollup"] if entity.startswith("agent:") else ["profile", "signals"]
        documents = [ids.slot_key(entity, _stored_as(slot)) for slot in slots]
        values = await asyncio.gather(*[self._value(key, last, at_ms) for key in documents])
        return cast(PastState, dict(zip(slots, values, strict=True)))

    async def _value(self, key: str, last: int, at_ms: int | None) -> Any:
        """Replays the merges since the nearest whole value: a replacement, or a copy."""
        if at_ms is not None:
            last = min(last, await self._last_change(key, at_ms))
        nearest_copy = reads.names("ZRANGE", copies_key(key), last, 0, "BYSCORE", "REV", "LIMIT", 0, 1)
        copies = await self._get(nearest_copy)
        copied_at, _, copy = (copies[0] if copies else "0 null").partition(" ")
        value, positions = from_json(copy), await self._since_replacement(key, int(copied_at), last)
        while positions:
            entries = await self._entries.at(positions)
            positions = positions[len(entries) :]
            for entry in map(outlined, entries):
                if entry.data.get(UNTIL, 0) > last:
                    field = "position" if at_ms is None else "as_of"
                    raise NotFound(
                        f"what {key} held then has been forgotten; ask for a later one", field=field
                    )
                if entry.type == ValueAdopted.event_type:
                    value = foreign.json_or_text(adopted_bytes(entry))
                elif "key" in entry.data:
                    value = apply_write(value, entry.data)
        return None if (await self._entries.floors([key])).get(key, 0) > last else value

    async def _since_replacement(self, key: str, after: int, last: int) -> list[int]:
        positions: list[int] = []
        while True:
            changes = await self._get(CHANGES.read(Span(key, _ROWS_PER_READ, after + 1, last), reverse=True))
            for change in changes:
                positions.append(change.position)
                if not was_merge(change):
                    return positions[::-1]
            if len(changes) < _ROWS_PER_READ:
                return positions[::-1]
            last = positions[-1] - 1

    async def _last_change(self, key: str, at_ms: int) -> int:
        def last_in(chunk: Chunk) -> int:
            return next((row.position for row in chunk.rows(reverse=True) if time_of(row) <= at_ms), 0)

        chunks_key = CHANGES.chunks_key(key)
        head, high = await self._get(together(CHANGES.read_head(key), reads.number("ZCARD", chunks_key)))
        low, position = 0, last_in(head.newest)
        if position:
            return position
        while low < high:
            middle = (low + high) // 2
            found: list[bytes] = await self._get(reads.command(list, "ZRANGE", chunks_key, middle, middle))
            if found and (last := last_in(Chunk.parse(found[0]))):
                low, position = middle + 1, last
            else:
                high = middle
        return position


def _stored_as(slot: str) -> str:
    return "rollup:latest" if slot == "rollup" else slot


def _row(entry: Entry) -> ChangeRow:
    row = {"position": entry.position, "at": entry.at, "author": entry.author, "type": entry.type}
    fields = {
        name: value for name, value in entry.data.items() if name not in ("announce", "warning", "observed")
    }
    if key := fields.pop("key", None) or fields.pop("target", None):
        row["slot"] = str(ids.split_key(key)[1]).removesuffix(":latest")
    if entry.type == TimelineAppended.event_type:
        fields = {"event": posts.event_of(entry)}
    elif entry.type == ValueAdopted.event_type:
        fields = {"value": foreign.json_or_text(adopted_bytes(entry)), "mode": "replace"}
    elif entry.type == events.Forgotten.event_type:
        fields = {"was": entry.data["was"]}
    elif entry.type == KeyDeleted.event_type:
        fields = {}
    return cast(ChangeRow, row | fields)
