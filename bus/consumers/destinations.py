"""URLs that an operator has registered. Each has a consumer of its own, which a worker runs."""

import asyncio
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import anyio
from pydantic_core import from_json, to_json

from acmi_bus.bus.consumers.delivery import CaughtUp, Delivery
from acmi_bus.bus.consumers.progress import REPLACE, ConsumerState, Progress, Start, check_name
from acmi_bus.bus.consumers.removals import Removal, Removals
from acmi_bus.bus.consumers.runner import Runner
from acmi_bus.bus.core import Engine
from acmi_bus.bus.core.outages import outlast_outages
from acmi_bus.bus.redis import reads
from acmi_bus.schemas.errors import NotFound, quoted

REGISTRY_CHANGED = "#webhooks:"  # a wake-up's name

_LEASE_S = 30  # longer than a consumer's, since a worker renews one for each busy destination


class Registered(Protocol):
    @property
    def id(self) -> str:
        """Tells it from an earlier or later one of the same name. Empty if release 0.1.0 added it."""


def new_id() -> str:
    return secrets.token_hex(8)


@dataclass(frozen=True)
class Destinations[Record: Registered]:
    engine: Engine
    key: str  # hash: name -> record
    command: str  # the one that manages them; also the start of their consumers' names
    noun: str
    record: Callable[..., Record]

    async def add(self, name: str, record: Record, start: Start) -> None:
        progress = self._progress(name)
        await progress.create(await progress.trail_at(start), (self.key, name, to_json(record)))
        await progress.wake(REGISTRY_CHANGED)

    async def replace(self, name: str, record: Record) -> None:
        await self.engine.store.call(*REPLACE([self.engine.store.prefix + self.key], [name, to_json(record)]))

    async def remove(self, name: str) -> None:
        record, progress = await self.get(name), self._progress(name)
        settings, store = self.engine.settings, self.engine.store
        try:
            if not settings.redis_url:
                removal = Removal(store.prefix, self.key, progress.name, record.id)
                await asyncio.to_thread(Removals(settings.home).add, removal)
        finally:  # a note that cannot be written must not keep deliveries going
            await progress.forget()
            await store.call("HDEL", store.prefix + self.key, name)
            await progress.wake(REGISTRY_CHANGED)

    async def get(self, name: str) -> Record:
        fields = await self.engine.store.fetch(reads.field(self.key, check_name(name), from_json))
        if fields is None:
            raise NotFound(
                f"there is no {self.noun} {quoted(name)}; see `acmi-bus {self.command} list`", field="name"
            )
        return self.record(**fields)

    async def all(self) -> Sequence[Record]:
        found = await self.engine.store.fetch(reads.all_fields(self.key, from_json))
        return [self.record(**found[name]) for name in sorted(found)]

    async def run(self, delivery_to: Callable[[Record, Progress], Delivery]) -> None:
        """Until cancelled, with those that are added meanwhile."""
        running: dict[str, anyio.CancelScope] = {}
        read_names = partial(self.engine.store.fetch, reads.names("HKEYS", self.key))
        with self.engine.listener.watch() as watch:
            async with anyio.create_task_group() as tasks:
                while True:
                    names = set(await outlast_outages(f"{self.noun}s", read_names))
                    for name in running.keys() - names:
                        running.pop(name).cancel()
                    for name in names - running.keys():
                        running[name] = anyio.CancelScope()
                        tasks.start_soon(self._run_one, name, delivery_to, running[name])
                    await watch.wait([REGISTRY_CHANGED])

    async def _run_one(
        self, name: str, delivery_to: Callable[[Record, Progress], Delivery], scope: anyio.CancelScope
    ) -> None:
        progress = self._progress(name)

        async def step(state: ConsumerState) -> float | CaughtUp:
            # Read at each step, since it may have been replaced.
            return await delivery_to(await self.get(name), progress).step(state)

        with scope:
            while True:
                with suppress(NotFound):
                    await Runner(self.engine, progress, step, _LEASE_S).run(None)
                await anyio.sleep(1)  # it was removed, but may be added again before `run` notices

    def _progress(self, name: str) -> Progress:
        return Progress(self.engine, f"{self.command}:{name}")
