import argparse

from acmi_bus.bus import Bus
from acmi_bus.cli.consumer_actions import (
    HEALTH_HEADER,
    add_action,
    add_actions,
    add_parked_actions,
    health,
    parse_start,
    run_parked_action,
)
from acmi_bus.cli.output import report, show_json, show_table


def configure(parser: argparse.ArgumentParser) -> None:
    actions = add_actions(parser, "show each consumer's lag")
    add_parked_actions(actions)
    reset = add_action(actions, "reset", "move a consumer's checkpoint")
    reset.add_argument(
        "--to",
        type=parse_start,
        required=True,
        metavar="WHERE",
        help="beginning, now, or the last position to skip",
    )
    add_action(actions, "remove", "forget a consumer that no longer runs")


async def run(args: argparse.Namespace) -> None:
    async with Bus.connect() as bus:
        if args.action == "list":
            await _list(bus, args)
        elif args.action == "reset":
            position = await bus.consumers.reset(args.name, args.to)
            report(args, {"position": position}, f"{args.name} goes on after position {position}.")
        elif args.action == "remove":
            await bus.consumers.remove(args.name)
            report(args, {"removed": args.name}, f"Removed {args.name}.")
        else:
            await run_parked_action(bus, args.name, args)


async def _list(bus: Bus, args: argparse.Namespace) -> None:
    consumers = await bus.consumers.list()
    if args.json:
        show_json({"consumers": consumers})
    elif consumers:
        rows = [(each["name"], each["position"], *health(each)) for each in consumers]
        show_table(rows, ("NAME", "POSITION", *HEALTH_HEADER))
    else:
        print("No consumers.")
