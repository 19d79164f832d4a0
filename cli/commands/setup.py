"""Connect agent hosts to the bus, or install the server as a user service."""

import argparse
import json
import os
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from acmi_bus.cli.hosts import service
from acmi_bus.cli.hosts.catalog import HOSTS, Host
from acmi_bus.cli.hosts.config_file import TextFile
from acmi_bus.cli.hosts.installation import Installation, program, server_settings
from acmi_bus.cli.hosts.project import Project
from acmi_bus.cli.hosts.server_entry import REPLIES, Connection, checked_url, connection_of
from acmi_bus.cli.output import plain
from acmi_bus.mcp_server.window.repository import TENANT_KEY
from acmi_bus.schemas import ids
from acmi_bus.schemas.errors import BusError, InvalidArgument, NotFound


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("host", nargs="?", choices=HOSTS, help="default: every host that is installed")
    parser.add_argument("--agent", metavar="BASE", help="the base of window names (default: the host's name)")
    parser.add_argument(
        "--project", action="store_true", help="only this git repository, in a tenant of its own"
    )
    parser.add_argument(
        "--url", help="use a shared server (default: ACMI_URL); its token comes from ACMI_TOKEN"
    )
    parser.add_argument("--service", action="store_true", help="install and start a systemd user service")
    parser.add_argument("--port", type=int, default=8765, help="the service's port (default: %(default)s)")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--write", action="store_true", help="merge into the hosts' files, after a backup")
    action.add_argument("--remove", action="store_true", help="take acmi-bus out of the hosts' files")
    action.add_argument("--json", action="store_true", help="print one object: each file's path and content")


def run(args: argparse.Namespace) -> int:
    if args.service and (args.url or args.remove or args.project):
        raise InvalidArgument("--service does not go with --url, --remove or --project")
    project = Project.around(Path.cwd()) if args.project else None
    url = None if args.remove else _url(args)
    hosts = _hosts(args, project, url)
    if args.remove:
        return _remove(hosts, project, named=bool(args.host))
    connection = _connection(args, url)
    tenant = _tenant(project) if project else None
    if args.service:
        _install_service(args.port)
    status = 0
    if args.write:
        status = _write(hosts, project, connection, tenant, named=bool(args.host))
    else:
        _show(hosts, project, connection, tenant, as_json=args.json)
    if project and url:
        _note(f"The token decides the tenant: make it with `acmi-bus token create --tenant {tenant}`.")
    if any(part.startswith("archive-v") for part in program().parts):
        _note("This copy of acmi-bus is in uv's cache, which may be emptied. Prefer `uv tool install`.")
    return status


def _hosts(args: argparse.Namespace, project: Project | None, url: str | None) -> list[Host]:
    if args.host:
        if url and not (host := HOSTS[args.host]).url_key:
            raise InvalidArgument(
                f"{host.title} takes a server's URL only in Settings > Connectors, not in its config file"
            )
        return [HOSTS[args.host]]
    able = [
        host for host in HOSTS.values() if (host.project_files or not project) and (host.url_key or not url)
    ]
    installed = [host for host in able if host.is_installed()]
    if args.write and not installed and not project:
        raise NotFound(f"no agent host is installed here; name one of {', '.join(HOSTS)}")
    return able if args.remove or not (installed or args.write) else installed


def _url(args: argparse.Namespace) -> str | None:
    if args.service:
        if not 0 < args.port < 65536:
            raise InvalidArgument("--port: must be between 1 and 65535")
        return f"http://127.0.0.1:{args.port}/mcp"
    url = args.url or os.environ.get("ACMI_URL", "").strip()
    return checked_url(url) if url else None


def _connection(args: argparse.Namespace, url: str | None) -> Connection:
    agent = None if args.agent is None else ids.agent(args.agent, "--agent")
    if agent and agent.startswith("-"):
        raise InvalidArgument("--agent: must not start with a dash")
    from acmi_bus.mcp_server.brief import is_brief  # and with it every tool's imports

    replies = {REPLIES: "brief" if is_brief() else "full"} if os.environ.get(REPLIES, "").strip() else {}
    if url:
        token = os.environ.get("ACMI_TOKEN", "").strip()
        return Connection(agent, {"ACMI_URL": url} | replies | ({"ACMI_TOKEN": token} if token else {}))
    return Connection(agent, server_settings() | replies)


