"""Reads several sorted sets as one list in order of score, holding only a few rows of each."""

import asyncio
import hashlib
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from typing import Annotated, NamedTuple

from pydantic import Field

from acmi_bus.bus.core import Handle
from acmi_bus.bus.legacy import foreign
from acmi_bus.bus.redis import OtherType, Scored, each
from acmi_bus.bus.state.sorted_sets import SetPage, SortedSets, Span
from acmi_bus.schemas import limits
from acmi_bus.schemas.errors import InvalidArgument
from acmi_bus.schemas.paging import decode_cursor, encode_cursor

_ROWS_PER_ROUND_TRIP = 2_000
_MIN_ROWS_PER_KEY = 8


class Row(NamedTuple):
    score: float
    member: bytes
    source: int  # which of the keys
    tie: int  # how many members of the same score came before it in that key


# The last row taken from one key: score, tie, and a digest to find it by if new ties have shifted it.
Place = tuple[
    Annotated[str, Field(pattern=r"^-?(inf|[0-9]+(\.[0-9]+)?(e[+-][0-9]{1,3})?)$")],
    Annotated[int, Field(ge=0, lt=2**31)],
    str,
]


def _digest(member: bytes) -> str:
    return hashlib.blake2b(member, digest_size=6).hexdigest()


def _place(row: Row) -> Place:
    return repr(row.score), row.tie, _digest(row.member)


class _Source:
    def __init__(self, key: str, index: int, place: Place | None) -> None:
        self.key = key
        self.index = index
        self.rows: deque[Row] = deque()
        self.more = True
        self.place = place  # of the last row fetched

    def take(self, found: Sequence[Scored]) -> None:
        """Keep the rows past `place`, which is where the fetch began."""
        place = self.place
        previous, tie, sought = (float(place[0]), place[1] - 1, place[2]) if place else (None, 0, "")
        before = None
        for member, score in found:
            # Another program can add a member again that has been archived.
            is_repeat, before = member == before, member
            if score == previous:
                tie += 1
                if sought or is_repeat:
                    sought = "" if _digest(member) == sought else sought
                    continue
            else:
                previous, tie, sought = score, 0, ""
            self.rows.append(Row(score, member, self.index, tie))
        if self.more and found:
            self.place = (repr(previous), tie, sought or _digest(found[-1].member))


class Scan:
    def __init__(
        self,
        handle: Handle,
        keys: Sequence[str],
        *,
        reverse: bool,
        since: float | None = None,
        until: float | None = None,
        cursor: str | None = None,
    ) -> None:
        self._engine = handle.engine
        self._sets = handle.part(SortedSets)
        self._reverse = reverse
        self._low = float("-inf") if since is None else since
        self._high = float("inf") if until is None else until
        self._start: list[Place | None] = [None] * len(keys)
        self._has_skipped = False
        self._name = name = _digest("\n".join(keys).encode())
        if cursor:
            name, self._start = decode_cursor(cursor, tuple[str, list[Place | None]])
        if name != self._name or len(self._start) != len(keys):
            raise InvalidArgument(
                "belongs to other keys; pass the keys of the call that gave it, in the same order",
                field="cursor",
            )
        self._sources = [_Source(key, index, self._start[index]) for index, key in enumerate(keys)]

    def cursor_after(self, rows: Sequence[Row]) -> str:
        """`rows` must include the last one taken from each key."""
        last = {row.source: row for row in rows}
        places = [_place(last[index]) if index in last else place for index, place in enumerate(self._start)]
        if self._has_skipped and rows:  # or the next page would read what this one passed over
            reached = (min if self._reverse else max)(row.score for row in rows)
            places = [
                (repr(reached), 0, "") if self._is_before(place, reached) else place for place in places
            ]
        return encode_cursor((self._name, places))

    def _is_before(self, place: Place | None, score: float) -> bool:
        return place is None or (float(place[0]) > score if self._reverse else float(place[0]) < score)

    def may_skip_from(self, row: Row) -> bool:
        """Whether no earlier page can have held a row that comes after this one."""
        others = (place for index, place in enumerate(self._start) if index != row.source)
        return all(self._is_before(place, row.score) for place in others)

    def edges(self, last: Row) -> list[Row]:
        """Between runs: the next row of each key that has more. The key that ended the run gives `last`."""
        return [
            source.rows[0] if source.rows else last for source in self._sources if source.rows or source.more
        ]

    def keep_only(self, rows: Sequence[Row], after: Row) -> None:
        """Between runs: go on from `after` with these rows alone, and read no more.

        Their `tie` may be 0, since a cursor finds a row by its digest.
        """
        self._has_skipped = True
        for source in self._sources:
            source.more = False
            source.rows.clear()
        for row in rows:
            is_ahead = row[:3] < after[:3] if self._reverse else row[:3] > after[:3]
            if is_ahead and self._low <= row.score <= self._high:
                self._sources[row.source].rows.append(row)

    async def runs(self, wanted: int, max_bytes: int) -> AsyncGenerator[list[Row]]:
        """All rows in order, a run for each round trip; the first run aims at `wanted` rows."""
        while any(source.rows or source.more for source in self._sources):
            if drained := [source for source in self._sources if source.more and not source.rows]:
                await self._fetch(drained, wanted, max_bytes)
            wanted *= 4
            waiting = [source for source in self._sources if source.more]
            if all(source.rows for source in waiting):
                rows = sorted((row for source in self._sources for row in source.rows), reverse=self._reverse)
                if waiting:  # past the first row that ends a key's buffer, the order is not yet known
                    horizon = (max if self._reverse else min)(source.rows[-1] for source in waiting)
                    del rows[rows.index(horizon) + 1 :]
                for row in rows:
                    self._sources[row.source].rows.popleft()
                yield rows

    async def _fetch(self, sources: list[_Source], wanted: int, max_bytes: int) -> None:
        share = min(wanted, 2 * wanted // len(self._sources) + 1, _ROWS_PER_ROUND_TRIP // len(sources))
        count = max(share, min(wanted, _MIN_ROWS_PER_KEY)) + 1
        share_bytes = min(max_bytes, limits.MAX_REPLY_BYTES // len(sources))
        spans = [self._span(source, count, share_bytes) for source in sources]
        glimpses = await self._engine.views.get(each(span.glimpse() for span in spans))
        pages = [page for page, _ in glimpses]
        if any(archived for _, archived in glimpses):
            pages = await asyncio.gather(*map(self._sets.page, spans, glimpses))
        for source, page in zip(sources, pages, strict=True):
            found, source.more = await self._of_other_type(source) if isinstance(page, OtherType) else page
            source.take(found)

    def _span(self, source: _Source, count: int, max_bytes: int) -> Span:
        start, end = (self._high, self._low) if self._reverse else (self._low, self._high)
        score, skip, _ = source.place or (repr(start), 0, "")
        return Span(source.key, float(score), end, self._reverse, skip, count, max_bytes)

    async def _of_other_type(self, source: _Source) -> SetPage:
        """The same rows, for a timeline that another program keeps as a list or a stream."""
        store = self._engine.store
        members = foreign.timeline(store, store.prefix + source.key)
        found = [(float(member.score or 0), member.value) async for member in members]
        low, high, skip = self._low, self._high, 0
        if source.place:
            low, high = (low, float(source.place[0])) if self._reverse else (float(source.place[0]), high)
            skip = source.place[1]
        rows = sorted((row for row in found if low <= row[0] <= high), reverse=self._reverse)[skip:]
        return [Scored(member, score) for score, member in rows], False
