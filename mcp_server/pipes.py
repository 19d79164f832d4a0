"""JSON-RPC over non-blocking pipes. The SDK's own stdio crosses three threads on every call."""

import asyncio
import json
import logging
import os
import stat
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Self

import anyio
import mcp_types as types
from mcp.shared.message import SessionMessage
from pydantic_core import from_json

from acmi_bus.schemas import limits
from acmi_bus.schemas.values import TOO_DEEP

logger = logging.getLogger(__name__)

_SNIFFED_BYTES = 256
_TOO_LONG = f"too_large: a request is limited to {limits.REQUEST_BYTES // limits.MIB} MiB"


def stdio_is_piped() -> bool:
    modes = [os.fstat(descriptor).st_mode for descriptor in (0, 1)]
    return sys.platform != "win32" and all(stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) for mode in modes)


class _Stream:
    async def aclose(self) -> None:
        pass

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        pass


class Outgoing(_Stream, asyncio.Protocol):
    def __init__(self) -> None:
        self._writable = asyncio.Event()
        self._writable.set()
        self.closed = asyncio.Event()

    def connection_made(self, transport: Any) -> None:
        self.transport: asyncio.WriteTransport = transport

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def connection_lost(self, error: Exception | None) -> None:
        self._writable.set()
        self.closed.set()

    async def send(self, item: SessionMessage, /) -> None:
        message = item.message
        await self.write(message.__pydantic_serializer__.to_json(message, by_alias=True, exclude_unset=True))

    async def write(self, message: bytes) -> None:
        await self._writable.wait()
        if self.transport.is_closing():
            raise anyio.BrokenResourceError
        self.transport.write(message + b"\n")


class Incoming(_Stream):
    def __init__(self, reader: asyncio.StreamReader, replies: Outgoing) -> None:
        self._reader = reader
        self._replies = replies
        self.intercept: Callable[[Any], bool] = lambda message: False  # true if it takes the message

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> SessionMessage:
        while True:
            try:
                line = await self._reader.readuntil()
            except asyncio.IncompleteReadError as end:
                if not (line := end.partial):
                    raise StopAsyncIteration from None
            except asyncio.LimitOverrunError:
                await self._refuse(await self._skip_line(), _TOO_LONG)
                continue
            try:
                if not self.intercept(message := _decode(line)):
                    return SessionMessage(_validate(message))
            except (ValueError, RecursionError) as error:
                if line.strip():
                    await self._refuse(line, _why_unreadable(error))

    receive = __anext__

    async def _skip_line(self) -> bytes:
        """Drop a line without holding it. Returns its two ends, where its id may be."""
        start = await self._reader.read(_SNIFFED_BYTES)
        while True:
            try:
                return start + (await self._reader.readuntil())[-_SNIFFED_BYTES:]
            except asyncio.LimitOverrunError as overrun:
                await self._reader.read(max(overrun.consumed - _SNIFFED_BYTES, 1))
            except asyncio.IncompleteReadError:
                return start

    async def _refuse(self, line: bytes, reason: str) -> None:
        logger.warning("refused a request: %s", reason)
        error = types.ErrorData(code=types.INVALID_REQUEST, message=reason)
        reply = types.JSONRPCError(jsonrpc="2.0", id=_request_id(line), error=error)
        with suppress(anyio.BrokenResourceError):
            await self._replies.send(SessionMessage(reply))


def parse_message(line: bytes) -> types.JSONRPCMessage:
    return _validate(_decode(line))


def _decode(line: bytes) -> Any:
    try:
        return from_json(line)
    except ValueError:
        # This parser lets lone surrogates and deep nesting through, so that a tool can name the field.
        return json.loads(line)


def _validate(message: Any) -> types.JSONRPCMessage:
    if isinstance(message, dict) and "id" in message and "method" in message:
        return types.JSONRPCRequest.model_validate(message, by_name=False)
    return types.jsonrpc_message_adapter.validate_python(message, by_name=False)


def _why_unreadable(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return f"too_large: a value {TOO_DEEP}"
    if isinstance(error, UnicodeDecodeError):
        return f"a request must be UTF-8, and byte {error.start} of this one is not"
    return f"not a JSON-RPC message that can be read ({type(error).__name__})"


def _request_id(line: bytes) -> int | str | None:
    """From either end of a request that cannot be parsed, so that its caller is not left waiting."""
    last_fields = line[-_SNIFFED_BYTES:].rstrip()[:-1].rpartition(b"}")[2].lstrip(b" ,")
    for text in (line[:_SNIFFED_BYTES], b"{%b}" % last_fields):
        with suppress(ValueError):
            found = from_json(text.decode(errors="replace"), allow_partial=True)
            if isinstance(found, dict) and isinstance(found.get("id"), int | str):
                return found["id"]  # type: ignore[no-any-return]
    return None


@asynccontextmanager
async def piped_stdio() -> AsyncIterator[tuple[Incoming, Outgoing]]:
    """Takes over stdin and stdout; from then on, a stray print goes to stderr."""
    source, sink = os.fdopen(os.dup(0), "rb", buffering=0), os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    loop = asyncio.get_running_loop()
    reader = asyncio.StreamReader(limit=limits.REQUEST_BYTES)
    reading, _ = await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), source)
    writing, outgoing = await loop.connect_write_pipe(Outgoing, sink)
    try:
        yield Incoming(reader, outgoing), outgoing
    finally:
        reading.close()
        writing.close()
        with anyio.move_on_after(1, shield=True):  # the last replies may still be in the buffer
            await outgoing.closed.wait()
