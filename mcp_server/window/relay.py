"""A window's server that has no bus of its own: it passes the host's requests on to a shared one."""

import asyncio
import logging
from functools import partial
from typing import Any, NoReturn

import anyio
from mcp.client.streamable_http import streamable_http_client
from mcp_types import JSONRPCError, JSONRPCResponse, RequestId
from mcp_types.version import LATEST_HANDSHAKE_VERSION

from acmi_bus.bus import Unavailable
from acmi_bus.mcp_server import jsonrpc
from acmi_bus.mcp_server.adapter import CallTool, Conversation, for_http_client, names_its_revision, tool_call
from acmi_bus.mcp_server.host_requests import HostRequests
from acmi_bus.mcp_server.pipes import Output, taken_stdout
from acmi_bus.mcp_server.server import build_server
from acmi_bus.mcp_server.toolbox import Toolbox
from acmi_bus.mcp_server.toolsets import configured_tools
from acmi_bus.mcp_server.window.hook_socket import HOOK_TOOL
from acmi_bus.mcp_server.window.link import ServerLink, Who
from acmi_bus.mcp_server.window.window import Launch
from acmi_bus.mcp_server.window.windows import Windows

logger = logging.getLogger(__name__)

_FIRST_ANSWER_S = 3  # Codex gives a server 10 seconds to start


class _Relay:
    """Tool calls go by the link, which says whose they are; all else by the SDK's client."""

    def __init__(self, call_tool: CallTool, to_server: Any, output: Output) -> None:
        self.revision: str | None = None
        self._call_tool = call_tool
        self._to_server = to_server
        self._output = output
        self._awaited: dict[RequestId | None, asyncio.Future[bytes]] = {}

    async def answer(self, message: Any) -> bytes | None:
        handshake = None if names_its_revision(message) else self.revision or LATEST_HANDSHAKE_VERSION
        if call := tool_call(message, handshake):
            return await call.run(self._call_tool)
        jsonrpc.check_encodable(message)
        passed_on = for_http_client(jsonrpc.validate(message), self.revision)
        if (request_id := jsonrpc.id_of(message)) is None:
            await self._to_server.send(passed_on)
            return None
        reply = self._awaited[request_id] = asyncio.Future()
        try:
            await self._to_server.send(passed_on)
            return await reply
        finally:
            self._awaited.pop(request_id, None)

    async def pass_answers(self, from_server: Any) -> None:
        async for item in from_server:
            if isinstance(item, Exception):
                continue
            if isinstance(message := item.message, JSONRPCResponse):
                self.revision = self.revision or message.result.get("protocolVersion")
            line = message.model_dump_json(by_alias=True, exclude_unset=True).encode()
            if not isinstance(message, JSONRPCResponse | JSONRPCError):
                self._output.write(line)
            elif (reply := self._awaited.pop(message.id, None)) and not reply.done():
                reply.set_result(line)


async def relay(link: ServerLink, launch: Launch) -> None:
    """Returns when the host closes stdin."""
    windows = Windows(link, launch)
    async with link.client, taken_stdout() as output, windows.serving():
        serve = _pass_on if await _is_reachable(link) else _answer_locally
        await serve(link, partial(windows.call, link.call), output)


async def _is_reachable(link: ServerLink) -> bool:
    with anyio.move_on_after(_FIRST_ANSWER_S):
        return not (await link.call(Who(), HOOK_TOOL, {})).failed
    return False


async def _answer_locally(link: ServerLink, call_tool: CallTool, output: Output) -> None:
    """Answer the handshake ourselves, or Codex would not start. Tools work as soon as the server does."""

    def no_bus(_: object) -> NoReturn:
        raise Unavailable(f"{link.url} did not serve when this window opened; reconnect to read resources")

    logger.warning("%s does not serve this window yet; if that lasts, run `acmi-bus doctor`", link.url)
    server = build_server(Toolbox(configured_tools()), no_bus)
    await HostRequests(Conversation(server, call_tool, output.write), output).serve()


async def _pass_on(link: ServerLink, call_tool: CallTool, output: Output) -> None:
    async with (
        streamable_http_client(link.url, http_client=link.client, keep_open_on_network_error=True) as streams,
        anyio.create_task_group() as tasks,
    ):
        relay = _Relay(call_tool, streams[1], output)
        tasks.start_soon(relay.pass_answers, streams[0])
        await HostRequests(relay, output).serve()
        tasks.cancel_scope.cancel()
