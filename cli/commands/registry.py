import argparse

from acmi_bus.bus import Bus
from acmi_bus.cli.output import add_json_flag, json_argument, plain, show_json, show_value
from acmi_bus.schemas import ids
from acmi_bus.schemas.paging import all_rows


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Agents can read acmi:registry:*, but no tool can change it."
    actions = parser.add_subparsers(dest="action", required=True)
    add_json_flag(actions.add_parser("list", help="list the entries"))
    for name, summary in (("get", "show an entry"), ("set", "write an entry"), ("delete", "delete an entry")):
        action = actions.add_parser(name, help=summary)
        action.add_argument("id")
        action.add_argument("--signals", action="store_true", help="its signals, rather than its profile")
        add_json_flag(action)
        if name == "set":
            action.add_argument("value", help="a JSON object; - reads it from stdin")
            action.add_argument("--merge", action="store_true", help="keep the keys that the value lacks")


async def run(args: argparse.Namespace) -> None:
    async with Bus.connect() as connected:
        bus = connected.as_operator()
        if args.action == "list":
            names = await all_rows(bus.entities.list, "registry")
            return show_json({"ids": names}) if args.json else print(*map(plain, names), sep="\n")
        entity = f"registry:{ids.segment(args.id, 'id')}"
        documents = bus.signals if args.signals else bus.profile
        key = ids.slot_key(entity, "signals" if args.signals else "profile")
        if args.action == "get":
            value = (await documents.read(entity)).value
            return show_json(value) if args.json else show_value(value)
        if args.action == "set":
            value = json_argument(args.value, "value")
            written = await documents.write(entity, value, mode="merge" if args.merge else "replace")
            position, done = written.position, "Wrote"
        else:
            deleted = await bus.keys.delete(key)
            position, done = deleted.position, "Deleted" if deleted.deleted else "There was no"
    return show_json({"ok": True, "key": key, "position": position}) if args.json else print(done, plain(key))
