"""Caps on starts, so that agents cannot keep each other busy without end."""

import time
from collections import deque

from acmi_bus.bus import Candidate, Message
from acmi_bus.schemas import ids

_HOUR_S = 3_600
_REMEMBERED_ITEMS = 100_000


class HourlyCap:
    def __init__(self, limit: int | None, option: str) -> None:
        self.limit = limit  # None: no cap
        self.option = option
        self._starts = deque[float](maxlen=limit or 0)

    def count(self) -> None:
        self._starts.append(time.monotonic())

    @property
    def is_reached(self) -> bool:
        return len(self._starts) == self.limit and time.monotonic() - self._starts[0] < _HOUR_S


class Wakes:
    """Tells the starts that agents cause, which can form a loop, from those that cannot.

    People's items and mail come at a person's pace. The items that were there before the runner are finite,
    and so are the retries of each.
    """

    def __init__(self, began_at: int) -> None:
        self._began_at = began_at
        self._failures_at_start: dict[str, int] = {}

    def is_exempt(self, item: Candidate) -> bool:
        if (before := self._failures_at_start.get(item.work_id)) is not None:
            return item.failed_attempts > before  # a retry; otherwise it was given back or reopened
        return item.created <= self._began_at or ids.agent_of(item.creator or "") is None

    def note_start(self, item: Candidate) -> None:
        self._failures_at_start.pop(item.work_id, None)  # so that it is the last to be forgotten
        self._failures_at_start[item.work_id] = item.failed_attempts
        if len(self._failures_at_start) > _REMEMBERED_ITEMS:
            del self._failures_at_start[next(iter(self._failures_at_start))]


def is_from_a_person(messages: list[Message]) -> bool:
    events = (message.event for message in messages)
    return any(ids.is_person(event["source"]) and not event.get("unverified") for event in events)
