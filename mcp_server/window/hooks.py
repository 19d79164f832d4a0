"""What a window's hooks do at each moment of a session, whichever way the host runs them."""

import asyncio
import json
import logging
import secrets
import subprocess
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from acmi_bus.bus import BusError, Forbidden, outlast_outages
from acmi_bus.mcp_server.window import notice
from acmi_bus.mcp_server.window.dialects import DIALECTS
from acmi_bus.mcp_server.window.edit_check import check_edit
from acmi_bus.mcp_server.window.hook_event import HookEvent, log_failure
from acmi_bus.mcp_server.window.hook_socket import IDLE_S, WAKE
from acmi_bus.mcp_server.window.ledger import Ledger, Session, digest, open_ledger
from acmi_bus.mcp_server.window.session_mail import SessionMail
from acmi_bus.mcp_server.window.unasked import UnaskedRecall
from acmi_bus.mcp_server.window.window import Window

logger = logging.getLogger(__name__)

_DEADLINE_S = 12  # hosts are told to wait 15
_BUS_TIMEOUT_S = 9  # sooner, so that a bus which does not answer counts as down
_HURRIED_S = 0.25  # after a failure, so that a bus which is down does not slow every tool call
_WAITER_POLL_S = 5
_WARNINGS = 3  # of edits made side by side


class HookAnswer(NamedTuple):
    text: str = ""  # JSON for the host; with the status WAKE, words for the model
    status: int = 0


