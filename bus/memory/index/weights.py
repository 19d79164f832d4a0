"""The ranking's learned weights: one multiplier for each component of a score."""

from collections.abc import Mapping, Sequence

COMPONENTS = ("lexical", "semantic", "neighbors", "links", "structure", "activation", "confidence")
DEFAULT_WEIGHTS = dict.fromkeys(COMPONENTS, 1.0)
MIN_WEIGHT = 0.25
MAX_WEIGHT = 3.0

_LEARNING_RATE = 0.25
_MAX_STEP = 0.05
_ROUNDING_ERROR = 1e-9


def contrasts(results: Sequence[Mapping[str, float]]) -> list[dict[str, float]]:
    """What set each result of a reply apart from the others, by component, as a share of the best score."""
    table = [[result.get(name, 0.0) for name in COMPONENTS] for result in results]
    scale, rivals = max(map(sum, table)) or 1.0, max(1, len(table) - 1)
    totals = list(map(sum, zip(*table, strict=True)))
    found = []
    for row in table:
        differences = {
            name: difference
            for name, own, total in zip(COMPONENTS, row, totals, strict=True)
            if abs(difference := own - (total - own) / rivals) > _ROUNDING_ERROR
        }
        # Moving every weight alike changes no order, and would only push them all to a bound.
        mean = sum(differences.values()) / max(2, len(differences))
        found.append({name: round((value - mean) / scale, 4) for name, value in differences.items()})
    return found


def learn(weights: Mapping[str, float], evidence: Mapping[str, float], useful: bool) -> dict[str, float]:
    """Trust more what favoured a useful result, and less what favoured a useless one."""
    learned = dict(weights)
    for name in COMPONENTS:
        step = _LEARNING_RATE * evidence.get(name, 0.0) * (1 if useful else -1)
        moved = weights[name] + max(-_MAX_STEP, min(_MAX_STEP, step))
        learned[name] = round(max(MIN_WEIGHT, min(MAX_WEIGHT, moved)), 6)
    return learned
