"""Feeds: lists of positions that grow with the log, packed into a few bytes a row.

A feed's newest rows are in its head, a field of a hash that many feeds share. So a new feed costs no key,
one command stores a post in all its feeds, and one finds the news in any number of them. A full head hands
its rows to the feed's own sorted set, as one chunk. Where that happens depends on the rows alone, so a replay
gives the same bytes whatever its batches are.
"""

import struct
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple, Self

from pydantic_core import from_json, to_json

from acmi_bus.bus.core.draft import Draft, Packed
from acmi_bus.bus.redis import Read, each, reads, together
from acmi_bus.schemas import limits

_HEADER = struct.Struct(">HQQBB")  # a chunk's fields before `records`; read.lua reads the first
_RECORDS_BYTES = 358  # with that header and Redis's own, this fills an allocation of 384


class FeedRow(NamedTuple):
    position: int
    values: list[int]


class Span(NamedTuple):
    """Up to `limit` rows of a feed, between two positions and including both."""

    feed: str
    limit: int
    first: int = 0
    last: int = limits.POSITIONS


def _bytes_for(number: int) -> int:
    return (number.bit_length() + 7) // 8


@dataclass(slots=True)
class Chunk:
    """Each value of each row is a record of two offsets, as narrow as the chunk's largest allow."""

    size: int = 0  # in rows
    first: int = 0
    least_value: int = 0
    position_bytes: int = 1
    value_bytes: int = 0
    records: bytes = b""

    @classmethod
    def parse(cls, stored: bytes) -> Self:
        size, first, least_value, position_bytes, value_bytes = _HEADER.unpack_from(stored)
        return cls(size, first, least_value, position_bytes, value_bytes, stored[_HEADER.size :])

    def __bytes__(self) -> bytes:
        header = self.size, self.first, self.least_value, self.position_bytes, self.value_bytes
        return _HEADER.pack(*header) + self.records

    @classmethod
    def of(cls, rows: Sequence[FeedRow]) -> Self:
        values = [value for row in rows for value in row.values]
        first, least = rows[0].position, min(values)
        widths = _bytes_for(rows[-1].position - first) or 1, _bytes_for(max(values) - least)
        chunk = cls(len(rows), first, least, *widths)
        chunk.records = b"".join([chunk._encoded(*row) for row in rows])
        return chunk

    def add(self, position: int, values: Sequence[int]) -> bool:
        """False if the chunk is full."""
        try:
            records = self.records + self._encoded(position, values)
        except OverflowError:
            return self._add_wider(position, values)
        if len(records) > _RECORDS_BYTES:
            return False
        self.size, self.records = self.size + 1, records
        return True

    def _add_wider(self, position: int, values: Sequence[int]) -> bool:
        count = len(self.records) // (self.position_bytes + self.value_bytes) + len(values)
        if count * (_bytes_for(position - self.first) + self.value_bytes) > _RECORDS_BYTES:
            return False  # without decoding every row to find that out
        grown = self.of([*self.rows(), FeedRow(position, list(values))])
        if len(grown.records) > _RECORDS_BYTES:
            return False
        self.least_value, self.position_bytes = grown.least_value, grown.position_bytes
        self.size, self.value_bytes, self.records = grown.size, grown.value_bytes, grown.records
        return True

    def _encoded(self, position: int, values: Sequence[int]) -> bytes:
        offset, records = (position - self.first).to_bytes(self.position_bytes), b""
        for value in values:
            if value < self.least_value:  # `to_bytes` lets -1 through when the width is 0
                raise OverflowError
            records += offset + (value - self.least_value).to_bytes(self.value_bytes)
        return records

    def rows(self, first: int = 0, last: int = limits.POSITIONS, reverse: bool = False) -> Iterator[FeedRow]:
        """Decodes only as many as are taken."""
        records, split, width = self.records, self.position_bytes, self.position_bytes + self.value_bytes
        starts, number = range(0, len(records), width), int.from_bytes

        def position_at(start: int) -> int:
            return self.first + number(records[start : start + split])

        low = bisect_left(starts, first, key=position_at) if first > self.first else 0
        high = bisect_left(starts, last + 1, low, key=position_at) if last < limits.POSITIONS else None
        row = None
        for start in reversed(starts[low:high]) if reverse else starts[low:high]:
            position, value = (
                position_at(start),
                self.least_value + number(records[start + split : start + width]),
            )
            if row is None or row.position != position:
                if row is not None:
                    yield row
                row = FeedRow(position, [value])
            else:
                row.values.insert(0 if reverse else len(row.values), value)
        if row is not None:
            yield row


