"""How a memory is listed, so that a later store finds those that it resembles.

Each memory is listed under a few signs: those of its statement, and pairs of the words whose hashes are
lowest. Texts with most words in common are likely to share a sign. A row also has a sketch of the memory's
words, so a store that resembles nothing reads no record.
"""

from binascii import a2b_base64, b2a_base64
from collections.abc import Mapping
from functools import lru_cache
from itertools import combinations
from typing import Any, NamedTuple
from zlib import crc32

from acmi_bus.bus.memory import statements
from acmi_bus.bus.memory.statements import Signs
from acmi_bus.bus.memory.storing import MAX_LEAD

MOST_SIGNS = 6  # that one memory is listed under
LEAST_OVERLAP = 0.5

_LISTED_WORDS, _SOUGHT_WORDS = 3, 4
_SKETCH_BITS = 128
_SUBJECT = "="  # starts a statement's sign, under which few words in common are enough


class Signature(NamedTuple):
    signs: Signs
    listed: frozenset[str]  # the signs that it is listed under
    sought: frozenset[str]  # those that a store of it looks under
    sketch: int


def signature_of(content: str) -> Signature:
    return _signature(content[: statements.READ_CHARACTERS])


@lru_cache(maxsize=MAX_LEAD)  # a store needs it, and then the view
def _signature(text: str) -> Signature:
    statement = statements.read(text)
    signs = statements.signs_of(statement)
    hashes = sorted(map(crc32, map(str.encode, statement.words)))
    listed = _names(signs.about, hashes[:_LISTED_WORDS])
    sought = _names(signs.against, hashes[:_SOUGHT_WORDS])
    return Signature(signs, listed, sought, sum({1 << word % _SKETCH_BITS for word in hashes}))


def _names(of_statement: list[str], hashes: list[int]) -> frozenset[str]:
    pairs = [f"{(one * 31 + other) & 0xFFFFFFFF:x}" for one, other in combinations(hashes, 2)]
    return frozenset(pairs + [_SUBJECT + sign for sign in of_statement])


def likeness_rows(memory: Mapping[str, Any]) -> dict[str, str]:
    """Of a record or a written memory, by sign. Under one sign, they sort by age."""
    _, listed, _, sketch = signature_of(memory["content"])
    rest = f"\t{memory['position']:09x}\t{_as_text(sketch)}\t{memory['id']}"
    return {sign: sign + rest for sign in listed}


def _as_text(sketch: int) -> str:
    """With this a row fits one of the allocator's sizes, 64 bytes. In hex it would take the next, 80."""
    return b2a_base64(sketch.to_bytes(_SKETCH_BITS // 8), newline=False).decode().removesuffix("==")


def _as_sketch(text: str) -> int:
    return int.from_bytes(a2b_base64(text + "=="))


def candidate_in(row: str, signature: Signature) -> str | None:
    """The id in a row, if that memory may resemble the one with this signature."""
    sign, _, text, memory_id = row.split("\t")
    own, other = signature.sketch, _as_sketch(text)
    is_like = (own & other).bit_count() >= LEAST_OVERLAP * min(own.bit_count(), other.bit_count())
    return memory_id if is_like or sign.startswith(_SUBJECT) else None
