import asyncio
import json

import pytest

from acmi_bus.bus import Conflict, InvalidArgument, NotFound
from acmi_bus.bus.legacy.adoption import Adoption


async def taken(bus, agent="a", **filters):
    names = []
    while claim := await bus.claims.next(agent=agent, **filters):
        names.append(claim.item["work_id"])
    return names


async def test_next_takes_the_oldest_item_that_is_open_unclaimed_unblocked_and_not_anothers(bus):
    await bus.work.create("others", {}, signals={"owner": "b"})
    await bus.work.create("others-by-profile", {"owner": "agent:b"})
    await bus.work.create("begun", {}, signals={"status": "in_progress"})
    await bus.work.create("claimed", {})
    await bus.claims.acquire("work:claimed", agent="b")
    await bus.work.create("blocked", {}, depends_on=["begun"])
    await bus.work.create("z-oldest", {}, signals={"status": None})
    await bus.work.create("mine", {"owner": "b"}, signals={"owner": "agent:a", "status": "Open"})
    await bus.work.create("newest", {})
    await bus.signals.update("work:a-typo", {"note": "no such item"})

    assert await taken(bus) == ["z-oldest", "mine", "newest"]


async def test_next_replies_with_the_item_within_the_budget(tools):
    await tools.acmi_work_create(id="big", profile={"title": "Big", "spec": "x" * 100_000}, signals={"p": 1})

    reply = await tools.acmi_claim(agentId="a", action="next")

    assert len(tools.last_text) <= 24_000 and reply["truncated"]["item"]["tool"] == "acmi_work_get"
    assert (reply["resource"], reply["item"]["profile"]["title"], reply["item"]["signals"]) == (
        "work:big",
        "Big",
        {"p": 1},
    )
    assert (await tools.acmi_claim(agentId="a", action="next"))["granted"] is False


async def test_next_filters_by_tag_and_project(bus):
    await bus.work.create("plain", {})
    await bus.work.create("web-ui", {"project": "web", "tags": ["ui", "bug"]})
    await bus.work.create("api-bug", {"project": "api"}, signals={"tags": ["bug"]})
    await bus.work.create("api-docs", {"project": "api", "tags": "docs"})

    assert await taken(bus, project="api", tag="bug") == ["api-bug"]
    assert await taken(bus, tag="bug") == ["web-ui"]
    assert await taken(bus, project="api") == ["api-docs"]


async def test_an_item_is_ready_only_while_all_it_depends_on_is_done(bus, tools):
    created = await tools.acmi_work_create(id="ship", title="Ship", dependsOn=["build", "work:test"])
    assert created["unknown_dependencies"] == ["build", "test"]
    await bus.work.create("build", {}, signals={"status": "done"})
    await bus.work.create("test", {}, signals={"status": "cancelled"})
    assert (await tools.acmi_work_get(id="ship"))["blocked_by"] == ["test"]

    await bus.signals.set("work:test", "status", "done")
    await bus.signals.set("work:build", "status", "failed")
    assert await taken(bus) == []
    await bus.signals.set("work:build", "status", "done")
    assert await taken(bus) == ["ship"]


async def test_a_waiting_next_gets_an_item_that_becomes_ready_or_whose_claim_lapses(bus):
    await bus.work.create("first", {})
    await bus.work.create("second", {}, depends_on=["first"])
    await bus.claims.next(agent="dies", ttl_s=0.1)

    first = await bus.claims.next(agent="a", wait_s=30)
    waiting = asyncio.create_task(bus.claims.next(agent="b", wait_s=30))
    await bus.signals.set("work:first", "status", "done", fence=first.fence)

    assert (first.resource, (await waiting).resource) == ("work:first", "work:second")


