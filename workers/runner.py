"""Runs every worker of one tenant, and restarts whichever fails."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial

import anyio

from acmi_bus.bus import Bus, outlast_outages, telemetry
from acmi_bus.workers import downstream, jobs

logger = logging.getLogger(__name__)

Worker = Callable[[Bus], Awaitable[None]]

_AFTER_A_BUG_S = 60


async def run_workers(bus: Bus) -> None:
    """Until cancelled. A worker that returns has nothing to do under these settings."""
    workers: dict[str, Worker] = {"projector": lambda bus: bus.log.project()}
    async with anyio.create_task_group() as tasks:
        for name, worker in (workers | jobs.WORKERS | downstream.WORKERS).items():
            tasks.start_soon(_supervise, name, worker, bus)


async def _supervise(name: str, worker: Worker, bus: Bus) -> None:
    """An outage is waited out. Anything else is reported, and the other workers go on."""
    while True:
        try:
            return await outlast_outages(f"worker {name}", partial(worker, bus))
        except Exception:
            telemetry.record("worker_failure", (name,))
            logger.exception("worker %s failed, and starts again in %d s", name, _AFTER_A_BUG_S)
        await anyio.sleep(_AFTER_A_BUG_S)
