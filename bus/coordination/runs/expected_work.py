"""Whether an agent that finds nothing to take may yet be given an item, with nobody stepping in."""

from collections.abc import Callable
from itertools import chain

from acmi_bus.bus.coordination.claims import resources
from acmi_bus.bus.coordination.claims.holdings import read_holdings
from acmi_bus.bus.coordination.claims.results import Candidate
from acmi_bus.bus.coordination.work.items import BOARD, DEPENDENTS, READY, WAITING, Item, lanes_of, read_items
from acmi_bus.bus.coordination.work.queue import WorkQueue, most_urgent
from acmi_bus.bus.core import Capability, Part
from acmi_bus.bus.core.chunks import slices
from acmi_bus.bus.core.indexes import rows_between, rows_under
from acmi_bus.bus.redis import each, together
from acmi_bus.schemas import limits
from acmi_bus.schemas.coordination import BACKOFF_MS


class ExpectedWork(Capability):
    _queue = Part(WorkQueue)

    async def expects_work(self, ready_now: bool, only: Callable[[Candidate], bool] | None) -> bool:
        await self._queue.settle()
        lanes = lanes_of(self._caller.project)
        owners, count = ("", self._caller.named(None)), limits.PAGE_ROWS if only else 1

        def is_wanted(work_id: str, item: Item) -> bool:
            return self._is_for_caller(item) and (only is None or only(item.candidate(work_id)))

        # In one read, or an item could slip from one state to another between them.
        snapshot = await self._read(
            together(
                each(rows_under(READY, f"{owner}\t{lane}\t", count) for owner in owners for lane in lanes),
                rows_under(BOARD, "\tclaimed", limits.PAGE_ROWS),
                rows_between(WAITING, "", None, limits.PAGE_ROWS),
            )
        )
        ready_rows, claimed_rows, waiting_rows = snapshot.value
        ready = await self._queue.passing(only, [*most_urgent(ready_rows, count)])
        if ready or ready_now:
            return bool(ready)
        claimed = [row.last for row in claimed_rows]
        soon = [row.last for row in waiting_rows if row.number <= snapshot.now_ms + max(BACKOFF_MS)]
        items, claims = await self._get(
            together(
                each(map(read_items, (claimed, soon))), read_holdings([resources.WORK + n for n in claimed])
            )
        )
        found = dict(zip([*claimed, *soon], chain(*items), strict=True))
        if len(claims) < len(claimed) or any(
            item.state not in ("claimed", "waiting") for item in found.values()
        ):
            return True  # one has just moved on, so look again
        # A runner that a job has started must not wait for that job.
        claims = [claim for claim in claims if claim.fence != self._engine.settings.job]
        backing_off = [name for name in soon if found[name].failures]
        with_runners = [claim.resource.removeprefix(resources.WORK) for claim in claims if claim.job]
        if any(is_wanted(name, found[name]) for name in (*backing_off, *with_runners)):
            return True
        return await self._leads_to_own(
            [*backing_off, *(c.resource.removeprefix(resources.WORK) for c in claims)], is_wanted
        )

    def _is_for_caller(self, item: Item) -> bool:
        return self._caller.sees(item.project) and item.facts.get("owner") in (None, self._caller.agent)

    async def _leads_to_own(self, under_way: list[str], is_wanted: Callable[[str, Item], bool]) -> bool:
        """Whether one of the caller's items is blocked by these, directly or through others."""
        seen, frontier = set(under_way), list(under_way)
        while frontier and len(seen) < limits.SCANNED_ROWS:
            dependents = [
                n for n in await DEPENDENTS.read(self._engine.views, frontier.pop()) if n not in seen
            ]
            seen.update(dependents)
            for some in slices(dependents, limits.PAGE_ROWS):
                for name, item in zip(some, await self._get(read_items(some)), strict=True):
                    if item.state in ("blocked", "ready"):  # ready, if it has only just been unblocked
                        if is_wanted(name, item):
                            return True
                        frontier.append(name)
        return False
