import argparse
import json
from typing import Any, get_args

from acmi_bus.bus import Bus, InvalidArgument, Slot
from acmi_bus.cli.output import add_json_flag, local_time, show_json, show_table, show_value
from acmi_bus.schemas import ids

_DETAIL_CHARACTERS = 200


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("entity", help="such as agent:coder or work:login")
    moment = parser.add_mutually_exclusive_group()
    moment.add_argument("--as-of", metavar="TIME", help="its state then: 30m, 7d, ISO 8601 or epoch ms")
    moment.add_argument("--position", type=int, help="its state just after this position of the log")
    parser.add_argument("--slot", choices=get_args(Slot), help="only this part")
    parser.add_argument("-n", "--limit", type=int, default=50)
    parser.add_argument("--cursor")
    add_json_flag(parser)


async def run(args: argparse.Namespace) -> None:
    async with Bus.connect() as bus:
        if args.as_of is not None or args.position is not None:
            state = await bus.history.state(args.entity, as_of=args.as_of, position=args.position)
            if args.cursor or args.slot not in (None, *state):
                name = "--cursor" if args.cursor else "--slot"
                raise InvalidArgument("goes with the changes; drop --as-of and --position", field=name)
            shown = {name: value for name, value in state.items() if args.slot in (None, name)}
            return show_json(shown) if args.json else show_value(shown)
        page = await bus.history.changes(args.entity, slot=args.slot, limit=args.limit, cursor=args.cursor)
    if args.json:
        return show_json({"changes": page.rows, "next_cursor": page.next_cursor})
    if not page.rows:
        return print("No changes.")
    show_table(map(_cells, page.rows), ("POSITION", "TIME", "AUTHOR", "CHANGE", "DETAIL"))
    if page.next_cursor:
        print(f"Older: repeat with `--cursor {page.next_cursor}`")


def _cells(row: Any) -> tuple[object, ...]:
    return row["position"], local_time(row["at"]), row["author"] or "-", row["type"], _detail(row)


def _detail(row: Any) -> str:
    if event := row.get("event"):
        text = f"{ids.speaker_of(event)} [{event['kind']}] {event['summary']}"
    elif "mode" in row:
        unset = f" unset {', '.join(row['unset'])}" if "unset" in row else ""
        text = f"{row['mode']} {json.dumps(row.get('value'), ensure_ascii=False)}{unset}"
    else:
        shown = ("position", "at", "author", "type")
        text = " ".join(f"{name}={value}" for name, value in row.items() if name not in shown)
    return text if len(text) <= _DETAIL_CHARACTERS else f"{text[:_DETAIL_CHARACTERS]}... (--json has it all)"
