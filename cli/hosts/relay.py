"""Passes a host's stdio to a shared server and adds the token, which the host's config then need not hold."""

import signal
from typing import Any

import anyio
import httpx2
from mcp.client.streamable_http import streamable_http_client
from mcp.server.stdio import stdio_server
from mcp.shared import inbound
from mcp.shared.message import ClientMessageMetadata, SessionMessage
from mcp_types import PROTOCOL_VERSION_META_KEY, JSONRPCMessage, JSONRPCResponse

from acmi_bus.cli.hosts.config_file import lookup

_TIMEOUT = httpx2.Timeout(30, read=None)  # a call may wait for mail, and a subscription never ends


async def relay(url: str, token: str) -> None:
    """Returns when the host closes stdin."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a clean stop would wait for the thread that reads stdin
    agreed = None  # the revision, if the host began with a handshake

    async def pass_answers() -> None:
        nonlocal agreed
        async for item in from_server:
            if isinstance(item, SessionMessage):
                if isinstance(item.message, JSONRPCResponse):
                    agreed = agreed or item.message.result.get("protocolVersion")
                await to_host.send(item)

    authorization = {"Authorization": f"Bearer {token}"} if token else {}
    async with (
        httpx2.AsyncClient(headers=authorization, timeout=_TIMEOUT) as client,
        stdio_server() as (from_host, to_host),
        to_host,
        streamable_http_client(url, http_client=client, keep_open_on_network_error=True) as streams,
        anyio.create_task_group() as tasks,
    ):
        from_server, to_server = streams
        tasks.start_soon(pass_answers)
        async for item in from_host:
            if isinstance(item, SessionMessage):
                metadata = ClientMessageMetadata(headers=_headers(item.message, agreed))
                await to_server.send(SessionMessage(item.message, metadata))
        tasks.cancel_scope.cancel()


def _headers(message: JSONRPCMessage, agreed: str | None) -> dict[str, str]:
    """What MCP over HTTP repeats from the body."""
    method, params = getattr(message, "method", ""), getattr(message, "params", None)
    headers: dict[str, Any] = {
        inbound.MCP_PROTOCOL_VERSION_HEADER: lookup(params, ("_meta", PROTOCOL_VERSION_META_KEY)) or agreed,
        inbound.MCP_METHOD_HEADER: method,
        inbound.MCP_NAME_HEADER: lookup(params, [inbound.NAME_BEARING_METHODS.get(method, "")]),
    }
    return {name: inbound.encode_header_value(str(value)) for name, value in headers.items() if value}
