"""Forgetting from start to end: the preview, the steps, and the copies outside Redis's memory."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from acmi_bus.bus.core import Change, Engine, Handle
from acmi_bus.bus.core.caller import Caller
from acmi_bus.bus.core.entry import decode
from acmi_bus.bus.custody import archiving, purge, rewriting, snapshots
from acmi_bus.bus.custody.forgetting.fates import Fates, Kept
from acmi_bus.bus.custody.forgetting.needs import Deliveries, Needs
from acmi_bus.bus.custody.forgetting.steps import Steps
from acmi_bus.bus.custody.forgetting.survey import Survey
from acmi_bus.bus.custody.replay import catch_up
from acmi_bus.bus.custody.rows import LOST, read_rows
from acmi_bus.bus.custody.workspace import Workspace
from acmi_bus.bus.redis import reads
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.errors import InvalidArgument, Unavailable, quoted
from acmi_bus.schemas.events import HistoryForgotten

RETENTION = "acmi-bus:retention"  # hash: the policy, its last run, and `cleaned`

_JOB = "forgotten"
_CLEANED = "cleaned"  # the last `history.forgotten` whose content has also left Redis's files


@dataclass(slots=True)
class Forgetting:
    """What has been forgotten, or would be."""

    through: int = 0  # no later event is touched
    events: int = 0
    size_bytes: int = 0  # of those events, before any compression
    kinds: dict[str, int] = field(default_factory=dict)  # events of each type
    timelines: dict[str, int] = field(default_factory=dict)  # posts of each entity; the 1,000 that have most
    kept: dict[str, int] = field(default_factory=dict)  # old events that somebody waits for, by the reason
    held_back_by: list[str] = field(default_factory=list)  # consumers that lack old events
    backups: list[str] = field(default_factory=list)  # the embedded store's, which one new one replaces
    left_to_do: list[str] = field(default_factory=list)  # where copies remain that we cannot reach


class _Plan(NamedTuple):
    found: Forgetting
    survey: Survey
    fates: Fates
    first: int  # of the events that go
    last: int


def check_span(span: str, field: str) -> None:
    """Whoever writes 6m for half a year would lose nearly everything."""
    age_ms = archiving.checked_span_ms(span, field)
    if span.strip().endswith("m"):
        raise InvalidArgument(
            f"{quoted(span)} could be minutes or months, and forgetting cannot be undone; "
            f"write {age_ms // 1000}s for minutes, or {age_ms // 2000}d for months",
            field=field,
        )


async def preview(space: Workspace, through: int) -> Forgetting:
    """It only reads, so `space` need not hold the lock."""
    found, survey, *_ = await _plan(space, through)
    latest = survey.last_forgetting
    if found.events or (latest and not snapshots.are_replaced(space.engine, _reached(latest), _JOB)):
        found.backups = [backup.name for backup in await snapshots.superseded(space.engine)]
    return found


async def forget(space: Workspace, through: int, *, reaching_backups: bool) -> Forgetting:
    """A second run finishes an interrupted one, even if no event is left to go."""
    engine, store = space.engine, space.store
    found, survey, fates, first, last = await _plan(space, through)
    if found.events:
        await _announce(engine, found.through)
        await rewriting.make_room(space)
        await archiving.seal(engine, last, space.report)
        async for position in Steps(space, survey, fates).run(first, last):
            space.report("forgetting", min(position, last) - first + 1, last - first + 1)
        await survey.read(only_keys=True)
    if not (latest := survey.last_forgetting):
        return found
    if await store.fetch(reads.position(RETENTION, _CLEANED)) != latest or reaching_backups:
        await rewriting.rewrite_stream(space, lambda row: row, survey.last)
        await archiving.drop_strays(space)
        if not await engine.log.confirm(survey.last):
            raise Unavailable(LOST)
        found.left_to_do = await purge.rewrite_files(store, space.report)
        await store.call(*space.fenced("HSET", store.prefix + RETENTION, _CLEANED, latest))
    if reaching_backups:
        await _reach_backups(engine, latest, found)
    return found


async def _reach_backups(engine: Engine, latest: int, found: Forgetting) -> None:
    """It spares those that may be the only copy of what the store has lost."""
    if not snapshots.are_replaced(engine, _reached(latest), _JOB):
        replaced, left = await snapshots.replace_superseded(engine, _reached(latest), _JOB)
        found.backups = [backup.name for backup in replaced]
        found.left_to_do += left


def _reached(latest: int) -> dict[str, int]:
    return {HistoryForgotten.event_type: latest}


async def _announce(engine: Engine, through: int) -> None:
    """The stream keeps its newest event, so this one also lets every other be sealed."""
    await Handle(engine, Caller()).writer.write_now(
        Change([HistoryForgotten(through=through)], essential=True)
    )


async def _plan(space: Workspace, through: int) -> _Plan:
    engine = space.engine
    through = min(through, await catch_up(space))
    deliveries, needs = await Deliveries.of(engine, through), await Needs.of(engine)
    found = Forgetting(
        min([through, *deliveries.positions.values()]), held_back_by=deliveries.behind(through)
    )
    survey = Survey(engine.log, found.through, needs.unapplied)
    await survey.read(space.report)
    await catch_up(space)  # the views must have had whatever takes the place of an event that goes
    fates, first, last = Fates(survey, needs, deliveries), 0, 0
    kinds, timelines, kept = Counter[str](), Counter[str](), Counter[str]()
    async for rows in read_rows(engine.log, 0, found.through):
        for row in rows:
            if isinstance(fate := fates.of(decode(*row)), Kept):
                kept[fate.reason] += 1
            elif fate:
                first, last = first or row.position, row.position
                kinds[fate.was] += 1
                found.size_bytes += len(row.stored)
                entity, slot = ids.split_key(fate.key or "")
                if entity and slot == "timeline":
                    timelines[entity] += 1
        space.report("choosing what goes", rows[-1].position, found.through)
    found.events = kinds.total()
    found.kinds, found.timelines, found.kept = (
        dict(counts.most_common(limits.PAGE_ROWS)) for counts in (kinds, timelines, kept)
    )
    return _Plan(found, survey, fates, first, last)
