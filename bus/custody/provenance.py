"""What the log says about where values came from, so that adopting again adds only what is new."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from acmi_bus.bus.core import Entry
from acmi_bus.bus.core.entry import decode
from acmi_bus.bus.core.log import Log
from acmi_bus.bus.custody.rows import heading, read_rows
from acmi_bus.bus.custody.workspace import OnProgress
from acmi_bus.bus.legacy.adoption import adopted_bytes
from acmi_bus.bus.legacy.foreign import digest
from acmi_bus.schemas.events import (
    Forgotten,
    KeyDeleted,
    MemberRemoved,
    Subscribed,
    Unsubscribed,
    ValueAdopted,
    WorkSessionAdded,
)

_NOTED = (ValueAdopted, WorkSessionAdded, Subscribed, Unsubscribed, MemberRemoved, KeyDeleted, Forgotten)
_HEADINGS = tuple(heading(event) for event in _NOTED)


class AdoptedValue(NamedTuple):
    digest: bytes
    position: int


@dataclass
class Provenance:
    values: dict[str, AdoptedValue] = field(default_factory=dict)  # the last one of each document
    deleted_at: dict[str, int] = field(default_factory=dict)  # epoch ms
    # Members that the bus wrote and that look like anyone's: a session, or a thread with its role.
    own: defaultdict[str, dict[str, str | None]] = field(default_factory=lambda: defaultdict(dict))

    @classmethod
    async def of(cls, log: Log, report: OnProgress) -> Provenance:
        provenance, head = cls(), await log.head()
        async for rows in read_rows(log, 0, head):
            for row in rows:
                if row.stored.startswith(_HEADINGS):
                    provenance._note(decode(*row))
            report("reading the log", rows[-1].position, head)
        return provenance

    def _note(self, entry: Entry) -> None:
        data = entry.data
        if entry.type == ValueAdopted.event_type:
            self.values[data["key"]] = AdoptedValue(digest(adopted_bytes(entry)), entry.position)
        elif entry.type == Forgotten.event_type and "digest" in data:
            self.values[data["key"]] = AdoptedValue(bytes.fromhex(data["digest"]), entry.position)
        elif entry.type == WorkSessionAdded.event_type:
            self.own[data["key"]][data["session_id"]] = None
        elif entry.type == Subscribed.event_type:
            self.own[data["key"]][data["thread"]] = data["role"]
        elif entry.type == Unsubscribed.event_type:
            self.own[data["key"]].pop(data["thread"], None)
        elif entry.type == MemberRemoved.event_type:
            self.own[data["key"]].pop(data["text"], None)
        elif entry.type == KeyDeleted.event_type:
            self.deleted_at[data["target"]] = entry.at
            self.values.pop(data["target"], None)
            self.own.pop(data["target"], None)
