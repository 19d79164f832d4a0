import argparse

from acmi_bus.bus import Bus
from acmi_bus.cli.commands.verify import as_json, show_differences
from acmi_bus.cli.output import add_json_flag, show_json
from acmi_bus.cli.progress import progress_bar


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The bus stays in use. What others wrote is kept, or set aside for `status` to show."
    parser.add_argument("--force", action="store_true", help="even if the log lacks events that views hold")
    add_json_flag(parser)


async def run(args: argparse.Namespace) -> None:
    async with Bus.connect() as bus, progress_bar() as on_progress:
        mended = await bus.custody.rebuild(force=args.force, on_progress=on_progress)
    if args.json:
        return show_json({"ok": True, **as_json(mended)})
    show_differences(mended)
    outcome = "now" if mended.differences else "already"
    print(f"The views {outcome} equal a replay of the log ({mended.position:,} events).")
