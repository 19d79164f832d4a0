import argparse
import sys
from dataclasses import asdict

from acmi_bus.cli.identity import as_in_environment, as_speaker
from acmi_bus.cli.json_input import json_argument
from acmi_bus.cli.output import add_json_flag, plain, show_json
from acmi_bus.cli.projects import connect_here
from acmi_bus.schemas import ids


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("entity", help="such as work:login; a bare name is a thread")
    parser.add_argument("summary", help="one line; @name reaches that agent")
    parser.add_argument("--source", help="who is speaking (default: ACMI_AGENT_ID, or user:<your login>)")
    parser.add_argument("--kind", default="event")
    parser.add_argument(
        "--to", action="append", metavar="NAME", help="an agent or user:NAME; may be repeated"
    )
    parser.add_argument("--tag", action="append", dest="tags", metavar="TAG", help="may be repeated")
    parser.add_argument(
        "--choice", action="append", dest="choices", metavar="TEXT", help="of a question; may be repeated"
    )
    parser.add_argument("--correlation-id", metavar="ID")
    parser.add_argument("--parent", metavar="ID", help="the correlation id that this answers")
    parser.add_argument("--payload", metavar="JSON", help="- reads it from stdin")
    parser.add_argument("--due", metavar="WHEN", help="a handoff's deadline, such as 2h")
    parser.add_argument(
        "--idempotency-key", metavar="KEY", help="a repeat within 24 hours stores nothing new"
    )
    parser.add_argument("--project", help="whose agents hear it (default: this repository's); * for all")
    parser.add_argument("--fence", help="refuse the post if this claim is lost")
    add_json_flag(parser)


async def run(args: argparse.Namespace) -> None:
    async with connect_here(args.project, writes=True) as connected:
        # A script may speak for a service or another agent, and may have no login.
        bus = (await (as_in_environment if args.source else as_speaker)(connected)).in_project(args.project)
        posted = await bus.timeline.append(
            ids.thread(args.entity, "entity"),
            summary=args.summary,
            source=args.source,
            kind=args.kind,
            correlation_id=args.correlation_id,
            parent_correlation_id=args.parent,
            tags=args.tags,
            payload=None if args.payload is None else json_argument(args.payload, "--payload"),
            to=args.to,
            due=args.due,
            choices=args.choices,
            idempotency_key=args.idempotency_key,
            fence=args.fence,
        )
    if args.json:
        fields = asdict(posted)
        return show_json({"ok": True, "open_requests": None} | fields.pop("notes") | fields)
    print(f"Posted at position {posted.position}, correlation id {plain(posted.event['correlationId'])}")
    for name in posted.unknown_mentions:
        print(f"No agent is called {plain(name)} yet; the mention waits until one appears.", file=sys.stderr)
    for name in posted.notes.get("absent", ()):
        print(f"Nobody is there now as {plain(name)}; the mail waits.", file=sys.stderr)
    for row in posted.notes.get("still_open", ()):
        position, summary = row["position"], plain(row["summary"])
        print(f"Still open: {summary}\n  To close it: acmi-bus answer {position} TEXT", file=sys.stderr)
    if "open_requests" in posted.notes:
        print("It answers nothing that is open. To answer one, pass its id as --parent:", file=sys.stderr)
        for row in posted.notes["open_requests"]:
            print(f"  {plain(row['correlationId'])}  {plain(row['summary'])}", file=sys.stderr)
