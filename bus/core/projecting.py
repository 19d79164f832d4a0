"""The projector and fan-out workers: they keep the views, and the feeds, at the head of the log.

Leases are kept only while many events come. A writer projects a lone event itself, sooner than a worker
could, so after a lull the workers only look whether it has.
"""

import time

import anyio

from acmi_bus.bus.core import keys
from acmi_bus.bus.core.engine import Engine
from acmi_bus.bus.core.lease import Lease
from acmi_bus.bus.core.projection import GROUPS, Group, parse_checkpoint
from acmi_bus.bus.core.projector import Projector
from acmi_bus.bus.redis import reads

WORKER = "worker"  # the name under which one is present

_LEASE_S = 6.0
_STANDBY_S = 1.0
_QUIET_S = 0.002
_FLOOD_BATCHES = 8
_GATHER_S = 0.01
_TURNS_PER_LEASE = 3
_BUSY_EVENTS = 8  # in a turn, or in the time left to a writer
_LEFT_TO_WRITER_S = 0.25


async def keep_projected(engine: Engine) -> None:
    """Work for each group whose lease we can get. A process that has both reads the log once for the two."""
    leases = [(group, Lease(engine.store, group.name, _LEASE_S)) for group in engine.groups]
    projector, projected = None, list[Group]()
    try:
        async with engine.listener.present_as(WORKER):
            while True:
                if groups := [group for group, lease in leases if await lease.hold()]:
                    if projector is None or groups != projected:
                        projector = Projector(engine.store, engine.log, groups, engine.store.prefix)
                        projected = groups
                    if await _project_until_busy(engine, projector):
                        continue
                else:
                    await anyio.sleep(_STANDBY_S)
                await _wait_until_needed(engine)
    finally:
        with anyio.move_on_after(1, shield=True):
            for _, lease in leases:
                await lease.release()


async def _project_until_busy(engine: Engine, projector: Projector) -> bool:
    """True once the leases are worth renewing; False if they have run out."""
    for _ in range(_TURNS_PER_LEASE):
        if await _project_for(engine, projector, _LEASE_S / _TURNS_PER_LEASE) >= _BUSY_EVENTS:
            return True
    return False


async def _project_for(engine: Engine, projector: Projector, seconds: float) -> int:
    """Returns how far the log grew meanwhile."""
    # Not the loop's clock, which in uvloop counts whole milliseconds.
    deadline_s, quick_batches = time.monotonic() + seconds, 0
    position, at_head = await projector.advance()
    first = position
    while (now_s := time.monotonic()) < deadline_s:
        news = None
        if at_head:
            if (news := await engine.log.news(position, deadline_s - now_s)) is None:
                break
            quick_batches = quick_batches + 1 if time.monotonic() - now_s <= _QUIET_S else 0
            if quick_batches > _FLOOD_BATCHES:
                await anyio.sleep(_GATHER_S)  # under a flood, a commit for each event would only waste Redis
                news = None
        position, at_head = await projector.advance(position + 1, news)
    return position - first


async def _wait_until_needed(engine: Engine) -> None:
    """Until events come fast, or one is left unprojected."""
    store = engine.store
    checkpoints = reads.fields(keys.CHECKPOINTS, GROUPS, lambda stored: parse_checkpoint(stored, 0).position)
    position, failures = min(one or 0 for one in await store.fetch(checkpoints)), store.failures
    while failures == store.failures:  # a failover may leave the log shorter than that
        if has_grown := await engine.log.wait(position):
            await anyio.sleep(_LEFT_TO_WRITER_S)
        before, position = position, min(one or 0 for one in await store.fetch(checkpoints))
        # With no news it can only be lower, if the log was emptied and begun again.
        if has_grown and not 0 < position - before < _BUSY_EVENTS:
            return
