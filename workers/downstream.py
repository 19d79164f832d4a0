"""Starts the webhook sender and the Notion mirror, loading arq and httpx only for one that has work."""

import asyncio
import importlib.util
import logging
from collections.abc import Awaitable, Callable

from acmi_bus.bus import Bus, InvalidArgument, Settings
from acmi_bus.bus.consumers import hindrance, keys
from acmi_bus.bus.consumers.webhooks import REGISTRY_CHANGED
from acmi_bus.schemas import limits
from acmi_bus.workers.notion.settings import NotionSettings

logger = logging.getLogger(__name__)


async def _webhooks(bus: Bus) -> None:
    with bus.log.watch() as watch:
        while not await bus.webhooks.list():
            await watch.wait([REGISTRY_CHANGED], limits.WAIT_SECONDS)
    from acmi_bus.workers.webhooks import send_webhooks

    try:
        await send_webhooks(bus)
    except InvalidArgument as error:  # a setting of this process, so trying again would not help
        logger.error("webhooks are not sent: %s", error)
        while True:
            await hindrance.note(bus._handle.engine.store, keys.WEBHOOK_QUEUE, str(error))
            await asyncio.sleep(hindrance.LIFETIME_S / 3)


async def _notion(bus: Bus) -> None:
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


WORKERS: dict[str, Callable[[Bus], Awaitable[None]]] = {"webhooks": _webhooks, "notion": _notion}
