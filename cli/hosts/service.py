"""`acmi-bus serve` as a systemd user unit."""

import os
import re
import shutil
import socket
import subprocess
import time
from collections.abc import Mapping
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from acmi_bus.cli.hosts.config_file import TextFile
from acmi_bus.schemas.errors import Conflict, Unavailable

UNIT = "acmi-bus.service"

_READY_TIMEOUT_S = 30
_UNIT_TEXT = """\
[Unit]
Description=acmi-bus: shared state, mail and memory for AI agents

[Service]
Type=exec
EnvironmentFile={settings_file}
ExecStart={program} serve --port {port}
Restart=on-failure
RestartSec=2
# The embedded store outlives the server, since stdio servers and the command line share it.
KillMode=process

[Install]
WantedBy=default.target
"""


def has_systemd() -> bool:
    return shutil.which("systemctl") is not None and _systemctl("show-environment").returncode == 0


def check_port(port: int) -> None:
    """Another server there would pass for ours, and hosts would be pointed at its store."""
    with socket.socket() as probe:
        if probe.connect_ex(("127.0.0.1", port)) == 0 and _systemctl("is-active", UNIT).returncode:
            raise Conflict(f"--port: another program listens on {port}; stop it, or choose another port")


def files(program: Path, port: int, settings: Mapping[str, str]) -> tuple[TextFile, TextFile]:
    """The unit, and its settings in a file that only the user can read. Settings already there stay."""
    folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    environment = TextFile(folder / "acmi-bus/service.env")
    environment.holds_secret = True
    lines = {line.partition("=")[0]: line for line in (environment.text or "").splitlines()}
    lines |= {name: f"{name}={_quoted(value)}" for name, value in settings.items()}
    environment.text = "".join(f"{line}\n" for line in lines.values()) or "# Settings, as NAME=value\n"
    unit = TextFile(folder / "systemd/user" / UNIT)
    unit.text = _UNIT_TEXT.format(
        settings_file=str(environment.path).replace("%", "%%"),
        program=_quoted(str(program)).replace("%", "%%"),
        port=port,
    )
    return unit, environment


def start(port: int, *, restart: bool) -> None:
    """Start it now and at each login, and return once it answers."""
    for arguments in (["daemon-reload"], ["enable", UNIT], ["restart" if restart else "start", UNIT]):
        if (result := _systemctl(*arguments)).returncode:
            raise Unavailable(f"`systemctl --user {' '.join(arguments)}` failed: {result.stderr.strip()}")
    deadline = time.monotonic() + _READY_TIMEOUT_S
    while not _is_ready(port):
        if time.monotonic() > deadline or _systemctl("is-active", UNIT).returncode:
            raise Unavailable(
                f"the service does not answer on port {port}; see `journalctl --user -u {UNIT}`"
            )
        time.sleep(0.2)


def _is_ready(port: int) -> bool:
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        connection.request("GET", "/readyz")
        return connection.getresponse().status == 200
    except OSError, HTTPException:
        return False
    finally:
        connection.close()


def _systemctl(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(["systemctl", "--user", *arguments], capture_output=True, text=True, timeout=120)


def _quoted(value: str) -> str:
    return '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
