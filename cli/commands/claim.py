import argparse
import shlex
from pathlib import Path

from acmi_bus.bus import Bus, Claim, InvalidArgument
from acmi_bus.cli.claim_check import claims_on
from acmi_bus.cli.commands.fleet import TABLES
from acmi_bus.cli.identity import as_speaker
from acmi_bus.cli.output import add_json_flag, local_time, plain, show_json, show_table, warn
from acmi_bus.cli.projects import connect_here
from acmi_bus.mcp_server.window.paths import as_claimed
from acmi_bus.mcp_server.window.repository import repository_of
from acmi_bus.schemas.coordination import CLAIM_SECONDS

NOT_GRANTED = 3

_RESOURCE = "work:<id>, path:<file, folder or glob>, or any name"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"The exit status is {NOT_GRANTED} when nothing is granted, or a checked file is claimed."
    actions = parser.add_subparsers(dest="action", required=True)
    acquire = actions.add_parser("acquire", help="claim a resource, or several paths")
    following = actions.add_parser("next", help="claim the most urgent work item that is ready")
    renew = actions.add_parser("renew", help="extend a claim, or all of an agent's")
    release = actions.add_parser("release", help="give up a claim, or all of an agent's")
    free = actions.add_parser("free", help="end anyone's claim, in your own name, and tell its holder")
    free.add_argument("resource", help=_RESOURCE)
    release.add_argument("--failed", action="store_true", help="count this as a failed attempt at the item")
    release.add_argument("--note", help="for whoever takes the item next")
    listing = actions.add_parser("list", help="list the live claims")
    check = actions.add_parser("check", help="test whether another agent's claim covers any of these files")
    check.set_defaults(finds_its_bus=True)
    check.add_argument("paths", nargs="*", type=Path, metavar="PATH", help="from the current folder")
    check.add_argument("--agent", help="whose claims do not count (default: ACMI_AGENT_ID, or this window)")
    acquire.add_argument("resource", help=_RESOURCE)
    acquire.add_argument("paths", nargs="*", metavar="PATH", help="claimed with it, all or none")
    acquire.add_argument("--takeover", action="store_true", help="replace this agent's own claim")
    following.add_argument("--tag", help="only an item with this tag")
    listing.add_argument("resource", nargs="?", help="only the claims in the way of this")
    listing.add_argument("--holder")
    listing.add_argument("-n", "--limit", type=int, default=100)
    listing.add_argument("--cursor")
    for action in (acquire, following):
        action.add_argument(
            "--ttl", type=float, default=CLAIM_SECONDS, metavar="SECONDS", help="default: %(default)s"
        )
        action.add_argument("--wait", type=float, default=0, metavar="SECONDS", help="for it to come free")
    renew.add_argument("--ttl", type=float, metavar="SECONDS", help="default: as long as before")
    for action in (renew, release):
        action.add_argument("resource", nargs="?", help=_RESOURCE)
        action.add_argument("--fence", help="only the claim that was granted with this fence")
    for action in (acquire, following, renew, release):
        action.add_argument("--agent", help="default: ACMI_AGENT_ID")
    for action in (acquire, following, renew, release, free, listing, check):
        action.add_argument("--project", help="default: this repository's, or for list all; * for all")
        add_json_flag(action)


async def run(args: argparse.Namespace) -> int:
    if args.action == "check":
        return await _check(args)
    own = repository_of(Path.cwd())
    for name in vars(args).keys() & {"resource", "paths"}:
        setattr(args, name, as_claimed(getattr(args, name), own, Path.cwd()))
    # A person's list shows every project's claims.
    async with Bus.connect() if args.action == "list" else connect_here(writes=True) as bus:
        renews_all = args.action == "renew" and args.resource is None and args.fence is None
        if action := _renew_all if renews_all else _WITHOUT_GRANT.get(args.action):
            await action(bus, args)
            return 0
        claims, common = bus.claims, {"agent": args.agent, "project": args.project}
        if args.action == "renew":
            claim = await claims.renew(args.resource, fence=args.fence, ttl_s=args.ttl, **common)
        elif args.action == "next":
            claim = await claims.next(tag=args.tag, ttl_s=args.ttl, wait_s=args.wait, **common)
        elif args.paths:
            claim = await claims.acquire_paths(
                [args.resource, *args.paths],
                ttl_s=args.ttl,
                takeover=args.takeover,
                wait_s=args.wait,
                **common,
            )
        else:
            claim = await claims.acquire(
                args.resource, ttl_s=args.ttl, takeover=args.takeover, wait_s=args.wait, **common
            )
    if args.json:
        show_json(
            claim.summary() | ({"work_id": claim.item["work_id"], "item": claim.item} if claim.item else {})
        )
    else:
        print(_line(claim))
        warn(claim.warning)
    return 0 if claim else NOT_GRANTED


