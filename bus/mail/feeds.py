"""Finds an agent's unread positions: the merge of its feeds past its read marks."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress, islice, takewhile
from typing import NamedTuple

from acmi_bus.bus.core import Capability
from acmi_bus.bus.core.feeds import FeedRow, Head, Span
from acmi_bus.bus.mail.keys import (
    FEEDS,
    READ_MARKS,
    Turns,
    authored_name,
    deleted_field,
    inbox_name,
    lane,
    number_field,
    subscriptions_key,
)
from acmi_bus.bus.mail.rules import InboxRule
from acmi_bus.bus.redis import Read, each, reads, together
from acmi_bus.schemas import limits
from acmi_bus.schemas.events import Event, InboxAcked, MailRead

_MAX_ROWS_PER_FEED = 2_000


class Unread(NamedTuple):
    direct: list[int]
    broadcast: list[int]
    feeds: list[str]  # every feed that the agent follows
    next_due_s: float  # until mail falls due that nobody may have sent yet
    position: int  # as of which it was read
    timelines: Collection[int] = ()  # of the direct mail, if `presumes_undeleted`

    def total(self, most: int = limits.UNREAD_COUNT) -> int:
        return min(len(self.direct) + len(self.broadcast), most)


@dataclass(slots=True)
class _Unsearched:
    """The part of a feed that may still hold unread mail."""

    name: str
    head: Head
    after: int
    through: int
    own_posts: range = range(0)  # positions at which the feed has nothing but the reader's posts

    def is_open(self) -> bool:
        if self.after + 1 in self.own_posts:
            self.after = self.own_posts[-1]
        return self.after < self.through

    @property
    def is_in_head(self) -> bool:
        return self.after >= self.head.sealed_through

    def span(self, count: int) -> Span:
        return Span(self.name, count, self.after + 1, self.through)

    def from_head(self, count: int) -> list[FeedRow]:
        last = limits.POSITIONS if self.through == self.head.last else self.through  # which saves a search
        return self.passed(list(islice(self.head.newest.rows(self.after + 1, last), count)), count)

    def passed(self, rows: list[FeedRow], count: int) -> list[FeedRow]:
        self.after = rows[-1].position if len(rows) == count else self.through
        return rows


def _numbers(stored: Iterable[bytes | None]) -> list[int]:
    return [int(number or -1) for number in stored]


def _broadcasts(rows: Iterable[FeedRow], numbers: Sequence[int]) -> list[int]:
    """Not the reader's own posts, nor those that reach it or its group as direct mail."""
    reader, group = numbers[0], numbers[-1]
    return [position for position, names in rows if reader not in names and group not in names[1:]]


def authored(agent: str, count: int, last: int = limits.POSITIONS) -> Read[list[int]]:
    """The positions of an agent's latest posts on other entities, newest first."""
    latest = FEEDS.read(Span(authored_name(agent), count, last=last), reverse=True)
    return latest.then(lambda rows: [row.position for row in rows])


def any_deleted(timelines: Iterable[int]) -> Read[bool]:
    return reads.fields(FEEDS.key, list(map(deleted_field, timelines)), int).then(any)


