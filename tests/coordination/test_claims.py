import asyncio
import time

import pytest

from acmi_bus.bus import BlockingBus, Conflict, Fenced, Forbidden
from acmi_bus.bus.coordination.claims.fences import Fences
from acmi_bus.bus.core.caller import Caller
from acmi_bus.bus.core.change import Change, Moved
from acmi_bus.schemas.events import AgentJoined
from support.processes import eventually


async def until_lapsed(bus):
    async def none_is_live():
        return not (await bus.claims.list()).rows

    await eventually(none_is_live)


async def test_the_loser_learns_who_holds_it_but_not_the_fence(tools):
    won = await tools.acmi_claim(agentId="a", action="acquire", resource="deploy", ttl="60")
    lost = await tools.acmi_claim(agentId="b", action="acquire", resource="deploy")

    assert (won["granted"], won["holder"], won["resource"]) == (True, "a", "deploy")
    assert (lost["granted"], lost["holder"], lost["expires_at"]) == (False, "a", won["expires_at"])
    assert won["fence"] not in tools.last_text and "held by 'a'" in lost["reason"]
    (row,) = (await tools.acmi_claim(agentId="b", action="list"))["claims"]
    assert row["expires_at"] - row["acquired_at"] == 60_000 and won["fence"] not in tools.last_text


async def test_only_the_holder_renews_or_releases(tools):
    won = await tools.acmi_claim(agentId="a", action="acquire", resource="deploy", ttl=60)
    for action in ("renew", "release"):
        for proof in ({}, {"fence": won["fence"]}):
            await tools.refused(
                "acmi_claim", "conflict", agentId="b", action=action, resource="deploy", **proof
            )

    renewed = await tools.acmi_claim(agentId="a", action="renew", resource="deploy", ttl=600)
    assert renewed["fence"] == won["fence"] and renewed["expires_at"] >= won["expires_at"] + 540_000
    assert (await tools.acmi_claim(agentId="a", action="release", resource="deploy"))["released"]
    assert not (await tools.acmi_claim(agentId="a", action="release", resource="deploy"))["released"]
    await tools.refused("acmi_claim", "fenced", agentId="a", action="renew", resource="deploy")
    assert (await tools.acmi_claim(agentId="b", action="acquire", resource="deploy"))["granted"]


async def test_a_second_window_must_take_over_and_that_fences_the_first(bus):
    first = await bus.claims.acquire("deploy", agent="a")
    assert "takeover" in (await bus.claims.acquire("deploy", agent="a")).reason
    assert not await bus.claims.acquire("deploy", agent="b", takeover=True)

    second = await bus.claims.acquire("deploy", agent="a", takeover=True)

    for call in (bus.claims.renew, bus.claims.release):
        with pytest.raises(Fenced):
            await call("deploy", agent="a", fence=first.fence)
    with pytest.raises(Fenced):
        await bus.signals.update("app:web", {"by": 1}, fence=first.fence)
    await bus.signals.update("app:web", {"by": 2}, fence=second.fence)


async def test_every_kind_of_write_is_refused_with_a_lost_fence(bus, tools):
    old = await bus.claims.acquire("deploy", agent="a", ttl_s=0.05)
    await tools.acmi_work_create(id="w", title="W")
    await tools.acmi_delete(key="acmi:work:w:profile")
    assert await bus.claims.acquire("deploy", agent="b", wait_s=30)
    head = await bus.log.head()

    writes = {
        "acmi_event": {"namespace": "thread", "id": "t", "source": "a", "summary": "x"},
        "acmi_profile": {"namespace": "app", "id": "x", "profile": {}},
        "acmi_work_create": {"id": "other", "title": "x"},
        "acmi_work_signal": {"id": "w", "signals": {"status": "done"}, "dependsOn": []},
        "acmi_rollup_set": {"agentId": "a", "rollup": {}},
        "acmi_delete": {"key": "acmi:work:w:profile", "confirm": "acmi:work:w:profile"},
        "acmi_claim": {"agentId": "a", "action": "next"},
        "memory_store": {"content": "x"},
    }
    for tool, arguments in writes.items():
        await tools.refused(tool, "fenced", fence=old.fence, **arguments)
    assert await bus.log.head() == head


