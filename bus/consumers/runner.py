"""Keeps one consumer running in this process for as long as it holds the consumer's lease."""

import logging
from functools import partial

import anyio

from acmi_bus.bus.consumers import keys
from acmi_bus.bus.consumers.delivery import Delivery
from acmi_bus.bus.consumers.progress import ConsumerState, Progress, Start
from acmi_bus.bus.core import Engine, Mark
from acmi_bus.bus.core.lease import Lease, renewing
from acmi_bus.bus.core.listener import ANYTHING
from acmi_bus.bus.core.outages import outlast_outages
from acmi_bus.schemas import limits
from acmi_bus.schemas.errors import Unavailable

logger = logging.getLogger(__name__)


class Runner:
    def __init__(self, engine: Engine, progress: Progress, delivery: Delivery, lease_s: float) -> None:
        self._engine = engine
        self._progress = progress
        self._delivery = delivery
        self._lease = Lease(engine.store, keys.lease_name(progress.name), lease_s)
        self._lease_s = lease_s
        self._trail: list[Mark] = []

    async def run(self, start: Start, *, follow: bool) -> None:
        """Until cancelled; without `follow`, until the consumer has all that the log holds now."""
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
        with listener.watch() as news, listener.watch() as orders:
            while not _has_reached(state := await self._state(), target):
                if not await self._lease.hold():  # as after a handler that blocked the event loop
                    return
                pause_s = await self._delivery.step(state)
                if pause_s is None and target is not None:
                    raise Unavailable("the log lost its newest events, as after a failover; run again")
                if pause_s is None:
                    await news.wait([ANYTHING, own], limits.WAIT_SECONDS)
                elif pause_s:
                    await orders.wait([own], pause_s)

    async def _state(self) -> ConsumerState:
        while (state := await self._progress.load()) is None:  # new, or lost in a failover
            await self._progress.place(self._trail, replace=False)
        self._trail = state.trail
        return state


def _has_reached(state: ConsumerState, target: int | None) -> bool:
    return target is not None and state.position >= target and state.retry is None
