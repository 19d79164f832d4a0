"""A query's likeness in meaning to an index's rows, on one scale whichever model made the vectors."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from acmi_bus.bus.memory.index.arrays import Floats, Ints, Mask
from acmi_bus.bus.memory.index.vectors import Vectors


class Calibration(NamedTuple):
    """How far a model's cosines can be trusted."""

    worth: float  # of a likeness of 1, where the best match by words is worth 1
    neighbor_share: float  # of that worth, for what a neighbour has more of it
    unrelated: float = 0.0  # the cosine of texts that have nothing in common
    english_only: bool = False


@dataclass(frozen=True, slots=True)
class Meaning:
    vectors: Vectors
    query: Floats
    calibration: Calibration

    def nearest(self, admitted: Mask, count: int) -> Ints:
        return self.vectors.nearest(self.query, admitted, count)

    def likeness(self, rows: Ints) -> Floats:
        """From 0 for an unrelated row to 1."""
        unrelated = self.calibration.unrelated
        return np.maximum(0, self.vectors.similarity(self.query, rows) - unrelated) / (1 - unrelated)
