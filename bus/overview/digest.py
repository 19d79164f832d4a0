"""Looking back: what was finished, decided and failed in a span of time, and what still waits."""

import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, cast

from acmi_bus.bus.coordination import handoffs
from acmi_bus.bus.coordination.answers import POSITION_FIELD
from acmi_bus.bus.coordination.claims import resources
from acmi_bus.bus.coordination.people import People
from acmi_bus.bus.coordination.work import items
from acmi_bus.bus.coordination.work.board import STATES, Boards
from acmi_bus.bus.core import Capability, Entries, Entry, Part
from acmi_bus.bus.core.chunks import slices
from acmi_bus.bus.core.entry import decode
from acmi_bus.bus.overview.fleet import Fleet
from acmi_bus.bus.overview.log_reader import LogReader
from acmi_bus.bus.state.search.index import log_between
from acmi_bus.schemas import ids, limits, times
from acmi_bus.schemas.events import ProfileWritten, SignalsWritten, TimelineAppended
from acmi_bus.schemas.paging import Page
from acmi_bus.schemas.people import Digest, DigestCounts, DigestRow, ProjectDigest
from acmi_bus.schemas.times import Moment
from acmi_bus.schemas.values import check_count

_SCANNED_EVENTS = 500_000
_PAGES = 20  # of open requests, and of unfinished work
_SECTION_OF_POST = {"decision": "decided", handoffs.RESOLVES: "decided", handoffs.COMPLETES: "finished"}
_SECTION_OF_STATE = {"done": "finished", "cancelled": "finished", "failed": "failed"}
_DOCUMENTS = (ProfileWritten.event_type, SignalsWritten.event_type)
# Every event that a digest uses has one of these in its JSON, so the others need not be parsed.
_MAY_COUNT = re.compile(rf'"(?:status"|outcome"|kind":"(?:{"|".join(_SECTION_OF_POST)})")'.encode())

type _Sections = defaultdict[str | None, defaultdict[str, list[Any]]]  # by project, then by name


def _work_moved_by(entry: Entry) -> str | None:
    """The item whose status this event gives, or on which it ends a failed attempt."""
    if entry.type in _DOCUMENTS and isinstance(value := entry.data.get("value"), dict) and "status" in value:
        place = items.place_of(entry.data["key"])
        return place[0] if place else None
    return (
        resources.work_id(entry.data["resource"])
        if entry.data.get("outcome") in ("failed", "lapsed")
        else None
    )


def _row(entry: Entry, kind: str, entity: str, summary: str, by: str | None) -> DigestRow:
    row = DigestRow(
        kind=kind, at=entry.at, position=entry.position, entity=entity, summary=handoffs.shortened(summary)
    )
    if by:
        row["by"] = by.removeprefix("agent:")
    return row


class Digests(Capability):
    """What happened while a person was away."""

    _boards = Part(Boards)
    _entries = Part(Entries)
    _fleet = Part(Fleet)
    _log = Part(LogReader)
    _people = Part(People)

    async def get(self, since: Moment = "24h", *, limit: int = 20) -> Digest:
        """By project, with up to `limit` rows in each section, and true counts."""
        limit, sections = check_count(limit, "limit"), defaultdict[str | None, Any](lambda: defaultdict(list))
        unfinished = [state for state in STATES if state not in _SECTION_OF_STATE]
        whole = [
            await _add_pages(sections, "waiting", self._people.questions),
            await _add_pages(sections, "waiting", self._fleet.handoffs),
            await _add_pages(sections, "unfinished", partial(self._boards.page, unfinished)),
        ]
        now = await self._engine.views.current()
        since_ms = times.since_ms(since, now.now_ms)
        start, head = await self._log.position_before(since_ms), now.mark.position
        if head - start > _SCANNED_EVENTS:
            start = head - _SCANNED_EVENTS
            since_ms = (await self._entries.at([start + 1]))[0].at
            whole.append(False)
        await self._add_events(sections, start, head)
        names = sorted(filter(self._caller.sees, sections), key=lambda name: (name is None, name))
        projects = [await self._of_project(name, sections[name], limit) for name in names]
        return Digest(since=since_ms, until=now.now_ms, complete=all(whole), projects=projects)

    async def _add_events(self, sections: _Sections, position: int, end: int) -> None:
        moved: dict[str, DigestRow] = {}
        async for rows in log_between(self._engine, position, end):
            entries = [decode(*row) for row in rows if _MAY_COUNT.search(row.stored)]
            for entry in await self._entries.undeleted(entries):
                if entry.type == TimelineAppended.event_type:
                    _add_post(sections, entry)
                elif (work_id := _work_moved_by(entry)) and (entry.author or work_id not in moved):
                    moved[work_id] = _row(entry, "", resources.WORK + work_id, work_id, entry.author)
                elif work_id:  # the bus itself writes the status of an item that failed too often
                    moved[work_id] |= {"at": entry.at, "position": entry.position}
        for some in slices(list(moved), limits.PAGE_ROWS):
            for work_id, item in zip(some, await self._get(items.read_items(some)), strict=True):
                if item.exists and (section := _SECTION_OF_STATE.get(item.state)):
                    row = moved[work_id] | {"kind": item.state, "summary": item.facts.get("title", work_id)}
                    sections[item.project][section].append(row)

    async def _of_project(self, name: str | None, found: dict[str, list[Any]], limit: int) -> ProjectDigest:
        for section in ("finished", "decided", "failed"):
            found[section].sort(key=lambda row: -row["position"])
        counts = {section: len(found[section]) for section in DigestCounts.__annotations__}
        shown = {section: found[section][:limit] for section in counts}
        await self._add_questions([*shown["finished"], *shown["decided"]])
        return cast(ProjectDigest, {"project": name, "counts": counts, **shown})

    async def _add_questions(self, rows: Sequence[Any]) -> None:
        """A "yes" means nothing without its question."""
        answers = [(row, row.pop(POSITION_FIELD)) for row in rows if POSITION_FIELD in row]
        asked = await self._entries.undeleted_at([position for _, position in answers])
        questions = {entry.position: entry.data["event"]["summary"] for entry in asked}
        for row, position in answers:
            if position in questions:
                row["question"] = handoffs.shortened(questions[position])


def _add_post(sections: _Sections, entry: Entry) -> None:
    post, answered = entry.data["event"], entry.data.get("answers")
    # An answer that closed nothing decided nothing.
    if (section := _SECTION_OF_POST.get(post["kind"])) and answered != []:
        row = _row(
            entry, post["kind"], ids.entity_of(entry.data["key"]), post["summary"], ids.speaker_of(post)
        )
        sections[ids.project_in(post.get("project"))][section].append(
            {**row, POSITION_FIELD: answered[0]} if answered else row
        )


async def _add_pages(sections: _Sections, section: str, read: Callable[..., Awaitable[Page[Any]]]) -> bool:
    """Whether that was all of them."""
    cursor = None
    for _ in range(_PAGES):
        page = await read(limit=limits.PAGE_ROWS, cursor=cursor)
        for row in page.rows:
            sections[row.get("project")][section].append(row)
        if (cursor := page.next_cursor) is None:
            return True
    return False
