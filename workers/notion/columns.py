"""What a row shows of its entity. Everything is plain text, so nothing an agent writes is markup."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from pydantic_core import to_json

from acmi_bus.schemas import ids
from acmi_bus.schemas.views import EntityView, TimelineEvent

DATABASES = {"work": "work items", "agent": "agents", "thread": "threads"}  # by namespace

KEY = "Key"
COLUMNS = {
    "Name": "title",
    "Status": "rich_text",
    "Owner": "rich_text",
    "Signals": "rich_text",
    "Latest events": "rich_text",
    "Last event": "date",
    KEY: "rich_text",
}
EVENTS_SHOWN = 5

_TEXT_UNITS = 2_000  # Notion counts in UTF-16
_LINE_UNITS = 390


class Shown(EntityView):
    holder: str | None  # of the claim on a work item


def exists(view: EntityView) -> bool:
    return view["profile"] is not None or view["signals"] is not None or bool(view["timeline_recent"])


def properties(entity: str, view: Shown, column_ids: Mapping[str, str]) -> dict[str, Any]:
    profile, signals = _as_object(view["profile"]), _as_object(view["signals"])
    events = view["timeline_recent"]
    last = _moment(events[0]) if events else None
    lines = [_line(f"{name}: {_as_text(value)}") for name, value in signals.items()]
    texts = {
        "Name": _as_text(profile.get("title") or profile.get("name") or entity.partition(":")[2]),
        "Status": _as_text(signals.get("status", profile.get("status"))),
        "Owner": _as_text(view["holder"] or signals.get("owner", profile.get("owner"))),
        "Signals": "\n".join(lines),
        "Latest events": "\n".join(map(_event_line, events)),
        KEY: entity,
    }
    values: dict[str, Any] = {name: rich_text(text) for name, text in texts.items()}
    values["Last event"] = {"start": last.isoformat(timespec="seconds")} if last else None
    return {column_id: {COLUMNS[name]: values[name]} for name, column_id in column_ids.items()}


def rich_text(text: str) -> list[dict[str, Any]]:
    return [{"type": "text", "text": {"content": _cut(text, _TEXT_UNITS)}}] if text else []


def _cut(text: str, max_units: int) -> str:
    units = text[: max_units + 1].encode("utf-16-le", "replace")
    if len(units) <= 2 * max_units:
        return units.decode("utf-16-le")
    return units[: 2 * max_units - 2].decode("utf-16-le", "ignore") + "…"


def _line(text: str) -> str:
    """Always one, so that a value cannot pass for another signal, or for another agent's event."""
    return _cut(" ".join(text.split(maxsplit=_LINE_UNITS)), _LINE_UNITS)


def _event_line(event: TimelineEvent) -> str:
    moment = _moment(event)
    line = f"{ids.speaker_of(event)} [{event['kind']}] {event['summary']}"
    return _line(f"{moment:%Y-%m-%d %H:%M} UTC {line}" if moment else line)


def _moment(event: TimelineEvent) -> datetime | None:
    try:
        return datetime.fromtimestamp(event["ts"] / 1000, UTC)
    except TypeError, ValueError, OverflowError, OSError:  # a writer may give any `ts`
        return None


def _as_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else to_json(value).decode()


def _as_object(document: Any) -> dict[str, Any]:
    return document if isinstance(document, dict) else {}
