"""Wakes this process's waiters when the fan-out commits. A wake-up is only a hint to read again."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import asynccontextmanager, suppress

import anyio
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import RedisError

from acmi_bus.bus.core.commit import REACHED
from acmi_bus.bus.core.log import Log
from acmi_bus.bus.core.projector import wake_channel
from acmi_bus.bus.core.views import Views
from acmi_bus.bus.redis import Store
from acmi_bus.schemas import limits
from acmi_bus.schemas.errors import BusError, Unavailable

logger = logging.getLogger(__name__)

ANYTHING = "*"  # woken by every event; the other names are entities, and `@agent` for an inbox
DEADLINES = "#deadlines"  # woken when there may be a new first deadline

_SILENCE_S = 5.0
_RECONNECT_S = 0.5
_POSTER = "#by:"


async def wake(store: Store, *names: str) -> None:
    with suppress(Unavailable):  # those who wait also look by themselves, and an ACL may forbid it
        await store.call("PUBLISH", wake_channel(store, store.prefix), "\n".join(names))


def posted_by(agent: str | None) -> str:
    """Each event adds one to the wake-up. None unless it is an agent's post without recipients."""
    return _POSTER + (agent or "")


class Watch:
    """Open it before reading, so that nothing can slip between the read and the wait."""

    def __init__(self, listener: Listener) -> None:
        self.names: set[str] = set()
        self.woken = asyncio.Event()
        self.ignored_poster: str | None = None  # a `posted_by`, whose posts do not wake it for an entity
        self._listener = listener
        self._seen = listener.wake_ups

    def __enter__(self) -> Watch:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._listener.unregister(self)

    async def wait(self, names: Iterable[str], timeout_s: float = limits.LOOK_AGAIN_SECONDS) -> bool:
        """True if one of `names` may have changed since the last wait ended; False on a timeout."""
        if new := set(names) - self.names:
            self._listener.register(self, new)
            if self._listener.wake_ups != self._seen:
                self.woken.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self.woken.wait()
        woken, self._seen = self.woken.is_set(), self._listener.wake_ups
        self.woken.clear()
        return woken


