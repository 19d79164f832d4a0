"""The first step of a delete in two steps, remembered for each caller."""

from acmi_bus.bus.core import Capability
from acmi_bus.bus.redis import Script, reads
from acmi_bus.schemas import limits
from acmi_bus.schemas.errors import InvalidArgument
from acmi_bus.schemas.values import digest

_PREVIEW = Script(__file__, "preview.lua")


class Previews(Capability):
    async def note(self, target: str) -> None:
        store = self._engine.store
        await store.call(*_PREVIEW([store.prefix + self._key(target)], [limits.PREVIEW_SECONDS]))

    async def check(self, target: str) -> None:
        if not await self._engine.store.fetch(reads.test("EXISTS", self._key(target))):
            raise InvalidArgument(
                "preview first, by calling without confirm; then confirm within 10 minutes", field="confirm"
            )

    async def forget(self, target: str) -> None:
        await self._engine.store.call("DEL", self._engine.store.prefix + self._key(target))

    def _key(self, target: str) -> str:
        return f"acmi-bus:preview:{digest((self._caller.session, target))}"
