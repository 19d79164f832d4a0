"""A runner and the queue."""

import asyncio
import json
from dataclasses import replace
from pathlib import Path

import pytest

from acmi_bus.bus import Bus, Conflict, InvalidArgument, Settings
from acmi_bus.cli.runner.tail import Tail
from support.background import in_background
from support.processes import ACMI_BUS, eventually
from support.redis_server import RedisServer
from support.traces import UNTIL_GO, endings, lines, living, standing, written

pytestmark = pytest.mark.anyio

NOTE_START = 'echo "$ACMI_WORK_ID" >> started'
HANG = "echo $$ >> pids; sleep 600"


async def as_job(bus, name):
    """A handle like that of the command which has left its ACMI_JOB in this file."""
    [job] = await written(name)
    return bus.as_caller(replace(bus.caller, agent="coder", job=job))


async def test_the_command_gets_the_brief_and_the_identity_and_finishes_the_item(bus, run):
    shop, odd = bus.in_project("shop"), "-x $(touch pwned); 'é"
    await shop.work.create("first", {"title": "First"}, signals={"status": "done", "result": "use v2"})
    await shop.work.create(odd, {"description": "`touch pwned`\nnext line"}, depends_on=["first"])
    await bus.in_project("blog").work.create("other", {"title": "Not ours"})
    finish = f'"{ACMI_BUS}" work set "work:$ACMI_WORK_ID" --status done --result ok'
    script = f'cat > brief; echo "$ACMI_AGENT_ID $ACMI_PROJECT" > who; {finish} > /dev/null; echo bye'
    assert await run(script, bus=shop, done_on_success=False)

    item = json.loads(lines("brief")[-1])
    assert item["work_id"] == odd and item["results"][0]["result"] == "use v2"
    assert lines("who") == ["coder shop"] and not Path("pwned").exists()
    assert await endings(bus, f"work:{odd}") == ["The command exited with status 0; the item is done.\nbye"]
    assert await standing(bus, "other") == ("ready", 0)
    assert not (await bus.fleet.get()).agents.rows[0]["alive"]


async def test_success_alone_is_not_done_and_each_attempt_hears_of_the_last(bus, run):
    await bus.work.create("a", {"title": "A"})
    await run("cat > brief; echo no luck, @coder >&2", done_on_success=False)
    assert await standing(bus, "a") == ("failed", 3)
    assert (
        "did not say that the item is done.\nno luck"
        in json.loads(lines("brief")[-1])["earlier"][-1]["summary"]
    )
    assert [row["correlationId"] for row in (await bus.fleet.get()).needs_human.rows] == ["failed-a"]
    assert not (await bus.inbox("coder").read()).messages


@pytest.mark.parametrize(
    ("signals", "state"),
    [({"status": "review"}, "held"), ({"owner": "reviewer"}, "ready"), ({"not_before": "2h"}, "waiting")],
)
async def test_a_command_may_hand_its_item_on(bus, run, signals, state):
    await bus.work.create("a", {"title": "A"})
    async with in_background(run(f"echo $ACMI_JOB > job; {UNTIL_GO}")) as runner:
        await (await as_job(bus, "job")).signals.update("work:a", signals)
        Path("go").touch()
        await runner
    assert await standing(bus, "a") == (state, 0)


async def test_a_command_goes_on_after_it_has_finished_its_item(bus, run):
    await bus.work.create("a", {"title": "A"})
    async with in_background(run(f"echo $ACMI_JOB > job; {UNTIL_GO}; sleep 0.6; echo tidied")) as runner:
        await (await as_job(bus, "job")).signals.set("work:a", "status", "done")
        Path("go").touch()
        await runner
    assert await endings(bus, "work:a") == ["The command exited with status 0; the item is done.\ntidied"]


async def test_a_timeout_stops_a_command_that_ignores_sigterm_and_floods_and_reads_nothing(bus, run):
    await bus.work.create("a", {"description": "x" * 500_000})
    await run(
        "trap '' TERM; echo $$ >> pids; head -c 20000000 /dev/zero; sleep 600",
        timeout_s=0.5,
        starts_per_hour=1,
    )
    [ending] = await endings(bus, "work:a")
    assert ending.startswith("The command timed out after 0.5 s.") and len(ending) < 2_000
    assert (await standing(bus, "a"))[1] == 1 and not living(lines("pids"))


