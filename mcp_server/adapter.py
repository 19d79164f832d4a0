"""The only module that uses the MCP SDK's internals; a new release of the SDK can break only this one.

On every revision and transport, a tool call takes one way: `tool_call` has the SDK's validators check it,
the toolbox runs it, and `ToolCall.reply` words the answer. The SDK's dispatcher takes longer than storing an
event does, so it gets only the other methods, and the calls that are not valid.
"""

import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.metadata import version
from typing import Any, NamedTuple

import anyio
import mcp_types as types
from mcp.server.connection import Connection
from mcp.server.lowlevel import Server
from mcp.server.runner import ServerRunner, modern_error_data, serve_one
from mcp.server.streamable_http import check_accept_headers
from mcp.shared import inbound
from mcp.shared.exceptions import MCPError, NoBackChannelError
from mcp.shared.message import ClientMessageMetadata, MessageMetadata, ServerMessageMetadata, SessionMessage
from mcp.shared.transport_context import TransportContext
from mcp_types.methods import validate_client_request
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError
from pydantic_core import PydanticSerializationError, to_json
from starlette.requests import Request

from acmi_bus.mcp_server import jsonrpc
from acmi_bus.mcp_server.toolbox import Answer, Meta

SERVER_INFO = {"name": "acmi-bus", "version": version("acmi-bus")}
_MODERN_FIELDS = {"resultType": "complete", "_meta": {types.SERVER_INFO_META_KEY: SERVER_INFO}}
_USUAL_PARAMS = {"name", "arguments", "_meta"}
_RESERVED_META = "io.modelcontextprotocol/"
_REMEMBERED_ENVELOPE_BYTES = 4_000

CallTool = Callable[[str, Mapping[str, Any], Meta], Awaitable[Answer]]


class ToolCall(NamedTuple):
    id: types.RequestId
    name: str
    arguments: Mapping[str, Any]
    meta: Meta
    is_modern: bool

    def reply(self, answer: Answer) -> bytes:
        result = {"content": [{"type": "text", "text": answer.text}], "isError": answer.failed}
        return jsonrpc.reply(self.id, result=result | _MODERN_FIELDS if self.is_modern else result)

    async def run(self, call_tool: CallTool) -> bytes:
        return self.reply(await call_tool(self.name, self.arguments, self.meta))


def tool_call(
    message: Any, handshake: str | None, headers: Mapping[str, str] | None = None
) -> ToolCall | None:
    """None unless it is a valid one. With no `handshake` revision it must name one, as must `headers`."""
    if (request_id := jsonrpc.id_of(message)) is None or message["method"] != "tools/call":
        return None
    params = message.get("params")
    if message.get("jsonrpc") != "2.0" or type(params) is not dict or not _is_valid(params, handshake):
        return None
    if headers is not None and not handshake and _revision_of(message, headers) is None:
        return None
    return ToolCall(
        request_id, params["name"], params.get("arguments") or {}, params.get("_meta"), not handshake
    )


def _revision_of(message: dict[str, Any], headers: Mapping[str, str] | None = None) -> str | None:
    route = inbound.classify_inbound_request(message, headers=headers)
    return route.protocol_version if isinstance(route, inbound.InboundModernRoute) else None


def _is_valid(params: dict[str, Any], handshake: str | None) -> bool:
    """A client says the same of itself in every call, so the validators need see that only once."""
    meta = params.get("_meta", {})
    is_usual = (
        params.keys() <= _USUAL_PARAMS
        and type(params.get("name")) is str
        and type(params.get("arguments")) is type(meta) is dict
        and type(meta.get("progressToken", 0)) in (int, str)
    )
    if is_usual:
        try:
            envelope = to_json({name: meta[name] for name in meta if name.startswith(_RESERVED_META)})
        except PydanticSerializationError:
            return _passes_validators(params, handshake)
        if len(envelope) <= _REMEMBERED_ENVELOPE_BYTES:
            return _is_valid_envelope(envelope, handshake)
    return _passes_validators(params, handshake)


@lru_cache(maxsize=256)
def _is_valid_envelope(envelope: bytes, handshake: str | None) -> bool:
    return _passes_validators({"name": "", "_meta": json.loads(envelope)}, handshake)


def _passes_validators(params: dict[str, Any], handshake: str | None) -> bool:
    if (revision := handshake or _revision_of({"method": "tools/call", "params": params})) is None:
        return False
    try:
        # The dispatcher makes both checks; each refuses something that the other lets by.
        validate_client_request("tools/call", revision, params)
        types.CallToolRequestParams.model_validate(params, by_name=False)
    except ValidationError:
        return False
    return True


def names_its_revision(message: Any) -> bool:
    """As every request does from 2026-07-28 on, in place of a handshake."""
    try:
        meta = message["params"]["_meta"]
    except KeyError, TypeError:
        return False
    is_named = isinstance(meta, dict) and types.PROTOCOL_VERSION_META_KEY in meta
    return is_named and message.get("method") != "initialize"


