"""The rules of the work queue: which item comes next, and what it may depend on."""

import asyncio
import difflib
import heapq
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from graphlib import CycleError, TopologicalSorter
from itertools import chain
from typing import NamedTuple

from acmi_bus.bus.coordination.claims import resources
from acmi_bus.bus.coordination.claims.holdings import EXPIRIES, subject_of
from acmi_bus.bus.coordination.claims.lapses import Lapses
from acmi_bus.bus.coordination.claims.results import Candidate
from acmi_bus.bus.coordination.work.items import (
    DEPENDENTS,
    READY,
    WAITING,
    WAITING_BY_PRIORITY,
    Item,
    document_keys,
    read_item,
    read_items,
)
from acmi_bus.bus.coordination.work.statuses import PRIORITIES
from acmi_bus.bus.core import Capability, Change, Condition, Engine, Part
from acmi_bus.bus.core.indexes import IndexRow, first_number, padded, rows_between, rows_under
from acmi_bus.bus.legacy.adoption import Adoption, document_state
from acmi_bus.bus.mail.notices import Notices
from acmi_bus.bus.redis import Read, each, reads, together
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.coordination import DEPENDENCIES, WorkFellDue
from acmi_bus.schemas.errors import InvalidArgument, TooLarge, quoted

DUE_TIMES = each(map(first_number, (EXPIRIES, WAITING)))  # nothing announces these, so a waiter must look

# One object, so that concurrent callers share its reply. A sample for each would block Redis.
_SOME_IDS = reads.names("SRANDMEMBER", ids.list_key("work"), limits.PAGE_ROWS).or_else(())
_UNKNOWN, _NONE = -1, len(PRIORITIES)  # as priorities: before every item's, and after
_CANDIDATES = 4
_PROMOTED_PER_WRITE = 500
_MAX_ANCESTORS = 100_000
_SHOWN_CYCLE = 12


def _dependencies_subject(work_id: str) -> str:
    return f"what {work_id} depends on"


def _dependents_subject(work_id: str) -> str:
    return f"what depends on {work_id}"


def checked_dependencies(depends_on: Sequence[str]) -> list[str]:
    if isinstance(depends_on, str | Mapping) or not isinstance(depends_on, Collection):
        raise InvalidArgument("must be a list of work ids", field="depends_on")
    if len(depends_on) > DEPENDENCIES:
        raise TooLarge(
            f"names over {DEPENDENCIES:,} items; group them under a few others", field="depends_on"
        )
    names = [
        name.removeprefix(resources.WORK)
        if isinstance(name, str)
        else str(name)
        if type(name) is int
        else name
        for name in depends_on
    ]
    return sorted({ids.segment(name, "depends_on") for name in names})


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


class Pick(NamedTuple):
    work_id: str
    item: Item
    still_ready: Condition


def _choices(engine: Engine) -> dict[object, str]:
    """The item that each caller in this process is about to claim, so that the others choose another."""
    return {}


def readiness_subjects(work_id: str, item: Item) -> list[str]:
    """While none of these moves, a ready item stays ready."""
    documents = [key for name in (work_id, *item.depends_on) for key in document_keys(name)]
    return [subject_of(resources.WORK + work_id), _dependencies_subject(work_id), *documents]


def most_urgent(lanes: Sequence[Sequence[IndexRow]], count: int) -> dict[str, int]:
    """The first items of these rows of READY, in the queue's order, each with its priority."""
    places = sorted((row.split("\t")[3], row.last) for row in chain(*lanes))
    return {work_id: int(place[0]) for place, work_id in places[:count]}


def _is_any_due(times: Sequence[int | None], now_ms: int) -> bool:
    return any(at is not None and at <= now_ms for at in times)


def _due(now_ms: int, count: int) -> Read[list[IndexRow]]:
    """The items whose wait is over, most urgent first."""
    return each(
        rows_between(WAITING_BY_PRIORITY, f"{priority}\t", f"{priority}\t{padded(now_ms + 1)}", count)
        for priority in PRIORITIES
    ).then(lambda found: [*chain(*found)][:count])


