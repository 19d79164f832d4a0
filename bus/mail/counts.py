"""The counts of unread mail that this process made last, so that not every reply costs another."""

import math
import time
from dataclasses import dataclass

from acmi_bus.bus.core import Engine, Entry
from acmi_bus.bus.core.log import Tail
from acmi_bus.schemas import ids
from acmi_bus.schemas.events import SignalsWritten, TimelineAppended

Reader = tuple[str, str | None]  # an agent and its project

_REMEMBERED_AGENTS = 20_000
_EXAMINED_EVENTS = 20  # past that, counting again is less work


@dataclass(slots=True)
class _Count:
    unread: int
    counted_at_s: float
    position: int = -1  # as of which it is exact
    due_at_s: float = 0  # of mail that nobody has sent yet
    failures: int = 0  # of the connection until then; after another, a failover may have lost events
    follows_others: bool = False  # others had written since the count before it


def _is_no_mail_for(agent: str, entry: Entry) -> bool:
    if entry.type == TimelineAppended.event_type:
        is_own = ids.agent_of(entry.data["event"]["source"]) == agent
        return is_own and agent not in entry.data.get("recipients", ())
    return entry.type == SignalsWritten.event_type and entry.data["key"].startswith("acmi:agent:")


class RecentCounts:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._counts: dict[Reader, _Count] = {}

    def note(self, reader: Reader, unread: int, position: int, due_in_s: float, *, ages: bool = True) -> None:
        """With `ages`, callers get the count while it is recent. Otherwise only while it is still exact."""
        now_s, failures = time.monotonic(), self._engine.store.failures
        count = _Count(unread, now_s if ages else -math.inf, position, now_s + due_in_s, failures)
        if before := self._counts.get(reader):
            own_after, own_last = self._engine.log.recent.after, self._engine.log.recent.last
            are_ours = own_after <= before.position and position <= own_last
            count.follows_others = 0 <= before.position < position and not are_ours
        self._keep(reader, count)

    def needs_recount(self, reader: Reader, max_age_s: float) -> bool:
        """Whether `take` is likely to find no count that it can use.

        A process that hears no wake-ups cannot tell if others have written, so it assumes that they
        have if they did last time.
        """
        if (count := self._counts.get(reader)) is None:
            return True
        if time.monotonic() - count.counted_at_s < max_age_s:
            return False
        heard = self._engine.listener.heard
        head = max(heard, self._engine.views.head_seen.position)
        return (count.follows_others and not heard) or not self._is_exact_at(head, reader[0], count)

    def forget(self, reader: Reader) -> None:
        self._counts.pop(reader, None)

    def take(self, reader: Reader, max_age_s: float) -> int | None:
        """None if the caller should count. Calls in flight beside it then get the old count."""
        count, now_s = self._counts.get(reader), time.monotonic()
        if count and (now_s - count.counted_at_s < max_age_s or self._renew(reader[0], count, max_age_s)):
            return count.unread
        self._keep(reader, _Count(count.unread, now_s, count.position) if count else _Count(0, now_s))
        return None

    def _renew(self, agent: str, count: _Count, max_age_s: float) -> bool:
        """A count is still right if we saw the head lately, and only our own posts and signals follow it."""
        head, seen_at_s = self._engine.views.head_seen
        if time.monotonic() - seen_at_s >= max_age_s or not self._is_exact_at(head, agent, count):
            return False
        count.position, count.counted_at_s = head, seen_at_s
        return True

    def _is_exact_at(self, head: int, agent: str, count: _Count) -> bool:
        engine = self._engine
        if time.monotonic() >= count.due_at_s or count.failures != engine.store.failures:
            return False
        if not 0 <= (since := head - count.position) <= _EXAMINED_EVENTS:
            return False
        entries = Tail(head, [], engine.log.recent.following(count.position), count.position).entries()
        return len(entries) == since and all(_is_no_mail_for(agent, entry) for entry in entries)

    def _keep(self, reader: Reader, count: _Count) -> None:
        if len(self._counts) > _REMEMBERED_AGENTS:
            self._counts.clear()
        self._counts[reader] = count
