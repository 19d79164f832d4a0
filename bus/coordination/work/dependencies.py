"""What a work item may depend on: valid ids, and no cycle."""

import heapq
from collections.abc import Collection, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

from acmi_bus.bus.coordination.claims import resources
from acmi_bus.bus.coordination.work.items import DEPENDENTS, read_items
from acmi_bus.bus.core import Capability, Change
from acmi_bus.bus.redis import reads
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.coordination import DEPENDENCIES
from acmi_bus.schemas.errors import InvalidArgument, TooLarge, quoted

_MAX_ANCESTORS = 100_000
_SHOWN_CYCLE = 12


def dependencies_subject(work_id: str) -> str:
    return f"what {work_id} depends on"


def _dependents_subject(work_id: str) -> str:
    return f"what depends on {work_id}"


def checked_id(given: Any, field: str) -> str:
    """A whole number will do, since plans often number their items."""
    return ids.segment(str(given) if type(given) is int else given, field)


def checked_dependencies(depends_on: Sequence[str]) -> list[str]:
    if isinstance(depends_on, str | Mapping) or not isinstance(depends_on, Collection):
        raise InvalidArgument("must be a list of work ids", field="depends_on")
    if len(depends_on) > DEPENDENCIES:
        raise TooLarge(
            f"names over {DEPENDENCIES:,} items; group them under a few others", field="depends_on"
        )
    names = (name.removeprefix(resources.WORK) if isinstance(name, str) else name for name in depends_on)
    return sorted({checked_id(name, "depends_on") for name in names})


def in_dependency_order(needs: Mapping[str, Sequence[str]]) -> list[str]:
    """In the order given, as far as the dependencies among them allow."""
    sorter = TopologicalSorter(
        {name: [other for other in needed if other in needs] for name, needed in needs.items()}
    )
    try:
        sorter.prepare()
    except CycleError as error:
        raise InvalidArgument(
            f"make a cycle: {_shown(error.args[1])}; drop one link", field="items"
        ) from None
    names, ready, order = list(needs), list[int](), list[str]()
    places = {name: place for place, name in enumerate(names)}
    while sorter.is_active():
        for name in sorter.get_ready():
            heapq.heappush(ready, places[name])
        order.append(names[heapq.heappop(ready)])
        sorter.done(order[-1])
    return order


class Dependencies(Capability):
    async def without_cycle(self, work_id: str, depends_on: Sequence[str]) -> Change:
        """The conditions under which these dependencies close no cycle.

        Its subjects are single items, so that creators do not hold each other up, and so that a batch
        can create an item after the ones that it depends on.
        """
        touches = [dependencies_subject(work_id), *map(_dependents_subject, depends_on)]
        if not depends_on:
            return Change([], touches=touches)
        snapshot = await self._read(reads.test("HEXISTS", DEPENDENTS.key, work_id))
        if not snapshot.value and work_id not in depends_on:
            return Change([], [snapshot.unchanged(_dependents_subject(work_id))], touches)
        needed_by = dict.fromkeys(depends_on, work_id)
        frontier = list(depends_on)
        while frontier and work_id not in needed_by:
            some, frontier = frontier[: limits.PAGE_ROWS], frontier[limits.PAGE_ROWS :]
            for name, item in zip(some, await self._get(read_items(some)), strict=True):
                unseen = [other for other in item.depends_on if other not in needed_by]
                needed_by |= dict.fromkeys(unseen, name)
                frontier += unseen
            if len(needed_by) > _MAX_ANCESTORS:
                raise TooLarge(
                    f"leads to over {_MAX_ANCESTORS:,} items; drop finished ones", field="depends_on"
                )
        if work_id in needed_by:
            raise InvalidArgument(
                f"would make a cycle: {_cycle(work_id, needed_by)}; drop one link", field="depends_on"
            )
        return Change([], [snapshot.unchanged(*map(dependencies_subject, needed_by))], touches)


def _cycle(work_id: str, needed_by: dict[str, str]) -> str:
    path = [work_id, needed_by[work_id]]
    while path[-1] != work_id:
        path.append(needed_by[path[-1]])
    return _shown(path)


def _shown(path: Sequence[str]) -> str:
    shown = list(map(quoted, reversed(path)))
    return " needs ".join(shown if len(shown) <= _SHOWN_CYCLE else [*shown[:_SHOWN_CYCLE], "..."])
