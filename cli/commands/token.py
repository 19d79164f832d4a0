import argparse
import sys
from dataclasses import asdict

from acmi_bus.bus import Bus, InvalidArgument, NewToken, Token
from acmi_bus.cli.identity import as_speaker
from acmi_bus.cli.output import add_json_flag, local_time, plain, show_json, show_table


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    create = actions.add_parser("create", help="print a new token; from then on every client needs one")
    create.add_argument("--agent", metavar="ID", help="the only agent that it can act as")
    create.add_argument(
        "--human", nargs="?", const="", metavar="NAME", help="a person's token instead (default: your login)"
    )
    create.add_argument("--tenant", help="the only tenant that it can reach; default: ACMI_TENANT_ID")
    create.add_argument("--read-only", action="store_true")
    create.add_argument("--expires", metavar="WHEN", help="a span such as 12h or 30d, or a time")
    listing = actions.add_parser("list", help="show the tokens of every tenant, without their secrets")
    revoke = actions.add_parser("revoke", help="end a token, and whatever was granted with it")
    revoke.add_argument("token", metavar="ID", help="an id from `list`, the token itself, or - for stdin")
    for action in (create, listing, revoke):
        add_json_flag(action)


async def run(args: argparse.Namespace) -> None:
    async with Bus.connect() as bus:
        if args.action == "create":
            new = await _create(bus, args)
            return show_json({"token": new.secret, **_fields(new.token)}) if args.json else print(new.secret)
        if args.action == "revoke":
            token = await bus.tokens.revoke(sys.stdin.read() if args.token == "-" else args.token)
            done = f"Revoked {token.id}, a token of {plain(token.agent)}."
            return show_json(_fields(token)) if args.json else print(done)
        tokens = await bus.tokens.list()
    if args.json:
        show_json({"tokens": [_fields(token) | {"expired": token.expired} for token in tokens]})
    elif tokens:
        show_table(map(_row, tokens), ("ID", "AGENT", "TENANT", "ACCESS", "CREATED", "EXPIRES"))
    else:
        print("No tokens.")


async def _create(bus: Bus, args: argparse.Namespace) -> NewToken:
    human, name = args.human is not None, args.human or args.agent
    if (args.human and args.agent) or not (human or name):
        raise InvalidArgument("give either --agent ID, or --human for a person")
    if human:
        bus = await as_speaker(bus)
    return await bus.tokens.create(
        name or str(bus.caller.name),
        human=human,
        tenant=args.tenant,
        read_only=args.read_only,
        expires=args.expires,
    )


def _fields(token: Token) -> dict[str, object]:
    return asdict(token) | {"human": token.human}


def _row(token: Token) -> tuple[str, ...]:
    expiry = "expired" if token.expired else local_time(token.expires_at) if token.expires_at else "never"
    access = "read-only" if token.read_only else "read, write"
    return token.id, token.agent, token.tenant or "-", access, local_time(token.created_at), expiry
