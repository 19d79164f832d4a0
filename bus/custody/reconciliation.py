"""Compares the live views with a replay, and makes them equal, a page of a key at a time.

A key is a view if the replay has it, or if it is in a family that projections write. Under `acmi:`
other programs write too, so there only what is recognisably ours can be stale.
"""

import logging
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from acmi_bus.bus.core import Engine, Handle, Mark, keys, trimmed
from acmi_bus.bus.core.caller import Caller
from acmi_bus.bus.core.chunks import slices
from acmi_bus.bus.core.log import HEAD, LOG_FUNCTIONS
from acmi_bus.bus.core.progress import logged_progress
from acmi_bus.bus.core.projector import REBUILDING, UPGRADING
from acmi_bus.bus.custody.census import MIRROR_STATE
from acmi_bus.bus.custody.replay import Replay, catch_up, live_checkpoints
from acmi_bus.bus.custody.workspace import Workspace, fenced_script
from acmi_bus.bus.legacy.key_names import key_bytes, key_name, printable, scan
from acmi_bus.bus.legacy.sharing import Sharing
from acmi_bus.bus.overview.measures import COUNTS
from acmi_bus.bus.redis import Argument, Command, reads, together
from acmi_bus.schemas.errors import Conflict, Unavailable
from acmi_bus.schemas.events import MemberAdopted, ValueAdopted

logger = logging.getLogger(__name__)

_RECONCILE = fenced_script(__file__, "reconcile.lua", LOG_FUNCTIONS)
_FREEZE = fenced_script(__file__, "freeze.lua")
_THAW = fenced_script(__file__, "thaw.lua", LOG_FUNCTIONS)

_PENDING = "pending"  # in the scratch prefix: the keys to mend
_BOOKKEEPING = (keys.CHECKPOINTS, keys.FAMILIES, keys.ASIDE)
_FIRST_PAGE, _LATER_PAGE, _MEMBERS_PER_ROUND_TRIP = 32, 250, 4_000
_ROUND_TRIP_S = 0.025
_KEYS_AT_ONCE = 1_000
_MAX_DIFFERENCES = 1_000
_ROUNDS = 3
VIEWS_LOST = "the views are missing"
_LOG_LOST = "the log has lost events that the views still hold"


class Difference(NamedTuple):
    key: str
    problem: str  # "missing", "changed" or "stale"; for the checkpoints, a sentence


@dataclass(slots=True)
class Comparison:
    position: int = 0  # the views were compared here or later
    keys: int = 0
    differences: list[Difference] = field(default_factory=list)  # the first 1,000
    difference_count: int = 0
    foreign_keys: int = 0  # that hold something which the log does not; they are left as they are
    damaged: list[tuple[int, int]] = field(default_factory=list)  # the archive's, as first and last position

    def note(self, name: str, problem: str) -> None:
        self.difference_count += 1
        if len(self.differences) < _MAX_DIFFERENCES:
            self.differences.append(Difference(printable(name), problem))


@dataclass(slots=True)
class _KeyScan:
    name: str
    side: bytes = b"replayed"
    cursor: bytes = b"0"
    page: int = _FIRST_PAGE
    problem: str = ""
    foreign: bool = False


async def verify(space: Workspace, *, spare_shared: bool = False) -> Comparison:
    comparison = Comparison()
    if problem := await _checkpoint_problem(space):
        comparison.note(keys.CHECKPOINTS, problem)
    else:
        await _Reconciler(space, comparison, spare_shared).compare()
    comparison.differences.sort()
    return comparison


async def rebuild(space: Workspace, *, force: bool = False, spare_shared: bool = False) -> Comparison:
    """Returns what differed. Readers wait only while those keys are replaced.

    With `spare_shared`, what other programs have changed or removed under `acmi:` is not put back.
    """
    if not force and not await _log_has_all(space):
        advice = "import a backup into an empty tenant, or give this to accept the loss"
        raise Conflict(f"{_LOG_LOST}, so a rebuild would drop their last copy; {advice}", field="force")
    comparison = Comparison()
    if problem := await _checkpoint_problem(space):
        comparison.note(keys.CHECKPOINTS, problem)
        await _Reconciler(space, comparison, spare_shared).replace_all()
    else:
        for _ in range(_ROUNDS):
            # Events applied to a damaged view can spread the damage, so look again if any came.
            if await _Reconciler(space, comparison, spare_shared).repair():
                break
            await space.sweep()
        else:
            await _Reconciler(space, Comparison(), spare_shared).replace_all()
    comparison.position = await catch_up(space)
    comparison.differences.sort()
    return comparison


