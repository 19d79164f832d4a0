"""The work queue: which item comes next, and when one that waits for a time is ready again."""

import asyncio
import difflib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

from acmi_bus.bus.coordination.claims import resources
from acmi_bus.bus.coordination.claims.holdings import EXPIRIES, subject_of
from acmi_bus.bus.coordination.claims.lapses import Lapses
from acmi_bus.bus.coordination.claims.results import Candidate
from acmi_bus.bus.coordination.work.dependencies import dependencies_subject
from acmi_bus.bus.coordination.work.items import (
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
from acmi_bus.schemas.coordination import WorkFellDue
from acmi_bus.schemas.errors import quoted

DUE_TIMES = each(map(first_number, (EXPIRIES, WAITING)))  # no wake-up comes at these times

# One object, so that concurrent callers share its reply. A sample for each would block Redis.
_SOME_IDS = reads.names("SRANDMEMBER", ids.list_key("work"), limits.PAGE_ROWS).or_else(())
_UNKNOWN, _NONE = -1, len(PRIORITIES)  # as priorities: before every item's, and after
_CANDIDATES = 4
_PROMOTED_PER_WRITE = 500


class Pick(NamedTuple):
    work_id: str
    item: Item
    still_ready: Condition


def _choices(engine: Engine) -> dict[object, str]:
    return {}  # by turn: the item that its caller is about to claim


def readiness_subjects(work_id: str, item: Item) -> list[str]:
    """While none of these moves, a ready item stays ready."""
    documents = [key for name in (work_id, *item.depends_on) for key in document_keys(name)]
    return [subject_of(resources.WORK + work_id), dependencies_subject(work_id), *documents]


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
        """While it lasts, other callers in this process pass over the item that `pick` gave this one."""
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
