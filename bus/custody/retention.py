"""A tenant's standing policy: when its events are archived, and when they are forgotten."""

from __future__ import annotations

import logging
from dataclasses import asdict, dataclass, field, replace

import anyio
from pydantic_core import from_json, to_json

from acmi_bus.bus.consumers.upkeep import even_if_full
from acmi_bus.bus.core import Capability, Handle, Part
from acmi_bus.bus.core.caller import Caller
from acmi_bus.bus.core.lease import Lease, renewing
from acmi_bus.bus.core.listener import wake
from acmi_bus.bus.custody import archiving, reconciliation, snapshots
from acmi_bus.bus.custody.bridge.bridge import Bridge
from acmi_bus.bus.custody.forgetting import job as forgetting
from acmi_bus.bus.custody.forgetting.job import RETENTION
from acmi_bus.bus.custody.workspace import Workspace, unreported
from acmi_bus.bus.legacy.sharing import Sharing
from acmi_bus.bus.redis import reads, together
from acmi_bus.bus.redis.topology import Embedded
from acmi_bus.schemas import limits
from acmi_bus.schemas.errors import BusError

logger = logging.getLogger(__name__)

OFF = "off"
EMBEDDED_ARCHIVE_AFTER = "30d"

_CHANGED = "#retention"
_SHORTEST_PERIOD_MS, _LONGEST_PERIOD_MS, _RETRY_MS = 60_000, 86_400_000, 3_600_000
_LEASE_S = 60


@dataclass(frozen=True, slots=True)
class RetentionRun:
    at: int
    archive_after: str | None
    forget_after: str | None
    archived: int = 0
    forgotten: int = 0
    held_back_by: list[str] = field(default_factory=list)  # consumers that lacked old events
    left_to_do: list[str] = field(default_factory=list)
    error: str | None = None


@dataclass(frozen=True, slots=True)
class RetentionPolicy:
    """Each span is None if that part is off."""

    archive_after: str | None
    forget_after: str | None
    is_default: bool  # nobody has chosen when to archive
    last_run: RetentionRun | None

    @property
    def due_at(self) -> int | None:
        """Daily, or as often as its shorter span, and at once when it has been changed."""
        if not (spans := list(filter(None, (self.archive_after, self.forget_after)))):
            return None
        last = self.last_run
        if last is None or (last.archive_after, last.forget_after) != (self.archive_after, self.forget_after):
            return 0
        period_ms = min(archiving.checked_span_ms(span, "policy") for span in spans)
        return last.at + max(
            min(period_ms, _RETRY_MS if last.error else _LONGEST_PERIOD_MS), _SHORTEST_PERIOD_MS
        )


class Retention(Capability):
    """When this tenant's events are archived, and when they are forgotten."""

    _bridge = Part(Bridge)
    _sharing = Part(Sharing)

    async def get(self) -> RetentionPolicy:
        return (await self._look())[0]

    async def set(
        self, *, archive_after: str | None = None, forget_after: str | None = None
    ) -> RetentionPolicy:
        """Each is a span such as `30d`, or "off"; one that is not given stays as it is.

        Workers carry it out, and so does the embedded store. What they forget is gone for good, so look at
        `custody.preview_forget` first.
        """
        self._caller.check_operator()
        store, fields = self._engine.store, list[str]()
        for name, span, check in (
            ("archive_after", archive_after, archiving.checked_span_ms),
            ("forget_after", forget_after, forgetting.check_span),
        ):
            if span is not None:
                if span != OFF:
                    check(span, name)
                fields += (name, span.strip())
        if fields:
            await self._put(*fields)
            await wake(store, _CHANGED)
        return await self.get()

    async def until_due(self) -> None:
        """For a worker. It leaves the embedded store's default to that store."""
        with self._engine.listener.watch() as watch:
            while True:
                policy, now_ms = await self._look()
                wait_s: float = limits.LOOK_AGAIN_SECONDS
                if (due_at := policy.due_at) is not None and (policy.forget_after or not policy.is_default):
                    if due_at <= now_ms:
                        return
                    wait_s = min(wait_s, (due_at - now_ms) / 1000)
                await watch.wait([_CHANGED], wait_s)

    async def run_if_due(self) -> RetentionRun | None:
        """None if it is not due, or another process is at it. A failure is returned, and kept."""
        self._caller.check_operator()
        lease = Lease(self._engine.store, "retention", _LEASE_S)
        if not await self._due_policy() or not await lease.hold():
            return None
        try:
            async with renewing("the retention job", lease.hold, _LEASE_S / 3):
                if not (due := await self._due_policy()):  # another may have just finished
                    return None
                run = await self._carry_out(*due)
                await self._put("last_run", to_json(asdict(run)))
                return run
        finally:
            with anyio.CancelScope(shield=True):
                await lease.release()

    async def run_for_every_tenant(self) -> None:
        """The embedded store's chore. Each tenant's own failure is kept for its `status`."""
        self._caller.check_operator()
        for tenant in await snapshots.tenants_of(self._engine.store):
            async with self._engine.of_tenant(tenant) as its:
                await Handle(its, Caller()).part(Retention).run_if_due()

    async def _look(self) -> tuple[RetentionPolicy, int]:
        stored = reads.fields(RETENTION, ["archive_after", "forget_after", "last_run"], reads.text)
        (archive_after, forget_after, last), now_ms = await self._engine.store.fetch(
            together(stored, reads.CLOCK_MS)
        )
        default = EMBEDDED_ARCHIVE_AFTER if isinstance(self._engine.store.topology, Embedded) else OFF
        first, second = (None if span == OFF else span for span in (archive_after or default, forget_after))
        last_run = RetentionRun(**from_json(last)) if last else None
        return RetentionPolicy(first, second, archive_after is None, last_run), now_ms

    async def _due_policy(self) -> tuple[RetentionPolicy, int] | None:
        policy, now_ms = await self._look()
        return (policy, now_ms) if policy.due_at is not None and policy.due_at <= now_ms else None

    async def _carry_out(self, policy: RetentionPolicy, now_ms: int) -> RetentionRun:
        engine, run = self._engine, RetentionRun(now_ms, policy.archive_after, policy.forget_after)
        try:
            await reconciliation.upgrade(engine)
            if policy.archive_after:
                run = replace(run, archived=await self._archive(policy.archive_after, policy.is_default))
            if policy.forget_after:
                await self._bridge.try_to_catch_up()
                if through := await archiving.last_older_than(engine, policy.forget_after):
                    async with Workspace.open(engine, None) as space:
                        # Replacing the backups each day would leave only one. They rotate within days anyway.
                        done = await forgetting.forget(space, through, reaching_backups=False)
                    run = replace(
                        run, forgotten=done.events, held_back_by=done.held_back_by, left_to_do=done.left_to_do
                    )
        except BusError as error:
            return replace(run, error=str(error))
        except Exception as error:  # left due, it would read the whole log again every few seconds
            logger.exception("the retention policy failed")
            return replace(run, error=repr(error))
        return run

    async def _archive(self, older_than: str, is_default: bool) -> int:
        """Old programs read whole sorted sets, so where they share the store the default spares those."""
        trimming = not (is_default and (await self._sharing.state()).is_shared)
        return (await archiving.archive(self._engine, older_than, unreported, trimming=trimming)).events

    async def _put(self, *fields: str | bytes) -> None:
        await self._engine.store.call(*even_if_full("HSET", self._engine.store.prefix + RETENTION, *fields))
