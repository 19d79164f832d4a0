"""JSON-RPC's messages as bytes, for both transports."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import mcp_types as types
from pydantic import ValidationError
from pydantic_core import PydanticSerializationError, from_json, to_json

from acmi_bus.schemas.values import TOO_DEEP

SNIFFED_BYTES = 256
OUR_FAULT = {"code": types.INTERNAL_ERROR, "message": "a bug in acmi-bus; the server's log has the details"}
_LONE_SURROGATE = "the request holds a lone surrogate"
_LAST_REVISION_WITH_BATCHES = "2025-03-26"
_BATCH_MESSAGES = 100


class Unreadable(Exception):
    def __init__(self, reason: str, code: int = types.INVALID_REQUEST) -> None:
        super().__init__(reason)
        self.error = types.ErrorData(code=code, message=reason)


def decode(text: bytes) -> Any:
    try:
        return from_json(text)
    except ValueError:
        return _decode_leniently(text)


def _decode_leniently(text: bytes) -> Any:
    """This parser lets lone surrogates and deep nesting through, so that a tool can name the field."""
    try:
        return json.loads(text)
    except RecursionError:
        raise Unreadable(f"too_large: a value {TOO_DEEP}", types.PARSE_ERROR) from None
    except UnicodeDecodeError as error:
        reason = f"a request must be UTF-8, and byte {error.start} of this one is not"
        raise Unreadable(reason, types.PARSE_ERROR) from None
    except ValueError as error:
        raise Unreadable(f"not JSON: {error}", types.PARSE_ERROR) from None


def validate(message: Any) -> types.JSONRPCMessage:
    try:
        if isinstance(message, dict) and "id" in message and "method" in message:
            return types.JSONRPCRequest.model_validate(message, by_name=False)
        return types.jsonrpc_message_adapter.validate_python(message, by_name=False)
    except ValidationError, RecursionError:
        raise Unreadable("not a JSON-RPC message") from None


def check_encodable(message: Any) -> None:
    try:
        to_json(message)
    except PydanticSerializationError:
        raise Unreadable(_LONE_SURROGATE) from None


def check_batch(messages: Sequence[Any], revision: str | None) -> None:
    if revision is None or revision > _LAST_REVISION_WITH_BATCHES:
        raise Unreadable(
            f"send one message at a time; MCP has had no batches since {_LAST_REVISION_WITH_BATCHES}"
        )
    if not 0 < len(messages) <= _BATCH_MESSAGES:
        raise Unreadable(f"a batch holds 1 to {_BATCH_MESSAGES} messages")


def id_of(message: Any) -> types.RequestId | None:
    """Only a request has one that can be answered."""
    found = message.get("id") if isinstance(message, dict) and "method" in message else None
    return found if type(found) in (int, str) else None


def cancelled_by(message: Any) -> types.RequestId | None:
    if isinstance(message, dict) and message.get("method") == "notifications/cancelled":
        match message.get("params"):
            case {"requestId": int() | str() as request_id}:
                return request_id
    return None


def waits(message: Any) -> bool:
    """Whether it may block for long. Every tool that can takes `wait`."""
    match message:
        case {"params": {"arguments": {"wait": seconds}}}:
            return bool(seconds)
        case {"method": "subscriptions/listen"}:
            return True
    return False


def id_in(line: bytes) -> int | str | None:
    """From either end of a request that cannot be parsed, so that its caller is not left waiting."""
    last_fields = line[-SNIFFED_BYTES:].rstrip()[:-1].rpartition(b"}")[2].lstrip(b" ,")
    for text in (line[:SNIFFED_BYTES], b"{%b}" % last_fields):
        with suppress(ValueError):
            found = from_json(text.decode(errors="replace"), allow_partial=True)
            if isinstance(found, dict) and isinstance(found.get("id"), int | str):
                return found["id"]  # type: ignore[no-any-return]
    return None


def reply(request_id: types.RequestId | None, **outcome: Any) -> bytes:
    """`outcome` is a `result` or an `error`."""
    try:
        return to_json({"jsonrpc": "2.0", "id": request_id, **outcome}, exclude_none=True)
    except PydanticSerializationError:  # it echoes something of the request's
        answerable = request_id if str(request_id).isprintable() else None
        return reply(answerable, error=Unreadable(_LONE_SURROGATE).error)


def batch_reply(replies: Sequence[bytes | None]) -> bytes | None:
    return b"[%b]" % b",".join(filter(None, replies)) if any(replies) else None
