import json
import subprocess
import sys

import pytest

from acmi_bus.cli.dispatch import COMMANDS
from acmi_bus.cli.main import main
from support.processes import cli_json, run_cli, running


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit) as stop:
        main([command, "--help"])
    assert (stop.value.code, f"usage: acmi-bus {command}" in capsys.readouterr().out) == (0, True)


@pytest.mark.parametrize("words", [["--"], ["--", "status"], ["stats"]])
def test_a_line_that_does_not_start_with_a_command_gets_the_usage(words, capsys):
    with pytest.raises(SystemExit) as stop:
        main(words)
    assert (stop.value.code, capsys.readouterr().err.startswith("usage: acmi-bus")) == (2, True)


def test_post_get_chain_inbox_and_status_agree(env):
    first = cli_json(
        env,
        "post",
        "releases",
        "@reviewer ready",
        "--source",
        "coder",
        "--payload",
        "-",
        stdin='\ufeff{"pr": 7}\r\n',
    )
    root = first["event"]["correlationId"]
    run_cli(env, "post", "work:login", "on it", "--parent", root)

    assert cli_json(env, "get", "thread:releases")["timeline_recent"] == [first["event"]]
    assert cli_json(env, "get", "acmi:work:list")["value"] == ["login"]
    top, child = run_cli(env, "chain", root).stdout.splitlines()
    assert (top.endswith("@reviewer ready"), child[:3], child.endswith("on it")) == (True, "└─ ", True)
    mail = cli_json(env, "inbox", "reviewer")
    assert mail["messages"][0]["payload"] == {"pr": 7}
    assert "No unread" in run_cli(env, "inbox", "reviewer", "--ack", mail["ack_token"]).stdout
    assert "3 events" in run_cli(env, "status").stdout


async def test_tail_shows_earlier_events_then_follows(env, bus):
    await bus.timeline.append("thread:t", source="a", summary="earlier")
    with running(env, "tail", "t", "--json", stdout=subprocess.PIPE) as tail:
        assert json.loads(tail.stdout.readline())["summary"] == "earlier"
        await bus.timeline.append("thread:other", source="a", summary="elsewhere")
        await bus.timeline.append("thread:t", source="a", summary="live")
        assert json.loads(tail.stdout.readline())["summary"] == "live"
    assert len(run_cli(env, "tail", "--no-follow").stdout.splitlines()) == 3


async def test_agents_text_cannot_steer_the_terminal(env, bus):
    hostile = "\x1b[2J\x9b\u202e\n@b 你好"
    await bus.signals.update("thread:t", {hostile: hostile})
    await bus.timeline.append("thread:t", source="a", summary=hostile, correlation_id="c")
    for command in (["get", "t"], ["chain", "c"], ["inbox", "b"], ["tail", "--no-follow"]):
        shown = run_cli(env, *command).stdout
        assert "你好" in shown
        assert not set(shown) & set("\x1b\x9b\u202e")


def test_an_error_is_one_line_that_names_the_cause(env):
    assert run_cli(env, "post", "t", "x", "--payload", "{", status=2).stderr.startswith(
        "acmi-bus: --payload: "
    )
    assert cli_json(env, "post", "registry:x", "x", status=1)["code"] == "protected"
    assert "ACMI_LOG_LEVEL" in run_cli(env | {"ACMI_LOG_LEVEL": "loud"}, "status", status=2).stderr
    assert "nothing was stopped" in run_cli(env, "down", status=2).stderr


def test_the_operator_writes_the_registry(env):
    run_cli(env, "registry", "set", "policy", '{"review": true}')
    assert cli_json(env, "registry", "get", "policy") == {"review": True}
    assert cli_json(env, "get", "registry:policy")["profile"] == {"review": True}
    assert cli_json(env, "registry", "list") == {"ids": ["policy"]}
    run_cli(env, "registry", "delete", "policy")
    assert cli_json(env, "registry", "get", "policy") is None


def test_a_post_does_not_import_what_only_operators_and_workers_use(env):
    program = "import sys; from acmi_bus.cli.main import main; main(['post', 't', 'hi']); print(*sys.modules)"
    ran = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True, check=True)
    unwanted = {"mcp", "acmi_bus.bus.lazy_exports", "acmi_bus.bus.custody.custody", "acmi_bus.bus.access"}
    assert ran.stdout.startswith("Posted")
    assert unwanted & set(ran.stdout.split()) == set()
