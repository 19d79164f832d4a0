"""A timeline event as the log holds it, without the fields that its place there supplies."""

import re
from typing import cast

from acmi_bus.bus.core import Entry
from acmi_bus.schemas.views import TimelineEvent

# A generated id names its own position, so its chain needs no index.
_GENERATED_ID = re.compile(r"evt-([1-9][0-9]{0,12})-[0-9a-f]+")


def event_of(entry: Entry) -> TimelineEvent:
    """The whole event of a `timeline.appended` entry."""
    filled = {"ts": entry.at, "correlationId": f"evt-{entry.position}-{entry.stamp}"}
    return cast(TimelineEvent, filled | entry.data["event"])


def generated_position(correlation_id: str) -> int | None:
    generated = _GENERATED_ID.fullmatch(correlation_id)
    return int(generated[1]) if generated else None