async def test_a_cycle_is_refused_by_name_and_nothing_is_created(bus, tools):
    await tools.acmi_work_create(id="a", title="A", dependsOn=["b"])
    await tools.acmi_work_create(id="b", title="B", dependsOn=["c"])

    error = await tools.refused("acmi_work_create", "invalid_argument", id="c", title="C", dependsOn=["a"])
    assert "'c' needs 'a' needs 'b' needs 'c'" in error
    await tools.refused("acmi_work_create", "invalid_argument", id="d", title="D", dependsOn=["d"])
    await tools.refused("acmi_work_signal", "invalid_argument", id="b", signals={"x": 1}, dependsOn=["a"])
    assert (await tools.acmi_work_list())["ids"] == ["a", "b"] and await bus.signals.all("work:b") == {}


async def test_dependencies_can_be_replaced_but_not_by_creating_again(bus, tools):
    await bus.work.create("a", {}, depends_on=["tpyo"])
    await bus.work.create("a", {}, depends_on=["tpyo"])
    with pytest.raises(Conflict):
        await bus.work.create("a", {}, depends_on=["typo"])
    with pytest.raises(NotFound):
        await bus.work.depend("absent", ["a"])

    await tools.acmi_work_signal(id="a", dependsOn=[])

    assert await taken(bus) == ["a"]


async def test_a_batch_creates_a_plan_but_never_a_cycle(bus):
    work = bus.work
    plan = await bus.batch(
        work.create("a", {}, signals={"status": "open"}),
        work.create("b", {}, depends_on=["a"]),
        work.create("c", {}, depends_on=["a", "b"]),
    )
    assert [item.unknown_dependencies for item in plan] == [[], [], []]

    await work.create("y", {}, depends_on=["z"])
    with pytest.raises(InvalidArgument):
        await bus.batch(work.create("x", {}, depends_on=["y"]), work.create("z", {}, depends_on=["x"]))
    with pytest.raises(InvalidArgument):
        await bus.batch(work.create("p", {}, depends_on=["q"]), work.create("q", {}, depends_on=["p"]))
    assert (await work.list()).rows == ["a", "b", "c", "y"]


async def test_finishing_one_item_frees_hundreds(bus):
    await bus.batch(
        bus.work.create("hub", {}), *[bus.work.create(f"w{n}", {}, depends_on=["hub"]) for n in range(600)]
    )
    await bus.signals.set("work:hub", "status", "done")

    claims = await asyncio.gather(*[bus.claims.next(agent="a") for _ in range(601)])

    assert len({claim.resource for claim in claims if claim}) == sum(map(bool, claims)) == 600


async def test_only_the_holder_changes_the_status_of_a_claimed_item(bus):
    await bus.work.create("w", {})
    claim = await bus.claims.next(agent="a")
    other = bus.as_agent("b")
    with pytest.raises(Conflict, match="claimed by 'a'"):
        await other.profile.merge("work:w", {"status": "done"})
    await bus.as_agent("a").signals.set("work:w", "status", "begun")

    for change in (
        other.signals.set("work:w", "status", "done"),
        other.signals.delete("work:w", "status"),
        other.signals.write("work:w", {}, mode="replace"),
        other.keys.delete("acmi:work:w:signals"),
    ):
        with pytest.raises(Conflict, match="claimed by 'a'"):
            await change
    await other.signals.update("work:w", {"status": "begun", "note": "looks good"})
    await other.signals.set("work:w", "status", "review", fence=claim.fence)
    assert (await bus.work.get("w")).claim["holder"] == "a"


@pytest.mark.parametrize("status", ["done", "cancelled"])
async def test_finishing_releases_the_claim_for_good(bus, status):
    await bus.work.create("w", {})
    await bus.claims.next(agent="a")

    await bus.as_agent("a").signals.set("work:w", "status", status)

    assert (await bus.claims.list()).rows == [] and await taken(bus) == []
    await bus.keys.delete("acmi:work:w:signals")
    await bus.custody.purge()
    assert (await bus.claims.list()).rows == []


