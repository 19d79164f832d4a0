"""Rewrites the archive a few blocks at a time. After each step the views equal a replay of the log."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence

from pydantic_core import to_json

from acmi_bus.bus.core import Entry, keys
from acmi_bus.bus.core.entry import decode, encode
from acmi_bus.bus.core.log import LOG_FUNCTIONS
from acmi_bus.bus.core.sealing import Sealer, segments_of
from acmi_bus.bus.core.segments import Block, Segment, blocks_of
from acmi_bus.bus.core.trimmed import IndexMoved
from acmi_bus.bus.custody.forgetting.edits import Edits
from acmi_bus.bus.custody.forgetting.fates import Fates
from acmi_bus.bus.custody.forgetting.needs import Deliveries
from acmi_bus.bus.custody.forgetting.survey import Survey
from acmi_bus.bus.custody.rows import LOST
from acmi_bus.bus.custody.workspace import Workspace, fenced_script
from acmi_bus.bus.redis import Argument
from acmi_bus.schemas import limits
from acmi_bus.schemas.errors import Conflict, Unavailable
from acmi_bus.schemas.events import Forgotten

_STEP = fenced_script(__file__, "step.lua", LOG_FUNCTIONS)

# A step ends with the block that passes one of these, which keeps it within what a hosted server takes.
_EVENTS_PER_STEP = 1_000
_KEYS_PER_STEP = 400
_BYTES_PER_STEP = limits.MIB // 4
_ATTEMPTS = 20

type Gone = list[tuple[Entry, Forgotten]]


class Steps:
    def __init__(self, space: Workspace, survey: Survey, fates: Fates) -> None:
        self._space = space
        self._log = space.engine.log
        self._survey = survey
        self._fates = fates

    async def run(self, first: int, last: int) -> AsyncIterator[int]:
        """Between two sealed positions. Yields those reached."""
        position, stalls, sealer = first - 1, 0, Sealer(self._space.store, self._log)
        failures = self._space.store.failures
        while position < last:
            if (segment := await self._log.archive.segment_at(position + 1)) is None:
                raise Unavailable(LOST)
            if blocks := await sealer.intact_blocks(segment):
                blocks, gone, reached = await asyncio.to_thread(self._rewritten, blocks, position)
                is_done = not gone or await self._commit(segment, blocks, gone)
                if self._space.store.failures != failures:  # a new primary may lack earlier steps
                    raise Unavailable(LOST)
                if is_done:
                    position, stalls = reached, 0
                    yield position
                    continue
            if (stalls := stalls + 1) == _ATTEMPTS:
                raise Unavailable("the log kept changing while it was being forgotten; try again")

    def _rewritten(self, old: Sequence[Block], after: int) -> tuple[list[Block], Gone, int]:
        blocks: list[Block] = []
        gone: Gone = []
        size_bytes, named = 0, set[str | None]()
        for block in old:
            is_full = len(gone) >= _EVENTS_PER_STEP or len(named) >= _KEYS_PER_STEP
            if block.last <= after or is_full or size_bytes >= _BYTES_PER_STEP:
                blocks.append(block)
                continue
            rows, before, after = block.rows(), len(gone), block.last
            for index, row in enumerate(rows):
                if isinstance(fate := self._fates.of(entry := decode(*row)), Forgotten):
                    rows[index] = row._replace(stored=encode(fate, entry.author))
                    gone.append((entry, fate))
                    named.add(fate.key)
                    size_bytes += len(row.stored)
            blocks += blocks_of(rows) if len(gone) > before else [block]
        return blocks, gone, after

    async def _commit(self, segment: Segment, blocks: list[Block], gone: Gone) -> bool:
        space, edits = self._space, Edits(self._space.engine, self._survey)
        last = gone[-1][0].position
        if behind := (await Deliveries.of(space.engine, last)).behind(last):
            raise Conflict(f"consumer {behind[0]} has begun to read what was being forgotten; run it again")
        try:
            await edits.prepare(gone, self._fates.staying)
        except IndexMoved:  # its key has just been deleted
            return False
        written, segments = segments_of(blocks)
        named = [space.store.prefix + key for key in (keys.FLOORS, keys.CATALOG, *written, *edits.keys)]
        mark = self._survey.last
        script_keys = [named[0], self._log.key, *named[1:], *self._log.keys_for([mark.position])]
        plan: list[Argument] = [to_json(edits.floors), to_json(edits.plan), bytes(edits.bytes)]
        started_s = time.monotonic()
        script = space.script(_STEP, script_keys, [segment.heading, *mark, *plan, *segments])
        if (outcome := await space.store.call(*script)) < 0:
            raise Unavailable(LOST)
        await asyncio.sleep(time.monotonic() - started_s)  # Redis is left to others for as long as we had it
        return bool(outcome)
