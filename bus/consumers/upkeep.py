"""Two steps for state outside the log: writing it on a full Redis, and waking those who wait on it."""

from contextlib import suppress

from acmi_bus.bus.core.projector import wake_channel
from acmi_bus.bus.redis import Argument, Command, Script, Store
from acmi_bus.schemas.errors import Unavailable

_WRITE = Script(__file__, "write.lua")


def even_if_full(command: Argument, key: Argument, *arguments: Argument) -> Command:
    return _WRITE([key], [command, *arguments])


async def wake(store: Store, *names: str) -> None:
    with suppress(Unavailable):  # those who wait also look by themselves, and an ACL may forbid it
        await store.call("PUBLISH", wake_channel(store, store.prefix), "\n".join(names))
