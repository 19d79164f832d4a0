"""Moves groups of projections along the log. Any number of processes may do so at once."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

from pydantic_core import to_json

from acmi_bus.bus.core import keys
from acmi_bus.bus.core.commit import DONE, HELD, Commit
from acmi_bus.bus.core.draft import Draft, Known, Present
from acmi_bus.bus.core.entry import Entry
from acmi_bus.bus.core.log import BATCH_ENTRIES, Log, Tail
from acmi_bus.bus.core.projection import FANOUT, Checkpoint, Group, is_understood, parse_checkpoint
from acmi_bus.bus.core.turns import Turns
from acmi_bus.bus.redis import Command, Store
from acmi_bus.schemas import limits
from acmi_bus.schemas.errors import Unavailable, UpgradeRequired

REBUILDING = 0  # the version in a checkpoint while a rebuild replaces views
UPGRADING = -1  # the same during an upgrade, so that the next process resumes one that was cut short
_REBUILD_POLL_S = 0.02

_HELD_POLL_S = 0.005
_YIELDS_TO_SEND = 3  # turns of the event loop that let a commit leave before the next fold holds the loop
_INLINE_BYTES = 50_000
_REMEMBERED_FIELDS = 2_000
_REMEMBERED_BYTES = 4 * limits.MIB


class Reached(NamedTuple):
    position: int  # every group is known to have reached it
    at_head: bool  # the log was seen to end there


class _Batch(NamedTuple):
    through: int
    commit: Commit
    checkpoints: list[Checkpoint]  # of every group, once it has landed
    families: set[str]  # that the store is then known to list
    commands: Sequence[Command] = ()


class _Remembered(NamedTuple):
    """State as of a checkpoint. All processes fold events alike, so it does not matter who committed."""

    checkpoint: bytes
    known: Known
    present: Present


class Rebuilding(Unavailable):
    """Worth waiting for: a rebuild takes the views away only briefly."""


class Outdated(Unavailable):
    """The views are an earlier version's. `Views` upgrades them, after a read or a write."""


@lru_cache(maxsize=16)
def current_checkpoint(group: Group, stored: bytes | None) -> Checkpoint:
    checkpoint = parse_checkpoint(stored, group.version)
    if checkpoint.version > group.version:
        raise UpgradeRequired(f"a newer acmi-bus wrote the {group.name!r} views; upgrade this one")
    if checkpoint.version == REBUILDING:
        raise Rebuilding(
            "the views are being rebuilt; try again, or run `acmi-bus rebuild` if that was interrupted"
        )
    if checkpoint.version < group.version:
        raise Outdated("the views are being upgraded to this version of acmi-bus; try again")
    return checkpoint


def wake_channel(store: Store, prefix: str) -> str:
    # Channels ignore the database number, so the name carries it.
    return f"{prefix}acmi-bus:wake:{store.topology.database}"


def _size(known: Known) -> int:
    return sum(map(len, filter(None, known.values())))


async def _fold_once(group: Group, entries: list[Entry], known: Known) -> Draft:
    """Indexing a megabyte of text takes seconds, so that is done on a thread while other calls go on."""
    if group.is_costly(entries) and _size(known) + len(to_json([e.data for e in entries])) > _INLINE_BYTES:
        return await asyncio.to_thread(group.fold, entries, known)
    return group.fold(entries, known)


