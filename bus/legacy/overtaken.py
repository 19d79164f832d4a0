"""Our writes to a document, when a script wrote its key before they could reach it."""

from typing import Any

from acmi_bus.bus.legacy import foreign
from acmi_bus.schemas import ids
from acmi_bus.schemas.events import DocumentWritten, ProfileWritten, RollupWritten, SignalsWritten

_EVENTS: dict[Any, type[DocumentWritten]] = {
    "profile": ProfileWritten,
    "signals": SignalsWritten,
    None: ProfileWritten,  # a registry entry
}


def write_type_of(key: str) -> type[DocumentWritten]:
    return _EVENTS.get(ids.split_key(key)[1], RollupWritten)


def written_again(key: str, before: bytes, ours: bytes, theirs: bytes) -> list[DocumentWritten]:
    """What took the document from `before` to `ours`, as a write that follows `theirs`."""
    kind = write_type_of(key)
    old, new, other = map(foreign.json_or_text, (before, ours, theirs))
    if kind is RollupWritten or not isinstance(new, dict) or not isinstance(other, dict):
        return [kind(key=key, value=new)]
    old = old if isinstance(old, dict) else {}
    changed = {name: value for name, value in new.items() if name not in old or old[name] != value}
    unset = [name for name in old if name not in new]
    return [kind(key=key, value=changed, mode="merge", unset=unset or None)] if changed or unset else []
