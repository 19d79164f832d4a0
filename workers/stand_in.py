"""A window's server sends notifications itself, so that people are told though no worker runs."""

import asyncio

import anyio

from acmi_bus.bus import Bus, Caller
from acmi_bus.workers.supervision import supervise

_LOOK_EVERY_S = 1
_LOOK_ANYWAY_S = 300


async def stand_in_for_worker(bus: Bus, called: asyncio.Event) -> None:
    """Until cancelled. The server sets `called` at each tool call."""

    async def work(bus: Bus) -> None:
        await _until_a_notifier_exists(bus, called)
        from acmi_bus.workers.jobs import sweep_alone
        from acmi_bus.workers.notifications import send_notifications

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(supervise, "escalations", sweep_alone, bus)
            tasks.start_soon(supervise, "notifications", send_notifications, bus)

    await supervise("notifications", work, bus.as_caller(Caller()))


async def _until_a_notifier_exists(bus: Bus, called: asyncio.Event) -> None:
    """A hosted Redis bills each look, so it looks only after a call, and seldom unless the log has grown."""
    head, due_s = None, 0.0
    while await called.wait():
        called.clear()
        await anyio.sleep(_LOOK_EVERY_S)
        if head != bus.log.last_seen_head or anyio.current_time() >= due_s:
            head, due_s = bus.log.last_seen_head, anyio.current_time() + _LOOK_ANYWAY_S
            if await bus.notifiers.list():
                return
