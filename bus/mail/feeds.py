"""Finds an agent's unread positions: the merge of its feeds past its read marks."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from pydantic_core import from_json

from acmi_bus.bus.core import Capability, Entries, Part
from acmi_bus.bus.mail.keys import (
    FEED_HEADS,
    LANES,
    READ_MARKS,
    FeedHead,
    feed_key,
    inbox_name,
    lane,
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

    def total(self, most: int = limits.UNREAD_COUNT) -> int:
        return min(len(self.direct) + len(self.broadcast), most)


@dataclass(slots=True)
class _Feed:
    name: str
    after: int
    through: int
    read: Collection[int] = ()
    found: list[int] = field(default_factory=list)


def _head(stored: bytes) -> FeedHead:
    return FeedHead(*from_json(stored))


class Feeds(Capability):
    _entries = Part(Entries)

    def _is_broadcast(self, note: str, reader: str) -> bool:
        """Not if it is the reader's own post, or reaches it or its group as direct mail."""
        sender, *recipients = note.split("\n")
        return reader != sender and reader not in recipients and self._caller.group not in recipients

    async def unread(
        self,
        agent: str,
        count: int,
        *,
        in_order: int | None = None,
        after: int = 0,
        only: str | None = None,
        acked: bool = False,
    ) -> Unread:
        """The oldest `count` direct positions and `count` broadcasts, of all feeds or `only` one.

        With `in_order`, only that many broadcasts are sure to be the oldest; the rest are for counting.
        With `acked`, what the agent has confirmed counts too.
        """
        own = inbox_name(agent)
        snapshot = await self._read(
            together(
                reads.all_fields(subscriptions_key(agent), int),
                reads.json_field(READ_MARKS, agent),
                reads.field(FEED_HEADS, own, _head),
                each(rule.next_due(agent) for rule in self._handle.rules(InboxRule)),
            )
        )
        joined, marks, own_head, due = snapshot.value
        next_due_s = max(min(filter(None, due), default=math.inf) - snapshot.now_ms, 0) / 1000
        direct_mark, broadcast_mark, *read_later = marks if marks and not acked else (0, 0)
        direct_mark, broadcast_mark = max(direct_mark, after), max(broadcast_mark, after)
        # Later reads see later views. Without one bound for all feeds, an ack could skip a message.
        bound = snapshot.mark.position
        names = list(joined) if only is None else [only] * (only in joined)
        feeds = [
            _Feed(feed, max(joined[name], broadcast_mark), min(newest, bound))
            for name, heads in zip(names, await self._get(self._heads(names), fresh=False), strict=True)
            for feed, head in heads.items()
            if head and (newest := head.newest_for(agent)) > broadcast_mark
        ]
        through = min(own_head.last, bound) if own_head and only is None else 0
        direct = _Feed(own, direct_mark, through, set(read_later))
        broadcast = await self._collect(agent, direct, feeds, count, count if in_order is None else in_order)
        return Unread(direct.found[:count], broadcast, [own, *joined], next_due_s)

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

    def _heads(self, entities: list[str]) -> Read[list[dict[str, FeedHead | None]]]:
        """For each entity, the feeds that the caller hears of it."""
        whole = reads.fields(FEED_HEADS, entities, _head)
        if (project := self._caller.project) is None:
            return whole.then(
                lambda heads: [{name: head} for name, head in zip(entities, heads, strict=True)]
            )
        before_lanes = reads.fields(LANES, entities, lambda stored: FeedHead(*from_json(stored)[0]))
        shared, own = (
            reads.fields(FEED_HEADS, [lane(e, p) for e in entities], _head) for p in (None, project)
        )
        return together(whole, before_lanes, shared, own).then(
            lambda heads: [
                {name: before or head, lane(name, None): of_none, lane(name, project): of_own}
                for name, head, before, of_none, of_own in zip(entities, *heads, strict=True)
            ]
        )

    async def _collect(
        self, agent: str, direct: _Feed, feeds: list[_Feed], count: int, in_order: int
    ) -> list[int]:
        """Read a little of each feed, then more of those that could still hold one of the oldest."""
        rows_per_feed = min(math.ceil(count / (len(feeds) or 1)), _MAX_ROWS_PER_FEED)
        oldest: list[int] = []
        while True:
            cutoff = (oldest[in_order - 1] if in_order else 0) if len(oldest) == count else None
            wanted = [
                feed
                for feed in feeds
                if feed.after < feed.through and (cutoff is None or feed.after < cutoff)
            ]
            sizes = [rows_per_feed] * len(wanted)
            if direct.after < direct.through and len(direct.found) < count:
                wanted.append(direct)
                sizes.append(min(count, _MAX_ROWS_PER_FEED))
            if not wanted:
                return oldest
            next_rows = each(
                reads.feed(feed_key(feed.name), feed.after + 1, feed.through, size)
                for feed, size in zip(wanted, sizes, strict=True)
            )
            for feed, size, rows in zip(wanted, sizes, await self._get(next_rows, fresh=False), strict=True):
                feed.after = rows[-1].position if len(rows) == size else feed.through
                if feed is direct:
                    floors = await self._entries.floors(list({row.note for row in rows}), fresh=False)
                    kept = (row.position for row in rows if row.position > floors.get(row.note, 0))
                    feed.found += [position for position in kept if position not in feed.read]
                else:
                    oldest += [row.position for row in rows if self._is_broadcast(row.note, agent)]
            oldest = sorted(oldest)[:count]
            rows_per_feed = min(rows_per_feed * 2, math.ceil(_MAX_ROWS_PER_FEED / len(wanted)))