@dataclass(slots=True)
class Head(Packed):
    """Stored as a line of JSON, then its chunk."""

    last: int = 0  # read.lua relies on this coming first
    first: int = 0
    size: int = 0  # the rows of the whole feed
    sealed_through: int = 0  # the rows up to this position are in the sorted set
    notes: Sequence[Any] = ()  # whatever else the feed's owner keeps with it
    newest: Chunk = field(default_factory=Chunk)

    @classmethod
    def parse(cls, stored: bytes) -> Self:
        line, _, chunk = stored.partition(b"\n")
        last, first, size, sealed_through, *notes = from_json(line)
        return cls(last, first, size, sealed_through, notes, Chunk.parse(chunk))

    def __bytes__(self) -> bytes:
        line = to_json((self.last, self.first, self.size, self.sealed_through, *self.notes))
        return b"%b\n%b" % (line, bytes(self.newest))


@dataclass(frozen=True)
class FeedSet:
    key: str  # hash: feed -> Head

    def chunks_key(self, feed: str) -> str:
        return f"{self.key}:{feed}"  # sorted set: Chunk -> its last position

    def head(self, view: Draft, feed: str) -> Head:
        return view.unpacked(self.key, feed, Head) or Head()

    def add(self, view: Draft, feed: str, position: int, values: Sequence[int] = (0,)) -> Head:
        """Add a row, unless the feed has got that far. The caller may then change the head's notes."""
        return self.add_to(view, feed, self.head(view, feed), position, values)

    def add_to(self, view: Draft, feed: str, head: Head, position: int, values: Sequence[int]) -> Head:
        """The same, for a caller that has the head."""
        if position > head.last:
            if not (head.size and head.newest.add(position, values)):
                if head.size:
                    view.index(self.chunks_key(feed), bytes(head.newest), head.last)
                head.sealed_through, head.newest = head.last, Chunk.of([FeedRow(position, list(values))])
            head.last, head.first, head.size = position, head.first or position, head.size + 1
        view.put(self.key, feed, head)
        return head

    def drop(self, view: Draft, feed: str) -> None:
        view.remove(self.key, feed)
        view.drop(self.chunks_key(feed))

    def read_head(self, feed: str) -> Read[Head]:
        return reads.field(self.key, feed, Head.parse).then(lambda head: head or Head())

    def read(self, span: Span, *, reverse: bool = False) -> Read[list[FeedRow]]:
        return self.read_each([span], reverse=reverse).then(lambda found: found[0])

    def read_each(self, spans: Sequence[Span], *, reverse: bool = False) -> Read[list[list[FeedRow]]]:
        def sealed(span: Span) -> Read[list[bytes]]:
            last = span.last < limits.POSITIONS and span.last
            return reads.command(
                list, "CHUNKS", self.chunks_key(span.feed), span.first, last, span.limit, reverse
            )

        def rows(span: Span, head: Head | None, stored: list[bytes]) -> list[FeedRow]:
            newest, older = [head.newest] if head else [], map(Chunk.parse, stored)
            chunks = [*newest, *older] if reverse else [*older, *newest]
            found = (row for chunk in chunks for row in chunk.rows(span.first, span.last, reverse))
            return list(islice(found, span.limit))

        heads = reads.fields(self.key, [span.feed for span in spans], Head.parse)
        return together(heads, each(map(sealed, spans))).then(lambda found: list(map(rows, spans, *found)))
