"""Rows as the page expects them. Other programs write ACMI's keys too, so no field's type is trusted."""

import json
import math
from collections.abc import Mapping
from typing import Any

from acmi_bus.bus import Card
from acmi_bus.schemas import ids
from acmi_bus.schemas.coordination import ChangeRow, ClaimRow, RequestRow
from acmi_bus.schemas.memory import RecalledMemory

Row = dict[str, Any]

LINE_CHARACTERS = 600
PAGE_CHARACTERS = 8_000
_DOCUMENT_CHARACTERS = 100_000
_NAMES = 20


def _cut(text: str, most: int) -> str:
    shown = text if len(text) <= most else f"{text[:most]}… ({len(text) - most:,} more characters)"
    return shown.encode(errors="backslashreplace").decode()


def _text(value: Any, most: int = LINE_CHARACTERS) -> str:
    return _cut(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), most)


def _names(value: Any) -> list[str]:
    names = value if isinstance(value, list) else [] if value is None else [value]
    rest = [f"{len(names) - _NAMES:,} more"] if len(names) > _NAMES else []
    return [*map(_text, names[:_NAMES]), *rest]


def _project(row: Mapping[str, Any]) -> str | None:
    return ids.project_in(row.get("project"))


def document(value: Any, most: int = _DOCUMENT_CHARACTERS) -> str | None:
    """As text, since a browser's JSON would round big integers."""
    return None if value is None else _cut(json.dumps(value, indent=2, ensure_ascii=False), most)


def post(event: Mapping[str, Any], most: int = PAGE_CHARACTERS) -> Row:
    moment = event.get("timestamp", event["ts"])
    own = _text(event["correlationId"])
    parent = event.get("parentCorrelationId") or event.get("parent_correlation_id")
    return {
        "entity": ids.entity_of(event["source_key"]),
        "ts": moment if isinstance(moment, int | float) and math.isfinite(moment) else 0,
        "source": _text(event["source"]),
        "kind": _text(event["kind"]),
        "summary": _text(event["summary"], most),
        "correlation": own,
        "parent": _text(parent) if parent else None,
        "chained": bool(own) and (bool(parent) or not own.startswith("evt-")),
        "project": _project(event),
        "depth": event.get("depth"),
        "to": _names(event.get("to")),
        "tags": _names(event.get("tags")),
        "payload": document(event.get("payload"), most),
    }


def request(row: RequestRow) -> Row:
    return post(row) | {"due": row["due"]}


def claim(row: ClaimRow) -> Row:
    return {**row, "project": _project(row)}


def agent(row: Mapping[str, Any], signals: Mapping[str, Any], unread: int) -> Row:
    focus = next((signals[name] for name in ("focus", "current_task", "status") if signals.get(name)), "")
    return {
        "name": row["agent_id"],
        "alive": row["alive"],
        "is_window": "group" in row,
        "project": _project(row),
        "seen_at": row["last_seen"],
        "focus": _text(focus),
        "unread": unread,
    }


def card(found: Card) -> Row:
    return {"title": found.item["work_id"], **found.item, "claim": found.claim, "stalled": found.stalled}


def change(row: ChangeRow) -> Row:
    heading = {name: row.get(name) for name in ("position", "at", "author", "type")}
    if "event" in row:
        return heading | {"detail": _text(row["event"]["summary"])}
    fields = {name: value for name, value in row.items() if name not in (*heading, "mode", "value")}
    if "value" in row:
        del fields["slot"]
    parts = [_text(row["value"])] if "value" in row else []
    parts += [f"{name}: {_text(value)}" for name, value in fields.items()]
    return heading | {"detail": "\n".join(parts)}


def memory(found: RecalledMemory) -> Row:
    return {
        "id": found["id"],
        "content": _text(found["content"], PAGE_CHARACTERS),
        "class": found["class"],
        "context": found["context"],
        "project": _project(found),
        "author": found["author"],
        "activation": found["activation"],
        "score": found.get("score"),
        "at": found["createdAt"] * 1000,
    }
