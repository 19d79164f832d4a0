"""The inverted index: sorted 64-bit integers of term, row and detail, so a term's rows are one slice."""

from collections.abc import Sequence

import numpy as np

from acmi_bus.bus.memory.index.arrays import Ints
from acmi_bus.bus.memory.index.entry import DETAIL_BITS

ROW_BITS = 23
MAX_ROWS = 1 << ROW_BITS
_TERM_SHIFT = ROW_BITS + DETAIL_BITS
_DETAIL_MASK = (1 << DETAIL_BITS) - 1
_PACKED_TERM = np.dtype([("low", "<u4"), ("high", "u1")])
_STRIDE = 65_536
# New postings wait in a small array, so that a write does not move the large one.
_RECENT_LIMIT = 32_768


class Postings:
    def __init__(self) -> None:
        self._settled: Ints = np.empty(0, np.int64)
        self._recent: Ints = np.empty(0, np.int64)

    def add(self, packed_terms: bytearray, rows: Ints, counts: Ints) -> None:
        """Index rows above all earlier ones; `counts` says how many of the packed terms each row has."""
        packed = np.frombuffer(packed_terms, _PACKED_TERM)
        added = np.repeat(rows << DETAIL_BITS, counts)
        for start in range(0, len(added), _STRIDE):  # in pieces, to keep the temporary arrays small
            piece = packed[start : start + _STRIDE]
            terms = piece["low"] | piece["high"].astype(np.int64) << 32
            added[start : start + _STRIDE] |= terms >> DETAIL_BITS << _TERM_SHIFT | terms & _DETAIL_MASK
        added.sort()
        self._recent = _merged(self._recent, added)
        if len(self._recent) > _RECENT_LIMIT:
            self._settled, self._recent = _merged(self._settled, self._recent), np.empty(0, np.int64)

    def of(self, terms: Sequence[int]) -> list[TermPostings | None]:
        """For each term its postings, or None if no row holds it."""
        bounds = np.array([[term << _TERM_SHIFT, (term + 1 << _TERM_SHIFT) - 1] for term in terms], np.int64)
        spans = (part.searchsorted(bounds).tolist() for part in (self._settled, self._recent))
        found: list[TermPostings | None] = []
        for (first, last), (first_recent, last_recent) in zip(*spans, strict=True):
            packed = self._settled[first:last]
            if first_recent < last_recent:
                packed = np.concatenate((packed, self._recent[first_recent:last_recent]))
            found.append(TermPostings(packed) if len(packed) else None)
        return found


class TermPostings:
    """The rows that hold one term, ascending."""

    def __init__(self, packed: Ints) -> None:
        self._packed = packed
        self.rows = packed >> DETAIL_BITS
        self.rows &= MAX_ROWS - 1

    def details(self, rows: Ints) -> Ints:
        """The term's detail bits in each of the rows, or -1 where it is absent."""
        return details([self], rows)[:, 0]

    def at_or_after(self, rows: Ints) -> Ints:
        """For each row its own posting if it has one, and otherwise some other."""
        return self._packed.take(self.rows.searchsorted(rows), mode="clip")


def details(terms: Sequence[TermPostings], rows: Ints) -> Ints:
    """A line for each row, with each term's detail bits there, or -1 where it is absent."""
    nearest = np.array([term.at_or_after(rows) for term in terms], np.int64).reshape(len(terms), len(rows)).T
    found = nearest >> DETAIL_BITS & MAX_ROWS - 1 == rows[:, None]
    return np.where(found, nearest & _DETAIL_MASK, -1)


def _merged(first: Ints, second: Ints) -> Ints:
    return np.insert(first, first.searchsorted(second), second) if len(first) else second
