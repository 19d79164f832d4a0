"""The search index: segments that are made from the log, away from the path of any write.

It is a cache, and only ever says where not to look. Whatever it lacks is read from the log instead.
"""

import asyncio
import logging
import math
import re
import secrets
import time
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from pydantic_core import to_json

from acmi_bus.bus.core import Engine, Mark, keys
from acmi_bus.bus.core.chunks import chunks
from acmi_bus.bus.core.entry import Row, decode
from acmi_bus.bus.core.listener import ANYTHING
from acmi_bus.bus.core.log import BATCH_ENTRIES, LOG_FUNCTIONS
from acmi_bus.bus.core.progress import logged_progress
from acmi_bus.bus.redis import Script, reads
from acmi_bus.bus.state.search.segment import SIZES, Segment, segments_through, unzipped
from acmi_bus.schemas import limits
from acmi_bus.schemas.errors import Unavailable

logger = logging.getLogger(__name__)

# One hash, so that a purge drops all of it in one step. The number is that of its format.
INDEX = f"{keys.CACHE}search:3"

_STORE_SEGMENT = Script(__file__, "store_segment.lua", LOG_FUNCTIONS)
_STEP_BYTES = 4 * limits.MIB
_STATE = re.compile(rb"([0-9a-f]+) ([0-9]{1,13}) ([ -~]*)")
_WORKER_PAUSE_S = 10
_FLOOD_EVENTS = 10_000  # in one pause; the worker's time then goes to its projector


class _State(NamedTuple):
    """A dropped index gets a new `epoch`, so nothing that was read before a purge is stored after it."""

    epoch: str
    mark: Mark  # of the last event in it

    def __bytes__(self) -> bytes:
        return f"{self.epoch} {self.mark.position} {self.mark.stamp}".encode()


def _reached(state: _State | None) -> int:
    return state.mark.position if state else 0


async def log_between(engine: Engine, after: int, through: int) -> AsyncIterator[list[Row]]:
    """All that search reads of the log comes through here, with deleted content still in it."""
    while after < through:
        if not (rows := (await engine.log.tail(after, min(through - after, BATCH_ENTRIES))).rows()):
            raise Unavailable("the log has become shorter, as in a failover; try again")
        yield rows
        after = rows[-1].position


class SearchIndex:
    """One for each process: get it with `engine.shared`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._store = engine.store
        self._key = engine.store.prefix + INDEX
        self._building = asyncio.Lock()

    async def segments(self, head: int, deadline_s: float = math.inf) -> list[Segment]:
        """Those that there are, after building the ones that are due until `deadline_s`."""
        state = await self._state()
        try:
            with logged_progress("indexing for search") as report:
                while _reached(state) + SIZES[-1] <= head and time.monotonic() < deadline_s:
                    async with self._building:
                        state = await self._extend(head, lambda position: report("", position, head))
        except Unavailable as error:  # such as a full Redis; the search can do without
            logger.info("could not extend the search index: %s", error)
        return segments_through(_reached(state))

    async def keep_current(self) -> None:
        """Until cancelled. With no worker to do this, searches do."""
        head = await self._engine.log.head()
        with self._engine.listener.watch() as watch:
            while True:
                await asyncio.sleep(_WORKER_PAUSE_S)
                before, head = head, await self._engine.log.head()
                if head - before < _FLOOD_EVENTS:
                    await self.segments(head)
                    while not await watch.wait([ANYTHING], limits.WAIT_SECONDS):
                        pass

    async def is_sound(self, on_read: Callable[[int], None] = lambda _: None) -> bool:
        """Whether each stored segment is what the log gives."""
        if (state := await self._state()) is None:
            return not await self._store.call("EXISTS", self._key)
        for segment in segments_through(state.mark.position):
            built, _ = await self._build(segment, on_read)
            stored = await self._store.fetch(reads.fields(INDEX, segment.fields(), bytes))
            # Unzipped, since two versions of zlib may pack the same bytes differently.
            if list(map(unzipped, stored)) != list(map(unzipped, built)):
                now = await self._state()
                if now and now.epoch == state.epoch and segment in segments_through(now.mark.position):
                    return False  # and it was not merely replaced meanwhile
        return True

    async def drop(self) -> None:
        await self._store.call("UNLINK", self._key)

    async def _state(self) -> _State | None:
        """None if there is no index, or none that belongs to this log."""
        if await self._store.fetch(reads.kind(INDEX)) != "hash":
            return None
        if not (found := await self._store.fetch(reads.field(INDEX, "state", _STATE.fullmatch))):
            return None
        state = _State(found[1].decode(), Mark(int(found[2]), found[3].decode()))
        return state if await self._engine.log.holds(state.mark) else None

    async def _extend(self, head: int, on_read: Callable[[int], None]) -> _State | None:
        """By one segment, the largest that is due, unless another process gets there first."""
        if (state := await self._state()) is None:
            state = _State(secrets.token_hex(8), Mark(0, ""))
            await self._store.pipeline([("UNLINK", self._key), ("HSET", self._key, "state", bytes(state))])
        reached = state.mark.position
        aligned = (Segment(reached - reached % size, size) for size in SIZES)
        if (segment := next((one for one in aligned if one.through <= head), None)) is None:
            return state
        shards, marks = await self._build(segment, on_read)
        replaced = [
            name for old in segments_through(reached) if old.after >= segment.after for name in old.fields()
        ]
        moved = state._replace(mark=marks[-1])
        log_keys = [self._engine.log.key, *self._engine.log.keys_for(mark.position for mark in marks)]
        named = zip(segment.fields(), shards, strict=True)
        steps = list(chunks(named, lambda pair: len(pair[1]), limits.PAGE_ROWS, _STEP_BYTES))
        for some in steps:  # no search reads a shard until the last step has moved the state
            after, removed = (moved, replaced) if some is steps[-1] else (state, [])
            arguments = [bytes(state), bytes(after), to_json(marks), to_json(removed)]
            fields = [part for pair in some for part in pair]
            if not await self._store.call(*_STORE_SEGMENT([self._key, *log_keys], [*arguments, *fields])):
                return await self._state()
        return moved

    async def _build(
        self, segment: Segment, on_read: Callable[[int], None]
    ) -> tuple[list[bytes], list[Mark]]:
        """Its shards, and the last mark of each read of the log."""
        from acmi_bus.bus.state.search.builder import Builder  # and with it numpy

        builder, marks = Builder(segment), []
        async for rows in log_between(self._engine, segment.after, segment.through):
            entries = [decode(*row) for row in rows]
            on_read(entries[-1].position)
            await asyncio.to_thread(builder.add, entries)
            marks.append(entries[-1].mark)
        return await asyncio.to_thread(builder.shards), marks
