"""Commands and replies on one connection. redis-py opens it, but its streams cost more than Redis does."""

import asyncio
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import hiredis
from redis import exceptions as redis_errors
from redis.asyncio.connection import AbstractConnection, DefaultParser

Argument = str | bytes | int | float
Command = tuple[Argument, ...]

pack: Callable[[Any], bytes] = hiredis.pack_command

_CLOSED = "Connection closed by server."


class Wire:
    """One round trip at a time. After one has failed or been cancelled, close it."""

    def __init__(self, connection: AbstractConnection, protocol: "_RoundTrips") -> None:
        self.connection = connection
        self.ask = protocol.ask
        self._protocol = protocol

    @classmethod
    async def over(cls, connection: AbstractConnection) -> Self:
        stream, writer = connection._reader, connection._writer  # noqa: SLF001
        assert stream is not None and writer is not None
        protocol = _RoundTrips(writer.transport)
        if stream.at_eof() or writer.is_closing():
            protocol.connection_lost(None)
        else:
            writer.transport.set_protocol(protocol)
            # A server that turns a connection away says why at once, and the stream may have heard it.
            stream.feed_eof()
            protocol.data_received(await stream.read())
        return cls(connection, protocol)

    async def close(self) -> None:
        self._protocol.abort()
        await self.connection.disconnect(nowait=True)


class _RoundTrips(asyncio.Protocol):
    """The event loop holds it, so it must not hold the connection, which closes itself if it is dropped."""

    def __init__(self, transport: asyncio.WriteTransport) -> None:
        self._transport = transport
        self._loop = asyncio.get_running_loop()
        self._parser = hiredis.Reader(redis_errors.InvalidResponse, DefaultParser.parse_error)
        self._answer: asyncio.Future[list[Any]] | None = None
        self._replies: list[Any] = []
        self._expected = 0
        self._failure: Exception | None = None
        self._deadline_s = self._alarm_s = math.inf
        self._alarm: asyncio.TimerHandle | None = None

    def ask(self, commands: Sequence[Command], deadline_s: float) -> asyncio.Future[list[Any]]:
        """Fails at the first error reply, or with TimeoutError at that time of the loop's clock."""
        if self._failure or self._transport.is_closing():
            raise self._failure or redis_errors.ConnectionError(_CLOSED)
        self._transport.write(b"".join(map(pack, commands)))
        self._replies, self._expected, self._deadline_s = [], len(commands), deadline_s
        if deadline_s < self._alarm_s:
            self._set_alarm()
        self._answer = self._loop.create_future()
        return self._answer

    def abort(self) -> None:
        """Closing would keep the socket, and go on sending commands whose caller has given up."""
        self._clear_alarm()
        if not self._transport.is_closing():
            self._transport.abort()

    def data_received(self, data: bytes) -> None:
        self._parser.feed(data)
        try:
            while (reply := self._parser.gets()) is not False:
                if isinstance(reply, Exception):
                    return self._fail(reply)
                self._replies.append(reply)
        except redis_errors.InvalidResponse as error:
            return self._fail(error)
        if len(self._replies) == self._expected and (answer := self._answer) and not answer.done():
            answer.set_result(self._replies)
            self._answer, self._replies = None, []

    def connection_lost(self, error: Exception | None) -> None:
        self._fail(redis_errors.ConnectionError(str(error or _CLOSED)))

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error
        if self._answer is not None and not self._answer.done():
            self._answer.set_exception(error)

    # A timer is slow to set and cancel, so one serves every round trip until it rings.
    def _set_alarm(self) -> None:
        self._clear_alarm()
        self._alarm_s, self._alarm = self._deadline_s, self._loop.call_at(self._deadline_s, self._ring)

    def _clear_alarm(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm_s, self._alarm = math.inf, None

    def _ring(self) -> None:
        if self._answer is None or self._answer.done():
            self._clear_alarm()
        elif self._deadline_s > self._alarm_s:
            self._set_alarm()
        else:
            self._fail(TimeoutError())
