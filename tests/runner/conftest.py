import pytest

from acmi_bus.bus.coordination.runs import mail
from acmi_bus.bus.coordination.work import projection
from acmi_bus.cli.runner import command, jobs
from acmi_bus.cli.runner.runner import Options, Runner


@pytest.fixture(autouse=True)
def in_scratch_folder(monkeypatch, tmp_path):
    """Commands leave their traces here."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(bus, env, monkeypatch):
    """Drains as `coder`, with the runner in this process and short waits. The command is a script for sh."""
    for module in (mail, projection):
        monkeypatch.setattr(module, "BACKOFF_MS", (0, 0) if module is mail else (20, 20))
    monkeypatch.setattr(command, "_GRACE_S", 0.3)
    monkeypatch.setattr(jobs, "_LAST_ACT_S", 0.1)
    for name, value in env.items():
        monkeypatch.setenv(name, value)

    async def run(script, *, agent="coder", bus=bus, **given):
        defaults = {
            "command": ["sh", "-c", script],
            "timeout_s": 60,
            "ttl_s": 60,
            "done_on_success": True,
            "jobs": 1,
            "drain": True,
            "starts_per_hour": None,
            "wakes_per_hour": 60,
        }
        return await Runner(bus.as_agent(agent), Options(**defaults | given), lambda families: None).run()

    return run
