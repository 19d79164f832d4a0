import argparse
import shlex

from acmi_bus.bus import Bus, InvalidArgument
from acmi_bus.cli.output import add_json_flag, event_line, plain, show_json


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("agent", nargs="?", help="default: ACMI_AGENT_ID")
    parser.add_argument("--ack", metavar="TOKEN", help="first confirm the mail of this token, or `all`")
    parser.add_argument("--wait", type=float, default=0, metavar="SECONDS", help="for mail; at most 50")
    parser.add_argument("--direct-only", action="store_true")
    parser.add_argument("-n", "--limit", type=int, default=20)
    add_json_flag(parser)


async def run(args: argparse.Namespace) -> None:
    # Before the ack, so that a refused command changes nothing.
    if args.limit < 1:
        raise InvalidArgument("must be at least 1", field="--limit")
    if not args.wait >= 0:
        raise InvalidArgument("must be 0 or more seconds", field="--wait")
    async with Bus.connect() as bus:
        name = bus.caller.named(args.agent)
        inbox = (await bus.as_window(name) if await bus.windows.find(name) else bus).inbox(name)
        if args.ack:
            await inbox.ack(args.ack)
        mail = await inbox.read(
            limit=args.limit, order="direct_only" if args.direct_only else "oldest", wait_s=args.wait
        )
    events = [message.event for message in mail.messages]
    if args.json:
        return show_json({"messages": events, "ack_token": mail.ack_token, "unread": mail.unread})
    for event in events:
        print(f"{'*' if event['direct'] else ' '} {event_line(event)}")
    if events:
        confirm = f"acmi-bus inbox {plain(shlex.quote(inbox.agent))} --ack {mail.ack_token}"
        print(f"{mail.unread} unread (* direct). To confirm these: {confirm}")
    else:
        print("No unread mail." if not mail.unread else f"No direct mail; {mail.unread} unread broadcasts.")
