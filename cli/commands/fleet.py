import argparse
from collections.abc import Callable, Sequence
from typing import Any, get_args

from acmi_bus.bus import Bus, FleetSection
from acmi_bus.cli.output import add_json_flag, local_time, show_json, show_table
from acmi_bus.schemas.coordination import STALLED_AFTER

Table = tuple[str, Sequence[str], Callable[[Any], Sequence[object]]]


def _request_cells(request: Any) -> Sequence[object]:
    due = local_time(request["due"]) + (" OVERDUE" if request["overdue"] else "")
    return request["correlationId"], request["source"], ", ".join(request["to"][:5]), due, request["summary"]


_REQUEST_HEADER = ("ID", "FROM", "TO", "DUE", "SUMMARY")
TABLES: dict[str, Table] = {
    "agents": (
        "Agents",
        ("AGENT", "STATE", "LAST SEEN", "PROJECT"),
        lambda agent: (
            agent["agent_id"],
            "alive" if agent["alive"] else "gone" if "group" in agent else "silent",
            local_time(agent["last_seen"]),
            agent.get("project", ""),
        ),
    ),
    "claims": (
        "Claims",
        ("RESOURCE", "HOLDER", "EXPIRES", "PROJECT"),
        lambda claim: (
            claim["resource"],
            claim["holder"],
            local_time(claim["expires_at"]),
            claim.get("project", ""),
        ),
    ),
    "handoffs": ("Open handoffs", _REQUEST_HEADER, _request_cells),
    "needs_human": ("Waiting for a person", _REQUEST_HEADER, _request_cells),
    "stalled_work": (
        "Stalled work",
        ("ITEM", "STATUS", "OWNER", "SILENT SINCE", "BLOCKED BY", "TITLE"),
        lambda item: (
            item["work_id"],
            item["status"],
            item.get("owner", ""),
            local_time(item["last_activity"]),
            ", ".join(item.get("blocked_by", ())[:5]),
            item.get("title", ""),
        ),
    ),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("section", nargs="?", choices=get_args(FleetSection), help="only this one")
    parser.add_argument("-n", "--limit", type=int, default=50, help="rows of each section")
    parser.add_argument("--project", help="only this project's rows, and those with none")
    parser.add_argument("--cursor", help="continue a section")
    parser.add_argument(
        "--stalled-after", default=STALLED_AFTER, metavar="SPAN", help="of silence; default: %(default)s"
    )
    parser.add_argument(
        "--sweep", action="store_true", help="first announce what has lapsed or is overdue, as a worker would"
    )
    add_json_flag(parser)


async def run(args: argparse.Namespace) -> None:
    async with Bus.connect() as bus:
        swept = (await bus.fleet.sweep(stalled_after=args.stalled_after))._asdict() if args.sweep else {}
        overview = await bus.in_project(args.project).fleet.get(
            limit=args.limit, section=args.section, cursor=args.cursor, stalled_after=args.stalled_after
        )
    pages = {name: getattr(overview, name) for name in get_args(FleetSection) if args.section in (None, name)}
    if args.json:
        cursors = {name: page.next_cursor for name, page in pages.items() if page.next_cursor}
        optional = {"next_cursors": cursors, "swept": swept}
        return show_json(
            {"now": overview.now, "counts": overview.counts}
            | {name: page.rows for name, page in pages.items()}
            | {name: value for name, value in optional.items() if value}
        )
    if swept:
        print("Announced: " + ", ".join(f"{name.replace('_', ' ')} {count}" for name, count in swept.items()))
    for index, (name, page) in enumerate(pages.items()):
        title, header, cells = TABLES[name]
        print("\n" * bool(index) + f"{title}:{'' if page.rows else ' none'}")
        if page.rows:
            show_table(map(cells, page.rows), header)
        if page.next_cursor:
            print(f"More: repeat with `{name} --cursor {page.next_cursor}`")
