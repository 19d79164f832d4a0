"""The bus's entry in a host's list of MCP servers. Setup writes it, and the hook reads its settings from it.

So the server and the hooks cannot disagree, and no secret appears on a command line.
"""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from acmi_bus.cli.hosts import json_text, settings_file
from acmi_bus.cli.hosts.catalog import SERVER_NAME, Host
from acmi_bus.schemas.errors import InvalidArgument

_AGENT_HEADER = "X-Acmi-Agent"  # names the agent on a server that has no tokens
REPLIES = "ACMI_REPLIES"
_REPLIES_HEADER = "X-Acmi-Replies"  # the same setting, for a host that calls the server itself
_OUR_HEADERS = {_AGENT_HEADER.lower(), _REPLIES_HEADER.lower()}
_URL_KEYS = ("url", "httpUrl", "serverUrl")
_STORE_PREFIXES = ("ACMI_REDIS_", "UPSTASH_REDIS_REST_")
_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")


def is_setting(name: str) -> bool:
    return name.startswith(("ACMI_", *_STORE_PREFIXES))


@dataclass(frozen=True)
class Connection:
    """How a host reaches the bus. A shared server is the setting ACMI_URL, with ACMI_TOKEN."""

    agent: str | None = None  # the base of window names, if not the host's name
    settings: Mapping[str, str] = field(default_factory=dict)
    signs_in: bool = False  # the entry has credentials of the user's own

    @property
    def direct(self) -> bool:
        """Whether the host calls the server itself, as it must to sign in. It then has no windows."""
        if "ACMI_URL" not in self.settings or {"ACMI_TOKEN", settings_file.VARIABLE} & set(self.settings):
            return False
        return self.signs_in or urlsplit(self.settings["ACMI_URL"]).hostname not in (
            "127.0.0.1",
            "localhost",
            "::1",
        )

    @property
    def names_store(self) -> bool:
        return any(name.startswith(_STORE_PREFIXES) for name in self.settings)

    def updated(self, new: Connection) -> Connection:
        """What `new` does not mention stays. Credentials never follow to another store or server."""
        url, old_url = new.settings.get("ACMI_URL"), self.settings.get("ACMI_URL")
        dropped: tuple[str, ...] = ()
        if new.names_store or (url and url != old_url):
            dropped = (*_STORE_PREFIXES, "ACMI_URL", "ACMI_TOKEN")
        if new.agent:
            dropped += ("ACMI_AGENT_ID",)
        kept = {name: value for name, value in self.settings.items() if not name.startswith(dropped)}
        # Earlier versions led the way to Redis with this PATH, which hides `codex` from the server.
        if "ACMI_STORE_PROGRAM" in new.settings and str(kept.get("PATH")).partition(":")[2] == os.defpath:
            del kept["PATH"]
        return Connection(
            new.agent or self.agent, kept | dict(new.settings), self.signs_in and "ACMI_URL" not in dropped
        )

    def secrets(self) -> dict[str, str]:
        return {
            name: value
            for name, value in self.settings.items()
            if is_setting(name)
            and (re.search("TOKEN|PASSWORD|SECRET", name) or re.search(r"//.*@|password=", str(value)))
            and not _is_reference(str(value))
        }

    def without(self, *names: str) -> Connection:
        return replace(
            self, settings={name: self.settings[name] for name in self.settings if name not in names}
        )


def _is_reference(value: str) -> bool:
    """Whether the secret in it is only a variable's name, which the host fills in."""
    return bool(_VARIABLE.fullmatch(value) or re.search(rf"[:=]{_VARIABLE.pattern}(@|&|$)", value))


def url_of(entry: Mapping[str, Any]) -> str | None:
    return next((str(entry[key]) for key in _URL_KEYS if entry.get(key)), None)


def command_of(entry: Mapping[str, Any]) -> list[str]:
    command = entry.get("command") or []
    return [
        *map(str, command if isinstance(command, list) else [command]),
        *map(str, entry.get("args") or ()),
    ]


def _option(entry: Mapping[str, Any], name: str) -> str | None:
    words = command_of(entry)
    return words[words.index(name) + 1] if name in words[:-1] else None


def _own_settings(host: Host, entry: Mapping[str, Any]) -> dict[str, str]:
    """Only `--url` leads a stdio server to a shared one, or an ACMI_URL left in a shell would."""
    settings = dict(entry.get(host.environment_key) or {})
    settings.pop("ACMI_URL", None)
    options = {"ACMI_URL": _option(entry, "--url"), settings_file.VARIABLE: _option(entry, "--settings")}
    return settings | {name: value for name, value in options.items() if value}


def connection_of(host: Host, entry: Mapping[str, Any]) -> Connection:
    """What an entry says, without what its settings file holds."""
    if url := url_of(entry):
        headers = _headers(host, entry)
        agent = unquote(headers.get(_AGENT_HEADER.lower(), "")) or None
        token = headers.get("authorization", "").removeprefix("Bearer ")
        settings = {"ACMI_URL": url}
        if replies := headers.get(_REPLIES_HEADER.lower()):
            settings[REPLIES] = replies
        if token and not _VARIABLE.search(token):
            return Connection(agent, settings | {"ACMI_TOKEN": token})
        has_own = headers.keys() - _OUR_HEADERS or entry.keys() & {
            "bearer_token_env_var",
            "env_http_headers",
        }
        return Connection(agent, settings, bool(has_own))
    agent, settings = _option(entry, "--agent"), _own_settings(host, entry)
    # An entry with no --host names its agent in a variable, which would make all of its windows one agent.
    if not _option(entry, "--host") and not _VARIABLE.search(str(settings.get("ACMI_AGENT_ID"))):
        agent = settings.pop("ACMI_AGENT_ID", None) or agent
    return Connection(agent, settings)


