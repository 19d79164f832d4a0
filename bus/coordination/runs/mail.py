"""Direct mail that no live window will see. It is acknowledged once a command has dealt with it.

A read mark only moves forward, so one command at a time has an agent's mail, under the claim `mail:<agent>`.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from pydantic_core import from_json, to_json

from acmi_bus.bus.coordination.claims.results import Claim
from acmi_bus.bus.coordination.group_mail import WaitingMail
from acmi_bus.bus.coordination.presence import Presence
from acmi_bus.bus.coordination.runs.attempts import Ended, Ending
from acmi_bus.bus.coordination.windows import Windows
from acmi_bus.bus.coordination.work.claims import Claims
from acmi_bus.bus.core import Capability, Change, Part, keys
from acmi_bus.bus.mail.inbox import Inbox, Message
from acmi_bus.bus.mail.notices import SOURCE, notice
from acmi_bus.bus.redis import reads
from acmi_bus.schemas import ids
from acmi_bus.schemas.coordination import ATTEMPTS, BACKOFF_MS, EDIT_OVERLAP

_MESSAGES_PER_START, _BYTES_PER_START = 20, 100_000
_TRIES_KEPT_S = 30 * 86_400
# The queue acts on the first two itself, and the others concern a command that has already ended.
_NO_REASON_TO_START = ("work-assigned", "work-unblocked", "claim-lapsed", "claim-freed", EDIT_OVERLAP)


class _Tries(NamedTuple):
    position: int = 0  # of the oldest unread message
    starts: int = 0
    not_before: int = 0


@dataclass(frozen=True, slots=True)
class TakenMail:
    claim: Claim
    messages: list[Message]
    failed_attempts: int


class UnseenMail(Capability):
    _claims = Part(Claims)
    _groups = Part(WaitingMail)
    _presence = Part(Presence)
    _windows = Part(Windows)

    @property
    def _inbox(self) -> Inbox:
        return Inbox(self._handle, None)

    async def waiting(self) -> list[Message]:
        """Notices that call for no start are acknowledged on the way."""
        inbox = self._inbox
        if await self._presence.is_reading(inbox.agent):
            return []
        await self._windows.collect_for(inbox.agent)
        while page := (
            await inbox.read(limit=_MESSAGES_PER_START, order="direct_only", max_bytes=_BYTES_PER_START)
        ).messages:
            seen = await self._groups.reached_windows(inbox.agent, [message.position for message in page])
            if unseen := [m for m in page if m.position not in seen and self._is_reason_to_start(m)]:
                return unseen
            await page[-1].ack()
        return []

    def _is_reason_to_start(self, message: Message) -> bool:
        return message.event["source"] != SOURCE or message.event["kind"] not in _NO_REASON_TO_START

    async def take(self, ttl_s: float) -> TakenMail | None:
        if not (messages := await self.waiting()):
            return None
        if (await self._tries(messages[0])).not_before > self._engine.views.now_ms():
            return None
        # A job takes over only its own claim, such as one that an outage made this call leave behind.
        resource, is_job = f"mail:{self._inbox.agent}", self._caller.job is not None
        if not (claim := await self._claims.acquire(resource, ttl_s=ttl_s, takeover=is_job)):
            return None
        while messages := await self.waiting():  # again, since another runner may just have had them
            if (tries := await self._tries(messages[0])).not_before > self._engine.views.now_ms():
                break
            if tries.starts < ATTEMPTS:
                # Counted first, so that a start counts even if the runner does not survive it.
                await self._note(_Tries(messages[0].position, tries.starts + 1))
                # A retry has one message, so that a bad one does not take good ones with it.
                return TakenMail(claim, messages[:1] if tries.starts else messages, tries.starts)
            await self._give_up(messages[0])
        await self._claims.release(fence=claim.fence)
        return None

    async def end(self, mail: TakenMail, ending: Ending) -> Ended:
        claim, first, starts = mail.claim, mail.messages[0], mail.failed_attempts + 1
        if ending.outcome == "succeeded":
            await mail.messages[-1].ack()
            ended = Ended.of(ending, "done", "; its mail is acknowledged")
        elif ending.outcome == "interrupted":
            await self._note(_Tries(first.position, mail.failed_attempts))
            ended = Ended.of(ending, "ended", "; its mail stays unread")
        else:
            backoff_ms = BACKOFF_MS[starts - 1] if starts < ATTEMPTS else 0
            await self._note(_Tries(first.position, starts, self._engine.views.now_ms() + backoff_ms))
            ended = Ended.of(ending, "failed", f"; that was attempt {starts} of {ATTEMPTS} at its mail")
        post = replace(ending.post(f"agent:{claim.holder}", claim, ended), essential=True)
        await self._write(post, ("run", claim.fence), {"idempotency_key": f"run-{claim.fence}"})
        await self._claims.release(fence=claim.fence)
        return ended

    async def _give_up(self, message: Message) -> None:
        agent, place = self._inbox.agent, ids.entity_of(message.event["source_key"])
        request_id = f"failed-mail-{message.position}-{agent}"
        asked: Change = notice(
            f"agent:{agent}",
            [],
            self._caller.project,
            kind="hitl-required",
            correlationId=request_id,
            summary=f"The command that runs as {agent} failed {ATTEMPTS} times on mail from "
            f"{message.event['source']} on {place}, and has passed it over. The agent's timeline says why.",
            payload={
                "reason": "failed",
                "source_key": message.event["source_key"],
                "position": message.position,
            },
        )
        await self._write(asked, request_id, {"idempotency_key": request_id})
        await message.ack()

    @property
    def _tries_key(self) -> str:
        return f"{keys.CACHE}mail-tries:{self._inbox.agent}"

    async def _tries(self, message: Message) -> _Tries:
        stored = await self._engine.store.fetch(reads.string(self._tries_key))
        tries = _Tries(*from_json(stored or b"[]"))
        return tries if tries.position == message.position else _Tries()

    async def _note(self, tries: _Tries) -> None:
        store = self._engine.store
        await store.call("SET", store.prefix + self._tries_key, to_json(tries), "EX", _TRIES_KEPT_S)
