"""The runner's loop: take mail or an item whenever there is room for a job."""

import asyncio
import logging
import secrets
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from acmi_bus.bus import Bus, BusError, Claim, TakenMail, Watch, outlast_outages
from acmi_bus.cli.runner.caps import HourlyCap, Wakes, is_from_a_person
from acmi_bus.cli.runner.guard import Guard
from acmi_bus.cli.runner.jobs import JobOptions, Jobs

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options(JobOptions):
    jobs: int
    drain: bool
    starts_per_hour: int | None
    wakes_per_hour: int


class Runner:
    def __init__(self, bus: Bus, options: Options, guard: Guard) -> None:
        """`bus` acts as the agent."""
        self._agent = bus.as_caller(replace(bus.caller, job=None))
        # As a job itself, so that its claims are told from those of other runners with the same name.
        self._bus = bus.as_caller(replace(bus.caller, job=f"runner-{secrets.token_hex(8)}"))
        self._options = options
        self._jobs = Jobs(self._bus, options, guard)
        self._running: set[asyncio.Task[None]] = set()
        self._starts = HourlyCap(options.starts_per_hour, "--starts-per-hour")
        # Apart, so that two agents who chatter do not hold up the queue.
        self._mail_wakes = HourlyCap(options.wakes_per_hour, "--wakes-per-hour")
        self._item_wakes = HourlyCap(options.wakes_per_hour, "--wakes-per-hour")
        self._wakes = Wakes(0)
        self._reported: set[HourlyCap] = set()
        self._has_mail_job = False
        self._is_held_back = False  # a cap keeps it from something that it could take
        self._take_key = secrets.token_hex(16)

    async def run(self) -> bool:
        """With `drain` it returns: True once nothing is left, and False if a cap stands in the way."""
        self._wakes = Wakes(await self._agent.sessions.spawn())
        try:
            with self._bus.log.watch() as watch:
                while await outlast_outages("the runner", lambda: self._step(watch)):
                    pass
            return not self._is_held_back
        finally:
            await self._close()

    async def _step(self, watch: Watch) -> bool:
        """False once it has drained."""
        for task in [task for task in self._running if task.done()]:
            self._running.remove(task)
            task.result()
        if len(self._running) >= self._options.jobs:
            await asyncio.wait(self._running, return_when=asyncio.FIRST_COMPLETED)
            return True
        self._is_held_back = False
        if job := await self._take_mail() or await self._take_item():
            self._starts.count()
            self._running.add(task := asyncio.create_task(job))
            task.add_done_callback(lambda _: watch.woken.set())
        elif self._options.drain and not self._running and not await self._expects_more():
            return False
        else:
            await self._bus.runs.wait(watch, briefly=self._options.drain or self._is_held_back)
        return True

    async def _take_mail(self) -> Coroutine[Any, Any, None] | None:
        if self._has_mail_job or not (messages := await self._bus.runs.unseen_mail()):
            return None
        if cap := self._cap_on_mail(is_from_a_person(messages)):
            await self._report(cap)
            return None
        if (mail := await self._bus.runs.take_mail(ttl_s=self._options.ttl_s)) is None:
            return None
        if not is_from_a_person(mail.messages):
            self._mail_wakes.count()
        self._has_mail_job = True
        return self._deal_with(mail)

    async def _deal_with(self, mail: TakenMail) -> None:
        await self._jobs.for_mail(mail)
        self._has_mail_job = False

    async def _take_item(self) -> Coroutine[Any, Any, None] | None:
        if not self._starts.is_reached and (claim := await self._next_item()):
            return self._jobs.for_item(claim)
        if (cap := self._cap_on_items()) and await self._bus.runs.expects_work(ready_now=True):
            await self._report(cap)
        return None

    async def _next_item(self) -> Claim | None:
        # The key outlasts an outage, so that a claim whose reply was lost is found again.
        claim = await self._bus.claims.next(
            ttl_s=self._options.ttl_s,
            only=self._wakes.is_exempt if self._item_wakes.is_reached else None,
            idempotency_key=self._take_key,
        )
        self._take_key = secrets.token_hex(16)
        if not claim.candidate or (claim.expires_at or 0) <= self._bus.now_ms():
            return None
        if not self._wakes.is_exempt(claim.candidate):
            self._item_wakes.count()
        self._wakes.note_start(claim.candidate)
        return claim

    def _cap_on_mail(self, is_a_persons: bool) -> HourlyCap | None:
        caps = [self._starts] if is_a_persons else [self._starts, self._mail_wakes]
        return next((cap for cap in caps if cap.is_reached), None)

    def _cap_on_items(self) -> HourlyCap | None:
        return next((cap for cap in (self._starts, self._item_wakes) if cap.is_reached), None)

    async def _expects_more(self) -> bool:
        if await self._bus.runs.expects_work():
            if not (cap := self._cap_on_items()):
                return True
            if cap is self._item_wakes and await self._bus.runs.expects_work(only=self._wakes.is_exempt):
                return True
            await self._report(cap)
        messages = await self._bus.runs.unseen_mail()
        return bool(messages) and not self._cap_on_mail(is_from_a_person(messages))

    async def _report(self, cap: HourlyCap) -> None:
        """Once for each cap. A cap on wakes may mean a loop, which only a person can judge."""
        self._is_held_back = True
        if cap in self._reported:
            return
        agent = self._bus.caller.agent
        words = f"The runner of {agent} has reached its cap, {cap.option} {cap.limit}, with more to start."
        if cap is not self._starts:
            words += " Check that agents are not keeping each other busy, and raise the cap if they are not."
            await self._agent.timeline.append(f"agent:{agent}", kind="hitl-required", summary=words)
        logger.warning("%s", words)
        self._reported.add(cap)

    async def _close(self) -> None:
        self._jobs.stop()
        closing = asyncio.ensure_future(self._leave())
        while not closing.done():
            with suppress(asyncio.CancelledError):  # a signal that comes now has nothing left to stop
                await asyncio.wait([closing])
        closing.result()

    async def _leave(self) -> None:
        outcomes = await asyncio.gather(*self._running, return_exceptions=True)
        with suppress(BusError):
            await self._bus.claims.release_all()  # one may have been granted as the signal came
            await self._agent.fleet.note_exit()
        for outcome in filter(None, outcomes):
            raise outcome
