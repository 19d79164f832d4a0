"""Work that gets finished: priorities, failures, and who hears of what."""

import asyncio
from contextlib import suppress

import pytest

from acmi_bus.bus import Bus, Fenced, InvalidArgument
from acmi_bus.bus.coordination.claims import resources
from acmi_bus.bus.coordination.work import projection, queue
from acmi_bus.bus.coordination.work.items import WAITING
from support.mcp_client import in_process_tools
from support.processes import eventually


@pytest.fixture
def quick_backoff(monkeypatch):
    monkeypatch.setattr(projection, "BACKOFF_MS", (50, 100))


async def taken(bus, count):
    return [(await bus.claims.next(agent="a")).resource for _ in range(count)]


async def mail(bus, agent):
    return [
        (each.event["kind"], each.event["payload"]["work_id"])
        for each in (await bus.inbox(agent).read()).messages
    ]


async def test_the_most_urgent_item_comes_first_however_that_is_written(bus):
    priorities = {"chore": 4, "plain": None, "odd": "soonish", "high": "High", "hotfix": "P0", "one": 1}
    planned = await bus.work.plan(
        [{"id": name, "priority": priority} for name, priority in priorities.items()]
    )

    assert [bool(each.warning) for each in planned] == [False, False, True, False, False, False]
    assert await taken(bus, 6) == [
        f"work:{name}" for name in ("hotfix", "high", "one", "plain", "odd", "chore")
    ]


async def test_an_item_waits_until_its_time_and_a_waiting_next_then_gets_it(bus):
    await bus.work.create("tomorrow", {"not_before": "1d"})
    await bus.work.create("soon", {"not_before": "1.5s"})
    await bus.signals.update("work:soon", {"note": "a later write does not move the time"})

    refused = await bus.claims.next(agent="a")
    assert [row["state"] for row in refused.waiting] == ["waiting", "waiting"]
    assert (await bus.claims.next(agent="a", wait_s=30)).resource == "work:soon"
    await bus.profile.merge("work:tomorrow", {"not_before": None})
    assert await taken(bus, 1) == ["work:tomorrow"]


@pytest.mark.parametrize(
    ("status", "returns"), [("In Progress", True), ("implementing", True), ("review", False)]
)
async def test_a_dead_holders_item_comes_back_with_what_it_said(bus, status, returns):
    await bus.work.create("w", {"title": "W"})
    await bus.claims.next(agent="dead")
    await bus.as_agent("dead").signals.update("work:w", {"status": status})
    await bus.timeline.append("work:w", source="dead", summary="half of the tests pass")
    await bus.claims.renew("work:w", agent="dead", ttl_s=0.001)
    await asyncio.sleep(0.01)

    claim = await bus.claims.next(agent="b")

    assert bool(claim) is returns
    if returns:
        assert claim.item["signals"]["status"] == status
        assert [remark["summary"] for remark in claim.item["earlier"]] == ["half of the tests pass"]


async def test_a_bad_item_backs_off_then_fails_and_a_person_is_asked_once(bus, quick_backoff):
    await bus.as_agent("planner").work.plan(
        [{"id": "bad"}, {"id": "good"}, {"id": "after", "depends_on": ["bad"]}]
    )
    worker, handed = bus.as_agent("worker"), []

    while claim := await worker.claims.next(wait_s=1):
        with suppress(ValueError):
            async with worker.claims.keep(claim):
                handed.append(claim.item["work_id"])
                if claim.resource == "work:bad":
                    raise ValueError("no such table")
                await worker.signals.update(claim.resource, {"status": "done"})

    assert handed == ["bad", "good", "bad", "bad"]
    assert "after waits for bad (failed)" in claim.reason
    item = await bus.work.get("bad")
    assert item.signals == {"status": "failed"} and "ValueError: no such table" in str(item.timeline)
    assert len((await bus.fleet.get()).needs_human.rows) == 1
    assert await mail(bus, "planner") == [("work-done", "good"), ("hitl-required", "bad")]

    await bus.signals.update("work:bad", {"status": "todo"})
    assert (await bus.fleet.get()).needs_human.rows == []
    assert "failed_attempts" not in (await worker.claims.next()).item
    assert (await bus.custody.verify()).differences == []


