import argparse
from dataclasses import asdict

from acmi_bus.bus import Bus
from acmi_bus.cli.output import add_json_flag, plain, show_json, show_table
from acmi_bus.cli.progress import progress_bar

_SHOWN = 20


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Only what has already been deleted is erased. The bus stays in use."
    parser.add_argument("--yes", "--confirm", action="store_true", help="erase; without it, only preview")
    add_json_flag(parser)


async def run(args: argparse.Namespace) -> None:
    async with Bus.connect() as bus, progress_bar() as on_progress:
        job = bus.custody.purge if args.yes else bus.custody.preview_purge
        found = await job(on_progress=on_progress)
    if args.json:
        return show_json({"ok": True, "dry_run": not args.yes, **asdict(found)})
    if not found.deleted_keys:
        return print("Nothing has been deleted, so there is nothing to purge.")
    if found.keys:
        rows = [(key, f"{count:,}") for key, count in found.keys.items()]
        show_table(rows[:_SHOWN], ("deleted key", "events"))
    if len(found.keys) > _SHOWN:
        print("... and more; --json lists up to 1,000")
    what = f"{found.events:,} events ({found.size_bytes:,} bytes) and {found.set_aside:,} set-aside values"
    if not args.yes:
        if not bus.settings.redis_url:
            print("One new backup would replace those that the embedded store has made of itself.")
        for name in found.only_copies:
            print(f"{plain(name)} would stay, since it may be the only copy of events that the store lacks.")
        return print(f"A purge would erase {what}, and rewrite Redis's files. To do so: acmi-bus purge --yes")
    print(f"Erased {what}. Exports made before the deletions still hold them.")
    for step in found.left_to_do:
        print(f"Still to do: {plain(step)}")
