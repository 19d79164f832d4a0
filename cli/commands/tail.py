import argparse
import math
from collections.abc import AsyncIterator
from typing import Any

from acmi_bus.bus import Bus, InvalidArgument
from acmi_bus.cli.activity import Activity, Row
from acmi_bus.cli.output import add_json_flag, event_line, show_json
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.events import TimelineAppended

_LINES = 10


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("entities", nargs="*", metavar="entity", help="default: all; a bare name is a thread")
    parser.add_argument(
        "-n", "--lines", type=int, help="earlier events to show (default: 10, or all --since)"
    )
    parser.add_argument("--since", metavar="WHEN", help="start there: a span such as 2h, or a time")
    parser.add_argument("--no-follow", action="store_true", help="stop after those")
    parser.add_argument("--posts-only", action="store_true", help="leave out work and claims")
    parser.add_argument("--project", help="only this project's events, and those with none")
    add_json_flag(parser)


async def run(args: argparse.Namespace) -> None:
    if (args.lines or 0) < 0:
        raise InvalidArgument("must not be negative", field="--lines")
    count = args.lines if args.lines is not None else _LINES if args.since is None else math.inf
    keys = [ids.slot_key(ids.thread(name, "entity"), "timeline") for name in args.entities]

    def show(event: Row) -> None:
        return show_json(event) if args.json else print(event_line(event), flush=True)

    async with Bus.connect() as connected:
        bus = connected.in_project(args.project)
        activity = Activity(bus, posts_only=args.posts_only)
        start = 0 if args.since is None else await bus.log.position_before(args.since)
        head, earlier = await bus.log.head(), list[Row]()
        if keys:
            earlier = await _posts_on(bus, keys, count, args.since)
            for key in keys:
                earlier += await _changes_to(bus, activity, ids.entity_of(key), count, start)
            earlier.sort(key=lambda row: row["timestamp"])
        elif count == math.inf:
            async for event in _between(bus, activity, start, head):
                show(event)
        else:
            earlier = await _latest(bus, activity, count, start, head)
        for event in earlier[int(max(len(earlier) - count, 0)) :]:
            show(event)
        if args.no_follow:
            return
        async for entry in bus.log.follow(head):
            row = await activity.row(entry)
            # One that arrived just after `head` was read may have been shown already.
            if row and (not keys or row.get("source_key") in keys) and not _take(earlier, row):
                show(row)


def _take(rows: list[Row], row: Row) -> bool:
    if found := row in rows:
        rows.remove(row)
    return found


async def _posts_on(bus: Bus, keys: list[str], count: float, since: str | None) -> list[Row]:
    rows: list[Any] = []  # newest first
    cursor = None
    while len(rows) < count:
        limit = int(min(count - len(rows), limits.PAGE_ROWS))
        page = await bus.timeline.search(keys, limit=limit, since=since, cursor=cursor)
        rows += page.rows
        if (cursor := page.next_cursor) is None:
            break
    return rows[::-1]


async def _changes_to(bus: Bus, activity: Activity, entity: str, count: float, start: int) -> list[Row]:
    rows: list[Row] = []  # newest first
    cursor = None
    while entity.startswith("work:") and len(rows) < count:
        page = await bus.history.changes(entity, cursor=cursor)
        positions = [row["position"] for row in page.rows if row["type"] != TimelineAppended.event_type]
        for position in positions:
            rows += [row async for row in _between(bus, activity, max(position - 1, start), position)]
        if (cursor := page.next_cursor) is None or (page.rows and page.rows[-1]["position"] <= start):
            break
    return rows[::-1]


async def _latest(bus: Bus, activity: Activity, count: float, start: int, end: int) -> list[Row]:
    """Most of a busy log may be signals and acks, so step back until there are enough."""
    rows: list[Row] = []
    while len(rows) < count and end > start:
        step = max(end - limits.PAGE_ROWS, start)
        rows[:0] = [row async for row in _between(bus, activity, step, end)]
        end = step
    return rows


async def _between(bus: Bus, activity: Activity, position: int, end: int) -> AsyncIterator[Row]:
    while position < end:
        entries, position, head = await bus.log.read(position, min(end - position, limits.PAGE_ROWS))
        for entry in entries:
            if row := await activity.row(entry):
                yield row
        end = min(end, head)