async def test_what_a_command_leaves_running_is_stopped(bus, run):
    await bus.work.create("a", {"title": "A"})
    await run("sleep 600 & echo $! > pids; perl -MPOSIX -e 'fork and exit; setsid; print qq($$\n); "
              "close STDOUT; sleep 600' | head -1 >> pids")  # fmt: skip
    assert len(lines("pids")) == 2 and not living(lines("pids"))
    assert await standing(bus, "a") == ("done", 0)


async def test_a_claim_is_renewed(bus, run):
    await bus.work.create("a", {"title": "A"})
    async with in_background(run(f"{NOTE_START}; {UNTIL_GO}", ttl_s=3)) as runner:
        await written("started")
        first = (await bus.work.get("a")).claim["expires_at"]
        await eventually(lambda: bus.now_ms() > first)
        Path("go").touch()
        await runner
    assert await standing(bus, "a") == ("done", 0)


@pytest.mark.parametrize("how", ["freed", "taken over", "cancelled", "done"])
async def test_a_command_whose_claim_is_lost_is_stopped(bus, run, how):
    await bus.work.create("a", {"title": "A"})
    async with in_background(run(f"sleep 600 & echo $! >> pids; {HANG}", drain=False, starts_per_hour=1)):
        pids = await written("pids", 2)
        if how == "freed":
            await bus.claims.free("work:a", by="user:ada")
        elif how == "taken over":
            assert await bus.claims.acquire("work:a", agent="coder", takeover=True)
        else:
            await bus.as_person("ada").signals.set("work:a", "status", how)
        [ending] = await eventually(lambda: endings(bus, "work:a"))
    assert "its claim had ended" in ending and not living(pids)
    state = {"freed": "ready", "taken over": "claimed"}.get(how, how)
    assert await standing(bus, "a") == (state, 0)


async def test_jobs_under_one_name_keep_apart(bus, run):
    await bus.work.plan([{"id": "a", "title": "A"}, {"id": "b", "title": "B"}])
    script = 'echo $ACMI_JOB > "$ACMI_WORK_ID"; until [ -e "go-$ACMI_WORK_ID" ]; do sleep 0.05; done'
    async with in_background(run(script, jobs=2)) as runner:
        a, b = await as_job(bus, "a"), await as_job(bus, "b")
        assert await a.claims.acquire_paths(["src"]) and await a.claims.acquire("deploy")
        assert await b.claims.acquire("path:docs")
        assert "another job" in (await b.claims.acquire_paths(["src/cart.py"])).reason
        assert not await b.claims.acquire("deploy", takeover=True)
        assert await b.claims.blocking(["src/cart.py"]) and not await a.claims.blocking(["src/cart.py"])
        with pytest.raises(Conflict):
            await b.signals.set("work:a", "status", "done")
        with pytest.raises(Conflict):
            await b.claims.release("deploy")
        await b.fleet.note_exit()
        assert (await bus.fleet.get()).agents.rows[0]["alive"]

        async def held():
            return {row["resource"] for row in (await bus.claims.list()).rows}

        Path("go-b").touch()
        await eventually(lambda: _is(held(), {"work:a", "path:src", "deploy"}))
        Path("go-a").touch()
        await runner
    assert await held() == set()


async def _is(coming, expected):
    return await coming == expected


async def test_a_program_that_cannot_start_costs_no_attempt(bus, run):
    await bus.work.create("a", {"title": "A"})
    Path("tool").write_text("#!/no/such/interpreter\n")
    Path("tool").chmod(0o755)
    with pytest.raises(InvalidArgument, match="cannot start"):
        await run("", command=["./tool"])
    assert await standing(bus, "a") == ("ready", 0)


async def test_a_drain_waits_for_what_others_will_unblock_and_for_nothing_else(bus, run):
    await bus.work.plan(
        [
            {"id": "theirs", "owner": "other"},
            {"id": "mine", "depends_on": ["theirs"]},
            {"id": "unrelated"},
            {"id": "later", "not_before": "2h"},
            {"id": "stuck", "depends_on": ["missing"]},
            {"id": "first"},
        ]
    )
    other = bus.as_agent("other")
    assert await other.claims.acquire("work:theirs") and await other.claims.acquire("work:unrelated")
    async with in_background(run(NOTE_START)) as runner:
        await eventually(lambda: endings(bus, "work:first"))
        assert not (await asyncio.wait([runner], timeout=0.3))[0]
        await other.signals.set("work:theirs", "status", "done")
        assert await runner
    assert lines("started") == ["first", "mine"]


