"""The memories that a new one resembles, found without the index, which a process that only stores lacks.

Each memory is listed under a few signs: those of its statement, and pairs of the words whose hashes are
lowest. Texts with most words in common are likely to share a sign. A row also has a sketch of the memory's
words, so a store that resembles nothing reads no record, and takes no extra round trip.
"""

from collections.abc import Iterable
from functools import lru_cache
from itertools import chain, combinations
from typing import NamedTuple
from zlib import crc32

from acmi_bus.bus.core import Engine
from acmi_bus.bus.core.caller import Caller
from acmi_bus.bus.core.indexes import last_rows_under
from acmi_bus.bus.memory import keys, records, statements
from acmi_bus.bus.memory.records import Record
from acmi_bus.bus.memory.rivals import are_rivals
from acmi_bus.bus.memory.statements import Signs, Statement
from acmi_bus.bus.memory.storing import ReadAlong
from acmi_bus.bus.redis import each
from acmi_bus.schemas.errors import BusError
from acmi_bus.schemas.memory import SimilarMemory, WrittenMemory

_LISTED_WORDS, _SOUGHT_WORDS = 3, 4
_SKETCH_BITS = 128
_SIGNS = 6  # at most, that one memory is listed under
_PER_SIGN = 4
_SHOWN, _SHOWN_CHARACTERS = 3, 300
_LEAST_OVERLAP = 0.5
_RECENT = 200  # as many as a writer may be ahead of the views
_SUBJECT = "="  # starts a statement's sign, under which few words in common are enough


class Profile(NamedTuple):
    signs: Signs
    listed: frozenset[str]  # the signs that it is listed under
    sought: frozenset[str]  # those that a store of it looks under
    sketch: int


def profile_of(content: str) -> Profile:
    return _profile(content[: statements.READ_CHARACTERS])


@lru_cache(maxsize=_RECENT)  # a store needs it, and then the view
def _profile(text: str) -> Profile:
    statement = statements.read(text)
    signs = statements.signs_of(statement)
    hashes = sorted([crc32(word.encode()) for word in statement.words])

    def names(of_statement: list[str], count: int) -> frozenset[str]:
        pairs = [f"{(one * 31 + other) & 0xFFFFFFFF:x}" for one, other in combinations(hashes[:count], 2)]
        return frozenset(pairs + [_SUBJECT + sign for sign in of_statement])

    sketch = sum({1 << word % _SKETCH_BITS for word in hashes})
    return Profile(signs, names(signs.about, _LISTED_WORDS), names(signs.against, _SOUGHT_WORDS), sketch)


def likeness_rows(record: Record) -> list[str]:
    _, listed, _, sketch = profile_of(record["content"])
    return [f"{sign}\t{record['position']:09x}\t{sketch:x}\t{record['id']}" for sign in listed]


def _likeness(new: Statement, old: Statement) -> float:
    """Above 1 for what may be a rival, and 0 for what has too little in common."""
    overlap = statements.overlap(new, old)
    if statements.replaces(new, old):
        return 1 + overlap
    shares_one_word = len({*new.words}.intersection(old.words)) == 1
    return 0 if overlap < (1 if shares_one_word else _LEAST_OVERLAP) else overlap


class RecentStores(dict[str, list[tuple[int, str]]]):
    """By sign, the sketches and ids of this process's stores that the views may lack.

    Waiting for the views to hold them would double the time of a store.
    """

    def __init__(self, engine: Engine) -> None:
        super().__init__()

    def add(self, profile: Profile, memory_id: str) -> None:
        for sign in profile.listed:
            self[sign] = [(profile.sketch, memory_id), *self.pop(sign, ())][:_PER_SIGN]
        while len(self) > _RECENT * _SIGNS:
            del self[next(iter(self))]


class Lookout:
    """For one store: make it before the write, and give it the result."""

    def __init__(self, engine: Engine, caller: Caller, content: str) -> None:
        self._views, self._caller = engine.views, caller
        self._statement = statements.read(content)
        self._profile = profile_of(content)
        self._recent = engine.shared(RecentStores)
        if not engine.views.owes_writes:
            self._recent.clear()
        signs = self._profile.sought
        self.rows = ReadAlong(each(last_rows_under(keys.LIKENESS, sign, _PER_SIGN) for sign in signs))

    async def with_similar(self, memory: WrittenMemory) -> WrittenMemory:
        try:
            rows = self.rows.value if self.rows.value is not None else await self._views.get(self.rows.read)
            memory_ids = sorted(self._candidates(chain(*rows)) - {memory["id"]})
            self._recent.add(self._profile, memory["id"])
            if not memory_ids:
                return memory
            found = records.visible(await self._views.get(records.read_all(memory_ids)), self._views.now_ms())
        except BusError:  # the write has succeeded all the same
            return memory
        seen = [old for old in found if self._caller.sees(old.get("project"))]
        scored = [(_likeness(self._statement, statements.read(old["content"])), old) for old in seen]
        scored.sort(key=lambda pair: (pair[0], pair[1]["position"]), reverse=True)
        if similar := [_outline(old, memory) for likeness, old in scored[:_SHOWN] if likeness]:
            memory["similar"] = similar
        return memory

    def _candidates(self, rows: Iterable[str]) -> set[str]:
        _, _, sought, own = self._profile
        listed = [
            (sign, int(sketch, 16), name) for sign, _, sketch, name in (row.split("\t") for row in rows)
        ]
        listed += [(sign, *other) for sign in sought for other in self._recent.get(sign, ())]
        return {
            memory_id
            for sign, sketch, memory_id in listed
            if sign.startswith(_SUBJECT) or _may_be_like(own, sketch)
        }


def _may_be_like(sketch: int, other: int) -> bool:
    return (sketch & other).bit_count() >= _LEAST_OVERLAP * min(sketch.bit_count(), other.bit_count())


def _outline(old: Record, new: WrittenMemory) -> SimilarMemory:
    content = old["content"]
    shown = content if len(content) <= _SHOWN_CHARACTERS else f"{content[:_SHOWN_CHARACTERS]}…"
    outline: SimilarMemory = {"id": old["id"], "content": shown}
    if old["context"]:
        outline["context"] = old["context"]
    if are_rivals(new, old):
        outline["rival"] = True
    return outline
