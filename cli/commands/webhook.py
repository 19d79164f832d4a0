import argparse
import sys
from typing import Any

from acmi_bus.bus import Bus
from acmi_bus.bus.consumers.webhooks import ATTEMPTS, BACKOFF_S, Webhook
from acmi_bus.cli.consumer_actions import (
    HEALTH_HEADER,
    add_action,
    add_actions,
    add_parked_actions,
    has_worker,
    health,
    parse_start,
    run_parked_action,
)
from acmi_bus.cli.output import report, show_json, show_table


def configure(parser: argparse.ArgumentParser) -> None:
    actions = add_actions(parser, "show each webhook and its lag")
    add = add_action(actions, "add", "register a URL, and print its signing secret")
    add.add_argument("url")
    feed = add.add_mutually_exclusive_group(required=True)
    feed.add_argument("--thread", help="a thread, or any entity, such as work:login")
    feed.add_argument("--inbox", metavar="AGENT", help="this agent's direct mail and broadcasts")
    add.add_argument(
        "--from",
        dest="start",
        type=parse_start,
        default="now",
        metavar="WHERE",
        help="now (default), beginning, or the last position to skip",
    )
    add.add_argument(
        "--attempts", type=int, default=ATTEMPTS, help="before an event is parked (default: %(default)s)"
    )
    add.add_argument(
        "--backoff",
        type=float,
        default=BACKOFF_S,
        metavar="SECONDS",
        help="the first pause; each is four times the last, up to an hour (default: %(default)s)",
    )
    add_action(actions, "rotate", "print a new secret; the old one signs too for a day")
    add_action(actions, "remove", "stop sending, and forget what is parked")
    add_parked_actions(actions)


async def run(args: argparse.Namespace) -> None:
    async with Bus.connect() as bus:
        webhooks = bus.webhooks
        if args.action == "list":
            await _list(bus, args)
        elif args.action == "add":
            webhook = await webhooks.add(
                args.name,
                args.url,
                thread=args.thread,
                inbox=args.inbox,
                start=args.start,
                attempts=args.attempts,
                backoff_s=args.backoff,
            )
            _show_secret(webhook, args)
            if not await has_worker(bus):
                print("Deliveries begin once `acmi-bus worker` or `acmi-bus serve` runs.", file=sys.stderr)
        elif args.action == "rotate":
            _show_secret(await webhooks.rotate(args.name), args)
        elif args.action == "remove":
            await webhooks.remove(args.name)
            report(args, {"removed": args.name}, f"Removed {args.name}.")
        else:
            await run_parked_action(bus, (await webhooks.get(args.name)).consumer, args)


def _show_secret(webhook: Webhook, args: argparse.Namespace) -> None:
    report(args, {**_describe(webhook), "secret": webhook.secret}, webhook.secret)


def _describe(webhook: Webhook) -> dict[str, Any]:
    return {"name": webhook.name, "origin": webhook.origin, "thread": webhook.thread, "inbox": webhook.inbox}


async def _list(bus: Bus, args: argparse.Namespace) -> None:
    statuses = {status["name"]: status for status in await bus.consumers.list()}
    rows = [
        {**statuses.get(webhook.consumer, {}), **_describe(webhook)} for webhook in await bus.webhooks.list()
    ]
    if args.json:
        show_json({"webhooks": rows})
    elif rows:
        show_table(
            [
                (
                    row["name"],
                    row["thread"] or f"inbox of {row['inbox']}",
                    row["origin"],
                    *health(row),
                )
                for row in rows
                if "lag" in row  # else it is being removed
            ],
            ("NAME", "SENDS", "TO", *HEALTH_HEADER),
        )
    else:
        print("No webhooks.")
