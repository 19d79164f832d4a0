"""The scheduled job: announce lapsed claims, overdue handoffs and stalled work.

The deadlines are in the views, and the log decides who announces each. So a job that is lost, late or run
twice does no harm, and the queue only saves several workers from doing the same work.
"""

import logging
from functools import lru_cache, partial

import anyio

from acmi_bus.bus import Bus, InvalidArgument, Unavailable, outlast_outages

logger = logging.getLogger(__name__)

_PAUSE_S = 0.25

_warn_once = lru_cache(logger.warning)


async def escalate(bus: Bus) -> None:
    while True:
        await outlast_outages("the sweep", partial(_sweep_when_due, bus))
        await anyio.sleep(_PAUSE_S)


async def sweep_alone(bus: Bus) -> None:
    """Without the queue, which is too much for a window's server to load."""
    while True:
        await bus.fleet.until_sweep_is_due()
        await bus.fleet.sweep()
        await anyio.sleep(_PAUSE_S)


async def _sweep_when_due(bus: Bus) -> None:
    await bus.fleet.until_sweep_is_due()
    from acmi_bus.workers.job_queue import JOB_TIMEOUT_S, JobQueue

    async def sweep() -> None:
        if any(swept := await bus.fleet.sweep()):
            logger.info("announced %s", swept)

    async def job() -> None:
        with anyio.move_on_after(JOB_TIMEOUT_S - 1):  # it keeps what it has done, and the rest stays due
            await outlast_outages("the sweep", sweep)

    try:
        async with JobQueue(bus, "escalations", {"sweep": job}) as queue:
            if queue.is_supported:
                await queue.enqueue("sweep", job_id="sweep")
                return
    except (Unavailable, InvalidArgument) as error:  # a full Redis, or a bad ACMI_JOBS_REDIS_URL
        _warn_once(f"sweeping without the job queue: {error}")
    await sweep()
