"""A job: the command, run once under a claim, from its start to the post that says how it ended."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from acmi_bus.bus import (
    Bus,
    BusError,
    Claim,
    Ended,
    Ending,
    InvalidArgument,
    TakenMail,
    Unavailable,
    outlast_outages,
)
from acmi_bus.cli.hosts import settings_file
from acmi_bus.cli.output import plain
from acmi_bus.cli.runner import briefs
from acmi_bus.cli.runner.command import Command, in_words
from acmi_bus.cli.runner.family import VARIABLE, Family
from acmi_bus.cli.runner.guard import Guard

logger = logging.getLogger(__name__)

_LAST_ACT_S = 1  # a command may have given its claim back itself, and be about to exit
_SHOWN_LINES = 5


@dataclass(frozen=True)
class JobOptions:
    command: Sequence[str]
    timeout_s: float
    ttl_s: float
    done_on_success: bool


class Jobs:
    """A job is never cancelled. It is told to stop, so that it always gets to clear up."""

    def __init__(self, bus: Bus, options: JobOptions, guard: Guard) -> None:
        self._bus = bus
        self._options = options
        self._guard = guard
        self._families: list[Family] = []
        self._stopping = asyncio.get_running_loop().create_future()

    def stop(self) -> None:
        self._stopping.set_result(None)

    async def for_item(self, claim: Claim) -> None:
        done_on_success = self._options.done_on_success
        brief = briefs.for_item(claim, done_on_success=done_on_success)
        await self._run(
            claim, brief, partial(self._bus.runs.end_item, claim, done_on_success=done_on_success)
        )

    async def for_mail(self, mail: TakenMail) -> None:
        await self._run(mail.claim, briefs.for_mail(mail), partial(self._bus.runs.end_mail, mail))

    async def _run(self, claim: Claim, brief: str, end: Callable[[Ending], Awaitable[Ended]]) -> None:
        family, holding = Family.to_come(claim.fence or ""), asyncio.create_task(self._bus.runs.hold(claim))
        self._families.append(family)
        self._guard(self._families)
        try:
            try:
                command = Command(self._options.command, self._environment(claim), brief, family)
            except OSError as error:  # no fault of the item's, and the next would fare no better
                await self._record(claim, end, Ending("interrupted", f"could not start: {error.strerror}"))
                raise InvalidArgument(
                    f"cannot start {self._options.command[0]!r}: {error.strerror}"
                ) from None
            try:
                self._guard(self._families)
                await _show(f"{claim.resource}: started")
                ending = await self._watch(command, holding)
            finally:
                await command.close()
        finally:
            holding.cancel()
            self._families.remove(family)
            self._guard(self._families)
        # A service manager signals the command too, and that may be noticed first.
        if ending.outcome == "failed" and self._stopping.done():
            ending = replace(ending, outcome="interrupted")
        ending = replace(ending, output=command.tail.text())
        if ended := await self._record(claim, end, ending):
            lines = ending.output.splitlines()[-_SHOWN_LINES:] if ended.kind == "run-failed" else []
            await _show(f"{claim.resource}: {ended.words}", *(f"    {line}" for line in lines))

    def _environment(self, claim: Claim) -> dict[str, str]:
        # The file's settings are in ours already, and would win over the identity below.
        env = {name: value for name, value in os.environ.items() if name != settings_file.VARIABLE}
        return env | {
            "ACMI_AGENT_ID": claim.holder or "",
            "ACMI_PROJECT": self._bus.caller.project or claim.project or "*",
            "ACMI_HOME": str(self._bus.settings.home),
            "ACMI_WORK_ID": claim.item["work_id"] if claim.item else "",
            VARIABLE: claim.fence or "",
        }

    async def _watch(self, command: Command, holding: asyncio.Task[bool]) -> Ending:
        """Returns when the command has exited, or must be stopped."""
        exited, loop = command.exited, asyncio.get_running_loop()
        deadline_s = loop.time() + self._options.timeout_s

        async def until(timeout_s: float, *also: asyncio.Task[bool]) -> None:
            await asyncio.wait(
                [exited, self._stopping, *also], timeout=timeout_s, return_when="FIRST_COMPLETED"
            )

        await until(self._options.timeout_s, holding)
        is_lost = holding.done() and not holding.result()
        if holding.done():
            await until(_LAST_ACT_S if is_lost else deadline_s - loop.time())
        if exited.done():
            return Ending("failed" if exited.result() else "succeeded", in_words(exited.result()))
        if self._stopping.done():
            return Ending("interrupted", "was stopped with its runner")
        if is_lost:
            return Ending("failed", "was stopped, because its claim had ended")
        return Ending("failed", f"timed out after {self._options.timeout_s:g} s")

    async def _record(
        self, claim: Claim, end: Callable[[Ending], Awaitable[Ended]], ending: Ending
    ) -> Ended | None:
        """Waits out an outage, unless the runner is stopping."""
        as_job = self._bus.as_caller(replace(self._bus.caller, job=claim.fence))

        async def record() -> Ended | None:
            try:
                await as_job.fleet.note_exit()
                ended = await end(ending)
                await as_job.claims.release_all()
            except BusError as error:
                if isinstance(error, Unavailable) and not self._stopping.done():
                    raise
                logger.warning(
                    "could not record the end of %s, so it will lapse: %s", plain(claim.resource), error
                )
                return None
            return ended

        return await outlast_outages(f"the end of {plain(claim.resource)}", record)


async def _show(*lines: str) -> None:
    """On a thread, so that a terminal which has been paused does not keep claims from being renewed."""
    await asyncio.to_thread(print, "".join(f"{plain(line)}\n" for line in lines), end="", flush=True)
