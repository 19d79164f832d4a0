import argparse
from dataclasses import asdict, replace
from typing import Any, get_args

from acmi_bus.bus import Bus, InvalidArgument, NotFound, WorkState
from acmi_bus.cli import work_views
from acmi_bus.cli.identity import as_speaker
from acmi_bus.cli.json_input import json_file
from acmi_bus.cli.output import add_json_flag, plain, show_json, warn
from acmi_bus.cli.projects import connect_here

_UNFINISHED = [state for state in get_args(WorkState) if state not in ("done", "cancelled")]
_FIELDS = ("title", "description", "priority", "owner", "not_before", "tags", "depends_on")


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    listing = actions.add_parser("list", help="show the board: what is unfinished, most urgent first")
    listing.add_argument("--all", action="store_true", help="also what is done or cancelled")
    listing.add_argument("--status", help="a state, such as ready, blocked, claimed or failed, or any status")
    listing.add_argument("--owner")
    listing.add_argument("--tree", action="store_true", help="put each item above those that it depends on")
    listing.add_argument("-n", "--limit", type=int, default=100, help="default: %(default)s")
    listing.add_argument("--cursor")
    add = actions.add_parser("add", help="add an item, or a whole plan")
    add.add_argument("work_id", nargs="?", metavar="ID", help="if it is alone, it is the title")
    add.add_argument("given_title", nargs="?", metavar="TITLE")
    add.add_argument(
        "--plan", metavar="FILE", help="a JSON list of items with id, title, dependsOn…; - is stdin"
    )
    show = actions.add_parser("show", help="show an item, its dependencies and its latest events")
    show.add_argument("work_id", metavar="ID")
    show.add_argument("-n", "--limit", type=int, default=10, help="of its events (default: %(default)s)")
    change = actions.add_parser("set", help="change an item; an empty value takes an owner or a time away")
    change.add_argument("work_id", metavar="ID")
    change.add_argument("--status", help="such as done or cancelled; open retries a failed item")
    change.add_argument("--result", help="what the items that depend on it should know")
    change.add_argument("--fence", help="refuse the change if this claim is lost")
    for action in (add, change):
        action.add_argument("--title")
        action.add_argument("--description", help="all that whoever takes it needs to know")
        action.add_argument("-p", "--priority", help="0 (first) to 4, P0 to P4, high or low; 2 by default")
        action.add_argument("--owner", metavar="AGENT", help="only this agent or group is given it")
        action.add_argument("--not-before", metavar="WHEN", help="a span such as 2h, or ISO 8601")
        for name, field, metavar in (("--depends-on", "depends_on", "ID"), ("--tag", "tags", "TAG")):
            action.add_argument(
                name, dest=field, action="extend", type=_names, metavar=f"{metavar},…", help="may be repeated"
            )
    listing.add_argument("--project", help="only this one, and what has none (default: all)")
    add.add_argument("--project", help="default: this repository's; * for none")
    for action in (listing, add, show, change):
        add_json_flag(action)


def _names(text: str) -> list[str]:
    return [name.strip().removeprefix("work:") for name in text.split(",") if name.strip()]


async def run(args: argparse.Namespace) -> None:
    if getattr(args, "work_id", None):
        args.work_id = args.work_id.removeprefix("work:")  # as claims and mail name it
    async with connect_here(args.project, writes=True) if args.action == "add" else Bus.connect() as bus:
        await {"list": _list, "add": _add, "show": _show, "set": _set}[args.action](bus, args)


async def _list(bus: Bus, args: argparse.Namespace) -> None:
    work = bus.in_project(args.project).work
    board = await work.board(
        status=args.status,
        owner=args.owner,
        states=get_args(WorkState) if args.all else _UNFINISHED,
        limit=args.limit,
        cursor=args.cursor,
    )
    graph = await work.graph([row["work_id"] for row in board.rows]) if args.tree else None
    if args.json:
        reply = {"items": board.rows, "count": board.total, "states": board.counts}
        return show_json(
            reply | {"next_cursor": board.next_cursor} | ({"graph": asdict(graph)} if graph else {})
        )
    if graph:
        work_views.show_tree(graph, [row["work_id"] for row in board.rows])
    elif board.rows:
        work_views.show_board(board.rows)
    if board.counts:
        print("\n" + ", ".join(f"{number:,} {state}" for state, number in board.counts.items()))
    if board.next_cursor:
        print(f"More: repeat with `--cursor {board.next_cursor}`")
    elif not board.rows:
        is_whole = args.all or args.status or args.owner
        print("No such work." if is_whole else "No unfinished work. `--all` lists the rest.")


async def _add(connected: Bus, args: argparse.Namespace) -> None:
    bus = (await as_speaker(connected)).in_project(args.project)
    fields = {name: getattr(args, name) for name in _FIELDS if getattr(args, name)}
    if args.plan:
        if fields or args.work_id:
            raise InvalidArgument("give each item its own fields, and none beside the plan", field="plan")
        items = _read_plan(args.plan)
        planned = await bus.work.plan(items)
        work_ids = [str(item["id"]) for item in items]
    else:
        title = args.given_title or args.title
        if not (title or args.work_id):
            raise InvalidArgument('give a title, as in: acmi-bus work add "Fix the login"')
        fields["title"], needed = title or args.work_id, fields.pop("depends_on", ())
        work_ids = [args.work_id if title and args.work_id else await bus.work.unused_id(fields["title"])]
        planned = [await bus.work.create(work_ids[0], fields, depends_on=needed)]
    warnings = {work_id: each.warning for work_id, each in zip(work_ids, planned, strict=True)}
    if args.json:
        named = {"work_ids": work_ids} if args.plan else {"work_id": work_ids[0]}
        given = {name: warning for name, warning in warnings.items() if warning}
        return show_json(
            {"ok": True, **named, "position": max(p.position for p in planned), "warnings": given}
        )
    for work_id, warning in warnings.items():
        print(f"Added {plain(work_id)}")
        warn(warning and f"{work_id}: {warning}")


def _read_plan(file: str) -> Any:
    plan = json_file(file, "plan")
    items = plan.get("items") if isinstance(plan, dict) else plan
    if not isinstance(items, list):
        raise InvalidArgument("must hold a list of items, each with an id and a title", field="plan")
    return items


async def _show(bus: Bus, args: argparse.Namespace) -> None:
    item = await bus.work.get(args.work_id, events=args.limit)
    if item.profile is None and item.signals is None and not item.timeline:
        raise NotFound(f"there is no work item {args.work_id!r}; `acmi-bus work list --all` lists them")
    graph, dependents = await bus.work.graph([args.work_id]), await bus.work.dependents(args.work_id)
    if args.json:
        whole = asdict(replace(item, sessions=None)) | {
            "sessions": item.sessions.rows if item.sessions else []
        }
        return show_json(graph.items.get(args.work_id, {}) | whole | {"dependents": dependents})
    work_views.show_item(item, graph, dependents)


async def _set(bus: Bus, args: argparse.Namespace) -> None:
    changes = {name: getattr(args, name) for name in (*_FIELDS, "status", "result")}
    written = await (await as_speaker(bus)).work.update(args.work_id, **changes, fence=args.fence)
    row = (await bus.work.graph([args.work_id], limit=1)).items.get(args.work_id)
    if args.json:
        return show_json(
            {"ok": True, **(row or {}), "position": written.position, "warning": written.warning}
        )
    print(work_views.item_line(row) if row else f"Changed {plain(args.work_id)}")
    warn(written.warning)