@pytest.mark.parametrize("loss", ["expiry", "release"])
async def test_a_claim_lost_between_the_check_and_the_append_still_refuses_the_write(bus, loss):
    claim = await bus.claims.acquire("deploy", agent="a")
    if loss == "expiry":
        await bus.claims.renew(fence=claim.fence, ttl_s=1)
    held = await bus._handle.part(Fences).guard(claim.fence)
    if loss == "release":
        await bus.claims.release(fence=claim.fence)
    await until_lapsed(bus)

    with pytest.raises(Moved):
        await bus._handle.writer.write(Change([AgentJoined(agent="late")], [held]))


async def test_expiry_follows_the_clock_of_redis(bus, monkeypatch):
    await bus.claims.acquire("deploy", agent="a", ttl_s=60)
    tomorrow = time.time() + 86_400
    monkeypatch.setattr(time, "time", lambda: tomorrow)

    overview = await bus.fleet.get()

    assert (overview.counts["claims"], overview.agents.rows[0]["alive"]) == (1, True)
    assert not await bus.claims.acquire("deploy", agent="b")


async def test_a_holder_is_told_of_a_lapse_once_with_no_worker(bus):
    await bus.claims.acquire("path:src", agent="a", ttl_s=0.1)

    mail = await bus.inbox("a").read(wait_s=30)

    (event,) = [message.event for message in mail.messages]
    assert (event["kind"], event["direct"], event["payload"]["resource"]) == (
        "claim-lapsed",
        True,
        "path:src",
    )
    assert await bus.claims.acquire("path:src/a.py", agent="b")
    assert (await bus.inbox("a").read()).unread == 1


async def test_a_read_only_caller_logs_no_lapse(bus):
    await bus.claims.acquire("deploy", agent="a", ttl_s=0.001)
    await until_lapsed(bus)
    onlooker, head = bus.as_caller(Caller(read_only=True)), await bus.log.head()

    assert (await onlooker.inbox("a").read(wait_s=0.01)).messages == []
    for call in (onlooker.claims.next(agent="a"), onlooker.fleet.sweep()):
        with pytest.raises(Forbidden):
            await call
    assert await bus.log.head() == head


async def test_a_token_acts_only_on_its_own_claims(bus):
    claim = await bus.claims.acquire("deploy", agent="a")
    other = bus.as_caller(Caller("b", bound=True))

    with pytest.raises(Forbidden):
        await other.claims.acquire("deploy", agent="a", takeover=True)
    with pytest.raises(Forbidden):
        await other.signals.update("app:web", {}, fence=claim.fence)
    with pytest.raises(Conflict):
        await other.claims.release(fence=claim.fence)


async def test_a_repeated_idempotency_key_returns_the_same_grant(tools):
    for name in "ab":
        await tools.acmi_work_create(id=name, title=name)
    for key, arguments in enumerate([{"action": "acquire", "resource": "deploy"}, {"action": "next"}]):
        first = await tools.acmi_claim(agentId="a", idempotencyKey=key, **arguments)
        assert (
            first["granted"] and await tools.acmi_claim(agentId="a", idempotencyKey=key, **arguments) == first
        )


async def test_renewing_with_no_resource_extends_each_claim_for_its_own_ttl(bus, tools):
    assert (await tools.acmi_claim(agentId="a", action="renew"))["claims"] == []
    assert await bus.log.head() == 0
    await bus.claims.acquire("short", agent="a", ttl_s=60)
    await bus.claims.acquire("path:long", agent="a", project="web", ttl_s=600)
    await bus.claims.acquire("others", agent="b")

    short, long = (await tools.acmi_claim(agentId="a", action="renew"))["claims"]

    assert (short["resource"], long["expires_at"] - short["expires_at"]) == ("short", 540_000)