async def _check(args: argparse.Namespace) -> int:
    blocked = await claims_on(args.paths, args.agent, args.project)
    if args.json:
        show_json({"ok": not blocked, "blocked": blocked})
    for path, claim in () if args.json else blocked.items():
        until, holder = local_time(claim["expires_at"]), claim["holder"]
        ask = shlex.join(["acmi-bus", "post", "agent-coordination", "--to", holder, "MESSAGE"])
        print(plain(f"{path}: {holder} holds {claim['resource']} until {until}. To ask for it: {ask}"))
    return NOT_GRANTED if blocked else 0


def _line(claim: Claim) -> str:
    if not claim:
        return plain(f"Not granted: {claim.reason}.")
    held = ", ".join(dict.fromkeys([str(claim.resource), *claim.paths]))
    return plain(f"{claim.holder} holds {held} until {local_time(claim.expires_at)}; fence {claim.fence}")


async def _release(bus: Bus, args: argparse.Namespace) -> None:
    if not (args.agent or args.fence or bus.caller.agent):
        raise InvalidArgument(
            "is required; to end a claim that is not yours, use `claim free`", field="agent"
        )
    if not (args.resource or args.fence or args.failed or args.note):
        return await _release_all(bus, args)
    ended = await bus.claims.release(
        args.resource,
        agent=args.agent,
        project=args.project,
        fence=args.fence,
        failed=args.failed,
        note=args.note,
    )
    if args.json:
        return show_json(vars(ended))
    print(f"Released {plain(ended.resource)}." if ended.released else "That claim had already ended.")


async def _release_all(bus: Bus, args: argparse.Namespace) -> None:
    names = [ended.resource for ended in await bus.claims.release_all(args.agent, project=args.project)]
    if args.json:
        return show_json({"released": bool(names), "count": len(names), "resources": names})
    print("\n".join(f"Released {plain(name)}." for name in names) or "There is no claim to release.")


async def _free(bus: Bus, args: argparse.Namespace) -> None:
    freed = await (await as_speaker(bus)).claims.free(args.resource, project=args.project)
    if args.json:
        return show_json({"freed": freed})
    lines = [plain(f"Freed {claim['resource']}, and told {claim['holder']}.") for claim in freed]
    print("\n".join(lines) or "Nobody holds that. `acmi-bus claim list` shows every project's claims.")


async def _renew_all(bus: Bus, args: argparse.Namespace) -> None:
    renewed = await bus.claims.renew_all(args.agent, project=args.project, ttl_s=args.ttl)
    if args.json:
        return show_json({"claims": [claim.summary() for claim in renewed]})
    print("\n".join(map(_line, renewed)) or "There is no claim to renew.")


async def _list(bus: Bus, args: argparse.Namespace) -> None:
    page = await bus.claims.list(
        holder=args.holder, project=args.project, resource=args.resource, limit=args.limit, cursor=args.cursor
    )
    if args.json:
        return show_json({"claims": page.rows, "next_cursor": page.next_cursor})
    _, header, cells = TABLES["claims"]
    if page.rows:
        show_table(map(cells, page.rows), header)
    if page.next_cursor:
        print(f"More: repeat with `--cursor {page.next_cursor}`")
    elif not page.rows:
        print("No claims.")


_WITHOUT_GRANT = {"list": _list, "release": _release, "free": _free}
