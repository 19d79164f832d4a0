"""Requests to Notion: paced, bounded in time, and with each failure sorted by what it leaves behind."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any

import httpx
from notion_client import AsyncClient
from notion_client.errors import HTTPResponseError, RequestTimeoutError

from acmi_bus.bus.consumers.delivery import DeliveryFailed
from acmi_bus.workers.notion.settings import NotionSettings

logger = logging.getLogger(__name__)

VERSION = "2026-03-11"

_BURST_SHARE = 1 / 12


class NotionFailed(DeliveryFailed):
    """Nothing was changed, and the same request may work later."""


class OutcomeUnknown(NotionFailed):
    """The request may have taken effect, or may yet."""


class Refused(NotionFailed):
    """Notion will not take this request as it is."""

    def __init__(self, status: int, code: str) -> None:
        super().__init__(f"Notion refused: HTTP {status} {code}")
        self.status = status


class RateLimiter:
    """Allows a short burst. That and a minute of the steady rate together stay within the limit."""

    def __init__(self, requests_per_minute: int) -> None:
        self._gap_s = 60 / (requests_per_minute * (1 - _BURST_SHARE))
        self._burst_s = (requests_per_minute * _BURST_SHARE - 1) * self._gap_s
        self._next_turn_s = -math.inf

    def wait_s(self, now_s: float) -> float:
        """Takes the next turn, and says how far off it is."""
        turn_s = max(self._next_turn_s, now_s - self._burst_s)
        self._next_turn_s = turn_s + self._gap_s
        return max(turn_s - now_s, 0)


class Api:
    def __init__(self, settings: NotionSettings, http: httpx.AsyncClient) -> None:
        self.client = AsyncClient(
            client=http,
            auth=settings.token,
            base_url=settings.api_url,
            notion_version=VERSION,
            timeout_ms=int(settings.request_timeout_s * 1000),
            retry=False,  # the mirror decides when to try again
            logger=logging.getLogger("notion_client"),
            log_level=logging.ERROR,
        )
        self._timeout_s = settings.request_timeout_s
        self._limiter = RateLimiter(settings.requests_per_minute)

    async def call(self, endpoint: Callable[..., Any], *path: str, **fields: Any) -> dict[str, Any]:
        await asyncio.sleep(self._limiter.wait_s(time.monotonic()))
        try:
            async with asyncio.timeout(self._timeout_s):
                request: Awaitable[dict[str, Any]] = endpoint(*path, **fields)
                return await request
        except HTTPResponseError as error:
            logger.info("Notion answered %d: %r", error.status, str(error))
            raise _failure(error) from None
        except httpx.ConnectError as error:
            raise NotionFailed(f"cannot connect to Notion: {error}") from None
        except TimeoutError, RequestTimeoutError:
            raise OutcomeUnknown(f"Notion did not answer within {self._timeout_s:g} s") from None
        except (httpx.HTTPError, ValueError) as error:
            raise OutcomeUnknown(
                f"Notion's answer was cut short or unreadable: {type(error).__name__}"
            ) from None

    async def retrieve(self, endpoint: Callable[..., Any], object_id: str) -> dict[str, Any] | None:
        """None if it is in the trash, gone, or no longer shared with us."""
        try:
            found = await self.call(endpoint, object_id)
        except Refused as error:
            if error.status != 404:
                raise
            return None
        return None if found.get("in_trash") else found


def _failure(error: HTTPResponseError) -> NotionFailed:
    status, asked = error.status, error.headers.get("retry-after", "")
    retry_after_s = min(float(asked), 86_400) if asked.isdecimal() else 0
    if status in (429, 529):
        return NotionFailed(f"Notion asks us to slow down: HTTP {status}", retry_after_s)
    if status == 401:
        return NotionFailed("Notion does not accept ACMI_NOTION_TOKEN")
    if status in (400, 403, 404, 413):
        return Refused(status, getattr(error.code, "value", error.code))
    if status >= 500 or status in (408, 409):
        return OutcomeUnknown(f"Notion failed: HTTP {status}", retry_after_s)
    return NotionFailed(f"Notion answered HTTP {status}")
