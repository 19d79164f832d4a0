import argparse
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, get_args

from acmi_bus.bus import Bus, FleetSection
from acmi_bus.cli.output import add_json_flag, counted, local_time, show_json, show_table
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.coordination import STALLED_AFTER, AgentRow

Table = tuple[str, Sequence[str], Callable[[Any], Sequence[object]]]


def _state(agent: AgentRow) -> str:
    if "group" in agent:
        return "open" if agent["alive"] else "gone"
    return "alive" if agent["alive"] else "silent"


def _request_cells(request: Any) -> Sequence[object]:
    due = local_time(request["due"]) + (" OVERDUE" if request["overdue"] else "")
    to, project = ", ".join(request["to"][:5]), request.get("project", "")
    return request["correlationId"], project, ids.speaker_of(request), to, due, request["summary"]


_REQUEST_HEADER = ("ID", "PROJECT", "FROM", "TO", "DUE", "SUMMARY")
TABLES: dict[str, Table] = {
    "agents": (
        "Agents",
        ("AGENT", "STATE", "LAST SEEN", "PROJECT"),
        lambda agent: (
            agent["agent_id"],
            _state(agent),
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
        ("ITEM", "PROJECT", "STATUS", "OWNER", "SILENT SINCE", "BLOCKED BY", "TITLE"),
        lambda item: (
            item["work_id"],
            item.get("project", ""),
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
    parser.add_argument(
        "--gone", action="store_true", help="also list the windows that are gone, as --json does"
    )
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
        read = partial(
            bus.in_project(args.project).fleet.get,
            section=args.section,
            cursor=args.cursor,
            stalled_after=args.stalled_after,
        )
        overview, gone = await read(limit=args.limit), 0
        if args.section in (None, "agents") and not (args.gone or args.json):
            agents = (await read(limit=limits.PAGE_ROWS)).agents
            present = agents.where(lambda agent: _state(agent) != "gone")
            overview.agents, gone = present.first(args.limit), len(agents.rows) - len(present.rows)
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
        if name == "agents" and gone:
            print(f"Gone: {counted(gone, 'window')}, which `--gone` lists")
        if page.next_cursor:
            print(f"More: repeat with `{name} --cursor {page.next_cursor}`")
