"""How far one consumer has come, and the events that it has parked."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple, TypedDict

from pydantic_core import from_json, to_json

from acmi_bus.bus.consumers import keys
from acmi_bus.bus.consumers.upkeep import even_if_full
from acmi_bus.bus.core import Engine, Mark
from acmi_bus.bus.core.listener import wake
from acmi_bus.bus.core.log import LOG_FUNCTIONS, mark_at
from acmi_bus.bus.redis import Argument, Script, reads
from acmi_bus.schemas.errors import Conflict, InvalidArgument, TooLarge, quoted

_LOAD = Script(__file__, "load.lua", LOG_FUNCTIONS)
_SAVE = Script(__file__, "save.lua", LOG_FUNCTIONS)
_CREATE = Script(__file__, "create.lua")
REPLACE = Script(__file__, "replace.lua")

MAX_CONSUMERS = 1_000
MAX_WEBHOOKS = 100  # and as many notifiers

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
    retry_at_s: float | None  # None: the consumer is disabled until the operator asks for a retry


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

    @property
    def is_disabled(self) -> bool:
        return self.failure is not None and self.failure.retry_at_s is None

    def failure_with(self, error: str, retry_at_s: float | None) -> Failure:
        """For a cause that is not the event's fault, and so uses up none of its attempts."""
        position, attempts = self.failure[:2] if self.failure else (0, 0)
        return Failure(position, attempts, error, retry_at_s)


class Progress:
    def __init__(self, engine: Engine, name: str) -> None:
        self.name = name
        self.wake_name = f"#{name}"
        self._engine = engine
        self._store = store = engine.store
        self._consumers = store.prefix + keys.CONSUMERS
        self._parked = store.prefix + keys.parked(name)
        self._retries = store.prefix + keys.retries(name)
        self._position = 0  # where it was last seen

    async def load(self) -> ConsumerState | None:
        log, positions = self._engine.log, [self._position]
        own = [log.key, self._consumers, self._parked, self._retries]
        while (
            type(reply := await self._store.call(*_LOAD(own + log.keys_for(positions), [self.name]))) is int
        ):
            positions.append(reply)
        if not reply:
            return None
        stored, lost, parked, retries = reply
        fields = from_json(stored)
        trail = [Mark(*mark) for mark in fields["trail"][lost:]]
        self._position = trail[0].position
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

    async def create(self, trail: list[Mark], destination: tuple[str, str, bytes] | None = None) -> None:
        """Leaves a consumer that exists as it is. `destination` is a hash, and a field to set with it."""
        arguments: list[Argument] = [self.name, _encode(trail), MAX_CONSUMERS]
        registry = destination[0] if destination else keys.WEBHOOKS
        if destination:
            arguments += (*destination[1:], MAX_WEBHOOKS)
        script = _CREATE([self._consumers, self._store.prefix + registry], arguments)
        if (refusal := await self._store.call(*script)) == b"taken":
            raise Conflict(f"{self.name!r} exists; remove it first, or choose another name", field="name")
        if refusal:
            kind = registry.removeprefix("acmi-bus:")
            limit = f"{MAX_WEBHOOKS} {kind}" if refusal == b"webhooks" else f"{MAX_CONSUMERS:,} consumers"
            raise TooLarge(f"there are {limit}, which is the limit; remove one first", field="name")

    async def reset(self, trail: list[Mark]) -> None:
        await self._store.call(*REPLACE([self._consumers], [self.name, _encode(trail)]))

    async def save(
        self, state: ConsumerState, mark: Mark, failure: Failure | None = None, park: Parked | None = None
    ) -> None:
        """Does nothing if another has moved the checkpoint, so load it again to go on."""
        updated, rests_on = _encode(_extended(state.trail, mark), failure), to_json([state.trail[0], mark])
        arguments: list[Argument] = [self.name, state.stored, updated, rests_on]
        if park:
            arguments += (park["position"], to_json(park))
        log, self._position = self._engine.log, mark.position
        script_keys = [log.key, self._consumers, self._parked, *log.keys_for([state.position, mark.position])]
        await self._store.call(*_SAVE(script_keys, arguments))

    async def is_running(self) -> bool:
        is_working = await self._store.fetch(reads.test("EXISTS", keys.lease(self.name)))
        return is_working or await self._engine.listener.is_present(keys.lease_name(self.name))

    async def parked(self) -> list[Parked]:
        notes = await self._store.fetch(reads.all_fields(keys.parked(self.name), from_json))
        return sorted(notes.values(), key=lambda note: note["position"])

    async def parked_at(self, position: int) -> Parked | None:
        return await self._store.fetch(reads.field(keys.parked(self.name), str(position), from_json))

    def parking_note(self, position: int, stamp: str, type: str, attempts: int, error: str) -> Parked:
        now_ms = self._engine.views.now_ms()
        return Parked(
            position=position, stamp=stamp, type=type, attempts=attempts, error=error, parked_at=now_ms
        )

    async def park(self, note: Parked) -> None:
        """An event that the checkpoint has passed already."""
        await self._store.call(*even_if_full("HSET", self._parked, note["position"], to_json(note)))

    async def unpark(self, positions: Sequence[int]) -> None:
        if positions:
            await self._store.pipeline(
                [("HDEL", self._parked, *positions), ("ZREM", self._retries, *positions)]
            )

    async def ask_retry(self, positions: Sequence[int]) -> None:
        if positions:
            await self._store.pipeline([even_if_full("ZADD", self._retries, at, at) for at in positions])

    async def keep_parked(self, note: Parked) -> None:
        at = note["position"]
        await self._store.pipeline(
            [REPLACE([self._parked], [at, to_json(note)]), ("ZREM", self._retries, at)]
        )

    async def forget(self) -> None:
        await self._store.pipeline(
            [("HDEL", self._consumers, self.name), ("UNLINK", self._parked, self._retries)]
        )

    async def wake(self, *others: str) -> None:
        await wake(self._store, self.wake_name, *others)


def _encode(trail: list[Mark], failure: Failure | None = None) -> bytes:
    return to_json({"trail": trail, "failure": failure})


def taken_back(stored: bytes, last: Mark) -> bytes:
    """A consumer's progress for a log that ends at `last`. If it was further on, it has had all of that."""
    fields = from_json(stored)
    trail = [Mark(*mark) for mark in fields["trail"]]
    if trail[0].position > last.position:
        trail = [last, *(mark for mark in trail if mark.position < last.position)]
    failure = Failure(*fields["failure"]) if fields["failure"] else None
    if failure and failure.position > last.position:  # one that is disabled stays so
        failure = failure._replace(position=0, attempts=0) if failure.retry_at_s is None else None
    return _encode(trail, failure)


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
