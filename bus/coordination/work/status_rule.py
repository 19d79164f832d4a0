"""What a write to a work item's documents must obey, and what its writer should know."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from acmi_bus.bus.coordination.claims import resources
from acmi_bus.bus.coordination.claims.holdings import Holding, read_holding, subject_of
from acmi_bus.bus.coordination.work.hints import Hints
from acmi_bus.bus.coordination.work.items import (
    DEPENDENTS,
    KEY_PREFIX,
    Item,
    document_keys,
    facts_in,
    place_of,
    read_item,
)
from acmi_bus.bus.coordination.work.queue import WorkQueue
from acmi_bus.bus.coordination.work.statuses import CANCELLED, DONE, FAILED, FINISHED, STARTED
from acmi_bus.bus.core import Capability, Change, Condition, Part, Snapshot
from acmi_bus.bus.redis import reads, together
from acmi_bus.bus.state.rules import DocumentRule
from acmi_bus.schemas.errors import Conflict, quoted
from acmi_bus.schemas.events import DocumentWritten, SignalsWritten
from acmi_bus.schemas.times import iso


class StatusRule(Capability, DocumentRule):
    """Only its holder, or a person, changes the status of a claimed item. Finishing it ends the claim."""

    key_prefix = KEY_PREFIX
    _hints = Part(Hints)
    _queue = Part(WorkQueue)

    async def on_delete(self, key: str, fence: str | None) -> Sequence[Condition]:
        """Deleting a document takes its status away, as replacing it with an empty one would."""
        if key.endswith((":profile", ":signals")):
            return (await self.on_write(SignalsWritten(key=key, value={}), fence)).conditions
        return ()

    async def on_write(self, write: DocumentWritten, fence: str | None) -> Change:
        place, write.project, write.announce = place_of(write.key), self._caller.project, True
        is_unset, warnings = "status" in (write.unset or ()), await self._hints.about(write.value)
        change: Change = Change([])
        if place and (write.mode == "replace" or "status" in write.value or is_unset):
            work_id, slot = place
            is_needed = reads.test("HEXISTS", DEPENDENTS.key, work_id)
            snapshot = await self._read(
                together(read_holding(resources.WORK + work_id), read_item(work_id), is_needed)
            )
            claim, before, has_dependents = snapshot.value
            facts: dict[str, Any] = {slot: {} if is_unset else facts_in(write.value)}
            after = replace(before, returned=False, **facts)
            change = self._under_claim(work_id, claim, before, after, fence, snapshot)
            change.is_urgent = has_dependents and after.meaning == DONE
            if slot == "signals" and "status" in write.value:
                warnings += await self._warnings_about(work_id, before, after, has_dependents)
        write.warning = "; ".join(warnings) or None
        return change

    def _under_claim(
        self,
        work_id: str,
        claim: Holding | None,
        before: Item,
        after: Item,
        fence: str | None,
        snapshot: Snapshot[Any],
    ) -> Change:
        if claim is None:
            return Change([], [snapshot.unchanged(subject_of(resources.WORK + work_id))])
        person, is_live = self._caller.person, snapshot.now_ms < claim.expires_at
        if person and is_live and fence != claim.fence and after.status != before.status:
            return claim.taken_away(snapshot, person, f", and set its status to {quoted(after.status)}")
        agent = self._caller.agent
        is_another = agent and not claim.is_of(agent, self._caller.job) and fence != claim.fence
        if is_another and is_live:
            if after.status != before.status:
                raise Conflict(
                    f"{claim.resource} is claimed by {claim.holder!r} until {iso(claim.expires_at)}; "
                    "only the holder can change it, so write to that agent",
                    field="status",
                )
            return Change([], [snapshot.unchanged(claim.subject, *document_keys(work_id))])
        if after.meaning in (*FINISHED, FAILED):
            return claim.ending(snapshot, "failed" if after.meaning == FAILED else None)
        return Change([], [snapshot.unchanged(claim.subject)])

    async def _warnings_about(
        self, work_id: str, before: Item, after: Item, has_dependents: bool
    ) -> list[str]:
        if not before.exists:
            return [await self._queue.misspelt(work_id)] if after.meaning in (*FINISHED, STARTED) else []
        if after.meaning == DONE and not before.is_unfinished:
            return [f"it was already {before.state}"]
        if after.meaning == DONE and before.blocked_by:
            return [f"it was still blocked by {', '.join(before.blocked_by[:5])}"]
        if after.meaning == CANCELLED and has_dependents:
            return ["other items depend on it, and stay blocked until their dependencies are changed"]
        return []
