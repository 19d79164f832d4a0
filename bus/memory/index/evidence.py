"""Whether a memory bears on a query at all. A score cannot say, since it only compares one reply's items."""

from math import log

import numpy as np

from acmi_bus.bus.memory.index.arrays import Floats, Ints

# A reply whose evidence is slight holds only a few items, and none below this share of the bar.
SLIGHT_ITEMS, NEGLIGIBLE_SHARE = 3, 0.25
# What comes unasked interrupts, so it must clear the bar with room to spare.
COMPELLING_SHARE = 1.12

_USUAL_WORDS = 20
_LENGTH_DOUBT = 0.6
_BAR_FOR_ONE = 0.37
_BAR_WITHOUT_MEANING = 0.25  # added, since words then count double
_BAR_GROWTH = 0.055
_BAR_GROWS_TO = 10_000  # so that a memory which holds all of a query always clears it
_SLIGHT_SHARE, _SLIGHT_SHARE_IF_UNKNOWN = 0.5, 0.9


def evidence(share: Floats, words: Ints, likeness: Floats, trust: float) -> Floats:
    """From the share of the query that each memory holds, its length, and its likeness of meaning.

    A long text holds part of any query by chance. As far as meaning cannot be trusted, words count double.
    """
    excess = np.log(np.maximum(words, _USUAL_WORDS) / _USUAL_WORDS)
    held = np.minimum(1, share) ** (1 + _LENGTH_DOUBT * excess)
    return np.asarray((2 - trust) * held + likeness)


def bar(memories: int, trust: float) -> float:
    """The evidence of a strong match. Among more memories, the best coincidence is a better one."""
    growth = _BAR_GROWTH * log(max(1, min(memories, _BAR_GROWS_TO)))
    return _BAR_FOR_ONE + growth + _BAR_WITHOUT_MEANING * (1 - trust)


def slight_share(known: float, trust: float) -> float:
    """The share of the bar below which a reply is cut short, given how much of the query any memory holds.

    It is low, since a right answer in other words than the query's has little more. Words alone are too poor
    a judge to leave anything out.
    """
    return trust * max(_SLIGHT_SHARE, _SLIGHT_SHARE_IF_UNKNOWN - known)
