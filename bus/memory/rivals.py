"""Between two statements of one fact, the newer comes first and the older is marked. Neither is retired."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from acmi_bus.bus.memory import statements
from acmi_bus.bus.memory.records import Record, imported_from
from acmi_bus.bus.memory.spelling import same_context

_JUDGED = 20  # at most so many of a reply are compared, each with so many newer ones under a sign


def are_rivals(new: Mapping[str, Any], old: Mapping[str, Any]) -> bool:
    """Of two records or memories. Each project and each context may have its own value for a subject."""
    for label in ("context", "project"):
        if new.get(label) and old.get(label) and not same_context(new[label], old[label]):
            return False
    # The order in which points were imported says nothing of their age.
    if imported_from(old) and imported_from(new):
        return False
    return statements.replaces(statements.read(new["content"]), statements.read(old["content"]))


def outdated(newest_first: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """The id of each that has a newer rival, with that one's. Only those whose `signs` meet are read."""
    found: dict[str, str] = {}
    newer: dict[str, list[Mapping[str, Any]]] = {}
    for old in newest_first:
        about, against = old["signs"]
        candidates = (new for sign in about if sign in newer for new in newer[sign][:_JUDGED])
        if rival := next((new for new in candidates if are_rivals(new, old)), None):
            found[old["id"]] = rival["id"]
        for sign in against:
            newer.setdefault(sign, []).append(old)
    return found


def newer_first(ranked: Sequence[str], known: Mapping[str, Record]) -> dict[str, dict[str, str]]:
    """The ids in their new order, each with the fields that mark it. Any of `known` may join them."""
    spare = [memory_id for memory_id in known if memory_id not in ranked]
    judged = [known[memory_id] for memory_id in [*ranked[:_JUDGED], *spare]]
    newer = outdated(sorted((record for record in judged if "retired" not in record), key=_age, reverse=True))
    if not newer:
        return {memory_id: {} for memory_id in ranked}
    order: list[str] = []
    for memory_id in ranked:
        line = [memory_id]
        while line[0] in newer:
            line.insert(0, newer[line[0]])
        order += line
    return {memory_id: {"outdatedBy": newer[memory_id]} if memory_id in newer else {} for memory_id in order}


def _age(record: Record) -> tuple[int, int]:
    return record.get("restated_ms", record["created_ms"]), record["position"]
