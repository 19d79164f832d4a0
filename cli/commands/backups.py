import argparse
from dataclasses import asdict

from acmi_bus.bus import Backup, Bus, EmbeddedServer, InvalidArgument, Settings, restore_backup
from acmi_bus.cli.output import add_json_flag, counted, local_time, plain, show_json, show_table, size


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A restore takes every tenant back. What it replaces is kept, and listed as a backup."
    parser.add_argument("action", nargs="?", choices=["list", "make", "restore"], default="list")
    parser.add_argument("name", nargs="?", help="the backup to restore; default: the newest")
    add_json_flag(parser)


async def run(args: argparse.Namespace) -> None:
    settings = Settings.from_env()
    if settings.redis_url:
        raise InvalidArgument(
            "a Redis URL is set, and only the embedded store keeps backups of its own; use `acmi-bus export`"
        )
    if args.name is not None and args.action != "restore":
        raise InvalidArgument("only `restore` takes one", field="name")
    server = EmbeddedServer(settings.home, program=settings.store_program)
    if args.action == "list":
        return _show(server, as_json=args.json)
    if args.action == "make":
        async with Bus.connect(settings=settings) as bus:
            made = await bus.custody.back_up()
        if args.json:
            return show_json({"ok": True, "backup": made and _row(made)})
        return print(f"Made the backup {made.name}." if made else "The store has no events to back up.")
    backup, replaced = restore_backup(settings, args.name)
    server.start(settings.timeout_s)
    if args.json:
        return show_json({"ok": True, "backup": _row(backup), "replaced": replaced})
    print(f"The store is as it was at {local_time(backup.made_at)}.")
    print("Tokens that were revoked, and webhooks and notifiers that were removed, stay so.")
    print("If the backup is from another ACMI_HOME, the rest are disabled; see `acmi-bus consumer list`.")
    if replaced:
        print(f"To undo this: acmi-bus backups restore {replaced}")


def _show(server: EmbeddedServer, *, as_json: bool) -> None:
    backups = server.backups.all()
    if as_json:
        return show_json(
            {"ok": True, "folder": str(server.backups.path), "backups": list(map(_row, backups))}
        )
    if not backups:
        return print("There is no backup yet. To make one now: acmi-bus backups make")
    rows = [(each.name, local_time(each.made_at), size(each.size_bytes), _contents(each)) for each in backups]
    show_table(rows, ("name", "made", "size", "holds"))
    print(f"They are in {plain(server.backups.path)}. To go back to one: acmi-bus backups restore NAME")


def _contents(backup: Backup) -> str:
    if backup.is_replaced:
        return "what a restore replaced"
    if backup.sha256 is None:
        return "damaged"
    return f"{counted(backup.events, 'event')} of {counted(len(backup.heads), 'tenant')}"


def _row(backup: Backup) -> dict[str, object]:
    return asdict(backup) | {"events": backup.events}
