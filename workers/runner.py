"""Runs every worker of one tenant."""

import importlib.util
import logging
from functools import partial

import anyio

from acmi_bus.bus import Bus, InvalidArgument, Settings
from acmi_bus.bus.consumers import notion_state
from acmi_bus.bus.consumers.destinations import REGISTRY_CHANGED
from acmi_bus.workers.bridge import run_bridge
from acmi_bus.workers.jobs import escalate, retain
from acmi_bus.workers.notifications import send_notifications
from acmi_bus.workers.notion.settings import NotionSettings
from acmi_bus.workers.supervision import supervise

logger = logging.getLogger(__name__)


_REPORT_EVERY_S = 10


async def run_workers(bus: Bus, console_url: str | None = None) -> None:
    """Until cancelled. A worker that returns has nothing to do under these settings."""
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(supervise, "projector", lambda bus: bus.log.project(), bus)
        tasks.start_soon(supervise, "search index", lambda bus: bus.log.index(), bus)
        tasks.start_soon(supervise, "escalations", escalate, bus)
        tasks.start_soon(supervise, "retention", retain, bus)
        tasks.start_soon(supervise, "bridge", run_bridge, bus)
        tasks.start_soon(supervise, "webhooks", run_webhooks, bus)
        tasks.start_soon(supervise, "notion", run_notion_mirror, bus)
        tasks.start_soon(
            supervise, "notifications", partial(send_notifications, console_url=console_url), bus
        )


async def run_webhooks(bus: Bus) -> None:
    with bus.log.watch() as watch:
        while not await bus.webhooks.list():
            await watch.wait([REGISTRY_CHANGED])
    from acmi_bus.workers.webhooks import send_webhooks  # only now, since httpx is slow to load

    try:
        await send_webhooks(bus)
    except InvalidArgument as error:  # a setting of this process, so trying again would not help
        logger.error("webhooks are not sent: %s", error)
        while True:
            for webhook in await bus.webhooks.list():
                await bus.consumers.report_error(webhook.consumer, str(error))
            await anyio.sleep(_REPORT_EVERY_S)


async def run_notion_mirror(bus: Bus) -> None:
    # A server works for every tenant that has a token; the page belongs to the one it was started as.
    if bus.settings.tenant != Settings.from_env().tenant:
        return
    try:
        if (settings := NotionSettings.from_env()) is None:
            return
        if importlib.util.find_spec("notion_client") is None:
            raise InvalidArgument("needs the `notion` extra: in the clone, run `uv tool install '.[notion]'`")
        from acmi_bus.workers.notion.mirror import mirror_to_notion

        await mirror_to_notion(bus, settings)
    except InvalidArgument as error:
        logger.error("the Notion mirror is off: %s", error)
        while True:
            await bus.consumers.report_error(notion_state.CONSUMER, str(error))
            await anyio.sleep(_REPORT_EVERY_S)
