"""A window's server that has no bus of its own: it passes the host's requests on to a shared one."""

import asyncio
import json
import logging
from contextlib import suppress
from typing import Any, NoReturn

import anyio
from mcp.client.streamable_http import streamable_http_client
from mcp.shared import inbound
from mcp.shared.message import ClientMessageMetadata, SessionMessage
from mcp_types import PROTOCOL_VERSION_META_KEY, JSONRPCMessage, JSONRPCResponse

from acmi_bus.bus import Unavailable
from acmi_bus.mcp_server.pipes import Outgoing, piped_stdio
from acmi_bus.mcp_server.plain_call import tool_result
from acmi_bus.mcp_server.server import build_server
from acmi_bus.mcp_server.toolbox import Toolbox
from acmi_bus.mcp_server.toolsets import configured_tools
from acmi_bus.mcp_server.window.hook_socket import HOOK_TOOL
from acmi_bus.mcp_server.window.link import ServerLink, Who
from acmi_bus.mcp_server.window.window import Launch
from acmi_bus.mcp_server.window.windows import Windows

logger = logging.getLogger(__name__)

_FIRST_ANSWER_S = 3  # Codex gives a server 10 seconds to start


class _ToolCalls:
    """These go by the link, which says whose they are."""

    def __init__(self, windows: Windows, link: ServerLink, replies: Outgoing) -> None:
        self._windows = windows
        self._link = link
        self._replies = replies
        self._running: dict[int | str, asyncio.Task[None]] = {}

    def take(self, message: Any) -> bool:
        match message:
            case {
                "method": "tools/call",
                "id": int() | str() as call_id,
                "params": {"name": str()} as params,
            }:
                self._running[call_id] = asyncio.create_task(self._answer(call_id, params))
                self._running[call_id].add_done_callback(lambda _: self._running.pop(call_id, None))
                return True
            case {"method": "notifications/cancelled", "params": {"requestId": int() | str() as call_id}}:
                return call_id in self._running and self._running[call_id].cancel()
        return False

    async def _answer(self, call_id: int | str, params: dict[str, Any]) -> None:
        arguments, meta = (
            value if isinstance(value := params.get(name), dict) else {} for name in ("arguments", "_meta")
        )
        answer = await self._windows.call(self._link.call, params["name"], arguments, meta)
        result = tool_result(answer) | {"resultType": "complete"}
        with suppress(anyio.BrokenResourceError):
            await self._replies.write(
                json.dumps({"jsonrpc": "2.0", "id": call_id, "result": result}).encode()
            )


async def relay(link: ServerLink, launch: Launch) -> None:
    """Returns when the host closes stdin."""
    windows = Windows(link, launch)
    async with link.client, piped_stdio() as (from_host, to_host), windows.serving():
        from_host.intercept = _ToolCalls(windows, link, to_host).take
        await (_pass_on if await _answers(link) else _stand_in)(link, from_host, to_host)


async def _answers(link: ServerLink) -> bool:
    with anyio.move_on_after(_FIRST_ANSWER_S):
        return not (await link.call(Who(), HOOK_TOOL, {})).failed
    return False


async def _stand_in(link: ServerLink, from_host: Any, to_host: Any) -> None:
    """Answer the handshake ourselves, or Codex would not start. Tools work as soon as the server does."""

    def no_bus(_: object) -> NoReturn:
        raise Unavailable(f"{link.url} did not serve when this window opened; reconnect to read resources")

    logger.warning("%s does not serve this window yet; if that lasts, run `acmi-bus doctor`", link.url)
    server = build_server(Toolbox(configured_tools()), no_bus)
    await server.run(from_host, to_host, server.create_initialization_options())


async def _pass_on(link: ServerLink, from_host: Any, to_host: Any) -> None:
    agreed = None  # the revision, if the host began with a handshake

    async def pass_answers() -> None:
        nonlocal agreed
        async for item in from_server:
            if isinstance(item, SessionMessage):
                if isinstance(item.message, JSONRPCResponse):
                    agreed = agreed or item.message.result.get("protocolVersion")
                await to_host.send(item)

    async with (
        streamable_http_client(link.url, http_client=link.client, keep_open_on_network_error=True) as streams,
        anyio.create_task_group() as tasks,
    ):
        from_server, to_server = streams
        tasks.start_soon(pass_answers)
        async for item in from_host:
            metadata = ClientMessageMetadata(headers=_headers(item.message, agreed))
            await to_server.send(SessionMessage(item.message, metadata))
        tasks.cancel_scope.cancel()


def _headers(message: JSONRPCMessage, agreed: str | None) -> dict[str, str]:
    """What MCP over HTTP repeats from the body."""
    method, params = getattr(message, "method", ""), getattr(message, "params", None) or {}
    headers: dict[str, Any] = {
        inbound.MCP_PROTOCOL_VERSION_HEADER: (params.get("_meta") or {}).get(PROTOCOL_VERSION_META_KEY)
        or agreed,
        inbound.MCP_METHOD_HEADER: method,
        inbound.MCP_NAME_HEADER: params.get(inbound.NAME_BEARING_METHODS.get(method, "")),
    }
    return {name: inbound.encode_header_value(str(value)) for name, value in headers.items() if value}
