"""What the log says that each of ACMI's collections holds.

Only a process that runs the bridge keeps this, in memory, so a store that is not shared pays nothing for it.
"""

from collections import defaultdict
from typing import NamedTuple

from acmi_bus.bus.core import Entry, Mark
from acmi_bus.bus.core.entry import decode
from acmi_bus.bus.core.log import Log
from acmi_bus.bus.custody.rows import heading, read_rows
from acmi_bus.bus.legacy import foreign
from acmi_bus.bus.legacy.adoption import adopted_bytes
from acmi_bus.bus.redis import reads
from acmi_bus.bus.state.sorted_sets import member_of
from acmi_bus.schemas import ids
from acmi_bus.schemas.events import (
    AgentSpawned,
    KeyDeleted,
    MemberAdopted,
    MemberRemoved,
    ProfileWritten,
    SignalsWritten,
    Subscribed,
    TimelineAppended,
    Unsubscribed,
    ValueAdopted,
    WorkSessionAdded,
)

_BUSY_KEYS = 20
_NOTED = (
    ProfileWritten,
    SignalsWritten,
    ValueAdopted,
    TimelineAppended,
    AgentSpawned,
    MemberAdopted,
    MemberRemoved,
    Subscribed,
    Unsubscribed,
    WorkSessionAdded,
    KeyDeleted,
)
_HEADINGS = tuple(heading(event) for event in _NOTED)

# The digest of a sorted set's member. Ours too, since a script may copy or edit one, `_position` and all.
type Identity = bytes


class Logged(NamedTuple):
    score: float
    position: int  # 0 for a member that the log cannot hold, which is noted so that counts agree


def role_in(subscription: bytes) -> object:
    value = foreign.json_or_text(subscription)
    return value.get("role") if isinstance(value, dict) else None


class Ledger:
    def __init__(self) -> None:
        self.mark = Mark(0, "")
        self.floors: dict[str, int] = {}
        self.sorted_sets = defaultdict[str, dict[Identity, Logged]](dict)
        # A subscription is the bytes that were adopted, or the role that the bus gave it.
        self.subscriptions = defaultdict[str, dict[str, bytes | str]](dict)
        self.sessions = defaultdict[str, set[bytes]](set)
        self.other_tenants: set[str] = set()  # that have been seen under our prefix
        self.written_at_ms: dict[str, int] = {}  # of the keys that were written last, oldest first

    def keys(self) -> set[str]:
        kinds = (self.sorted_sets, self.subscriptions, self.sessions)
        return {key for kind in kinds for key, held in kind.items() if held}

    async def advance(self, log: Log, to: Mark) -> set[str]:
        """Returns the keys that the bus itself has written meanwhile."""
        written: set[str] = set()
        if to == self.mark:
            return written
        if to.position < self.mark.position or not await log.holds(self.mark):  # after a failover
            vars(self).update(vars(Ledger()))
        async for rows in read_rows(log, self.mark.position, to.position):
            for row in rows:
                if row.stored.startswith(_HEADINGS):
                    self._note(entry := decode(*row))
                    if "observed" not in entry.data:
                        written.add(str(entry.data.get("key")))
            self.mark = rows[-1].mark
        return written

    def _note(self, entry: Entry) -> None:
        data, kind = entry.data, entry.type
        try:
            if key := data.get("key"):
                self._note_write(key, entry.at)
            if kind in (TimelineAppended.event_type, AgentSpawned.event_type):
                self._add(entry)
            elif kind == MemberAdopted.event_type:
                self._adopt(entry)
            elif kind == MemberRemoved.event_type:
                self.sorted_sets.get(data["key"], {}).pop(foreign.digest(adopted_bytes(entry)), None)
                self.sessions.get(data["key"], set()).discard(adopted_bytes(entry))
            elif kind == Subscribed.event_type:
                self.subscriptions[data["key"]][data["thread"]] = data["role"]
            elif kind == Unsubscribed.event_type:
                self.subscriptions[data["key"]].pop(data["thread"], None)
            elif kind == WorkSessionAdded.event_type:
                self.sessions[data["key"]].add(data["session_id"].encode())
            elif kind == KeyDeleted.event_type:
                self.floors[data["target"]] = entry.position
                for held in (self.sorted_sets, self.subscriptions, self.sessions):
                    held.pop(data["target"], None)
        except (KeyError, TypeError, ValueError, AttributeError):
            return  # a damaged entry, which the projections have parked

    def _note_write(self, key: str, at_ms: int) -> None:
        self.written_at_ms.pop(key, None)
        self.written_at_ms[key] = at_ms
        if len(self.written_at_ms) > _BUSY_KEYS:
            del self.written_at_ms[next(iter(self.written_at_ms))]

    def _add(self, entry: Entry) -> None:
        if row := member_of(entry):
            self.sorted_sets[entry.data["key"]][foreign.digest(row.member)] = Logged(
                row.score, entry.position
            )

    def _adopt(self, entry: Entry) -> None:
        key, value = entry.data["key"], adopted_bytes(entry)
        if "score" in entry.data:
            self._add(entry)
        elif "field" in entry.data:
            self.subscriptions[key][entry.data["field"]] = value
        elif not ids.is_list_key(key):
            self.sessions[key].add(value)

    def has_subscription(self, key: str, field: bytes, value: bytes) -> bool:
        held = self.subscriptions.get(key, {}).get(reads.text(field))
        return held == value or (isinstance(held, str) and held == role_in(value))
