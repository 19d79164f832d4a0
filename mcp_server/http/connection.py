"""uvicorn's fast parser, with a bound on the size and time of a request's head, and one write a reply."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_HEAD_BYTES = 65_536
_HEAD_S = 90.0


class _ReplyTransport:
    """Sends a reply's head together with its body. Apart, they take two packets and wake the client twice."""

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport = transport
        self._loop = loop
        self._head = b""
        self._has_begun = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if self._has_begun:
            data, self._head = self._head + data, b""
            self._transport.write(data)
        else:
            self._head, self._has_begun = data, True
            self._loop.call_soon(self.flush)  # a stream's body may be long in coming

    def flush(self) -> None:
        if self._head and not self._transport.is_closing():
            self.write(b"")

    def close(self) -> None:
        self.flush()
        self._transport.close()


class BoundedConnection(HttpToolsProtocol):
    _unparsed_bytes = 0  # received since the parser last found the end of a head, or some of a body
    _head_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        self._unparsed_bytes += len(data)
        super().data_received(data)
        if self._unparsed_bytes > _HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"A request's headers are limited to {_HEAD_BYTES:,} bytes.")

    def on_headers_complete(self) -> None:
        self._unparsed_bytes = 0
        self._stop_timer()
        super().on_headers_complete()
        self.cycle.transport = _ReplyTransport(self.transport, self.loop)  # type: ignore[assignment]

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        if not self.pipeline and not self.transport.is_closing():
            self._expect_head()
        super().on_response_complete()

    def _expect_head(self) -> None:
        self._stop_timer()
        self._head_timer = self.loop.call_later(_HEAD_S, self.transport.close)

    def _stop_timer(self) -> None:
        if self._head_timer is not None:
            self._head_timer.cancel()
