"""Looking after the archive: filling it by age, checking it, and tidying its keys."""

from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass

from pydantic_core import from_json, to_json

from acmi_bus.bus.consumers.upkeep import even_if_full
from acmi_bus.bus.core import Engine, keys
from acmi_bus.bus.core.archive import Damaged
from acmi_bus.bus.core.log import LOG_FUNCTIONS, Log
from acmi_bus.bus.core.sealing import Sealer
from acmi_bus.bus.core.segments import LONGEST_HEADING, PAGE_STAMPS, Segment
from acmi_bus.bus.core.trimmed import IndexDamaged
from acmi_bus.bus.custody.trimming import trim_timelines
from acmi_bus.bus.custody.workspace import OnProgress, Workspace, fenced_script
from acmi_bus.bus.legacy.key_names import scan
from acmi_bus.bus.redis import reads
from acmi_bus.schemas.errors import InvalidArgument, Unavailable, quoted
from acmi_bus.schemas.times import span_ms

_STRAY = fenced_script(__file__, "stray.lua", LOG_FUNCTIONS)

_DAMAGE = "acmi-bus:custody:damage"  # the ranges that the last check found; no export holds it


@dataclass(slots=True)
class Archived:
    events: int  # that joined the archive during this call
    through: int  # every event up to this position is in it
    head: int
    segments: int
    size_bytes: int  # of the whole archive


def checked_span_ms(span: str, field: str) -> int:
    if not isinstance(span, str) or (age_ms := span_ms(span.strip())) is None:
        raise InvalidArgument(f"{quoted(span)} is not a span, such as 12h, 30d or 4w", field=field)
    return age_ms


async def last_older_than(engine: Engine, span: str) -> int:
    age_ms = checked_span_ms(span, "older_than")
    return await engine.log.last_before(await engine.store.fetch(reads.CLOCK_MS) - age_ms)


async def archive(engine: Engine, older_than: str, report: OnProgress, *, trimming: bool = True) -> Archived:
    log, target = engine.log, await last_older_than(engine, older_than)
    before, _ = await log.extent()
    try:
        if trimming:  # first, while its events are quickest to look up
            await trim_timelines(engine, target, report)
    except (IndexDamaged, Damaged):
        await seal(engine, target, report)
        raise
    await seal(engine, target, report)
    through, head = await log.extent()
    return Archived(max(through - before, 0), through, head, *await log.archive.size())


async def seal(engine: Engine, target: int, report: OnProgress) -> None:
    start = None
    async for position in Sealer(engine.store, engine.log).seal_through(target):
        start = position if start is None else start
        if start < target:
            report("archiving", position - start, target - start)


async def damage(space: Workspace) -> list[Damaged]:
    """Reads every segment, and checks it against its checksums. What it finds is noted for `status`."""
    log, found = space.engine.log, []
    sealer, (sealed, _) = Sealer(space.store, log), await log.extent()
    async for part in _parts(log, sealed):
        if isinstance(part, Damaged):
            found.append(part)
            continue
        try:
            await sealer.intact_blocks(part)
        except Damaged as damaged:
            found.append(damaged)
        space.report("checking the archive", part.last, max(sealed, part.last))
    if (ranges := [(one.first, one.last) for one in found]) != await known_damage(space.engine):
        with suppress(Unavailable):  # a full disk must not hide the damage from the caller
            key = space.store.prefix + _DAMAGE
            note = ("SET", key, to_json(ranges)) if ranges else ("DEL", key)
            await space.store.call(*even_if_full(*note))
    return found


async def known_damage(engine: Engine) -> list[tuple[int, int]]:
    noted = await engine.store.fetch(reads.string(_DAMAGE))
    return [(first, last) for first, last in from_json(noted or b"[]")]


async def mend_catalog(space: Workspace) -> int:
    """List each sound segment that the catalog has lost, by its own heading. Returns how many."""
    store, log = space.store, space.engine.log
    catalog, mended = store.prefix + keys.CATALOG, 0
    sealed, _ = await log.extent()
    if not (gaps := [part async for part in _parts(log, sealed) if isinstance(part, Damaged)]):
        return 0
    firsts = await _numbers(space, keys.segment(""))
    for gap in gaps:
        await store.call(*space.fenced("ZREMRANGEBYSCORE", catalog, gap.first, gap.last))
        covered = gap.first - 1
        for first in firsts:
            if covered < first <= gap.last and (segment := await _sound_segment(space, first, gap.last)):
                await store.call(*space.fenced("ZADD", catalog, segment.last, segment.heading))
                covered, mended = segment.last, mended + 1
    return mended


async def drop_strays(space: Workspace) -> None:
    """Remove what an import that was cut short left beside the archive. Whatever may belong to it stays."""
    log, prefix = space.engine.log, space.store.prefix
    while True:
        sealed, _ = await log.extent()
        strays = set(await _numbers(space, keys.segment("")))
        async for part in _parts(log, sealed):
            is_gap = isinstance(part, Damaged)
            strays -= (
                {first for first in strays if part.first <= first <= part.last} if is_gap else {part.first}
            )
        pages = [
            page for page in await _numbers(space, keys.stamps("")) if max(page * PAGE_STAMPS, 1) > sealed
        ]
        for name in (*map(keys.segment, strays), *map(keys.stamps, pages)):
            if not await space.store.call(*space.script(_STRAY, [prefix + name, *log.keys_for()], [sealed])):
                break
        else:
            return


async def _parts(log: Log, sealed: int) -> AsyncIterator[Segment | Damaged]:
    """The catalog's segments and its gaps, in order."""
    covered = 0
    async for segment in log.archive.segments():
        if segment.first > covered + 1:
            yield Damaged(covered + 1, segment.first - 1)
        yield segment
        covered = segment.last
    if covered < sealed:
        yield Damaged(covered + 1, sealed)


async def _numbers(space: Workspace, family: str) -> list[int]:
    pages = scan(space.store, space.store.prefix + family)
    return sorted({int(name) async for names in pages for name in names if name.isascii() and name.isdigit()})


async def _sound_segment(space: Workspace, first: int, through: int) -> Segment | None:
    start = await space.store.call("GETRANGE", space.store.prefix + keys.segment(first), 0, LONGEST_HEADING)
    with suppress(ValueError):
        if (segment := Segment(start)).first == first and segment.last <= through:
            blocks = await space.engine.log.archive.blocks(segment.places())
            return segment if all(block.is_intact for block in blocks) else None
    return None