class WorkQueue(Capability):
    _adoption = Part(Adoption)
    _lapses = Part(Lapses)
    _notices = Part(Notices)

    @contextmanager
    def turn(self) -> Iterator[object]:
        choices, turn = self._engine.shared(_choices), object()
        choices[turn] = ""
        try:
            yield turn
        finally:
            del choices[turn]

    async def pick(
        self,
        turn: object,
        agent: str,
        projects: Sequence[str],
        tag: str,
        only: Callable[[Candidate], bool] | None,
    ) -> Pick | None:
        """The most urgent item, and of those the oldest, that is ready for this agent.

        Very many waits may end together, so they are logged only until none is left that is more urgent.
        """
        choices = self._engine.shared(_choices)
        owners, still_due = {"", agent, self._caller.group or ""}, _UNKNOWN
        while True:
            count = limits.PAGE_ROWS if only else min(_CANDIDATES + len(choices), limits.PAGE_ROWS)
            lanes = each(rows_under(READY, f"{o}\t{p}\t{tag}", count) for o in owners for p in projects)
            snapshot = await self._read(together(DUE_TIMES, lanes))
            soonest, found = snapshot.value
            priorities = most_urgent(found, count)
            ready = await self.passing(only, [*priorities])
            best = priorities[ready[0]] if ready else _NONE
            if still_due < best and _is_any_due(soonest, snapshot.now_ms):
                await self._lapses.log_all()
                still_due = await self._promote_most_urgent(snapshot.now_ms)
                continue
            if not ready:
                return None
            choices[turn] = ""
            taken = set(choices.values())
            work_id = choices[turn] = next((name for name in ready if name not in taken), ready[0])
            item, documents = await self._get(
                together(read_item(work_id), each(map(document_state, document_keys(work_id))))
            )
            # Once what another program wrote is adopted, the item may not be ready after all.
            if not (any(state.is_foreign for state in documents) and await self._adopt(work_id)):
                return Pick(work_id, item, snapshot.unchanged(*readiness_subjects(work_id, item)))

    async def passing(self, test: Callable[[Candidate], bool] | None, work_ids: list[str]) -> list[str]:
        if test is None:
            return work_ids
        found = zip(work_ids, await self._get(read_items(work_ids), fresh=False), strict=True)
        return [name for name, item in found if test(item.candidate(name))]

    async def settle(self) -> None:
        """Log the lapses and the ends of waits that have fallen due, so that the indexes are right."""
        snapshot = await self._read(DUE_TIMES)
        if not self._caller.read_only and _is_any_due(snapshot.value, snapshot.now_ms):
            await self._lapses.log_all()
            await self.promote_due()

    async def promote_due(self) -> None:
        snapshot = await self._read(first_number(WAITING))
        if _is_any_due([snapshot.value], snapshot.now_ms):
            while await self._promote_most_urgent(snapshot.now_ms) != _NONE:
                pass

    async def _promote_most_urgent(self, now_ms: int) -> int:
        """Log the ends of some waits. Returns the priority of the most urgent item that is still due."""

        async def decide() -> Change:
            snapshot = await self._read(_due(now_ms, _PROMOTED_PER_WRITE))
            due = [row.last for row in snapshot.value]
            subject = "the items that wait for a time"
            return Change(
                [WorkFellDue(ids=due)] if due else [],
                [snapshot.unchanged(subject)],
                [subject],
                essential=True,
            )

        if await self._notices.write(decide) and (left := await self._get(_due(now_ms, 1))):
            return left[0].number
        return _NONE

    async def without_cycle(self, work_id: str, depends_on: Sequence[str]) -> Change:
        """The conditions under which these dependencies close no cycle.

        Its subjects are single items, so that creators do not hold each other up, and so that a batch
        can create an item after the ones that it depends on.
        """
        touches = [_dependencies_subject(work_id), *map(_dependents_subject, depends_on)]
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
        return Change([], [snapshot.unchanged(*map(_dependencies_subject, needed_by))], touches)

    async def unknown(self, work_ids: Sequence[str]) -> list[str]:
        """Those that do not exist. One that only another program has written is adopted."""
        found = await self._get(read_items(work_ids))
        absent = [name for name, item in zip(work_ids, found, strict=True) if not item.exists]
        adopted = await asyncio.gather(*map(self._adopt, absent))
        return [name for name, events in zip(absent, adopted, strict=True) if not events]

    async def misspelt(self, work_id: str) -> str:
        """What to say of an id that no item has."""
        names = await self._get(_SOME_IDS, fresh=False)
        nearest = names and await asyncio.to_thread(
            difflib.get_close_matches, work_id, set(names) - {work_id}, 1
        )
        return f"there is no work item {quoted(work_id)}" + (
            f"; did you mean {nearest[0]!r}?" if nearest else ""
        )

    async def _adopt(self, work_id: str) -> int:
        # Signals first, or a finished item would be ready for a moment.
        return sum([await self._adoption.document(key) for key in reversed(document_keys(work_id))])


def _cycle(work_id: str, needed_by: dict[str, str]) -> str:
    path = [work_id, needed_by[work_id]]
    while path[-1] != work_id:
        path.append(needed_by[path[-1]])
    return _shown(path)


def _shown(path: Sequence[str]) -> str:
    shown = list(map(quoted, reversed(path)))
    return " needs ".join(shown if len(shown) <= _SHOWN_CYCLE else [*shown[:_SHOWN_CYCLE], "..."])
