"""`acmi-bus memory import` and `export`."""

import argparse
import sys
from pathlib import Path
from typing import Any

from acmi_bus.bus import Bus, Checkout
from acmi_bus.cli.memory_views import Outcome
from acmi_bus.cli.output import counted, plain
from acmi_bus.mcp_server.window.repository import repository_of
from acmi_bus.schemas.errors import InvalidArgument

_COUNTS = {
    "added": "added",
    "changed": "changed",
    "removed": "removed",
    "unchanged": "unchanged",
    "skipped": "left out, having been deleted or replaced here",
}


async def import_(bus: Bus, args: argparse.Namespace) -> Outcome:
    here = repository_of(Path.cwd())
    report = await bus.memory.import_markdown(
        args.paths,
        root=here and here.root,
        memory_class=args.memory_class,
        context=args.context,
        dry_run=args.dry_run,
    )

    def show(report: Any) -> None:
        counts = ", ".join(f"{report[name]:,} {words}" for name, words in _COUNTS.items() if report[name])
        whose = f"the project {bus.caller.project}" if bus.caller.project else "every project"
        print(plain(f"Read {counted(report['files'], 'file')} for {whose}: {counts or 'no points found'}."))
        if report["masked"]:
            print(f"Masked {counted(report['masked'], 'secret')}.")
        if args.dry_run:
            print("Nothing was written.")

    return report, show


async def export(bus: Bus, args: argparse.Namespace) -> Outcome:
    here = repository_of(Path.cwd())
    text = await bus.memory.export_markdown(
        args.context, retired=args.all, checkout=here and Checkout(here.root)
    )
    if args.file in (None, "-"):
        return {"markdown": text}, lambda _: print(text, end="")
    try:
        with Path(args.file).open("w" if args.force else "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise InvalidArgument(f"{args.file} exists; to replace it, add --force") from None
    except OSError as error:
        raise InvalidArgument(f"{args.file} cannot be written: {error.strerror}") from None
    return {"file": args.file}, lambda _: print(plain(f"Wrote {args.file}."), file=sys.stderr)
