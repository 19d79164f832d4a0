"""Whether a memory bears on a query at all. A score cannot say, since it only compares one reply's items.

Evidence is given as a share of the bar, which is what a strong match needs.
"""

from math import log

import numpy as np

from acmi_bus.bus.memory.index.arrays import Floats

# A memory that is shown unasked interrupts the agent, so it needs more than a strong match.
COMPELLING_SHARE = 1.12
# A reply whose best item has less than this share of the bar is cut to a few. Above it, the answer is often
# far down, and a cut would find less than plain BM25 does.
SLIGHT_SHARE, SLIGHT_ITEMS = 0.6, 3
NEGLIGIBLE_SHARE = 0.3  # a slight reply holds no item below this

USUAL_WORDS = 20
_POWER_GROWTH = 0.4
# In rare words. Holding one word of a short query proves little, and a long prompt has many to hit by chance.
_SHORT_QUERY, _LONG_QUERY = 3, 8
_LIKENESS_WORTH = 1.25
_BAR_FOR_ONE = 0.53
_BAR_WITHOUT_MEANING = 0.25  # added, since words then count double
_BAR_GROWTH = 0.08
_BAR_GROWS_TO = 10_000
_WHOLE = 0.999  # a memory that holds all of the query is always compelling


def share_power(words: Floats) -> Floats:
    """A long text holds part of any query by chance, so its share is raised to this power."""
    return np.asarray(1 + _POWER_GROWTH * np.log(np.maximum(words, USUAL_WORDS) / USUAL_WORDS))


def evidence(
    share: Floats, power: Floats, likeness: Floats, *, asked: float, memories: int, trust: float
) -> Floats:
    """From the share of the query that each memory holds, and its likeness in meaning.

    `asked` is the query's size in rare words. Words count double where `trust` in meaning is 0.
    """
    # Among more memories, the best coincidence is a better one.
    bar = _BAR_FOR_ONE + _BAR_GROWTH * log(min(memories, _BAR_GROWS_TO)) + _BAR_WITHOUT_MEANING * (1 - trust)
    size = min(max(asked, _SHORT_QUERY), _LONG_QUERY) / _SHORT_QUERY
    found = np.minimum(1, share) ** power * ((2 - trust) * size / bar) + likeness * (_LIKENESS_WORTH / bar)
    return np.asarray(np.maximum(found, (share > _WHOLE) * COMPELLING_SHARE))
