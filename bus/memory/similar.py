"""The memories that a new one resembles, found without the index, which a process that only stores lacks.

Each memory is listed under a few signs: its subject, and pairs of the words whose hashes are lowest. Texts
with most words in common are likely to share a sign, and others are not, so a store reads few records.
"""

import asyncio
from collections import deque
from collections.abc import Coroutine, Sequence
from functools import lru_cache
from itertools import chain, combinations
from typing import Any, NamedTuple
from zlib import crc32

from acmi_bus.bus.core import Capability, Engine
from acmi_bus.bus.core.indexes import last_rows_under
from acmi_bus.bus.memory import keys, records, statements
from acmi_bus.bus.memory.records import Record
from acmi_bus.bus.memory.rivals import are_rivals
from acmi_bus.bus.memory.statements import Statement
from acmi_bus.bus.memory.storing import Proposal
from acmi_bus.bus.redis import each
from acmi_bus.schemas.errors import BusError
from acmi_bus.schemas.memory import SimilarMemory, WrittenMemory

_LISTED_WORDS, _SOUGHT_WORDS = 3, 4
_PER_SIGN = 4
_SHOWN, _SHOWN_CHARACTERS = 3, 300
_LEAST_OVERLAP = 0.5
_RECENT = 200  # as many as a writer may be ahead of the views


def _signs(statement: Statement, count: int) -> list[str]:
    lowest = sorted(statement.words, key=_hash)[:count]
    named = [statement.frame, *map("\n".join, combinations(lowest, 2))]
    return [f"{crc32(name.encode()):x}" for name in named if name]


@lru_cache(maxsize=10_000)
def _hash(word: str) -> int:
    return crc32(word.encode())


def likeness_rows(record: Record) -> list[str]:
    signs = _signs(statements.read(record["content"]), _LISTED_WORDS)
    return [f"{sign}\t{record['position']:09x}\t{record['id']}" for sign in signs]


def _likeness(new: Statement, old: Statement) -> float:
    """Above 1 for what may be a rival, and 0 for what has too little in common."""
    overlap = statements.overlap(new, old)
    if statements.replaces(new, old):
        return 1 + overlap
    shares_one_word = len({*new.words}.intersection(old.words)) == 1
    return 0 if overlap < (1 if shares_one_word else _LEAST_OVERLAP) else overlap


class _Recent(NamedTuple):
    signs: list[str]
    memory_id: str
    statement: Statement


class RecentStores(deque[_Recent]):
    """This process's own. Waiting for the views to hold them would double the time of a store."""

    def __init__(self, engine: Engine) -> None:
        super().__init__(maxlen=_RECENT)


class Similar(Capability):
    async def named_with(
        self, proposal: Proposal, storing: Coroutine[Any, Any, list[WrittenMemory]]
    ) -> WrittenMemory:
        """What `storing` returns, with its `similar`. They are looked for while Redis syncs the write."""
        statement, recent = statements.read(proposal.fields["content"]), self._engine.shared(RecentStores)
        if not (is_ahead := self._engine.views.owes_writes):
            recent.clear()
        looking = asyncio.create_task(self._candidates(statement, list(recent), fresh=not is_ahead))
        try:
            (memory,) = await storing
            recent.append(_Recent(_signs(statement, _LISTED_WORDS), memory["id"], statement))
            candidates = [memory_id for memory_id in await looking if memory_id != memory["id"]]
        finally:
            looking.cancel()
        if similar := await self._current(candidates, memory):
            memory["similar"] = similar
        return memory

    async def _candidates(self, new: Statement, recent: Sequence[_Recent], *, fresh: bool) -> list[str]:
        """The likest first."""
        signs = set(_signs(new, _SOUGHT_WORDS))
        found = {own.memory_id: own.statement for own in recent if not signs.isdisjoint(own.signs)}
        listed = each(last_rows_under(keys.LIKENESS, sign, _PER_SIGN) for sign in signs)
        try:
            memory_ids = {row.last for row in chain(*await self._get(listed, fresh=fresh))}
            stored = await self._get(records.read_all(list(memory_ids)), fresh=False)
        except BusError:  # the write may have succeeded all the same
            return []
        found |= {record["id"]: statements.read(record["content"]) for record in stored if record}
        scores = {memory_id: _likeness(new, old) for memory_id, old in found.items()}
        return sorted(filter(scores.get, scores), key=lambda memory_id: (-scores[memory_id], memory_id))

    async def _current(self, memory_ids: Sequence[str], new: WrittenMemory) -> list[SimilarMemory]:
        try:
            found = await self._get(records.read_all(memory_ids))
        except BusError:
            return []
        current = records.visible(found, self._engine.views.now_ms())
        return [_outline(old, new) for old in current if self._caller.sees(old.get("project"))][:_SHOWN]


def _outline(old: Record, new: WrittenMemory) -> SimilarMemory:
    content = old["content"]
    shown = content if len(content) <= _SHOWN_CHARACTERS else f"{content[:_SHOWN_CHARACTERS]}…"
    outline: SimilarMemory = {"id": old["id"], "content": shown}
    if old["context"]:
        outline["context"] = old["context"]
    if are_rivals(new, old):
        outline["rival"] = True
    return outline
