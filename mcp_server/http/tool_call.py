"""Whether an HTTP request is a plain tool call, by its headers as well as its body."""

from collections.abc import Mapping
from typing import Any

from mcp.server.streamable_http import check_accept_headers
from mcp.shared.inbound import InboundModernRoute, classify_inbound_request
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, MODERN_PROTOCOL_VERSIONS
from pydantic_core import from_json
from starlette.requests import Request

from acmi_bus.mcp_server.http.exchange import HttpExchange
from acmi_bus.mcp_server.plain_call import ToolCall, plain_call


def plain_tool_call(exchange: HttpExchange, body: bytes, revision: str) -> ToolCall | None:
    try:
        message = from_json(body)
    except ValueError:
        return None
    if revision in HANDSHAKE_PROTOCOL_VERSIONS:
        return plain_call(message, revision)
    call = plain_call(message, revision) if revision in MODERN_PROTOCOL_VERSIONS else None
    return call if call and _has_modern_headers(exchange, message) else None


def _has_modern_headers(exchange: HttpExchange, message: Mapping[str, Any]) -> bool:
    accepts_json, _ = check_accept_headers(Request(exchange.scope))
    return (
        accepts_json
        and len(exchange.headers) == len(exchange.scope["headers"])  # none is repeated
        and isinstance(classify_inbound_request(message, headers=exchange.headers), InboundModernRoute)
    )
