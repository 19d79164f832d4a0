"""Projections: pure functions from an event and the state before it to changes in the views."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

from acmi_bus.bus.core import keys
from acmi_bus.bus.core.draft import Draft, Known
from acmi_bus.bus.core.entry import UNREADABLE, Entry
from acmi_bus.bus.redis import Read, reads
from acmi_bus.schemas.catalog import EVENT_TYPES
from acmi_bus.schemas.errors import Unavailable
from acmi_bus.schemas.events import Event

VIEWS, FANOUT = GROUPS = ("views", "fanout")

Handler = Callable[[Draft, Entry], None]

_TYPE = attrgetter("type")
_NOT_THE_EVENTS_FAULT = (OSError, MemoryError, ImportError, SystemError)


class Projection:
    def __init__(self, load: Callable[[], object] | None = None) -> None:
        """For costly handlers: `load` imports what they need, so its failure is not blamed on an event."""
        self.load = load
        self.handlers: list[tuple[tuple[type[Event], ...], Handler]] = []

    def on(self, *events: type[Event]) -> Callable[[Handler], Handler]:
        """Handle these events and their subclasses; `Event` means all."""

        def register(handler: Handler) -> Handler:
            self.handlers.append((events, handler))
            return handler

        return register


class Checkpoint(NamedTuple):
    position: int
    stamp: str
    version: int
    generation: str  # changed by a rebuild or by forgetting, so that no commit prepared before can land

    def __bytes__(self) -> bytes:
        return f"{self.position} {self.stamp} {self.version} {self.generation}".encode()


@lru_cache(maxsize=64)
def parse_checkpoint(stored: bytes | None, version: int) -> Checkpoint:
    """A group that has never run stands at the start, at the current `version`."""
    if not stored:
        return Checkpoint(0, "", version, "0")
    position, stamp, stored_version, generation = stored.decode().split(" ")
    return Checkpoint(int(position), stamp, int(stored_version), generation)


def read_checkpoint(group: str, version: int = 0) -> Read[Checkpoint]:
    return reads.command(lambda stored: parse_checkpoint(stored, version), "HGET", keys.CHECKPOINTS, group)


@dataclass(eq=False)
class Group:
    """Projections that commit together. They see each event in the order listed, and share one state."""

    name: str
    version: int
    projections: Sequence[Projection]

    def __post_init__(self) -> None:
        handlers = [pair for projection in self.projections for pair in projection.handlers]
        self._handlers = {
            name: [handler for handled, handler in handlers if issubclass(event, handled)]
            for name, event in EVENT_TYPES.items()
        }
        self._handlers[UNREADABLE] = [_refuse_unreadable]
        self._loaders: dict[str, list[Callable[[], object]]] = {}
        for projection in self.projections:
            for name, event in EVENT_TYPES.items():
                if projection.load and any(issubclass(event, handled) for handled, _ in projection.handlers):
                    self._loaders.setdefault(name, []).append(projection.load)

    def is_costly(self, entries: Sequence[Entry]) -> bool:
        return not self._loaders.keys().isdisjoint(map(_TYPE, entries))

    def fold(self, entries: Sequence[Entry], known: Known) -> Draft:
        """The result is final only if its `missing` is empty. An event that a handler refuses is parked."""
        for event_type in self._loaders.keys() & map(_TYPE, entries):
            try:
                for load in self._loaders[event_type]:
                    load()
            except Exception as error:
                raise _interrupted(error) from error
        parked: dict[int, dict[str, str]] = {}
        while True:
            draft = Draft(known)
            for entry in entries:
                if entry.position in parked:
                    draft.put(keys.PARKED, f"{entry.position} {self.name}", parked[entry.position])
                    continue
                try:
                    for handler in self._handlers[entry.type]:
                        handler(draft, entry)
                except _NOT_THE_EVENTS_FAULT as error:
                    raise _interrupted(error) from error
                except Exception as error:
                    if not draft.missing:  # otherwise the state it lacked may be the cause
                        # Only the error's type: its text could quote content that is later deleted.
                        parked[entry.position] = {"type": entry.type, "error": type(error).__name__}
                        break
            else:
                return draft


def _interrupted(error: Exception) -> Unavailable:
    return Unavailable(f"this process could not update the views ({error!r}); nothing is lost, so try again")


def is_understood(entry: Entry) -> bool:
    event = EVENT_TYPES.get(entry.type)
    return entry.type == UNREADABLE or (event is not None and entry.version <= event.event_version)


def _refuse_unreadable(view: Draft, entry: Entry) -> None:
    raise ValueError("not an event")
