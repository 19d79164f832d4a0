"""Wakes this process's waiters when the fan-out commits. A wake-up is only a hint to read again."""

import asyncio
import contextvars
import logging
import time
from collections.abc import Iterable
from contextlib import suppress

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import RedisError

from acmi_bus.bus.core.projector import wake_channel
from acmi_bus.bus.core.views import Views
from acmi_bus.bus.redis import Store
from acmi_bus.schemas.errors import BusError

logger = logging.getLogger(__name__)

ANYTHING = "*"  # woken by every event; the other names are entities, and `@agent` for an inbox

_SILENCE_S = 5.0
_RECONNECT_S = 0.5


class Watch:
    """Open it before reading, so that nothing can slip between the read and the wait."""

    def __init__(self, listener: Listener) -> None:
        self.names: set[str] = set()
        self.woken = asyncio.Event()
        self._listener = listener
        self._seen = listener.wake_ups

    def __enter__(self) -> Watch:
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.unregister(self)

    async def wait(self, names: Iterable[str], timeout_s: float) -> bool:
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

    def __init__(self, store: Store, views: Views) -> None:
        self.wake_ups = 0
        self._store = store
        self._views = views
        self._watches: dict[str, set[Watch]] = {}
        self._wanted_at_s = 0.0
        self._task: asyncio.Task[None] | None = None

    def watch(self) -> Watch:
        return Watch(self)

    def register(self, watch: Watch, names: set[str]) -> None:
        watch.names |= names
        for name in names:
            self._watches.setdefault(name, set()).add(watch)
        if self._task is None:
            self._task = asyncio.create_task(self._listen(), context=contextvars.Context())

    def unregister(self, watch: Watch) -> None:
        self._wanted_at_s = time.monotonic()
        for name in watch.names:
            self._watches[name].discard(watch)
            if not self._watches[name]:
                del self._watches[name]

    async def close(self) -> None:
        if (task := self._task) is not None:
            task.cancel()
            await asyncio.wait([task])

    def _wake(self, names: Iterable[str]) -> None:
        self.wake_ups += 1
        for name in names:
            for watch in self._watches.get(name, ()):
                watch.woken.set()

    def _is_wanted(self) -> bool:
        return bool(self._watches) or time.monotonic() - self._wanted_at_s < _SILENCE_S

    async def _listen(self) -> None:
        try:
            while self._is_wanted():
                try:
                    async with asyncio.timeout(self._store.timeout_s):
                        connection = await self._store.topology.connect()
                    try:
                        await self._relay(connection)
                    finally:
                        await connection.disconnect(nowait=True)
                except (RedisError, BusError, TimeoutError) as error:
                    logger.info("lost the wake-up channel: %s", error)
                    await asyncio.sleep(_RECONNECT_S)
                    self._wake(self._watches)
        finally:
            self._task = None

    async def _relay(self, connection: AbstractConnection) -> None:
        await connection.send_command("SUBSCRIBE", wake_channel(self._store, self._store.prefix))
        silent_at: int | None = None
        while self._is_wanted():
            message = await connection.read_response(timeout=_SILENCE_S)
            if message is not None:
                silent_at = None
                subscribed = message[0] == b"subscribe"
                self._wake(self._watches if subscribed else message[2].decode().split("\n"))
            elif self._watches:
                # A writer may have died before projecting its event, which then woke nobody.
                position = (await self._views.current()).mark.position
                if position != silent_at:
                    self._wake(self._watches)
                    if silent_at is not None:
                        return  # the log moved and we heard nothing: the connection may be dead
                silent_at = position