def accepts_json(request: Request) -> bool:
    return check_accept_headers(request)[0]


@dataclass
class _Channel:
    """What the SDK takes as the context of a request, and as the way to its client."""

    write: Callable[[bytes], None] | None = None  # None where the only answer is the reply
    request_id: types.RequestId | None = None
    message_metadata: MessageMetadata = None
    transport: TransportContext = field(
        default_factory=lambda: TransportContext(kind="acmi-bus", can_send_request=False)
    )
    can_send_request: bool = False
    progress_token: types.ProgressToken | None = None
    cancel_requested: anyio.Event = field(default_factory=anyio.Event)

    async def send_raw_request(self, method: str, params: Any, opts: Any = None) -> dict[str, Any]:
        raise NoBackChannelError(method)

    async def notify(self, method: str, params: Any, opts: Any = None) -> None:
        if self.write:
            self.write(to_json({"jsonrpc": "2.0", "method": method, "params": params or {}}))

    async def progress(self, progress: float, total: float | None = None, message: str | None = None) -> None:
        pass


async def _reply(request: types.JSONRPCRequest, result: Awaitable[dict[str, Any]]) -> bytes:
    try:
        return jsonrpc.reply(request.id, result=await result)
    except Exception as error:
        return jsonrpc.reply(request.id, error=modern_error_data(error))


async def answer_alone(
    server: Server[Any], request: types.JSONRPCRequest, revision: str, http: Request
) -> bytes:
    """Over HTTP, before 2026. The SDK would build a session, with streams and tasks, for each request."""
    channel = _Channel(None, request.id, ServerMessageMetadata(request_context=http))
    connection = Connection.from_envelope(revision, None, None)
    result = serve_one(
        server, channel, request.method, request.params, connection=connection, lifespan_state=None
    )
    return await _reply(request, result)


class Conversation:
    """One client on stdio. Its first request decides whether it shakes hands, or names a revision in each."""

    def __init__(self, server: Server[Any], call_tool: CallTool, write: Callable[[bytes], None]) -> None:
        self.revision: str | None = None
        self._server = server
        self._call_tool = call_tool
        self._write = write
        self._is_modern: bool | None = None
        self._runner = ServerRunner(server, Connection.for_loop(_Channel(write)), None)

    async def answer(self, message: Any) -> bytes | None:
        is_modern = names_its_revision(message)
        if self._is_modern is None and jsonrpc.id_of(message) is not None:
            self._is_modern = is_modern
        if is_modern == self._is_modern and (call := tool_call(message, self.revision)):
            return await call.run(self._call_tool)
        if not isinstance(request := jsonrpc.validate(message), types.JSONRPCRequest):
            return None  # no notification but a cancellation means anything to this server
        return await _reply(
            request, self._modern(request) if self._is_modern else self._older(request, is_modern)
        )

    async def _older(self, request: types.JSONRPCRequest, is_modern: bool) -> dict[str, Any]:
        if is_modern:
            raise MCPError(types.INVALID_REQUEST, "after a handshake, a request must not name a revision")
        result = await self._runner.on_request(
            _Channel(self._write, request.id), request.method, request.params
        )
        if request.method == "initialize":
            self.revision = result["protocolVersion"]
        return result

    async def _modern(self, request: types.JSONRPCRequest) -> dict[str, Any]:
        if request.method == "initialize":
            data = {
                "supported": MODERN_PROTOCOL_VERSIONS,
                "requested": (request.params or {}).get("protocolVersion"),
            }
            raise MCPError(types.UNSUPPORTED_PROTOCOL_VERSION, "this client began without a handshake", data)
        route = inbound.classify_inbound_request({"method": request.method, "params": request.params})
        if isinstance(route, inbound.InboundLadderRejection):
            raise MCPError(route.code, route.message, route.data)
        channel = _Channel(self._write, request.id)
        connection = Connection.from_envelope(
            route.protocol_version, route.client_info, route.client_capabilities, outbound=channel
        )
        return await serve_one(
            self._server, channel, request.method, request.params, connection=connection, lifespan_state=None
        )


def for_http_client(message: types.JSONRPCMessage, handshake: str | None) -> SessionMessage:
    """With the headers in which MCP over HTTP repeats parts of the body."""
    method, params = getattr(message, "method", ""), getattr(message, "params", None) or {}
    meta = params.get("_meta")
    named = meta.get(types.PROTOCOL_VERSION_META_KEY) if isinstance(meta, dict) else None
    headers: dict[str, Any] = {
        inbound.MCP_PROTOCOL_VERSION_HEADER: named or handshake,
        inbound.MCP_METHOD_HEADER: method,
        inbound.MCP_NAME_HEADER: params.get(inbound.NAME_BEARING_METHODS.get(method, "")),
    }
    encoded = {name: inbound.encode_header_value(str(value)) for name, value in headers.items() if value}
    return SessionMessage(message, ClientMessageMetadata(headers=encoded))
