"""Fitting memories into a reply's `max_bytes`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pydantic_core import to_json

from acmi_bus.mcp_server.budget import Call, call, clip, fit_rows
from acmi_bus.schemas.limits import REPLY_BYTES
from acmi_bus.schemas.paging import Page, decode_cursor, encode_cursor
from acmi_bus.schemas.values import check_count

FIRST_PART = "start"

_FREE_FORM = ("content", "provenance", "metadata")
_OUTLINE_BYTES = 400
_ENVELOPE_BYTES = 32


def whole_memory(memory: Mapping[str, Any]) -> Call:
    return call("memory_get", memory_id=memory["id"], cursor=FIRST_PART)


def fits(reply: Mapping[str, Any], max_bytes: int) -> bool:
    return len(to_json(reply)) <= max_bytes - _ENVELOPE_BYTES


def shortened(memory: Mapping[str, Any], room: int = REPLY_BYTES) -> dict[str, Any]:
    """The memory, or if it is too large, its start and the call that fetches the whole."""
    if fits(memory, room):
        return dict(memory)
    kept = {**memory, "content": "", "provenance": {}, "metadata": {}, "truncated": whole_memory(memory)}
    room -= len(to_json(kept)) + _ENVELOPE_BYTES
    smallest_first = sorted(_FREE_FORM, key=lambda name: len(to_json(memory[name])))
    for sharing, field in zip((3, 2, 1), smallest_first, strict=True):
        kept[field] = clip(memory[field], room // sharing) or kept[field]
        room -= len(to_json(kept[field]))
    return kept


def page_of_names(names: Iterable[str], limit: int, cursor: str | None) -> Page[str]:
    """A page of names that are in order."""
    after, limit = decode_cursor(cursor, str) if cursor else "", check_count(limit, "limit")
    later = [name for name in names if name > after]
    return Page.of(later[:limit], len(later) > limit, lambda count: encode_cursor(later[count - 1]))


def fit_memories(
    memories: Sequence[Mapping[str, Any]], rest: Callable[[list[Any]], dict[str, Any]], max_bytes: int
) -> bytes:
    """`{items}` and what `rest` says of them. Large memories are shortened before any is left out."""

    def build(items: list[Any]) -> dict[str, Any]:
        reply = {"items": items, **rest(list(memories[: len(items)]))}  # a clipped item may lack any field
        if (left_out := len(memories) - len(items)) and "next_cursor" not in reply:
            reply["truncated"] = {"items": left_out, "hint": "repeat this call with a larger max_bytes"}
        return reply

    if len(text := to_json(build(list(memories)))) <= max_bytes - _ENVELOPE_BYTES:
        return text
    share = max(2 * _OUTLINE_BYTES, (max_bytes - 2 * _OUTLINE_BYTES) // max(1, min(len(memories), 10)))
    return fit_rows([shortened(memory, share) for memory in memories], build, whole_memory, max_bytes)
