"""`/mcp`: one JSON-RPC message in, one out, with nothing kept between requests.

The SDK serves the 2026 revision this way itself. For the earlier ones it would build a session, with
its streams and tasks, around every request; so those are handed straight to its dispatcher here.
"""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import anyio
import mcp_types as types
from mcp.server.connection import Connection
from mcp.server.runner import modern_error_data, serve_one
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.shared.exceptions import NoBackChannelError
from mcp.shared.message import MessageMetadata, ServerMessageMetadata
from mcp.shared.transport_context import TransportContext
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from pydantic import ValidationError
from pydantic_core import PydanticSerializationError, to_json
from starlette.requests import Request
from starlette.responses import Response

from acmi_bus.mcp_server.http.exchange import HttpExchange, Refusal
from acmi_bus.mcp_server.http.streams import SESSION_HEADER, Streams, exchange_of, session_of
from acmi_bus.mcp_server.http.tool_call import plain_tool_call
from acmi_bus.mcp_server.pipes import parse_message
from acmi_bus.mcp_server.plain_call import tool_result
from acmi_bus.mcp_server.server import build_server
from acmi_bus.mcp_server.toolbox import Answer, Toolbox
from acmi_bus.schemas import limits

_TRANSPORT = TransportContext(kind="streamable-http", can_send_request=False)


@dataclass
class _DispatchContext:
    """The SDK's `DispatchContext`, for a request whose only answer is its reply."""

    request_id: types.RequestId | None
    message_metadata: MessageMetadata
    transport: TransportContext = _TRANSPORT
    can_send_request: bool = False
    progress_token: types.ProgressToken | None = None
    cancel_requested: anyio.Event = field(default_factory=anyio.Event)

    async def send_raw_request(self, method: str, params: Any, opts: Any = None) -> dict[str, Any]:
        raise NoBackChannelError(method)

    async def notify(self, method: str, params: Any, opts: Any = None) -> None:
        pass

    async def progress(self, progress: float, total: float | None = None, message: str | None = None) -> None:
        pass


class Endpoint:
    def __init__(self, toolbox: Toolbox, streams: Streams) -> None:
        self._toolbox = toolbox
        self._streams = streams
        self._server = build_server(toolbox, lambda context: exchange_of(context).bus, streams)
        self.modern = StreamableHTTPSessionManager(
            self._server, json_response=True, stateless=True, max_request_body_size=limits.REQUEST_BYTES
        )
        meta = {types.SERVER_INFO_META_KEY: self._server.server_info_stamp}
        self._modern_fields = {"resultType": "complete", "_meta": meta}
        self._open_waits: dict[tuple[str, types.RequestId], HttpExchange] = {}

    async def serve(self, exchange: HttpExchange) -> None:
        if exchange.method == "POST":
            await self._post(exchange)
        elif exchange.method == "GET" and exchange.headers.get(SESSION_HEADER):
            with _waiting(exchange):
                await self._streams.serve(exchange)
        else:  # DELETE too: there is no session to end
            raise Refusal(405, "invalid_argument", "POST one JSON-RPC message here", {"Allow": "POST"})

    async def _post(self, exchange: HttpExchange) -> None:
        # A form on another site cannot send this type without asking first.
        if not exchange.headers.get("content-type", "").lower().startswith("application/json"):
            raise Refusal(415, "invalid_argument", "Content-Type: must be application/json")
        body = await exchange.read_body(limits.REQUEST_BYTES)
        revision = exchange.headers.get("mcp-protocol-version", types.DEFAULT_NEGOTIATED_VERSION)
        is_modern = revision not in HANDSHAKE_PROTOCOL_VERSIONS
        if call := plain_tool_call(exchange, body, revision):
            with self._cancellable(exchange, call.id) if call.arguments.get("wait") else nullcontext():
                result = tool_result(await self._toolbox.call(exchange.bus, call.name, call.arguments))
            if is_modern:
                result |= self._modern_fields
            return await exchange.reply_json(200, _reply(call.id, result=result))
        exchange.scope["state"] = {"exchange": exchange}
        if is_modern:
            with _waiting(exchange) if _waits(_request_in(body)) else nullcontext():
                return await self.modern.handle_request(exchange.scope, exchange.receive, exchange.send)
        await self._post_older(exchange, body, revision)

    async def _post_older(self, exchange: HttpExchange, body: bytes, revision: str) -> None:
        try:
            message = parse_message(body)
        except (ValueError, RecursionError) as error:
            code = types.INVALID_REQUEST if isinstance(error, ValidationError) else types.PARSE_ERROR
            problem = types.ErrorData(code=code, message="send one JSON-RPC message, as UTF-8 JSON")
            return await exchange.reply_json(400, _reply(None, error=problem))
        if not isinstance(message, types.JSONRPCRequest):
            self._notice(exchange, message)
            await Response(status_code=202)(exchange.scope, exchange.receive, exchange.send)
        elif message.method == "initialize":
            session = {SESSION_HEADER: secrets.token_hex(16)}
            await exchange.reply_json(200, await self._answer(exchange, message, revision), session)
        else:
            with self._cancellable(exchange, message.id) if _waits(message) else nullcontext():
                await exchange.reply_json(200, await self._answer(exchange, message, revision))

    async def _answer(self, exchange: HttpExchange, request: types.JSONRPCRequest, revision: str) -> bytes:
        context = _DispatchContext(request.id, ServerMessageMetadata(request_context=Request(exchange.scope)))
        try:
            connection = Connection.from_envelope(revision, None, None)
            result = await serve_one(
                self._server,
                context,
                request.method,
                request.params,
                connection=connection,
                lifespan_state=None,
            )
        except Exception as error:
            return _reply(request.id, error=modern_error_data(error))
        return _reply(request.id, result=result)

    @contextmanager
    def _cancellable(self, exchange: HttpExchange, request_id: types.RequestId) -> Iterator[None]:
        name = (session_of(exchange) if exchange.headers.get(SESSION_HEADER) else "", request_id)
        self._open_waits[name] = exchange
        try:
            with _waiting(exchange):
                yield
        finally:
            self._open_waits.pop(name, None)

    def _notice(self, exchange: HttpExchange, message: types.JSONRPCMessage) -> None:
        """A cancellation ends a wait that this replica holds. A write always runs to its end."""
        if not isinstance(message, types.JSONRPCNotification) or message.method != "notifications/cancelled":
            return
        request_id = (message.params or {}).get("requestId")
        if not isinstance(request_id, int | str) or not exchange.headers.get(SESSION_HEADER):
            return
        if wait := self._open_waits.get((session_of(exchange), request_id)):
            wait.interrupt(Refusal(503, "unavailable", "the client cancelled this call"))


