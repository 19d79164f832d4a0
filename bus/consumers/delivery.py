"""Delivers events to one consumer in order: retries, parking and the checkpoint."""

import logging
import random
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import anyio

from acmi_bus.bus.consumers.progress import ConsumerState, Failure, Parked, Progress
from acmi_bus.bus.core import Capability, Entries, Entry, Handle, Mark, Part
from acmi_bus.bus.core.log import BATCH_ENTRIES
from acmi_bus.schemas import limits
from acmi_bus.schemas.errors import InvalidArgument, Unavailable

logger = logging.getLogger(__name__)

MAX_PARKED = 10_000

# A slow handler gets a fresh batch this often, so that it saves progress and sees deletions.
_STEP_S = 1.0
_FEWEST_READ = 16


class Batch(NamedTuple):
    entries: Sequence[Entry]
    through: Mark  # where the checkpoint stands once they are delivered


class CaughtUp(NamedTuple):
    wake_names: Sequence[str]  # the wake-ups after which there may be more


ReadBatch = Callable[[int, int], Awaitable[Batch | CaughtUp]]  # after a position, at most so many


class DeliveryFailed(Exception):
    """A failure whose text quotes no event, so it may be stored."""

    def __init__(self, reason: str, retry_after_s: float = 0) -> None:
        super().__init__(reason)
        self.retry_after_s = retry_after_s


class Disabled(DeliveryFailed):
    """The receiver wants nothing more. Delivery stops at this event until the operator asks for a retry."""


@dataclass(frozen=True)
class Retries:
    attempts: int | None  # None: never park
    backoff_s: float
    factor: int
    longest_s: float
    timeout_s: float | None = None  # of one attempt

    def __post_init__(self) -> None:
        if self.attempts is not None and (type(self.attempts) is not int or self.attempts < 1):
            raise InvalidArgument("must be a whole number, 1 or more", field="attempts")
        if not 0 < self.backoff_s <= self.longest_s:
            raise InvalidArgument(f"must be over 0 and at most {self.longest_s:g} seconds", field="backoff_s")
        if self.timeout_s is not None and not self.timeout_s > 0:
            raise InvalidArgument("must be over 0 seconds, or None", field="timeout_s")

    def pause_s(self, attempts: int, error: Exception) -> float:
        pause_s = self.backoff_s * float(self.factor) ** min(attempts - 1, 64) * random.uniform(1, 1.2)
        asked_s = error.retry_after_s if isinstance(error, DeliveryFailed) else 0
        return min(max(pause_s, asked_s), self.longest_s)


