import argparse
import shutil
import signal
import sys

from acmi_bus.bus import InvalidArgument
from acmi_bus.cli.projects import connect_here
from acmi_bus.schemas.coordination import LONGEST_CLAIM_SECONDS
from acmi_bus.schemas.times import span_ms

CAPPED = 3

_MAX_JOBS = 100


def _count(text: str, limit: int = 1_000_000) -> int:
    if not text.isdecimal() or len(text) > len(str(limit)) or not 0 < int(text) <= limit:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 to {limit:,}")
    return int(text)


def _seconds(text: str) -> float:
    seconds = (span_ms(text) or span_ms(f"{text}s") or 0) / 1000
    if not 0 < seconds <= LONGEST_CLAIM_SECONDS:
        raise argparse.ArgumentTypeError("must be seconds, or a span such as 20m or 2h; over 0 and up to 30d")
    return seconds


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --agent ID [options] -- COMMAND [ARGUMENT ...]"
    parser.epilog = f"With --drain, the exit status is {CAPPED} if a cap kept it from starting something."
    add = parser.add_argument
    add("--agent", metavar="ID", help="who the command is (default: ACMI_AGENT_ID)")
    add("--project", help="take its items, and those with none (default: this repository's); * for all")
    add("--drain", action="store_true", help="exit once nothing is left to take")
    add("--done-on-success", action="store_true", help="exit status 0 means that the item is done")
    add(
        "-j",
        "--jobs",
        type=lambda text: _count(text, _MAX_JOBS),
        default=1,
        metavar="N",
        help="how many commands may run at once (default: 1)",
    )
    add("--timeout", type=_seconds, default="1h", metavar="SPAN", help="for each command (default: 1h)")
    add("--starts-per-hour", type=_count, metavar="N", help="a cap on all starts (default: none)")
    add(
        "--wakes-per-hour",
        type=_count,
        default=60,
        metavar="N",
        help="a cap on the starts that agents cause, by mail and by new items each (default: 60)",
    )
    add(
        "--ttl",
        type=_seconds,
        default="2m",
        metavar="SPAN",
        help="how long a claim outlasts a killed runner, or a command an outage (default: 2m)",
    )
    add("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="is given the brief on stdin")
    is_nohup = sys.platform == "win32" or signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    parser.set_defaults(stop_signals=("SIGTERM", "SIGINT", *(() if is_nohup else ("SIGHUP",))))


async def run(args: argparse.Namespace) -> int:
    from acmi_bus.cli.runner.guard import guarding
    from acmi_bus.cli.runner.runner import Options, Runner

    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if sys.platform == "win32":
        raise InvalidArgument("`run` needs process groups; on Windows, use WSL")
    if not command:
        raise InvalidArgument("give a command, as in: acmi-bus run --agent coder -- claude -p")
    if shutil.which(command[0]) is None:
        raise InvalidArgument(
            f"there is no program {command[0]!r} that can be run; for a shell's syntax, use: sh -c '…'"
        )
    options = Options(
        command=command,
        timeout_s=args.timeout,
        ttl_s=args.ttl,
        done_on_success=args.done_on_success,
        jobs=args.jobs,
        drain=args.drain,
        starts_per_hour=args.starts_per_hour,
        wakes_per_hour=args.wakes_per_hour,
    )
    async with connect_here(args.project, writes=True) as bus:
        if not (agent := args.agent or bus.caller.agent):
            raise InvalidArgument("is required, unless ACMI_AGENT_ID is set", field="agent")
        with guarding() as guard:
            return 0 if await Runner(bus.as_agent(agent), options, guard).run() else CAPPED
