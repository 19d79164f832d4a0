import argparse
import shlex
from collections import Counter
from dataclasses import asdict

from acmi_bus.bus import Bus
from acmi_bus.cli.output import add_json_flag, plain, show_json, show_table
from acmi_bus.cli.progress import progress_bar

_SHOWN = 20  # of each outcome


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Safe to repeat: each run adds only what other programs have written since the last."
    parser.add_argument("--from", dest="url", metavar="URL", help="another Redis, which is only read")
    parser.add_argument("--prefix", help="of the old keys, such as acmi:madez: (acmi-mcp 2.0) or acme:acmi:")
    parser.add_argument("--dry-run", action="store_true", help="report what would happen")
    parser.add_argument("--prefer-source", action="store_true", help="in a conflict, take the old store's")
    parser.add_argument(
        "--convert",
        action="store_true",
        help="in place, give hashes, lists and streams ACMI's types; stop the scripts that write them first",
    )
    add_json_flag(parser)


async def run(args: argparse.Namespace) -> None:
    async with Bus.connect() as bus, progress_bar() as on_progress:
        done = await bus.custody.adopt(
            args.url,
            prefix=args.prefix,
            dry_run=args.dry_run,
            prefer_source=args.prefer_source,
            convert=args.convert,
            on_progress=on_progress,
        )
    if args.json:
        return show_json({"ok": True, **asdict(done), "notes": [note._asdict() for note in done.notes]})
    counts, rows = Counter[str](), []
    for key, outcome, reason in done.notes:
        counts[outcome] += 1
        if counts[outcome] <= _SHOWN:
            rows.append((outcome, key, reason))
    show_table(sorted(rows))
    if len(rows) < len(done.notes):
        print(f"... and {len(done.notes) - len(rows):,} more; --json lists them all")
    verb = "Would add" if done.dry_run else "Added"
    print(f"{verb} {done.events:,} events from {done.keys:,} keys under {plain(done.prefix)}*.")
    if counts["kept"]:
        print("A kept key is unchanged and `acmi_get` reads it, but it is not in the log or in a backup.")
    if counts["waiting"]:
        print(
            "A waiting key can be read and its script can go on writing, but it is not in the log or in a "
            "backup. Once that script has stopped, add --convert."
        )
    if counts["conflict"]:
        print("In a conflict the value here stays; --prefer-source takes the old store's.")
    for prefix in done.other_prefixes:
        command = f"acmi-bus adopt {'--from URL ' * bool(args.url)}--prefix {shlex.quote(prefix)}"
        print(plain(f"Keys under {prefix}* were left alone. To bring them into this tenant: {command}"))
