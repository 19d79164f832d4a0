"""What a host runs at each moment of a session. Whatever goes wrong, it prints nothing and exits 0."""

import argparse
import json
import logging
import os
import select
import signal
import sys
from pathlib import Path
from typing import Any

from acmi_bus.bus import Settings
from acmi_bus.cli.hosts.catalog import HOSTS, Host, Moment
from acmi_bus.cli.hosts.link import Link, RedisLink, ServerLink
from acmi_bus.cli.hosts.server_entry import read_entry, settings_of
from acmi_bus.schemas import ids
from acmi_bus.schemas.errors import BusError, NotFound

logger = logging.getLogger(__name__)

_WAKE = 2  # the exit status at which Claude Code shows the model our stderr


def configure(parser: argparse.ArgumentParser) -> None:
    with_hooks = [name for name, host in HOSTS.items() if host.hooks]
    parser.add_argument("host", nargs="?", choices=with_hooks, help="default: told from the event on stdin")
    parser.add_argument("--agent", metavar="ID", help="where neither --config nor a token names the agent")
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="take settings from the host's MCP config"
    )
    parser.add_argument(
        "--idle", action="store_true", help="wait for direct mail, then exit 2 to wake the agent"
    )


async def run(args: argparse.Namespace) -> int:
    if sys.stdin.isatty():
        print("Hosts run this command and pass it an event as JSON; see `acmi-bus setup`.", file=sys.stderr)
        return 1
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a call to a server blocks the event loop
    moment = None
    try:
        event = json.loads(sys.stdin.buffer.read().decode("utf-8-sig", errors="replace"))
        host = HOSTS[args.host] if args.host else _host_of(event)
        assert host.hooks
        moment = "idle" if args.idle else host.hooks.events.get(event["hook_event_name"])
        if not moment or _is_not_for_us(host, moment, event, args.config):
            return 0
        text = await _deliver(host, moment, event, args)
    except Exception as error:
        # Said once a session, where the host's debug log shows it; some hosts show stderr to the user.
        level = logging.WARNING if moment == "start" else logging.INFO
        logger.log(level, "the hook did nothing: %s", error if isinstance(error, BusError) else repr(error))
        return 0
    if text and moment == "idle":
        sys.stderr.buffer.write(text.encode(errors="backslashreplace"))
        return _WAKE
    if text:
        stops = moment == "stop"
        print(
            json.dumps(
                host.hooks.interruption(text) if stops else host.hooks.context(event["hook_event_name"], text)
            )
        )
    return 0


def _host_of(event: dict[str, Any]) -> Host:
    """Codex's events look like Claude Code's, and take the same answers."""
    name = event["hook_event_name"]
    return next(
        (host for host in HOSTS.values() if host.hooks and name in host.hooks.events), HOSTS["claude-code"]
    )


def _is_not_for_us(host: Host, moment: Moment, event: dict[str, Any], config: Path | None) -> bool:
    if "cursor_version" in event and host.name != "cursor":
        return True  # Cursor also runs the hooks that it finds in Claude Code's settings
    if moment == "stop" and (event.get("stop_hook_active") or event.get("loop_count")):
        return True  # this turn's end has had its one interruption
    if moment == "stop" and event.get("status", "completed") != "completed":
        return True  # the user pressed stop
    if moment == "idle" and _is_headless():
        return True
    return config == host.user_files().servers and _project_has_its_own(host, event)


def _is_headless() -> bool:
    """`claude -p` waits for background hooks before it exits."""
    entrypoint = os.environ.get("CLAUDE_CODE_ENTRYPOINT", "")
    return entrypoint.startswith("sdk") or os.environ.get("CLAUDE_CODE_SESSION_ATTENDED") == "0"


def _project_has_its_own(host: Host, event: dict[str, Any]) -> bool:
    """A project's server replaces the user's, but both sets of hooks run; ours would mix two tenants."""
    assert host.project_files
    roots = event.get("workspace_roots") or [event.get("cwd") or Path.cwd()]
    folder = Path(roots[0])
    files = (parent / host.project_files.servers for parent in (folder, *folder.parents))
    return any(file != host.user_files().servers and read_entry(host, file) for file in files)


async def _deliver(host: Host, moment: Moment, event: dict[str, Any], args: argparse.Namespace) -> str:
    from acmi_bus.cli.hosts.session_mail import SessionMail  # needs fcntl, so on Windows it gives up here

    if not args.config:
        env = dict(os.environ) | ({"ACMI_AGENT_ID": args.agent} if args.agent else {})
    else:
        if (entry := read_entry(host, args.config)) is None:
            raise NotFound(f"{args.config} has no acmi-bus server; run `acmi-bus setup {host.name} --write`")
        env = settings_of(host, entry)
        if "PATH" in env:
            os.environ["PATH"] = env["PATH"]  # where the embedded store's server is
    settings = Settings.from_env(env)
    agent = settings.agent or ids.agent(args.agent or host.name)
    link: Link
    if url := env.get("ACMI_URL", "").strip():
        link = ServerLink(url, env.get("ACMI_TOKEN", "").strip(), agent)
    else:
        link = RedisLink(settings, agent)
    mail = SessionMail(link, settings, str(event.get("conversation_id") or event.get("session_id")))
    try:
        match moment:
            case "start":
                return await mail.start()
            case "busy":  # what a subagent is shown never reaches the agent that the mail is for
                return await mail.busy(
                    shows_mail=not event.get("agent_id"),
                    just_claimed="acmi_claim" in str(event.get("tool_name")),
                )
            case "stop":
                return await mail.stop()
            case "idle":
                return await mail.idle(_host_is_gone)
    finally:
        await link.close()


def _host_is_gone() -> bool:
    """Our parent is only a shell; but the host holds the other end of our stderr."""
    poll = select.poll()
    poll.register(sys.stderr, select.POLLOUT)
    return any(events & (select.POLLHUP | select.POLLERR) for _, events in poll.poll(0))
