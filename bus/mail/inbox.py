"""An agent's inbox. Reading consumes nothing; mail stays until it is acknowledged."""

import asyncio
import math
import re
import time
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Literal, Unpack

from pydantic import Field

from acmi_bus.bus.core import (
    Capability,
    Change,
    Condition,
    Entries,
    Entry,
    Handle,
    Mark,
    Part,
    WriteOptions,
    telemetry,
)
from acmi_bus.bus.core.change import Moved
from acmi_bus.bus.core.outlines import outlined
from acmi_bus.bus.mail.counts import RecentCounts
from acmi_bus.bus.mail.feeds import Feeds, Unread, any_deleted
from acmi_bus.bus.mail.rules import InboxRule
from acmi_bus.bus.mail.watches import MailWatches
from acmi_bus.bus.redis import together
from acmi_bus.bus.state import posts
from acmi_bus.schemas import limits
from acmi_bus.schemas.errors import Conflict, InvalidArgument
from acmi_bus.schemas.events import InboxAcked, MailForwarded
from acmi_bus.schemas.paging import decode_cursor, encode_cursor
from acmi_bus.schemas.values import check_choice, check_count, check_wait
from acmi_bus.schemas.views import InboxEvent

Order = Literal["oldest", "direct_first", "direct_only"]

_WATCHED_MESSAGES = 100
_START = Mark(0, "")
_CURSOR = re.compile(r"(?P<direct>d)?(?P<position>[0-9]{1,13})(?:-(?P<stamp>[0-9a-z]{1,32}))?")

_Position = Annotated[int, Field(ge=0, lt=limits.POSITIONS)]
_Token = tuple[_Position, _Position, str, int]  # two read marks, the later's stamp, the inbox's hash


@dataclass(slots=True)
class Message:
    event: InboxEvent
    position: int
    cursor: str | None = field(repr=False)  # none in a page that puts direct mail first
    _token: _Token = field(repr=False)
    _ack: Callable[[str], Awaitable[int]] = field(repr=False)

    @property
    def ack_token(self) -> str:
        """Confirms this message and the ones before it in its page."""
        return encode_cursor(self._token)

    async def ack(self) -> None:
        await self._ack(self.ack_token)


@dataclass(slots=True)
class Mail:
    messages: list[Message]
    unread: int  # these and the rest; it may stop counting at 100
    feeds: list[str] = field(repr=False)  # for `bus.log.watch`: where more could come from
    acked_at: int | None = None  # the position of the read's `ack`
    is_cut: bool = False  # at its limit of messages or bytes, so more may follow
    due_in_s: float = field(default=math.inf, repr=False)  # until mail that nobody has sent yet
    position: int = field(default=0, repr=False)  # as of which it was read

    @property
    def ack_token(self) -> str | None:
        return self.messages[-1].ack_token if self.messages else None


def _parse_cursor(cursor: str | None, order: Order) -> Mark:
    if not cursor:
        return _START
    if not (parts := _CURSOR.fullmatch(str(cursor))):
        raise InvalidArgument("pass `next_cursor` back unchanged", field="cursor")
    if parts["direct"] and order != "direct_only":
        raise InvalidArgument(
            "came from a page of direct mail only, so ask for only that again", field="cursor"
        )
    return Mark(int(parts["position"]), parts["stamp"] or "")


