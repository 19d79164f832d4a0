"""A hook that no window's server has taken (see `main`): one run by hand, or for a host that calls a URL.

Whatever goes wrong, it prints nothing and exits 0.
"""

import argparse
import asyncio
import json
import logging
import os
import select
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from acmi_bus.cli.hosts.catalog import HOSTS, Host
from acmi_bus.cli.hosts.server_entry import checked_url, command_of, read_entry, settings_of
from acmi_bus.mcp_server.window.dialects import DIALECTS
from acmi_bus.mcp_server.window.hook_event import HookEvent, log_failure
from acmi_bus.mcp_server.window.repository import repository_of
from acmi_bus.schemas.errors import NotFound

logger = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("host", nargs="?", choices=DIALECTS, help="default: told from the event on stdin")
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
    moment = None
    try:
        fields = json.loads(sys.stdin.buffer.read().decode("utf-8-sig", errors="replace"))
        event = HookEvent(args.host or _host_of(fields["hook_event_name"]), fields, args.idle, os.environ)
        moment = event.moment
        if moment in (None, "end") or event.is_borrowed or (env := _settings(event, args)) is None:
            return 0
        text, status = await _answer(event, env, args.agent)
    except Exception as error:
        log_failure(moment, error)
        return 0
    (sys.stderr if status else sys.stdout).buffer.write(text.encode(errors="backslashreplace"))
    return status


def _host_of(event: str) -> str:
    """Codex's events look like Claude Code's, and take the same answers."""
    if event[0].islower():
        return "cursor"
    return "gemini" if event.startswith(("Before", "After")) else "claude-code"


def _settings(event: HookEvent, args: argparse.Namespace) -> dict[str, str] | None:
    """None if the event is not this command's to answer."""
    host = HOSTS[event.host]
    if not args.config:
        return dict(os.environ) | ({"ACMI_AGENT_ID": args.agent} if args.agent else {})
    if (entry := read_entry(host, args.config)) is None:
        raise NotFound(f"{args.config} has no acmi-bus server; run `acmi-bus setup {host.name} --write`")
    if "--host" in command_of(entry):
        logger.info("the hook did nothing: this window's server is not running, and only that knows its name")
        return None
    if args.config == host.user_files().servers and _project_has_its_own(host, event.fields):
        return None
    env = settings_of(host, entry)
    if "PATH" in env:
        os.environ["PATH"] = env["PATH"]  # where the embedded store's server is
    repository = repository_of(Path.cwd())
    return ({"ACMI_TENANT_ID": repository.tenant} if repository and repository.tenant else {}) | env


def _project_has_its_own(host: Host, fields: Any) -> bool:
    """A project's server replaces the user's, but both sets of hooks run; ours would mix two tenants."""
    assert host.project_files
    folder = Path((fields.get("workspace_roots") or [fields.get("cwd") or Path.cwd()])[0])
    files = (parent / host.project_files.servers for parent in (folder, *folder.parents))
    return any(file != host.user_files().servers and read_entry(host, file) for file in files)


async def _answer(event: HookEvent, env: dict[str, str], agent: str | None) -> tuple[str, int]:
    from acmi_bus.bus import Bus, Settings
    from acmi_bus.mcp_server.window.hooks import Hooks
    from acmi_bus.mcp_server.window.link import Link, OwnLink, ServerLink
    from acmi_bus.mcp_server.window.window import Launch, Window

    settings = Settings.from_env(env)
    agent = settings.agent or agent or event.host
    async with AsyncExitStack() as stack:
        link: Link
        if url := env.get("ACMI_URL", "").strip():
            link = ServerLink(checked_url(url), env.get("ACMI_TOKEN", "").strip(), agent, settings.timeout_s)
            await stack.enter_async_context(link.client)
        else:
            link = OwnLink(await stack.enter_async_context(Bus.connect(settings=settings, agent=agent)))
        launch = Launch(settings.home, project=settings.project)
        hooks = Hooks(Window(link, launch, event.session), is_resident=False)
        stack.push_async_callback(hooks.close)
        answering = asyncio.create_task(hooks.answer(event))
        stack.callback(answering.cancel)
        while not (await asyncio.wait([answering], timeout=1))[0]:
            if _host_is_gone():
                return "", 0
        return answering.result()


def _host_is_gone() -> bool:
    """Our parent is only a shell; but the host holds the other end of our stderr."""
    poll = select.poll()
    poll.register(sys.stderr, select.POLLOUT)
    return any(events & (select.POLLHUP | select.POLLERR) for _, events in poll.poll(0))
