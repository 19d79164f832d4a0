"""Finding which of ACMI's keys have changed on a server that sends no notifications, and bills commands.

WATCH covers thousands of keys in one command, and a later EXEC tells whether any of them was written.
"""

import asyncio
from collections.abc import Callable, Collection
from contextlib import AsyncExitStack, suppress
from typing import NamedTuple

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import ResponseError

from acmi_bus.bus.core.chunks import slices
from acmi_bus.bus.legacy.key_names import key_name
from acmi_bus.bus.legacy.layout import glob_escaped
from acmi_bus.bus.legacy.notifications import OnChange, own_connection
from acmi_bus.bus.redis import Command, Store
from acmi_bus.schemas import limits

IDLE_COMMANDS_A_DAY = 3_700

_SHORTEST_PAUSE_S = 1.0
_PAUSE_BY_SILENCE = 0.1
_BUSY_COMMANDS_A_SECOND = 200
_KEYS_PER_SCAN = 10_000


def pause_s(silence_s: float, commands: int) -> float:
    """Before the next poll, when each takes this many commands."""
    shortest_s = max(_SHORTEST_PAUSE_S, commands / _BUSY_COMMANDS_A_SECOND)
    return max(shortest_s, min(silence_s * _PAUSE_BY_SILENCE, commands * 86_400 / IDLE_COMMANDS_A_DAY))


class _Watched(NamedTuple):
    names: Collection[str]
    connection: AbstractConnection | None  # none if the server has no WATCH


class Poller:
    """Keys that were written lately are watched apart, so that a write to one costs a look at few."""

    def __init__(self, store: Store, is_wanted: Callable[[str], bool], stack: AsyncExitStack) -> None:
        self.commands = 0  # that the last poll took; without WATCH, also a look at each key
        self._store = store
        self._is_wanted = is_wanted
        self._stack = stack
        self._spare: list[AbstractConnection] = []
        self._watched: list[_Watched] = []
        self._absent: set[str] = set()
        self._can_watch = True

    async def poll(self, logged: set[str], written_lately: Collection[str], on_change: OnChange) -> bool:
        """Reports the keys that are new or may have changed since the last poll. True if some have."""
        self.commands = 0
        names = await self._names()
        busy = names.intersection(written_lately)
        # The new watches begin before the old ones end, so no write falls between them.
        before, self._watched = (
            self._watched,
            [await self._watch(part) for part in (busy, names - busy) if part],
        )
        changed = names.difference(*(watched.names for watched in before))
        # A key that came and went between two polls was never watched, but the log may have it.
        absent = set(filter(self._is_wanted, logged.union(written_lately) - names))
        changed, self._absent = changed | (absent - self._absent), absent
        unsure: set[str] = set()
        for watched in before:
            if watched.connection is None:
                unsure.update(watched.names)
                self.commands += len(watched.names)
            elif await self._was_written(watched.connection):
                changed.update(watched.names)
        if changed or unsure:
            on_change([*changed, *unsure])
        return bool(changed)

    async def _names(self) -> set[str]:
        store, names = self._store, set[str]()
        match = f"{glob_escaped(store.prefix)}acmi:*"
        async for found in store.scan(("SCAN",), "MATCH", match, "COUNT", _KEYS_PER_SCAN):
            self.commands += 1
            names.update(key_name(key).removeprefix(store.prefix) for key in found)
        return set(filter(self._is_wanted, names))

    async def _watch(self, names: Collection[str]) -> _Watched:
        if self._can_watch:
            connection = self._spare.pop() if self._spare else await self._connect()
            places = [self._store.prefix + name for name in names]
            with suppress(ResponseError):
                for some in slices(places, limits.COMMAND_ARGUMENTS):
                    await self._ask(connection, ("WATCH", *some))
                return _Watched(names, connection)
            self._can_watch = False
        return _Watched(names, None)

    async def _was_written(self, connection: AbstractConnection) -> bool:
        try:
            outcome = await self._ask(connection, ("MULTI",), ("EXEC",))
        except ResponseError:
            self._can_watch = False
            return True
        self._spare.append(connection)
        return outcome is None

    async def _connect(self) -> AbstractConnection:
        return await self._stack.enter_async_context(own_connection(self._store))

    async def _ask(self, connection: AbstractConnection, *commands: Command) -> object:
        """The last reply."""
        self.commands += len(commands)
        async with asyncio.timeout(self._store.timeout_s):
            await connection.send_packed_command(connection.pack_commands(commands))
            return [await connection.read_response() for _ in commands][-1]
