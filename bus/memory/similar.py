"""The memories that a new one resembles, found without the index, which a process that only stores lacks.

The rows under its signs are read in the store's own round trip.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from acmi_bus.bus.core import Engine
from acmi_bus.bus.core.caller import Caller
from acmi_bus.bus.core.indexes import last_rows_under
from acmi_bus.bus.memory import keys, records, statements
from acmi_bus.bus.memory.rivals import are_rivals
from acmi_bus.bus.memory.signatures import (
    LEAST_OVERLAP,
    MOST_SIGNS,
    candidate_in,
    likeness_rows,
    signature_of,
)
from acmi_bus.bus.memory.statements import Statement
from acmi_bus.bus.memory.storing import MAX_LEAD, ReadAlong
from acmi_bus.bus.redis import each
from acmi_bus.schemas.errors import BusError
from acmi_bus.schemas.memory import SimilarMemory, WrittenMemory

_PER_SIGN = 4
_SHOWN, _SHOWN_CHARACTERS = 3, 300


def _likeness(new: Statement, old: Statement) -> float:
    """Above 1 for what may be a rival, and 0 for what has too little in common."""
    overlap = statements.overlap(new, old)
    if statements.replaces(new, old):
        return 1 + overlap
    shares_one_word = len({*new.words}.intersection(old.words)) == 1
    return 0 if overlap < (1 if shares_one_word else LEAST_OVERLAP) else overlap


class RecentStores:
    """This process's latest stores, which the views may lack. To wait for them would double their time."""

    def __init__(self, engine: Engine) -> None:
        self._store = engine.store
        self.rows: dict[str, list[tuple[int, str]]] = {}  # by sign, each with its position
        # Since `unbroken_after` the log has had nothing but these stores, so no such memory has changed.
        self.memories: dict[str, Mapping[str, Any]] = {}
        self.unbroken_after = 0
        # The last store's position, and the count of Redis's failures: a failover can reuse a position.
        self._last = 0, 0

    def add(self, memory: WrittenMemory) -> None:
        position, failures = memory["position"], self._store.failures
        if self._last != (position - 1, failures):
            self.memories.clear()
            self.unbroken_after = position - 1
        self._last = position, failures
        kept = {**memory, "content": memory["content"][: statements.READ_CHARACTERS]}
        self.memories[memory["id"]] = kept | {"provenance": {}, "metadata": {}}
        for sign, row in likeness_rows(kept).items():
            self.rows[sign] = [(position, row), *self.rows.pop(sign, ())][:_PER_SIGN]
        for held, most in ((self.memories, MAX_LEAD), (self.rows, MAX_LEAD * MOST_SIGNS)):
            while len(held) > most:
                del held[next(iter(held))]


class SimilarSearch:
    """For one store: make it before the write, and give it the result."""

    def __init__(self, engine: Engine, caller: Caller, content: str) -> None:
        self._views, self._caller = engine.views, caller
        self._statement = statements.read(content)
        self._signature = signature_of(content)
        self._recent = engine.shared(RecentStores)
        signs = self._signature.sought
        self.rows = ReadAlong(each([last_rows_under(keys.LIKENESS, sign, _PER_SIGN) for sign in signs]))

    async def with_similar(self, memory: WrittenMemory) -> WrittenMemory:
        try:
            found = await self._resembling(memory)
        except BusError:  # the write has succeeded all the same
            return memory
        seen = [old for old in found if self._caller.sees(old.get("project"))]
        scored = [(_likeness(self._statement, statements.read(old["content"])), old) for old in seen]
        scored.sort(key=lambda pair: (pair[0], pair[1]["position"]), reverse=True)
        if similar := [_outline(old, memory) for likeness, old in scored[:_SHOWN] if likeness]:
            memory["similar"] = similar
        return memory

    async def _resembling(self, memory: WrittenMemory) -> list[Mapping[str, Any]]:
        recent, listed = self._recent, self.rows.value
        if listed is None or "reinforced" in memory:
            return await self._visible(self._candidates(await self._views.get(self.rows.read), memory))
        latest = [
            [row for position, row in recent.rows.get(sign, ()) if position > self.rows.as_of] + rows
            for sign, rows in zip(self._signature.sought, listed, strict=True)
        ]
        recent.add(memory)
        if not (wanted := self._candidates(latest, memory)):
            return []
        known = [recent.memories[each] for each in wanted if each in recent.memories]
        others = [each for each in wanted if each not in recent.memories]
        return known + await self._visible(others, fresh=self.rows.as_of < recent.unbroken_after)

    async def _visible(self, memory_ids: Sequence[str], *, fresh: bool = True) -> list[Mapping[str, Any]]:
        found = await self._views.get(records.read_all(memory_ids), fresh=fresh)
        return [*records.visible(found, self._views.now_ms())]

    def _candidates(self, by_sign: Sequence[Sequence[str]], memory: WrittenMemory) -> list[str]:
        """From the rows under each sign, the newest first."""
        found = {candidate_in(row, self._signature) for rows in by_sign for row in rows[:_PER_SIGN]}
        return sorted(filter(None, found - {memory["id"]}))


def _outline(old: Mapping[str, Any], new: WrittenMemory) -> SimilarMemory:
    content = old["content"]
    shown = content if len(content) <= _SHOWN_CHARACTERS else f"{content[:_SHOWN_CHARACTERS]}…"
    outline: SimilarMemory = {"id": old["id"], "content": shown}
    if old["context"]:
        outline["context"] = old["context"]
    if are_rivals(new, old):
        outline["rival"] = True
    return outline
