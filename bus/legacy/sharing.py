"""Whether other programs write this store too, and whether the keys that it lacks were deleted or lost."""

from collections.abc import Sequence
from typing import NamedTuple

from acmi_bus.bus.core import Capability, keys
from acmi_bus.bus.core.chunks import slices
from acmi_bus.bus.core.listener import wake
from acmi_bus.bus.core.projection import GROUPS, read_checkpoint
from acmi_bus.bus.legacy.key_names import TIMELINE_SLOTS
from acmi_bus.bus.redis import Command, each, reads, together
from acmi_bus.schemas import ids, limits

BRIDGE = "acmi-bus:bridge"  # hash: `switch`, "on", "off" or DUE; `vanished`, how many keys did so at once
DUE = "due"  # an earlier release adopted the store, so a worker is to adopt what is new and switch it on
SWITCHED = "#bridge:"  # a wake-up's name

_MANY_KEYS = 20
_SEVERAL_ENTITIES = 3  # in a small store, where these are most of the keys


class SharingState(NamedTuple):
    is_shared: bool  # writes wait until ACMI's keys show them, and nothing undoes what others did there
    switch: str | None
    vanished: int  # until an operator has said what that was, no deletion is taken into the log

    @property
    def is_followed(self) -> bool:
        return self.switch == "on"


_SWITCH = reads.field(BRIDGE, "switch", reads.text)
SHARING_STATE = together(
    reads.test("EXISTS", keys.SHARED),
    _SWITCH,
    reads.position(BRIDGE, "vanished"),
).then(SharingState._make)

_LOGGED_KEYS = together(reads.names("HKEYS", keys.DOCUMENTS), reads.names("SMEMBERS", keys.OWNED))


class Sharing(Capability):
    async def state(self) -> SharingState:
        return await self._engine.store.fetch(SHARING_STATE)

    async def is_followed(self) -> bool:
        return await self._engine.store.fetch(_SWITCH) == "on"

    async def make_due(self) -> None:
        await self._run_and_wake(
            *await self._sharing_commands(), ("HSETNX", self._key(BRIDGE), "switch", DUE)
        )

    async def notice(self) -> None:
        """Another program has been seen to write here."""
        state = await self.state()
        if not state.is_shared and state.switch is None:
            await self._engine.store.pipeline(await self._sharing_commands())

    async def switch_on(self) -> None:
        await self._run_and_wake(*await self._sharing_commands(), ("HSET", self._key(BRIDGE), "switch", "on"))

    async def switch_off(self) -> None:
        await self._run_and_wake(
            ("HSET", self._key(BRIDGE), "switch", "off"),
            ("DEL", self._key(keys.SHARED), self._key(keys.UNSHOWN)),
            ("HDEL", self._key(BRIDGE), "vanished"),
        )

    async def clear_damage(self) -> None:
        await self._run_and_wake(("HDEL", self._key(BRIDGE), "vanished"))

    async def admits_deletions(self, many: int = _MANY_KEYS) -> bool:
        """False if `many` keys, or most, have vanished. That is noted as damage until it is cleared."""
        state = await self.state()
        if not state.is_shared or state.vanished:
            return False
        vanished, total = await self.vanished()
        is_most = len(set(map(ids.entity_of, vanished))) >= _SEVERAL_ENTITIES and 2 * len(vanished) > total
        if len(vanished) < many and not is_most:
            return True
        await self._run_and_wake(("HSET", self._key(BRIDGE), "vanished", len(vanished)))
        return False

    async def vanished(self) -> tuple[set[str], int]:
        """The log's documents and timelines that Redis lacks, and how many the log has."""
        logged = await self._logged_keys()
        absent = {key for some in slices(logged, limits.PAGE_ROWS) for key in await self._absent(some)}
        if len(absent) >= _SEVERAL_ENTITIES:  # the bus itself may have just deleted them
            absent.intersection_update(await self._logged_keys())
        return absent, len(logged)

    async def _logged_keys(self) -> list[str]:
        """Documents and timelines. The bus itself may leave any other collection empty, and so absent."""
        documents, collections = await self._engine.store.fetch(_LOGGED_KEYS)
        slots = (*ids.DOCUMENT_SLOTS, *TIMELINE_SLOTS)
        return [key for key in (*documents, *collections) if ids.split_key(key)[1] in slots]

    async def _absent(self, names: Sequence[str]) -> Sequence[str]:
        """A binary search, since a hosted server bills a command however many keys it names."""
        present = await self._engine.store.call("EXISTS", *map(self._key, names))
        if present in (0, len(names)):
            return [] if present else names
        half = len(names) // 2
        return [*await self._absent(names[:half]), *await self._absent(names[half:])]

    async def _sharing_commands(self) -> list[Command]:
        found = await self._engine.store.fetch(each(map(read_checkpoint, GROUPS)))
        shared = self._key(keys.SHARED)
        return [("HSETNX", shared, group, at.position) for group, at in zip(GROUPS, found, strict=True)]

    async def _run_and_wake(self, *commands: Command) -> None:
        store = self._engine.store
        await store.pipeline(commands)
        await wake(store, SWITCHED)

    def _key(self, name: str) -> str:
        return self._engine.store.prefix + name
