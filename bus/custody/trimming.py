"""Takes old members out of timelines and spawns, and notes them in each set's index instead.

Each step moves a few hundred members at once and leaves every read as it was, so the work can stop anywhere.
"""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import NamedTuple

from pydantic_core import to_json

from acmi_bus.bus.core import Engine, Entries, Entry, Handle, keys
from acmi_bus.bus.core.archive import Damaged
from acmi_bus.bus.core.caller import Caller
from acmi_bus.bus.core.chunks import slices
from acmi_bus.bus.core.trimmed import KEPT, Decoded, Index, IndexDamaged, index_key, summary_of, until_still
from acmi_bus.bus.core.trimmed_format import IndexRow, tag_of
from acmi_bus.bus.custody.index_edits import RankFinder, with_rows
from acmi_bus.bus.custody.workspace import OnProgress, Workspace, fenced_script
from acmi_bus.bus.legacy import foreign, members
from acmi_bus.bus.legacy.adoption import digests_key, member_digest
from acmi_bus.bus.legacy.key_names import is_timeline, key_name
from acmi_bus.bus.redis import Argument, Script, Store, reads
from acmi_bus.bus.state.sorted_sets import member_of
from acmi_bus.bus.state.timelines import dated_key
from acmi_bus.schemas import limits
from acmi_bus.schemas.errors import Unavailable

_OLDEST = Script(__file__, "oldest.lua")
_TRIM = fenced_script(__file__, "trim.lua")

_MEMBERS_PER_STEP = 400
_LARGEST_MEMBER = 2 * limits.MIB  # a larger one, which only another program can write, stays in its set
_KEYS_PER_ROUND_TRIP = 250
_ATTEMPTS = 20
_TURN_S, _PAUSE_S = 1.0, 0.5  # the pause leaves Redis to writers, and the lock to a job that waits for it


class Candidate(NamedTuple):
    member: bytes
    score: str  # as Redis writes it
    position: int  # 0 if the views know of no event that made it
    adopted: str  # its digest, if it was
    is_recent: bool  # among the newest, which a set keeps


class Trimmer:
    """Moves whichever members `choose` gives. This one trusts the views; `under` is where they are."""

    def __init__(self, space: Workspace, through: int, under: str = "") -> None:
        self.through = through
        self.moved = 0
        self._dated: dict[int, str] | None = None  # of the set at hand: the digest at each position
        self._kept = KEPT  # each step checks that this many newer members remain
        self._space = space
        self._store = space.store
        self._under = under
        self._prefix = space.store.prefix + under
        self._decoded = Decoded()
        self._passed: dict[str, int] = defaultdict(int)  # how many of each set's oldest members stay

    async def choose(self, key: str, candidates: Sequence[Candidate]) -> list[Candidate]:
        return [one for one in candidates if one.position <= self.through and not one.is_recent]

    async def sets(self, *, small_too: bool = False) -> AsyncIterator[str]:
        async for found in self._store.scan(
            ("SSCAN", self._prefix + keys.OWNED), "COUNT", _KEYS_PER_ROUND_TRIP
        ):
            names = list(filter(is_timeline, map(key_name, found)))
            for some in slices(names, _KEYS_PER_ROUND_TRIP):
                sizes = await self._store.pipeline(
                    [_OLDEST([self._prefix + name], [0, 0, 0]) for name in some]
                )
                for name, (size,) in zip(some, sizes, strict=True):
                    if size > (0 if small_too else KEPT):
                        yield name

    def start_again(self, key: str | None = None) -> None:
        """With one set, or all. Otherwise `trim` goes on from where it last left each."""
        for name in [key] if key else self._passed:
            self._passed[name] = 0

    async def trim(self, key: str, deadline_s: float = math.inf) -> bool:
        """False if the deadline came first."""
        self._dated = None
        refusals = 0
        while candidates := await self._candidates(key):
            chosen = await self.choose(key, [one for one in candidates if len(one.member) <= _LARGEST_MEMBER])
            count = await until_still(partial(self._move, key, chosen)) if chosen else 0
            if count is not None:
                self.moved, refusals = self.moved + count, 0
                self._passed[key] += len(candidates) - count
            elif (refusals := refusals + 1) == _ATTEMPTS:
                raise Unavailable(f"another program keeps changing the oldest members of {key}; try again")
            if count == 0 and self._is_past_the_old(candidates):
                break
            if time.monotonic() > deadline_s:
                return False
        return True

    def _is_past_the_old(self, candidates: Sequence[Candidate]) -> bool:
        return False

    async def _candidates(self, key: str) -> list[Candidate]:
        first = self._passed[key]
        size, *found = await self._store.call(
            *_OLDEST([self._prefix + key], [first, _MEMBERS_PER_STEP, limits.MIB])
        )
        rows = [(member, score.decode()) for member, score in reads.pairs(found)]
        rows = rows[: max(size - self._kept - first, 0)]
        digests = [member_digest(member, score) for member, score in rows]
        adopted = await self._store.fetch(reads.fields(self._under + digests_key(key), digests, int))
        return [
            Candidate(
                member,
                score,
                at or members.position_in(member) or 0,
                digest if at else "",
                rank >= size - KEPT,
            )
            for rank, ((member, score), digest, at) in enumerate(
                zip(rows, digests, adopted, strict=True), first
            )
        ]

    async def _dated_digests(self, key: str) -> dict[int, str]:
        if self._dated is None:
            rows = foreign.fields(self._store, self._prefix + dated_key(key))
            self._dated = {int(position): reads.text(digest) async for digest, position in rows}
        return self._dated

    async def _move(self, key: str, chosen: Sequence[Candidate]) -> int | None:
        """None if the set has changed. A member that the index already has only leaves the set."""
        summary = await self._store.fetch(summary_of(key, self._under))
        index = await Index.open(self._store, key, summary, self._decoded, self._under)
        ranks, dated = RankFinder(self._space.engine.log, index), await self._dated_digests(key)
        leaving: list[Candidate] = []
        added: list[tuple[int, IndexRow]] = []
        for one in chosen:
            rank, is_there = await ranks.place(float(one.score), one.member)
            if is_there or one.position:
                leaving.append(one)
            if one.position and not is_there:
                digest = one.adopted or dated.get(one.position)
                tag = tag_of(digest, adopted=bool(one.adopted)) if digest else 0
                added.append((rank, IndexRow(float(one.score), one.position, tag)))
        if not leaving:
            return 0
        removed, fields = await with_rows(index, added)
        rows = [(one.score, dated.get(one.position, ""), one.adopted, str(one.position)) for one in leaving]
        places = [self._prefix + name for name in (key, index_key(key), dated_key(key), digests_key(key))]
        plan: list[Argument] = [
            bytes(summary or b""),
            self._kept,
            to_json(rows),
            to_json(removed),
            to_json(list(fields)),
        ]
        step = self._space.script(_TRIM, places, [*plan, *(one.member for one in leaving), *fields.values()])
        return len(leaving) if await self._store.call(*step) else None


