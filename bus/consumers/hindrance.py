"""Why a worker cannot run a queue's jobs at all, so that a consumer's lag comes with its cause."""

from contextlib import suppress

from acmi_bus.bus.consumers import keys
from acmi_bus.bus.redis import Script, Store
from acmi_bus.schemas.errors import Unavailable

LIFETIME_S = 15  # whoever is held up says so again before then

_NOTE = Script(__file__, "hindrance.lua")


async def note(store: Store, queue: str, reason: str) -> None:
    with suppress(Unavailable):  # then nobody can read it either
        await store.call(*_NOTE([store.prefix + keys.hindrance(queue)], [reason, LIFETIME_S]))


async def read(store: Store, queue: str) -> str | None:
    reason = await store.call("GET", store.prefix + keys.hindrance(queue))
    return reason.decode() if reason else None
