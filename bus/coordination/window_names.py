"""Which names are windows', and which of those windows are open.

A name keeps its group and project for good, so that is in the log. Being open is a lease outside it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from pydantic_core import from_json

from acmi_bus.bus.core import Draft, Entry, Projection, keys
from acmi_bus.bus.redis import Read, Scored, Store, reads, together
from acmi_bus.schemas.coordination import WindowOpened

OPEN = keys.lease("windows")  # sorted set: name, lease and Seat, between tabs -> expiry
WINDOW_LEASES = reads.scored(OPEN, 0, -1)
_SEATS = "acmi-bus:windows"  # hash: name -> Seat
COLLECTED = "acmi-bus:windows:collected"  # hash: group, or group and project -> position

window_names = Projection()


class Seat(NamedTuple):
    """The group and project of a window's name. Every window that is given the name has these."""

    group: str
    project: str | None


@window_names.on(WindowOpened)
def _open(view: Draft, entry: Entry) -> None:
    seat = Seat(entry.data["group"], entry.data.get("project"))
    view.put(_SEATS, entry.data["agent"], seat)
    for field in _collected_fields(seat):
        view.put(COLLECTED, field, max(entry.data["collected"], view.get(COLLECTED, field, 0)))


def _collected_fields(seat: Seat) -> list[str]:
    return [seat.group, f"{seat.group}\t{seat.project or ''}"]


def collected(seat: Seat) -> Read[list[int | None]]:
    """How far any window of the group has collected its waiting mail, and how far one of this project has."""
    return reads.fields(COLLECTED, _collected_fields(seat), int)


def seats_of(names: Sequence[str]) -> Read[list[Seat | None]]:
    """None for an agent that is no window."""
    return reads.fields(_SEATS, names, _seat)


def without_windows(key: str, *span: str | float) -> Read[list[str]]:
    """The agents in a range of a sorted set, but for those whose names are windows'."""
    names = reads.command(lambda _: None, "ZRANGE", key, *span)  # the look-up gives them again
    return reads.looked_up(names, _SEATS, bool).then(
        lambda found: [name for name, is_window in found[1].items() if not is_window]
    )


def _seat(stored: bytes) -> Seat:
    return Seat(*from_json(stored))


async def open_windows(store: Store) -> dict[str, Seat]:
    return windows_in(*await store.fetch(together(WINDOW_LEASES, reads.CLOCK_MS)))


def windows_in(leases: Sequence[Scored], now_ms: int) -> dict[str, Seat]:
    live = sorted(member.split(b"\t", 2) for member, until in leases if until > now_ms)
    return {name.decode(): _seat(seat) for name, _, seat in live}
