"""Notifiers: the URLs at which people are told what needs them, one message for each burst."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Literal, NamedTuple

import anyio

from acmi_bus.bus.consumers import keys
from acmi_bus.bus.consumers.delivery import Batch, CaughtUp, Delivery, Retries
from acmi_bus.bus.consumers.destinations import Destinations, new_id
from acmi_bus.bus.consumers.progress import Progress, check_name
from acmi_bus.bus.consumers.selection import Selection
from acmi_bus.bus.coordination import escalation, handoffs
from acmi_bus.bus.core import Capability, Entries, Entry, Handle, Part
from acmi_bus.bus.core.log import BATCH_ENTRIES
from acmi_bus.bus.mail import notices
from acmi_bus.bus.redis import each
from acmi_bus.schemas import ids
from acmi_bus.schemas.errors import Conflict
from acmi_bus.schemas.events import TimelineAppended

COMMAND = "notify"

QUIET_MS = 2_000  # a burst has ended after this long without news
_LONGEST_BURST_MS = 10_000
_ALERTS_PER_MESSAGE = 1_000
# Nothing is parked: a person who was out of reach gets one message of all that still needs them.
RETRIES = Retries(None, 1, 2, 300)

Reason = Literal["question", "failure", "escalation", "mail"]  # most pressing first


@dataclass(frozen=True)
class Notifier:
    name: str
    url: str = field(repr=False)  # nearly every part of one can be a credential
    service: str
    person: str | None  # None: it is told what is for anyone
    console_url: str | None  # where its links lead
    id: str = ""

    @property
    def consumer(self) -> str:
        """Its name in `bus.consumers`, which shows its lag and its last error."""
        return f"{COMMAND}:{self.name}"


class Alert(NamedTuple):
    reason: Reason
    post: Entry


Send = Callable[[Notifier, Sequence[Alert]], Awaitable[None]]


def _reason(post: Entry, person: str | None) -> Reason | None:
    event = post.data["event"]
    people = set(filter(ids.is_person, post.data.get("recipients", ())))
    is_theirs = person in people if person else bool(people)
    if event["kind"] not in (handoffs.QUESTION, escalation.KIND):
        return "mail" if is_theirs else None
    if event["kind"] == escalation.KIND:
        return "escalation"
    if event["source"] == notices.SOURCE:
        return "failure"
    return "question" if is_theirs or not people else None


class _Burst(Capability):
    """To a `Delivery` it is one event, so that it is sent, and tried again, as a whole."""

    _entries = Part(Entries)

    def __init__(self, handle: Handle, notifier: Notifier, send: Send) -> None:
        super().__init__(handle)
        self._notifier = notifier
        self._send = send
        self._posts = Selection(handle, TimelineAppended.event_type, None)
        self._alerts: list[Alert] = []

    async def read(self, after: int, _count: int) -> Batch | CaughtUp:
        batch = await self._posts.read(after, BATCH_ENTRIES)
        if isinstance(batch, CaughtUp):
            return batch
        self._take(batch)
        through, started_s = batch.through, anyio.current_time()
        while 0 < len(self._alerts) < _ALERTS_PER_MESSAGE:
            if anyio.current_time() - started_s > _LONGEST_BURST_MS / 1000:
                break
            if isinstance(batch := await self._posts.read(through.position, BATCH_ENTRIES), Batch):
                self._take(batch)
                through = batch.through
            elif (left_ms := self._alerts[-1].post.at + QUIET_MS - self._engine.views.now_ms()) > 0:
                await anyio.sleep(min(left_ms, QUIET_MS) / 1000)
            else:
                break
        self._alerts = await self._still_due()
        return Batch([alert.post for alert in self._alerts[:1]], through)

    async def deliver(self, _first: Entry) -> None:
        await self._send(self._notifier, self._alerts)

    def _take(self, batch: Batch) -> None:
        reasons = ((_reason(post, self._notifier.person), post) for post in batch.entries)
        self._alerts += [Alert(reason, post) for reason, post in reasons if reason]

    async def _still_due(self) -> list[Alert]:
        """Without what has been answered or deleted meanwhile."""
        kept = {post.position for post in await self._entries.undeleted([post for _, post in self._alerts])}
        asked = [post.position for reason, post in self._alerts if reason in ("question", "failure")]
        found = await self._get(each(map(handoffs.read_request, asked)))
        kept -= {position for position, request in zip(asked, found, strict=True) if request is None}
        return [alert for alert in self._alerts if alert.post.position in kept]


class Notifiers(Capability):
    """Where people are told of questions, mail, failed work and escalations. No agent can change them."""

    async def add(
        self,
        url: str,
        *,
        service: str,
        name: str | None = None,
        person: str | None = None,
        console_url: str | None = None,
    ) -> Notifier:
        """From now on, tell `url`. `service` is all of it that is ever shown, such as "ntfy"."""
        known = await self.list()
        if same := next((notifier for notifier in known if notifier.url == url), None):
            raise Conflict(f"is registered already, as {same.name!r}", field="url")
        if name is None:
            names = (f"{service}-{number}" if number > 1 else service for number in count(1))
            name = next(free for free in names if all(free != notifier.name for notifier in known))
        notifier = Notifier(
            check_name(name), url, service, person and ids.person(person), console_url, new_id()
        )
        await self._registered.add(name, notifier, "now")
        return notifier

    async def remove(self, name: str) -> None:
        await self._registered.remove(name)

    async def get(self, name: str) -> Notifier:
        return await self._registered.get(name)

    async def list(self) -> Sequence[Notifier]:
        return await self._registered.all()

    async def run(self, send: Send) -> None:
        """What a worker does: run each notifier as a consumer whose handler is `send`, until cancelled."""

        def delivery_to(notifier: Notifier, progress: Progress) -> Delivery:
            burst = _Burst(self._handle, notifier, send)
            return Delivery(self._handle, progress, burst.read, RETRIES, burst.deliver)

        await self._registered.run(delivery_to)

    @cached_property
    def _registered(self) -> Destinations[Notifier]:
        self._caller.check_operator()
        self._caller.check_person(None, "see or change where people are notified")
        return Destinations(self._engine, keys.NOTIFIERS, COMMAND, "notifier", Notifier)
