"""A segment of the index: for each gram, the blocks of one stretch of the log that hold it.

A gram is the few characters that start at some place in a word, so any part of a word can be found. Its row
is a hash of its head, followed by a few bits for each further character. Grams that start alike are
therefore neighbours, and a word that ends before its gram does reads a range of rows.

A segment's rows are sorted and cut into shards, so that a search fetches one small shard for each gram. No
text is stored. A shard is zipped. After its header come five columns, with a byte for each row: three for
the gap from the previous row's stem (all but its ending), its ending, and its number of blocks less one.
Then come the blocks of each row, as gaps. A segment has at most 256, so each takes a byte.
"""

import struct
import zlib
from bisect import bisect_left, bisect_right
from itertools import accumulate
from typing import Any, NamedTuple

BLOCK = 128  # events; a search reads a whole block to see which of them match
# Each size is built from the log once it is full, and replaces the smaller ones within it.
SIZES = (32_768, 4_096, 512)
_EVENTS_PER_SHARD = 128

ROW_BITS, ENDING_BITS = 30, 8
WIDE = 0x2E80  # from here on a character is a syllable or a word, so a head is one and not three
WIDE_HEAD_BITS = 12
# How many bits of a row each character after the head gets.
NARROW_BITS: tuple[int, ...] = (6, 3, 3, 2)
WIDE_BITS: tuple[int, ...] = (13,)
_A, _F = ord("a"), ord("f")

HEADER = struct.Struct("<I32s")  # the number of rows, and a bit for each block that was too varied to index


class Segment(NamedTuple):
    after: int
    size: int

    @property
    def through(self) -> int:
        return self.after + self.size

    @property
    def blocks(self) -> int:
        return self.size // BLOCK

    @property
    def shards(self) -> int:
        return self.size // _EVENTS_PER_SHARD

    @property
    def every_block(self) -> int:
        return (1 << self.blocks) - 1

    def field(self, shard: int) -> str:
        return f"{self.after}+{self.size}:{shard}"

    def fields(self) -> list[str]:
        return list(map(self.field, range(self.shards)))

    def shard_of(self, rows: range) -> int:
        return rows.start * self.shards >> ROW_BITS

    def blocks_with(self, rows: range, shard: bytes | None) -> int:
        """A bit for each block that may hold one of these rows. A lost or damaged shard rules none out."""
        if (packed := unzipped(shard)) is None:
            return self.every_block
        count, unindexed = HEADER.unpack_from(packed)
        *planes, endings, lengths = (packed[HEADER.size + n * count :][:count] for n in range(5))
        gaps = bytearray(4 * count)
        gaps[0::4], gaps[1::4], gaps[2::4] = planes
        stems = list(accumulate(struct.unpack(f"<{count}I", gaps)))
        first, end = (
            bisect_left(stems, rows.start >> ENDING_BITS),
            bisect_right(stems, rows[-1] >> ENDING_BITS),
        )
        found, at = int.from_bytes(unindexed), HEADER.size + 5 * count + sum(lengths[:first]) + first
        for index in range(first, end):
            start, at = at, at + lengths[index] + 1
            if stems[index] << ENDING_BITS | endings[index] in rows:
                for block in accumulate(packed[start:at]):
                    found |= 1 << block
        return found


def unzipped(shard: bytes | None) -> bytes | None:
    try:
        return zlib.decompress(shard or b"")
    except zlib.error:
        return None


def segments_through(position: int) -> list[Segment]:
    """Those of an index that has reached this position, oldest first."""
    segments, after = [], 0
    for size in SIZES:
        while after + size <= position:
            segments.append(Segment(after, size))
            after += size
    return segments


def _mixed(number: Any, bits: int) -> Any:
    return (number * 0x9E3779B97F4A7C15 & 0xFFFFFFFFFFFFFFFF) >> 64 - bits


# These take code points: integers, or numpy's arrays of uint64.
def narrow_head(first: Any, second: Any, third: Any) -> Any:
    return _mixed(first << 42 | second << 21 | third, ROW_BITS - sum(NARROW_BITS))


def wide_head(first: Any) -> Any:
    return _mixed(first, WIDE_HEAD_BITS)


def extended(row: Any, code: Any, bits: int) -> Any:
    return row << bits | code % (1 << bits)


def is_prose(first: Any, second: Any, third: Any, fourth: Any) -> Any:
    """Letters that are not all hex digits.

    Rare words are made of common syllables, so their grams must be long. A hash's are rare at four
    characters, and longer ones would only take more room.
    """
    are_letters = (first >= _A) & (second >= _A) & (third >= _A) & (fourth >= _A)
    return are_letters & ((first > _F) | (second > _F) | (third > _F) | (fourth > _F))


def grams_of(word: str) -> list[range]:
    """For each of its grams, the rows of which a block that holds the word must have one."""
    codes, grams = list(map(ord, word)), []
    for start, code in enumerate(codes):
        if code >= WIDE:
            row, spare, rest, widths = wide_head(code), ROW_BITS - WIDE_HEAD_BITS, start + 1, WIDE_BITS
        elif (rest := start + 3) <= len(codes):
            row, spare = narrow_head(*codes[start:rest]), sum(NARROW_BITS)
            is_long = rest < len(codes) and is_prose(*codes[start : rest + 1])
            widths = NARROW_BITS if is_long else NARROW_BITS[:1]
        else:
            continue
        for following, bits in zip(codes[rest:], widths, strict=False):
            row, spare = extended(row, following, bits), spare - bits
        grams.append(range(row << spare, row + 1 << spare))
    return grams
