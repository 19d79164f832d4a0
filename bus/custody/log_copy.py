"""Builds a copy of the log aside, and puts it in the place of the real one in a single step."""

import asyncio
from collections.abc import Sequence
from itertools import batched

from acmi_bus.bus.core import Mark, keys
from acmi_bus.bus.core.entry import Row as Row
from acmi_bus.bus.core.sealing import SEGMENT_FUNCTIONS, segment_writes
from acmi_bus.bus.core.segments import Block, blocks_of, fitting
from acmi_bus.bus.custody import archiving
from acmi_bus.bus.custody.rows import LOST, copy_chunks, fields_of
from acmi_bus.bus.custody.workspace import Workspace, fenced_script
from acmi_bus.bus.redis import Argument
from acmi_bus.schemas import limits
from acmi_bus.schemas.errors import Unavailable

_COPY = fenced_script(__file__, "copy.lua")
_COPY_SEGMENT = fenced_script(__file__, "copy_segment.lua", SEGMENT_FUNCTIONS)
_SWAP = fenced_script(__file__, "swap.lua", SEGMENT_FUNCTIONS)

UNSEALED_BYTES = 8 * limits.MIB  # at most this much of an import's end goes to the stream


class StreamCopy:
    """A stream that is built aside, and takes the place of the log's in a single step."""

    def __init__(self, space: Workspace, after: int) -> None:
        self.last = Mark(after, "")
        self._after = after
        self._space = space
        self._key = space.new_prefix() + keys.LOG

    async def add(self, rows: Sequence[Row]) -> None:
        for some in copy_chunks(rows):
            arguments: list[Argument] = [self.last.position - self._after, some[0].position, *fields_of(some)]
            if not await self._space.store.call(*self._space.script(_COPY, [self._key], arguments)):
                raise Unavailable(LOST)
            self.last = some[-1].mark

    async def swap(self, *, replacing: bool, catalog: str | None = None, segments: int = 0) -> bool:
        """False if the real log is in the way: too far ahead when `replacing`, and otherwise not empty."""
        space, log, prefix = self._space, self._space.engine.log, self._space.store.prefix
        swap_keys = [self._key, catalog or f"{self._key}:none", prefix + keys.HEADS, prefix + keys.REWRITTEN]
        arguments: list[Argument] = [self._after, *self.last, int(replacing), segments]
        script = space.script(_SWAP, swap_keys + log.keys_for([self.last.position]), arguments)
        if (outcome := await space.store.call(*script)) < 0 or (outcome and not await log.confirm(self.last)):
            raise Unavailable(LOST)
        return bool(outcome)


class LogCopy:
    """A whole log for a tenant that has none. All but its end goes straight into segments."""

    def __init__(self, space: Workspace) -> None:
        self.last = Mark(0, "")
        self._space = space
        self._catalog = space.new_prefix() + keys.CATALOG
        self._segments = 0
        self._blocks: list[Block] = []
        self._rows: list[Row] = []
        self._rows_bytes = 0
        self._is_in_the_way = False

    async def add(self, fields: Sequence[bytes]) -> None:
        """The `fields_of` the next rows."""
        if not self.last.position:
            await archiving.drop_strays(self._space)
        numbered = enumerate(batched(fields, 3, strict=True), self.last.position + 1)
        self._rows += (Row(position, *row) for position, row in numbered)
        self._rows_bytes += sum(map(len, fields[2::3]))
        self.last = self._rows[-1].mark
        if self._rows_bytes > UNSEALED_BYTES and (half := len(self._rows) // 2):
            older, self._rows = self._rows[:half], self._rows[half:]
            self._rows_bytes -= sum(len(row.stored) for row in older)
            self._blocks += await asyncio.to_thread(blocks_of, older)
            while fitting(self._blocks) < len(self._blocks):
                await self._store_segment()

    async def swap(self) -> bool:
        """False if something has written to the tenant meanwhile."""
        while self._blocks:
            await self._store_segment()
        stream = StreamCopy(self._space, self._rows[0].position - 1)
        if not self._is_in_the_way:
            await stream.add(self._rows)
            if await stream.swap(replacing=False, catalog=self._catalog, segments=self._segments):
                return True
        await archiving.drop_strays(self._space)
        return False

    async def _store_segment(self) -> None:
        space, count = self._space, fitting(self._blocks)
        blocks, self._blocks = self._blocks[:count], self._blocks[count:]
        written, values = segment_writes(space.store.prefix, blocks)
        script = space.script(_COPY_SEGMENT, [self._catalog, *space.engine.log.keys_for(), *written], values)
        self._is_in_the_way |= not await space.store.call(*script)
        self._segments += 1