class Feeds(Capability):
    async def unread(
        self,
        agent: str,
        count: int,
        *,
        in_order: int | None = None,
        after: int = 0,
        only: str | None = None,
        acked: bool = False,
        presumes_undeleted: bool = False,
        fresh: bool = True,
    ) -> Unread:
        """The oldest `count` direct positions and `count` broadcasts, of all feeds or `only` one.

        With `in_order`, only that many broadcasts are sure to be the oldest; the rest are for counting.
        With `acked`, what the agent has confirmed counts too.
        With `presumes_undeleted`, the caller must check the result's `timelines` with `any_deleted`.
        """
        own, project = inbox_name(agent), self._caller.project
        readers = [number_field(name) for name in (agent, self._caller.group) if name]
        suffixes = [""] if project is None else ["", lane("", None), lane("", project)]
        snapshot = await self._read(
            together(
                reads.json_field(READ_MARKS, agent),
                reads.all_fields(subscriptions_key(agent), int),
                reads.command(list, "NEWS", FEEDS.key, [own, *readers], suffixes, after, not acked),
                each(rule.next_due(agent) for rule in self._handle.rules(InboxRule)),
            ),
            fresh=fresh,
        )
        marks, joined, ((stored_head, *stored_numbers), heads), due = snapshot.value
        own_head, numbers = Head.parse(stored_head) if stored_head else Head(), _numbers(stored_numbers)
        next_due_s = max(min(filter(None, due), default=math.inf) - snapshot.now_ms, 0) / 1000
        direct_mark, broadcast_mark, *read_later = marks if marks and not acked else (0, 0)
        direct_mark, broadcast_mark = max(direct_mark, after), max(broadcast_mark, after)
        # Later reads see later views. Without one bound for all feeds, an ack could skip a message.
        bound = snapshot.mark.position
        entities, feeds = list(joined), []
        for number, head in reads.pairs(heads):
            entity, suffix = entities[number // len(suffixes)], suffixes[number % len(suffixes)]
            if only in (None, entity):
                since = max(joined[entity], broadcast_mark)
                feeds.append(self._others_posts(entity + suffix, Head.parse(head), numbers[0], since, bound))
        direct = _Unsearched(own, own_head, direct_mark, min(own_head.last, bound) if only is None else 0)
        timelines = set[int]() if presumes_undeleted else None
        in_order = count if in_order is None else in_order
        found, broadcast = await self._collect(
            direct, set(read_later), feeds, readers, numbers, count, in_order, timelines
        )
        return Unread(found, broadcast, [own, *joined], next_due_s, bound, timelines or ())

    async def marks(self, agent: str, positions: Collection[int]) -> list[Event]:
        """The events that mark just this direct mail as read."""
        if not positions:
            return []
        unread = (await self.unread(agent, limits.PAGE_ROWS, in_order=0)).direct
        # The read mark moves as far as it can, so that few positions have to be kept one by one.
        leading = list(takewhile(lambda position: position in positions, unread))
        later = sorted(position for position in positions if position in unread[len(leading) :])
        if len(unread) == limits.PAGE_ROWS:
            later += sorted(position for position in positions if position > unread[-1])
        events: list[Event] = [InboxAcked(agent=agent, direct=leading[-1], broadcast=0)] if leading else []
        return [*events, MailRead(agent=agent, positions=later)] if later else events

    def _others_posts(self, name: str, head: Head, reader: int, after: int, bound: int) -> _Unsearched:
        turns = Turns(*head.notes)
        is_laned = self._caller.project is not None and turns.unlaned
        last, sender, last_of_others = turns.unlaned if is_laned else (head.last, *turns[:2])
        feed = _Unsearched(name, head, after, min(last_of_others if sender == reader else last, bound))
        if turns.monologue and turns.monologue[0] == reader:
            feed.own_posts = range(turns.monologue[1] + 1, turns.monologue[2] + 1)
        return feed

    async def _collect(
        self,
        direct: _Unsearched,
        already_read: Collection[int],
        feeds: list[_Unsearched],
        readers: list[str],
        numbers: list[int],
        count: int,
        in_order: int,
        unchecked: set[int] | None,
    ) -> tuple[list[int], list[int]]:
        """Take a little of each feed, then more of those that could still hold one of the oldest."""
        rows_per_feed = min(math.ceil(count / (len(feeds) or 1)), _MAX_ROWS_PER_FEED)
        direct_rows = min(count, _MAX_ROWS_PER_FEED)
        found: list[int] = []
        oldest: list[int] = []
        while True:
            cutoff = (oldest[in_order - 1] if in_order else 0) if len(oldest) == count else math.inf
            # The cutoff only falls, so a feed that is dropped here is never needed again.
            feeds = [feed for feed in feeds if feed.is_open() and feed.after < cutoff]
            wants_direct = direct.is_open() and len(found) < count
            if not feeds and not wants_direct:
                return found[:count], oldest
            far, near = list[_Unsearched](), list[FeedRow]()
            for feed in feeds:
                if feed.is_in_head:
                    near += feed.from_head(rows_per_feed)
                else:
                    far.append(feed)
            oldest += _broadcasts(near, numbers)
            spans = [feed.span(rows_per_feed) for feed in far]
            spans += [direct.span(direct_rows)] * (wants_direct and not direct.is_in_head)
            older: list[list[FeedRow]] = []
            if spans:
                read = together(
                    FEEDS.read_each(spans), reads.fields(FEEDS.key, readers if far else (), bytes)
                )
                older, numbers_now = await self._get(read, fresh=False)
                for feed, rows in zip(far, older, strict=False):
                    oldest += _broadcasts(feed.passed(rows, rows_per_feed), _numbers(numbers_now))
            if wants_direct:
                rows = (
                    direct.from_head(direct_rows)
                    if direct.is_in_head
                    else direct.passed(older[-1], direct_rows)
                )
                found += [
                    position
                    for position in await self._undeleted(rows, unchecked)
                    if position not in already_read
                ]
            oldest = sorted(oldest)[:count]
            rows_per_feed = min(rows_per_feed * 2, math.ceil(_MAX_ROWS_PER_FEED / (len(feeds) or 1)))

    async def _undeleted(self, direct: Sequence[FeedRow], unchecked: set[int] | None) -> list[int]:
        if unchecked is not None:
            unchecked.update(row.values[0] for row in direct)
            return [row.position for row in direct]
        timelines = list({row.values[0] for row in direct})
        marks = await self._get(
            reads.fields(FEEDS.key, list(map(deleted_field, timelines)), int), fresh=False
        )
        deleted = set(compress(timelines, marks))
        return [row.position for row in direct if row.values[0] not in deleted]
