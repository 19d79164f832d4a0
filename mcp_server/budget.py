"""Keeps a reply within `max_bytes`, and says how to fetch whatever that leaves out."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pydantic_core import to_json

from acmi_bus.schemas.errors import Conflict, TooLarge
from acmi_bus.schemas.paging import Page, decode_cursor, encode_cursor
from acmi_bus.schemas.values import digest

Call = dict[str, Any]  # {"tool": name, "arguments": {...}}
Build = Callable[[list[Any]], dict[str, Any]]  # the reply that holds these rows

_ENVELOPE_BYTES = len(b'"ok":true,,"unread":100')
_CLIPPED_MARK = "…"
_SHORTEST_CLIP = 16
_DEEPEST_CLIP = 8  # each level measures all that is below it again, so deeper parts are whole or left out


def call(tool: str, **arguments: Any) -> Call:
    if None in arguments.values():
        arguments = {name: value for name, value in arguments.items() if value is not None}
    return {"tool": tool, "arguments": arguments}


def event_call(event: Mapping[str, Any]) -> Call:
    """Fetches the whole of an event that came with its `source_key`."""
    return call("acmi_get", key=event["source_key"], ts=event["ts"])


def merged_event_call(event: Mapping[str, Any]) -> Call:
    """The same for a row of a search. Only there is `timestamp` ours, rather than a field of the author's."""
    return call("acmi_get", key=event["source_key"], ts=event["timestamp"])


def _size(value: Any) -> int:
    return len(to_json(value))


def _refuse(max_bytes: int) -> TooLarge:
    return TooLarge(
        f"{max_bytes} is too small for even the outline of this reply; raise it", field="max_bytes"
    )


