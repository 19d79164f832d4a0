"""The members of ACMI's sorted sets, where ours lie beside those of other programs."""

import re
from collections.abc import Sequence
from typing import Any, cast

from pydantic_core import from_json, to_json

from acmi_bus.bus.legacy import foreign
from acmi_bus.bus.redis import Scored
from acmi_bus.schemas.views import TimelineEvent

# Members of one score sort by their bytes, so a padded position in front keeps them distinct and in order.
_PREFIX = b'{"_position":%13d,'
_PREFIX_BYTES = len(_PREFIX % 0)
_OURS = re.compile(rb'\{"_position":[ 0-9]{12}[0-9],')


def is_ours(member: bytes) -> bool:
    return bool(_OURS.match(member))


def start_of(position: int) -> bytes:
    return _PREFIX % position


def to_member(position: int, value: Any) -> bytes:
    return _PREFIX % position + to_json(value)[1:]


def position_in(member: bytes) -> int | None:
    return int(member[_PREFIX_BYTES - 14 : _PREFIX_BYTES - 1]) if _OURS.match(member) else None


def event_in(member: bytes, score: float) -> TimelineEvent:
    if _OURS.match(member):
        member = b"{" + member[_PREFIX_BYTES:]
        if "kind" in (event := from_json(member)):  # a spawn has none
            return cast(TimelineEvent, event)
    return foreign.as_event(member, score)


def events_in(rows: Sequence[Scored]) -> list[TimelineEvent]:
    """Parsed as one list if all are our posts, which is quicker."""
    bodies = [member[_PREFIX_BYTES:] for member, _ in rows if _OURS.match(member)]
    if bodies and len(bodies) == len(rows):
        events = [event for event in from_json(b"[{%b]" % b",{".join(bodies)) if "kind" in event]
        if len(events) == len(rows):
            return events
    return [event_in(*row) for row in rows]


def value_in(member: bytes) -> Any:
    """Any sorted set's member as its writer gave it."""
    return foreign.json_or_text(b"{" + member[_PREFIX_BYTES:] if _OURS.match(member) else member)


def score_of(row: Scored) -> Any:
    """As JSON can hold it."""
    return int(row.score) if row.score.is_integer() else foreign.json_or_text(repr(row.score).encode())
