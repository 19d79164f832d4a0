"""Sends webhooks. Each has at most one arq job, which keeps its order and shares nothing with the others."""

import asyncio
import logging
import time
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

import httpx
import standardwebhooks
from pydantic_core import to_json

from acmi_bus.bus import Bus, Entry, NotFound, Unavailable, Watch, event_of, telemetry
from acmi_bus.bus.consumers import keys
from acmi_bus.bus.consumers.delivery import DeliveryFailed
from acmi_bus.bus.consumers.progress import Progress
from acmi_bus.bus.consumers.webhooks import MAX_WEBHOOKS, REGISTRY_CHANGED, Webhook
from acmi_bus.schemas import ids, limits
from acmi_bus.workers.job_queue import JobQueue, Retry
from acmi_bus.workers.outbound import http_client

logger = logging.getLogger(__name__)

REQUEST_TIMEOUT_S = 15.0

_JOB_S = 5.0  # then it makes way for a new job, so that a long backlog never meets arq's timeout
_JOB_TIMEOUT_S = 30.0
_GATHER_S = 0.02
_AFTER_OUTAGE_S = 1.0
_REPLY_BYTES = 65_536


async def send_webhooks(bus: Bus) -> None:
    with bus.log.watch() as watch:
        async with (
            http_client() as client,
            JobQueue(
                bus,
                keys.WEBHOOK_QUEUE,
                {"deliver": partial(_deliver, bus, client)},
                timeout_s=_JOB_TIMEOUT_S,
                max_jobs=2 * MAX_WEBHOOKS,
                after_job=watch.woken.set,  # an event may have come just as the job found none
            ) as queue,
        ):
            while True:
                try:
                    await _dispatch(bus, queue, watch)
                except Unavailable as error:  # leaving would cut off the requests under way, and repeat them
                    logger.info("webhooks are waiting for the bus: %s", error)
                    await asyncio.sleep(_AFTER_OUTAGE_S)


async def _dispatch(bus: Bus, queue: JobQueue, watch: Watch) -> None:
    names = {REGISTRY_CHANGED}

    async def look_at(webhook: Webhook) -> None:
        progress = Progress(bus._handle.engine, webhook.consumer)
        if (state := await progress.load()) is None:
            return
        owed = await bus.webhooks.owed(webhook, state.position)
        names.update(owed.feeds, [progress.wake_name])
        pause_s = state.failure.retry_at_s - time.time() if state.failure and not state.retry else 0
        if owed.positions or state.retry or state.failure:
            await queue.ensure("deliver", webhook.name, job_id=webhook.name, within_s=pause_s)

    await asyncio.gather(*map(look_at, await bus.webhooks.list()))
    await asyncio.sleep(_GATHER_S)
    await watch.wait(names, limits.WAIT_SECONDS)


async def _deliver(bus: Bus, client: httpx.AsyncClient, name: str) -> None:
    deadline_s = time.monotonic() + _JOB_S
    with suppress(NotFound):  # it was removed
        while time.monotonic() < deadline_s:
            webhook = await bus.webhooks.get(name)
            if (state := await Progress(bus._handle.engine, webhook.consumer).load()) is None:
                return
            pause_s = await bus.webhooks.delivery(webhook, partial(_send, bus, client, webhook)).step(state)
            if pause_s is None:
                return
            if pause_s:
                raise Retry(pause_s)


async def _send(bus: Bus, client: httpx.AsyncClient, webhook: Webhook, entry: Entry) -> None:
    try:
        await _post(client, _signed_request(webhook, entry))
    except DeliveryFailed:
        telemetry.record("delivery_failure", ("webhook",))
        raise
    telemetry.record("delivery", ("webhook",), max(bus.now_ms() - entry.at, 0) / 1000)


def _signed_request(webhook: Webhook, entry: Entry) -> httpx.Request:
    data = {
        "webhook": webhook.name,
        "position": entry.position,
        "entity": ids.split_key(entry.data["key"])[0],
        "event": event_of(entry),
    }
    if webhook.inbox is not None:
        data |= {"inbox": webhook.inbox, "direct": webhook.inbox in entry.data.get("recipients", ())}
    body = to_json(
        {"type": entry.type, "timestamp": datetime.fromtimestamp(entry.at / 1000, UTC), "data": data}
    ).decode()
    # The stamp keeps apart two events that a failover gave one position.
    message_id, now = (
        f"msg_{entry.position}_{entry.stamp}_{webhook.name.replace('.', '~')}",
        datetime.now(UTC),
    )
    signatures = [
        standardwebhooks.Webhook(secret).sign(message_id, now, body)
        for secret in webhook.secrets_at(int(now.timestamp() * 1000))
    ]
    headers = {
        "content-type": "application/json",
        "user-agent": "acmi-bus",
        "webhook-id": message_id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": " ".join(signatures),
    }
    return httpx.Request("POST", webhook.url, headers=headers, content=body)


async def _post(client: httpx.AsyncClient, request: httpx.Request) -> None:
    try:
        async with asyncio.timeout(REQUEST_TIMEOUT_S):
            response = await client.send(request, stream=True, follow_redirects=False)
    except TimeoutError:
        raise DeliveryFailed(f"no answer within {REQUEST_TIMEOUT_S:g} s") from None
    except httpx.ConnectError as error:
        raise DeliveryFailed(f"cannot connect: {error}") from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:  # its text may quote what the endpoint echoed
        raise DeliveryFailed(type(error).__name__) from None
    await _discard_body(response)
    if not response.is_success:
        asked = response.headers.get("retry-after", "")
        note = " (redirects are not followed)" if response.is_redirect else ""
        raise DeliveryFailed(f"HTTP {response.status_code}{note}", float(asked) if asked.isdecimal() else 0)


async def _discard_body(response: httpx.Response) -> None:
    """A short one is read to its end, so that the connection can be used again."""
    try:
        with suppress(TimeoutError, httpx.HTTPError):
            async with asyncio.timeout(1):
                async for _ in response.aiter_raw():
                    if response.num_bytes_downloaded > _REPLY_BYTES:
                        break
    finally:
        await response.aclose()
