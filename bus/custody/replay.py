"""A second copy of the views, made from the log alone."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from acmi_bus.bus.core import keys
from acmi_bus.bus.core.log import BATCH_ENTRIES
from acmi_bus.bus.core.projection import Checkpoint, parse_checkpoint
from acmi_bus.bus.core.projector import REBUILDING, Projector, current_checkpoint
from acmi_bus.bus.custody.replay_trimming import ImportTrimmer, ReplayTrimmer
from acmi_bus.bus.custody.trimming import trimmed_through
from acmi_bus.bus.custody.workspace import Workspace
from acmi_bus.bus.redis import reads

_HOLD_MS = 2_000  # readers wait at most this long if a verify is killed while it holds the views
_EVENTS_BETWEEN_TRIMS = 10_000


class Replay:
    def __init__(self, space: Workspace, *, sparing: bool = False) -> None:
        """If `sparing`, what other programs have removed under `acmi:` is not going to be put back."""
        self.prefix = space.new_prefix()
        self._sparing = sparing
        self._trimmer: ReplayTrimmer | None = None
        self._trimmed_at = 0
        self._keeps_sets = True
        self.positions = [0] * len(space.engine.groups)
        self._space = space
        self._engine = engine = space.engine
        self._together = Projector(engine.store, engine.log, engine.groups, self.prefix)
        self._apart = [Projector(engine.store, engine.log, [group], self.prefix) for group in engine.groups]

    async def begin(self, targets: Sequence[int] | None = None, *, keeps_sets: bool = True) -> set[str]:
        """Go to `targets`, or near the live views, trimming timelines on the way as those are trimmed.

        Returns the indexes of archived members that are right, though their bytes may differ from ours.
        Unless it `keeps_sets`, the replay drops each timeline that has nothing archived.
        """
        space, under = self._space, self.prefix.removeprefix(self._space.store.prefix)
        trimmer = ReplayTrimmer(space, await trimmed_through(space.store), under, sparing=self._sparing)
        await trimmer.read_live_indexes()
        self._trimmer, self._keeps_sets = trimmer, keeps_sets
        stood = targets or [checkpoint.position for checkpoint in await live_checkpoints(space)]
        for position, key in await trimmer.stops():
            if position <= max(stood):
                await self.advance_to([min(position - 1, reached) for reached in stood])
                await trimmer.trim_whole(key)
        await (self.approach_live() if targets is None else self.advance_to(targets))
        await trimmer.finish()
        self._trimmer = None
        return await trimmer.equal_indexes()

    async def advance_to(self, targets: Sequence[int]) -> None:
        """Bring each group to exactly its target, unless it is past it or the log is shorter."""
        if (start := min(self.positions)) < (common := min(targets)):
            reached = await self._run(self._together, start, common)
            self.positions = [max(position, reached) for position in self.positions]
        for index, target in enumerate(targets):
            self.positions[index] = await self._run(self._apart[index], self.positions[index], target)

    async def _run(self, projector: Projector, start: int, target: int) -> int:
        position = start
        async for position in projector.advance_to(target, start):
            if target - position >= BATCH_ENTRIES:
                self._space.report("replaying", position, target)
            if self._trimmer and position - self._trimmed_at >= _EVENTS_BETWEEN_TRIMS:
                self._trimmed_at = position
                await self._trimmer.trim_all()
                if not self._keeps_sets:
                    await self._trimmer.drop_sets()
        return position

    async def approach_live(self) -> None:
        """Follow the live views until the gap is small, or no longer shrinks."""
        gap = float("inf")
        while True:
            targets = [checkpoint.position for checkpoint in await live_checkpoints(self._space)]
            previous, gap = gap, max(targets) - min(self.positions)
            await self.advance_to(targets)
            if gap <= BATCH_ENTRIES or gap >= previous:
                return

    @asynccontextmanager
    async def level_with_live(self) -> AsyncIterator[None]:
        """Stop the live views, with the replay at the same positions. Afterwards, pause for as long."""
        space, hold = self._space, self._space.store.prefix + keys.HOLD
        await self.approach_live()
        started_s = time.monotonic()
        await space.store.call(*space.fenced("SET", hold, space.holder, "PX", _HOLD_MS))
        try:
            await self.advance_to([checkpoint.position for checkpoint in await live_checkpoints(space)])
            yield
        finally:
            await space.store.call("DEL", hold)
        await asyncio.sleep(time.monotonic() - started_s)


async def live_checkpoints(space: Workspace) -> list[Checkpoint]:
    """One that is not a checkpoint at all reads as position 0 of an unfinished rebuild."""
    groups = space.engine.groups
    stored = await space.store.fetch(reads.fields(keys.CHECKPOINTS, [group.name for group in groups], bytes))
    checkpoints = []
    for group, text in zip(groups, stored, strict=True):
        try:
            checkpoint = parse_checkpoint(text, group.version)
        except ValueError:
            checkpoint = Checkpoint(0, "", REBUILDING, "")
        if checkpoint.version > group.version:
            current_checkpoint(group, text)  # raises UpgradeRequired
        checkpoints.append(checkpoint)
    return checkpoints


async def catch_up(space: Workspace, *, trimming: bool = False) -> int:
    """Bring the live views to the present head, however long that takes. Returns that head.

    An import asks for `trimming`, which archives timelines as far as its store had.
    """
    trimmer, trimmed_at = ImportTrimmer(space, await trimmed_through(space.store) if trimming else 0), 0
    engine = space.engine
    projector = Projector(engine.store, engine.log, engine.groups, engine.store.prefix)
    target = await engine.log.head()
    async for position in projector.advance_to(target):
        if position < target:
            space.report("updating the views", position, target)
        if position - trimmed_at >= _EVENTS_BETWEEN_TRIMS:
            trimmed_at = position
            await trimmer.trim_all()
    trimmer.start_again()
    await trimmer.trim_all()
    return target
