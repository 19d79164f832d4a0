"""Connect an agent host to the bus, or install the server as a user service."""

import argparse
import json
import os
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import urlsplit

from acmi_bus.cli.hosts import service
from acmi_bus.cli.hosts.catalog import HOSTS, Files, Host
from acmi_bus.cli.hosts.config_file import TextFile
from acmi_bus.cli.hosts.installation import SKILL_FILE, Connection, Installation, program, server_settings
from acmi_bus.cli.hosts.project import Project
from acmi_bus.cli.hosts.server_entry import mcp_url
from acmi_bus.schemas import ids
from acmi_bus.schemas.errors import InvalidArgument


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("host", nargs="?", choices=HOSTS, help="without one, every host's config is printed")
    parser.add_argument("--agent", metavar="ID", help="the agent's id (default: the host's name)")
    parser.add_argument("--project", action="store_true", help="only this git repository and its worktrees")
    parser.add_argument(
        "--url", help="use a shared server (default: ACMI_URL); its token comes from ACMI_TOKEN"
    )
    parser.add_argument("--service", action="store_true", help="install and start a systemd user service")
    parser.add_argument("--port", type=int, default=8765, help="the service's port (default: %(default)s)")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--write", action="store_true", help="merge into the host's files, after a backup")
    action.add_argument("--remove", action="store_true", help="take acmi-bus out of the host's files")
    action.add_argument("--json", action="store_true", help="print one object: each file's path and content")


def run(args: argparse.Namespace) -> None:
    if (args.write or args.remove) and not args.host:
        raise InvalidArgument(f"name the host whose files to change: {', '.join(HOSTS)}")
    if args.service and (args.url or args.remove or args.project):
        raise InvalidArgument("--service does not go with --url, --remove or --project")
    project = Project.around(Path.cwd()) if args.project else None
    url = None if args.remove else _url(args)
    hosts = [HOSTS[args.host]] if args.host else list(HOSTS.values())
    if not (hosts := [host for host in hosts if not _obstacle(host, project, url)]):
        raise InvalidArgument(str(_obstacle(HOSTS[args.host], project, url)))
    if args.remove:
        _remove(hosts[0], project)
        return
    connections = [(host, _connection(args, host, project, url)) for host in hosts]
    if args.service:
        _install_service(args.port)
    if args.write:
        _write(*connections[0], project)
    else:
        _show(connections, project, as_json=args.json)
    if project and url:
        _note(
            f"The token decides the tenant: make it with `acmi-bus token create --tenant {project.tenant()}`."
        )
    if any(part.startswith("archive-v") for part in program().parts):
        _note("This copy of acmi-bus is in uv's cache, which may be emptied. Prefer `uv tool install`.")


def _url(args: argparse.Namespace) -> str | None:
    if args.service:
        if not 0 < args.port < 65536:
            raise InvalidArgument("--port: must be between 1 and 65535")
        return f"http://127.0.0.1:{args.port}/mcp"
    if not (url := args.url or os.environ.get("ACMI_URL", "").strip()):
        return None
    try:
        parts = urlsplit(url.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username:
            return mcp_url(url)
    except ValueError:
        pass
    raise InvalidArgument("--url: write it as https://bus.example.com, and put the token in ACMI_TOKEN")


def _obstacle(host: Host, project: Project | None, url: str | None) -> str | None:
    if project and not host.project_files:
        return f"{host.title} has no config per project; leave out --project, or set ACMI_TENANT_ID instead"
    if url and not host.url_key:
        return f"{host.title} takes a server's URL only in Settings > Connectors, not in its config file"
    return None


def _connection(args: argparse.Namespace, host: Host, project: Project | None, url: str | None) -> Connection:
    agent = ids.agent(host.name if args.agent is None else args.agent, "--agent")
    if agent.startswith("-"):
        raise InvalidArgument("--agent: must not start with a dash")
    if url:
        return Connection(agent, {}, url, os.environ.get("ACMI_TOKEN", "").strip() or None)
    return Connection(
        agent, server_settings() | ({"ACMI_TENANT_ID": ids.tenant(project.tenant())} if project else {})
    )


def _places(host: Host, project: Project | None) -> list[Files]:
    if project and host.project_files:
        return [host.project_files.under(root) for root in project.worktrees()]
    return [host.user_files()]


def _show(connections: list[tuple[Host, Connection]], project: Project | None, *, as_json: bool) -> None:
    contents = {}
    for host, connection in connections:
        installation = Installation(host, blank=True)
        installation.add(_places(host, project)[0], connection)
        for file in installation.configs:
            contents[str(file.path)] = file.data
            if not as_json:
                print(f"# {host.title}: {file.path}\n{file.render()}")
    if as_json:
        print(json.dumps(contents, indent=2, ensure_ascii=False))
    else:
        _note("Name a host and add --write to merge this into its files and install the playbook as a skill.")


def _write(host: Host, connection: Connection, project: Project | None) -> None:
    installation = Installation(host)
    for files in _places(host, project):
        installation.add(files, connection)
    if project and (own := host.project_files):
        for file in installation.configs:
            if file.holds_secret and project.tracks(file.path):
                raise InvalidArgument(
                    f"git tracks {file.path}, and the entry holds a secret, so nothing was written. "
                    "Untrack it with `git rm --cached`, or leave out --project"
                )
        project.remember(project.tenant())
        project.exclude(
            path for path in (own.servers, own.hooks, own.skills and own.skills / SKILL_FILE) if path
        )
    _save([*installation.configs, *installation.skills])
    scope = f" in tenant {project.tenant()}" if project and not connection.url else ""
    agent = "the token's agent" if connection.token else f"agent {connection.agent}"
    print(f"{host.title} is set up as {agent}{scope}. {host.next_step}")
    if project:
        _note("The files are listed in .git/info/exclude. Run this again after you add a worktree.")


def _remove(host: Host, project: Project | None) -> None:
    installation = Installation(host)
    for files in _places(host, project):
        installation.remove(files)
    _save([*installation.configs, *installation.skills])
    print(
        f"{host.title} no longer uses acmi-bus{' in this project' if project else ''}. The data is untouched."
    )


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
    changed = any(file.changed for file in files)
    _save(files)
    service.start(port, restart=changed)
    _note(f"{service.UNIT} is running. To keep it running after you log out: loginctl enable-linger\n")


def _save(files: Iterable[TextFile]) -> None:
    for file in [file for file in files if file.changed]:  # all are rendered before the first is written
        backup = file.save()
        verb = "Wrote" if file.render() else "Removed"
        _note(f"{verb} {file.path}{f' (backup: {backup.name})' if backup else ''}")


def _note(text: str) -> None:
    print(text, file=sys.stderr)
