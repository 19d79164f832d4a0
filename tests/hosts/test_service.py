"""`setup --service`. Tests have no systemd session, so a stand-in for systemctl runs the unit's command."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

import pytest

from support.programs import required
from support.redis_server import free_port

SYSTEMCTL = """#!{python}
import os, pathlib, shlex, subprocess, sys
home = pathlib.Path.home()
with open(home / "calls", "a") as calls:
    print(*sys.argv[1:], file=calls)
if sys.argv[2] == os.environ.get("FAILING"):
    sys.exit("it went wrong")
if sys.argv[2] == "restart" and not os.environ.get("FAILING"):
    lines = (home / ".config/systemd/user" / sys.argv[3]).read_text().splitlines()
    unit = dict(line.split("=", 1) for line in lines if "=" in line)
    env = dict(word.split("=", 1) for word in shlex.split(open(unit["EnvironmentFile"]).read()))
    kept = dict(HOME=str(home), PYTHONPATH=os.environ.get("PYTHONPATH", ""))
    quiet = dict(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    server = subprocess.Popen(shlex.split(unit["ExecStart"]), env=env | kept, **quiet)
    (home / "pid").write_text(str(server.pid))
"""


@pytest.fixture
def setup_service(laptop, server):
    systemctl = laptop.write("bin/systemctl", SYSTEMCTL.format(python=sys.executable))
    systemctl.chmod(0o755)
    laptop.port = str(free_port())

    def setup_service(*arguments, **options):
        options |= {
            "PATH": str(systemctl.parent),
            "ACMI_REDIS_URL": server.url,
            "ACMI_EMBEDDING_MODEL": "off",
        }
        return laptop.run("setup", "--service", "--port", laptop.port, *arguments, **options)

    yield setup_service
    with suppress(FileNotFoundError):
        os.kill(int((laptop.home / "pid").read_text()), signal.SIGKILL)


def test_it_starts_the_service_and_prints_snippets_and_a_repeat_does_not_restart_it(laptop, setup_service):
    printed = json.loads(setup_service("--json").stdout)
    setup_service()

    claude = printed[str(laptop.home / ".claude.json")]["mcpServers"]["acmi-bus"]
    assert claude["args"][-1] == f"http://127.0.0.1:{laptop.port}/mcp"
    assert claude["args"][:3] == ["mcp", "--host", "claude-code"]
    calls = [line.split()[1] for line in (laptop.home / "calls").read_text().splitlines()]
    assert [call for call in calls if call in ("enable", "start", "restart")] == [
        "enable",
        "restart",
        "enable",
        "start",
    ]
    assert (laptop.home / ".config/acmi-bus/service.env").stat().st_mode & 0o077 == 0


def test_a_service_that_does_not_come_up_is_reported_though_systemd_accepts_its_unit(laptop, setup_service):
    assert "journalctl" in setup_service(check=False, FAILING="is-active").stderr

    unit = laptop.home / ".config/systemd/user/acmi-bus.service"
    done = subprocess.run([required("systemd-analyze"), "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0 and unit.name not in done.stderr, done.stderr
    assert "Restart=on-failure" in unit.read_text().splitlines()


def test_another_program_on_the_port_is_not_taken_for_the_service(laptop, setup_service):
    with socket.create_server(("127.0.0.1", 0)) as other:
        laptop.port = str(other.getsockname()[1])
        result = setup_service("cursor", "--write", check=False, FAILING="is-active")

    assert f"another program listens on {laptop.port}" in result.stderr
    assert not {".config", ".cursor"} & {path.name for path in laptop.home.iterdir()}


def test_without_systemd_it_says_how_to_run_the_server(laptop, setup_service):
    result = setup_service("cursor", FAILING="show-environment")

    assert f"{laptop.program} serve --port {laptop.port}" in result.stderr
    assert not (laptop.home / ".config").exists()
