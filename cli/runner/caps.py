"""Caps on starts, so that agents cannot keep each other busy without end."""

import time
from collections import deque

from acmi_bus.bus import Claim, Message
from acmi_bus.schemas import ids

_HOUR_S = 3_600
_REMEMBERED_ITEMS = 100_000


class HourlyCap:
    def __init__(self, most: int | None, option: str) -> None:
        self.most = most  # None: no cap
        self.option = option
        self._starts = deque[float](maxlen=most or 0)

    def count(self) -> None:
        self._starts.append(time.monotonic())

    @property
    def is_reached(self) -> bool:
        return len(self._starts) == self.most and time.monotonic() - self._starts[0] < _HOUR_S


class Wakes:
    """Tells the starts that agents cause, which can form a loop, from those that cannot.

    People's items and mail come at a person's pace. The items that were there before the runner are finite,
    and so are the retries of each.
    """

    def __init__(self, began_at: int) -> None:
        self._began_at = began_at
        self._failures_at_start: dict[str, int] = {}

    def is_item_one(self, claim: Claim) -> bool:
        """Call it once for each start."""
        assert claim.item
        work_id, failures = claim.item["work_id"], claim.item.get("failed_attempts", 0)
        before = self._failures_at_start.pop(work_id, None)
        self._failures_at_start[work_id] = failures
        if len(self._failures_at_start) > _REMEMBERED_ITEMS:
            del self._failures_at_start[next(iter(self._failures_at_start))]
        if before is not None:  # given back or reopened, unless this is a retry
            return failures <= before
        return claim.created > self._began_at and ids.agent_of(claim.creator or "") is not None


def is_from_a_person(messages: list[Message]) -> bool:
    return any(ids.actor_type(message.event["source"]) == "human" for message in messages)
