"""Parses the command line, importing only the command that was asked for."""

import argparse
import importlib
import os
import sys
from functools import partial
from pathlib import Path

from acmi_bus.cli.hosts import settings_file
from acmi_bus.cli.imports import without_collection

COMMANDS = {
    "mcp": "serve one MCP host over stdio",
    "serve": "serve a whole fleet over HTTP, with the console and the workers",
    "worker": "run the projector, fan-out and job workers",
    "setup": "connect the installed agent hosts to the bus",
    "doctor": "check the store, each host and mail, and say how to mend what is wrong",
    "hook": "tell a host's agent about its mail (hosts call this)",
    "demo": "watch three agents hand work over, on a throwaway store",
    "status": "show the store, what takes its room, its last backup and each projection's lag",
    "down": "stop the embedded store",
    "post": "post an event",
    "get": "show an entity or a key",
    "tail": "follow events as they happen",
    "search": "find posts, work, agents, claims and memories by their words",
    "chain": "show a correlation chain as a tree",
    "inbox": "read or acknowledge your mail, or an agent's",
    "answer": "answer the questions that wait for a person",
    "digest": "show what was finished, decided and failed, and what still waits",
    "notify": "be told on your phone, in chat or by mail when agents need you",
    "fleet": "show who is alive, who holds what, and what is waiting",
    "work": "list, add, show and change work items",
    "claim": "acquire, renew, release, free or list claims, or check files against them",
    "run": "start a command for each ready work item, and for an agent's mail",
    "history": "show every change to an entity, or its state at some time",
    "memory": "store, recall and manage memories",
    "registry": "read or write the protected registry",
    "token": "create, list or revoke access tokens",
    "webhook": "register URLs that receive a thread or an inbox",
    "consumer": "inspect consumers and retry parked events",
    "verify": "check the views against a replay of the log",
    "rebuild": "make the views equal to a replay of the log",
    "backups": "list the embedded store's own backups, make one, or go back to one",
    "export": "back up one tenant, or with --all the whole store",
    "import": "restore a backup, or bring in a polypack store",
    "adopt": "turn what acmi-mcp stored, or still writes, into events",
    "purge": "erase deleted content from the log",
    "archive": "compress old events, which every read still finds",
    "retention": "show or set when events are archived and forgotten, or forget old ones now",
}
_WITHOUT_REPOSITORY = ("setup", "doctor", "hook", "demo", "down", "backups")
# These serve a store, are told which by a host, or are about the embedded one by name.
_WITH_ANY_STORE = (*_WITHOUT_REPOSITORY, "mcp", "serve", "worker")

# The SDK's arguments that commands know by another name.
_SYNONYMS = {
    "edge_types": "edge_type",
    "entities": "entity",
    "events": "limit",
    "items": "plan",
    "max_depth": "depth",
    "memory_id": "id",
    "neighbor_limit": "neighbors",
    "overwrite": "force",
    "parent_correlation_id": "parent",
    "query": "words",
    "relationship": "type",
    "resource": "paths",
    "start_id": "id",
    "token": "ack",
    "types": "type",
    "work_id": "work",
}


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"acmi-bus {version('acmi-bus')}")
        parser.exit()


def _option_for(command: argparse.ArgumentParser, words: list[str], field: str) -> str:
    """An error's field, as the option or argument of this command that gave it."""
    wanted = (field, field.removesuffix("_s"), _SYNONYMS.get(field))
    for action in command._actions:  # noqa: SLF001  (argparse has no public list of them)
        if action.dest in wanted:
            return max(action.option_strings, key=len, default=action.dest)
        choices = action.choices if isinstance(action.choices, dict) else {}
        chosen = next((choices[word] for word in words if word in choices), None)
        if isinstance(chosen, argparse.ArgumentParser):
            return _option_for(chosen, words, field)
    return field


def _take_tenant_from_git() -> None:
    """So that every worktree, host and command agrees on the tenant that `setup --project` recorded."""
    from acmi_bus.mcp_server.window.repository import repository_of

    is_named = os.environ.get("ACMI_TENANT_ID", "").strip()
    if not is_named and (found := repository_of(Path.cwd())) and found.tenant:
        os.environ["ACMI_TENANT_ID"] = found.tenant


def _configure(command: argparse.ArgumentParser, name: str) -> None:
    with without_collection():
        module = importlib.import_module(f"acmi_bus.cli.commands.{'import_' if name == 'import' else name}")
    module.configure(command)
    if name in ("mcp", "hook"):
        command.add_argument("--settings", metavar="FILE", help="a JSON file of further settings")
    command.set_defaults(run=module.run)


def dispatch(words: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="acmi-bus", description="Shared state, messaging and memory for a fleet of AI agents."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    chosen = words[0] if words and words[0] in COMMANDS else None
    for name in [chosen] if chosen else COMMANDS:  # only help and a misspelt command need them all
        summary = COMMANDS[name]
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
    if chosen:
        _configure(command, chosen)
    # To a host, a hook's status 2 means "block this turn"; a mistake of ours must never say that.
    usage_status = 1 if chosen == "hook" else 2
    try:
        args = parser.parse_args(words or ["--help"])
        if not chosen:  # as with `acmi-bus -- status`
            parser.error("the command must come first")
    except SystemExit as stop:
        raise SystemExit(stop.code and usage_status) from None
    try:
        os.environ.update(settings_file.named_by(os.environ, getattr(args, "settings", None)))
    except ValueError as error:  # going on without the file would use another store
        print(f"acmi-bus: {error}", file=sys.stderr)
        return 0 if chosen == "hook" else 1

    if chosen not in _WITHOUT_REPOSITORY:
        _take_tenant_from_git()

    from acmi_bus.cli.process import run_command
    from acmi_bus.schemas.errors import BusError

    try:
        if chosen not in _WITH_ANY_STORE and not getattr(args, "finds_its_bus", False):
            from acmi_bus.cli.hosts.buses import check_store_is_in_use

            check_store_is_in_use()
        status = run_command(args.run, args) or 0
        sys.stdout.flush()
        return status
    except BusError as error:
        from acmi_bus.cli.output import show_error

        show_error(
            error,
            partial(_option_for, command, words),
            as_json=getattr(args, "json", False),
        )
        return usage_status if error.code == "invalid_argument" else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as after `| head`; Python would report it again on exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
