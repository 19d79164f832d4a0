import json

import pytest

from acmi_bus.bus import Fenced, Forbidden, InvalidArgument, NotFound
from support.processes import cli_json, run_cli

PLAN = [
    {"id": "schema", "title": "Add the table"},
    {"id": "api", "title": "Serve it", "dependsOn": ["schema"]},
    {"id": "ui", "title": "Show it", "dependsOn": ["api"]},
    {"id": "ship", "title": "Ship", "dependsOn": ["ui", "api", "legal"]},
]


def words(done):
    return [" ".join(line.split()) for line in done.stdout.splitlines()]


async def test_a_person_plans_reads_and_reorders_the_board(env, bus, tmp_path):
    (tmp_path / "plan.json").write_text(json.dumps(PLAN), encoding="utf-16")  # as PowerShell saves it
    assert (
        "legal, which nobody has created"
        in run_cli(env, "work", "add", "--plan", tmp_path / "plan.json").stderr
    )
    await bus.work.create("fix-it", {"title": "Fix it"}, signals={"status": "Completed"})
    assert cli_json(env, "work", "add", "Fix it\x1b", "-p", "P0")["work_id"] == "fix-it-2"
    await bus.claims.acquire("work:schema", agent="coder")

    assert words(run_cli(env, "work", "list")) == [
        "ID STATE PRIORITY AGENT WAITS FOR TITLE",
        "schema claimed P2 coder Add the table",
        "fix-it-2 ready P0 Fix it",
        "api blocked P2 schema Serve it",
        "ui blocked P2 api Show it",
        "ship blocked P2 api, legal (missing), ui Ship",
        "",
        "1 claimed, 1 ready, 3 blocked",
    ]
    assert words(run_cli(env, "work", "list", "--tree"))[1:7] == [
        "ship [blocked, P2] Ship",
        "├─ api [blocked, P2] Serve it",
        "│ └─ schema [claimed, P2, coder] Add the table",
        "├─ legal (nobody has created it)",
        "└─ ui [blocked, P2] Show it",
        "└─ api [blocked, P2] Serve it (what it depends on is above)",
    ]
    changed = run_cli(
        env, "work", "set", "work:ui", "-p", "high", "--depends-on", "", "--description", "a\nb\x1b"
    )
    assert words(changed) == ["ui [ready, P1] Show it"]
    assert words(run_cli(env, "work", "show", "ui"))[1:] == ["description: a", "b\\x1b", "needed by: ship"]
    assert (await bus.history.changes("work:ui")).rows[0]["author"].startswith("user:")
    assert cli_json(env, "work", "show", "api")["dependents"] == ["ship"]
    assert [row["work_id"] for row in cli_json(env, "work", "list", "--status", "Ready")["items"]] == [
        "fix-it-2",
        "ui",
    ]


async def test_an_update_is_whole_or_refused(bus):
    await bus.work.create("a", {"title": "A", "owner": "coder", "not_before": "2h"})
    await bus.work.create("b", {"title": "B"}, depends_on=["a"])
    with pytest.raises(NotFound, match="did you mean 'a'"):
        await bus.work.update("aa", status="done")
    for wrong in ({"priority": "soon"}, {"not_before": "tomorrow"}, {"depends_on": ["b"]}):
        with pytest.raises(InvalidArgument) as refusal:
            await bus.work.update("a", title="Changed", **wrong)
        assert refusal.value.field in wrong
    assert (await bus.work.get("a")).profile["title"] == "A"

    await bus.work.update(
        "a", title="Changed", owner="", not_before="", priority=0, depends_on=[], status="todo"
    )
    claim = await bus.claims.next(agent="anyone")
    assert (claim.item["profile"], claim.item["signals"]) == (
        {"title": "Changed"},
        {"priority": 0, "status": "todo"},
    )


async def test_a_graph_names_what_its_limit_leaves_out(bus):
    await bus.work.plan(PLAN)
    graph = await bus.work.graph(["ui"], limit=2)
    assert (graph.depends_on, graph.left_out) == ({"ui": ["api"], "api": ["schema"]}, ["schema"])


async def test_paths_are_claimed_together_and_an_operator_frees_them_in_their_own_name(env, bus):
    await bus.work.create("a", {"title": "A"})
    await bus.claims.acquire("path:docs", agent="writer")
    acquire = ("claim", "acquire", "--agent", "coder", "work:a", "src/a.py")
    run_cli(env, *acquire, "docs/a.md", status=3)
    assert len((await bus.claims.list()).rows) == 1

    run_cli(env | {"LOGNAME": "ops"}, "claim", "free", "docs/a.md")
    assert [mail.event["source"] for mail in (await bus.inbox("writer").read()).messages] == ["user:ops"]
    assert "work:a, path:src/a.py, path:docs/a.md" in run_cli(env, *acquire, "docs/a.md").stdout
    run_cli(env, "claim", "release", "work:a", "--agent", "coder", "--failed", "--note", "no database")
    item = await bus.work.get("a")
    assert (item.failed_attempts, item.timeline[0]["summary"]) == (1, "no database")
    assert not (await bus.claims.list()).rows


async def test_a_person_who_cancels_a_claimed_item_stops_its_holder(bus):
    await bus.work.create("a", {"title": "A"})
    claim = await bus.claims.acquire_paths(["a.py"], work_id="a", agent="coder")
    await bus.as_person("ops").work.update("a", priority=0)
    assert (await bus.work.get("a")).state == "claimed"

    await bus.as_person("ops").work.update("a", status="cancelled", title="Not A")
    (mail,) = (await bus.inbox("coder").read()).messages
    assert "user:ops freed your claim on work:a, and set its status to 'cancelled'" in mail.event["summary"]
    assert not (await bus.claims.list()).rows
    with pytest.raises(Fenced):
        await bus.work.update("a", status="done", fence=claim.fence)
    with pytest.raises(Forbidden):
        await bus.as_agent("coder").claims.free("b.py", by="user:ops")
