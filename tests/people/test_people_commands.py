import json

import pytest

from acmi_bus.bus import Forbidden
from acmi_bus.cli.identity import HOST_VARIABLES, as_speaker
from support.processes import cli_json, run_cli


@pytest.fixture
def env(env, tmp_path):
    return env | {"LOGNAME": "ada", "HOME": str(tmp_path)}


async def ask(bus, summary, **options):
    posted = await bus.as_agent("coder").timeline.append(
        "thread:t", kind="hitl-required", summary=summary, **options
    )
    return posted.position


async def test_a_person_reads_their_mail_and_goes_through_what_waits(env, bus):
    first = await ask(
        bus, "Which?\x1b[2J", choices=["Postgres", "SQLite"], to=["user:ada"], correlation_id="q"
    )
    second = await ask(bus, "How many?", choices=["2", "1"], to=["user:me"])
    third = await ask(bus, "Skipped?")

    inbox = run_cli(env, "inbox").stdout
    assert all(part in inbox for part in ("Which?", "acmi-bus inbox user:me", "3 questions: acmi-bus answer"))
    assert f"acmi-bus answer {first} TEXT" in run_cli(env, "post", "t", "Why?", "--parent", "q").stderr
    shown = run_cli(env, "answer", stdin="2\n1\n\n").stdout

    assert "2. SQLite" in shown and "\x1b" not in shown
    assert f"Answered {first}: SQLite" in shown and f"Answered {second}: 1" in shown
    assert cli_json(env, "answer", third, "not", "now")["event"]["summary"] == "not now"
    assert "answered already" in run_cli(env, "answer", third, "again", status=1).stderr
    assert "Which?\\x1b[2J → SQLite (user:ada)" in run_cli(env, "digest", "--since", "1h").stdout


async def test_a_command_that_an_agent_runs_is_not_a_persons(env, bus):
    position = await ask(bus, "May I?")
    token = cli_json(env, "token", "create", "--human")
    assert (token["agent"], token["human"]) == ("user:ada", True)

    for variable, command in (
        ("ACMI_AGENT_ID", ["answer", position, "Yes"]),
        ("CODEX_THREAD_ID", ["post", "t", "Yes", "--source", "user:ada"]),
        ("GEMINI_CLI", ["token", "create", "--human"]),
    ):
        assert "only a person" in run_cli(env | {variable: "other"}, *command, status=1).stderr


@pytest.mark.parametrize("variable", [*HOST_VARIABLES, "ACMI_TOKEN"])
async def test_each_sign_of_an_agent_counts(bus, monkeypatch, tmp_path, variable):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert (await as_speaker(bus)).caller.person

    monkeypatch.setenv(variable, (await bus.tokens.create("coder")).secret)

    with pytest.raises(Forbidden):
        (await as_speaker(bus)).as_person()


async def test_tail_shows_work_and_claims_since_a_time(env, bus):
    shop = bus.as_agent("coder").in_project("shop")
    old = await shop.timeline.append("thread:t", summary="old")
    while (await bus.log.pulse())["now"] <= old.event["ts"]:
        pass
    await shop.work.create("cart", {"title": "The cart"})
    await bus.in_project("blog").work.create("post", {})
    await shop.claims.acquire("work:cart")
    await shop.claims.acquire("path:src")
    await bus.as_person("ada").in_project("shop").claims.free("path:src")
    await shop.signals.update("work:cart", {"status": "done"})

    def tailed(*arguments):
        done = run_cli(env, "tail", "--no-follow", "--json", "--since", old.event["ts"] + 1, *arguments)
        return [json.loads(line)["summary"] for line in done.stdout.splitlines()]

    assert [summary for summary in tailed("--project", "shop") if "Stop work" not in summary] == [
        "created: The cart",
        "claimed work:cart",
        "claimed path:src",
        "freed coder's claim on path:src",
        "status: done",
        "released work:cart",
    ]
    assert tailed("work:cart", "-n", 2) == ["status: done", "released work:cart"]
