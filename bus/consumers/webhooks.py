"""Webhooks: the URLs that an operator has registered, and the events that each is owed."""

import base64
import re
import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple
from urllib.parse import urlsplit

from acmi_bus.bus.consumers import keys
from acmi_bus.bus.consumers.delivery import Batch, CaughtUp, Delivery, Retries
from acmi_bus.bus.consumers.destinations import Destinations, new_id
from acmi_bus.bus.consumers.progress import Progress, Start, check_name
from acmi_bus.bus.core import Capability, Entries, Entry, Part
from acmi_bus.bus.core.feeds import Span
from acmi_bus.bus.mail.feeds import Feeds
from acmi_bus.bus.mail.keys import FEEDS
from acmi_bus.schemas import ids
from acmi_bus.schemas.errors import InvalidArgument

COMMAND = "webhook"
ATTEMPTS, BACKOFF_S = 10, 1.0

_LONGEST_PAUSE_S = 3_600
_URL_CHARACTERS = 2_048
_OLD_SECRET_MS = 24 * 3_600_000
_READ_AT_ONCE = 32


@dataclass(frozen=True)
class Webhook:
    name: str
    url: str = field(repr=False)  # its path or its login is often a credential
    secret: str = field(repr=False)
    thread: str | None
    inbox: str | None
    attempts: int
    backoff_s: float
    old_secret: str | None = field(default=None, repr=False)
    old_secret_until: int = 0
    id: str = ""

    @property
    def consumer(self) -> str:
        """Its name in `bus.consumers`, which shows its lag and retries what it has parked."""
        return f"{COMMAND}:{self.name}"

    @property
    def origin(self) -> str:
        """The part of the URL that is safe to show."""
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"

    @property
    def retries(self) -> Retries:
        return Retries(self.attempts, self.backoff_s, 4, _LONGEST_PAUSE_S)

    def secrets_at(self, now_ms: int) -> list[str]:
        overlaps = self.old_secret and now_ms < self.old_secret_until
        return [self.secret, self.old_secret] if overlaps and self.old_secret else [self.secret]


Send = Callable[[Webhook, Entry], Awaitable[None]]


class Owed(NamedTuple):
    positions: list[int]
    feeds: list[str]  # where more can come from


class WebhookFeed(Capability):
    """Reads the fan-out's feeds, so that a webhook costs nothing for events that are not its own."""

    _entries = Part(Entries)
    _feeds = Part(Feeds)

    async def owed(self, webhook: Webhook, after: int, count: int = 1) -> Owed:
        if webhook.thread is not None:
            rows = await self._get(FEEDS.read(Span(webhook.thread, count, after + 1)))
            return Owed([row.position for row in rows], [webhook.thread])
        direct, broadcast, feeds, *_ = await self._feeds.unread(
            str(webhook.inbox), count, after=after, acked=True
        )
        return Owed(sorted(direct + broadcast)[:count], feeds)

    async def reached(self, webhook: Webhook, checkpoint: int, head: int) -> int:
        """Nothing up to here is owed to it. Only its own events move its checkpoint, which may be far back.

        `head` must have been read before this call.
        """
        owed = (await self.owed(webhook, checkpoint)).positions
        return owed[0] - 1 if owed else head

    async def read(self, webhook: Webhook, after: int, count: int) -> Batch | CaughtUp:
        positions, feeds = await self.owed(webhook, after, min(count, _READ_AT_ONCE))
        if not positions:
            return CaughtUp(feeds)
        entries = await self._entries.at(positions)
        # A failover between the two reads could have put other events at those positions.
        confirmed = (await self.owed(webhook, after, len(entries))).positions
        if confirmed != positions[: len(entries)]:
            return await self.read(webhook, after, count)
        return Batch(
            [entry for entry in await self._entries.undeleted(entries) if "event" in entry.data],
            entries[-1].mark,
        )


class Webhooks(Capability):
    """URLs that are sent events. Only the operator changes them, and a worker makes the deliveries."""

    _feed = Part(WebhookFeed)

    async def add(
        self,
        name: str,
        url: str,
        *,
        thread: str | None = None,
        inbox: str | None = None,
        start: Start = "now",
        attempts: int = ATTEMPTS,
        backoff_s: float = BACKOFF_S,
    ) -> Webhook:
        """Send `url` every event of a thread (or any entity), or of an agent's inbox."""
        self._caller.check_operator()
        if (thread is None) == (inbox is None):
            raise InvalidArgument("give either a thread or an inbox", field="thread")
        webhook = Webhook(
            check_name(name),
            _checked_url(url),
            _new_secret(),
            None if thread is None else ids.thread(thread, "thread"),
            None if inbox is None else ids.agent(inbox, "inbox"),
            attempts,
            backoff_s,
            id=new_id(),
        )
        _ = webhook.retries  # raises if attempts or backoff_s is out of range
        await self._registered.add(name, webhook, start)
        return webhook

    async def rotate(self, name: str) -> Webhook:
        """Make a new secret. For a day, deliveries carry a signature by the old one as well."""
        self._caller.check_operator()
        webhook, until = await self.get(name), self._engine.views.now_ms() + _OLD_SECRET_MS
        webhook = replace(webhook, secret=_new_secret(), old_secret=webhook.secret, old_secret_until=until)
        await self._registered.replace(name, webhook)
        return webhook

    async def remove(self, name: str) -> None:
        self._caller.check_operator()
        await self._registered.remove(name)

    async def get(self, name: str) -> Webhook:
        return await self._registered.get(name)

    async def list(self) -> Sequence[Webhook]:
        return await self._registered.all()

    async def run(self, send: Send) -> None:
        """What a worker does: run each webhook as a consumer whose handler is `send`, until cancelled."""
        self._caller.check_operator()

        def delivery_to(webhook: Webhook, progress: Progress) -> Delivery:
            read, deliver = partial(self._feed.read, webhook), partial(send, webhook)
            return Delivery(self._handle, progress, read, webhook.retries, deliver)

        await self._registered.run(delivery_to)

    @property
    def _registered(self) -> Destinations[Webhook]:
        return Destinations(self._engine, keys.WEBHOOKS, COMMAND, "webhook", Webhook)


def _new_secret() -> str:
    return f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}"


def _checked_url(url: str) -> str:
    """The error never repeats the URL."""
    import httpx

    url = url.strip()
    try:
        parsed = httpx.URL(url)
        is_usable = parsed.scheme in ("http", "https") and parsed.host and urlsplit(url).port != 0
    except (httpx.InvalidURL, ValueError):
        is_usable = False
    if not is_usable or re.search(r"\s", url) or len(url) > _URL_CHARACTERS:
        raise InvalidArgument(
            f"write it as https://host/path, with no spaces and at most {_URL_CHARACTERS:,} characters",
            field="url",
        )
    return url