async def test_only_the_items_that_agents_add_meanwhile_count_as_wakes(bus, run):
    planner = bus.as_agent("planner")
    await planner.work.plan([{"id": f"old-{number}"} for number in range(4)])
    async with in_background(run(f"{NOTE_START}; {UNTIL_GO}", wakes_per_hour=2)) as runner:
        await written("started")
        await bus.work.plan([{"id": f"persons-{number}"} for number in range(3)])
        await planner.work.plan([{"id": f"new-{number}"} for number in range(3)])
        Path("go").touch()
        assert await runner is False
    assert len(lines("started")) == 9 and await standing(bus, "new-2") == ("ready", 0)
    [request] = (await bus.fleet.get()).needs_human.rows
    assert "--wakes-per-hour 2" in request["summary"]


async def test_at_the_cap_a_persons_item_still_starts_and_is_retried(bus, run):
    script = f'{NOTE_START}; {UNTIL_GO}; [ "$ACMI_WORK_ID" != hers ] || ! mkdir tried'
    await bus.work.create("first", {})
    async with in_background(run(script, wakes_per_hour=1)) as runner:
        await written("started")
        await bus.as_agent("planner").work.plan([{"id": f"new-{number}"} for number in range(8)])
        await bus.as_person("ada").work.create("hers", {"priority": "low"})
        Path("go").touch()
        assert await runner is False
    assert lines("started") == ["first", "new-0", "hers", "hers"]
    assert await standing(bus, "hers") == ("done", 1)


async def test_an_item_that_is_reopened_for_ever_meets_the_cap(bus, run):
    await bus.work.create("a", {"title": "A"})

    async def reopen():
        async for entry in bus.log.follow(0):
            if entry.data.get("event", {}).get("kind") == "run-done":
                await bus.as_agent("reviewer").signals.set("work:a", "status", "open")

    async def requests():
        return (await bus.fleet.get()).needs_human.rows

    async with in_background(reopen()), in_background(run(NOTE_START, wakes_per_hour=2, drain=False)):
        await eventually(requests)
    assert lines("started") == ["a"] * 3


@pytest.mark.parametrize("ttl_s", [60, 2])
async def test_redis_goes_away_for_a_while(run, tmp_path, ttl_s):
    """A command outlasts an outage for as long as its claim does."""
    with RedisServer("--appendonly", "yes", "--appendfsync", "always") as server:
        async with Bus.connect(settings=Settings(server.url, tmp_path, timeout_s=0.5)) as bus:
            await bus.work.plan([{"id": "a"}, {"id": "b", "depends_on": ["a"]}])
            script = f"{NOTE_START}; echo $$ >> pids; {UNTIL_GO}"
            async with in_background(run(script, bus=bus, ttl_s=ttl_s, jobs=2)) as runner:
                pids = await written("pids")
                server.kill()
                if ttl_s == 60:
                    Path("go").touch()
                await eventually(lambda: not living(pids))
                await asyncio.sleep(0.7)  # for its calls to fail
                Path("go").touch()
                server.start()
                assert await runner
            assert lines("started") == (["a", "b"] if ttl_s == 60 else ["a", "a", "b"])
            assert await standing(bus, "b") == ("done", 0)


def test_the_tail_is_bounded_plain_and_masked_before_it_is_cut():
    tail = Tail({"DEPLOY_TOKEN": "plain-words", "HOME": "/home/ada/work"})
    key = "-----BEGIN PRIVATE KEY-----\n" + f"{'QUJD' * 16}\n" * 46 + "-----END PRIVATE KEY-----"
    for chunk in ("x" * 100_000, key, f"\n\x1b[31mghp_{'a1' * 18}\x1b[0m plain-", "words /home/ada/work\x00"):
        tail.add(chunk.encode())
    tail.add(b"\xff")
    text = tail.text()
    assert text.startswith("[the end of 103,") and len(text) < 1_700
    assert text.endswith("x[secret]\n[secret] [secret] /home/ada/work\ufffd")