class Hooks:
    def __init__(self, window: Window, *, is_resident: bool = True) -> None:
        """Unless `is_resident`, this process answers one hook, so nothing watches or renews between hooks."""
        self.window = window
        self._is_resident = is_resident
        self._has_briefed = False
        self._news_seen: dict[str, int] = {}  # by session: `window.news` when it had been shown all mail
        self._warnings: list[str] = []
        self._unasked = UnaskedRecall(window, self._session)
        self._waiters: dict[str, asyncio.Task[str]] = {}

    async def answer(self, event: HookEvent) -> HookAnswer:
        """Whatever goes wrong, the answer is empty, and the host goes on."""
        try:
            if event.moment == "idle":
                text = "" if event.is_unattended else await self._wait_as_only_waiter(event)
                return HookAnswer(text, WAKE if text else 0)
            async with asyncio.timeout(_DEADLINE_S):
                reply = await self._reply(event)
            return HookAnswer(json.dumps(reply) if reply else "")
        except Exception as error:
            log_failure(event.moment, error)
            return HookAnswer()

    async def _reply(self, event: HookEvent) -> dict[str, Any] | None:
        dialect = DIALECTS[event.host]
        match event.moment:
            case "start" | "busy" if text := await self._context(event):
                return dialect.context(event.name, text)
            case "edit" if text := await self._refusal(event):
                return dialect.refusal(text)
            case "stop" if text := await self._stop(event):
                return dialect.interruption(text)
            case "compacting":
                async with self._session(event) as (_, session):
                    session.briefed_as = None
                    self._news_seen.pop(event.session, None)
                async with self._using_bus(event):
                    await self.window.leave_last_words()
            case "compacted":
                async with self._using_bus(event):
                    await self.window.leave_last_words(event.text("compact_summary"))
        return None

    async def _context(self, event: HookEvent) -> str:
        window, is_start = self.window, event.moment == "start"
        if not is_start:
            await self._note_activity(event, is_busy=True)
        if event.fields.get("agent_id"):
            return ""  # what a subagent is shown never reaches the agent that the mail is for
        if waiter := self._waiters.pop(event.session, None):
            waiter.cancel()
        await self._unasked.search(event)
        text, news = "", window.news
        if is_start or self._news_seen.get(event.session) != news:
            async with self._using_bus(event) as (mail, session):
                session.waiter, news = "", window.news
                if is_start or session.briefed_as != window.lease:
                    text = await mail.briefing(with_last_words=not self._has_briefed)
                    self._has_briefed = True
                else:
                    text = await mail.news(
                        room=notice.ROOM - sum(map(DIALECTS[event.host].length, self._warnings))
                    )
            if self._is_resident and not mail.has_more:
                self._news_seen[event.session] = news
        warnings, self._warnings = self._warnings, []
        text = "\n\n".join(filter(None, [*warnings, text]))
        return "\n\n".join(filter(None, [text, await self._unasked.text(event, beside=text)]))

    async def _refusal(self, event: HookEvent) -> str:
        if not (files := event.edited_files()):
            return ""
        async with self._using_bus(event):
            verdict = await check_edit(self.window, files)
        # Shown by the hook after the edit, since not every host takes context before one.
        if verdict.warning:
            self._warnings = [*self._warnings, verdict.warning][-_WARNINGS:]
        return verdict.refusal

    async def _stop(self, event: HookEvent) -> str:
        window, text = self.window, ""
        await self._note_activity(event, is_busy=False)
        window.last_message = event.text("last_assistant_message", "prompt_response") or window.last_message
        # Hosts differ in how they say that a turn has been interrupted, so we remember it ourselves.
        async with self._session(event) as (_, session):
            is_second, session.was_interrupted = session.was_interrupted, False
        user_stopped_it = event.fields.get("status", "completed") != "completed"
        if not (is_second or user_stopped_it) and self._news_seen.get(event.session) != window.news:
            async with self._using_bus(event) as (mail, session):
                session.was_interrupted = bool(text := await mail.interruption())
        if event.host == "codex" and self._is_resident and not text:
            self._start_waiter(event, self._nudge_codex(event))
        return text

    async def _note_activity(self, event: HookEvent, *, is_busy: bool) -> None:
        if self._is_resident:
            self.window.note_activity(is_busy=is_busy)
        else:
            async with self._using_bus(event):
                with suppress(Forbidden):  # a read-only token can still be told of its mail
                    await self.window.ask("window_renew")

    def _start_waiter(self, event: HookEvent, waiting: Coroutine[Any, Any, str]) -> asyncio.Task[str]:
        if earlier := self._waiters.get(event.session):
            earlier.cancel()
        self._waiters[event.session] = asyncio.create_task(waiting)
        return self._waiters[event.session]

    async def _wait_as_only_waiter(self, event: HookEvent) -> str:
        waiter = self._start_waiter(event, self._until_direct_mail(event, shows=True))
        try:
            await asyncio.wait([waiter], timeout=IDLE_S)
            return waiter.result() if waiter.done() and not waiter.cancelled() else ""
        finally:
            waiter.cancel()

    async def _until_direct_mail(self, event: HookEvent, *, shows: bool) -> str:
        """Ends with "" once the session is busy again, or has a newer waiter, in whichever process."""
        name, window = secrets.token_hex(8), self.window
        async with self._session(event) as (_, session):
            session.waiter = name

        async def look() -> str:
            async with self._using_bus(event, is_background=True) as (mail, session):
                return await mail.interruption(shows=shows) if session.waiter == name else ""

        seen = window.direct_news if self._news_seen.get(event.session) == window.news else -1
        while session.waiter == name:
            window.watch_mail()
            with suppress(TimeoutError):
                await asyncio.wait_for(
                    window.until_direct_news(seen), None if self._is_resident else _WAITER_POLL_S
                )
                seen = window.direct_news
                if text := await outlast_outages("an idle window", look):
                    return text
            async with self._session(event) as (_, session):
                pass
        return ""

    async def _nudge_codex(self, event: HookEvent) -> str:
        """It takes the message for its user's, so that is fixed; the hook at that prompt brings the mail."""
        if await self._until_direct_mail(event, shows=False):
            words = ["queue", f"--thread={event.session}", "--message", notice.NUDGE]
            try:
                queue = partial(
                    subprocess.run, stdin=subprocess.DEVNULL, capture_output=True, timeout=60, check=True
                )
                await asyncio.to_thread(queue, ["codex", *words])
            except (OSError, subprocess.SubprocessError) as error:
                logger.warning("could not wake Codex: %s", error)
        return ""

    @asynccontextmanager
    async def _session(self, event: HookEvent) -> AsyncIterator[tuple[Ledger, Session]]:
        window = self.window
        async with open_ledger(
            window.launch.home, window.link.identity + (window.who.window or "")
        ) as ledger:
            yield ledger, ledger.session(digest(event.session))

    @asynccontextmanager
    async def _using_bus(
        self, event: HookEvent, *, is_background: bool = False
    ) -> AsyncIterator[tuple[SessionMail, Session]]:
        """Wraps every call to the bus. If the block fails, nothing that it marked as shown is saved."""
        window = self.window
        async with self._session(event) as (ledger, _):
            is_hurried = not is_background and event.moment != "start" and ledger.has_failed_lately
        timeout_s = _HURRIED_S if is_hurried else None if is_background else _BUS_TIMEOUT_S
        try:
            async with asyncio.timeout(timeout_s):
                await window.ready()
                if event.session and event.session != window.session:
                    await window.adopt_session(event.session, may_rename=not self._has_briefed)
                if self._is_resident:
                    window.watch_mail()
                    window.note_activity()
                async with self._session(event) as (ledger, session):
                    yield SessionMail(window, ledger, session, DIALECTS[event.host].length), session
                    ledger.failed_at = 0
        except BusError, TimeoutError:
            async with self._session(event) as (ledger, _):
                ledger.failed_at = ledger.failed_at if is_hurried else time.time()
            raise

    async def close(self) -> None:
        self.window.has_ended = True
        self._unasked.close()
        for waiter in self._waiters.values():
            waiter.cancel()
        await self.window.close(is_exit=self._is_resident)
