"""Which of the log's events a consumer wants."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

from acmi_bus.bus.consumers.delivery import Batch, CaughtUp
from acmi_bus.bus.core import Capability, Entries, Entry, Handle, Part
from acmi_bus.bus.core.entry import UNREADABLE
from acmi_bus.bus.core.listener import ANYTHING
from acmi_bus.schemas import ids
from acmi_bus.schemas.catalog import EVENT_TYPES
from acmi_bus.schemas.errors import InvalidArgument, quoted

Patterns = str | Iterable[str] | None


def key_of(entry: Entry) -> str:
    """The key that an event writes or deletes; empty if it has none."""
    return str(entry.data.get("key") or entry.data.get("target") or "")


class Selection(Capability):
    _entries = Part(Entries)

    def __init__(self, handle: Handle, types: Patterns, entities: Patterns) -> None:
        super().__init__(handle)
        self._types = None if types is None else _event_types(_listed(types, "types"))
        self._entities = None if entities is None else _entity_pattern(_listed(entities, "entities"))
        self._wants_key = lru_cache(maxsize=4096)(self._names_entity)

    async def read(self, after: int, count: int) -> Batch | CaughtUp:
        entries = (await self._engine.log.tail(after, count)).entries()
        if not entries:
            return CaughtUp([ANYTHING])
        if (types := self._types) is None:
            wanted = [entry for entry in entries if entry.type != UNREADABLE]
        else:
            wanted = [entry for entry in entries if entry.type in types]
        if self._entities is not None:
            wanted = [entry for entry in wanted if self._wants_key(key_of(entry))]
        return Batch(await self._entries.undeleted(wanted), entries[-1].mark)

    def _names_entity(self, key: str) -> bool:
        entity, _ = ids.split_key(key)
        return bool(entity and self._entities and self._entities.fullmatch(entity))


def _listed(patterns: str | Iterable[str], field: str) -> list[str]:
    listed = [ids.label(each, field) for each in ([patterns] if isinstance(patterns, str) else patterns)]
    if not listed:
        raise InvalidArgument("is empty, so nothing would match; leave it out to get everything", field=field)
    return listed


def _event_types(patterns: Sequence[str]) -> set[str]:
    types: set[str] = set()
    for pattern in patterns:
        if not (matched := {name for name in EVENT_TYPES if fnmatchcase(name, pattern)}):
            raise InvalidArgument(
                f"{quoted(pattern)} matches no event; there are {', '.join(sorted(EVENT_TYPES))}",
                field="types",
            )
        types |= matched
    return types


def _entity_pattern(patterns: Sequence[str]) -> re.Pattern[str]:
    names = [ids.entity(pattern, "entities") for pattern in patterns]
    return re.compile("|".join(".*".join(map(re.escape, name.split("*"))) for name in names))
