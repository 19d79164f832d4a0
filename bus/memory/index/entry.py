"""A memory as the index needs it: a fixed header and its hashed terms, packed once when it is written.

A process that starts to recall then copies bytes into arrays and analyses no text. Packing needs no numpy.
"""

import re
import struct
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from hashlib import blake2b
from itertools import chain
from typing import Any

from acmi_bus.bus.memory.index.activation import HALF_LIFE_MS, Standing
from acmi_bus.bus.memory.index.tokenizer import CACHED_CHUNK_CHARS, chunk_terms, is_word
from acmi_bus.bus.state.search.words import folded

LINK_SLOTS = 4
HEADER_FIELDS = (
    ("position", "q"),
    ("created_ms", "q"),
    ("at_ms", "q"),
    ("run", "Q"),
    ("context", "Q"),
    ("project", "Q"),
    ("sketch_low", "Q"),
    ("sketch_high", "Q"),
    ("name", "I"),
    *((f"link_{slot}", "I") for slot in range(LINK_SLOTS)),
    ("half_life_ms", "f"),
    ("activation", "f"),
    ("inhibition", "f"),
    ("confidence", "f"),
    ("tokens", "I"),
    ("length", "I"),
    ("asks", "?"),
    ("live", "?"),
)
HEADER = struct.Struct("<" + "".join(code for _, code in HEADER_FIELDS))

# A packed term is 35 bits of hash, two flags, and its count less one. At that width a query word is
# mistaken for another about once in 100,000 searches of a vocabulary of 300,000.
TERM_BYTES = 5
DETAIL_BITS = 5
IN_LABEL = 0b10000
IN_QUESTION = 0b01000
COUNT_MASK = 0b00111
_HASH_BITS = 8 * TERM_BYTES - DETAIL_BITS
# The lowest bit of a hash tells words from markers, so that only words count towards length.
_WORD_BIT = 1

_LABEL = re.compile(r"\s*(?:\[([^\]\n]{1,40})\]|((?:[^\s:]{1,40} ){0,2}[^\s:]{1,40})(?::\s|：))")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[。？\n])")


@lru_cache(maxsize=4_000)
def term_hash(term: str) -> int:
    return _digest(term) >> (64 - _HASH_BITS) & ~_WORD_BIT | is_word(term)


@lru_cache(maxsize=256)
def context_hash(context: str | None) -> int:
    return 0 if context is None else _digest(folded(context))


def pack(record: Mapping[str, Any], tokens: int) -> bytes:
    """From a memory's `Record`. Those of one author and first context form a run."""
    packed_terms, length, sketch, asks = _analysed(record["content"])
    run = f"{record['author']}\n{folded(record.get('first_context', record['context']) or '')}"
    targets = [_name(target) for target in record.get("links", ())[-LINK_SLOTS:]]
    standing = Standing(*record["standing"])
    header = HEADER.pack(
        record["position"],
        record["created_ms"],
        standing.at_ms,
        _digest(run),
        context_hash(record["context"]),
        context_hash(record.get("project")),
        sketch & (1 << 64) - 1,
        sketch >> 64,
        _name(record["id"]),
        *targets,
        *[0] * (LINK_SLOTS - len(targets)),
        HALF_LIFE_MS[record["memory_class"]],
        standing.activation,
        standing.inhibition,
        record["confidence"],
        tokens,
        length,
        asks,
        "retired" not in record,
    )
    return header + packed_terms


@lru_cache(maxsize=8)  # a batch of links or feedback packs the same memory again and again
def _analysed(content: str) -> tuple[bytes, int, int, bool]:
    """The packed terms, the count of words, a 128-bit sketch of them, and whether the text asks anything."""
    counts = Counter(_hashes(content))
    label = _LABEL.match(content)
    labelled = set(_hashes(label[1] or label[2])) if label else set()
    asked = _asked(content)
    words = [term for term in counts if term & _WORD_BIT]
    sketch = sum({1 << (term >> 1 & 127) for term in words if term not in labelled})
    packed = []
    for term, count in counts.items():
        details = IN_LABEL * (term in labelled) | IN_QUESTION * (term in asked) | min(count - 1, COUNT_MASK)
        packed.append((term << DETAIL_BITS | details).to_bytes(TERM_BYTES, "little"))
    return b"".join(packed), sum(map(counts.__getitem__, words)), sketch, bool(asked)


def _asked(content: str) -> set[int]:
    if "?" not in content and "？" not in content:
        return set()
    questions = [text for text in _SENTENCE_END.split(content) if text.rstrip().endswith(("?", "？"))]
    return set(_hashes(" ".join(questions)))


def _hashes(text: str) -> chain[int]:
    return chain.from_iterable(
        _cached_chunk_hashes(chunk) if len(chunk) <= CACHED_CHUNK_CHARS else _chunk_hashes(chunk)
        for chunk in text.split()
    )


def _chunk_hashes(chunk: str) -> tuple[int, ...]:
    return tuple(map(term_hash, chunk_terms(chunk)))


_cached_chunk_hashes = lru_cache(maxsize=20_000)(_chunk_hashes)


def _name(memory_id: str) -> int:
    return _digest(memory_id) >> 32 or 1


def _digest(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest())
