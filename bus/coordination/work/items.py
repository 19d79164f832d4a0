"""A work item as its view stores it: what its documents say, what blocks it, and where it is listed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from pydantic_core import from_json, to_json

from acmi_bus.bus.coordination.claims import resources
from acmi_bus.bus.coordination.claims.results import Candidate
from acmi_bus.bus.coordination.work.statuses import (
    DEFAULT_PRIORITY,
    DONE,
    FAILED,
    FINISHED,
    OPEN,
    meaning,
    rank,
)
from acmi_bus.bus.core.bucketed_set import BucketedSet
from acmi_bus.bus.core.indexes import padded
from acmi_bus.bus.redis import Read, reads
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.coordination import ATTEMPTS, WorkRow, WorkState
from acmi_bus.schemas.errors import InvalidArgument

ITEMS = "acmi-bus:work:items"  # hash: id -> Item
READY = "acmi-bus:work:ready"  # rows: owner, project, tag, priority and place, id
WAITING = "acmi-bus:work:waiting"  # rows: the time until which it waits, id
WAITING_BY_PRIORITY = "acmi-bus:work:waiting-by-priority"  # rows: priority, that time, place, id
BOARD = "acmi-bus:work:board"  # rows: project, state, priority and place, id
NEWS = "acmi-bus:work:news"  # rows that have yet to be announced: time, kind, id
LISTED = "acmi-bus:work:listed"  # rows: status (as written, as meant, and its state), owner, id
OWNED = "acmi-bus:work:owned"  # rows of unfinished items: owner, position of opening, id
SILENT = "acmi-bus:work:silent"  # rows of unfinished items: last activity, id
UNESCALATED = "acmi-bus:work:unescalated"  # the same, for those that await escalation
DEPENDENTS = BucketedSet("acmi-bus:work:dependents")

KEY_PREFIX = "acmi:work:"
NO_PROJECT = "*"  # in READY and BOARD

SHOWN_BLOCKERS = 20
ADOPTED = "adopted "  # before a slot's name in `activity`
_FAR_MS = 10**15
_CONTROL = re.compile(r"[\x00-\x1f]")


def lanes_of(project: str | None) -> list[str]:
    """The values of READY's and BOARD's project field under which a caller finds all that it sees."""
    return [project, NO_PROJECT] if project else [""]


def word(value: Any) -> str:
    """Any JSON value as a field of an index; empty if there is none."""
    text = "" if value is None else value if isinstance(value, str) else to_json(value).decode()
    return _CONTROL.sub(" ", text[: limits.LABEL_CHARACTERS]).strip()


def facts_in(document: Any) -> dict[str, Any]:
    """What coordination needs of a profile or of signals."""
    found = document if isinstance(document, dict) else {}
    tags = found.get("tags")
    facts = {
        "title": word(found.get("title")),
        "status": word(found.get("status")).lower(),
        "owner": word(found.get("owner")).removeprefix("agent:"),
        "project": word(found.get("project")),
        "priority": word(found.get("priority")),
        "not_before": word(found.get("not_before") or found.get("notBefore")),
        "tags": sorted({*map(word, tags[: limits.TAGS] if isinstance(tags, list) else [tags])} - {""}),
    }
    return {name: fact for name, fact in facts.items() if fact}


@dataclass(frozen=True)
class Item:
    profile: dict[str, Any] | None = None  # its facts
    signals: dict[str, Any] | None = None
    opened: int = 0  # the position of its first profile
    depends_on: list[str] = field(default_factory=list)
    blocked_by: list[str] = field(default_factory=list)
    holder: str | None = None  # also of a claim whose lapse has yet to be logged
    # The position and time of the last write, by slot, so that deleting a slot also forgets its activity.
    activity: dict[str, list[int]] = field(default_factory=dict)
    escalated: int = 0
    writers_project: str | None = None  # of the write that created it
    creator: str | None = None
    queued: int = 0  # the position at which it last went behind its equals
    returned: bool = False  # its claim ended, so it is open again although its status says otherwise
    failures: int = 0
    waits_until: int = 0  # epoch ms; 0 once that has been logged as past

    @property
    def exists(self) -> bool:
        return self.profile is not None or self.signals is not None

    @property
    def facts(self) -> dict[str, Any]:
        return (self.profile or {}) | (self.signals or {})

    @property
    def project(self) -> str | None:
        return ids.project_in(self.facts.get("project", self.writers_project))

    @property
    def status(self) -> str:
        return str(self.facts.get("status", OPEN))

    @property
    def is_unfinished(self) -> bool:
        return self.exists and self.meaning not in FINISHED

    @property
    def meaning(self) -> str | None:
        return OPEN if self.returned else meaning(self.status)

    @property
    def priority(self) -> int:
        given = rank(self.facts.get("priority"))
        return DEFAULT_PRIORITY if given is None else given

    @property
    def state(self) -> WorkState:
        if self.meaning in FINISHED:
            return "done" if self.meaning == DONE else "cancelled"
        if self.holder:
            return "claimed"
        if self.meaning == FAILED or self.failures >= ATTEMPTS:
            return "failed"
        if self.meaning != OPEN or self.profile is None:
            return "held"
        return "blocked" if self.blocked_by else "waiting" if self.waits_until else "ready"

    @property
    def last_activity(self) -> int:
        return max(self.activity.values(), default=[0, 0])[1]

    @property
    def last_claimed(self) -> int:
        """The position of its latest grant."""
        return self.activity.get("claim", [0, 0])[0]

    @property
    def is_escalated(self) -> bool:
        return self.escalated > max(self.activity.values(), default=[0, 0])[0]

    @property
    def awaits_escalation(self) -> bool:
        """Not if it has only been adopted: an old store's backlog would flood every inbox."""
        return not self.is_escalated and not all(name.startswith(ADOPTED) for name in self.activity)

    def candidate(self, work_id: str) -> Candidate:
        return Candidate(work_id, self.creator, self.opened, self.failures)

    def row(self, work_id: str) -> WorkRow:
        facts = self.facts
        optional = {
            "title": facts.get("title"),
            "owner": facts.get("owner"),
            "project": self.project,
            "blocked_by": self.blocked_by[:SHOWN_BLOCKERS],
        }
        row = {"work_id": work_id, "status": self.status} | {
            name: value for name, value in optional.items() if value
        }
        return cast(WorkRow, row | {"last_activity": self.last_activity, "escalated": self.is_escalated})

    def index_rows(self, work_id: str) -> set[tuple[str, str]]:
        """An empty field stands for any value; but in READY, an empty owner means that it has none."""
        if not self.exists:
            return set()
        state, age, owner = self.state, padded(self.opened), self.facts.get("owner", "")
        place = f"{self.priority}{padded(self.queued or self.opened)}"
        lanes = ("", self.project or NO_PROJECT)
        if not self.is_unfinished:  # the board shows what ended last first
            place = padded(_FAR_MS - self.last_activity)
        # Only what could be handed out is listed as ready, whatever it calls itself.
        names = {state, *{self.status, self.meaning or self.status} - {"ready"}}
        rows = {
            (LISTED, f"{name}\t{whose}") for name in ("", *names) for whose in ("", owner) if name or whose
        }
        rows |= {(BOARD, f"{lane}\t{state}\t{place}") for lane in lanes}
        if self.is_unfinished:
            silence = padded(self.last_activity)
            rows.add((SILENT, silence))
            if self.awaits_escalation and state not in ("failed", "waiting"):
                rows.add((UNESCALATED, silence))
            if owner:
                rows.add((OWNED, f"{owner}\t{age}"))
        if state == "waiting":
            until = padded(self.waits_until)
            rows |= {(WAITING, until), (WAITING_BY_PRIORITY, f"{self.priority}\t{until}\t{place}")}
        if state == "ready":
            tags = ("", *self.facts.get("tags", ()))
            rows |= {(READY, f"{owner}\t{lane}\t{tag}\t{place}") for lane in lanes for tag in tags}
        return {(key, f"{row}\t{work_id}") for key, row in rows}


def read_items(work_ids: Sequence[str]) -> Read[list[Item]]:
    """One that does not exist is an empty Item."""
    return reads.fields(ITEMS, work_ids, from_json).then(
        lambda found: [Item(**fields or {}) for fields in found]
    )


def read_item(work_id: str) -> Read[Item]:
    return read_items([work_id]).then(lambda found: found[0])


def document_keys(work_id: str) -> list[str]:
    return [ids.slot_key(resources.WORK + work_id, slot) for slot in ("profile", "signals")]


def unfinished_row(work_id: str, item: Item) -> WorkRow | None:
    return item.row(work_id) if item.is_unfinished else None


def place_of(key: str) -> tuple[str, str] | None:
    """The work item and the slot of a key. None for an adopted id that no call could name, or finish."""
    entity, slot = ids.split_key(key) if key.startswith(KEY_PREFIX) else (None, None)
    if entity is None or slot is None:
        return None
    try:
        return ids.segment(entity.removeprefix(resources.WORK), "id"), slot
    except InvalidArgument:
        return None
