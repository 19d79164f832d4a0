"""Rows as the page expects them. Other programs write ACMI's keys too, so no field's type is trusted."""

import json
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from acmi_bus.bus import BoardRow, ChangeRow, ClaimRow, FieldChange, Memory, Page, RequestRow, StoredPost
from acmi_bus.schemas import ids, limits

Row = dict[str, Any]

# How much of a text is sent: for a summary, for a list, and for the thing's own page.
LINE, LISTED, WHOLE = 600, 4_000, 4 * limits.DOCUMENT_BYTES

_NAMES = 20
_SHOWN_FIELDS = {"ts", "source", "kind", "summary", "correlationId", "parentCorrelationId", "to", "tags"}


def listing(page: Page[Any], rows: Iterable[Row]) -> Row:
    return {"rows": list(rows), "total": page.total, "next_cursor": page.next_cursor}


def _cut(whole: str, max_length: int) -> str:
    shown = (
        whole
        if len(whole) <= max_length
        else f"{whole[:max_length]}… ({len(whole) - max_length:,} more characters)"
    )
    return shown.encode(errors="backslashreplace").decode()


def text(value: Any, max_length: int = LINE) -> str:
    return _cut(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), max_length)


def document(value: Any, max_length: int = WHOLE) -> str | None:
    """As text, since a browser's JSON would round big integers."""
    return None if value is None else _cut(json.dumps(value, indent=2, ensure_ascii=False), max_length)


def _names(value: Any, max_length: int = _NAMES) -> list[str]:
    names = value if isinstance(value, list) else [] if value is None else [value]
    rest = [f"{len(names) - max_length:,} more"] if len(names) > max_length else []
    return [*map(text, names[:max_length]), *rest]


def _project(row: Mapping[str, Any]) -> str | None:
    return ids.project_in(row.get("project"))


def post(event: Mapping[str, Any], position: int | None, max_length: int = LISTED) -> Row:
    """One that another program wrote has no position, and so no page of its own to be read whole on."""
    max_length = WHOLE if position is None else max_length
    moment = event.get("timestamp", event["ts"])
    parent = event.get("parentCorrelationId") or event.get("parent_correlation_id")
    summary, payload = text(event["summary"], max_length), document(event.get("payload"), max_length)
    return {
        "position": position,
        "entity": ids.entity_of(event["source_key"]),
        "ts": moment if isinstance(moment, int | float) and math.isfinite(moment) else 0,
        "source": text(event["source"]),
        "unverified": bool(event.get("unverified")),
        "kind": text(event["kind"]),
        "summary": summary,
        "is_cut": position is not None and max(len(summary), len(payload or "")) > max_length,
        "correlation": text(event["correlationId"]),
        "parent": text(parent) if parent else None,
        "project": _project(event),
        "depth": event.get("depth"),
        "to": _names(event.get("to"), limits.RECIPIENTS if max_length == WHOLE else _NAMES),
        "tags": _names(event.get("tags"), limits.TAGS if max_length == WHOLE else _NAMES),
        "choices": [],
        "payload": payload,
    }


def stored_post(found: StoredPost, max_length: int = LISTED) -> Row:
    key = ids.slot_key(found.entity, "timeline")
    return post(
        {**found.event, "source_key": key, "to": found.recipients or found.event.get("to")},
        found.position,
        max_length,
    )


def other_fields(found: StoredPost) -> str | None:
    rest = {name: value for name, value in found.event.items() if name not in (*_SHOWN_FIELDS, "payload")}
    return document(rest or None)


def request(row: RequestRow, asked: StoredPost, max_length: int = LISTED) -> Row:
    """The row has its state, but only the start of its text."""
    state = {"due": row["due"], "accepted_by": row.get("accepted_by"), "choices": row.get("choices", [])}
    return stored_post(asked, max_length) | state | {"to": _names(row["to"])}


def claim(row: ClaimRow, silent: Collection[str]) -> Row:
    return {**row, "project": _project(row), "is_silent": row["holder"] in silent}


def agent(row: Mapping[str, Any], signals: Mapping[str, Any], unread: int) -> Row:
    focus = next((signals[name] for name in ("focus", "current_task", "status") if signals.get(name)), "")
    return {
        "name": row["agent_id"],
        "alive": row["alive"],
        "is_window": "group" in row,
        "project": _project(row),
        "seen_at": row["last_seen"],
        "focus": text(focus),
        "unread": unread,
    }


def item(row: BoardRow) -> Row:
    return {"title": row["work_id"], **row}


def change(row: ChangeRow, fields: Sequence[FieldChange] | None) -> Row:
    heading: Row = {name: row.get(name) for name in ("position", "at", "author", "type")}
    if "event" in row:  # a post by the operator, or by a script, has a source but no author
        author = row["author"] or text(ids.speaker_of(row["event"]))
        return heading | {"author": author, "detail": text(row["event"]["summary"]), "is_post": True}
    if fields is not None:
        return heading | {"fields": list(map(_field_change, fields))}
    rest = [f"{name}: {text(value)}" for name, value in row.items() if name not in heading]
    return heading | {"detail": "\n".join(rest)}


def _field_change(found: Mapping[str, Any]) -> Row:
    return {"field": text(found["field"])} | {
        side: document(found[side], LINE) or "null" for side in ("before", "after") if side in found
    }


def _state(found: Memory) -> str:
    retired = {"supersededBy": "superseded", "consolidatedInto": "consolidated", "withdrawn": "retired"}
    standing = "suppressed" if found["suppressed"] else "current"
    return next((state for field, state in retired.items() if field in found), standing)


def memory(found: Memory, max_length: int = LISTED) -> Row:
    return {
        "id": found["id"],
        "content": text(found["content"], max_length),
        "is_cut": len(found["content"]) > max_length,
        "state": _state(found),
        "successor": found.get("supersededBy") or found.get("consolidatedInto"),
        "is_weak": found.get("match") == "weak",
        "class": found["class"],
        "context": found["context"],
        "project": _project(found),
        "author": found["author"],
        "activation": found["activation"],
        "at": found["createdAt"] * 1000,
    }