async def test_an_item_that_kills_each_holder_fails_too(bus):
    await bus.work.create("poison", {})
    for _ in range(3):
        assert await bus.claims.next(agent="a", ttl_s=0.001)
        await asyncio.sleep(0.01)

    assert not await bus.claims.next(agent="a")
    assert (await bus.fleet.counts())["needs_human"] == 1


async def test_giving_an_item_back_is_no_failure_but_it_goes_behind_its_equals(bus):
    await bus.work.plan([{"id": "one"}, {"id": "two"}, {"id": "later", "priority": 3}])
    order = []
    for _ in range(8):
        claim = await bus.claims.next(agent="a")
        order.append(claim.item["work_id"])
        await bus.claims.release(fence=claim.fence, note="not for me")

    assert order == ["one", "two"] * 4


@pytest.mark.parametrize(
    ("finished", "waiting"), [("Completed", "TODO"), ("closed", "pending"), ("DONE", "To Do")]
)
async def test_the_words_that_people_use_are_understood_and_stored_as_given(bus, finished, waiting):
    await bus.work.create("first", {"status": finished})
    await bus.work.create("second", {}, signals={"status": waiting}, depends_on=["first"])

    assert (await bus.work.list(status="done")).rows == ["first"]
    assert (await bus.work.list(status="ready")).rows == ["second"]
    assert (await bus.claims.next(agent="a")).item["signals"] == {"status": waiting}


async def test_replies_say_what_is_surprising(tools):
    async def warning(tool, **arguments):
        return (await getattr(tools, tool)(**arguments)).get("warning", "")

    await tools.acmi_work_create(
        items=[{"id": "login", "dependsOn": [11]}, {"id": 11}, {"id": "old", "status": "wontfix"}]
    )
    claim = {"action": "acquire", "agentId": "a"}
    assert "waits for 11 (ready)" in await warning("acmi_claim", resource="work:login", **claim)
    assert "did you mean 'login'" in await warning("acmi_claim", resource="work:logn", **claim)
    assert "did you mean 'login'" in await warning("acmi_work_signal", id="logni", signals={"status": "wip"})
    assert "not one that the queue knows" in await warning(
        "acmi_work_signal", id="login", signals={"status": "dome"}
    )
    for expected in ("still blocked by 11", "already done"):
        assert expected in await warning("acmi_work_signal", id="login", signals={"status": "done"})
    assert "no work item 'lgin'" in await warning("acmi_work_signal", id="lgin", signals={"status": "done"})
    said = await warning("acmi_work_create", id="new", description="Text.", dependsOn=["old", 12])
    assert "old, which is cancelled" in said and "12, which nobody has created" in said


async def test_agents_hear_what_concerns_them_and_no_more(bus):
    planner, coder, tester = [bus.as_agent(name) for name in ("planner", "coder", "tester")]
    for agent in (coder, tester):
        await agent.sessions.bootstrap()
    await planner.work.plan(
        [{"id": "a", "owner": "coder"}, {"id": "b"}, {"id": "c", "owner": "tester", "depends_on": ["a", "b"]}]
    )
    await planner.work.create("deal", {"owner": "The sales team"})
    await coder.signals.update("work:a", {"progress": 1})
    assert await mail(bus, "coder") == [("work-assigned", "a")]
    await tester.inbox().ack((await tester.inbox().read()).ack_token)

    waiting = asyncio.create_task(tester.inbox().read(wait_s=30))
    await asyncio.gather(
        *(
            agent.signals.update(name, {"status": "done"})
            for agent, name in ((coder, "work:a"), (planner, "work:b"))
        )
    )

    assert [message.event["kind"] for message in (await waiting).messages] == ["work-unblocked"]
    assert await mail(bus, "planner") == [("work-done", "a")]


async def test_readers_in_several_processes_announce_each_change_once(bus, settings):
    await bus.as_agent("planner").work.plan([{"id": number} for number in range(250)])
    await asyncio.gather(*(bus.signals.update(f"work:{number}", {"status": "done"}) for number in range(250)))

    async with Bus.connect(settings=settings) as other:
        await asyncio.gather(*(handle.inbox("planner").read() for handle in (bus, other) * 2))

    assert await bus.timeline.size("agent:planner") == 250


