"""Claims on work items: taking the next one from the queue."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Unpack

from acmi_bus.bus.coordination.claims import resources
from acmi_bus.bus.coordination.claims.claims import ResourceClaims, checked_ttl_ms, refusing
from acmi_bus.bus.coordination.claims.free_cache import KnownFree
from acmi_bus.bus.coordination.claims.holdings import (
    Holding,
    live_in,
    rival_subjects,
    subject_of,
    subjects_of,
)
from acmi_bus.bus.coordination.claims.results import (
    Candidate,
    Claim,
    already_held,
    granted_by,
    refused,
    replaced_in,
)
from acmi_bus.bus.coordination.work.board import STATES, Boards, explained
from acmi_bus.bus.coordination.work.briefs import Briefs
from acmi_bus.bus.coordination.work.items import lanes_of, read_item, word
from acmi_bus.bus.coordination.work.news import WorkNews
from acmi_bus.bus.coordination.work.queue import DUE_TIMES, Pick, WorkQueue, readiness_subjects
from acmi_bus.bus.coordination.work.statuses import FAILED, FINISHED
from acmi_bus.bus.core import Change, Handle, Part, WriteOptions
from acmi_bus.schemas import ids
from acmi_bus.schemas.coordination import CLAIM_SECONDS, ClaimAcquired
from acmi_bus.schemas.errors import InvalidArgument, quoted

_SHOWN_WAITING = 10
_NOT_FINISHED = STATES[:-2]


class Claims(ResourceClaims):
    """One holder at a time for a work item, a path or any name."""

    _due_times = DUE_TIMES
    _boards = Part(Boards)
    _briefs = Part(Briefs)
    _news = Part(WorkNews)
    _queue = Part(WorkQueue)

    async def next(
        self,
        *,
        agent: str | None = None,
        project: str | None = None,
        tag: str | None = None,
        ttl_s: float = CLAIM_SECONDS,
        wait_s: float = 0,
        only: Callable[[Candidate], bool] | None = None,
        **options: Unpack[WriteOptions],
    ) -> Claim:
        """Claim the most urgent ready item that has no other owner, the oldest among equals.

        It is of the caller's project or of none; with `project`, of just that one, or of any for "*".
        With `only`, it is the first that passes this test, of the first 1,000 that are ready.
        """
        agent, ttl_ms = self._caller.acting_as(agent), checked_ttl_ms(ttl_s)
        lanes = lanes_of(self._caller.project) if project is None else [ids.project(project) or ""]
        filters = lanes, "" if tag is None else word(ids.label(tag, "tag"))

        async def attempt() -> Claim:
            async def decide() -> Change[Pick | Claim]:
                if (pick := await self._queue.pick(turn, agent, *filters, only)) is None:
                    position = self._engine.views.mark.position
                    return refusing(Claim(False, reason="no work item is ready", position=position))
                resource = resources.WORK + pick.work_id
                event = ClaimAcquired(
                    resource=resource,
                    project=pick.item.project or self._project(project),
                    holder=agent,
                    ttl_ms=ttl_ms,
                    job=self._caller.job_of(agent),
                )
                return Change([event], [pick.still_ready], [subject_of(resource)], author=agent, result=pick)

            with self._queue.turn() as turn:
                receipt = await self._write(decide, ("next", agent, filters, ttl_ms), options)
            if isinstance(receipt.result, Claim):
                return receipt.result
            work_id = receipt.entries[0].data["resource"].removeprefix(resources.WORK)
            # The repeat of an idempotency key has picked nothing.
            item = receipt.result.item if receipt.result else await self._get(read_item(work_id))
            brief = await self._briefs.of(work_id, item)
            return replace(granted_by(receipt.entries[0]), item=brief, candidate=item.candidate(work_id))

        if claim := await self._waiting(attempt, agent, wait_s):
            return claim
        await self._news.announce()
        scope = self._caller if project is None else replace(self._caller, project=ids.project(project))
        board = await Boards(Handle(self._engine, scope)).page(_NOT_FINISHED, _SHOWN_WAITING)
        further = [f"and {more:,} more"] if (more := (board.total or 0) - len(board.rows[:3])) else []
        why = "; ".join([*map(explained, board.rows[:3]), *further]) or "none is unfinished"
        return replace(claim, reason=f"{claim.reason}: {why}", waiting=board.rows)

    async def acquire_paths(
        self,
        paths: Sequence[str],
        *,
        work_id: str | None = None,
        agent: str | None = None,
        project: str | None = None,
        ttl_s: float = CLAIM_SECONDS,
        takeover: bool = False,
        wait_s: float = 0,
        **options: Unpack[WriteOptions],
    ) -> Claim:
        """Claim all of these paths, or none. Any that the agent holds already stay as they are.

        With `takeover`, the agent's own claims on paths that overlap these are ended instead.

        With `work_id`, or `work:<id>` first in the list, they are renewed, and end, with the claim on that
        item, which is taken too if need be.
        Without it they belong to the item that the agent holds, if that is just one.
        """
        agent, project, ttl_ms = self._caller.acting_as(agent), self._project(project), checked_ttl_ms(ttl_s)
        if work_id is None and paths and resources.is_work(str(paths[0])):
            work_id, paths = resources.work_id(resources.normalised(paths[0])), paths[1:]
        wanted, job = resources.distinct_paths(paths), self._caller.job_of(agent)
        if work_id is None:
            held = [
                claim.resource
                for claim in (await self._search.held_by(agent)).value
                if resources.work_id(claim.resource)
            ]
            item = held[0] if len(held) == 1 else None
        else:
            item = resources.normalised(resources.WORK + work_id)
        warning = await self._check_claimable(item) if item and work_id else None
        names = [item, *wanted] if item else wanted

        async def decide() -> Change[Claim | Holding]:
            snapshots = await asyncio.gather(*(self._search.rivals(name, project) for name in names))
            changes, endings, first, term_ms = list[Change](), dict[str, Change](), None, ttl_ms
            for name, snapshot in zip(names, snapshots, strict=True):
                work = None if name == item or item is None else resources.work_id(item)
                event = ClaimAcquired(
                    resource=name, project=project, holder=agent, ttl_ms=term_ms, work=work, job=job
                )
                live = live_in(snapshot)
                if takeover and name != item:
                    live = [rival for rival in live if not rival.is_of(agent, job)]
                if own := next(
                    (c for c in live if c.is_of(agent, job) and resources.includes(c.resource, name)), None
                ):
                    changes.append(Change([], [own.still_held(snapshot)]))
                    first, term_ms = (own, own.ttl_ms) if name == names[0] else (first, term_ms)
                elif live:
                    return refusing(refused(event, live[0], snapshot))
                else:
                    endings |= {rival.name: rival.ending(snapshot) for rival in snapshot.value}
                    unrivalled = snapshot.unchanged(*rival_subjects(name, project))
                    changes.append(Change([event], [unrivalled], subjects_of(name, project), author=agent))
            return replace(Change.join([*endings.values(), *changes]), result=first)

        async def attempt() -> Claim:
            receipt = await self._write(decide, ("acquire", names, agent, project, ttl_ms, takeover), options)
            if isinstance(first := receipt.result, Claim):
                return first
            grants = (entry for entry in receipt.entries if entry.type == ClaimAcquired.event_type)
            claim = granted_by(next(grants)) if first is None else already_held(first)
            return replace(
                claim,
                position=receipt.last_position,
                paths=wanted,
                replaced=replaced_in(receipt.entries),
                warning=warning,
            )

        return await self._waiting(attempt, agent, wait_s)

    async def _check_claimable(self, resource: str) -> str | None:
        if not (work_id := resources.work_id(resource)):
            return None
        if await self._queue.unknown([work_id]):
            if work_id != work_id.strip():
                raise InvalidArgument(
                    f"there is no work item {quoted(work_id)}; drop the spaces", field="resource"
                )
            return await self._queue.misspelt(work_id)
        (row,) = await self._boards.rows([work_id])
        return (
            explained(row) if row["state"] in ("blocked", "waiting", "failed", "done", "cancelled") else None
        )

    async def _guess_free(self, resource: str, project: str | None) -> KnownFree | None:
        if not (work_id := resources.work_id(resource)):
            return await super()._guess_free(resource, project)
        # A ready item has no holder, so one read says both. An item that seems absent may only be new.
        seen = await self._read(read_item(work_id), fresh=False)
        if seen.value.state != "ready":
            return None
        return KnownFree(seen.mark.position, seen.mark, subjects=readiness_subjects(work_id, seen.value))

    async def _after_failure(self) -> None:
        await self._news.announce()

    async def _is_finished_under(self, claim: Claim) -> bool:
        item = await self._get(read_item(resources.work_id(claim.resource or "") or ""))
        return item.meaning in (*FINISHED, FAILED) and item.last_claimed <= claim.position
