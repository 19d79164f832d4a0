"""`/mcp`: one JSON-RPC message in, one out, with nothing kept between requests."""

import asyncio
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import lru_cache
from typing import Any

import mcp_types as types
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from starlette.requests import Request
from starlette.responses import Response

from acmi_bus.bus import Unavailable
from acmi_bus.mcp_server import brief, jsonrpc
from acmi_bus.mcp_server.adapter import ToolCall, accepts_json, answer_alone, names_its_revision, tool_call
from acmi_bus.mcp_server.http.exchange import HttpExchange, Refusal
from acmi_bus.mcp_server.http.streams import SESSION_HEADER, Streams, exchange_of, session_of
from acmi_bus.mcp_server.jsonrpc import Unreadable
from acmi_bus.mcp_server.server import build_server
from acmi_bus.mcp_server.toolbox import Toolbox, failure
from acmi_bus.schemas import limits


class Endpoint:
    def __init__(self, toolbox: Toolbox, streams: Streams) -> None:
        self._toolbox = toolbox
        self._streams = streams
        self._is_brief = brief.is_brief()  # for a client that does not choose
        self._server = build_server(toolbox, lambda context: exchange_of(context).bus, streams)
        self.modern = StreamableHTTPSessionManager(
            self._server, json_response=True, stateless=True, max_request_body_size=limits.REQUEST_BYTES
        )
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
        exchange.scope["state"] = {"exchange": exchange}
        if revision not in HANDSHAKE_PROTOCOL_VERSIONS:
            return await self._post_modern(exchange, body)
        try:
            if isinstance(message := jsonrpc.decode(body), list):
                reply = await self._answer_batch(exchange, message, revision)
            else:
                reply = await self._answer(exchange, message, revision)
        except Unreadable as problem:
            return await exchange.reply_json(400, jsonrpc.reply(None, error=problem.error))
        if reply is None:
            return await Response(status_code=202)(exchange.scope, exchange.receive, exchange.send)
        is_handshake = isinstance(message, dict) and message["method"] == "initialize"
        await exchange.reply_json(
            200, reply, {SESSION_HEADER: secrets.token_hex(16)} if is_handshake else None
        )

    async def _post_modern(self, exchange: HttpExchange, body: bytes) -> None:
        message = _message_in(body)
        repeats_a_header = len(exchange.headers) != len(exchange.scope["headers"])
        is_usual = not repeats_a_header and _accepts_json(exchange.headers.get("accept", ""))
        if is_usual and (call := tool_call(message, None, exchange.headers)):
            return await exchange.reply_json(200, await self._run(exchange, call))
        with _waiting(exchange) if _tool_named_in(message) and jsonrpc.waits(message) else nullcontext():
            await self.modern.handle_request(exchange.scope, exchange.receive, exchange.send)

    async def _answer(self, exchange: HttpExchange, message: Any, revision: str) -> bytes | None:
        if call := tool_call(message, revision):
            return await self._run(exchange, call)
        if isinstance(request := jsonrpc.validate(message), types.JSONRPCRequest):
            return await answer_alone(self._server, request, revision, Request(exchange.scope))
        self._take_notification(exchange, message)
        return None

    async def _answer_batch(self, exchange: HttpExchange, messages: list[Any], revision: str) -> bytes | None:
        """One after another, so that a batch holds no more than one request does."""
        jsonrpc.check_batch(messages, revision)
        exchange.extra_requests = len(messages) - 1
        replies = []
        for message in messages:
            try:
                replies.append(await self._answer(exchange, message, revision))
            except Unreadable as problem:
                replies.append(jsonrpc.reply(jsonrpc.id_of(message), error=problem.error))
        return jsonrpc.batch_reply(replies)

    async def _run(self, exchange: HttpExchange, call: ToolCall) -> bytes:
        choice = exchange.headers.get(brief.HEADER.lower())
        is_brief = brief.is_brief(choice, brief.HEADER) if choice else self._is_brief
        with self._cancellable(exchange, call.id) if call.arguments.get("wait") else nullcontext():
            answer = await self._toolbox.call(exchange.bus, call.name, call.arguments)
        if is_brief:
            answer = brief.briefly(answer, call.name, call.arguments, exchange.bus.caller.project)
        return call.reply(answer)

    @contextmanager
    def _cancellable(self, exchange: HttpExchange, request_id: types.RequestId) -> Iterator[None]:
        name = (session_of(exchange) if exchange.headers.get(SESSION_HEADER) else "", request_id)
        self._open_waits[name] = exchange
        try:
            with _waiting(exchange):
                yield
        finally:
            self._open_waits.pop(name, None)

    def _take_notification(self, exchange: HttpExchange, message: Any) -> None:
        """A cancellation ends a wait that this replica holds. A write always runs to its end."""
        if (request_id := jsonrpc.cancelled_by(message)) is None or not exchange.headers.get(SESSION_HEADER):
            return
        if wait := self._open_waits.get((session_of(exchange), request_id)):
            wait.interrupt(Refusal(503, "unavailable", "the client cancelled this call"))


async def refuse(exchange: HttpExchange, refusal: Refusal) -> None:
    """A tool call that the server could not serve fails as any other does, so that the agent sees why."""
    request = None
    with suppress(Refusal):
        if refusal.status == 503 and exchange.method == "POST":
            request = _message_in(exchange.body or await exchange.read_body(limits.DOCUMENT_BYTES))
    request_id = jsonrpc.id_of(request)
    if request_id is not None and (tool := _tool_named_in(request)):
        call = ToolCall(request_id, tool, {}, None, names_its_revision(request))
        return await exchange.reply_json(200, call.reply(failure(Unavailable(refusal.reason), tool)))
    code = types.INTERNAL_ERROR if refusal.code == "unavailable" else types.INVALID_REQUEST
    error = types.ErrorData(code=code, message=refusal.reason, data={"code": refusal.code})
    await exchange.reply_json(refusal.status, jsonrpc.reply(request_id, error=error), refusal.headers)


@contextmanager
def _waiting(exchange: HttpExchange) -> Iterator[None]:
    exchange.is_waiting = True
    watching = asyncio.create_task(exchange.end_when_abandoned())
    try:
        yield
    finally:
        watching.cancel()


@lru_cache(maxsize=64)
def _accepts_json(accept: str) -> bool:
    return accepts_json(Request({"type": "http", "headers": [(b"accept", accept.encode("latin-1"))]}))


def _message_in(body: bytes) -> Any:
    with suppress(Unreadable):
        return jsonrpc.decode(body)
    return None


def _tool_named_in(message: Any) -> str | None:
    match message:
        case {"method": "tools/call", "params": {"name": str(name)}}:
            return name
    return None