def clip(value: Any, room: int, depth: int = 0, size: int | None = None) -> Any:
    """As much of a value as fits: the start of a text or a list, an object's smaller fields."""
    if (size or _size(value)) <= room:
        return value
    if room < _SHORTEST_CLIP or depth > _DEEPEST_CLIP:
        return None
    if isinstance(value, str):
        length = room
        while length and (taken := _size(value[:length] + _CLIPPED_MARK)) > room:
            length = min(length - 1, length * room // taken)
        return value[:length] + _CLIPPED_MARK
    kept: Any
    room -= 2
    if isinstance(value, list):
        kept = value[: _count_that_fits(value, room)]
        return kept or [first for first in [clip(value[0], room, depth + 1)] if first is not None]
    if not isinstance(value, dict):
        return None
    kept = {}
    sizes = dict(zip(value, map(len, map(to_json, value.values())), strict=True))
    for name in sorted(value, key=sizes.__getitem__):
        member = clip(value[name], room - _size(name) - 2, depth + 1, sizes[name])
        if member is not None or (value[name] is None and _size(name) + 6 <= room):
            kept[name] = member
            room -= _size(name) + 2 + _size(member)
        if room < _SHORTEST_CLIP and member is None:
            break
    return {name: kept[name] for name in value if name in kept}


def _count_that_fits(rows: Sequence[Any], room: int) -> int:
    for count, row in enumerate(rows):
        room -= _size(row) + 1
        if room < 0:
            return count
    return len(rows)


def fit_rows(rows: list[Any], build: Build, fetch: Callable[[Any], Call], max_bytes: int) -> bytes:
    """The reply that `build` makes of as many rows as fit. A first row that is too large alone is clipped."""
    room = max_bytes - _ENVELOPE_BYTES
    if len(text := to_json(build(rows))) <= room:
        return text
    count = _count_that_fits(rows, room - (len(text) - _size(rows)))
    for kept in range(min(count, len(rows) - 1), 0, -1):
        if len(text := to_json(build(rows[:kept]))) <= room:
            return text
    if rows:
        note = {"truncated": {"first_row": fetch(rows[0])}}
        outline = _size(build(rows[:1]) | note) - _size(rows[0])
        clipped = clip(rows[0], room - outline)
        if clipped and len(text := to_json(build([clipped]) | note)) <= room:
            return text
    raise _refuse(max_bytes)


def fit_page(page: Page[Any], build: Build, fetch: Callable[[Any], Call], max_bytes: int) -> bytes:
    """`fit_rows`, with the `next_cursor` that continues after the rows kept."""

    def with_cursor(rows: list[Any]) -> dict[str, Any]:
        cursor = page.cursor_keeping(len(rows))
        return build(rows) | ({"next_cursor": cursor} if cursor else {})

    return fit_rows(page.rows, with_cursor, fetch, max_bytes)


class Section(NamedTuple):
    name: str
    value: Any
    fetch: Call
    incomplete: bool = False  # there is more even if all of `value` fits
    wrap: Callable[[Any], Any] = lambda kept: kept  # what the reply holds, given what was kept of `value`


def fit_sections(
    fixed: dict[str, Any], sections: Sequence[Section], max_bytes: int, *, urgent: int = 0
) -> bytes:
    """Small sections stay whole and large ones share the rest; the first `urgent` are served first."""
    reply, notes = fixed.copy(), {}
    for name, value, fetch, incomplete, wrap in sections:
        reply[name] = wrap(value)
        if incomplete:
            notes[name] = fetch
    if len(text := to_json(reply | {"truncated": notes} if notes else reply)) <= max_bytes - _ENVELOPE_BYTES:
        return text
    return _shortened(fixed, sections, max_bytes, urgent)


def _shortened(fixed: dict[str, Any], sections: Sequence[Section], max_bytes: int, urgent: int) -> bytes:
    def build(kept: Mapping[str, Any], notes: Mapping[str, Any]) -> bytes:
        reply = fixed | {section.name: section.wrap(kept[section.name]) for section in sections}
        return to_json(reply | {"truncated": notes} if notes else reply)

    def notes_for(kept: Mapping[str, Any]) -> dict[str, Any]:
        cut = [part for part in sections if part.incomplete or kept[part.name] is not part.value]
        return {part.name: part.fetch for part in cut}

    def listed(kept: Mapping[str, Any]) -> dict[str, Any]:
        return {"sections": list(notes_for(kept)), "hint": "repeat this call with a larger max_bytes"}

    room = max_bytes - _ENVELOPE_BYTES
    for explain in (notes_for, listed):
        share = room - len(build({section.name: _empty(section.value) for section in sections}, {}))
        # The notes need room too, and depend on what was cut; so shrink until they fit.
        while share > (room // 8 if explain is notes_for else -room):
            kept = _share(sections[:urgent], share * 3 // 4 if sections[urgent:] else share)
            kept |= _share(sections[urgent:], share - sum(map(_size, kept.values())))
            if len(text := build(kept, explain(kept))) <= room:
                return text
            share -= max(len(text) - room, room // 64)
    raise _refuse(max_bytes)


def _empty(value: Any) -> Any:
    return value if not value else [] if isinstance(value, list) else None


def _share(sections: Sequence[Section], room: int) -> dict[str, Any]:
    kept = {}
    by_size = sorted(sections, key=lambda section: _size(section.value))
    for index, section in enumerate(by_size):
        clipped = clip(section.value, room // (len(by_size) - index))
        kept[section.name] = clipped if clipped else _empty(section.value)
        room -= _size(kept[section.name])
    return kept


def fit_value(fixed: dict[str, Any], value: Any, cursor: str | None, max_bytes: int) -> bytes:
    """A value whole, or else its JSON text in parts, which the caller joins and parses."""
    room = max_bytes - _ENVELOPE_BYTES
    if not cursor and len(text := to_json(fixed | {"value": value})) <= room:
        return text
    whole = to_json(value).decode()
    version = digest(whole)[:8]
    start, read_version = decode_cursor(cursor, tuple[int, str]) if cursor else (0, version)
    if read_version != version or not 0 <= start < len(whole):
        raise Conflict("the value has changed since the first part; start again without it", field="cursor")
    length = room
    while length > 0:
        end = min(start + length, len(whole))
        part = {"value": whole[start:end], "partial": "join the parts' values, then parse as JSON"}
        if end < len(whole):
            part["next_cursor"] = encode_cursor((end, version))
        if len(text := to_json(fixed | part)) <= room:
            return text
        length = min(end - start - 1, (end - start) * room // len(text) - 8)
    raise _refuse(max_bytes)
