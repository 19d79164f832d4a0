"""From scored rows to a reply: their order, and which of them fit a limit and a token budget."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from acmi_bus.bus.memory.index.arrays import Floats, Ints, Mask, best
from acmi_bus.bus.memory.index.entry import context_hash
from acmi_bus.bus.memory.index.index import Index


@dataclass(frozen=True)
class Hit:
    memory_id: str
    tokens: int
    components: dict[str, float]
    strong: bool = True


@dataclass(frozen=True)
class Ranked:
    rows: Ints
    components: dict[str, Floats]
    exhaustive: bool  # no row was left out for want of room on the shortlist

    def ordered(self, index: Index, context: str | None) -> Ranked:
        """The context's own rows first, then by score, then the newest."""
        scores = np.sum(list(self.components.values()), axis=0)
        foreign = (index["context"][self.rows] != context_hash(context)) & (context is not None)
        order = np.lexsort((-self.rows, -scores, foreign))
        components = {name: values[order] for name, values in self.components.items()}
        return Ranked(self.rows[order], components, self.exhaustive)


def fill(
    index: Index, rank: Callable[[Mask | None], Ranked], limit: int, token_budget: int | None
) -> list[Hit]:
    """Take the best rows that fit. When a shortlist runs out, rank again among the rows that still could."""
    hits: list[Hit] = []
    taken: list[int] = []
    remaining = float("inf") if token_budget is None else token_budget
    among = None
    while True:
        ranked = rank(among)
        places: list[int] = []
        for place, tokens in enumerate(index["tokens"][ranked.rows].tolist()):
            if len(hits) + len(places) == limit:
                break
            if tokens <= remaining:
                places.append(place)
                remaining -= tokens
        rows = ranked.rows[places]
        taken += rows.tolist()
        columns = {
            name: (values[places].astype(float).round(4) + 0.0).tolist()
            for name, values in ranked.components.items()
        }
        for number, row in enumerate(rows.tolist()):
            components = {name: column[number] for name, column in columns.items()}
            hits.append(Hit(index.ids[row], int(index["tokens"][row]), components))
        stuck = among is not None and not places
        if len(hits) == limit or token_budget is None or not remaining or ranked.exhaustive or stuck:
            return hits
        among = index["tokens"] <= remaining
        among[taken] = False


def working_set(
    index: Index,
    admitted: Mask,
    context: str | None,
    weights: Mapping[str, float],
    limit: int,
    token_budget: int | None,
) -> list[Hit]:
    """The most present memories, for when there is no query."""
    activation, inhibition = index.standing(slice(None))
    # The floor keeps memories whose activation has run out, ordered by confidence and then by age.
    presence = (activation + 1e-6) * (1 - inhibition) * (1 + weights["confidence"] * index["confidence"])
    presence *= admitted
    own = index["context"] == context_hash(context)

    def rank(among: Mask | None) -> Ranked:
        scores = presence if among is None else presence * among
        rows = np.union1d(best(scores * own, 2 * limit), best(scores, 2 * limit))
        return Ranked(rows, {"activation": presence[rows]}, len(rows) < 2 * limit).ordered(index, context)

    return fill(index, rank, limit, token_budget)