class Inbox(Capability):
    """Others' events on the entities that the agent follows, and direct ones that name it."""

    _entries = Part(Entries)
    _feeds = Part(Feeds)

    def __init__(self, handle: Handle, agent: str | None) -> None:
        super().__init__(handle)
        self.agent = handle.caller.reading_as(agent)
        self._reader = (self.agent, handle.caller.project)
        self._counts = handle.engine.shared(RecentCounts)
        self._owner = zlib.crc32(f"{handle.engine.store.prefix}{self.agent}".encode())

    async def read(
        self,
        *,
        limit: int = 20,
        order: Order = "oldest",
        wait_s: float = 0,
        cursor: str | None = None,
        ack: str | None = None,
        max_bytes: int = limits.MAX_REPLY_BYTES,
        **options: Unpack[WriteOptions],
    ) -> Mail:
        """Unread mail, waiting up to `wait_s` (at most 50) for some. `ack` is a token to confirm first.

        `cursor` is a message's, or a position: it skips that far, and an ack then confirms that mail too.
        """
        limit, seen = check_count(limit, "limit"), _parse_cursor(cursor, check_choice(order, Order, "order"))
        deadline_s = time.monotonic() + min(check_wait(wait_s), limits.WAIT_SECONDS)
        acked_at = await self._ack(ack, "ack", options) if ack else None
        waited = False
        with self._engine.listener.watch() as watch:
            while True:
                mail = await self._look(limit, order, seen, waited, max_bytes)
                for rule in self._handle.rules(InboxRule) if wait_s else ():
                    await rule.note_wait(self.agent)
                left_s = deadline_s - time.monotonic()
                if mail.messages or left_s <= 0:
                    mail.acked_at = acked_at
                    if seen.position:
                        self._counts.forget(self._reader)
                    else:
                        count, is_briefing = min(mail.unread, limits.UNREAD_COUNT), order == "direct_first"
                        self._counts.note(self._reader, count, mail.position, mail.due_in_s, ages=is_briefing)
                    return mail
                feeds = mail.feeds[:1] if order == "direct_only" else mail.feeds
                waited = await watch.wait(feeds, min(left_s, mail.due_in_s or left_s))

    async def watch(self, cursor: str | None = None, *, wait_s: float = limits.WAIT_SECONDS) -> list[Message]:
        """Wait for mail past `cursor`. Called again and again, it asks nothing of Redis while none comes.

        Unlike `read`, it may return nothing although mail was stored a moment before; the next call has it.
        """
        deadline_s = time.monotonic() + min(check_wait(wait_s), limits.WAIT_SECONDS)
        watches, reader = self._engine.shared(MailWatches), (*self._reader, self._caller.group)
        watch, messages = watches.take((*reader, cursor), self.agent), []
        with ExitStack() as ending:
            ending.callback(watch.close)
            for rule in self._handle.rules(InboxRule):
                await rule.note_wait(self.agent, is_idle=not watch.is_stale)
            must_read, waited = watch.is_stale, False
            while must_read or (waited := await watch.wait(deadline_s - time.monotonic())):
                watch.renew()
                mail = await self._look(_WATCHED_MESSAGES, "oldest", _parse_cursor(cursor, "oldest"), waited)
                if mail.is_cut:
                    return mail.messages
                watch.found_all(mail.feeds, mail.due_in_s)
                must_read, messages = False, mail.messages
                if messages or time.monotonic() >= deadline_s:
                    break
            ending.pop_all()
        watches.keep((*reader, messages[-1].cursor if messages else cursor), watch)
        return messages

    async def _look(
        self, limit: int, order: Order, seen: Mark, waited: bool, max_bytes: int = limits.MAX_REPLY_BYTES
    ) -> Mail:
        unread = await self._unread(limit, seen.position, presumes_undeleted=True)
        page = partial(self._page, limit=limit, order=order, max_bytes=max_bytes, waited=waited)
        log = self._engine.log
        checks = together(any_deleted(unread.timelines), log.has_in_stream(seen if seen.stamp else _START))
        if not checks.commands:
            return await page(unread)
        mail, (has_deleted, is_held) = await asyncio.gather(page(unread), self._get(checks, fresh=False))
        if not is_held and not await log.holds(seen):  # after a failover, its position may be another's
            return await self._look(limit, order, _START, waited, max_bytes)
        return await page(await self._unread(limit, seen.position)) if has_deleted else mail

    async def unread(self, *, max_age_s: float = 0) -> int:
        """How much mail waits, up to 100. With `max_age_s`, a count that recent will do."""
        if (count := self._counts.take(self._reader, max_age_s)) is None:
            unread = await self._unread(0, 0)
            self._counts.note(self._reader, count := unread.total(), unread.position, unread.next_due_s)
        return count

    async def count_ahead(self, *, max_age_s: float) -> None:
        """Run it beside a call, and `unread` after that call seldom needs a round trip of its own."""
        if self._counts.needs_recount(self._reader, max_age_s):
            # The views may lag, since this count is used only if no later event can have changed it.
            unread = await self._feeds.unread(self.agent, limits.UNREAD_COUNT, in_order=0, fresh=False)
            self._counts.note(self._reader, unread.total(), unread.position, unread.next_due_s, ages=False)

    async def cursor_of_now(self) -> str:
        """A cursor that skips all mail so far."""
        position, stamp = (await self._engine.views.current()).mark
        return f"{position}-{stamp}" if position else "0"

    async def ack(self, token: str, **options: Unpack[WriteOptions]) -> int:
        """Confirm what a token's page held, or "all". Returns the position of the write."""
        return await self._ack(token, "token", options)

    async def _ack(self, token: str, field: str, options: WriteOptions) -> int:
        event, conditions = InboxAcked(agent=self.agent), []
        if token != "all":
            event.direct, event.broadcast, stamp, owner = decode_cursor(token, _Token, field)
            if owner != self._owner:
                raise InvalidArgument(f"this token is not from the inbox of {self.agent!r}", field=field)
            conditions = [Condition(Mark(max(event.direct, event.broadcast), stamp))]
        change = Change([event], conditions, essential=True, author=self.agent)
        return await self._confirm(change, ("ack", self.agent, token), field, options)

    async def mark_read(self, cursors: Sequence[str], **options: Unpack[WriteOptions]) -> None:
        """Confirm the direct messages that have these cursors, and leave those before them unread."""
        if isinstance(cursors, str) or not 0 < len(cursors) <= limits.PAGE_ROWS:
            raise InvalidArgument(f"give a list of 1 to {limits.PAGE_ROWS:,} cursors", field="cursors")
        marks = [_parse_cursor(cursor, "direct_only") for cursor in cursors]
        if events := await self._feeds.marks(self.agent, {mark.position for mark in marks}):
            change = Change(events, [Condition(max(marks))], essential=True, author=self.agent)
            await self._confirm(change, ("mark_read", self.agent, *cursors), "cursors", options)

    async def _confirm(self, change: Change, call: tuple[str, ...], field: str, options: WriteOptions) -> int:
        try:
            return (await self._write(change, call, options)).position
        except Moved:
            raise Conflict(
                "the log no longer holds that mail, as after a failover; read the inbox again", field=field
            ) from None

    async def __aiter__(self) -> AsyncIterator[Message]:
        """Every message once, in order, for ever. One that is not acknowledged comes again next time."""
        cursor = None
        while True:
            for message in await self.watch(cursor):
                cursor = message.cursor
                yield message

    async def _unread(self, limit: int, after: int, *, presumes_undeleted: bool = False) -> Unread:
        find = partial(
            self._feeds.unread,
            self.agent,
            max(limit, limits.UNREAD_COUNT),
            in_order=limit,
            after=after,
            presumes_undeleted=presumes_undeleted,
        )
        unread = await find()
        if unread.next_due_s > 0 or self._caller.read_only:
            return unread
        for rule in self._handle.rules(InboxRule):
            await rule.send_due(self.agent)
        return await find()

    async def _page(self, unread: Unread, limit: int, order: Order, max_bytes: int, waited: bool) -> Mail:
        direct, broadcast = unread.direct, unread.broadcast
        positions = direct if order == "direct_only" else direct + broadcast
        entries = await self._entries.at(
            (sorted(positions) if order == "oldest" else positions)[:limit], max_bytes
        )
        for entry in entries if waited else ():
            telemetry.record("delivery", ("inbox",), max(self._engine.views.now_ms() - entry.at, 0) / 1000)
        forwarded = {entry.data["post"]: entry for entry in entries if entry.type == MailForwarded.event_type}
        for post in await self._entries.undeleted_at(list(forwarded)) if forwarded else ():
            forwarded[post.position].data["event"] = posts.event_of(post)
        messages = self._messages(entries, set(direct), order)
        is_cut = bool(messages) and (len(entries) == limit or len(entries) < len(positions))
        return Mail(
            messages,
            unread.total(max(limit, limits.UNREAD_COUNT)),
            unread.feeds,
            is_cut=is_cut,
            due_in_s=unread.next_due_s,
            position=unread.position,
        )

    def _messages(self, entries: Sequence[Entry], direct: set[int], order: Order) -> list[Message]:
        messages, in_log_order = [], order == "oldest"
        direct_mark = broadcast_mark = 0
        stamp = ""
        for entry in map(outlined, entries):
            if "event" not in entry.data:  # purged since the feed was read
                continue
            is_direct = entry.position in direct
            if entry.position > max(direct_mark, broadcast_mark):
                stamp = entry.stamp
            if is_direct or in_log_order:
                direct_mark = entry.position
            if not is_direct or in_log_order:
                broadcast_mark = entry.position
            event: InboxEvent = {
                **posts.event_of(entry),
                "source_key": entry.data["key"],
                "direct": is_direct,
            }
            token = (direct_mark, broadcast_mark, stamp, self._owner)
            cursor = (
                f"{'' if in_log_order else 'd'}{entry.position}-{entry.stamp}"
                if order != "direct_first"
                else None
            )
            messages.append(Message(event, entry.position, cursor, token, self.ack))
        return messages
