import argparse
from collections.abc import Mapping
from typing import Any

from acmi_bus.bus import Bus
from acmi_bus.cli.output import add_json_flag, local_time, plain, show_json
from acmi_bus.schemas import ids


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--since", default="24h", metavar="WHEN", help="today, yesterday, a span or a time (default: 24h)"
    )
    parser.add_argument("--project", help="only this project, and what has none (default: all)")
    parser.add_argument("-n", "--limit", type=int, default=20, help="rows in each section (default: 20)")
    add_json_flag(parser)


async def run(args: argparse.Namespace) -> None:
    async with Bus.connect() as bus:
        digest = await bus.in_project(args.project or "*").digest.get(args.since, limit=args.limit)
    if args.json:
        return show_json(digest)
    print(f"Since {local_time(digest['since'])}")
    if not digest["complete"]:
        print("There was too much to read, so this is only the latest part.")
    if not digest["projects"]:
        print("Nothing was finished, decided or failed, and nothing waits.")
    for project in digest["projects"]:
        print(f"\n{plain(project['project'] or 'No project')}")
        _show_sections(project)
    if any(project["waiting"] for project in digest["projects"]):
        print("\nTo answer what waits: acmi-bus answer POSITION TEXT")


def _show_sections(project: Mapping[str, Any]) -> None:
    lines = {"finished": _happened, "decided": _happened, "failed": _happened}
    for section, line in (lines | {"waiting": _request, "unfinished": _item}).items():
        rows, count = project[section], project["counts"][section]
        if count:
            print(f"  {section.capitalize()} ({count:,})")
        for row in rows:
            print(f"    {plain(line(row))}")
        if count > len(rows):
            print(f"    and {count - len(rows):,} more; --limit shows them")


def _happened(row: Mapping[str, Any]) -> str:
    what = f"{row['question']} → {row['summary']}" if "question" in row else row["summary"]
    notes = ", ".join(filter(None, ("cancelled" if row["kind"] == "cancelled" else None, row.get("by"))))
    return f"{local_time(row['at'])}  {row['entity']}  {what}{f' ({notes})' if notes else ''}"


def _request(row: Mapping[str, Any]) -> str:
    whom = "a person" if row["kind"] == "hitl-required" else ", ".join(row["to"]) or "anyone"
    overdue = " (overdue)" if row["overdue"] else ""
    asks = f"{ids.speaker_of(row)} asks {row.get('accepted_by', whom)}"
    return f"{row['position']}  {asks}: {row['summary']}{overdue}"


def _item(row: Mapping[str, Any]) -> str:
    state = f"claimed by {row['holder']}" if "holder" in row else row["state"]
    return "  ".join(filter(None, (f"work:{row['work_id']}", row.get("title"), f"({state})")))