class Delivery(Capability):
    """A `Runner` calls it, and its lease keeps any other from working for the same consumer."""

    _entries = Part(Entries)

    def __init__(
        self,
        handle: Handle,
        progress: Progress,
        read: ReadBatch,
        retries: Retries,
        deliver: Callable[[Entry], Awaitable[object]],
        deliver_all: Callable[[Sequence[Entry]], Awaitable[object]] | None = None,
    ) -> None:
        super().__init__(handle)
        self._progress = progress
        self._read_batch = read
        self._retries = retries
        self._deliver = deliver
        self._deliver_all = deliver_all
        self._count = BATCH_ENTRIES

    async def step(self, state: ConsumerState) -> float | CaughtUp:
        """Deliver for about a second at most. Returns how many seconds to pause before the next step."""
        if state.is_disabled:
            return limits.LOOK_AGAIN_SECONDS
        if state.retry is not None:
            await self._retry_parked(state, state.retry)
            return 0
        if state.failure and (left_s := (state.failure.retry_at_s or 0) - time.time()) > 0:
            return left_s
        batch = await self._read_batch(state.position, self._count)
        if isinstance(batch, CaughtUp):
            if state.failure:  # the event has been deleted since
                await self._progress.save(state, state.trail[0])
            return batch
        if self._deliver_all and len(batch.entries) > 1 and not state.failure:
            try:
                with self._time_limit():
                    await self._deliver_all(batch.entries)
            except Unavailable:
                raise
            except Exception:
                logger.info("consumer %s failed on a batch; trying its events singly", self._progress.name)
            else:
                await self._save(state, batch.through)
                return 0
        await self._deliver_each(state, batch)
        return 0

    async def _deliver_each(self, state: ConsumerState, batch: Batch) -> None:
        deliver, deadline_s = self._deliver, time.monotonic() + _STEP_S
        entries, done = batch.entries, 0
        try:
            with self._time_limit():
                for entry in entries:
                    await deliver(entry)
                    done += 1
                    if time.monotonic() > deadline_s:
                        break
        except BaseException as error:
            reached = entries[done - 1].mark if done else state.trail[0]
            if isinstance(error, Exception) and not isinstance(error, Unavailable):
                return await self._fail(state, reached, entries[done], error)
            if done:  # a stop, or an outage of the bus, is not the event's fault
                with suppress(Unavailable):
                    await self._save(state, reached)
            raise
        is_whole = done == len(entries)
        self._count = min(max(2 * (self._count if is_whole else done), _FEWEST_READ), BATCH_ENTRIES)
        await self._save(state, batch.through if is_whole else entries[done - 1].mark)

    @contextmanager
    def _time_limit(self) -> Iterator[None]:
        """One timer a step, since one an event would cost more than a quick handler does."""
        timeout_s = self._retries.timeout_s
        with anyio.move_on_after(timeout_s and timeout_s + _STEP_S) as limit:
            yield
        if limit.cancelled_caught:
            raise DeliveryFailed(f"the handler took over {timeout_s:g} s")

    async def _save(
        self, state: ConsumerState, mark: Mark, failure: Failure | None = None, park: Parked | None = None
    ) -> None:
        with anyio.CancelScope(shield=True):  # or a stop would have delivered events sent again
            await self._progress.save(state, mark, failure, park)

    async def _fail(self, state: ConsumerState, reached: Mark, entry: Entry, error: Exception) -> None:
        if isinstance(error, Disabled):
            logger.error("consumer %s is disabled: %s", self._progress.name, error)
            return await self._save(state, reached, state.failure_with(str(error), None))
        earlier = state.failure
        attempts = 1 + (earlier.attempts if earlier and earlier.position == entry.position else 0)
        limit, name, reason = self._retries.attempts, self._progress.name, _kind_of(error)
        self._count = _FEWEST_READ
        # With no room left the consumer waits at this event: nothing is dropped to make room.
        if limit is not None and attempts >= limit and state.parked < MAX_PARKED:
            logger.error(
                "consumer %s parked event %d after %d attempts: %s",
                *(name, entry.position, attempts, reason),
                exc_info=None if isinstance(error, DeliveryFailed) else error,
            )
            note = self._note(entry, attempts, reason)
            return await self._save(state, entry.mark, park=note)
        pause_s = self._retries.pause_s(attempts, error)
        logger.warning(
            "consumer %s will try event %d again in %.1f s: %s",
            *(name, entry.position, pause_s, reason),
            exc_info=None if isinstance(error, DeliveryFailed) or attempts > 1 else error,
        )
        failure = Failure(entry.position, attempts, reason, time.time() + pause_s)
        await self._save(state, reached, failure)

    async def _retry_parked(self, state: ConsumerState, position: int) -> None:
        note = await self._progress.parked_at(position)
        entries = await self._entries.undeleted_at([position])
        if note and entries and entries[0].stamp == note["stamp"]:
            try:
                with self._time_limit():
                    await self._deliver(entries[0])
            except Unavailable:
                raise
            except Disabled as error:
                return await self._fail(state, state.trail[0], entries[0], error)
            except Exception as error:
                reason = _kind_of(error)
                logger.warning("consumer %s keeps event %d parked: %s", self._progress.name, position, reason)
                return await self._progress.keep_parked(self._note(entries[0], note["attempts"] + 1, reason))
        await self._progress.unpark([position])

    def _note(self, entry: Entry, attempts: int, reason: str) -> Parked:
        return self._progress.parking_note(entry.position, entry.stamp, entry.type, attempts, reason)


def _kind_of(error: Exception) -> str:
    if isinstance(error, DeliveryFailed):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