async def refuse(exchange: HttpExchange, refusal: Refusal) -> None:
    """A tool call that the server could not serve fails as any other does, so that the agent sees why."""
    request = None
    with suppress(Refusal):
        if refusal.status == 503 and exchange.method == "POST":
            request = _request_in(exchange.body or await exchange.read_body(limits.DOCUMENT_BYTES))
    request_id = request.id if request else None
    if request and (tool := _tool(request)):
        failure = {"ok": False, "error": refusal.reason, "code": refusal.code}
        text = to_json(failure | {"tool": ascii(tool[:100])[1:-1]})
        result = tool_result(Answer(text.decode(), True)) | {"resultType": "complete"}
        return await exchange.reply_json(200, _reply(request_id, result=result))
    code = types.INTERNAL_ERROR if refusal.code == "unavailable" else types.INVALID_REQUEST
    error = types.ErrorData(code=code, message=refusal.reason, data={"code": refusal.code})
    await exchange.reply_json(refusal.status, _reply(request_id, error=error), refusal.headers)


@contextmanager
def _waiting(exchange: HttpExchange) -> Iterator[None]:
    exchange.is_waiting = True
    watching = asyncio.create_task(exchange.end_when_abandoned())
    try:
        yield
    finally:
        watching.cancel()


def _request_in(body: bytes) -> types.JSONRPCRequest | None:
    try:
        message = parse_message(body)
    except ValueError, RecursionError:
        return None
    return message if isinstance(message, types.JSONRPCRequest) else None


def _waits(request: types.JSONRPCRequest | None) -> bool:
    """Every tool that can block takes `wait`."""
    arguments = (request.params or {}).get("arguments") if request else None
    return isinstance(arguments, dict) and bool(arguments.get("wait"))


def _tool(request: types.JSONRPCRequest) -> str | None:
    name = (request.params or {}).get("name")
    return name if request.method == "tools/call" and isinstance(name, str) else None


def _reply(request_id: types.RequestId | None, **outcome: Any) -> bytes:
    reply = {"jsonrpc": "2.0", "id": request_id, **outcome}
    try:
        return to_json(reply, exclude_none=True)
    except PydanticSerializationError:  # it echoes something of the request's
        problem = types.ErrorData(code=types.INVALID_REQUEST, message="the request holds a lone surrogate")
        return _reply(request_id if str(request_id).isprintable() else None, error=problem)
