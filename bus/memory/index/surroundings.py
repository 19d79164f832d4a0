"""The memories written around a candidate, which in a log or a conversation say what it is about."""

import numpy as np

from acmi_bus.bus.memory.index.activation import HOUR_MS
from acmi_bus.bus.memory.index.arrays import Floats, Ints, Mask
from acmi_bus.bus.memory.index.index import Index

NEAR = 2
PASSAGE = 6
_SAME_SITTING_MS = 6 * HOUR_MS


class Surroundings:
    """The candidates that some seeds lead to, each with the `width` rows on either side of it."""

    def __init__(self, index: Index, seeds: Ints, admitted: Mask, width: int) -> None:
        reach = NEAR + width
        strips = index.runs.around(seeds, reach)
        created_ms = index["created_ms"][strips]
        strips *= admitted[strips] & (np.abs(created_ms - created_ms[reach]) <= _SAME_SITTING_MS)
        rows, places = np.unique(strips[width:-width], return_index=True)
        self.rows, places = rows[rows > 0], places[rows > 0]
        # `seen` holds the candidates and all rows around them. `supplied` takes a value for each of those.
        self.seen, cells = np.unique(strips, return_inverse=True)
        self._cells = cells.ravel()[places + len(seeds) * np.arange(2 * width + 1)[:, None]]
        self._width = width
        self.own: Ints = self._cells[width]
        self.before: Ints = self._cells[width - 1]

    def supplied(self, values: Floats, reach: int) -> Floats:
        """How much more the best row within `reach` has than the candidate itself."""
        within = self._cells[self._width - reach : self._width + reach + 1]
        return np.asarray(values.take(within, axis=0).max(axis=0) - values.take(self.own, axis=0))
