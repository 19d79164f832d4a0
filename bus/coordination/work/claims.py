"""Claims on work items: taking the next one from the queue."""

from dataclasses import replace
from typing import Unpack

from acmi_bus.bus.coordination.claims import resources
from acmi_bus.bus.coordination.claims.claims import ResourceClaims, checked_ttl_ms, refusing
from acmi_bus.bus.coordination.claims.holdings import subject_of
from acmi_bus.bus.coordination.claims.results import Claim, granted_by
from acmi_bus.bus.coordination.work.items import FINISHED, NO_PROJECT, read_item, word
from acmi_bus.bus.coordination.work.queue import Pick, WorkQueue
from acmi_bus.bus.core import Change, Part, WriteOptions
from acmi_bus.schemas import ids
from acmi_bus.schemas.coordination import CLAIM_SECONDS, ClaimAcquired
from acmi_bus.schemas.errors import InvalidArgument, quoted

_NONE_READY = "no work item is ready: each is claimed, blocked, another's or not open"


class Claims(ResourceClaims):
    """One holder at a time for a work item, a path or any name."""

    _queue = Part(WorkQueue)

    async def next(
        self,
        *,
        agent: str | None = None,
        project: str | None = None,
        tag: str | None = None,
        ttl_s: float = CLAIM_SECONDS,
        wait_s: float = 0,
        **options: Unpack[WriteOptions],
    ) -> Claim:
        """Claim the oldest open item whose dependencies are done, and that has no other owner.

        It is of the caller's project or of none; with `project`, of just that one, or of any for "*".
        """
        agent, ttl_ms = self._caller.acting_as(agent), checked_ttl_ms(ttl_s)
        if project is not None:
            lanes = [ids.project(project) or ""]
        else:
            lanes = [self._caller.project, NO_PROJECT] if self._caller.project else [""]
        filters = lanes, "" if tag is None else word(ids.label(tag, "tag"))

        async def attempt() -> Claim:
            async def decide() -> Change[Pick | Claim]:
                if (pick := await self._queue.pick(turn, agent, *filters)) is None:
                    return refusing(
                        Claim(False, reason=_NONE_READY, position=self._engine.views.mark.position)
                    )
                resource = resources.WORK + pick.work_id
                event = ClaimAcquired(
                    resource=resource, project=self._project(project), holder=agent, ttl_ms=ttl_ms
                )
                return Change([event], [pick.still_ready], [subject_of(resource)], author=agent, result=pick)

            with self._queue.turn() as turn:
                receipt = await self._write(decide, ("next", agent, filters, ttl_ms), options)
            if isinstance(receipt.result, Claim):
                return receipt.result
            work_id = receipt.entries[0].data["resource"].removeprefix(resources.WORK)
            return replace(
                granted_by(receipt.entries[0]), item=await self._queue.describe(work_id, receipt.result)
            )

        return await self._waiting(attempt, agent, wait_s)

    async def _check_claimable(self, resource: str) -> None:
        work_id = resources.work_id(resource) or ""
        if work_id != work_id.strip() and await self._queue.unknown([work_id]):
            raise InvalidArgument(
                f"there is no work item {quoted(work_id)}; drop the spaces", field="resource"
            )

    async def _ended_with_its_job(self, claim: Claim) -> bool:
        item = await self._get(read_item(resources.work_id(claim.resource or "") or ""))
        return item.status in FINISHED and item.last_claimed <= claim.position