async def upgrade(engine: Engine) -> None:
    """Replace the bus's own views, if an earlier version wrote them. ACMI's keys are left as they are."""
    while await _is_outdated(unlocked := Workspace(engine, None)):
        if not await _log_has_all(unlocked):
            raise Unavailable(f"the views cannot be upgraded: {_LOG_LOST}; see `acmi-bus rebuild`")
        with suppress(Conflict):  # another process holds the lock, most likely for this same upgrade
            async with Workspace.open(engine, None) as space:
                if await _is_outdated(space):
                    await notice_earlier_adoption(engine)
                    logger.warning("upgrading the views from the log; this happens once")
                    with logged_progress("upgrading the views") as space.report:
                        await _Reconciler(space, Comparison(), spare_shared=True).replace_all(upgrading=True)


async def _is_outdated(space: Workspace) -> bool:
    found = zip(await live_checkpoints(space), space.engine.groups, strict=True)
    return any(REBUILDING != checkpoint.version < group.version for checkpoint, group in found)


async def notice_earlier_adoption(engine: Engine) -> None:
    """An earlier release did not note that other programs write here, but its log holds what they wrote."""
    adopted = reads.fields(COUNTS, [ValueAdopted.event_type, MemberAdopted.event_type], int)
    if not engine.settings.redis_url or not await _is_outdated(Workspace(engine, None)):
        return
    if any(await engine.store.fetch(adopted)):
        await Sharing(Handle(engine, Caller())).make_due()


async def _log_has_all(space: Workspace) -> bool:
    marks = [Mark(position, stamp) for position, stamp, _, _ in await live_checkpoints(space)]
    return any([await space.engine.log.holds(mark) for mark in marks])


async def _checkpoint_problem(space: Workspace) -> str | None:
    """Why the live views cannot be placed in the log, if they cannot."""
    engine, store = space.engine, space.store
    checkpoints = await live_checkpoints(space)
    for group, (position, stamp, version, _) in zip(engine.groups, checkpoints, strict=True):
        if version == REBUILDING:
            return "a rebuild was interrupted, or the checkpoint is damaged"
        if version < group.version:
            return f"an older acmi-bus wrote the {group.name!r} views"
        if not await engine.log.holds(Mark(position, stamp)):
            return f"the {group.name!r} views hold events that are not in the log"
    head, kept = await store.fetch(together(HEAD, reads.any_exist(keys.CHECKPOINTS, keys.HEADS)))
    # Every append writes the heads. If they are gone too, the views were lost rather than not yet begun.
    return VIEWS_LOST if head and not kept and not engine.views.owes_writes else None


