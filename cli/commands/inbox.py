import argparse
import shlex

from acmi_bus.bus import Bus, InvalidArgument
from acmi_bus.cli.identity import as_speaker
from acmi_bus.cli.output import add_json_flag, counted, event_line, plain, show_json
from acmi_bus.schemas import ids

_OTHER_PEOPLE = 20


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("agent", nargs="?", help="an agent or user:NAME (default: ACMI_AGENT_ID, or you)")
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
    async with Bus.connect() as connected:
        is_anothers = args.agent and not ids.is_person(ids.member(args.agent))
        bus = connected if is_anothers else await as_speaker(connected)
        name = bus.caller.reading_as(args.agent)
        is_window = not ids.is_person(name) and await bus.windows.find(name)
        inbox = (await bus.as_window(name) if is_window else bus).inbox(name)
        if args.ack:
            await inbox.ack(args.ack)
        mail = await inbox.read(
            limit=args.limit, order="direct_only" if args.direct_only else "oldest", wait_s=args.wait
        )
        hints = await _hints(bus, name) if ids.is_person(name) and not args.json else []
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
    for hint in hints:
        print(plain(hint))


async def _hints(bus: Bus, reader: str) -> list[str]:
    """An agent has to guess what its person is called, so mail to other names must not go unseen."""
    others = [name for name in await bus.people.names() if name != reader][:_OTHER_PEOPLE]
    hints = [
        f"Mail waits for {name} too: acmi-bus inbox {shlex.quote(name)}"
        for name in others
        if await bus.inbox(name).unread()
    ]
    if questions := (await bus.fleet.counts())["needs_human"]:
        hints.append(f"A person is wanted for {counted(questions, 'question')}: acmi-bus answer")
    return hints
