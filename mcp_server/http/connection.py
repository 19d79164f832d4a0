"""uvicorn's fast parser, with the two bounds that it lacks: on a request's head, in size and in time."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_HEAD_BYTES = 65_536
_HEAD_S = 90.0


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
