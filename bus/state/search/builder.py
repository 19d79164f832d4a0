"""Makes a segment from the log's entries. Only this needs numpy, which a search alone does not load."""

import zlib
from collections.abc import Sequence
from itertools import groupby, pairwise

import numpy as np
from numpy.typing import NDArray

from acmi_bus.bus.core import Entry
from acmi_bus.bus.state.search.segment import (
    BLOCK,
    ENDING_BITS,
    HEADER,
    NARROW_BITS,
    PROSE_BITS,
    ROW_BITS,
    WIDE,
    WIDE_BITS,
    WIDE_HEAD_BITS,
    Segment,
    ending_parts,
    extended,
    is_prose,
    narrow_head,
    wide_head,
)
from acmi_bus.bus.state.search.words import folded, indexed_text

# A block past either is read by every search instead, which bounds a segment whatever is posted.
_MOST_CHARACTERS = 2_000_000
_MOST_ROWS = 60_000
_SPACE = ord(" ")


def _rows_in(text: str) -> NDArray[np.uint64]:
    """Of the grams of words with a space between them, each once and in order. See `grams_of`."""
    padded = (text + " " * (4 + len(PROSE_BITS))).encode("utf-32-le", "surrogatepass")
    codes = np.frombuffer(padded, "<u4").astype(np.uint64)
    is_wide, is_filled = codes >= WIDE, codes != _SPACE
    at = np.flatnonzero(~is_wide[:-2] & is_filled[:-2] & is_filled[1:-1] & is_filled[2:])
    start = [codes[at + offset] for offset in range(4)]
    narrow = extended(narrow_head(*start[:3]), start[3], NARROW_BITS)
    goes_on = is_prose(*start)
    following = (codes[at + offset] for offset in range(4, 4 + len(PROSE_BITS)))
    for offset, (part, bits) in enumerate(ending_parts(narrow, following), 4):
        goes_on &= is_filled[at + offset]
        narrow = extended(narrow, part * goes_on, bits)
    at = np.flatnonzero(is_wide)
    wide = extended(wide_head(codes[at]), codes[at + 1], WIDE_BITS)
    rows = np.sort(np.concatenate((narrow, wide << ROW_BITS - WIDE_HEAD_BITS - WIDE_BITS)))
    return np.concatenate((rows[:1], rows[1:][rows[1:] != rows[:-1]]))


class Builder:
    def __init__(self, segment: Segment) -> None:
        self._segment = segment
        self._postings = [np.empty(0, np.uint64)]
        self._unindexed = 0
        self._block = 0
        self._words: set[str] = set()

    def add(self, entries: Sequence[Entry]) -> None:
        """The segment's next entries."""
        for block, some in groupby(
            entries, lambda entry: (entry.position - self._segment.after - 1) // BLOCK
        ):
            if block != self._block:
                self._end_block()
                self._block = block
            self._words.update(folded("\n".join(map(indexed_text, some))).split())

    def _end_block(self) -> None:
        text, self._words = " ".join(self._words), set()
        if len(text) > _MOST_CHARACTERS or len(rows := _rows_in(text)) > _MOST_ROWS:
            self._unindexed |= 1 << self._block
        else:
            self._postings.append(rows * self._segment.blocks + self._block // self._segment.span)

    def shards(self) -> list[bytes]:
        """In the form that `Segment.blocks_with` reads."""
        self._end_block()
        segment, postings = self._segment, np.sort(np.concatenate(self._postings)).astype(np.int64)
        postings = postings[np.diff(postings, prepend=-1) > 0]  # the blocks of a span may share a row
        rows, spans = np.divmod(postings, segment.blocks)
        rows, starts, lengths = np.unique(rows, return_index=True, return_counts=True)
        gaps = np.diff(spans, prepend=0)
        gaps[starts] = spans[starts]
        starts = np.append(starts, len(postings))
        stems, endings = np.divmod(rows, 1 << ENDING_BITS)
        bounds = np.searchsorted(rows, (np.arange(segment.shards + 1) << ROW_BITS) // segment.shards)
        shards = []
        for first, end in pairwise(bounds):
            steps = np.diff(stems[first:end], prepend=0)
            columns = (
                steps,
                steps >> 8,
                steps >> 16,
                endings[first:end] >> 8,
                endings[first:end],
                lengths[first:end] - 1,
            )
            packer = zlib.compressobj(strategy=zlib.Z_RLE)
            parts = [packer.compress(HEADER.pack(end - first, self._unindexed.to_bytes(32)))]
            for column in (*columns, gaps[starts[first] : starts[end]]):
                # The columns have little in common, so each gets a Huffman code of its own.
                parts += packer.compress(column.astype(np.uint8).tobytes()), packer.flush(zlib.Z_BLOCK)
            shards.append(b"".join((*parts, packer.flush())))
        return shards