async def test_a_plan_is_stored_whole_or_not_at_all(bus):
    for items, field in [
        ([{"id": "a", "depends_on": ["b"]}, {"id": "b", "depends_on": ["a"]}], "items"),
        ([{"id": "a"}, {"title": "No id"}], "items.1.id"),
        ([{"id": "a"}, "b"], "items.1"),
    ]:
        with pytest.raises(InvalidArgument) as refusal:
            await bus.work.plan(items)
        assert refusal.value.field == field
    assert await bus.log.head() == 0


async def test_the_board_is_by_state_and_priority_and_pages_whole(bus, tools):
    await bus.work.plan([{"id": f"w{n:03}", "title": "A title " * 10, "priority": n % 5} for n in range(120)])
    await bus.work.create("blocked", {}, depends_on=["w000", "absent"])
    await bus.claims.next(agent="a")

    reply = await tools.acmi_work_list(max_bytes=6_000)
    assert reply["states"] == {"claimed": 1, "ready": 119, "blocked": 1} and reply["count"] == 121
    rows, cursor = reply["items"], reply["more_items"]["arguments"]["cursor"]
    while cursor:
        page = await tools.acmi_work_list(cursor=cursor, max_bytes=6_000)
        rows, cursor = rows + page["items"], page.get("next_cursor")
    assert (rows[0]["holder"], rows[-1]["waits_for"]) == ("a", {"absent": "missing", "w000": "claimed"})
    assert [row["priority"] for row in rows[:-1]] == sorted(n % 5 for n in range(120))


async def test_paths_are_claimed_all_or_none_and_end_with_their_item(bus):
    async def held():
        return sorted(row["resource"] for row in (await bus.claims.list(holder="a")).rows)

    await bus.work.create("w", {})
    await bus.claims.acquire("docs/a.md", agent="b")
    assert (await bus.claims.acquire_paths(["src/a.py", "docs"], work_id="w", agent="a")).holder == "b"
    assert await held() == []

    claim = await bus.claims.acquire_paths(["src/a.py", "path:src", "tests"], work_id="w", agent="a")
    await bus.claims.acquire_paths(["src/b.py", "README.md"], agent="a")
    assert await held() == ["path:README.md", "path:src", "path:tests", "work:w"]
    renewed = await bus.claims.renew(fence=claim.fence, ttl_s=5_000)
    assert {row["expires_at"] for row in (await bus.claims.list(holder="a")).rows} == {renewed.expires_at}

    await bus.signals.update("work:w", {"status": "done"}, fence=claim.fence)
    assert await held() == []
    assert await bus.claims.acquire("path:src", agent="b")


async def test_a_takeover_of_several_paths_replaces_only_the_agents_own_claims(bus):
    await bus.claims.acquire_paths(["src/a.py", "docs/a.md"], agent="a")
    await bus.claims.acquire("tests/b.py", agent="b")
    assert "pass takeover" in (await bus.claims.acquire_paths(["src", "lib"], agent="a")).reason
    assert (await bus.claims.acquire_paths(["src", "tests"], agent="a", takeover=True)).holder == "b"

    async with in_process_tools(bus.as_agent("a")) as tools:
        reply = await tools.acmi_claim(action="acquire", resource=["src"], paths=["lib"], takeover=True)
    assert reply["granted"] and reply["replaced"] == ["path:src/a.py"]
    held = {row["resource"] for row in (await bus.claims.list(holder="a")).rows}
    assert held == {"path:src", "path:lib", "path:docs/a.md"}


async def test_a_work_item_among_paths_is_never_claimed_as_a_file(bus):
    await bus.work.plan([{"id": "w"}, {"id": "x"}])
    for names in (["src", "work:w"], ["work:w", "work:x", "src"]):
        with pytest.raises(InvalidArgument, match="is no path"):
            await bus.claims.acquire_paths(names, agent="a")

    claim = await bus.claims.acquire_paths(["acmi:work:w", "Path:src"], agent="a")
    assert (claim.resource, claim.paths) == ("work:w", ["path:src"])


