"""The windows of one server. Codex may share a server between several; other hosts start one for each."""

import asyncio
import math
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

import anyio

from acmi_bus.bus import BusError
from acmi_bus.mcp_server.brief import briefly
from acmi_bus.mcp_server.toolbox import Answer, failure
from acmi_bus.mcp_server.window import hook_socket
from acmi_bus.mcp_server.window.dialects import DIALECTS
from acmi_bus.mcp_server.window.hook_event import HookEvent
from acmi_bus.mcp_server.window.hook_server import serving_hooks
from acmi_bus.mcp_server.window.hook_socket import HOOK_TOOL
from acmi_bus.mcp_server.window.hooks import HookAnswer, Hooks
from acmi_bus.mcp_server.window.link import Link, Who
from acmi_bus.mcp_server.window.missing_files import MEMORIES_IN, with_missing_files
from acmi_bus.mcp_server.window.paths import as_claimed
from acmi_bus.mcp_server.window.repository import repository_of
from acmi_bus.mcp_server.window.window import Launch, Window

_CLOSING_S = 5
_STRAGGLERS_S = 10
_PATH_ARGUMENTS = ("resource", "paths")
# A server of these is not yet a window: Codex shares one, Gemini CLI names its session only to a hook, and
# Copilot CLI starts servers that it kills unused.
_OPENED_BY_HOOK = ("codex", "gemini", "copilot")
_SESSION_VARIABLES = {"claude-code": "CLAUDE_CODE_SESSION_ID", "copilot": "COPILOT_AGENT_SESSION_ID"}

RunTool = Callable[[Who, str, Mapping[str, Any]], Awaitable[Answer]]


class Windows:
    def __init__(self, link: Link, launch: Launch) -> None:
        self._link = link
        self._launch = launch
        self._folder = Path.cwd()
        self._is_shared = launch.host == "codex" and launch.is_leased
        self._open: dict[str, Hooks] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._ended: dict[str, float] = {}  # by session, when
        self._first_session = os.environ.get(_SESSION_VARIABLES.get(launch.host or "", ""))

    def _hooks(self, session: str | None) -> Hooks:
        key = (session or "") if self._is_shared else ""
        if key not in self._open:
            self._open[key] = Hooks(Window(self._link, self._launch, session or self._first_session))
        return self._open[key]

    async def call(
        self, run: RunTool, tool: str, arguments: Mapping[str, Any], meta: Mapping[str, Any] | None
    ) -> Answer:
        """A host's tool call, which `run` makes as the window that it came from."""
        if tool == HOOK_TOOL:
            return await self._hook_call(arguments, meta)
        window = self._hooks(_session_in(meta)).window
        if tool == "acmi_claim":
            own = self._launch.repository or repository_of(self._folder)
            arguments = {
                name: as_claimed(value, own, self._folder) if name in _PATH_ARGUMENTS else value
                for name, value in arguments.items()
            }
        try:
            call = partial(run, who := await window.ready(), tool)
            if tool in MEMORIES_IN and (own := self._launch.repository or repository_of(self._folder)):
                answer = await with_missing_files(call, tool, arguments, own.root, who.project)
            else:
                answer = await call(arguments)
        except BusError as error:
            return failure(error, tool)
        if tool == "acmi_claim":
            window.note_claim()
        if self._launch.host:  # otherwise only hooks keep claims alive
            window.note_activity()
        return briefly(answer, tool, arguments, who.project) if self._launch.is_brief else answer

    async def _hook_call(self, fields: Mapping[str, Any], meta: Mapping[str, Any] | None) -> Answer:
        """A hook of the type `mcp_tool`."""
        thread = (meta or {}).get("threadId")
        if thread not in (None, fields.get("session_id")):  # how Codex marks a subagent
            fields = {**fields, "agent_id": thread}
        host = self._launch.host or ("codex" if thread else "claude-code")
        return Answer((await self._answer(HookEvent(host, fields))).text, False)

    async def _answer(self, event: HookEvent) -> HookAnswer:
        if event.moment is None or event.host not in DIALECTS or event.is_borrowed:
            return HookAnswer()
        if event.moment == "start":
            self._ended.pop(event.session, None)
        # A hook of its last turn may come after its end, and would lease a name that nobody gives back.
        if time.monotonic() - self._ended.get(event.session, -math.inf) < _STRAGGLERS_S:
            return HookAnswer()
        if event.moment != "end":
            return await self._hooks(event.session).answer(event)
        now_s = time.monotonic()
        self._ended = {name: at_s for name, at_s in self._ended.items() if now_s - at_s < _STRAGGLERS_S}
        self._ended[event.session] = now_s
        if hooks := self._open.pop(event.session if self._is_shared else "", None):
            await asyncio.shield(self._close_soon(hooks))  # the host may not wait for this hook
        return HookAnswer()

    def _close_soon(self, hooks: Hooks) -> asyncio.Task[None]:
        self._closing.add(task := asyncio.create_task(hooks.close()))
        task.add_done_callback(self._closing.discard)
        return task

    async def _close_all(self) -> None:
        closing = asyncio.gather(*self._closing.copy(), *map(self._close_soon, self._open.values()))
        with anyio.move_on_after(_CLOSING_S, shield=True):
            try:
                await asyncio.shield(closing)
            except asyncio.CancelledError:  # a host ends our stdin, and then signals at once
                await closing
                raise

    async def _answer_command(
        self, host: str, request: str, environment: dict[str, str], fields: Any
    ) -> HookAnswer:
        event = HookEvent(host, fields, request == "idle", environment)
        is_anothers = (self._is_shared and event.session not in self._open) or (
            host == "copilot" and self._first_session not in (None, event.session)
        )
        if is_anothers:
            return HookAnswer(status=hook_socket.NOT_MINE)
        if request == "who":
            window = self._hooks(event.session).window
            await window.ready()
            return HookAnswer((await window.ask("window_who"))["agent_id"])
        return await self._answer(event)

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Answers hooks that are commands during the block, and then closes every window."""
        try:
            async with serving_hooks(self._launch.host or hook_socket.ANY_HOST, self._answer_command):
                if self._launch.is_leased and self._launch.host not in _OPENED_BY_HOOK:
                    self._hooks(None).window.open_soon()
                yield
        finally:
            await self._close_all()


def _session_in(meta: Mapping[str, Any] | None) -> str | None:
    session = meta and (meta.get("sessionId") or meta.get("threadId"))
    return str(session) if session else None
