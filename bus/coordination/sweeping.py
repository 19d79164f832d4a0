"""Announces what falls due while nobody writes: lapsed claims, overdue requests and stalled work."""

import asyncio
from typing import NamedTuple

from acmi_bus.bus.coordination.claims.holdings import EXPIRIES
from acmi_bus.bus.coordination.claims.lapses import Lapses
from acmi_bus.bus.coordination.escalation import Escalations
from acmi_bus.bus.coordination.handoffs import UNESCALATED
from acmi_bus.bus.coordination.work import items
from acmi_bus.bus.coordination.work.news import WorkNews
from acmi_bus.bus.coordination.work.queue import WorkQueue
from acmi_bus.bus.core import Capability, Part
from acmi_bus.bus.core.indexes import first_number
from acmi_bus.bus.core.listener import DEADLINES
from acmi_bus.bus.redis import each
from acmi_bus.schemas import limits
from acmi_bus.schemas.coordination import STALLED_AFTER
from acmi_bus.schemas.times import Moment, moment_ms

_PAUSE_S = 0.25  # between looks, since a busy fleet makes new deadlines all the time


class Swept(NamedTuple):
    lapsed_claims: int
    overdue_requests: int
    stalled_work: int


class Sweeper(Capability):
    _escalations = Part(Escalations)
    _lapses = Part(Lapses)
    _news = Part(WorkNews)
    _queue = Part(WorkQueue)

    async def sweep(self, *, stalled_after: Moment = STALLED_AFTER) -> Swept:
        """Announce lapsed claims, overdue requests and stalled work, each once, whoever else is sweeping."""
        lapsed = await self._lapses.log_all()
        await self._queue.promote_due()
        await self._news.announce()
        return Swept(
            lapsed,
            await self._escalations.of_requests(),
            await self._escalations.of_work(stalled_after),
        )

    async def until_sweep_is_due(self) -> None:
        """Returns once `sweep` has something to announce."""
        indexes = (EXPIRIES, UNESCALATED, items.UNESCALATED, items.NEWS)
        with self._engine.listener.watch() as watch:
            while True:
                snapshot = await self._read(each(map(first_number, indexes)))
                now_ms = snapshot.now_ms
                cutoffs = (now_ms, now_ms, moment_ms(STALLED_AFTER, "stalled_after", now_ms), now_ms)
                left_ms = [
                    at - cutoff for at, cutoff in zip(snapshot.value, cutoffs, strict=True) if at is not None
                ]
                if (left_s := min([*left_ms, limits.LOOK_AGAIN_SECONDS * 1000]) / 1000) <= 0:
                    return
                if await watch.wait([DEADLINES], left_s):
                    await asyncio.sleep(_PAUSE_S)