async def test_work_list_filters_counts_and_pages(bus, tools):
    for number in range(9):
        signals = {"owner": "ab"[number % 2]} | ({"status": "done"} if number < 3 else {})
        await bus.work.create(f"w{number}", {}, signals=signals)
    await bus.work.create("odd", {"owner": ["a"]}, signals={"status": {"a\tb": 1}})

    assert (await tools.acmi_work_list(status="done"))["ids"] == ["w0", "w1", "w2"]
    assert (await tools.acmi_work_list(status="open", owner="agent:a"))["ids"] == ["w4", "w6", "w8"]
    first = await tools.acmi_work_list(owner="a", limit=3)
    rest = await tools.acmi_work_list(owner="a", cursor=first["next_cursor"])
    assert (first["ids"] + rest["ids"], first["count"]) == (["w0", "w2", "w4", "w6", "w8"], 5)


async def test_items_that_acmi_mcp_wrote_count_once_adopted(bus, server):
    for name, status in (("todo", "open"), ("shipped", "done"), ("with:colon", "open")):
        server.client.set(f"acmi:work:{name}:profile", json.dumps({"title": name}))
        server.client.set(f"acmi:work:{name}:signals", json.dumps({"status": status}))
        await bus._handle.part(Adoption).document(f"acmi:work:{name}:profile")
    server.client.set("acmi:work:base:signals", '{"status":"done"}')
    server.client.set("acmi:work:junk:signals", b"\xff not json")
    await bus._handle.part(Adoption).document("acmi:work:junk:signals")

    created = await bus.work.create("new", {}, depends_on=["base"])

    assert created.unknown_dependencies == [] and await taken(bus) == ["todo", "new"]


async def test_a_deleted_item_leaves_the_queue_and_the_fleet(bus, views_text):
    await bus.work.create("w", {"title": "SECRET"}, signals={"owner": "a", "tags": ["SECRET"]}, depends_on=[])
    await bus.fleet.sweep(stalled_after="0s")

    for slot in ("profile", "signals"):
        await bus.keys.delete(f"acmi:work:w:{slot}")

    assert await taken(bus) == [] and (await bus.work.list(owner="a")).total == 0
    assert (await bus.fleet.get(stalled_after="0s")).stalled_work.rows == []
    assert (await bus.sessions.bootstrap("a")).active_work == [] and "SECRET" not in views_text()


async def test_creating_again_is_refused_if_any_of_it_would_be_dropped(bus, tools):
    original = {"id": "w", "title": "W", "signals": {"status": "open", "tries": 1}, "dependsOn": ["a"]}
    await tools.acmi_work_create(**original)
    await tools.acmi_work_create(id="bare", title="Bare")
    await bus.signals.set("work:bare", "status", "done")
    await tools.acmi_work_signal(id="w", signals={"status": "done"}, dependsOn=["b"])
    await bus.profile.merge("work:w", {"title": "Renamed"})
    head = await bus.log.head()

    await tools.acmi_work_create(**original)
    await tools.acmi_work_create(id="bare", title="Bare")
    await tools.acmi_work_create(id="w", title="Renamed", signals={"status": "done"})
    for other in (
        original | {"signals": {"status": "open", "tries": 2}},
        original | {"dependsOn": ["c"]},
        {"id": "w", "title": "Renamed", "signals": {"status": "open"}},
        {"id": "w", "title": "Renamed", "signals": {"tries": True}},
        {"id": "bare", "title": "Bare", "signals": {"owner": "a"}},
    ):
        assert "change its profile" in await tools.refused("acmi_work_create", "conflict", **other)
    assert await bus.log.head() == head


async def test_a_stray_space_makes_no_second_claim_on_an_item(bus):
    await bus.work.create("w", {})
    await bus.work.create("padded ", {})
    assert await bus.claims.acquire("work:w", agent="a")

    for typed in ("work: w", "work:w "):
        with pytest.raises(InvalidArgument, match="drop the spaces"):
            await bus.claims.acquire(typed, agent="b")
    assert await bus.claims.acquire("work:padded ", agent="b") and await taken(bus) == []
