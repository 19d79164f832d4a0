"""Reads that see every write acknowledged before they began, with or without a worker."""

import asyncio
import contextvars
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from pydantic_core import to_json

from acmi_bus.bus.core import keys
from acmi_bus.bus.core.coalescer import Coalescer
from acmi_bus.bus.core.entry import Mark
from acmi_bus.bus.core.log import BATCH_ENTRIES, ENTRIES, LOG_FUNCTIONS, Condition, Log
from acmi_bus.bus.core.projection import GROUPS, Group
from acmi_bus.bus.core.projector import Outdated, Projector, Rebuilding, current_checkpoint
from acmi_bus.bus.redis import Read, Script, Store
from acmi_bus.bus.redis.reads import NOTHING
from acmi_bus.schemas import limits
from acmi_bus.schemas.errors import BusError, Unavailable

logger = logging.getLogger(__name__)


_READ = Script(__file__, "read.lua", LOG_FUNCTIONS)

_HEAD = -1
_COMMANDS_PER_ROUND_TRIP = 1_000
_QUIET_S = 0.001  # a writer that paused this long gets its event out at once
_BUSY_DELAY_S = 0.02  # one that did not has its events projected in batches
_SMALL_BATCH = 256  # or as soon as this many wait, since a long commit would hold up its appends
_WORKER_DELAY_S = 1.0  # a dead worker's lease lasts a while, so check even when one seems live
_CLOCK_ERROR_MS = 250


@dataclass(slots=True)
class Snapshot[T]:
    value: T
    mark: Mark  # the views hold every event up to here
    now_ms: int

    def unchanged(self, *subjects: str, before_ms: int = 0) -> Condition:
        """The condition under which a decision made from this snapshot still stands."""
        return Condition(self.mark, subjects, before_ms)


class HeadSeen(NamedTuple):
    position: int
    at_s: float  # by the monotonic clock


