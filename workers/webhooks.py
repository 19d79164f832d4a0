"""Sends each event of a webhook as a signed request."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

import httpx
import standardwebhooks
from pydantic_core import to_json

from acmi_bus.bus import Bus, Entry, Webhook, event_of, telemetry
from acmi_bus.bus.consumers.delivery import DeliveryFailed, Disabled
from acmi_bus.schemas import ids
from acmi_bus.workers.outbound import http_client

REQUEST_TIMEOUT_S = 15.0

_REPLY_BYTES = 65_536


async def send_webhooks(bus: Bus) -> None:
    async with http_client() as client:
        await bus.webhooks.run(partial(_send, bus, client))


async def _send(bus: Bus, client: httpx.AsyncClient, webhook: Webhook, entry: Entry) -> None:
    try:
        await _post(client, _signed_request(webhook, entry), webhook.name)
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
    message_id = f"msg_{entry.position}_{entry.stamp}_{webhook.name.replace('.', '~')}"
    now = datetime.now(UTC)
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


async def _post(client: httpx.AsyncClient, request: httpx.Request, name: str) -> None:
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
    if response.status_code == httpx.codes.GONE:
        raise Disabled(f"the endpoint answered HTTP 410; `acmi-bus webhook retry {name}` enables it again")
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
