"""Concurrent callers in one process share a round trip."""

import asyncio
import contextvars
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence

from acmi_bus.schemas.errors import TooLarge, Unavailable

_QUEUED_REQUESTS = 100_000
_NEAR_S = 0.002
_SMALLEST_HALF = 16
_GATHERING_TURNS = 2


class Coalescer[Request, Reply]:
    """Keeps one round trip in flight; whoever arrives meanwhile goes in the next, in order."""

    def __init__(self, send: Callable[[list[Request]], Awaitable[Sequence[Reply]]], capacity: int) -> None:
        self._send = send
        self._capacity = capacity
        self._at_once = _QUEUED_REQUESTS
        self._enough = _QUEUED_REQUESTS  # to send without waiting for more
        self._was_shared = False
        self._queue: deque[tuple[Request, int, asyncio.Future[Reply]]] = deque()
        self._sender: asyncio.Task[None] | None = None

    def submit(self, request: Request, weight: int) -> asyncio.Future[Reply]:
        if len(self._queue) >= _QUEUED_REQUESTS:
            raise Unavailable(f"{_QUEUED_REQUESTS:,} calls are already waiting for Redis; slow down")
        loop = asyncio.get_running_loop()
        reply: asyncio.Future[Reply] = loop.create_future()
        self._queue.append((request, weight, reply))
        if self._sender is None:
            self._sender = loop.create_task(self._drain(), context=contextvars.Context())
        return reply

    async def idle(self) -> None:
        if self._sender is not None:
            await asyncio.wait([self._sender])

    async def _drain(self) -> None:
        waiting: list[asyncio.Future[Reply]] = []
        try:
            while self._queue:
                # Those who shared the last round trip come back within a few turns of the event loop.
                for _ in range(_GATHERING_TURNS if self._was_shared else 0):
                    if len(self._queue) < self._enough:
                        await asyncio.sleep(0)
                requests, waiting = self._take()
                self._was_shared = len(requests) > 1
                if requests:
                    replies = await (self._send_many if self._was_shared else self._send_fitting)(requests)
                    for future, reply in zip(waiting, replies, strict=True):
                        if future.done():
                            continue
                        if isinstance(reply, TooLarge):
                            future.set_exception(reply)
                        else:
                            future.set_result(reply)
        except Exception as error:
            # Those still queued fail too, or each would wait out a second deadline behind this one.
            for future in (*waiting, *(queued[2] for queued in self._queue)):
                if not future.done():
                    future.set_exception(error)
            self._queue.clear()
        finally:
            self._sender = None

    async def _send_many(self, requests: list[Request]) -> Sequence[Reply | TooLarge]:
        """If Redis is near, half go at a time, so that it serves one half while we handle the other."""
        idle_before_s = _idle_s()
        replies = await self._send_fitting(requests)
        if _idle_s() - idle_before_s < _NEAR_S:
            self._at_once = max((len(requests) + len(self._queue) + 1) // 2, _SMALLEST_HALF)
            self._enough = _SMALLEST_HALF // 2
        else:
            self._at_once = self._enough = _QUEUED_REQUESTS
        return replies

    async def _send_fitting(self, requests: list[Request]) -> Sequence[Reply | TooLarge]:
        """A host limits a request and its reply, and only the caller whose own is too large should fail."""
        try:
            return await self._send(requests)
        except TooLarge as error:
            if not (half := len(requests) // 2):
                return [error]
        return [*await self._send_fitting(requests[:half]), *await self._send_fitting(requests[half:])]

    def _take(self) -> tuple[list[Request], list[asyncio.Future[Reply]]]:
        requests: list[Request] = []
        waiting = []
        room = self._capacity
        while self._queue and len(requests) < self._at_once and (not requests or self._queue[0][1] <= room):
            request, weight, future = self._queue.popleft()
            if not future.cancelled():
                requests.append(request)
                waiting.append(future)
                room -= weight
        return requests, waiting


def _idle_s() -> float:
    """A clock that runs while this thread does not."""
    return time.perf_counter() - time.thread_time()
