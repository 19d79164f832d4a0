import argparse
import sys
from dataclasses import asdict

from acmi_bus.bus import Bus, InvalidArgument
from acmi_bus.cli.output import add_json_flag, counted, plain, show_json
from acmi_bus.cli.progress import progress_bar


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The bus stays in use. Deleted content is left out. `acmi-bus import` restores the file."
    parser.add_argument("file", metavar="FILE", help="- writes to stdout")
    parser.add_argument(
        "--force", action="store_true", help="replace FILE even if it is not an earlier backup of this log"
    )
    add_json_flag(parser)


async def run(args: argparse.Namespace) -> None:
    to_stdout = args.file in ("-", "/dev/stdout")
    if to_stdout and args.json:
        raise InvalidArgument("stdout already carries the backup; name a file, or omit this", field="--json")
    async with Bus.connect() as bus, progress_bar() as on_progress:
        file = sys.stdout.buffer if to_stdout else args.file
        exported = await bus.custody.export(file, overwrite=args.force, on_progress=on_progress)
    if exported.foreign_keys:
        print(
            f"acmi-bus: the backup lacks {exported.foreign_keys:,} keys that others wrote and the log "
            "does not hold; `acmi-bus adopt --dry-run` shows which can be brought in",
            file=sys.stderr,
        )
    if args.json:
        show_json({"ok": True, "file": args.file, **asdict(exported)})
    elif not to_stdout:
        print(f"Wrote {counted(exported.events, 'event')} to {plain(args.file)}.")