async def test_a_lost_race_stores_nothing_of_its_batch(bus):
    await bus.claims.acquire("b", agent="other")

    with pytest.raises(Conflict, match="held by 'other'"):
        await bus.batch(bus.claims.acquire("a", agent="me"), bus.claims.acquire("b", agent="me"))

    assert [row["holder"] for row in (await bus.claims.list()).rows] == ["other"]


async def test_claims_page_and_filter(bus, tools):
    await bus.batch(*[bus.claims.acquire(f"n{number:02d}", agent="ab"[number % 2]) for number in range(30)])
    seen, cursor = [], None
    while cursor or not seen:
        page = await tools.acmi_claim(action="list", holder="a", limit=4, max_bytes=400, cursor=cursor)
        assert len(tools.last_text) <= 400
        seen += [row["resource"] for row in page["claims"]]
        cursor = page.get("next_cursor")
    assert seen == [f"n{number:02d}" for number in range(0, 30, 2)]


@pytest.mark.parametrize(
    ("field", "arguments"),
    [
        ("resource", {"action": "acquire"}),
        ("resource", {"action": "release", "failed": True}),
        ("resource", {"action": "next", "resource": "work:a"}),
        ("tag", {"action": "acquire", "resource": "a", "tag": "x"}),
        ("ttl", {"action": "acquire", "resource": "a", "ttl": 0}),
        ("ttl", {"action": "next", "ttl": 1e12}),
        ("wait", {"action": "next", "wait": -1}),
        ("cursor", {"action": "list", "cursor": "nonsense"}),
    ],
)
async def test_a_bad_argument_is_named(tools, field, arguments):
    error = await tools.refused("acmi_claim", "invalid_argument", agentId="a", **arguments)
    assert error.startswith(f"{field}:")


async def test_hold_renews_and_releases_even_after_an_error(bus):
    with pytest.raises(ZeroDivisionError):
        async with bus.claims.hold("deploy", agent="a", ttl_s=2) as claim:
            first_expiry = claim.expires_at
            await eventually(lambda: claim.expires_at > first_expiry)
            with pytest.raises(Conflict, match="held by 'a'"):
                async with bus.claims.hold("deploy", agent="b"):
                    pass
            raise ZeroDivisionError
    assert (await bus.claims.list()).rows == []


async def test_hold_reports_a_claim_that_was_lost_and_leaves_its_successor(bus):
    with pytest.raises(Fenced):
        async with bus.claims.hold("deploy", agent="a", ttl_s=0.3) as claim:
            successor = await bus.claims.acquire("deploy", agent="a", takeover=True)
            await eventually(lambda: claim.lost)
    await bus._handle.part(Fences).guard(successor.fence)


async def test_finishing_the_item_inside_the_block_is_no_loss(bus):
    await bus.work.create("w", {})
    async with bus.claims.keep(await bus.claims.next(agent="a")) as claim:
        await bus.signals.update("work:w", {"status": "done"}, fence=claim.fence)
    assert not claim.lost


async def test_an_item_that_another_finished_after_the_lapse_is_a_loss(bus):
    await bus.work.create("w", {})
    paused = await bus.claims.next(agent="a", ttl_s=0.01)
    successor = await bus.claims.next(agent="b", wait_s=30)
    await bus.signals.update("work:w", {"status": "done"}, fence=successor.fence)

    with pytest.raises(Fenced):
        async with bus.claims.keep(paused):
            pass


async def test_waiting_holders_exclude_each_other(bus):
    async def add_one(agent):
        async with bus.claims.hold("counter", agent=agent, wait_s=60):
            await bus.signals.set("app:x", "count", await bus.signals.get("app:x", "count", 0) + 1)

    await asyncio.gather(*[add_one(f"a{number}") for number in range(10)])

    assert await bus.signals.get("app:x", "count") == 10


def test_blocking_code_holds_a_claim(settings):
    with BlockingBus.connect(settings=settings, agent="a") as bus:
        with bus.claims.hold("deploy") as claim:
            bus.signals.update("app:web", {"version": 2}, fence=claim.fence)
            assert not bus.claims.acquire("deploy", agent="b")
        assert bus.claims.acquire("deploy", agent="b")
