"""One custody job at a time for a tenant, and the scratch keys that it works in."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial

import anyio

from acmi_bus.bus.core import Engine
from acmi_bus.bus.core.lease import renewing
from acmi_bus.bus.core.log import LOG_FUNCTIONS
from acmi_bus.bus.legacy.key_names import key_bytes, scan
from acmi_bus.bus.redis import Argument, Command, Script
from acmi_bus.schemas.errors import Conflict, Unavailable

OnProgress = Callable[[str, int, int], None]  # stage, done, total (0 when it is not known)

_LOCK = "acmi-bus:custody"  # hash: holder, expires_at
_SCRATCH = "acmi-bus:scratch:"
_LOCK_MS = 5_000
_POLL_S = 0.05


def fenced_script(module_file: str, name: str, uses: Script | None = None) -> Script:
    """A script for `Workspace.script`. It fails, and does nothing, once another job has taken the lock."""
    return Script(module_file, name, Script(__file__, "holder.lua", uses))


_LOCK_SCRIPT = Script(__file__, "lock.lua", LOG_FUNCTIONS)
_FENCED = fenced_script(__file__, "fenced.lua")


def unreported(stage: str, done: int, total: int) -> None:
    pass


class Workspace:
    def __init__(self, engine: Engine, on_progress: OnProgress | None) -> None:
        self.engine = engine
        self.store = engine.store
        self.report: OnProgress = on_progress or unreported
        self.holder = secrets.token_hex(8)
        self.lock = engine.store.prefix + _LOCK

    @classmethod
    @asynccontextmanager
    async def open(cls, engine: Engine, on_progress: OnProgress | None) -> AsyncIterator[Workspace]:
        """Waits long enough for the lock of a job that was killed to run out."""
        await engine.log.extent()  # raises if the stream has been trimmed, as no replay could then be trusted
        space = cls(engine, on_progress)
        async with space.locked(wait_s=_LOCK_MS / 1000 + 1):
            await space.sweep()
            try:
                yield space
            finally:
                with anyio.CancelScope(shield=True), suppress(Unavailable):  # the next job sweeps too
                    await space.sweep()

    @asynccontextmanager
    async def locked(self, *, wait_s: float) -> AsyncIterator[None]:
        """Only the lock, for a job that needs no scratch keys and lets others in between its steps."""
        deadline_s = time.monotonic() + wait_s
        while not await self._claim(taking=True):
            if time.monotonic() > deadline_s:
                raise Conflict("a verify, rebuild, import, adopt or purge is running; wait for it to end")
            await asyncio.sleep(_POLL_S)
        try:
            async with renewing("the custody lock", partial(self._claim, taking=False), _LOCK_MS / 1000 / 4):
                yield
        finally:
            with anyio.CancelScope(shield=True), suppress(Unavailable):
                await self.store.call(*self.fenced("DEL", self.lock))

    def new_prefix(self) -> str:
        return f"{self.store.prefix}{_SCRATCH}{secrets.token_hex(4)}:"

    def fenced(self, command: str, key: Argument, *arguments: Argument) -> Command:
        """Runs even on a full Redis, and fails once another job has taken over."""
        return self.script(_FENCED, [key], [command, *arguments])

    def script(self, script: Script, keys: Sequence[Argument], arguments: Sequence[Argument] = ()) -> Command:
        """A call of a `fenced_script`."""
        return script([self.lock, *keys], [self.holder, *arguments])

    async def drop(self, prefix: str) -> None:
        """Unlink every key under one of the tenant's own prefixes."""
        prefix = self.store.prefix + prefix
        async for names in scan(self.store, prefix):
            await self.store.pipeline([self.fenced("UNLINK", key_bytes(prefix + name)) for name in names])

    async def sweep(self) -> None:
        await self.drop(_SCRATCH)

    async def _claim(self, *, taking: bool) -> bool:
        return bool(await self.store.call(*_LOCK_SCRIPT([self.lock], [self.holder, _LOCK_MS, int(taking)])))
