"""Whether a memory bears on a query at all. A score cannot say, since it only compares one reply's items."""

from math import log

import numpy as np

from acmi_bus.bus.memory.index.arrays import Floats, Ints

# A reply with no item above the first share of the bar holds only a few, and none below the second share.
SLIGHT_SHARE, NEGLIGIBLE_SHARE = 0.8, 0.3
SLIGHT_ITEMS = 3

_LIKENESS_WORTH = 1.25
_USUAL_WORDS = 20
_BAR_FOR_ONE = 0.59
_BAR_GROWTH = 0.0375
_BAR_GROWS_TO = 10_000  # so that a memory which holds all of a query always clears it


def evidence(share: Floats, words: Ints, likeness: Floats, trust: float) -> Floats:
    """From the share of the query that each memory holds, its length, and its likeness of meaning.

    A long text holds part of any query by chance. As far as meaning cannot be trusted, words count double.
    """
    held = np.minimum(1, share) ** (1 + np.log(np.maximum(words, _USUAL_WORDS) / _USUAL_WORDS))
    return np.asarray((2 - trust) * held + _LIKENESS_WORTH * likeness)


def bar(memories: int) -> float:
    """The evidence of a strong match. Among more memories, the best coincidence is a better one."""
    return _BAR_FOR_ONE + _BAR_GROWTH * log(max(1, min(memories, _BAR_GROWS_TO)))