def _tenant(project: Project) -> str:
    """The one in git's config, or else one that a host's entry in the repository names."""
    tenant = project.stored_tenant()
    for host, entry in _project_entries(project):
        named = connection_of(host, entry).settings.get("ACMI_TENANT_ID")
        if named and tenant and named != tenant and host.starts_in_project:
            raise InvalidArgument(
                f"{host.title}'s entry names the tenant {named}, but the repository's is {tenant}. Run "
                f"`git config {TENANT_KEY} {named}`, or take ACMI_TENANT_ID out of the entry"
            )
        tenant = tenant or named
    return ids.tenant(tenant or project.new_tenant())


def _project_entries(project: Project) -> Iterator[tuple[Host, dict[str, Any]]]:
    for host in HOSTS.values():
        with suppress(InvalidArgument):  # it has no config per project, or one that is reported in its turn
            installation = Installation(host, project)
            if not installation.tracked_file() and (entry := installation.entry()):
                yield host, entry


def _show(
    hosts: list[Host], project: Project | None, connection: Connection, tenant: str | None, *, as_json: bool
) -> None:
    contents = {}
    for host in hosts:
        installation = Installation(host, project, blank=True)
        if len(hosts) > 1 and installation.tracked_file():
            continue
        del installation.places[1:]
        installation.add(connection, tenant)
        for file in installation.settings_files.values():
            secrets = contents[str(file.path)] = dict.fromkeys(json.loads(file.text or "{}"), "...")
            if not as_json:
                print(f"# {host.title}: {file.path}\n{json.dumps(secrets, indent=2)}\n")
        for config in installation.configs.values():
            if config.data:
                contents[str(config.path)] = config.data
                if not as_json:
                    print(f"# {host.title}: {config.path}\n{config.render()}")
    if as_json:
        print(json.dumps(contents, indent=2, ensure_ascii=False))
    else:
        _note("Add --write to merge this into the files and install the playbook as a skill.")


def _write(
    hosts: list[Host], project: Project | None, wanted: Connection, tenant: str | None, *, named: bool
) -> int:
    def write(host: Host) -> None:
        installation = Installation(host, project)
        connection = installation.add(wanted, tenant)
        if project:
            project.exclude(host)
        _save(installation.files)
        has_token = "ACMI_TOKEN" in connection.settings
        agent = "the token's agent" if has_token else connection.agent or host.name
        print(f"{host.title} is set up as {agent}. {host.next_step}")

    if project and tenant:
        if named:
            project.places(hosts[0])  # refuses a host with no config per project
        project.remember(tenant)
        print(f"This repository and its worktrees use the tenant {tenant}.")
    status = _for_each(hosts, write, named=named)
    if project:
        _note("A worktree that you add later needs this again, unless its host is also set up user-wide.")
    return status


def _remove(hosts: list[Host], project: Project | None, *, named: bool) -> int:
    def remove(host: Host) -> None:
        installation = Installation(host, project)
        installation.remove()
        if _save(installation.files) or named:
            print(f"{host.title} no longer uses acmi-bus{' in this project' if project else ''}.")

    was_set_up = project and any(_project_entries(project))
    status = _for_each(hosts[::-1], remove, named=named)  # the first to use a shared folder made it
    if project and (was_set_up or not named) and not status and not any(_project_entries(project)):
        if tenant := project.stored_tenant():
            print(f"This repository left the tenant {tenant}. To return: git config {TENANT_KEY} {tenant}")
        project.forget()
    print("The data is untouched.")
    return status


def _for_each(hosts: list[Host], change: Callable[[Host], None], *, named: bool) -> int:
    """One host's broken file does not stop the others. Returns the exit status."""
    status = 0
    for host in hosts:
        try:
            change(host)
        except BusError as error:
            if named:
                raise
            _note(f"acmi-bus: {host.title} was left as it is: {plain(error)}")
            status = 1
    return status


def _install_service(port: int) -> None:
    if not service.has_systemd():
        command = shlex.join([str(program()), "serve", "--port", str(port)])
        _note(
            "There is no systemd user session here, so no service was installed.\n"
            "Run the server under your own supervisor (launchd, runit, tmux), or in the background:\n\n"
            f"    nohup {command} >acmi-bus.log 2>&1 &\n"
        )
        return
    service.check_port(port)
    files = service.files(program(), port, server_settings(with_workers=True))
    service.start(port, restart=_save(files))
    _note(f"{service.UNIT} is running. To keep it running after you log out: loginctl enable-linger\n")


def _save(files: Iterable[TextFile]) -> bool:
    """Returns whether anything changed."""
    changed = [file for file in files if file.changed]  # all are rendered before the first is written
    for file in changed:
        backup = file.save()
        verb = "Wrote" if file.path.exists() else "Removed"
        _note(f"{verb} {file.path}{f' (backup: {backup})' if backup else ''}")
    return bool(changed)


def _note(text: str) -> None:
    print(text, file=sys.stderr)
