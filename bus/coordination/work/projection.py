"""How events change work items, and which of those changes someone should hear of."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from acmi_bus.bus.coordination.claims import resources
from acmi_bus.bus.coordination.claims.holdings import FREED
from acmi_bus.bus.coordination.work.items import (
    ADOPTED,
    DEPENDENTS,
    ITEMS,
    KEY_PREFIX,
    NEWS,
    READY,
    WAITING,
    Item,
    facts_in,
    place_of,
)
from acmi_bus.bus.coordination.work.statuses import DONE, OPEN, STARTED, meaning
from acmi_bus.bus.core import Draft, Entry, Projection, keys
from acmi_bus.bus.core.indexes import padded
from acmi_bus.bus.core.listener import DEADLINES
from acmi_bus.bus.mail.keys import inbox_name
from acmi_bus.schemas.coordination import (
    ATTEMPTS,
    BACKOFF_MS,
    ClaimAcquired,
    ClaimLapsed,
    ClaimReleased,
    DependenciesSet,
    WorkAnnounced,
    WorkEscalated,
    WorkFellDue,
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
from acmi_bus.schemas.times import moment_ms

items = Projection()


def _get(view: Draft, work_id: str) -> Item:
    return Item(**view.get(ITEMS, work_id, {}))


def _save(view: Draft, entry: Entry, work_id: str, before: Item, **changes: Any) -> None:
    after = replace(before, **changes)
    if not after.exists:
        after = Item(
            depends_on=after.depends_on,
            blocked_by=after.blocked_by,
            holder=after.holder,
            activity=after.activity,
        )
    if after == Item():
        view.remove(ITEMS, work_id)
    else:
        view.put(ITEMS, work_id, {name: value for name, value in vars(after).items() if value or value == {}})
    old_rows, new_rows = before.index_rows(work_id), after.index_rows(work_id)
    for key, row in old_rows - new_rows:
        view.unindex(key, row)
    for key, row in new_rows - old_rows:
        view.index(key, row)
        if key in (READY, WAITING):
            view.wake(FREED)
    # Events of an earlier version have none of these fields, so that an upgrade announces nothing old.
    if after.exists and any(map(entry.data.get, ("announce", "outcome", "observed"))):
        _note_news(view, entry, work_id, before, after)
    if after.depends_on is not before.depends_on:
        needed = set(after.depends_on)
        for dependency in needed.symmetric_difference(before.depends_on):
            DEPENDENTS.set(view, dependency, work_id, present=dependency in needed)
    if (after.meaning == DONE) != (before.meaning == DONE):
        for dependent_id in DEPENDENTS.members(view, work_id):
            dependent = _get(view, dependent_id)
            others = set(dependent.blocked_by) - {work_id}
            _save(
                view,
                entry,
                dependent_id,
                dependent,
                blocked_by=sorted(others if after.meaning == DONE else {*others, work_id}),
            )


def _note_news(view: Draft, entry: Entry, work_id: str, before: Item, after: Item) -> None:
    def note(kind: str, agent: str | None, *, in_any_case: bool = False) -> None:
        if in_any_case or (agent and agent != entry.author):
            view.index(NEWS, f"{padded(entry.at)}\t{kind}\t{work_id}")
            for name in (DEADLINES, inbox_name(agent or "")):
                view.wake(name)

    owner = after.facts.get("owner")
    if after.is_unfinished and owner != before.facts.get("owner"):
        note("assigned", owner)
    if after.is_unfinished and before.blocked_by and not after.blocked_by:
        note("unblocked", after.holder or owner)
    if after.state != before.state:
        if after.state == "done":
            note("done", after.creator)
        if "failed" in (before.state, after.state):
            note("failed" if after.state == "failed" else "recovered", after.creator, in_any_case=True)


def _active(item: Item, slot: str, entry: Entry) -> dict[str, list[int]]:
    return dict(sorted((item.activity | {slot: [entry.position, entry.at]}).items()))


@items.on(ProfileWritten, SignalsWritten, ValueAdopted)
def _written(view: Draft, entry: Entry) -> None:
    if not (place := place_of(entry.data["key"])) or place[1] not in ("profile", "signals"):
        return
    work_id, slot = place
    item = _get(view, work_id)
    is_history = entry.type == ValueAdopted.event_type and "observed" not in entry.data
    changes: dict[str, Any] = {
        slot: facts_in(view.get(keys.DOCUMENTS, entry.data["key"])),
        "opened": item.opened or (entry.position if slot == "profile" else 0),
        "activity": _active(item, ADOPTED + slot if is_history else slot, entry),
    }
    if not item.exists:
        changes |= {"writers_project": entry.data.get("project"), "creator": entry.author}
    written = replace(item, **changes)
    if written.status != item.status or "status" in (entry.data.get("value") or ()):
        changes["returned"] = False
        if item.state == "failed" and meaning(written.status) == OPEN:
            changes |= {"failures": 0, "queued": entry.position}
    moment = written.facts.get("not_before")
    if is_new := moment != item.facts.get("not_before"):
        changes["waits_until"] = 0
    # A span that is given again counts from now, but not one that a replaced document merely keeps.
    merged = facts_in(entry.data.get("value")) if entry.data.get("mode") == "merge" else {}
    if moment and (is_new or merged.get("not_before") == moment):
        with suppress(InvalidArgument):  # its writer was warned
            if (until := moment_ms(moment, "not_before", entry.at, forward=True)) > entry.at:
                changes["waits_until"] = until
    _save(view, entry, work_id, item, **changes)


@items.on(TimelineAppended)
def _posted(view: Draft, entry: Entry) -> None:
    if entry.data["key"].startswith(KEY_PREFIX) and (place := place_of(entry.data["key"])):
        item = _get(view, place[0])
        _save(view, entry, place[0], item, activity=_active(item, "timeline", entry))


@items.on(WorkCreated, DependenciesSet)
def _depend(view: Draft, entry: Entry) -> None:
    work_id, depends_on = entry.data["id"], entry.data.get("depends_on", [])
    blocked_by = sorted(name for name in depends_on if _get(view, name).meaning != DONE)
    _save(view, entry, work_id, _get(view, work_id), depends_on=depends_on, blocked_by=blocked_by)


@items.on(ClaimAcquired)
def _claimed(view: Draft, entry: Entry) -> None:
    if work_id := resources.work_id(entry.data["resource"]):
        item = _get(view, work_id)
        _save(view, entry, work_id, item, holder=entry.data["holder"], activity=_active(item, "claim", entry))


@items.on(ClaimReleased, ClaimLapsed)
def _unclaimed(view: Draft, entry: Entry) -> None:
    if not (work_id := resources.work_id(entry.data["resource"])):
        return
    item, outcome = _get(view, work_id), entry.data.get("outcome")
    # A holder hands an item on by giving it a status that the queue does not know. So such a status
    # keeps the item out of the queue, unless the claim lapsed or the attempt failed.
    is_cut_short = entry.type == ClaimLapsed.event_type or outcome == "failed"
    was_started = item.meaning == STARTED or (item.meaning is None and is_cut_short)
    changes: dict[str, Any] = {"holder": None, "returned": item.returned or was_started}
    if outcome in ("failed", "lapsed") and (was_started or item.meaning == OPEN):
        changes["failures"] = item.failures + 1
    if outcome:
        changes["queued"] = entry.position
    if outcome == "failed" and item.failures + 1 < ATTEMPTS:
        changes["waits_until"] = max(item.waits_until, entry.at + BACKOFF_MS[item.failures])
    _save(view, entry, work_id, item, **changes)


@items.on(WorkFellDue)
def _fell_due(view: Draft, entry: Entry) -> None:
    for work_id in entry.data["ids"]:
        if (item := _get(view, work_id)).waits_until <= entry.at:
            _save(view, entry, work_id, item, waits_until=0)


@items.on(WorkAnnounced)
def _announced(view: Draft, entry: Entry) -> None:
    for row in entry.data["news"]:
        view.unindex(NEWS, row)


@items.on(WorkEscalated)
def _escalated(view: Draft, entry: Entry) -> None:
    _save(view, entry, entry.data["id"], _get(view, entry.data["id"]), escalated=entry.position)


@items.on(KeyDeleted)
def _deleted(view: Draft, entry: Entry) -> None:
    if place := place_of(entry.data["target"]):
        work_id, slot = place
        item = _get(view, work_id)
        forgotten: dict[str, dict[str, Any]] = {
            "profile": {"profile": None, "opened": 0, "depends_on": [], "blocked_by": []},
            "signals": {"signals": None, "returned": False},
        }
        activity = {name: last for name, last in item.activity.items() if name.removeprefix(ADOPTED) != slot}
        _save(view, entry, work_id, item, activity=activity, **forgotten.get(slot, {}))
