"""Claims: one holder at a time for a name or a path."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import NamedTuple, Unpack

import anyio

from acmi_bus.bus.coordination.claims import resources
from acmi_bus.bus.coordination.claims.free_cache import FreeClaimCache, KnownFree
from acmi_bus.bus.coordination.claims.holdings import (
    EXPIRIES,
    FREED,
    Holding,
    live_in,
    read_holdings,
    rival_subjects,
    subjects_of,
    was_taken_away,
)
from acmi_bus.bus.coordination.claims.renewals import KeptClaims, renewal, renewal_of_all
from acmi_bus.bus.coordination.claims.results import Claim, Released, granted_by, refused, replaced_in
from acmi_bus.bus.coordination.claims.search import ClaimSearch
from acmi_bus.bus.coordination.presence import Presence
from acmi_bus.bus.core import Capability, Change, Condition, Part, WriteOptions, telemetry
from acmi_bus.bus.core.batch import current_slot
from acmi_bus.bus.core.change import guess_then
from acmi_bus.bus.core.indexes import first_number
from acmi_bus.bus.core.lease import renewing
from acmi_bus.bus.mail.notices import notice
from acmi_bus.bus.redis import Read, each
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.coordination import (
    CLAIM_SECONDS,
    LONGEST_CLAIM_SECONDS,
    ClaimAcquired,
    ClaimReleased,
    ClaimRow,
)
from acmi_bus.schemas.errors import BusError, Conflict, Fenced, InvalidArgument, quoted
from acmi_bus.schemas.masking import masked
from acmi_bus.schemas.paging import Page
from acmi_bus.schemas.times import iso
from acmi_bus.schemas.values import check_count, check_wait

logger = logging.getLogger(__name__)

_RETRIES_PER_TTL, _LONGEST_RETRY_S = 20, 10
_NOTE_CHARACTERS = 1_000


class _Grant(NamedTuple):
    basis: KnownFree
    warning: str | None


class ResourceClaims(Capability):
    _due_times: Read[list[int | None]] = each([first_number(EXPIRIES)])  # no wake-up comes at these
    _free = Part(FreeClaimCache)
    _kept = Part(KeptClaims)
    _presence = Part(Presence)
    _search = Part(ClaimSearch)

    async def acquire(
        self,
        resource: str,
        *,
        agent: str | None = None,
        project: str | None = None,
        ttl_s: float = CLAIM_SECONDS,
        takeover: bool = False,
        wait_s: float = 0,
        **options: Unpack[WriteOptions],
    ) -> Claim:
        """A held claim is not granted again, even to its holder, unless that passes `takeover`."""
        agent, resource = self._caller.acting_as(agent), resources.normalised(resource)
        project, job, ttl_ms = self._project(project), self._caller.job_of(agent), checked_ttl_ms(ttl_s)
        event = ClaimAcquired(resource=resource, project=project, holder=agent, ttl_ms=ttl_ms, job=job)
        subjects = subjects_of(resource, project)

        def grant(basis: KnownFree, warning: str | None = None) -> Change[_Grant | Claim]:
            unrivalled = Condition(basis.mark, basis.subjects or rival_subjects(resource, project))
            return Change([event], [unrivalled], subjects, author=agent, result=_Grant(basis, warning))

        async def guess() -> Change[_Grant | Claim] | None:
            basis = await self._guess_free(resource, project)
            return None if basis is None else grant(basis)

        async def decide() -> Change[_Grant | Claim]:
            warning = await self._check_claimable(resource)
            snapshot = await self._search.rivals(resource, project)
            basis = self._free.note_fresh_read(snapshot.mark)
            live = live_in(snapshot)
            others = [rival for rival in live if not rival.is_of(agent, job)]
            if in_the_way := others or ([] if takeover else live):
                return refusing(refused(event, in_the_way[0], snapshot))
            return Change.join([*(rival.ending(snapshot) for rival in snapshot.value), grant(basis, warning)])

        async def attempt() -> Claim:
            receipt = await self._write(
                guess_then(guess, decide), ("acquire", vars(event), takeover), options
            )
            if isinstance(receipt.result, Claim):
                return receipt.result
            *endings, granted = receipt.entries
            if receipt.result is not None and current_slot.get() is None:
                self._free.note_grant(granted, receipt.result.basis)
            warning = receipt.result.warning if receipt.result else None
            return replace(granted_by(granted), replaced=replaced_in(endings), warning=warning)

        return await self._waiting(attempt, agent, wait_s)

    async def renew(
        self,
        resource: str | None = None,
        *,
        agent: str | None = None,
        project: str | None = None,
        ttl_s: float | None = None,
        fence: str | None = None,
        idempotency_key: str | None = None,
    ) -> Claim:
        """Extend a claim, by default for as long as before. Its `fence` alone is enough to name it."""
        ttl_ms = None if ttl_s is None else checked_ttl_ms(ttl_s)

        async def decide() -> Change:
            snapshot, claim = await self._search.own(resource, agent, checked_project(project), fence)
            if claim is None or claim.expires_at <= snapshot.now_ms:
                cause = f"lapsed at {iso(claim.expires_at)}" if claim else "has lapsed or been released"
                raise Fenced(
                    f"this claim {cause}; acquire it again", field="resource" if resource else "fence"
                )
            return renewal(claim, snapshot, ttl_ms)

        request = ("renew", resource, agent, project, ttl_ms, fence)
        return granted_by(
            (await self._write(decide, request, {"idempotency_key": idempotency_key})).entries[0]
        )

    async def renew_all(
        self,
        agent: str | None = None,
        *,
        project: str | None = None,
        ttl_s: float | None = None,
        **options: Unpack[WriteOptions],
    ) -> Sequence[Claim]:
        """Extend an agent's live claims with one event: the 1,000 that expire soonest, if it has more."""
        holder, ttl_ms = self._caller.acting_as(agent), None if ttl_s is None else checked_ttl_ms(ttl_s)

        async def decide() -> Change:
            snapshot = await self._search.held_by(holder)
            return renewal_of_all(
                [claim for claim in snapshot.value if claim.is_in(project)], snapshot, ttl_ms
            )

        receipt = await self._write(decide, ("renew", holder, project, ttl_ms), options)
        return [
            granted_by(replace(entry, data=entry.data | renewed))
            for entry in receipt.entries
            for renewed in entry.data.get("claims", [{}])
        ]

    async def until_renewal_s(self, agent: str | None = None) -> float | None:
        """Until one of an agent's claims is halfway through its time; None if it has none."""
        snapshot = await self._search.held_by(self._caller.named(agent))
        left_ms = (claim.renew_at - snapshot.now_ms for claim in snapshot.value)
        return min((max(ms, 0) / 1000 for ms in left_ms), default=None)

    async def blocking(self, paths: Sequence[str], *, agent: str | None = None) -> dict[str, ClaimRow]:
        """Of these files, those under another agent's claim.

        Paths are from the repository's root. One that ends in a slash is a folder, with all that is in it.
        """
        agent = self._caller.named(agent) if agent else self._caller.agent
        return await self.blocking_for(paths, agent, self._caller.job_of(agent))

    async def blocking_for(
        self, paths: Sequence[str], agent: str | None, job: str | None = None
    ) -> dict[str, ClaimRow]:
        """Like `blocking`, on another's behalf. With no agent every claim counts, even the caller's own."""
        if isinstance(paths, str) or not all(isinstance(path, str) for path in paths):
            raise InvalidArgument("give a list of paths, each as text", field="paths")

        async def claim_on(path: str, file: str) -> ClaimRow | None:
            snapshot = await self._search.rivals(file, self._caller.project)
            others = (claim for claim in live_in(snapshot) if not claim.is_of(agent, job))
            return next(
                (c.row() for c in others if path.endswith("/") or resources.covers(c.resource, path)), None
            )

        files = {path: resources.of_file(path) for path in paths}
        files = await self._search.near_a_claim(files, self._caller.project)
        found = await asyncio.gather(*map(claim_on, files, files.values()))
        return {path: claim for path, claim in zip(files, found, strict=True) if claim}

    async def release(
        self,
        resource: str | None = None,
        *,
        agent: str | None = None,
        project: str | None = None,
        failed: bool = False,
        note: str | None = None,
        fence: str | None = None,
        idempotency_key: str | None = None,
    ) -> Released:
        """Give a claim up. It is no error if it has already ended, unless another has taken its place.

        An unfinished work item goes behind its equals; if this attempt `failed`, it also backs off.
        `note` is posted on the item, for whoever takes it next.
        """

        async def decide() -> Change[Holding]:
            snapshot, claim = await self._search.own(resource, agent, checked_project(project), fence)
            if claim is None:
                return Change([])
            ending = claim.ending(snapshot, "failed" if failed else "given_back")
            said = [_remark(claim, "attempt-failed" if failed else "given-back", note)] if note else []
            return replace(Change.join([ending, *said]), author=claim.holder, result=claim, essential=True)

        request = ("release", resource, agent, project, fence, *([failed, note] if failed or note else []))
        receipt = await self._write(decide, request, {"idempotency_key": idempotency_key})
        if not receipt.entries:
            return Released(resource and resources.normalised(resource), False, receipt.position)
        ended = receipt.entries[0]
        if receipt.result is not None and current_slot.get() is None:  # a batch may go on to claim it
            self._free.note_release(ended)
            if failed:
                await self._after_failure()
        return Released(ended.data["resource"], ended.type == ClaimReleased.event_type, ended.position)

    async def release_all(
        self, agent: str | None = None, *, project: str | None = None, **options: Unpack[WriteOptions]
    ) -> Sequence[Released]:
        """Give up an agent's live claims: the 1,000 that expire soonest, if it has more."""
        holder = self._caller.acting_as(agent)

        async def decide() -> Change:
            snapshot = await self._search.held_by(holder)
            endings = [
                claim.ending(snapshot, "given_back") for claim in snapshot.value if claim.is_in(project)
            ]
            return replace(Change.join(endings), author=holder)

        receipt = await self._write(decide, ("release", holder, project), options)
        return [Released(entry.data["resource"], True, entry.position) for entry in receipt.entries]

    async def free(
        self, resource: str, *, by: str | None = None, project: str | None = None, holder: str | None = None
    ) -> Sequence[ClaimRow]:
        """End the claims in the way of a resource, and tell their holders.

        `by` is a person; by default the caller. With `holder`, a claim that has changed hands is left alone.
        """
        self._caller.check_person(by and ids.person(by, "by"), "free a claim that is not their own")
        named, person = resources.normalised(resource), ids.person(by or self._caller.person or "", "by")

        async def decide() -> Change[Sequence[ClaimRow]]:
            snapshot = await self._search.rivals(named, self._project(project))
            # Release 0.1.0 took `src/a.py` for a plain name, and stored it as it was written.
            as_written = [] if named == resource else await self._get(read_holdings([resource]), fresh=False)
            live = [claim for claim in (*snapshot.value, *as_written) if claim.expires_at > snapshot.now_ms]
            live = [claim for claim in live if holder in (None, claim.holder)]
            changes = [claim.taken_away(snapshot, person) for claim in live]
            return replace(Change.join(changes), essential=True, result=[claim.row() for claim in live])

        return (await self._write(decide)).result or []

    async def list(
        self,
        *,
        holder: str | None = None,
        project: str | None = None,
        resource: str | None = None,
        limit: int = 100,
        cursor: str | None = None,
    ) -> Page[ClaimRow]:
        """Live claims, soonest to expire first. With `resource`, those that would be in its way."""
        return await self._search.listed(
            holder and ids.agent(holder, "holder"),
            checked_project(project),
            resource and resources.normalised(resource),
            check_count(limit, "limit"),
            cursor,
        )

    @asynccontextmanager
    async def hold(
        self,
        resource: str,
        *,
        agent: str | None = None,
        project: str | None = None,
        ttl_s: float = CLAIM_SECONDS,
        takeover: bool = False,
        wait_s: float = 0,
    ) -> AsyncIterator[Claim]:
        """`acquire`, then `keep`. Raises Conflict if the claim is not granted."""
        claim = await self.acquire(
            resource, agent=agent, project=project, ttl_s=ttl_s, takeover=takeover, wait_s=wait_s
        )
        async with self.keep(claim):
            yield claim

    @asynccontextmanager
    async def keep(self, claim: Claim) -> AsyncIterator[Claim]:
        """Renew a claim during the block, and release it after. An exception is a failed attempt.

        If it is lost, `claim.lost` turns true at the next renewal, and leaving the block raises Fenced.
        """
        if not claim:
            raise Conflict(f"{claim.reason}", field="resource")
        ended, failure = asyncio.Event(), None
        renew_at = (claim.expires_at or 0) - claim.ttl_s * 1000 / 2

        async def renew() -> bool:
            nonlocal renew_at
            await asyncio.sleep((renew_at - self._engine.views.now_ms()) / 1000)
            claim.lost = self._engine.views.now_ms() >= (claim.expires_at or 0)  # stands if Redis is away
            try:
                held = await self._kept.renew_if_due(claim)
                claim.expires_at, claim.lost, renew_at = held.expires_at, False, held.renew_at
            except Fenced:
                claim.lost = await self._was_lost(claim)
                ended.set()
            except Conflict as error:
                logger.warning("could not renew %s: %s", claim.resource, error)
            return not ended.is_set()

        try:
            with self._kept.including(claim):
                async with renewing(
                    str(claim.resource), renew, min(claim.ttl_s / _RETRIES_PER_TTL, _LONGEST_RETRY_S)
                ):
                    yield claim
        except Exception as error:
            failure = f"{type(error).__name__}: {masked(str(error)[:_NOTE_CHARACTERS])}"
            raise
        finally:
            with anyio.CancelScope(shield=True):
                try:
                    if not ended.is_set():
                        release = self.release(
                            fence=claim.fence, agent=claim.holder, failed=bool(failure), note=failure
                        )
                        claim.lost = not (await release).released and await self._was_lost(claim)
                except BusError as error:
                    logger.warning("could not release %s, so it will lapse: %s", claim.resource, error)
        if claim.lost:
            raise Fenced(f"the claim on {claim.resource} was lost while it was in use")

    def _project(self, given: str | None) -> str | None:
        """The project of a new claim: by default the caller's, and none for "*"."""
        if given is None:
            return self._caller.project
        return checked_project(given) if ids.project(given) else None

    async def _was_lost(self, claim: Claim) -> bool:
        """Of a claim that has ended: False if its holder released it, or finished its work item."""
        if await self._get(was_taken_away(claim.fence or "")):
            return True
        snapshot = await self._search.rivals(claim.resource or "", claim.project)
        if any(rival.holder == claim.holder for rival in snapshot.value):  # lapsed, or taken over
            return True
        return snapshot.now_ms >= (claim.expires_at or 0) and not await self._is_finished_under(claim)

    async def _check_claimable(self, resource: str) -> str | None:
        """For a subclass that knows a kind of resource. Returns a warning."""
        return None

    async def _guess_free(self, resource: str, project: str | None) -> KnownFree | None:
        """From views that may lag. None unless the resource seems free, and in need of no warning."""
        return await self._free.find(resource, project)

    async def _after_failure(self) -> None:
        """For a subclass: called when a release has said that an attempt failed."""

    async def _is_finished_under(self, claim: Claim) -> bool:
        """For a subclass: whether the claim ended because its work did."""
        return False

    async def _waiting(self, attempt: Callable[[], Awaitable[Claim]], agent: str, wait_s: float) -> Claim:
        deadline_s, since_ms = time.monotonic() + check_wait(wait_s), 0
        with self._engine.listener.watch() as watch:
            while not (claim := await attempt()) and (left_s := deadline_s - time.monotonic()) > 0:
                await self._presence.note_seen(agent)
                snapshot = await self._read(self._due_times)
                if due := [at for at in (claim.expires_at, *snapshot.value) if at and at > since_ms]:
                    left_s = min(left_s, max(min(due) - snapshot.now_ms, 1) / 1000)
                since_ms = snapshot.now_ms
                await watch.wait([FREED], min(left_s, limits.WAIT_SECONDS))
        if claim.holder is not None:
            telemetry.record("claim", ("granted" if claim else "conflict",))
        return claim


def refusing(refusal: Claim) -> Change:
    """A lost race is no error, except in a batch, whose other writes must not go ahead."""
    if current_slot.get() is not None:
        raise Conflict(f"nothing of the batch was written, because {refusal.reason}")
    return Change([], result=refusal)


def checked_project(project: str | None) -> str | None:
    return None if project is None else ids.label(project, "project").strip()


def checked_ttl_ms(ttl_s: float) -> int:
    if not isinstance(ttl_s, int | float) or not 0 < ttl_s <= LONGEST_CLAIM_SECONDS:
        raise InvalidArgument(
            f"{quoted(ttl_s)} must be seconds, over 0 and at most {LONGEST_CLAIM_SECONDS:,} (30 days)",
            field="ttl_s",
        )
    return max(round(ttl_s * 1000), 1)


def _remark(claim: Holding, kind: str, note: str) -> Change:
    if not claim.resource.startswith(resources.WORK):
        return Change([])
    summary = note.encode(errors="backslashreplace").decode()
    return notice(claim.resource, [], source=claim.holder, kind=kind, summary=summary)