class Projector:
    def __init__(self, store: Store, log: Log, groups: Sequence[Group], prefix: str) -> None:
        """`prefix` is where the views go: the tenant's own, or a scratch one for a replay."""
        self.turns = Turns(store, prefix, [group.name for group in groups])
        self._store = store
        self._log = log
        self._groups = groups
        self._names = [group.name for group in groups]
        self._prefix = prefix
        self._checkpoints = prefix + keys.CHECKPOINTS
        self._families: set[str] = set()  # that the store lists, as of our last commit
        self._committed: Sequence[bytes | None] = ()  # the checkpoints that it left
        self._channel = wake_channel(store, prefix)
        self._remembered: dict[str, _Remembered] = {}
        self.last_seen: Sequence[bytes | None] = ()  # the checkpoints; a guess, which a commit checks
        self.sending_through = 0  # the position of a commit that is on its way

    async def advance(self, target: int = 2**53, news: Tail | None = None) -> Reached:
        """Apply one batch to each group that lacks it, unless others bring them to `target` first.

        `news` is the end of the log, if the caller has read it since our last call.
        """
        if not (in_turn := self.turns.contended):
            if (reached := await self._advance_from_memory(target, news)) is not None:
                return reached
        elif (position := await self.turns.wait(target)) is not None:
            return Reached(position, at_head=False)
        tail, checkpoints = await self._next_batch(BATCH_ENTRIES)
        self.last_seen = tail.checkpoints
        if tail.head - tail.after > BATCH_ENTRIES:
            self.turns.expect_rivals()
        batch = await self._prepare(tail, checkpoints)
        if await self._send(batch, [self.turns.end()] if in_turn else []) and batch:
            return Reached(batch.through, batch.through >= tail.head)
        if tail.fields:
            self.turns.expect_rivals()
        return Reached(tail.after, tail.after >= tail.head)

    async def _advance_from_memory(self, target: int, news: Tail | None) -> Reached | None:
        """With events that this process has at hand, if they are the next ones. None if that did not work."""
        recent = self._log.recent
        if news is None and not recent.after < target <= recent.last:
            return None
        if news is None and not recent.after <= self._lowest(self.last_seen) < target:
            self.last_seen = await self._store.call("HMGET", self._checkpoints, *self._names)
            recent = self._log.recent
            if (lowest := self._lowest(self.last_seen)) >= target:
                return Reached(lowest, at_head=False)
        stored = list(self.last_seen)
        lowest = self._lowest(stored)
        fields = recent.following(lowest) if news is None else news.fields if news.after == lowest else []
        if not fields:
            return None
        tail = Tail(lowest + len(fields) // 3, stored, fields, lowest)
        batch = await self._prepare(tail, list(map(current_checkpoint, self._groups, stored)))
        return (
            Reached(batch.through, batch.through >= tail.head) if batch and await self._send(batch) else None
        )

    def _lowest(self, stored: Sequence[bytes | None]) -> int:
        """-1 unless every group has a checkpoint that can be built on."""
        try:
            checkpoints = map(current_checkpoint, self._groups, stored)
            return min(checkpoints).position if stored and all(stored) else -1
        except Rebuilding:
            return -1

    async def advance_to(self, target: int, start: int = 0) -> AsyncIterator[int]:
        """Go from `start` to exactly `target`, or the head if that is nearer, yielding positions reached.

        Each batch is folded while Redis commits the one before and reads the one after.
        """
        position = start
        while position < target:
            tail, checkpoints = await self._next_batch(min(BATCH_ENTRIES, target - position))
            position, target = tail.after, min(target, tail.head)
            batch = await self._prepare(tail, checkpoints) if position < target else None
            following = await self._read_on(batch.through if batch else target, target)
            while batch:
                moved = batch.checkpoints
                read_to = following.after + len(following.fields) // 3 if following else target
                in_flight = asyncio.gather(self._send(batch), self._read_on(read_to, target))
                try:
                    for _ in range(_YIELDS_TO_SEND):
                        await asyncio.sleep(0)
                    next_batch = None
                    if following and following.after == batch.through:  # else a too-new event ended it
                        ahead = following._replace(checkpoints=list(map(bytes, moved)))
                        next_batch = await self._prepare(ahead, moved, in_flight)
                finally:
                    committed, following = await in_flight
                if not committed:
                    break
                position, batch = batch.through, next_batch
                yield position
        yield position

    async def wait_for_rebuild(self) -> None:
        await self._next_batch(0)

    async def _read_on(self, after: int, target: int) -> Tail | None:
        return await self._log.tail(after, min(BATCH_ENTRIES, target - after)) if after < target else None

    async def _prepare(
        self, tail: Tail, checkpoints: Sequence[Checkpoint], in_flight: Awaitable[object] | None = None
    ) -> _Batch | None:
        """None if there is nothing to do, or another process has got there first."""
        read = tail.entries()
        entries = list(takewhile(is_understood, read))
        if not entries:
            if read:
                raise UpgradeRequired(
                    f"the log holds {read[0].type!r} version {read[0].version} at position "
                    f"{read[0].position}, from a newer acmi-bus; upgrade this one"
                )
            return None
        while batch := await self._batch(entries, tail, checkpoints, in_flight):
            if commands := batch.commit.commands(at_any_size=len(entries) == 1):
                return batch._replace(commands=commands)
            entries = entries[: len(entries) // 2]
        return None

    async def _batch(
        self,
        entries: list[Entry],
        tail: Tail,
        checkpoints: Sequence[Checkpoint],
        in_flight: Awaitable[object] | None,
    ) -> _Batch | None:
        last = entries[-1]
        commit = Commit(self._log, self._prefix, self._channel, last)
        # Checkpoints that we did not leave may follow a flush or a failover, which can have lost the list.
        listed = self._families if list(tail.checkpoints) == self._committed else set()
        batch = _Batch(last.position, commit, [], set(listed))
        for group, stored, checkpoint in zip(self._groups, tail.checkpoints, checkpoints, strict=True):
            if checkpoint.position < last.position:
                unseen = entries[checkpoint.position - tail.after :]
                state = self._remembered.pop(group.name, None)
                _, known, present = state if state and state.checkpoint == stored else (b"", {}, {})
                if (draft := await self._fold(group, stored, unseen, known, in_flight)) is None:
                    return None
                checkpoint = Checkpoint(last.position, last.stamp, checkpoint.version, checkpoint.generation)
                batch.families.update(draft.families)
                draft.omit_present(present)
                commit.add(group.name, stored, moved := bytes(checkpoint), unseen, draft)
                if group.name == FANOUT:
                    commit.wake_with_position()
                known = draft.known_after_commit()
                if len(known) <= _REMEMBERED_FIELDS and _size(known) <= _REMEMBERED_BYTES:
                    self._remembered[group.name] = _Remembered(moved, known, present)
            batch.checkpoints.append(checkpoint)
        commit.list_families(batch.families - listed)
        return batch

    async def _send(self, batch: _Batch | None, afterwards: Sequence[Command] = ()) -> bool:
        if batch is None:
            if afterwards:
                await self._store.pipeline(afterwards)
            return False
        *stages, commit = batch.commands
        for stage in stages:
            await self._store.call(*stage)
        self.last_seen, self.sending_through = (), batch.through
        try:
            outcome = (await self._store.pipeline([commit, *afterwards]))[0]
        finally:
            self.sending_through = 0
        if outcome == HELD:
            await asyncio.sleep(_HELD_POLL_S)
        if outcome == DONE:
            self._families = batch.families
            self.last_seen = self._committed = list(map(bytes, batch.checkpoints))
        return bool(outcome == DONE)

    async def _next_batch(self, count: int) -> tuple[Tail, list[Checkpoint]]:
        deadline_s = time.monotonic() + self._store.timeout_s
        while True:
            tail = await self._log.tail(count=count, checkpoints=self._checkpoints, groups=self._names)
            try:
                return tail, list(map(current_checkpoint, self._groups, tail.checkpoints))
            except Rebuilding:
                if time.monotonic() > deadline_s:
                    raise
                await asyncio.sleep(_REBUILD_POLL_S)

    async def _fold(
        self,
        group: Group,
        stored: bytes | None,
        entries: list[Entry],
        known: Known,
        in_flight: Awaitable[object] | None,
    ) -> Draft | None:
        """None if the state that it needs is no longer that of the `stored` checkpoint."""
        while (draft := await _fold_once(group, entries, known)).missing:
            if in_flight is not None:
                await in_flight
            wanted: dict[str, list[str]] = {}
            for key, field in draft.missing:
                wanted.setdefault(key, []).append(field)
            reads = [("HMGET", self._prefix + key, *fields) for key, fields in wanted.items()]
            checkpoint = ("HGET", self._checkpoints, group.name)
            before, *replies, after = await self._store.pipeline([checkpoint, *reads, checkpoint])
            if before != stored or after != stored:
                return None
            for (key, fields), values in zip(wanted.items(), replies, strict=True):
                known.update(((key, field), value) for field, value in zip(fields, values, strict=True))
        return draft
