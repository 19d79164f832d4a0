"""One host's private server, on stdin and stdout."""

import asyncio
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from typing import Any

import anyio
from mcp.server.stdio import stdio_server
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from pydantic_core import from_json, to_json

from acmi_bus.bus import Bus
from acmi_bus.mcp_server.pipes import Outgoing, piped_stdio, stdio_is_piped
from acmi_bus.mcp_server.plain_call import ToolCall, plain_call, tool_result
from acmi_bus.mcp_server.server import build_server
from acmi_bus.mcp_server.toolbox import Answer, Meta, Toolbox
from acmi_bus.mcp_server.toolsets import configured_tools
from acmi_bus.mcp_server.watching import Context, Watcher, check_room, current_state
from acmi_bus.mcp_server.window.link import OwnLink, Who
from acmi_bus.mcp_server.window.window import Launch
from acmi_bus.mcp_server.window.windows import Windows

_LAST_CALLS_S = 2


class _HostSession(Toolbox):
    """With neither a host nor ACMI_AGENT_ID, a server belongs to the first agent that bootstraps."""

    def __init__(self, bus: Bus, launch: Launch, called: asyncio.Event) -> None:
        super().__init__(configured_tools())
        self.bus = bus.as_caller(replace(bus.caller, is_client=True))
        self.revision = ""
        self._called = called
        self._link = OwnLink(bus)
        self.windows = Windows(self._link, launch) if launch.host or bus.caller.agent else None

    def bus_for(self, context: Context) -> Bus:
        self.revision = context.protocol_version
        return self.bus

    async def call(self, bus: Bus, name: str, arguments: Mapping[str, Any], meta: Meta = None) -> Answer:
        self._called.set()
        if self.windows:
            return await self.windows.call(self._call_as, name, arguments, meta)
        answer = await super().call(bus, name, arguments)
        if self.bus.caller.agent is None and name == "acmi_bootstrap" and not answer.failed:
            self.bus = bus.as_agent(from_json(answer.text)["agent_id"])
        return answer

    async def _call_as(self, who: Who, name: str, arguments: Mapping[str, Any]) -> Answer:
        self.bus = await self._link.bus_for(who)  # resources are read as the last window that called
        return await super().call(self.bus, name, arguments)


class _HostSubscriptions(Watcher):
    async def subscribe(self, bus: Bus, context: Context, uri: str) -> None:
        state = await current_state(bus, uri)
        check_room(len(self.following.keys() | {uri}))
        self.add(bus, uri, state, context.session.send_resource_updated)

    async def unsubscribe(self, context: Context, uri: str) -> None:
        self.remove(uri)


class _PlainCalls:
    """Answers plain tool calls, once the SDK has served one and so has accepted the handshake."""

    def __init__(self, session: _HostSession, replies: Outgoing) -> None:
        self._session = session
        self._replies = replies
        self._running: set[asyncio.Task[None]] = set()

    def take(self, message: Any) -> bool:
        revision = self._session.revision
        call = plain_call(message, revision) if revision in HANDSHAKE_PROTOCOL_VERSIONS else None
        # A call that waits stays with the SDK, which can cancel it.
        if call is None or call.arguments.get("wait") or not str(call.id).isprintable():
            return False
        task = asyncio.create_task(self._answer(call))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return True

    async def finish(self) -> None:
        if self._running:
            for task in (await asyncio.wait(self._running, timeout=_LAST_CALLS_S))[1]:
                task.cancel()

    async def _answer(self, call: ToolCall) -> None:
        result = tool_result(
            await self._session.call(self._session.bus, call.name, call.arguments, call.meta)
        )
        with suppress(anyio.BrokenResourceError):
            await self._replies.write(to_json({"jsonrpc": "2.0", "id": call.id, "result": result}))


async def serve_stdio(bus: Bus, launch: Launch, called: asyncio.Event) -> None:
    """Returns when the host closes stdin, or dies. `called` is set at each tool call."""
    session, subscriptions = _HostSession(bus, launch, called), _HostSubscriptions()
    server = build_server(session, session.bus_for, subscriptions)
    async with AsyncExitStack() as stack:
        if session.windows:
            await stack.enter_async_context(session.windows.serving())
        incoming: Any
        outgoing: Any
        if stdio_is_piped():
            incoming, outgoing = await stack.enter_async_context(piped_stdio())
            plain_calls = _PlainCalls(session, outgoing)
            incoming.intercept = plain_calls.take
            stack.push_async_callback(plain_calls.finish)
        else:
            incoming, outgoing = await stack.enter_async_context(stdio_server())
        stack.callback(subscriptions.close)
        await server.run(incoming, outgoing, server.create_initialization_options())
