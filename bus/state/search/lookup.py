"""One search's use of the index: which blocks of the log to read, and their entries."""

import time
from collections.abc import AsyncGenerator, Sequence
from functools import cache
from itertools import zip_longest
from typing import Self

from acmi_bus.bus.core import Engine, Entry
from acmi_bus.bus.core.chunks import slices
from acmi_bus.bus.core.entry import Row, decode
from acmi_bus.bus.redis import reads
from acmi_bus.bus.state import posts
from acmi_bus.bus.state.search.index import INDEX, SearchIndex, log_between
from acmi_bus.bus.state.search.segment import BLOCK, Segment, grams_of
from acmi_bus.bus.state.search.words import project_word, sieve
from acmi_bus.schemas import limits

# Grams are fetched in rounds, and a segment drops out once it has no block left. Most do in the first.
_ROUNDS = (slice(0, 1), slice(1, 3), slice(3, 8), slice(8, 20), slice(20, 48))
# It also drops out when its blocks are quicker to read than the next round's shards.
_SHARDS_PER_BLOCK = 4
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
        self._rows: dict[int, list[Row]] = {}
        self._grams_of = cache(grams_of)

    @classmethod
    async def begin(cls, engine: Engine, head: int) -> Self:
        """For a search of the log up to `head`, whose time starts now."""
        deadline_s = time.monotonic() + limits.SEARCH_SECONDS
        segments = await engine.shared(SearchIndex).segments(head, deadline_s - _READING_S)
        return cls(engine, segments, head, deadline_s)

    @property
    def is_out_of_time(self) -> bool:
        return time.monotonic() > self._deadline_s

    async def blocks(
        self, words: Sequence[str], through: int | None = None, project: str | None = None
    ) -> AsyncGenerator[int]:
        """Each block that may hold all of these folded words, from that of `through` back to the first.

        With `project`, only those that may also hold a post or a memory which it sees.
        """
        last = ((self.head if through is None else min(through, self.head)) - 1) // BLOCK
        indexed = self._segments[-1].through // BLOCK if self._segments else 0
        for block in range(last, indexed - 1, -1):
            yield block
        # A generated id is not in its post's text, but it names the position.
        named = [(position - 1) // BLOCK for word in words if (position := posts.generated_position(word))]
        earlier = [segment for segment in reversed(self._segments) if segment.after // BLOCK <= last]
        grams = self._grams(words)
        for segments in (earlier[:_NEWEST_SEGMENTS], *slices(earlier[_NEWEST_SEGMENTS:], _SEGMENTS_AT_ONCE)):
            masks = await self._narrowed(segments, grams)
            if project:
                masks |= await self._seen_by(project, masks)
            for segment, mask in masks.items():
                first = segment.after // BLOCK
                for block in named:
                    mask |= 1 << block - first if 0 <= block - first < segment.blocks else 0
                while mask:
                    mask ^= 1 << (bit := mask.bit_length() - 1)
                    if first + bit <= last:
                        yield first + bit

    async def entries(self, block: int, words: Sequence[str]) -> list[Entry]:
        """Those of a block that may hold all of these folded words: oldest first, deleted or not."""
        if (rows := self._rows.get(block)) is None:
            pages = log_between(self._engine, block * BLOCK, min((block + 1) * BLOCK, self.head))
            read = [page async for page in pages]
            rows = [row for page in read for row in page]
            if len(read) == 1 and len(self._rows) < _REMEMBERED_BLOCKS:  # more reads mean large events
                self._rows[block] = rows
        may_hold = sieve(words)
        return [decode(*row) for row in rows if may_hold(row.stored)]

    def _grams(self, words: Sequence[str]) -> list[range]:
        """The words take turns. Within each, the first grams share no character, since those tell most."""
        spread = (
            [gram for start in (0, 2, 1, 3) for gram in self._grams_of(word)[start::4]] for word in words
        )
        return list(dict.fromkeys(gram for turn in zip_longest(*spread) for gram in turn if gram))

    async def _seen_by(self, project: str, masks: dict[Segment, int]) -> dict[Segment, int]:
        left = [segment for segment, mask in masks.items() if mask]
        own, shared = [
            await self._narrowed(left, self._grams_of(project_word(name))[:1]) for name in (project, None)
        ]
        return {segment: masks[segment] & (own[segment] | shared[segment]) for segment in left}

    async def _narrowed(self, segments: Sequence[Segment], grams: Sequence[range]) -> dict[Segment, int]:
        masks = {segment: segment.every_block for segment in segments}
        for some in _ROUNDS:
            unsettled = [
                one for one in masks if masks[one].bit_count() * _SHARDS_PER_BLOCK > len(grams[some])
            ]
            wanted = [(segment, gram) for segment in unsettled for gram in grams[some]]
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