@pytest.mark.parametrize(
    ("one", "other", "conflict"),
    [
        ("src/models.py", "path:src/models.py", True),
        ("models.py", "path:*.py", True),
        ("deploy", "path:deploy", False),
        ("path:pages/posts/[id].tsx", "path:pages/posts/index.tsx", False),
        ("path:app/[id]", "path:app/[slug]/page.tsx", False),
        ("path:app/[id]", "path:app/[id]/page.tsx", True),
        ("path:file[12].txt", "path:file1.txt", True),
    ],
)
async def test_what_conflicts(bus, one, other, conflict):
    await bus.claims.acquire(one, agent="a")

    assert (await bus.claims.acquire(other, agent="b")).granted is not conflict


async def test_an_operator_frees_anyones_claim_in_their_own_name(bus):
    await bus.work.create("w", {})
    claim = await bus.claims.next(agent="a")

    assert [row["holder"] for row in await bus.claims.free("work:w", by="user:ada")] == ["a"]

    (told,) = (await bus.inbox("a").read()).messages
    assert (told.event["source"], told.event["kind"]) == ("user:ada", "claim-freed")
    with pytest.raises(Fenced):
        await bus.signals.update("work:w", {"status": "done"}, fence=claim.fence)
    assert await eventually(lambda: bus.claims.next(agent="b"))


