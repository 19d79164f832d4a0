"""The log's events that a person follows, each in the shape of a post."""

from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from acmi_bus.bus import Bus, Entry, InvalidArgument, event_of
from acmi_bus.schemas import ids
from acmi_bus.schemas.coordination import ClaimAcquired, ClaimLapsed, ClaimReleased
from acmi_bus.schemas.events import (
    ProfileWritten,
    SignalsWritten,
    TimelineAppended,
    ValueAdopted,
    WorkCreated,
)

Row = dict[str, Any]

_WORK = "work:"
_WORK_FACTS = ("status", "owner", "priority")
_REMEMBERED_ITEMS = 10_000


class Activity:
    """Posts, changes to work items, and claims, as far as the bus's project sees them."""

    def __init__(self, bus: Bus, *, posts_only: bool) -> None:
        self._bus = bus
        self._posts_only = posts_only
        self._items: dict[str, Any] = {}

    async def row(self, entry: Entry) -> Row | None:
        if entry.type == TimelineAppended.event_type:
            row: Row | None = {**event_of(entry), "source_key": entry.data["key"]}
        else:
            row = None if self._posts_only else await self._change(entry)
        return row | {"timestamp": row["ts"]} if row and self._bus.caller.sees(row.get("project")) else None

    async def _change(self, entry: Entry) -> Row | None:
        if (described := _described(entry)) is None:
            return None
        subject, kind, summary = described
        source = entry.data.get("by") or entry.data.get("holder") or entry.author or "-"
        row = {"ts": entry.at, "source": source, "kind": kind, "summary": summary, "position": entry.position}
        project = entry.data.get("project")
        if subject.startswith(_WORK):
            item = await self._item(subject.removeprefix(_WORK))
            row["source_key"], project = ids.slot_key(subject, "timeline"), item.get("project")
            if kind == WorkCreated.event_type and "title" in item:
                row["summary"] = f"created: {item['title']}"
        return row | ({"project": project} if project else {})

    async def _item(self, work_id: str) -> Any:
        if len(self._items) > _REMEMBERED_ITEMS:
            self._items.clear()
        if work_id not in self._items:
            with suppress(InvalidArgument):  # acmi-mcp allowed ids that no call can name
                self._items |= (await self._bus.work.graph([work_id], limit=1)).items
        return self._items.get(work_id, {})


def _described(entry: Entry) -> tuple[str, str, str] | None:
    """What the event is about, its kind, and what happened."""
    data = entry.data
    if entry.type == WorkCreated.event_type:
        return _WORK + data["id"], entry.type, "created"
    is_bridged = entry.type == ValueAdopted.event_type and "observed" in data
    if is_bridged or entry.type in (ProfileWritten.event_type, SignalsWritten.event_type):
        entity, value = ids.split_key(data["key"])[0] or "", data.get("value")
        with suppress(ValueError):  # another program may have written anything
            value = from_json(data["text"]) if is_bridged else value
        facts = [
            f"{name}: {value[name]}" for name in _WORK_FACTS if isinstance(value, dict) and name in value
        ]
        return (entity, "work.changed", ", ".join(facts)) if facts and entity.startswith(_WORK) else None
    if entry.type == ClaimAcquired.event_type:
        verb = "claimed"
    elif entry.type == ClaimLapsed.event_type:
        verb = "let its claim lapse on"
    elif entry.type == ClaimReleased.event_type:
        verb = "failed at" if data.get("outcome") == "failed" else "released"
        verb = f"freed {data['holder']}'s claim on" if "by" in data else verb
    else:
        return None
    return data["resource"], entry.type, f"{verb} {data['resource']}"
