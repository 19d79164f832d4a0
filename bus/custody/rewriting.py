"""Changes what the log's rows hold, with room for no more than the stream and one segment."""

from collections.abc import Callable

from acmi_bus.bus.core.entry import Mark, Row
from acmi_bus.bus.core.sealing import Sealer
from acmi_bus.bus.custody import archiving
from acmi_bus.bus.custody.log_copy import StreamCopy
from acmi_bus.bus.custody.rows import LOST, read_rows
from acmi_bus.bus.custody.workspace import Workspace
from acmi_bus.bus.redis.safety import server_facts
from acmi_bus.schemas import limits
from acmi_bus.schemas.errors import Unavailable

_SWAP_ATTEMPTS = 100
_ROOM_FOR_A_COPY = 64 * limits.MIB


async def rewrite_log(space: Workspace, change: Callable[[Row], Row], through: int, as_of: Mark) -> None:
    """Replace each row with what `change` makes of it, which may differ only in `stored`.

    `change` must leave alone what follows `through`, and whatever it has changed already: after an
    interruption, the same call finishes the work. It may run on a thread. `as_of` is the last entry that the
    caller read to decide what to change.
    """
    log = space.engine.log
    await make_room(space)
    # The stream goes first: from then on no seal can bring an unchanged row into a segment. It is copied even
    # if none of its rows change, since Redis keeps the bytes of some that were trimmed from it.
    await rewrite_stream(space, change, as_of)

    async def check_unchanged() -> None:
        if not await log.holds(as_of):
            raise Unavailable(LOST)

    async for position in Sealer(space.store, log).rewrite(change, through, check_unchanged):
        space.report("rewriting the archive", min(position, through), through)
    await archiving.drop_strays(space)
    if not await log.confirm(as_of):
        raise Unavailable(LOST)


async def make_room(space: Workspace) -> None:
    """For a copy of the stream. If Redis has little to spare, all of it is sealed, which frees it."""
    engine, facts = space.engine, await server_facts(space.store)
    is_short = 0 < facts.max_memory_bytes < facts.used_memory_bytes + _ROOM_FOR_A_COPY
    await archiving.seal(engine, await (engine.log.head() if is_short else engine.roller.due()), space.report)


async def rewrite_stream(space: Workspace, change: Callable[[Row], Row], as_of: Mark) -> None:
    log = space.engine.log
    sealed, _ = await log.extent()
    copy = StreamCopy(space, sealed)
    for _ in range(_SWAP_ATTEMPTS):
        head = await log.head()
        async for rows in read_rows(log, copy.last.position, head):
            await copy.add(list(map(change, rows)))
            space.report("copying the log", rows[-1].position - sealed, head - sealed)
        if not await log.holds(as_of):
            raise Unavailable(LOST)
        if await copy.swap(replacing=True):
            return
    raise Unavailable("the log grows faster than it can be copied; nothing was changed, so try again later")