async def test_a_claim_that_an_earlier_release_made_on_a_bare_file_name_can_be_freed(bus, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(resources, "normalised", str)
        await bus.claims.acquire("src/a.py", agent="old")
    await bus.claims.acquire("src/a.py", agent="new")

    freed = await bus.claims.free("src/a.py", by="user:ada")

    assert [row["resource"] for row in freed] == ["path:src/a.py", "src/a.py"]
    assert (await bus.claims.list()).rows == []


async def test_a_reviewed_item_that_touches_two_files_takes_eight_calls(bus, tools):
    await bus.work.create(
        "schema", {"title": "Add the table"}, signals={"status": "done", "result": "table `users`"}
    )
    await bus.memory.store("Migrations live in db/.", work_id="schema")
    for agent in ("coder", "reviewer"):
        await bus.sessions.bootstrap(agent)
    calls = []

    async def call(tool, **arguments):
        calls.append(tool)
        return await getattr(tools, tool)(**arguments)

    await call("acmi_work_create", id="api", title="Serve it", description="GET /users", dependsOn=["schema"])
    item = (await call("acmi_claim", action="next", agentId="coder"))["item"]
    assert item["profile"]["description"] == "GET /users"
    assert item["results"] == [{"work_id": "schema", "title": "Add the table", "result": "table `users`"}]
    assert [memory["content"] for memory in item["memories"]] == ["Migrations live in db/."]
    assert (await call("acmi_claim", action="acquire", agentId="coder", resource=["api.py", "test_api.py"]))[
        "granted"
    ]
    await call("acmi_work_event", id="api", source="coder", kind="handoff", to=["reviewer"], summary="Review")
    (request,) = (await call("acmi_inbox", agentId="reviewer"))["messages"]
    answer = {"kind": "handoff-complete", "correlationId": request["correlationId"], "summary": "Looks good"}
    await call("acmi_work_event", id="api", source="reviewer", **answer)
    assert (await call("acmi_inbox", agentId="coder"))["messages"][0]["summary"] == "Looks good"
    await call("acmi_work_signal", id="api", signals={"status": "done"})

    assert len(calls) <= 8
    assert not any(count for name, count in (await bus.fleet.counts()).items() if name != "agents_alive")


@pytest.mark.parametrize("how", ["freed", "cancelled", "done"])
async def test_keep_reports_a_claim_that_a_person_took_away(bus, how):
    await bus.work.create("w", {})
    claim, ada = await bus.claims.next(agent="a"), bus.as_person("ada")
    with pytest.raises(Fenced):
        async with bus.claims.keep(claim):
            await (ada.claims.free("work:w") if how == "freed" else ada.work.update("w", status=how))
    assert claim.lost


async def test_a_held_path_turns_lost_while_in_use_once_a_person_frees_it(bus):
    with pytest.raises(Fenced):
        async with bus.claims.hold("path:src/a.py", agent="a", ttl_s=3) as claim:
            await bus.claims.free("path:src", by="user:ada")
            await eventually(lambda: claim.lost)


async def test_next_ends_few_waits_and_still_takes_the_most_urgent(bus, server, monkeypatch):
    monkeypatch.setattr(queue, "_PROMOTED_PER_WRITE", 2)
    chores = [{"id": f"chore-{number}", "priority": 3, "not_before": "0.05s"} for number in range(10)]
    urgent = [
        {"id": f"theirs-{number}", "priority": 0, "owner": "b", "not_before": "0.06s"} for number in range(3)
    ]
    await bus.work.plan(
        [*chores, *urgent, {"id": "fix", "priority": 1, "not_before": "0.07s"}, {"id": "now"}]
    )
    due = bus.now_ms() + 100
    await eventually(lambda: bus.now_ms() > due)

    assert await taken(bus, 1) == ["work:fix"]
    assert server.client.zcard(WAITING) == 10
    assert await taken(bus, 3) == ["work:now", "work:chore-0", "work:chore-1"]
    assert (await bus.work.board()).counts == {"claimed": 4, "ready": 11}


async def test_the_same_span_given_again_is_a_new_wait(bus):
    await bus.work.create("poll", {})

    async def waits_until(mode):
        await asyncio.sleep(0.002)
        await bus.signals.write("work:poll", {"not_before": "1h"}, mode=mode)
        return (await bus.work.board()).rows[0]["not_before"]

    first, second = await waits_until("merge"), await waits_until("merge")
    assert first < second == await waits_until("replace")


async def test_a_holder_finishes_and_edits_its_item_in_one_fenced_update(bus):
    await bus.work.create("w", {"owner": "a"})
    claim = await bus.claims.next(agent="a")
    await bus.work.update("w", status="done", description="As built", owner="", fence=claim.fence)
    item = await bus.work.get("w")
    assert (item.state, item.profile, item.claim) == ("done", {"description": "As built"}, None)


async def test_an_owner_or_a_dependency_that_would_do_nothing_gets_a_warning(bus):
    await bus.as_agent("Ann").sessions.spawn()
    plan = [{"owner": "Ann"}, {"owner": "@ann"}, {"owner": "nobody"}, {"blockedBy": ["0"]}]
    right, near, far, loose = await bus.work.plan([{"id": n} | item for n, item in enumerate(plan)])
    assert right.warning is None and near.warning.endswith("did you mean 'Ann'?")
    assert "no agent called 'nobody'" in far.warning and "dependsOn" in loose.warning
    assert "did you mean 'Ann'?" in (await bus.work.update("0", owner="ANN")).warning


@pytest.mark.parametrize(
    ("item", "field"),
    [
        ({"id": None}, "id"),
        ({"id": "b", "cost": float("nan")}, "profile"),
        ({"id": True}, "id"),
        ({"id": "b", "dependsOn": 5}, "depends_on"),
    ],
)
async def test_a_plan_names_the_field_that_is_wrong(bus, item, field):
    with pytest.raises(InvalidArgument, match=rf"^items\.1\.{field}: "):
        await bus.work.plan([{"id": "a"}, item])


async def test_acquiring_an_item_that_another_process_has_just_finished_says_so(bus, settings):
    await bus.work.plan([{"id": "a"}, {"id": "b"}])
    assert (await bus.claims.acquire("work:a", agent="coder")).warning is None
    async with Bus.connect(settings=settings) as other:
        await other.signals.update("work:b", {"status": "done"})
        assert (await bus.claims.acquire("work:b", agent="coder")).warning == "b is done"


async def test_many_claims_at_once_look_for_a_misspelling_only_if_there_is_one_and_only_once(bus, server):
    def samples():
        return server.client.info("commandstats").get("cmdstat_srandmember", {}).get("calls", 0)

    def acquire_all(stem):
        return asyncio.gather(*(bus.claims.acquire(f"work:{stem}{n}", agent="coder") for n in range(20)))

    await bus.work.create("first", {})
    await bus.claims.acquire("work:first", agent="coder")
    bus._handle.engine.log.on_append = lambda *_: None  # so that the views lag
    await bus.work.plan([{"id": f"new{n}"} for n in range(20)])
    before = samples()

    assert all(claim and claim.warning is None for claim in await acquire_all("new"))
    assert samples() == before
    assert all("did you mean 'new" in claim.warning for claim in await acquire_all("neww"))
    assert samples() - before < 10
