"""The view of work items: what their documents say, what blocks them, and which are ready or silent."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_core import from_json, to_json

from acmi_bus.bus.coordination.claims import resources
from acmi_bus.bus.coordination.claims.holdings import FREED
from acmi_bus.bus.core import Draft, Entry, Projection, keys
from acmi_bus.bus.core.bucketed_set import BucketedSet
from acmi_bus.bus.core.indexes import padded
from acmi_bus.bus.redis import Read, reads
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.coordination import (
    ClaimAcquired,
    ClaimLapsed,
    ClaimReleased,
    DependenciesSet,
    WorkEscalated,
    WorkRow,
)
from acmi_bus.schemas.errors import InvalidArgument
from acmi_bus.schemas.events import (
    KeyDeleted,
    ProfileWritten,
    SignalsWritten,
    TimelineAppended,
    ValueAdopted,
    WorkCreated,
)

ITEMS = "acmi-bus:work:items"  # hash: id -> Item
READY = "acmi-bus:work:ready"  # rows: owner, project, tag, position of opening, id
LISTED = "acmi-bus:work:listed"  # rows: status, owner, id
OWNED = "acmi-bus:work:owned"  # rows of unfinished items: owner, position of opening, id
SILENT = "acmi-bus:work:silent"  # rows of unfinished items: last activity, id
UNESCALATED = "acmi-bus:work:unescalated"  # the same, for those that await escalation
DEPENDENTS = BucketedSet("acmi-bus:work:dependents")

OPEN, DONE, FINISHED = "open", "done", ("done", "cancelled", "canceled")
KEY_PREFIX = "acmi:work:"
NO_PROJECT = "*"  # in READY

_SHOWN_BLOCKERS = 20
_ADOPTED = "adopted "  # before a slot's name in `activity`
_CONTROL = re.compile(r"[\x00-\x1f]")

items = Projection()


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
    claimed: bool = False
    # The position and time of the last write, by slot, so that deleting a slot also forgets its activity.
    activity: dict[str, list[int]] = field(default_factory=dict)
    escalated: int = 0
    writers_project: str | None = None  # of the write that created it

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
        return self.exists and self.status not in FINISHED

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
        return not self.is_escalated and not all(name.startswith(_ADOPTED) for name in self.activity)

    def row(self, work_id: str) -> WorkRow:
        known = {name: self.facts.get(name) for name in ("title", "owner")} | {"project": self.project}
        known["blocked_by"] = self.blocked_by[:_SHOWN_BLOCKERS]
        row: Any = {"work_id": work_id, "status": self.status} | {
            name: value for name, value in known.items() if value
        }
        row |= {"last_activity": self.last_activity, "escalated": self.is_escalated}
        return row  # type: ignore[no-any-return]

    def index_rows(self, work_id: str) -> set[tuple[str, str]]:
        """An empty field stands for any value; but in READY, an empty owner means that it has none."""
        if not self.exists:
            return set()
        facts, status, age = self.facts, self.status, padded(self.opened)
        owner = facts.get("owner", "")
        rows = {(LISTED, f"{status}\t")}
        if owner:
            rows |= {(LISTED, f"{status}\t{owner}"), (LISTED, f"\t{owner}")}
        if status not in FINISHED:
            silence = padded(self.last_activity)
            rows.add((SILENT, silence))
            if self.awaits_escalation:
                rows.add((UNESCALATED, silence))
            if owner:
                rows.add((OWNED, f"{owner}\t{age}"))
        if status == OPEN and self.profile is not None and not self.blocked_by and not self.claimed:
            rows |= {
                (READY, f"{owner}\t{project}\t{tag}\t{age}")
                for project in ("", self.project or NO_PROJECT)
                for tag in ("", *facts.get("tags", ()))
            }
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


def _get(view: Draft, work_id: str) -> Item:
    return Item(**view.get(ITEMS, work_id, {}))


def _save(view: Draft, work_id: str, before: Item, **changes: Any) -> None:
    after = replace(before, **changes)
    if not after.exists:
        after = replace(after, writers_project=None)
    if after == Item():
        view.remove(ITEMS, work_id)
    else:
        view.put(ITEMS, work_id, vars(after))
    old_rows, new_rows = before.index_rows(work_id), after.index_rows(work_id)
    for key, row in old_rows - new_rows:
        view.unindex(key, row)
    for key, row in new_rows - old_rows:
        view.index(key, row)
        if key == READY:
            view.wake(FREED)
    if after.depends_on is not before.depends_on:
        needed = set(after.depends_on)
        for dependency in needed.symmetric_difference(before.depends_on):
            DEPENDENTS.set(view, dependency, work_id, present=dependency in needed)
    if (after.status == DONE) != (before.status == DONE):
        for dependent_id in DEPENDENTS.members(view, work_id):
            dependent = _get(view, dependent_id)
            others = set(dependent.blocked_by) - {work_id}
            blocked_by = sorted(others if after.status == DONE else {*others, work_id})
            _save(view, dependent_id, dependent, blocked_by=blocked_by)


def _active(item: Item, slot: str, entry: Entry) -> dict[str, list[int]]:
    return dict(sorted((item.activity | {slot: [entry.position, entry.at]}).items()))


def place_of(key: str) -> tuple[str, str] | None:
    """The work item and the slot of a key. None for an adopted id that no call could name, or finish."""
    entity, slot = ids.split_key(key) if key.startswith(KEY_PREFIX) else (None, None)
    if entity is None or slot is None:
        return None
    try:
        return ids.segment(entity.removeprefix(resources.WORK), "id"), slot
    except InvalidArgument:
        return None


@items.on(ProfileWritten, SignalsWritten, ValueAdopted)
def _written(view: Draft, entry: Entry) -> None:
    if (place := place_of(entry.data["key"])) and place[1] in ("profile", "signals"):
        work_id, slot = place
        item = _get(view, work_id)
        opened = item.opened or (entry.position if slot == "profile" else 0)
        changes = {slot: facts_in(view.get(keys.DOCUMENTS, entry.data["key"]))}
        activity = _active(item, _ADOPTED + slot if entry.type == ValueAdopted.event_type else slot, entry)
        project = item.writers_project if item.exists else entry.data.get("project")
        _save(view, work_id, item, opened=opened, activity=activity, writers_project=project, **changes)


@items.on(TimelineAppended)
def _posted(view: Draft, entry: Entry) -> None:
    if entry.data["key"].startswith(KEY_PREFIX) and (place := place_of(entry.data["key"])):
        item = _get(view, place[0])
        _save(view, place[0], item, activity=_active(item, "timeline", entry))


@items.on(WorkCreated, DependenciesSet)
def _depend(view: Draft, entry: Entry) -> None:
    work_id, depends_on = entry.data["id"], entry.data.get("depends_on", [])
    blocked_by = sorted(name for name in depends_on if _get(view, name).status != DONE)
    _save(view, work_id, _get(view, work_id), depends_on=depends_on, blocked_by=blocked_by)


@items.on(ClaimAcquired)
def _claimed(view: Draft, entry: Entry) -> None:
    if work_id := resources.work_id(entry.data["resource"]):
        item = _get(view, work_id)
        _save(view, work_id, item, claimed=True, activity=_active(item, "claim", entry))


@items.on(ClaimReleased, ClaimLapsed)
def _unclaimed(view: Draft, entry: Entry) -> None:
    if work_id := resources.work_id(entry.data["resource"]):
        _save(view, work_id, _get(view, work_id), claimed=False)


@items.on(WorkEscalated)
def _escalated(view: Draft, entry: Entry) -> None:
    _save(view, entry.data["id"], _get(view, entry.data["id"]), escalated=entry.position)


@items.on(KeyDeleted)
def _deleted(view: Draft, entry: Entry) -> None:
    if place := place_of(entry.data["target"]):
        work_id, slot = place
        item = _get(view, work_id)
        forgotten: dict[str, dict[str, Any]] = {
            "profile": {"profile": None, "opened": 0, "depends_on": [], "blocked_by": []},
            "signals": {"signals": None},
        }
        activity = {name: last for name, last in item.activity.items() if name.removeprefix(_ADOPTED) != slot}
        _save(view, work_id, item, activity=activity, **forgotten.get(slot, {}))