class Views:
    def __init__(
        self,
        store: Store,
        log: Log,
        groups: Sequence[Group],
        check_store: Callable[[], Awaitable[None]],
        upgrade: Callable[[], Awaitable[None]],
    ) -> None:
        self._upgrade = upgrade
        self._check_store = check_store
        self.mark = Mark(0, "")  # of the latest snapshot
        self.head_seen = HeadSeen(0, -math.inf)
        self._store = store
        self._groups = groups
        self._projector = Projector(store, log, groups, store.prefix)
        self._log = log
        self._checkpoints = store.prefix + keys.CHECKPOINTS
        self._reads = Coalescer(self._send, _COMMANDS_PER_ROUND_TRIP)
        self._catching_up: asyncio.Task[None] | None = None
        self._target = self._asked_through = 0
        self._written = 0  # our last append that the views are not known to hold
        self._workers_live = False
        self._reads_back = False  # a fresh read has come since our last append
        self._timer: asyncio.TimerHandle | None = None
        self._timer_delay_s = 0.0
        self._clock_offset_ms = 0.0
        log.on_append = self._follow_append

    async def read[T](self, read: Read[T], *, fresh: bool = True) -> Snapshot[T]:
        """Run the commands at one instant. Keep them to about 1,000, each with a bounded reply.

        Only a call's first read must be `fresh`; later ones see at least what it saw, and chase no further.
        """
        snapshot = await self._reads.submit((read.commands, fresh), len(read.commands))
        for index, command in enumerate(read.commands):
            if command[0] == ENTRIES and None in (found := snapshot.value[index]):
                snapshot.value[index] = await self._log.with_sealed(found, *command[2:])
        snapshot.value = read.decode(iter(snapshot.value))
        return snapshot

    async def get[T](self, read: Read[T], *, fresh: bool = True) -> T:
        """Like `read`, for a caller that needs only the value."""
        return (await self.read(read, fresh=fresh)).value if read.commands else read.decode(iter(()))

    async def read_now[T](self, read_at: Callable[[int], Read[T]]) -> Snapshot[T]:
        """For reads that depend on the time: once more if Redis's clock is not what we had assumed."""
        assumed_ms = self.now_ms()
        snapshot = await self.read(read_at(assumed_ms))
        if abs(snapshot.now_ms - assumed_ms) > _CLOCK_ERROR_MS:
            return await self.read(read_at(self.now_ms()))
        return snapshot

    async def current(self) -> Snapshot[None]:
        """Bring the views up to date."""
        return await self.read(NOTHING)

    def now_ms(self) -> int:
        """Redis's clock, as of our last exchange plus the time since."""
        return int(time.time() * 1000 + self._clock_offset_ms)

    @property
    def owes_writes(self) -> bool:
        """Whether this process has appended events that the views may not hold yet."""
        return bool(self._written)

    def hurry(self) -> None:
        """Start to project our own writes now, unless a worker does."""
        if self._written and not self._workers_live:
            self._catch_up(self._written)

    async def show_own_writes(self) -> None:
        """Until the views hold all that we have appended. Our own commit says so, with no read."""
        if self._written and self._is_alone:
            await asyncio.wait([self._catch_up(self._written)], timeout=self._store.timeout_s)
        if self._written:
            await self.current()

    @property
    def _is_alone(self) -> bool:
        return not self._workers_live and not self._projector.turns.contended

    async def settle(self) -> None:
        """Leave the views up to date with our own writes, for readers that do not use the bus."""
        await self._reads.idle()
        if self._timer is not None:
            self._timer.cancel()
        try:
            if self._written:
                await self.current()
        except BusError as error:
            logger.info("left the views behind the log: %s", error)
        if (task := self._catching_up) is not None:
            task.cancel()
            await asyncio.wait([task])

    async def _send(self, requests: list[tuple[Sequence[tuple[Any, ...]], bool]]) -> list[Snapshot[Any]]:
        await self._check_store()
        prefix = self._store.prefix
        distinct = {
            id(request): request for request, _ in requests
        }  # callers of one `Read` share its replies
        commands = [command for request in distinct.values() for command in request]
        if len(plan := to_json(commands)) > limits.BATCH_BYTES and len(requests) > 1:
            half = len(requests) // 2
            return [*await self._send(requests[:half]), *await self._send(requests[half:])]
        named = islice({prefix + command[1] for command in commands}, limits.COMMAND_KEYS)
        read_keys = [self._log.key, self._checkpoints, *named, *self._log.keys_for()]
        deadline_s = time.monotonic() + self._store.timeout_s
        target = _HEAD if any(fresh for _, fresh in requests) else self.mark.position
        self._reads_back |= target == _HEAD and len(requests) == 1
        if target == _HEAD and self._written and self._is_alone:
            await self._send_own_writes(deadline_s)
        while True:
            seen_before = self.head_seen
            reply = await self._store.call(*_READ(read_keys, (target, plan, prefix, *GROUPS)))
            head, is_sealed, now_ms, stored, *found = reply
            self._log.found_stream(bool(is_sealed))
            deadline_s = max(deadline_s, self._store.loading_at_s + 2 * self._store.timeout_s)
            try:
                lowest = min(map(current_checkpoint, self._groups, stored))
            except Outdated:
                await self._upgrade()
                deadline_s = time.monotonic() + self._store.timeout_s
                continue
            except Rebuilding:
                if time.monotonic() > deadline_s:
                    raise
                await self._projector.wait_for_rebuild()
                continue
            if found:
                break
            # The target stays fixed, or a reader could chase busy writers for ever.
            target = head if target == _HEAD else min(target, head)
            behind = target - lowest.position
            if time.monotonic() > deadline_s:
                raise Unavailable(f"the views are {behind:,} events behind the log; try again")
            if behind > BATCH_ENTRIES:
                self._projector.turns.expect_rivals()
            await self._wait(self._catch_up(target), deadline_s)

        self._clock_offset_ms = now_ms - time.time() * 1000
        if lowest.position >= self._written:
            self._written = 0
        if self._catching_up is None:
            self._projector.last_seen = stored
        self.mark = mark = Mark(lowest.position, lowest.stamp)
        if self.head_seen is seen_before or head >= self.head_seen.position:  # else an append saw further
            self.head_seen = HeadSeen(head, time.monotonic())
        replies = iter(found[0])
        values = {which: list(islice(replies, len(request))) for which, request in distinct.items()}
        return [Snapshot(values[id(request)], mark, now_ms) for request, _ in requests]

    async def _send_own_writes(self, deadline_s: float) -> None:
        """A read follows their commit without waiting for the reply. If it overtakes, it asks again."""
        catch_up = self._catch_up(written := self._written)
        if self._projector.sending_through < written:
            await asyncio.sleep(0)  # with all that it needs at hand, the catch-up sends it in one step
        if self._projector.sending_through < written:
            await self._wait(catch_up, deadline_s)

    async def _wait(self, catch_up: asyncio.Task[None], deadline_s: float) -> None:
        await asyncio.wait([catch_up], timeout=deadline_s - time.monotonic())
        if catch_up.done():
            catch_up.result()

    def _catch_up(self, target: int) -> asyncio.Task[None]:
        """One catch-up a process. It outlives a reader's deadline, so the next reader starts further on."""
        self._target = self._asked_through = max(self._target, target)
        if self._catching_up is None:
            self._catching_up = asyncio.create_task(self._advance_to_target(), context=contextvars.Context())
            self._catching_up.add_done_callback(_log_failure)
        return self._catching_up

    async def _advance_to_target(self) -> None:
        try:
            while True:
                asked = self._target  # a write may raise it after the batch has read the head
                try:
                    progress = await self._projector.advance(asked)
                except Outdated:
                    await self._upgrade()
                    continue
                at_head = progress.at_head and asked == self._target
                if at_head or progress.position >= self._target:
                    break
            if progress.position >= self._written:
                self._written = 0
        finally:
            self._catching_up, self._target = None, 0

    def _follow_append(self, position: int, at: int, workers_live: bool, quiet_s: float) -> None:
        previous = self.head_seen.position
        self._written, self._workers_live = position, workers_live
        self.head_seen = HeadSeen(position, time.monotonic())
        if workers_live:
            self._projector.last_seen = ()
        self._clock_offset_ms = at - time.time() * 1000
        # A writer that reads between its writes would only wait for the batch.
        is_lone_and_awaited = position == previous + 1 and quiet_s > 0
        reads_back, self._reads_back = self._reads_back and is_lone_and_awaited, False
        gathering = quiet_s <= _QUIET_S and position - self._asked_through < _SMALL_BATCH and not reads_back
        busy = gathering or (self._projector.turns.contended and quiet_s < _BUSY_DELAY_S)
        delay_s = _WORKER_DELAY_S if workers_live else _BUSY_DELAY_S if busy else 0.0
        if self._timer is not None:
            if self._timer_delay_s <= delay_s:
                return
            self._timer.cancel()
        self._timer_delay_s = delay_s
        self._timer = asyncio.get_running_loop().call_later(delay_s, self._project_written)

    def _project_written(self) -> None:
        self._timer = None
        if self._written:
            self._catch_up(self._written)


def _log_failure(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()) is not None:
        logger.info("could not bring the views up to date: %s", error)
