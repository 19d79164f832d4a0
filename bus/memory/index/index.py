"""One process's index of all memories: a column for each header field, postings, and runs.

A memory is a row, and rows are in the order of the log. Row 0 is no memory: it stands for "none".
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from acmi_bus.bus.memory.index.activation import HIDING_INHIBITION, INHIBITION_HALF_LIFE_MS
from acmi_bus.bus.memory.index.arrays import Floats, Ints, Mask, grown
from acmi_bus.bus.memory.index.entry import HEADER, HEADER_FIELDS, TERM_BYTES, context_hash
from acmi_bus.bus.memory.index.evidence import share_power
from acmi_bus.bus.memory.index.postings import MAX_ROWS, Postings
from acmi_bus.bus.memory.index.runs import Features, Runs
from acmi_bus.bus.memory.periods import Period
from acmi_bus.schemas.errors import TooLarge

_HEADER_TYPE = np.dtype([(name, "<" + code) for name, code in HEADER_FIELDS])
# Decay is slow, so the columns that depend on the clock are recomputed for all rows only this often.
_STALE_AFTER_MS = 60_000
_KEPT_MASKS = 8


class NewRows:
    """Entries on their way into an index, in any order, held in two buffers and not as an object each."""

    def __init__(self, through_position: int = 2**63) -> None:
        self.counts: dict[str, int] = {}  # of each memory's terms
        self.headers = bytearray()
        self.terms = bytearray()
        self._through_position = through_position

    def add(self, memory_id: str, packed: bytes) -> None:
        """A repeat is ignored, as is a memory stored after `through_position`."""
        if memory_id not in self.counts and int.from_bytes(packed[:8], "little") <= self._through_position:
            self.counts[memory_id] = (len(packed) - HEADER.size) // TERM_BYTES
            self.headers += packed[: HEADER.size]
            self.terms += packed[HEADER.size :]


class Index:
    def __init__(self) -> None:
        self.ids: list[str] = [""]
        self.rows: dict[str, int] = {}
        self.postings = Postings()
        self.runs = Runs()
        self.now_ms = 0
        self._columns: dict[str, NDArray[Any]] = {name: np.zeros(1, code) for name, code in HEADER_FIELDS}
        self._columns |= {name: np.zeros(1, np.float32) for name in ("prior", "share_power")}
        self._columns["visible"] = np.zeros(1, bool)
        self._filled = self._columns  # the same, without their spare rows
        self._admitted: dict[tuple[Any, ...], Mask] = {}  # by their bounds, until a row changes
        self._columns["half_life_ms"][0] = 1
        self._refreshed_ms = 0
        self._total_length = 0

    def __getitem__(self, column: str) -> NDArray[Any]:
        return self._filled[column]

    @property
    def mean_length(self) -> float:
        return self._total_length / max(1, len(self.rows))

    def update(self, entries: Mapping[str, bytes | None]) -> None:
        """Take in the current packed entries of some memories; None stands for a deleted one."""
        new_rows = NewRows()
        for memory_id, entry in entries.items():
            header = HEADER.unpack_from(entry) if entry and memory_id in self.rows else None
            if (row := self.rows.get(memory_id)) is not None:
                if header and header[0] == self["position"][row]:
                    self._change(row, header)
                    continue
                self._remove(row)  # it was deleted, and its id may since have been used again
            if entry:
                new_rows.add(memory_id, entry)
        self.append(new_rows)

    def advance_clock(self, now_ms: int) -> None:
        self.now_ms = now_ms
        if abs(now_ms - self._refreshed_ms) > _STALE_AFTER_MS:
            self._refreshed_ms = now_ms
            self._refresh(slice(None))

    def standing(self, rows: Ints | slice) -> tuple[Floats, Floats]:
        """Activation and inhibition now: `Standing.at` for many rows."""
        elapsed_ms = np.minimum(0, self["at_ms"][rows] - self.now_ms).astype(np.float32)
        activation = self["activation"][rows] * np.exp2(elapsed_ms / self["half_life_ms"][rows])
        return activation, self["inhibition"][rows] * np.exp2(elapsed_ms / INHIBITION_HALF_LIFE_MS)

    def inside(
        self, context: str | None, strict: bool, project: str | None = None, period: Period | None = None
    ) -> Mask:
        """The rows within these bounds, hidden or not. No context means all or, if strict, the unscoped."""
        inside = np.ones(len(self.ids), bool)
        if context is not None or strict:
            inside &= (self["context"] == context_hash(context)) | (not strict and self["context"] == 0)
        if project is not None:
            inside &= (self["project"] == context_hash(project)) | (self["project"] == 0)
        if period is not None:
            inside &= (self["created_ms"] >= period.since_ms) & (self["created_ms"] <= period.until_ms)
        return inside

    def admitted(
        self, context: str | None, strict: bool, project: str | None = None, period: Period | None = None
    ) -> Mask:
        """Those of them that a read may return."""
        bounds = context, strict, project, period
        if (admitted := self._admitted.get(bounds)) is None:
            admitted = self["visible"] & self.inside(*bounds)
            admitted.flags.writeable = False
            if len(self._admitted) == _KEPT_MASKS:
                self._admitted.clear()
            self._admitted[bounds] = admitted
        return admitted

    def append(self, new_rows: NewRows) -> None:
        """Add memories that were all stored after those already here."""
        if not new_rows.counts:
            return
        ids = list(new_rows.counts)
        first, size = len(self.ids), len(self.ids) + len(ids)
        if size > MAX_ROWS:
            raise TooLarge(f"recall indexes at most {MAX_ROWS - 1:,} memories; delete some")
        headers = np.frombuffer(new_rows.headers, _HEADER_TYPE)
        order = np.argsort(headers["position"], kind="stable")
        self._columns = {name: grown(column, size) for name, column in self._columns.items()}
        self._filled = {name: column[:size] for name, column in self._columns.items()}
        for name, _ in HEADER_FIELDS:
            self._columns[name][first:size] = headers[name][order]
        self["share_power"][first:] = share_power(self["length"][first:])
        self._total_length += int(headers["length"].sum())
        self.ids += map(ids.__getitem__, order.tolist())
        self.rows.update(zip(self.ids[first:], range(first, size), strict=True))
        rows = np.empty_like(order)
        rows[order] = np.arange(first, size)
        self.postings.add(new_rows.terms, rows, np.fromiter(new_rows.counts.values(), np.int64))
        self.runs.extend(self["run"][first:], self._features())
        self._refresh(slice(first, size))

    def _change(self, row: int, header: tuple[Any, ...]) -> None:
        for (name, _), value in zip(HEADER_FIELDS, header, strict=True):
            self._columns[name][row] = value
        self._refresh(slice(row, row + 1))

    def _remove(self, row: int) -> None:
        del self.rows[self.ids[row]]
        self.ids[row] = ""
        self._total_length -= int(self["length"][row])
        self["live"][row] = self["visible"][row] = False
        self._admitted.clear()
        self.runs.remove(row, self._features())

    def _features(self) -> Features:
        return self["sketch_low"], self["sketch_high"], self["asks"]

    def _refresh(self, rows: slice) -> None:
        self._admitted.clear()
        activation, inhibition = self.standing(rows)
        self["visible"][rows] = self["live"][rows] & (inhibition <= HIDING_INHIBITION)
        # A rough guess at what ranking will make of the row, so that among thousands of equal matches
        # the short, active and trusted ones reach the shortlist.
        brevity = (self["length"][rows] + np.float32(20)) ** np.float32(-0.25)
        self["prior"][rows] = brevity * (3 + activation + self["confidence"][rows]) * (1 - inhibition)
