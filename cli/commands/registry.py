import argparse

from acmi_bus.bus import Bus
from acmi_bus.cli.json_input import json_argument
from acmi_bus.cli.output import add_json_flag, plain, show_json, show_value


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Agents can read acmi:registry:*, but no tool can change it."
    actions = parser.add_subparsers(dest="action", required=True)
    add_json_flag(actions.add_parser("list", help="list the entries"))
    for name, summary in (("get", "show an entry"), ("set", "write an entry"), ("delete", "delete an entry")):
        action = actions.add_parser(name, help=summary)
        action.add_argument("name", help="what follows acmi:registry: in its key")
        action.add_argument("--signals", action="store_true", help="its signals, rather than the entry")
        add_json_flag(action)
        if name == "set":
            action.add_argument("value", help="a JSON object; - reads it from stdin")
            action.add_argument("--merge", action="store_true", help="keep the keys that the value lacks")


async def run(args: argparse.Namespace) -> None:
    async with Bus.connect() as connected:
        bus = connected.as_operator()
        if args.action == "list":
            names = await bus.registry.names()
            return show_json({"ids": names}) if args.json else print(*map(plain, names), sep="\n")
        name = f"{args.name}:signals" if args.signals else args.name
        if args.action == "get":
            value = (await bus.registry.read(name)).value
            return show_json(value) if args.json else show_value(value)
        if args.action == "set":
            value = json_argument(args.value, "value")
            written = await bus.registry.write(name, value, mode="merge" if args.merge else "replace")
            key, position, done = written.key, written.position, "Wrote"
        else:
            deleted = await bus.registry.delete(name)
            key, position = deleted.key, deleted.position
            done = "Deleted" if deleted.deleted else "There was no"
    return show_json({"ok": True, "key": key, "position": position}) if args.json else print(done, plain(key))
