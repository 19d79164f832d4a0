"""What `consumer`, `webhook` and `notify` share, since a webhook or a notifier is a consumer."""

import argparse
from collections.abc import Mapping
from typing import Any

from acmi_bus.bus import Bus, InvalidArgument
from acmi_bus.bus.consumers.progress import Start
from acmi_bus.cli.output import add_json_flag, local_time, report, show_table

HEALTH_HEADER = ("LAG", "WAITING", "PARKED", "STATE")


def add_actions(parser: argparse.ArgumentParser, list_help: str) -> Any:
    """Without an action, the command lists."""
    add_json_flag(parser)
    parser.set_defaults(action="list")
    actions = parser.add_subparsers(title="actions", metavar="ACTION")
    add_action(actions, "list", list_help, named=False)
    return actions


def add_action(actions: Any, action: str, summary: str, *, named: bool = True) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = actions.add_parser(action, help=summary, description=summary)
    parser.set_defaults(action=action)
    # With no default of its own, `--json` counts before the action as well as after it.
    parser.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print JSON")
    if named:
        parser.add_argument("name")
    return parser


def add_parked_actions(actions: Any) -> None:
    add_action(actions, "parked", "list the events that could not be delivered")
    retry = add_action(
        actions,
        "retry",
        "try parked events again; with no position, also end a pause and enable a disabled webhook",
    )
    retry.add_argument("positions", nargs="*", type=int, metavar="position", help="default: all")
    discard = add_action(actions, "discard", "give up on parked events")
    discard.add_argument("positions", nargs="*", type=int, metavar="position")
    discard.add_argument("--all", action="store_true")


def parse_start(text: str) -> Start:
    if text.isdecimal():
        return int(text)
    if text not in ("beginning", "now"):
        raise argparse.ArgumentTypeError("use beginning, now or a position")
    return "beginning" if text == "beginning" else "now"


async def run_parked_action(bus: Bus, consumer: str, args: argparse.Namespace) -> None:
    if args.action == "retry":
        count = await bus.consumers.retry(consumer, *args.positions)
        report(
            args,
            {"retrying": count},
            f"Parked events that {consumer} will try again when it runs: {count:,}.",
        )
    elif args.action == "discard":
        if args.all == bool(args.positions):
            raise InvalidArgument("name the events to give up on, or pass --all", field="position")
        count = await bus.consumers.discard(consumer, *args.positions)
        report(args, {"discarded": count}, f"Parked events discarded: {count:,}.")
    elif not (parked := await bus.consumers.parked(consumer)) or args.json:
        report(args, {"parked": parked}, "Nothing is parked.")
    else:
        show_table(
            [
                (n["position"], n["type"], n["attempts"], local_time(n["parked_at"]), n["error"])
                for n in parked
            ],
            ("POSITION", "TYPE", "ATTEMPTS", "PARKED", "ERROR"),
        )


def health(status: Mapping[str, Any]) -> tuple[str, ...]:
    state = "disabled" if status["disabled"] else "running" if status["running"] else "not running"
    return (
        f"{status['lag']:,}",
        f"{status['lag_s']:,.0f} s",
        f"{status['parked']:,}",
        f"{state}; {status['error']}" if status["error"] else state,
    )


async def has_worker(bus: Bus) -> bool:
    return any(group["worker"] for group in (await bus.log.pulse())["groups"].values())
