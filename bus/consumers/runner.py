"""Keeps one consumer running in this process for as long as it holds the consumer's lease."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial

import anyio

from acmi_bus.bus.consumers import keys
from acmi_bus.bus.consumers.delivery import CaughtUp
from acmi_bus.bus.consumers.progress import ConsumerState, Progress, Start
from acmi_bus.bus.core import Engine, Mark
from acmi_bus.bus.core.lease import Lease, renewing
from acmi_bus.bus.core.outages import outlast_outages
from acmi_bus.schemas import limits
from acmi_bus.schemas.errors import NotFound, Unavailable

logger = logging.getLogger(__name__)

LEASE_S = 15

Step = Callable[[ConsumerState], Awaitable[float | CaughtUp]]  # as `Delivery.step`


class Runner:
    def __init__(self, engine: Engine, progress: Progress, step: Step, lease_s: float = LEASE_S) -> None:
        self._engine = engine
        self._progress = progress
        self._step = step
        self._lease = Lease(engine.store, keys.lease_name(progress.name), lease_s)
        self._lease_s = lease_s
        self._trail: list[Mark] = []

    async def run(self, start: Start | None, *, follow: bool = True) -> None:
        """Until cancelled; without `follow`, until the consumer has all that the log holds now.

        With no `start` it never creates the consumer, and raises NotFound once that has been removed.
        """
        self._may_create = start is not None
        if start is not None:
            known = await self._progress.load()
            self._trail = known.trail if known else await self._progress.trail_at(start)
        target = None if follow else await self._engine.log.head()
        try:
            work = partial(self._take_turns, target)
            await (outlast_outages(f"consumer {self._progress.name}", work) if follow else work())
        finally:
            with anyio.move_on_after(1, shield=True):
                await self._lease.release()
                await self._progress.wake()  # a standby need not wait for its next look

    async def _take_turns(self, target: int | None) -> None:
        with self._engine.listener.watch() as standby:
            while not _has_reached(await self._state(), target):
                if await self._lease.hold():
                    await self._work_while_held(target)
                else:
                    await standby.wait([self._progress.wake_name], self._lease_s / 3)

    async def _work_while_held(self, target: int | None) -> None:
        with anyio.CancelScope(deadline=self._turn_deadline()) as turn:
            async with renewing(
                f"consumer {self._progress.name}", partial(self._renew, turn), self._lease_s / 10
            ):
                await self._work(target)
        if turn.cancelled_caught:
            logger.warning(
                "consumer %s could not renew its lease in time, and stopped its handler. "
                "If the handler blocks, make it a plain function or raise lease_s",
                self._progress.name,
            )

    async def _renew(self, turn: anyio.CancelScope) -> bool:
        """The turn's deadline stops the handler before the lease can pass to another runner."""
        is_held = await self._lease.hold()
        turn.deadline = self._turn_deadline() if is_held else 0
        return is_held

    def _turn_deadline(self) -> float:
        # Less than two thirds, because `hold` may answer from a renewal that is a third of a lease old.
        return anyio.current_time() + self._lease_s * 0.6

    async def _work(self, target: int | None) -> None:
        listener, own = self._engine.listener, self._progress.wake_name
        with listener.watch() as news, listener.watch() as commands:
            while not _has_reached(state := await self._state(), target):
                if not await self._lease.hold():  # as after a handler that blocked the event loop
                    return
                outcome = await self._step(state)
                if isinstance(outcome, CaughtUp):
                    if target is not None:
                        raise Unavailable("the log lost its newest events, as after a failover; run again")
                    await news.wait([*outcome.wake_names, own], limits.WAIT_SECONDS)
                elif outcome:
                    await commands.wait([own], outcome)

    async def _state(self) -> ConsumerState:
        while (state := await self._progress.load()) is None:  # new, or lost in a failover
            if not self._may_create:
                raise NotFound(f"the consumer {self._progress.name!r} has been removed")
            await self._progress.create(self._trail)
        self._trail = state.trail
        return state


def _has_reached(state: ConsumerState, target: int | None) -> bool:
    return target is not None and state.position >= target and state.retry is None
