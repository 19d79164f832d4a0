import argparse
import asyncio
import os
from dataclasses import replace
from pathlib import Path

from acmi_bus.cli.hosts.catalog import HOSTS
from acmi_bus.cli.imports import without_collection
from acmi_bus.mcp_server.window.repository import plain_folder, repository_of

# These start a server in the folder that the user works in. An editor or a desktop app may start it anywhere.
_STARTED_IN_WORKING_FOLDER = ("claude-code", "codex", "gemini", "copilot", "opencode", "mcp")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--host", choices=HOSTS, help="the host that starts this server, for one of its windows"
    )
    parser.add_argument("--agent", metavar="BASE", help="the base of window names (default: the host's name)")
    parser.add_argument("--url", help="pass every call to this shared server, with the token in ACMI_TOKEN")
    # Hosts end their servers with any of these, and a window must close on each.
    parser.set_defaults(service_process=True, stop_signals=("SIGTERM", "SIGINT", "SIGHUP"))


async def run(args: argparse.Namespace) -> None:
    # Or pydantic would look through every installed package for plugins.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    with without_collection():  # these take most of a second, and `--help` need not wait
        from pydantic import BaseModel

        # The MCP SDK defines hundreds of models, of which a session uses a few. This builds each when used.
        BaseModel.model_config["defer_build"] = True
        from acmi_bus.bus import Bus, Settings
        from acmi_bus.mcp_server.brief import is_brief
        from acmi_bus.mcp_server.stdio import serve_stdio
        from acmi_bus.mcp_server.window.window import Launch, is_on
        from acmi_bus.schemas import ids
        from acmi_bus.workers.stand_in import stand_in_for_worker

    settings, token = Settings.from_env(), os.environ.get("ACMI_TOKEN", "").strip() if args.url else ""
    launch = Launch(settings.home, project=settings.project, is_brief=is_brief())
    if name := args.host or (args.agent and "mcp"):
        folder, is_chosen = Path.cwd(), name in _STARTED_IN_WORKING_FOLDER
        launch = replace(
            launch,
            host=name,
            group=None if token else ids.agent(args.agent or name, "--agent"),
            is_leased=settings.agent is None,
            repository=repository_of(folder) or (plain_folder(folder) if is_chosen else None),
            keeps_last_words=is_on("ACMI_LAST_WORDS"),
        )
    if args.url:
        from acmi_bus.cli.hosts.server_entry import checked_url
        from acmi_bus.mcp_server.window.link import ServerLink
        from acmi_bus.mcp_server.window.relay import relay

        link = ServerLink(checked_url(args.url), token, settings.agent or launch.group, settings.timeout_s)
        return await relay(link, launch)
    called = asyncio.Event()
    async with Bus.connect(settings=settings) as bus:
        notifying = asyncio.create_task(stand_in_for_worker(bus, called))
        try:
            await serve_stdio(bus, launch, called)
        finally:
            notifying.cancel()
            await asyncio.wait([notifying])
