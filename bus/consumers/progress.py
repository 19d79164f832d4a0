"""How far one consumer has come, and the events that it has parked."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

from pydantic_core import from_json, to_json
from typing_extensions import TypedDict

from acmi_bus.bus.consumers import keys
from acmi_bus.bus.core import Engine, Mark
from acmi_bus.bus.core.log import LOG_FUNCTIONS, mark_at
from acmi_bus.bus.core.projector import wake_channel
from acmi_bus.bus.redis import Script, reads
from acmi_bus.schemas.errors import InvalidArgument, Unavailable, quoted

_LOAD = Script(__file__, "load.lua", LOG_FUNCTIONS)
_SAVE = Script(__file__, "save.lua", LOG_FUNCTIONS)
_RETRY = Script(__file__, "retry.lua")

Start = Literal["beginning", "now"] | int  # a number is the last position to pass over

_BEGINNING = Mark(0, "")
_TRAIL_SPACING = 4


class Parked(TypedDict):
    position: int
    stamp: str
    type: str
    attempts: int
    error: str  # its kind, never its text, which could quote content that is later deleted
    parked_at: int


class Failure(NamedTuple):
    """Of the event that the consumer is held up at."""

    position: int
    attempts: int
    error: str
    retry_at_s: float


@dataclass(slots=True)
class ConsumerState:
    stored: bytes
    # The checkpoint, then ever sparser earlier marks. When a failover or a restore takes the log's
    # tail, the newest mark that remains is a place to go on from that skips nothing.
    trail: list[Mark]
    failure: Failure | None
    parked: int
    retry: int | None  # a parked position that the operator wants delivered again

    @property
    def position(self) -> int:
        return self.trail[0].position


class Progress:
    def __init__(self, engine: Engine, name: str) -> None:
        self.name = name
        self.wake_name = f"#{name}"
        self._engine = engine
        self._store = store = engine.store
        self._consumers = store.prefix + keys.CONSUMERS
        self._parked = store.prefix + keys.parked(name)
        self._retries = store.prefix + keys.retries(name)

    async def load(self) -> ConsumerState | None:
        read_keys = [self._engine.log.key, self._consumers, self._parked, self._retries]
        if not (reply := await self._store.call(*_LOAD(read_keys, [self.name]))):
            return None
        stored, lost, parked, retries = reply
        fields = from_json(stored)
        trail = [Mark(*mark) for mark in fields["trail"][lost:]]
        failure = Failure(*fields["failure"]) if fields["failure"] and not lost else None
        return ConsumerState(stored, trail, failure, parked, int(retries[0]) if retries else None)

    async def trail_at(self, start: Start) -> list[Mark]:
        head = await self._engine.log.head()
        position = 0 if start == "beginning" else head if start == "now" else start
        if type(position) is not int or not 0 <= position <= head:
            raise InvalidArgument(
                f"use 'beginning', 'now' or a position from 0 to {head}, not {quoted(start)}", field="start"
            )
        distances = [0, *(_TRAIL_SPACING**power for power in range(position.bit_length()))]
        positions = [position - distance for distance in distances if distance < position]
        return [*filter(None, await self._store.fetch(reads.each(map(mark_at, positions)))), _BEGINNING]

    async def place(self, trail: list[Mark], *, replace: bool) -> None:
        await self._save(b"*" if replace else b"", trail, None, [])

    async def save(
        self, state: ConsumerState, mark: Mark, failure: Failure | None = None, park: Parked | None = None
    ) -> None:
        """Does nothing if another has moved the checkpoint, so load it again to go on."""
        trail = _extended(state.trail, mark)
        await self._save(state.stored, trail, failure, [state.trail[0], mark], park)

    async def _save(
        self,
        expected: bytes,
        trail: list[Mark],
        failure: Failure | None,
        rests_on: list[Mark],
        park: Parked | None = None,
    ) -> None:
        arguments = (self.name, expected, to_json({"trail": trail, "failure": failure}), to_json(rests_on))
        parking = (park["position"], to_json(park)) if park else ()
        await self._store.call(
            *_SAVE([self._engine.log.key, self._consumers, self._parked], (*arguments, *parking))
        )

    async def parked(self) -> list[Parked]:
        notes = reads.pairs(await self._store.call("HGETALL", self._parked))
        return sorted((from_json(note) for _, note in notes), key=lambda note: note["position"])

    async def parked_at(self, position: int) -> Parked | None:
        note = await self._store.call("HGET", self._parked, position)
        return from_json(note) if note else None

    async def park(self, note: Parked) -> None:
        """An event that the checkpoint has passed already."""
        await self._store.call("HSET", self._parked, note["position"], to_json(note))

    async def unpark(self, positions: Sequence[int]) -> None:
        if positions:
            await self._store.pipeline(
                [("HDEL", self._parked, *positions), ("ZREM", self._retries, *positions)]
            )

    async def ask_retry(self, positions: Sequence[int]) -> None:
        await self._store.call(*_RETRY([self._parked, self._retries], ["ask", *positions]))

    async def keep_parked(self, note: Parked) -> None:
        script = _RETRY([self._parked, self._retries], ["failed", note["position"], to_json(note)])
        await self._store.call(*script)

    async def forget(self) -> None:
        await self._store.pipeline(
            [("HDEL", self._consumers, self.name), ("UNLINK", self._parked, self._retries)]
        )

    async def wake(self, *others: str) -> None:
        channel = wake_channel(self._store, self._store.prefix)
        with suppress(Unavailable):  # only a hint, and an ACL may forbid it
            await self._store.call("PUBLISH", channel, "\n".join((self.wake_name, *others)))


def _extended(trail: list[Mark], mark: Mark) -> list[Mark]:
    """Keeps the gaps between marks in proportion to their distance from the newest."""
    if mark == trail[0]:
        return trail
    kept = [mark]
    for candidate, older in pairwise(trail):
        if mark.position - older.position > _TRAIL_SPACING * (mark.position - kept[-1].position):
            kept.append(candidate)
    return [*kept, _BEGINNING]


def check_name(name: str) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name):
        raise InvalidArgument(
            f"use 1 to 64 of A-Z a-z 0-9 _ . - and begin with a letter or digit, not {quoted(name)}",
            field="name",
        )
    return name
