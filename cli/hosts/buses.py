"""Which buses the windows of the current folder use, so that no command quietly uses another.

It is read from the hosts' own files each time, so it follows `setup`, `setup --remove` and edits by hand.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from acmi_bus.bus import Settings, Unavailable
from acmi_bus.cli.hosts.catalog import HOSTS, Host
from acmi_bus.cli.hosts.project import is_committed_with_us
from acmi_bus.cli.hosts.server_entry import checked_url, read_entry, settings_of
from acmi_bus.cli.identity import host_around
from acmi_bus.cli.served import is_served_here
from acmi_bus.mcp_server.window.repository import Repository, repository_of

_WAY_OUT = "or set ACMI_REDIS_URL=embedded to use this machine's own store all the same"


@dataclass(frozen=True)
class HostBus:
    """With neither `url` nor `redis_url`, it is the store that this shell would use anyway."""

    host: Host | None = field(default=None, compare=False)  # None: the shell
    url: str | None = None
    token: str = field(default="", repr=False)
    redis_url: str | None = field(default=None, repr=False)
    tenant: str | None = None  # in that Redis, if the host's entry names one

    @property
    def is_elsewhere(self) -> bool:
        return bool(self.url or self.redis_url)


def buses_here() -> list[HostBus]:
    """One for each host that is set up. Only the shell's own, if that names a store or there is no other."""
    settings = Settings.from_env()
    if settings.redis_url or os.environ.get("ACMI_REDIS_URL", "").strip():
        return [HostBus()]
    named = [(None, os.environ)] if os.environ.get("ACMI_URL", "").strip() else _hosts_settings()
    return [_bus_of(host, values, settings.home) for host, values in named] or [HostBus()]


def check_store_is_in_use() -> None:
    """Refuses the embedded store where windows use another bus. In an agent's shell, its own host decides."""
    buses, own_host = buses_here(), host_around()
    deciding = [bus for bus in buses if bus.host and bus.host.name == own_host] or buses
    if not (bus := next((bus for bus in deciding if bus.is_elsewhere), None)):
        return
    cause = f"{bus.host.title} is set up to use" if bus.host else "ACMI_URL names"
    if bus.url:
        where = f"the shared server {bus.url}, which this command cannot go through"
        advice = "Use that server's console, run the command on its machine, name its Redis in ACMI_REDIS_URL"
    else:
        where, advice = "a Redis that this shell does not name", "Name it in ACMI_REDIS_URL"
    raise Unavailable(f"{cause} {where}; nothing was done. {advice}, {_WAY_OUT}")


def _bus_of(host: Host | None, values: Mapping[str, str], home: Path) -> HostBus:
    if url := values.get("ACMI_URL", "").strip():
        if is_served_here(url := checked_url(url), home):
            return HostBus(host)
        return HostBus(host, url, values.get("ACMI_TOKEN", "").strip())
    settings = Settings.from_env(values)
    return HostBus(host, redis_url=settings.redis_url, tenant=settings.redis_url and settings.tenant)


def _hosts_settings() -> Iterator[tuple[Host, Mapping[str, str]]]:
    repository = repository_of(Path.cwd())
    for host in HOSTS.values():
        if entry := _entry(host, repository):
            try:
                yield host, settings_of(host, entry)
            except (ValueError, TypeError) as error:
                raise Unavailable(
                    f"cannot tell which store {host.title} uses: {error}. Run `acmi-bus doctor`, {_WAY_OUT}"
                ) from None


def _entry(host: Host, repository: Repository | None) -> dict[str, Any] | None:
    """The repository's own entry wins if `setup --project` wrote it. One that came with a clone does not."""
    with suppress(OSError, ValueError, AttributeError):  # the host cannot read such a file either
        if repository and repository.tenant and host.project_files:
            file = repository.root / host.project_files.servers
            if (entry := read_entry(host, file)) and not is_committed_with_us(file):
                return entry
        entry = read_entry(host, host.user_files().servers, repository and repository.root)
        return entry if isinstance(entry, dict) else None
    return None
