"""What setup puts into a host's files: the server's entry, the hooks and the skill."""

import os
import re
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from acmi_bus.bus import Settings
from acmi_bus.cli.hosts import server_entry
from acmi_bus.cli.hosts.catalog import IDLE_S, SERVER_NAME, Files, Hooks, Host
from acmi_bus.cli.hosts.config_file import ConfigFile, TextFile
from acmi_bus.mcp_server.playbook import skill
from acmi_bus.schemas.errors import InvalidArgument

SKILL_FILE = Path(SERVER_NAME, "SKILL.md")

_CLIENT_SETTINGS = ("ACMI_URL", "ACMI_TOKEN", "ACMI_AGENT_ID")
_WORKER_SETTINGS = ("ACMI_NOTION_", "ACMI_JOBS_")  # secrets for which a host's server has no use
_HOOK_TIMEOUT_S = 15
_OUR_HOOK = re.compile(r"""acmi-bus(\.exe)?['"]? hook\b""")


def program() -> Path:
    """This command by its absolute path. A link is kept, since installers keep it stable across upgrades."""
    running = Path(sys.argv[0])
    if running.stem == "acmi-bus":
        return running.absolute()
    if found := shutil.which("acmi-bus", path=sysconfig.get_path("scripts")) or shutil.which("acmi-bus"):
        return Path(found).absolute()
    raise InvalidArgument("the acmi-bus command is not installed; install the package, then run setup again")


def server_settings(*, with_workers: bool = False) -> dict[str, str]:
    """This shell's settings, for a server that will be started without the shell."""
    unwanted = _CLIENT_SETTINGS if with_workers else _CLIENT_SETTINGS + _WORKER_SETTINGS
    settings = Settings.from_env()
    chosen = {
        name: value.strip()
        for name, value in sorted(os.environ.items())
        if server_entry.is_setting(name) and value.strip() and not name.startswith(unwanted)
    }
    if "ACMI_HOME" in chosen or os.environ.get("XDG_DATA_HOME"):
        chosen["ACMI_HOME"] = str(settings.home)
    server = shutil.which("redis-server") or shutil.which("valkey-server")
    if (
        server
        and not settings.redis_url
        and str(folder := Path(server).absolute().parent) not in os.get_exec_path({})
    ):
        chosen["PATH"] = os.pathsep.join([str(folder), os.defpath])
    return chosen


@dataclass(frozen=True)
class Connection:
    """How a host reaches the bus: by starting a server with `settings`, or at `url`."""

    agent: str
    settings: Mapping[str, str]
    url: str | None = None
    token: str | None = None


class Installation:
    """Changes to a host's files, held in memory so that one unreadable file stops all of them."""

    def __init__(self, host: Host, *, blank: bool = False) -> None:
        self._host = host
        self._blank = blank
        self._configs: dict[Path, ConfigFile] = {}
        self.skills: list[TextFile] = []

    @property
    def configs(self) -> list[ConfigFile]:
        return list(self._configs.values())

    def add(self, files: Files, connection: Connection) -> None:
        self._add_server(self._open(files.servers), connection)
        if files.hooks and self._host.hooks and sys.platform != "win32":
            words = [
                program(),
                "hook",
                self._host.name,
                "--agent",
                connection.agent,
                "--config",
                files.servers,
            ]
            self._add_hooks(self._open(files.hooks), self._host.hooks, shlex.join(map(str, words)))
        self._set_skill(files, skill())

    def remove(self, files: Files) -> None:
        file = self._open(files.servers)
        if self._host.servers_key in file.data:
            file.table(self._host.servers_key).pop(SERVER_NAME, None)
        if files.hooks and "hooks" in (file := self._open(files.hooks)).data:
            _set_hooks(file, {})
        self._set_skill(files, "")

    def _open(self, path: Path) -> ConfigFile:
        if path not in self._configs:
            self._configs[path] = ConfigFile(path, blank=self._blank)
        return self._configs[path]

    def _add_server(self, file: ConfigFile, connection: Connection) -> None:
        servers = file.table(self._host.servers_key)
        old = file.table(SERVER_NAME, servers) if SERVER_NAME in servers else {}
        if connection.url:
            new = server_entry.url_entry(self._host, connection.url, connection.agent, connection.token, old)
        else:
            settings = {"ACMI_AGENT_ID": connection.agent, **connection.settings}
            new = server_entry.stdio_entry(self._host, program(), settings, old)
        if new != old:
            servers[SERVER_NAME] = new
        file.holds_secret = server_entry.holds_secret(self._host, new)

    def _add_hooks(self, file: ConfigFile, hooks: Hooks, command: str) -> None:
        ours = {event: [hooks.registration(command, _HOOK_TIMEOUT_S)] for event in hooks.events}
        if hooks.idle_event:
            ours[hooks.idle_event].append(hooks.registration(f"{command} --idle", IDLE_S + 120, wakes=True))
        for key, value in hooks.file_defaults.items():
            file.data.setdefault(key, value)
        _set_hooks(file, ours)

    def _set_skill(self, files: Files, text: str) -> None:
        if files.skills:
            self.skills.append(TextFile(files.skills / SKILL_FILE, blank=self._blank))
            self.skills[-1].text = text


def _set_hooks(file: ConfigFile, ours: Mapping[str, list[dict[str, Any]]]) -> None:
    """Make `ours` the only hooks of ours in the file."""
    events = file.table("hooks")
    for event in dict.fromkeys([*events, *ours]):
        found, wanted = events.get(event, []), ours.get(event, [])
        if not isinstance(found, list):
            if wanted:
                raise InvalidArgument(f"{file.path}: hooks.{event} should hold a list; nothing was written")
            continue
        others = _without_ours(found)
        if [item for item in found if item not in others] == wanted:
            continue
        if others or wanted:
            events[event] = others + wanted
        else:
            del events[event]


def _without_ours(items: list[Any]) -> list[Any]:
    """An item is a handler, or a group of handlers that may mix ours with the user's."""
    kept = []
    for item in items:
        if not isinstance(item, dict):
            kept.append(item)
        elif isinstance(item.get("hooks"), list) and item["hooks"]:
            if handlers := _without_ours(item["hooks"]):
                kept.append(item | {"hooks": handlers})
        elif not _OUR_HOOK.search(str(item.get("command"))):
            kept.append(item)
    return kept
