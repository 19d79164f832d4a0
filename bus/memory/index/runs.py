"""Runs: the memories that one author wrote in one context, in order.

In a conversation or a work log, a memory's neighbours say what it is about. In a list of unrelated facts
they say nothing, and trusting them costs recall. So each run is measured: do adjacent memories share more
words than distant ones? And is it a conversation, in which many of them ask something?
"""

import numpy as np
from numpy.typing import NDArray

from acmi_bus.bus.memory.index.arrays import Floats, Ints, Mask, grown

_DISTANT_STEPS = 12
# A run counts as wholly cohesive when adjacent memories overlap this much more than distant ones.
_FULL_LIFT = 0.1
_STANDARD_ERRORS = 2.0
_ENOUGH_PAIRS = 20
_UNMEASURED_COHESION = 0.15
# The share of memories that ask something: notes stay below the first, and conversations pass the second.
_ASKING_SHARES = (0.08, 0.2)

# For all rows: the two halves of their word sketches, and whether they ask anything.
type Features = tuple[NDArray[np.uint64], NDArray[np.uint64], Mask]


class Runs:
    def __init__(self) -> None:
        self._size = 1
        self._previous: Ints = np.zeros(1, np.int64)
        self._next: Ints = np.zeros(1, np.int64)
        self._run_of: Ints = np.zeros(1, np.int64)
        self._numbers: dict[int, int] = {}
        self._last: list[int] = [0]
        # For each run: pairs measured, and the sums of distant overlap, gain, squared gain and questions.
        self._sums: Floats = np.zeros((1, 5))
        self._traits: Floats = np.zeros((1, 3), np.float32)

    def extend(self, runs: NDArray[np.uint64], features: Features) -> None:
        """Add the next rows, given the run of each."""
        first, self._size = self._size, self._size + len(runs)
        numbers = [self._numbers.setdefault(run, len(self._numbers) + 1) for run in runs.tolist()]
        self._last += [0] * (len(self._numbers) + 1 - len(self._last))
        previous = []
        for row, number in enumerate(numbers, first):
            previous.append(self._last[number])
            self._last[number] = row
        columns = self._previous, self._next, self._run_of
        self._previous, self._next, self._run_of = (grown(column, self._size) for column in columns)
        rows = np.arange(first, self._size)
        self._run_of[rows] = numbers
        self._previous[rows] = previous
        self._next[self._previous[rows]] = rows
        self._next[0] = 0
        self._measure(rows, features)

    def remove(self, row: int, features: Features) -> None:
        """Leave the runs as if the row had never been, which is how a new process will find them."""
        affected = self.around(np.array([row]), _DISTANT_STEPS)[_DISTANT_STEPS:, 0]
        self._measure(affected, features, sign=-1)
        before, after = self._previous[row], self._next[row]
        self._next[before], self._previous[after] = after, before
        self._next[0] = self._previous[0] = 0
        if not after:
            self._last[self._run_of[row]] = int(before)
        self._measure(affected[1:], features)

    def around(self, rows: Ints, reach: int) -> Ints:
        """A column for each row: the `reach` rows before it, itself, and the `reach` after; 0 past an end."""
        strips = np.empty((2 * reach + 1, len(rows)), np.int64)
        strips[reach] = rows
        for step in range(1, reach + 1):
            strips[reach - step] = self._previous[strips[reach - step + 1]]
            strips[reach + step] = self._next[strips[reach + step - 1]]
        return strips

    def traits(self, rows: Ints) -> Floats:
        """Of each row's run, from 0 to 1: its measured and its assumed cohesion, and how conversational."""
        return self._traits.take(self._run_of[rows], axis=0).T

    def any_conversation(self) -> bool:
        return bool(np.count_nonzero(self._traits[:, 2]))

    def _measure(self, rows: Ints, features: Features, sign: int = 1) -> None:
        self._sums, self._traits = grown(self._sums, len(self._last)), grown(self._traits, len(self._last))
        changed = np.flatnonzero(np.bincount(self._run_of[rows]))
        distant = rows
        for _ in range(_DISTANT_STEPS):
            distant = self._previous[distant]
        if distant.any():
            rows, distant = rows[distant > 0], distant[distant > 0]
            far = _overlap(features[:2], rows, distant)
            gain = _overlap(features[:2], rows, self._previous[rows]) - far
            measures = np.array((np.ones(len(rows)), far, gain, gain**2, features[2][rows]))
            np.add.at(self._sums, self._run_of[rows], sign * measures.T)
        self._traits[changed] = _traits(self._sums[changed]).T


def _traits(sums: Floats) -> Floats:
    pairs, distant, gain, squares, questions = sums.T
    count, measured = np.maximum(pairs, 1), pairs >= _ENOUGH_PAIRS
    error = np.sqrt(np.maximum(0, squares - gain**2 / count))
    lift = (gain - _STANDARD_ERRORS * error) / (distant + 1e-6)
    proven = np.minimum(1, np.maximum(0, lift / _FULL_LIFT)) * measured
    conversation = proven * np.interp(questions / count, _ASKING_SHARES, (0, 1))
    return np.array((proven, np.where(measured, proven, _UNMEASURED_COHESION), conversation))


def _overlap(sketches: tuple[NDArray[np.uint64], ...], first: Ints, second: Ints) -> Floats:
    shared = sum(np.bitwise_count(half[first] & half[second]) for half in sketches)
    either = sum(np.bitwise_count(half[first] | half[second]) for half in sketches)
    return np.asarray(shared / np.maximum(either, 1))
