import argparse
import sys
from typing import get_args

from acmi_bus.bus import Bus, Hit, HitType, InvalidArgument
from acmi_bus.cli.output import add_json_flag, event_line, plain, show_json
from acmi_bus.schemas import ids, limits


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 1 if nothing is found. With --json, each post is whole."
    parser.add_argument("words", nargs="+", help="all must appear, in any case; part of a word will do")
    parser.add_argument(
        "--type", action="append", choices=get_args(HitType), help="only these; may be repeated"
    )
    parser.add_argument("--project", help="only this project's things, and those with none")
    parser.add_argument(
        "--in", dest="entity", action="append", help="only posts on this entity; a bare name is a thread"
    )
    parser.add_argument("--kind", help="only posts of this kind")
    parser.add_argument("--source", help="only posts from this source")
    parser.add_argument("--tag", help="only posts with this tag")
    parser.add_argument("--since", help="only posts and memories from this time on, such as 7d")
    parser.add_argument("--until", help="only posts and memories up to this time")
    parser.add_argument("-n", "--limit", type=int, default=20, help="how many to show (default: 20)")
    parser.add_argument("--cursor", help="go on from where an earlier search stopped")
    add_json_flag(parser)


async def run(args: argparse.Namespace) -> int:
    if args.limit < 1:
        raise InvalidArgument("must be at least 1", field="limit")
    filters = {name: getattr(args, name) for name in ("project", "kind", "source", "tag", "since", "until")}
    entities = [ids.thread(name, "entity") for name in args.entity or ()]
    hits: list[Hit] = []
    unsearched: list[str] = []
    cursor = args.cursor
    async with Bus.connect() as bus:
        while True:
            limit = min(args.limit - len(hits), limits.PAGE_ROWS)
            found = await bus.search(
                " ".join(args.words),
                types=args.type,
                entities=entities,
                limit=limit,
                cursor=cursor,
                **filters,
            )
            hits += found.rows
            unsearched += [phrase for phrase in found.unsearched if phrase not in unsearched]
            if (cursor := found.next_cursor) is None or len(hits) == args.limit:
                break
    if args.json:
        show_json({"hits": hits, "next_cursor": cursor, "unsearched": unsearched})
        return 0 if hits else 1
    for hit in hits:
        print(_line(hit))
    if not hits:
        print("Nothing more was found." if args.cursor else "Nothing was found.", file=sys.stderr)
    if cursor:
        print(f"There may be more: raise --limit, or add --cursor {cursor}", file=sys.stderr)
    for phrase in unsearched:
        print(f"Not searched: {phrase}.", file=sys.stderr)
    return 0 if hits else 1


def _line(hit: Hit) -> str:
    name = f"{hit['type']} {plain(hit['id'])}"
    if "post" in hit:
        return (
            f"{name}  {event_line({**hit['post'], 'source_key': hit['entity'], 'summary': hit['excerpt']})}"
        )
    notes = [hit.get("project"), hit["work"]["state"] if "work" in hit else None]
    if "memory" in hit and hit["memory"]["suppressed"]:
        notes.append("suppressed")
    noted = f" ({', '.join(filter(None, notes))})" if any(notes) else ""
    return f"{name}{plain(noted)}  {plain(hit['excerpt'])}".rstrip()
