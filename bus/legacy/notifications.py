"""Hearing from Redis which of ACMI's keys have changed, without changing how the server is configured."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import ResponseError

from acmi_bus.bus.legacy.key_names import key_name
from acmi_bus.bus.legacy.layout import glob_escaped
from acmi_bus.bus.redis import Argument, Store
from acmi_bus.schemas.errors import StoreFull, Unavailable

type OnChange = Callable[[list[str] | None], None]  # keys without the tenant's prefix; None if any may have

ASK_AGAIN_S = 600  # whether an operator has switched keyspace notifications on, or off
_CLASSES = set("g$shz")
_PROBE = "acmi-bus:bridge:probe:"
_PROBE_S = 2
_PING_S = 120
_LOOK_UP_S = 1


@asynccontextmanager
async def own_connection(store: Store) -> AsyncIterator[AbstractConnection]:
    async with asyncio.timeout(store.timeout_s):
        connection = await store.topology.connect()
    try:
        yield connection
    finally:
        await connection.disconnect(nowait=True)


async def has_keyspace_notifications(store: Store) -> bool:
    with suppress(Unavailable):  # hosted servers often disable CONFIG
        flags = b"".join((await store.call("CONFIG", "GET", "notify-keyspace-events"))[1:]).decode()
        return "K" in flags and ("A" in flags or set(flags) >= _CLASSES)
    return False


class Notifications:
    """Keyspace notifications if they are on, or else client tracking, which any client may ask for."""

    def __init__(self, store: Store, connection: AbstractConnection) -> None:
        self._store = store
        self._connection = connection
        self._channel_prefix = f"__keyspace@{store.topology.database}__:{store.prefix}"
        self._by_keyspace = False

    async def subscribe(self) -> bool:
        """False if this server gives neither."""
        self._by_keyspace = await has_keyspace_notifications(self._store)
        try:
            if self._by_keyspace:
                await self._ask("PSUBSCRIBE", f"{glob_escaped(self._channel_prefix)}acmi:*")
            return self._by_keyspace or await self._track()
        except ResponseError:
            return False

    async def _track(self) -> bool:
        probe = f"{self._store.prefix}{_PROBE}{secrets.token_hex(8)}"
        prefixes = ("PREFIX", f"{self._store.prefix}acmi:", "PREFIX", probe)
        own_id = await self._ask("CLIENT", "ID")
        await self._ask("CLIENT", "TRACKING", "ON", "REDIRECT", own_id, "BCAST", *prefixes)
        await self._ask("SUBSCRIBE", "__redis__:invalidate")
        # A proxy may accept all that and deliver nothing.
        with suppress(StoreFull):
            await self._store.call("SET", probe, "", "EX", 1)
        return await self._connection.read_response(timeout=_PROBE_S) is not None

    async def _ask(self, *command: Argument) -> Any:
        async with asyncio.timeout(self._store.timeout_s):
            await self._connection.send_command(*command)
            return await self._connection.read_response()

    async def relay(self, on_change: OnChange) -> None:
        """Returns once notifications may have stopped, as when the primary has changed."""
        store, failures = self._store, self._store.failures
        heard_s = asked_s = time.monotonic()
        is_pinged = False
        while failures == store.failures:
            message, now_s = await self._connection.read_response(timeout=_LOOK_UP_S), time.monotonic()
            if message is not None:
                heard_s, is_pinged = now_s, False
                self._take(message, on_change)
            elif now_s - heard_s > (store.timeout_s if is_pinged else _PING_S):
                if is_pinged:
                    return
                await self._connection.send_command("PING")
                heard_s, is_pinged = now_s, True
            if self._by_keyspace and now_s - asked_s > ASK_AGAIN_S:
                if not await has_keyspace_notifications(store):
                    return
                asked_s = now_s

    def _take(self, message: list[Any], on_change: OnChange) -> None:
        if message[0] == b"pmessage":
            on_change([key_name(message[2]).removeprefix(self._channel_prefix)])
        elif message[0] == b"message":  # with no keys, after a flush
            on_change(message[2] and [key_name(key).removeprefix(self._store.prefix) for key in message[2]])