class _CheckingTrimmer(Trimmer):
    """For the live views, where other programs write too: a member leaves only if the log gives it back."""

    def __init__(self, space: Workspace, entries: Entries, last: Entry) -> None:
        super().__init__(space, last.position)
        self._entries = entries
        self._through_ms = last.at

    async def choose(self, key: str, candidates: Sequence[Candidate]) -> list[Candidate]:
        chosen = await super().choose(key, candidates)
        entries = await self._entries.at([one.position for one in chosen if one.position])
        self._dated = {entry.position: entry.data["digest"] for entry in entries if "digest" in entry.data}
        logged = {entry.position: member_of(entry) for entry in entries if entry.data.get("key") == key}
        return [
            one
            for one in chosen
            if not one.position or logged.get(one.position) == (one.member, float(one.score))
        ]

    def _is_past_the_old(self, candidates: Sequence[Candidate]) -> bool:
        """An old event that is dated ahead of recent ones waits until they are old too."""
        return all(one.position > self.through and float(one.score) > self._through_ms for one in candidates)


async def trimmed_through(store: Store) -> int:
    stored = await store.fetch(reads.string(keys.TRIMMED_THROUGH))
    return int(stored) if stored and stored.isdigit() else 0


async def trim_timelines(engine: Engine, through: int, report: OnProgress) -> int:
    """Archive the members made by events up to a position. Returns how many left their sets.

    It holds the custody lock for a second at a time, so it takes turns with a verify or a rebuild.
    """
    if not (through := min(through, (await engine.views.current()).mark.position)):
        return 0
    space, entries = Workspace(engine, report), Handle(engine, Caller()).part(Entries)
    trimmer = _CheckingTrimmer(space, entries, (await entries.at([through]))[0])
    waiting, damaged = [key async for key in trimmer.sets()], None
    while waiting:
        async with space.locked(wait_s=math.inf):
            if through > await trimmed_through(engine.store):
                await space.store.call(
                    *space.fenced("SET", space.store.prefix + keys.TRIMMED_THROUGH, through)
                )
            deadline_s = time.monotonic() + _TURN_S
            try:
                while (
                    waiting and time.monotonic() < deadline_s and await trimmer.trim(waiting[-1], deadline_s)
                ):
                    waiting.pop()
            except (IndexDamaged, Damaged) as error:
                damaged = error  # the other sets need not wait for its repair
                waiting.pop()
        report("archiving timelines", trimmer.moved, 0)
        await asyncio.sleep(_PAUSE_S if waiting else 0)
    if damaged:
        raise damaged
    return trimmer.moved
