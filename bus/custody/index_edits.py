"""Adds rows to the index of a timeline's archived members: where each goes, and which fields change."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence

from acmi_bus.bus.core.chunks import slices
from acmi_bus.bus.core.log import Log
from acmi_bus.bus.core.trimmed import Index
from acmi_bus.bus.core.trimmed_format import (
    CHUNK_ROWS,
    DIRECTORY,
    SUMMARY,
    Chunk,
    IndexRow,
    Summary,
    pack_chunk,
    pack_directory,
)
from acmi_bus.bus.legacy import members
from acmi_bus.bus.state.sorted_sets import member_of


class RankFinder:
    """Finds the places of members, given in rising order, among an index's rows."""

    def __init__(self, log: Log, index: Index) -> None:
        self._log = log
        self._index = index
        self._reached = 0
        self._loaded = (0, b"")

    async def place(self, score: float, member: bytes) -> tuple[int, bool]:
        """The rank that it has or would have, and whether it has."""
        ties = await self._index.ties(score)
        low, high = max(ties.start, self._reached), ties.stop
        middle = high - 1  # most follow all that is there
        while low < high:
            if (other := await self._compared(middle, member)) == member:
                return middle, True
            low, high = (middle + 1, high) if other < member else (low, middle)
            middle = (low + high) // 2
        self._reached = low
        return low, False

    async def _compared(self, rank: int, member: bytes) -> bytes:
        """As much of the member at a rank as it takes to compare it with this one."""
        (row,) = await self._index.rows(rank, rank + 1)
        if not row.is_adopted and not member.startswith(start := members.start_of(row.position)):
            return start
        if self._loaded[0] != row.position:
            entries = (await self._log.tail(row.position - 1, 1)).entries()
            found = member_of(entries[0]) if entries else None
            self._loaded = (row.position, found.member if found else b"")
        return self._loaded[1]


async def with_rows(
    index: Index, added: Sequence[tuple[int, IndexRow]]
) -> tuple[list[str], dict[str, bytes]]:
    """The fields to remove and to set, so that each row comes before the one that now has its rank."""
    if not added:
        return [], {}
    by_chunk: dict[int, list[tuple[int, IndexRow]]] = defaultdict(list)
    for rank, row in added:
        by_chunk[max(min(bisect_right(index.starts, rank), len(index.chunks)) - 1, 0)].append((rank, row))
    chunks: list[Chunk] = list(index.chunks)
    removed, fields = list[str](), dict[str, bytes]()
    for number, new in reversed(by_chunk.items()):
        rows = (await index.columns(number)).rows() if index.chunks else []
        for rank, row in reversed(new):
            rows.insert(rank - index.starts[number], row)
        packed = list(map(pack_chunk, slices(rows, math.ceil(len(rows) / math.ceil(len(rows) / CHUNK_ROWS)))))
        removed += [chunk.name for chunk in chunks[number : number + 1]]
        chunks[number : number + 1] = [chunk for chunk, _ in packed]
        fields |= {chunk.name: stored for chunk, stored in packed}
    return removed, fields | {DIRECTORY: pack_directory(chunks), SUMMARY: bytes(Summary.of(chunks))}