def build(host: Host, program: Path, connection: Connection, old: Mapping[str, Any]) -> dict[str, Any]:
    """What the user added to `old` stays."""
    agent, settings = connection.agent or host.name, dict(connection.settings)
    url = settings.pop("ACMI_URL", None)
    local_keys = ("command", "args", host.environment_key)
    remote_keys = (*_URL_KEYS, host.headers_key, "bearer_token_env_var", "env_http_headers")
    is_same_server = url is not None and url_of(old) == url
    entry: dict[str, Any]
    if connection.direct:
        dropped = (*local_keys, "cwd", "env_vars", *(() if is_same_server else remote_keys))
        headers = dict(old.get(host.headers_key) or {}) if is_same_server else {}
        if "authorization" not in map(str.lower, headers):
            headers[_AGENT_HEADER] = quote(agent)
        if replies := settings.get(REPLIES):
            spelt = next(
                (name for name in headers if name.lower() == _REPLIES_HEADER.lower()), _REPLIES_HEADER
            )
            headers[spelt] = replies
        entry = {"type": host.url_type, host.url_key or "url": url, host.headers_key: headers}
    else:
        if is_same_server and (own := _headers(host, old).keys() - {"authorization", *_OUR_HEADERS}):
            raise InvalidArgument(
                f"{host.title}'s entry sends {', '.join(sorted(own))}, which would be lost if the token "
                "moved to a private file. Have the host read the token from a variable, and run setup "
                "with no ACMI_TOKEN"
            )
        dropped = (*local_keys, *remote_keys)
        words = ["mcp", "--host", host.name]
        words += ["--agent", agent] if agent != host.name else []
        words += ["--url", url] if url else []
        entry = {"type": host.stdio_type or ("stdio" if old.get("type") == "stdio" else None)}
        if host.command_is_list:
            entry["command"] = [str(program), *words]
        else:
            entry |= {"command": str(program), "args": words}
        if settings or old.get(host.environment_key) == {}:
            entry[host.environment_key] = settings
    extras = {key: value for key, value in old.items() if key not in (*dropped, *entry)}
    return _with_defaults(
        {key: value for key, value in entry.items() if value is not None} | extras, host.entry_defaults
    )


def _with_defaults(table: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(table)
    for key, default in defaults.items():
        if isinstance(default, Mapping) and isinstance(merged.get(key, {}), Mapping):
            merged[key] = _with_defaults(merged.get(key, {}), default)
        else:
            merged.setdefault(key, default)
    return merged


def _headers(host: Host, entry: Mapping[str, Any]) -> dict[str, str]:
    return {name.lower(): str(value) for name, value in (entry.get(host.headers_key) or {}).items()}


def mcp_url(url: str) -> str:
    """A server's address, given with or without its `/mcp`."""
    parts = urlsplit(url.strip())
    return parts._replace(path=parts.path.rstrip("/").removesuffix("/mcp") + "/mcp").geturl()


def checked_url(url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username:
            return mcp_url(url)
    raise InvalidArgument("--url: write it as https://bus.example.com, and put the token in ACMI_TOKEN")


def read_entry(host: Host, path: Path, project: Path | None = None) -> dict[str, Any] | None:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except FileNotFoundError, NotADirectoryError:
        return None
    if SERVER_NAME not in text:
        return None
    if path.suffix == ".toml":
        import tomllib  # only Codex's hooks pay for this import

        data = tomllib.loads(text)
    else:
        data = json_text.loads(text)
    # Claude Code keeps a project's private servers in the user's file, and they come first.
    folder = str(project) if project else os.environ.get("CLAUDE_PROJECT_DIR")
    own = data.get("projects", {}).get(folder, {}).get(host.servers_key, {})
    entry: dict[str, Any] | None = own.get(SERVER_NAME) or data.get(host.servers_key, {}).get(SERVER_NAME)
    return entry


def settings_of(host: Host, entry: Mapping[str, Any]) -> dict[str, str]:
    """The variables that lead to the bus which the host reaches through `entry`."""
    if url := url_of(entry):
        headers = {name: expand(value) for name, value in _headers(host, entry).items()}
        # A host that signs in with OAuth keeps its token to itself; the hook then needs ACMI_TOKEN.
        fallback = os.environ.get(entry.get("bearer_token_env_var", "ACMI_TOKEN"), "")
        return {
            "ACMI_URL": expand(url),
            "ACMI_TOKEN": headers.get("authorization", "").removeprefix("Bearer ") or fallback,
            "ACMI_AGENT_ID": unquote(headers.get(_AGENT_HEADER.lower(), "")),
        } | {name: os.environ.get(name, "") for name in ("ACMI_HOME", "ACMI_TIMEOUT_MS")}
    inherited = {
        name: value
        for name, value in os.environ.items()
        if is_setting(name) and (host.passes_environment or name in entry.get("env_vars", ()))
    }
    own = {name: expand(str(value)) for name, value in _own_settings(host, entry).items()}
    return inherited | own | settings_file.named_by(inherited | own) | {"ACMI_URL": own.get("ACMI_URL", "")}


def expand(value: str) -> str:
    return _VARIABLE.sub(lambda match: os.environ.get(match[1], match[2] or ""), value)
