"""Restarts a worker that fails."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial

import anyio

from acmi_bus.bus import Bus, outlast_outages, telemetry

logger = logging.getLogger(__name__)

_AFTER_A_BUG_S = 60


async def supervise(name: str, worker: Callable[[Bus], Awaitable[None]], bus: Bus) -> None:
    """An outage is waited out. Anything else is reported, and the other workers go on."""
    while True:
        try:
            return await outlast_outages(f"worker {name}", partial(worker, bus))
        except Exception:
            telemetry.record("worker_failure", (name,))
            logger.exception("worker %s failed, and starts again in %d s", name, _AFTER_A_BUG_S)
        await anyio.sleep(_AFTER_A_BUG_S)
