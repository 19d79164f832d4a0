"""Tells subscribers that a resource has changed. A notice is only a hint to read it again."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple, Protocol

import mcp_types as types
from mcp.server.context import ServerRequestContext
from mcp.shared.subscriptions import SUBSCRIPTION_ID_META_KEY, ResourceUpdated, event_to_notification

from acmi_bus.bus import Bus, InvalidArgument, TooLarge, outlast_outages
from acmi_bus.mcp_server.resources import ENTITY, INBOX
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.errors import quoted
from acmi_bus.schemas.values import digest

MAX_RESOURCES = 100
_CALM_S = 0.05  # a burst of changes makes few notices

Context = ServerRequestContext[Any, Any]
Notify = Callable[[str], Awaitable[None]]


class Reading(NamedTuple):
    state: str  # differs from the one before if the resource has changed
    woken_by: Iterable[str]


Reader = Callable[[Bus, str | None], Awaitable[Reading]]


async def _entity(bus: Bus, before: str | None, namespace: str, id: str) -> Reading:
    entity = f"{ids.segment(namespace, 'namespace')}:{ids.segment(id, 'id')}"
    return Reading(digest(await bus.entities.get(entity, max_bytes=limits.REPLY_BYTES)), [entity])


async def _inbox(bus: Bus, before: str | None, agent: str) -> Reading:
    """The state is a cursor, so new mail is noticed however much already waits."""
    inbox = bus.inbox(agent)
    if before is None:
        before = await inbox.cursor_of_now()
    mail = await inbox.read(limit=1, cursor=before)
    return Reading(await inbox.cursor_of_now() if mail.messages else before, mail.feeds)


def _reader_of(uri: str) -> Reader | None:
    if (variables := ENTITY.match(uri)) is not None:
        return partial(_entity, namespace=variables["namespace"], id=variables["id"])
    if (variables := INBOX.match(uri)) is not None:
        return partial(_inbox, agent=variables["agent"])
    return None


async def current_state(bus: Bus, uri: str) -> str:
    """Refused unless this caller may read the resource."""
    if (read := _reader_of(uri)) is None:
        raise InvalidArgument(f"{quoted(uri)} sends no updates; use {ENTITY.uri} or {INBOX.uri}", field="uri")
    return (await read(bus, None)).state


def check_room(count: int) -> None:
    if count > MAX_RESOURCES:
        raise TooLarge(f"a client subscribes to at most {MAX_RESOURCES} resources", field="uri")


class Watcher:
    """Follows one client's resources, until it is closed."""

    def __init__(self) -> None:
        self.following: dict[str, asyncio.Task[None]] = {}

    def add(self, bus: Bus, uri: str, state: str, notify: Notify) -> None:
        if uri not in self.following and (read := _reader_of(uri)) is not None:
            self.following[uri] = asyncio.create_task(_follow(bus, read, state, partial(notify, uri)))

    def remove(self, uri: str) -> None:
        if (task := self.following.pop(uri, None)) is not None:
            task.cancel()

    def close(self) -> None:
        for uri in list(self.following):
            self.remove(uri)


async def _follow(bus: Bus, read: Reader, state: str, notify: Callable[[], Awaitable[None]]) -> None:
    with bus.log.watch() as watch:
        while True:
            reading = await outlast_outages("a subscribed resource", partial(read, bus, state))
            if reading.state != state:
                state = reading.state
                await notify()
                await asyncio.sleep(_CALM_S)
            while not await watch.wait(reading.woken_by, limits.WAIT_SECONDS):
                pass


async def listen(
    bus: Bus, context: Context, params: types.SubscriptionsListenRequestParams
) -> types.SubscriptionsListenResult:
    """`subscriptions/listen`. The SDK's handler cannot tell one caller's resources from another's."""
    wanted = dict.fromkeys(params.notifications.resource_subscriptions or ())
    check_room(len(wanted))
    uris = list(filter(_reader_of, wanted))
    states = {uri: await current_state(bus, uri) for uri in uris}
    meta: dict[str, Any] = {SUBSCRIPTION_ID_META_KEY: context.request_id}
    send = partial(context.session.send_notification, related_request_id=context.request_id)
    honored = params.notifications.model_copy(update={"resource_subscriptions": uris or None})
    acknowledged = types.SubscriptionsAcknowledgedNotificationParams(notifications=honored, _meta=meta)
    await send(types.SubscriptionsAcknowledgedNotification(params=acknowledged))
    with closing(Watcher()) as watcher:
        for uri, state in states.items():
            watcher.add(bus, uri, state, lambda uri: send(event_to_notification(ResourceUpdated(uri), meta)))
        never: asyncio.Future[types.SubscriptionsListenResult] = asyncio.Future()
        return await never


class Subscribers(Protocol):
    """`resources/subscribe`, of the revisions before 2026. Each transport delivers in its own way."""

    async def subscribe(self, bus: Bus, context: Context, uri: str) -> None: ...

    async def unsubscribe(self, context: Context, uri: str) -> None: ...
