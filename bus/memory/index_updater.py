"""Keeps this process's index equal to the views. It is built on the first recall, and never before."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import NamedTuple

import anyio.to_thread

from acmi_bus.bus.core import Engine, Mark, Snapshot
from acmi_bus.bus.core.log import holds
from acmi_bus.bus.core.projection import VIEWS, read_checkpoint
from acmi_bus.bus.memory import keys
from acmi_bus.bus.memory.index.index import Index, NewRows
from acmi_bus.bus.memory.learning import WEIGHTS
from acmi_bus.bus.redis import Read, Scored, reads, together
from acmi_bus.schemas import limits

_SCANNED = 2_000

_GENERATION = read_checkpoint(VIEWS).then(lambda checkpoint: checkpoint.generation)

_Entries = dict[str, bytes | None]


class _Changes(NamedTuple):
    changed: list[Scored]  # ids, by the position of their last change
    generation: str
    weights: dict[str, float]


@lru_cache(maxsize=1)
def _changes(after: int) -> Read[_Changes]:
    changed = reads.scored(keys.CHANGES, f"({after}", "+inf", "BYSCORE", "LIMIT", 0, limits.PAGE_ROWS)
    return together(changed, _GENERATION, WEIGHTS).then(_Changes._make)


class IndexUpdater:
    def __init__(self, engine: Engine) -> None:
        self._store = engine.store
        self._read, self._get = engine.views.read, engine.views.get
        self._index: Index | None = None
        self._mark = Mark(0, "")
        self._generation = ""
        self._advancing = asyncio.Lock()
        self._now_ms = engine.views.now_ms
        self._weights: dict[str, float] = {}
        self._revision = 0  # counts the changes to the index and the weights
        self._is_quiet = False  # the last check found no change

    async def using[T](self, plan: Callable[[Index, dict[str, float]], Awaitable[Read[T]]]) -> T:
        """Run the read that `plan` makes of the current index and weights. It may be called twice.

        If the last check found no change, `plan` gets the index as it is, and the next check joins its read.
        """
        if self._is_quiet and (index := self._index) is not None:
            asked_after, revision = self._mark, self._revision
            index.advance_clock(self._now_ms())
            read = await plan(index, self._weights)
            both = await self._read(together(_changes(asked_after.position), read))
            changes, result = both.value
            current = await self._follow(asked_after, Snapshot(changes, both.mark, both.now_ms))
            if revision == self._revision:
                return result
        else:
            current = await self.current()
        return await self._get(await plan(*current))

    async def current(self) -> tuple[Index, dict[str, float]]:
        """The index and the weights, with every write that was acknowledged before this call."""
        asked_after = self._mark
        return await self._follow(asked_after, await self._read(_changes(asked_after.position)))

    async def _follow(
        self, asked_after: Mark, snapshot: Snapshot[_Changes]
    ) -> tuple[Index, dict[str, float]]:
        index, revision = self._index, self._revision
        if index is None or (snapshot.mark, snapshot.value.generation) != (self._mark, self._generation):
            async with self._advancing:
                if self._mark != asked_after:
                    snapshot = await self._read(_changes(self._mark.position))
                index = await self._advance(snapshot)
        index.advance_clock(snapshot.now_ms)
        self._revision += snapshot.value.weights != self._weights
        self._weights, self._is_quiet = snapshot.value.weights, revision == self._revision
        return index, self._weights

    async def _advance(self, snapshot: Snapshot[_Changes]) -> Index:
        if self._index is not None and snapshot.value.generation == self._generation:
            entries: _Entries = {}
            if mark := await self._collect(entries, self._mark, snapshot):
                self._index.update(entries)
                self._revision += bool(entries)
                self._mark = mark
                return self._index
        # This is the first recall, or the views were rebuilt, or the log has lost what the index followed.
        self._index = None
        self._revision += 1
        while True:
            index, entries = await self._scan(snapshot.mark.position), {}
            following = await self._read(_changes(snapshot.mark.position))
            if following.value.generation == snapshot.value.generation and (
                mark := await self._collect(entries, snapshot.mark, following)
            ):
                break
            snapshot = following
        index.update(entries)
        self._index, self._mark, self._generation = index, mark, snapshot.value.generation
        return index

    async def _scan(self, through_position: int) -> Index:
        """The memories stored up to a position. A scan is not atomic: collect the later changes after it."""
        new_rows = NewRows(through_position)
        async for found in self._store.scan(("HSCAN", self._store.prefix + keys.ENTRIES), "COUNT", _SCANNED):
            for memory_id, entry in reads.pairs(found):
                new_rows.add(memory_id.decode(), entry)
        index = Index()
        await anyio.to_thread.run_sync(index.append, new_rows)
        return index

    async def _collect(self, entries: _Entries, since: Mark, snapshot: Snapshot[_Changes]) -> Mark | None:
        """Add what changed after `since`, and say how far that reaches; None if the log lacks `since`."""
        while snapshot.mark != since:
            changes = snapshot.value.changed
            changed = [change.member.decode() for change in changes]
            packed = reads.fields(keys.ENTRIES, changed, bytes)
            is_held, fetched = (await self._read(together(holds(since), packed))).value
            if not is_held:
                return None
            entries.update(zip(changed, fetched, strict=True))
            if len(changed) < limits.PAGE_ROWS:
                break
            snapshot = await self._read(_changes(int(changes[-1].score)))
        return snapshot.mark