class _Reconciler:
    """One replay of the log, which is compared with the live views or takes their place."""

    def __init__(self, space: Workspace, comparison: Comparison, spare_shared: bool = False) -> None:
        self._space = space
        self._spare_shared = spare_shared
        self._store = space.store
        self._comparison = comparison
        self._replay = Replay(space, sparing=spare_shared)
        self._known_equal: set[str] = set()  # views that need no comparing by their bytes
        self._members_per_trip = _LATER_PAGE
        self._groups = [group.name for group in space.engine.groups]
        live, scratch = space.store.prefix, self._replay.prefix
        self._pending = scratch + _PENDING
        self._places = [live + keys.CHECKPOINTS, scratch + keys.CHECKPOINTS, self._pending]

    async def compare(self) -> None:
        space, comparison = self._space, self._comparison
        comparison.position = await catch_up(space)
        comparison.keys = comparison.foreign_keys = 0
        self._known_equal = await self._replay.begin()
        async for names in self._view_names():
            for walk in await self._walk(names, "compare"):
                comparison.foreign_keys += walk.foreign
                spared = self._spare_shared and walk.name.startswith("acmi:") and walk.problem != "stale"
                if walk.problem and not spared and await self._mark_for_mending([walk.name]):
                    comparison.note(walk.name, walk.problem)
            comparison.keys += len(names)
            space.report("comparing", comparison.keys, 0)

    async def repair(self) -> bool:
        """True if the views are now certain to equal the replay."""
        await self.compare()
        if not await self._store.call("EXISTS", self._pending):
            return True
        await self._freeze()
        await self._mend()
        return max(self._replay.positions) == self._comparison.position

    async def replace_all(self, *, upgrading: bool = False) -> None:
        head = await self._space.engine.log.head()
        # Stop where the views stood, so that deletions past there still reach what others wrote.
        stood = [checkpoint.position or head for checkpoint in await live_checkpoints(self._space)]
        self._known_equal = await self._replay.begin(stood, keeps_sets=not upgrading)
        await self._freeze(UPGRADING if upgrading else REBUILDING)
        async for names in self._view_names():
            spares = upgrading or self._spare_shared
            if names := [name for name in names if not (spares and name.startswith("acmi:"))]:
                self._comparison.keys += await self._mark_for_mending(names)
        await self._mend()

    async def _freeze(self, version: int = REBUILDING) -> None:
        await self._replay.approach_live()
        await self._store.call(*self._space.script(_FREEZE, self._places[:1], [version, *self._groups]))
        await self._replay.approach_live()

    async def _mend(self) -> None:
        space, store = self._space, self._store
        total, done = await store.call("SCARD", self._pending), 0
        # The documents go last: until then they tell which strings are ours.
        last = await store.call("SISMEMBER", self._pending, keys.DOCUMENTS)
        while names := [
            name
            for name in map(key_name, await store.call("SRANDMEMBER", self._pending, _KEYS_AT_ONCE))
            if name != keys.DOCUMENTS
        ]:
            done += len(await self._walk(names, "mend"))
            space.report("mending", done, total)
        await self._walk([keys.DOCUMENTS] * last, "mend")
        if families := await store.call("SMEMBERS", self._replay.prefix + keys.FAMILIES):
            await store.call(*space.fenced("SADD", store.prefix + keys.FAMILIES, *families))
        versions = [part for group in space.engine.groups for part in (group.name, str(group.version))]
        thaw_keys = [*self._places, store.prefix + keys.HEADS, *space.engine.log.keys_for()]
        if not await store.call(*space.script(_THAW, thaw_keys, [secrets.token_hex(4), *versions])):
            raise Unavailable("Redis lost part of the rebuild, as in a failover; rebuild again")

    async def _mark_for_mending(self, names: Sequence[str]) -> int:
        parts = slices(list(map(key_bytes, names)), _KEYS_AT_ONCE)
        return sum(
            await self._store.pipeline([self._space.fenced("SADD", self._pending, *some) for some in parts])
        )

    async def _view_names(self) -> AsyncIterator[list[str]]:
        store, scratch = self._store, self._replay.prefix
        async for names in scan(store, scratch, "acmi*"):
            for some in slices(names, _KEYS_AT_ONCE):
                if views := [
                    name for name in some if name not in _BOOKKEEPING and name not in self._known_equal
                ]:
                    yield views
        listed = await store.call("SUNION", store.prefix + keys.FAMILIES, scratch + keys.FAMILIES)
        families = {*map(key_name, listed), trimmed.FAMILY}
        async for names in scan(store, store.prefix, "acmi*"):
            names = [name for name in names if _may_be_view(name, families)]
            replayed = await store.pipeline([("EXISTS", key_bytes(scratch + name)) for name in names])
            if extra := [name for name, seen in zip(names, replayed, strict=True) if not seen]:
                yield extra

    async def _walk(self, names: Sequence[str], mode: str) -> list[_KeyScan]:
        walks = list(map(_KeyScan, names))
        waiting = deque(walks)
        while waiting:
            batch, room = [], self._members_per_trip
            while waiting and room > 0:
                batch.append(waiting.popleft())
                room -= batch[-1].page
            for walk, reply in zip(batch, await self._pages(batch, mode), strict=True):
                problem, others, walk.side, walk.cursor = reply
                if problem != b"moved":
                    walk.problem, walk.page = walk.problem or problem.decode(), _LATER_PAGE
                    walk.foreign |= others > 0
                if walk.side:
                    waiting.append(walk)
        return walks

    async def _pages(self, walks: Sequence[_KeyScan], mode: str) -> list[Any]:
        commands = [self._page(walk, mode) for walk in walks]
        started_s = time.monotonic()
        replies = await self._store.pipeline(commands)
        # Other clients wait behind a round trip, and its values may be of any size.
        if time.monotonic() - started_s > _ROUND_TRIP_S:
            self._members_per_trip = max(self._members_per_trip // 2, _FIRST_PAGE)
        else:
            self._members_per_trip = min(self._members_per_trip + _LATER_PAGE, _MEMBERS_PER_ROUND_TRIP)
        if moved := [index for index, reply in enumerate(replies) if reply[0] == b"moved"]:
            async with self._replay.level_with_live():
                again = await self._store.pipeline([commands[index] for index in moved])
            for index, reply in zip(moved, again, strict=True):
                replies[index] = reply
            if again[0][0] == b"moved":
                await self._check_still_comparable()
        return replies

    async def _check_still_comparable(self) -> None:
        live = [checkpoint.position for checkpoint in await live_checkpoints(self._space)]
        if await _checkpoint_problem(self._space) or any(map(int.__lt__, live, self._replay.positions)):
            raise Unavailable("the views went back while they were compared, as in a failover; run it again")

    def _page(self, walk: _KeyScan, mode: str) -> Command:
        live, scratch, name = self._store.prefix, self._replay.prefix, key_bytes(walk.name)
        compared = [live.encode() + name, scratch.encode() + name]
        script_keys: list[Argument] = [*self._places, live + keys.ASIDE, live + keys.DOCUMENTS, *compared]
        arguments: list[Argument] = [name, mode, walk.side, walk.cursor, walk.page, *self._groups]
        return self._space.script(_RECONCILE, script_keys, arguments)


def _may_be_view(name: str, families: set[str]) -> bool:
    if name.startswith("acmi:"):
        return not name.startswith(MIRROR_STATE)
    return keys.family(name) in families or name in (keys.DOCUMENTS, keys.PARKED, keys.OVERFLOW)
