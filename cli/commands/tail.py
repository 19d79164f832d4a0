import argparse
from collections.abc import Mapping
from typing import Any

from acmi_bus.bus import Bus, Entry, InvalidArgument, event_of
from acmi_bus.cli.output import add_json_flag, event_line, show_json
from acmi_bus.schemas import ids
from acmi_bus.schemas.events import TimelineAppended

_ENTRIES_PER_STEP = 1_000


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("entities", nargs="*", metavar="entity", help="default: all; a bare name is a thread")
    parser.add_argument("-n", "--lines", type=int, default=10, help="earlier events to show (default: 10)")
    parser.add_argument("--no-follow", action="store_true", help="stop after those")
    parser.add_argument("--project", help="only this project's posts, and those with none")
    add_json_flag(parser)


async def run(args: argparse.Namespace) -> None:
    if args.lines < 0:
        raise InvalidArgument("must not be negative", field="--lines")
    keys = [ids.slot_key(ids.thread(name, "entity"), "timeline") for name in args.entities]

    def show(event: Mapping[str, Any]) -> None:
        return show_json(event) if args.json else print(event_line(event), flush=True)

    async with Bus.connect() as connected:
        bus = connected.in_project(args.project)
        head = await bus.log.head()
        earlier = await _earlier(bus, keys, args.lines, head) if args.lines else []
        for event in earlier:
            show(event)
        if args.no_follow:
            return
        async for entry in bus.log.follow(head):
            row = _row(bus, entry)
            # One that arrived just after `head` was read may have been shown already.
            if row and (not keys or row["source_key"] in keys) and not _take(earlier, row):
                show(row)


def _row(bus: Bus, entry: Entry) -> dict[str, Any] | None:
    if entry.type != TimelineAppended.event_type:
        return None
    event = event_of(entry)
    row = {**event, "timestamp": event["ts"], "source_key": entry.data["key"]}
    return row if bus.caller.sees(event.get("project")) else None


def _take(rows: list[Any], row: dict[str, Any]) -> bool:
    if found := row in rows:
        rows.remove(row)
    return found


async def _earlier(bus: Bus, keys: list[str], count: int, head: int) -> list[Any]:
    rows: list[Any] = []  # newest first
    cursor = None
    while keys and len(rows) < count:
        page = await bus.timeline.search(keys, limit=count - len(rows), cursor=cursor)
        rows += page.rows
        if (cursor := page.next_cursor) is None:
            break
    # Most of a busy log may be signals and acks, so step back until there are enough events.
    while not keys and len(rows) < count and head:
        start = max(head - _ENTRIES_PER_STEP, 0)
        rows += reversed(await _between(bus, start, head))
        head = start
    return rows[:count][::-1]


async def _between(bus: Bus, position: int, end: int) -> list[Any]:
    rows: list[Any] = []
    while position < end:
        entries, position, head = await bus.log.read(position, end - position)
        rows += filter(None, (_row(bus, entry) for entry in entries))
        end = min(end, head)
    return rows
