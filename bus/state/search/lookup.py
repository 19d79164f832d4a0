"""One search's use of the index: which blocks of the log to read, and their entries."""

import time
from collections.abc import AsyncGenerator, Iterable, Sequence
from itertools import zip_longest
from typing import Self

from acmi_bus.bus.core import Engine, Entry
from acmi_bus.bus.core.chunks import slices
from acmi_bus.bus.redis import reads
from acmi_bus.bus.state import posts
from acmi_bus.bus.state.search.index import INDEX, SearchIndex, entries_between
from acmi_bus.bus.state.search.segment import BLOCK, Segment, grams_of
from acmi_bus.schemas import limits

# Grams are fetched in rounds, and a segment drops out once it has no block left. Most do in the first.
_ROUNDS = (slice(0, 1), slice(1, 3), slice(3, 8), slice(8, 20), slice(20, 48))
_NEWEST_SEGMENTS = 4  # go first, since they fill a page if the words are common
_SEGMENTS_AT_ONCE = 64
_SHARDS_PER_READ = 128
_REMEMBERED_BLOCKS = 32
_READING_S = 3  # of a call's time, kept for the latest events however much of the index is still to build


class Lookup:
    def __init__(self, engine: Engine, segments: Sequence[Segment], head: int, deadline_s: float) -> None:
        self.head = head
        self._engine = engine
        self._segments = segments
        self._deadline_s = deadline_s
        self._masks: dict[tuple[Segment, range], int] = {}
        self._entries: dict[int, list[Entry]] = {}

    @classmethod
    async def begin(cls, engine: Engine, head: int) -> Self:
        """For a search of the log up to `head`, whose time starts now."""
        deadline_s = time.monotonic() + limits.SEARCH_SECONDS
        segments = await engine.shared(SearchIndex).segments(head, deadline_s - _READING_S)
        return cls(engine, segments, head, deadline_s)

    @property
    def is_out_of_time(self) -> bool:
        return time.monotonic() > self._deadline_s

    async def blocks(self, words: Sequence[str], through: int | None = None) -> AsyncGenerator[int]:
        """Each block that may hold all of these folded words, from that of `through` back to the first."""
        last = ((self.head if through is None else min(through, self.head)) - 1) // BLOCK
        indexed = self._segments[-1].through // BLOCK if self._segments else 0
        for block in range(last, indexed - 1, -1):
            yield block
        # A generated id is not in its post's text, but it names the position.
        named = [(position - 1) // BLOCK for word in words if (position := posts.generated_position(word))]
        earlier = [segment for segment in reversed(self._segments) if segment.after // BLOCK <= last]
        for segments in (earlier[:_NEWEST_SEGMENTS], *slices(earlier[_NEWEST_SEGMENTS:], _SEGMENTS_AT_ONCE)):
            for segment, mask in (await self._narrowed(segments, _grams(words))).items():
                first = segment.after // BLOCK
                for block in named:
                    mask |= 1 << block - first if 0 <= block - first < segment.blocks else 0
                while mask:
                    mask ^= 1 << (bit := mask.bit_length() - 1)
                    if first + bit <= last:
                        yield first + bit

    async def entries(self, block: int) -> list[Entry]:
        """Oldest first, deleted or not."""
        if (found := self._entries.get(block)) is None:
            batches = entries_between(self._engine, block * BLOCK, min((block + 1) * BLOCK, self.head))
            read = [entries async for entries in batches]
            found = [entry for entries in read for entry in entries]
            if len(read) == 1 and len(self._entries) < _REMEMBERED_BLOCKS:  # more reads mean large events
                self._entries[block] = found
        return found

    async def _narrowed(self, segments: Sequence[Segment], grams: Sequence[range]) -> dict[Segment, int]:
        masks = {segment: segment.every_block for segment in segments}
        for some in _ROUNDS:
            wanted = [(segment, gram) for segment, mask in masks.items() if mask for gram in grams[some]]
            for pairs in slices(wanted, _SHARDS_PER_READ):
                unknown = [pair for pair in pairs if pair not in self._masks]
                fields = [segment.field(segment.shard_of(gram)) for segment, gram in unknown]
                read = reads.fields(INDEX, fields, bytes).or_else([None] * len(fields))
                shards = dict(zip(unknown, await self._engine.views.get(read, fresh=False), strict=True))
                for segment, gram in pairs:
                    if masks[segment]:
                        if (segment, gram) in shards:
                            self._masks[segment, gram] = segment.blocks_with(gram, shards[segment, gram])
                        masks[segment] &= self._masks[segment, gram]
        return masks


def _grams(words: Iterable[str]) -> list[range]:
    """The words take turns. Within each, the first grams share no character, since those tell most."""
    spread = ([gram for start in (0, 2, 1, 3) for gram in grams_of(word)[start::4]] for word in words)
    return list(dict.fromkeys(gram for turn in zip_longest(*spread) for gram in turn if gram))