class Listener:
    """One connection serves all waiters, and closes when there have been none for a while."""

    def __init__(self, store: Store, log: Log, views: Views) -> None:
        self.wake_ups = 0
        self._store = store
        self._log = log
        self._views = views
        self._watches: dict[str, set[Watch]] = {}
        self._present = Counter[str]()  # channels
        self._channel = wake_channel(store, store.prefix)
        self._connection: AbstractConnection | None = None
        self._heard = 0  # the position that the latest wake-up told of
        self._wanted_at_s = 0.0
        self._clock_gap_s = math.inf  # how far the time of day is ahead of the monotonic clock
        self._task: asyncio.Task[None] | None = None

    def watch(self) -> Watch:
        return Watch(self)

    @property
    def heard(self) -> int:
        """The position of the latest wake-up; 0 if there has been none on this connection."""
        return self._heard if self._connection else 0

    def register(self, watch: Watch, names: set[str]) -> None:
        watch.names |= names
        for name in names:
            self._watches.setdefault(name, set()).add(watch)
        self._start()

    def unregister(self, watch: Watch) -> None:
        self._wanted_at_s = time.monotonic()
        for name in watch.names:
            self._watches[name].discard(watch)
            if not self._watches[name]:
                del self._watches[name]

    @asynccontextmanager
    async def present_as(self, name: str) -> AsyncIterator[None]:
        """Unlike a lease, a subscription costs nothing to keep, and ends when its process dies."""
        channel = f"{self._channel}:{name}"
        self._present[channel] += 1
        self._start()
        try:
            await self._tell("SUBSCRIBE", channel)
            yield
        finally:
            self._present -= Counter([channel])
            if channel not in self._present:
                with anyio.move_on_after(1, shield=True):
                    await self._tell("UNSUBSCRIBE", channel)

    async def is_present(self, name: str) -> bool:
        """In any process. False if the server will not say."""
        with suppress(Unavailable):
            return bool((await self._store.call("PUBSUB", "NUMSUB", f"{self._channel}:{name}"))[1])
        return False

    async def close(self) -> None:
        if (task := self._task) is not None:
            task.cancel()
            await asyncio.wait([task])

    def _start(self) -> None:
        if self._task is None:
            self._task = asyncio.create_task(self._listen(), context=contextvars.Context())

    async def _tell(self, *command: str) -> None:
        if self._connection is not None and self._connection.is_connected:
            with suppress(RedisError):  # the next connection subscribes afresh
                await self._connection.send_command(*command)

    def _wake(self, names: Collection[str]) -> None:
        self.wake_ups += 1
        posters = [name for name in names if name.startswith(_POSTER)]
        for name in names:
            for watch in self._watches.get(name, ()):
                if posters != [watch.ignored_poster] or name.startswith("@"):
                    watch.woken.set()

    def _is_wanted(self) -> bool:
        return bool(self._watches or self._present) or time.monotonic() - self._wanted_at_s < _SILENCE_S

    async def _listen(self) -> None:
        try:
            while self._is_wanted():
                try:
                    async with asyncio.timeout(self._store.timeout_s):
                        connection = await self._store.topology.connect()
                    try:
                        await self._relay(connection)
                    finally:
                        self._connection = None
                        await connection.disconnect(nowait=True)
                except (RedisError, BusError, TimeoutError) as error:
                    logger.info("lost the wake-up channel: %s", error)
                    await asyncio.sleep(_RECONNECT_S)
                    self._wake(self._watches)
        finally:
            self._task = None

    async def _relay(self, connection: AbstractConnection) -> None:
        failures, guard = self._store.failures, None
        self._connection, self._heard = connection, 0
        await connection.send_command("SUBSCRIBE", self._channel, *self._present)
        try:
            # After any failure, this connection may lead to a server that is no longer the primary.
            while self._is_wanted() and failures == self._store.failures:
                self._notice_sleep()
                if (message := await connection.read_response(timeout=_SILENCE_S)) is not None:
                    self._take(*message)
                elif guard is None:
                    guard = asyncio.create_task(self._guard())
                elif guard.done():
                    return guard.result()
        finally:
            if guard is not None:
                guard.cancel()
                await asyncio.gather(guard, return_exceptions=True)

    def _notice_sleep(self) -> None:
        """Timers stand still while a laptop sleeps, but the deadlines that they were set for pass."""
        before_s, self._clock_gap_s = self._clock_gap_s, time.time() - time.monotonic()
        if self._clock_gap_s - before_s > _SILENCE_S:
            self._wake(self._watches)

    def _take(self, kind: bytes, channel: bytes, text: bytes) -> None:
        if kind == b"message":
            names = text.decode().split("\n")
            if names[0].startswith(REACHED):
                self._heard = int(names[0].removeprefix(REACHED))
            self._wake(names)
        elif channel.decode() == self._channel:  # subscribed at last, so anything may have been missed
            self._wake(self._watches)

    async def _guard(self) -> None:
        """Wakes the waiters for an event that no wake-up told of. Returns if the channel seems dead.

        A writer may die before it projects its event. While nothing is written, this only blocks on the log.
        """
        position = self._heard or await self._wake_for_all()
        while True:
            while not await self._log.wait(position):
                position = self._heard or position  # lower if the log was emptied and begun again
            await asyncio.sleep(_SILENCE_S)
            if self._heard <= position:
                await self._wake_for_all()
                await asyncio.sleep(_RECONNECT_S)
                if self._heard <= position:
                    return
            position = self._heard

    async def _wake_for_all(self) -> int:
        position = (await self._views.current()).mark.position
        self._wake(self._watches)
        return position
