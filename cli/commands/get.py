import argparse
from typing import Any

from acmi_bus.bus import Bus
from acmi_bus.cli.output import add_json_flag, event_line, show_json, show_value
from acmi_bus.schemas import ids, limits


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="an entity, such as agent:coder, or a key that starts with acmi:")
    parser.add_argument("-n", "--limit", type=int, default=10, help="of an entity's events (default: 10)")
    add_json_flag(parser)


async def run(args: argparse.Namespace) -> None:
    async with Bus.connect() as bus:
        if args.name.startswith("acmi:") and (args.name.count(":") != 2 or args.name.endswith(":list")):
            stored = await _whole_key(bus, args.name)
            return show_json(stored) if args.json else show_value(stored["value"])
        entity = ids.thread(args.name, "name")
        view = await bus.entities.get(entity, events=args.limit)
        if len(view["timeline_recent"]) < args.limit:  # that read stops at one page
            view["timeline_recent"] = await bus.timeline.read(entity, limit=args.limit, reverse=True)
    if args.json:
        return show_json(view)
    for title, document in (("profile", view["profile"]), ("signals", view["signals"])):
        print(title)
        show_value(document, "  ")
    print("timeline, newest first")
    for event in view["timeline_recent"]:
        print(f"  {event_line(event)}")


async def _whole_key(bus: Bus, key: str) -> dict[str, Any]:
    rows: list[Any] = []
    cursor = None
    while (stored := await bus.keys.get(key, limit=limits.PAGE_ROWS, cursor=cursor)).page is not None:
        rows += stored.page.rows
        if (cursor := stored.page.next_cursor) is None:
            is_hash = rows and isinstance(rows[0], tuple)
            return {"key": key, "type": stored.type, "value": dict(rows) if is_hash else rows}
    return {"key": key, "type": stored.type, "value": stored.value}
