"""One start of a command, under a claim: keeping that claim, and what the command's end means for an item."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from acmi_bus.bus.coordination.claims import resources
from acmi_bus.bus.coordination.claims.holdings import FREED, holding_by_fence, was_taken_away
from acmi_bus.bus.coordination.claims.renewals import KeptClaims
from acmi_bus.bus.coordination.claims.results import Claim
from acmi_bus.bus.coordination.work.items import Item, document_keys, read_item
from acmi_bus.bus.coordination.work.news import WorkNews
from acmi_bus.bus.coordination.work.statuses import DONE, STARTED
from acmi_bus.bus.core import Capability, Change, Part
from acmi_bus.bus.core.outages import outlast_outages
from acmi_bus.bus.mail.notices import notice
from acmi_bus.bus.redis import together
from acmi_bus.bus.state.document_writes import DocumentWrites, checked_write
from acmi_bus.schemas.errors import Conflict, Fenced
from acmi_bus.schemas.events import SignalsWritten

_PAUSE_S = 0.25  # between looks at a claim, since the end of any other wakes us too


@dataclass(frozen=True, slots=True)
class Ending:
    """How a command ended. An interruption is no fault of the command's, or of what it was started for."""

    outcome: Literal["succeeded", "failed", "interrupted"]
    words: str  # such as "exited with status 1"
    output: str = ""  # its tail, fit to be stored

    def post(self, entity: str, claim: Claim, ended: Ended) -> Change:
        """As a notice, so that an @name in the output is no mail."""
        summary = "\n".join(filter(None, [ended.words, self.output]))
        return notice(entity, [], claim.project, source=claim.holder, kind=ended.kind, summary=summary)


@dataclass(frozen=True, slots=True)
class Ended:
    """What a command's end meant for its item or its mail, as it was posted."""

    kind: str  # of the post: run-done, run-failed or run-ended
    words: str

    @classmethod
    def of(cls, ending: Ending, kind: str, consequence: str) -> Ended:
        return cls(f"run-{kind}", f"The command {ending.words}{consequence}.")


def _is_done_under(claim: Claim, item: Item) -> bool:
    return item.meaning == DONE and item.last_claimed <= claim.position


class Attempts(Capability):
    _kept = Part(KeptClaims)
    _news = Part(WorkNews)
    _writes = Part(DocumentWrites)

    async def hold(self, claim: Claim) -> bool:
        # With Redis away, only the clock can say that the claim is over.
        with suppress(TimeoutError), self._kept.including(claim):
            async with asyncio.timeout(None) as term:
                self._end_with(term, claim.expires_at or 0)
                return await outlast_outages(
                    f"the claim on {claim.resource}", lambda: self._hold(claim, term)
                )
        return False

    def _end_with(self, term: asyncio.Timeout, expires_at: int) -> None:
        left_s = (expires_at - self._engine.views.now_ms()) / 1000
        term.reschedule(asyncio.get_running_loop().time() + left_s)

    async def _hold(self, claim: Claim, term: asyncio.Timeout) -> bool:
        with self._engine.listener.watch() as watch:
            while True:
                await asyncio.sleep(min(_PAUSE_S, claim.ttl_s / 10))
                snapshot = await self._read(holding_by_fence(claim.fence or ""))
                if (held := snapshot.value) is None or held.expires_at <= snapshot.now_ms:
                    return await self._has_finished(claim)
                self._end_with(term, held.expires_at)
                if (due_in_s := (held.renew_at - snapshot.now_ms) / 1000) > 0:
                    await watch.wait([FREED], due_in_s)
                    continue
                with suppress(Fenced, Conflict):  # the next look says what became of it
                    self._end_with(term, (await self._kept.renew_if_due(claim)).expires_at)

    async def _has_finished(self, claim: Claim) -> bool:
        """Not if a person marked the item as done, which takes it away from the command."""
        work_id = resources.work_id(claim.resource or "") or ""
        item, is_taken_away = await self._get(together(read_item(work_id), was_taken_away(claim.fence or "")))
        return _is_done_under(claim, item) and not is_taken_away

    async def end(self, claim: Claim, ending: Ending, done_on_success: bool) -> Ended:
        resource, fence = claim.resource or "", claim.fence or ""
        work_id = resource.removeprefix(resources.WORK)

        async def decide() -> Change[Ended]:
            snapshot = await self._read(together(holding_by_fence(fence), read_item(work_id)))
            held, item = snapshot.value
            once_free = replace(item, holder=None, returned=item.returned or item.meaning == STARTED)
            is_handed_on = once_free.state != "ready" or item.facts.get("owner") not in (None, claim.holder)
            change: Change
            if held is None:
                kind = "done" if _is_done_under(claim, item) else "ended"
                change, ended = Change([]), Ended.of(ending, kind, f"; the item is {item.state}")
            elif ending.outcome == "failed":
                change, ended = held.ending(snapshot, "failed"), Ended.of(ending, "failed", "")
            elif ending.outcome == "interrupted" or is_handed_on:
                consequence = f"; the item is {once_free.state}"
                change, ended = held.ending(snapshot, "given_back"), Ended.of(ending, "ended", consequence)
            elif done_on_success:
                key = document_keys(work_id)[1]
                write = checked_write(SignalsWritten, key, {"status": DONE}, "signals", "merge")
                change = await self._writes.decide(write, "signals", fence)
                ended = Ended.of(ending, "done", "; the item is done")
            else:
                consequence = ", but did not say that the item is done"
                change, ended = held.ending(snapshot, "failed"), Ended.of(ending, "failed", consequence)
            as_read = Change([], [snapshot.unchanged(held.subject, *document_keys(work_id))] if held else [])
            whole = Change.join([as_read, change, ending.post(resource, claim, ended)])
            return replace(whole, author=claim.holder, essential=True, result=ended)

        receipt = await self._write(decide, ("run", fence), {"idempotency_key": f"run-{fence}"})
        await self._news.announce()  # there may be nobody else to ask a person
        post = receipt.entries[-1].data["event"]
        return receipt.result or Ended(post["kind"], post["summary"].partition("\n")[0])
