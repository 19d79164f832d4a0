"""Old programs are played by plain Redis commands, in the shapes that acmi-mcp and its scripts use."""

import asyncio
import json
import subprocess
import time
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
import redis

from acmi_bus.bus import Bus, Conflict, Forbidden, Settings
from acmi_bus.bus.core.caller import Caller
from acmi_bus.bus.core.keys import OWNED
from acmi_bus.bus.custody import layouts
from acmi_bus.bus.custody.bridge import follower
from acmi_bus.bus.custody.bridge.intake import is_bridged
from acmi_bus.bus.legacy import polling
from acmi_bus.bus.legacy.polling import Poller
from acmi_bus.bus.legacy.sharing import Sharing
from acmi_bus.bus.redis.wire import pack
from acmi_bus.cli.activity import Activity
from acmi_bus.workers.bridge import run_bridge
from acmi_bus.workers.runner import run_webhooks
from support import archiving
from support.background import in_background
from support.loopback import Endpoint
from support.processes import cli_json, environment, eventually, running
from support.stores import contents, populate

THREAD = "acmi:thread:t:timeline"
SIGNALS = "acmi:agent:old:signals"
CONTEXT = "acmi:agent:old:active_context"


def post(client, summary, key=THREAD, score=None, **fields):
    score = int(time.time() * 1000) if score is None else score
    member = json.dumps({"ts": score, "source": "agent:old", "summary": summary, **fields})
    client.zadd(key, {member: score})
    return member


async def mail(bus, agent):
    return [message.event["summary"] for message in (await bus.inbox(agent).read(limit=100)).messages]


async def logged(bus):
    entries, position = [], 0
    while (stretch := await bus.log.read(position)).entries:
        entries, position = entries + stretch.entries, stretch.position
    return entries


async def assert_log_explains_the_keys(bus, client):
    """Stricter than `verify`, which leaves a shared store's keys to whoever wrote them."""
    before = contents(client, "acmi:")
    client.delete(*(key for key in client.scan_iter() if not key.startswith(b"acmi-bus:log")))
    await bus.custody.rebuild()
    assert contents(client, "acmi:") == before


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(polling, "_SHORTEST_PAUSE_S", 0.03)
    monkeypatch.setattr(polling, "_BUSY_COMMANDS_A_SECOND", 10_000)
    for name in ("_SETTLE_S", "_RECONNECT_S", "_GATHER_S"):
        monkeypatch.setattr(follower, name, 0.02)


@pytest.fixture
async def old(bus, server):
    """A client of a store that has been adopted."""
    post(server.client, "history", score=1000)
    server.client.set(SIGNALS, '{"n":0}')
    await bus.custody.adopt()
    await bus.subscriptions.add("reader", "t")
    return server.client


@pytest.fixture
def following(server, settings):
    """Runs a bridge on connections of its own, as a Redis user who lacks the commands that are `denied`."""

    @asynccontextmanager
    async def follow(*denied):
        rules = ["reset", "on", ">secret", "~*", "&*", "+@all", *(f"-{name}" for name in denied)]
        server.client.execute_command("ACL", "SETUSER", "bridge", *rules)
        url = server.url.replace("//", "//bridge:secret@")
        async with Bus.connect(url, settings=settings) as own, in_background(run_bridge(own)):
            await eventually(lambda: is_running(own))
            yield own

    yield follow
    server.client.execute_command("ACL", "DELUSER", "bridge")
    server.client.config_set("notify-keyspace-events", "")


async def is_running(bus):
    return (await bus.bridge.status()).running


async def until(read, expected):
    async def holds():
        return await read() == expected

    await eventually(holds)


@pytest.mark.parametrize(
    ("flags", "denied", "how"),
    [
        pytest.param("KA", ["client|tracking"], "notified", marks=pytest.mark.direct("it needs CONFIG")),
        pytest.param("", [], "notified", marks=pytest.mark.direct("it needs CLIENT TRACKING")),
        ("Kx", ["client|tracking"], "polling"),
        ("", ["client|tracking", "config", "watch"], "polling"),
    ],
)
async def test_whatever_the_server_offers_each_kind_of_write_arrives(bus, old, following, flags, denied, how):
    old.config_set("notify-keyspace-events", flags)
    configured = old.config_get("notify-keyspace-events")
    async with following(*denied):
        assert await is_running(bus) == how
        first = post(old, "first")
        await until(lambda: mail(bus, "reader"), ["first"])
        post(old, "with an equal score", score=1000)
        post(old, "@reader on a new timeline", "acmi:thread:new:timeline", score=5)
        old.set(SIGNALS, '{"n":1}')
        old.hset(CONTEXT, "thread:t", '{"role":"lead"}')
        await eventually(lambda: old.hget("acmi-bus:documents", SIGNALS) == b'{"n":1}')
        await eventually(lambda: old.exists("acmi-bus:subscriptions:old"))
        await eventually(lambda: old.sismember(OWNED, "acmi:thread:new:timeline"))
        old.zrem(THREAD, first)
        old.delete(SIGNALS, CONTEXT)
        await eventually(lambda: old.hexists("acmi-bus:floors", SIGNALS))
        await eventually(lambda: not old.exists("acmi-bus:subscriptions:old"))

        async def removals():
            return sum(
                entry.type == "member.removed" and entry.data["key"] == THREAD for entry in await logged(bus)
            )

        await until(removals, 1)
    assert sorted(await mail(bus, "reader")) == ["@reader on a new timeline", "first", "with an equal score"]
    assert old.zcard(THREAD) == 2 and old.config_get("notify-keyspace-events") == configured
    await assert_log_explains_the_keys(bus, old)


async def test_a_poll_reports_once_a_logged_key_that_came_and_went_since_the_last(bus):
    reported = []
    async with AsyncExitStack() as stack:
        poller = Poller(bus._handle.engine.store, is_bridged, stack)
        for logged in (set(), {CONTEXT}, {CONTEXT}):
            await poller.poll(logged, [], reported.append)
    assert reported == [[CONTEXT]]


async def test_several_bridges_and_a_broken_connection_deliver_each_post_once(bus, old, following):
    async with following(), following():
        for number in range(30):
            post(old, f"{number:02}")
            await asyncio.sleep(0.002)
            if number == 15:
                old.client_kill_filter(_type="pubsub")
        await until(lambda: mail(bus, "reader"), [f"{number:02}" for number in range(30)])
    post(old, "while none ran")
    async with following():
        await eventually(lambda: old.hget("acmi-bus:bridged", THREAD) == b"31")
    assert len(await mail(bus, "reader")) == 31 and old.zcard(THREAD) == 32


async def test_a_request_is_opened_accepted_and_closed_across_timelines(bus, old):
    await bus.sessions.bootstrap("coder")
    now = bus.now_ms()
    post(old, "Take this", "acmi:agent:coder:timeline", now, kind="handoff", correlationId="h1")
    post(old, "Ship it?", score=now, kind="hitl-required", correlationId="q1")
    await bus.bridge.catch_up()
    assert await mail(bus, "coder") == ["Take this"]
    assert [row["to"] for row in (await bus.fleet.get()).handoffs.rows] == [["coder"]]

    await bus.timeline.append(
        "thread:t", source="coder", kind="handoff", summary="Back", to=["old"], correlation_id="h2"
    )
    post(
        old, "Not mine to close", score=now + 1, kind="handoff-complete", correlationId="h1", source="agent:x"
    )
    post(old, "Done", "acmi:agent:old:timeline", now + 2, kind="handoff-complete", correlationId="h2")
    post(old, "Asked and", "acmi:thread:z:timeline", now + 3, kind="handoff", correlationId="h3")
    post(old, "answered", "acmi:thread:a:timeline", now + 4, kind="handoff-complete", correlationId="h3")
    await bus.bridge.catch_up()

    assert [row["correlationId"] for row in (await bus.fleet.get()).handoffs.rows] == ["h1"]
    assert await mail(bus, "coder") == ["Take this", "Done"]
    assert [row["summary"] for row in (await bus.chains.get("h2")).rows] == ["Back", "Done"]


@pytest.mark.parametrize(
    "member",
    [
        b"plain words",
        b"\xff not UTF-8",
        b"[1]",
        b'{"summary":{"nested":1},"source":7,"kind":["x"],"ts":"yesterday","tags":"one","due":"soon"}',
        b'{"timestamp":5,"type":"ping","message":"old names","to":"nobody-yet","correlationId":null}',
        b'{"ts":1700000000,"source":"a","summary":"seconds","to":[3],"parentCorrelationId":{}}',
        b'{"source":"a","summary":"x","kind":"hitl-required","choices":7,"project":[]}',
        b'{"source":"a","summary":"x","kind":"hitl-resolved","requestPosition":"no"}',
        b'{"source":"a","summary":"' + b"long " * 110_000 + b'"}',
    ],
    ids=range(9),
)
async def test_a_post_of_any_shape_is_delivered_and_stays_byte_for_byte(bus, old, member):
    old.zadd(THREAD, {member: 17787766236390001})
    assert await bus.bridge.catch_up() == 1
    assert len((await bus.inbox("reader").read(max_bytes=2**22)).messages) == 1
    assert (await bus.log.status())["parked_count"] == await bus.bridge.catch_up() == 0
    await assert_log_explains_the_keys(bus, old)


async def test_a_heartbeat_shows_its_agent_alive_but_history_does_not(bus, old):
    assert old.zscore("acmi-bus:presence", "old") is None
    old.set(SIGNALS, '{"heartbeat":1}')
    await bus.custody.rebuild()
    assert old.get(SIGNALS) == b'{"heartbeat":1}'
    assert [row["alive"] for row in (await bus.fleet.get()).agents.rows if row["agent_id"] == "old"] == [True]


async def test_posts_and_finished_work_reach_webhooks_tail_and_those_who_wait(bus, old):
    await bus.sessions.bootstrap("coder")
    await bus.work.create("first", {"title": "First"})
    await bus.work.create("second", {"owner": "coder"}, depends_on=["first"])
    await bus.inbox("coder").read()
    await bus.inbox("coder").ack("all")
    start = await bus.log.head()
    with Endpoint() as endpoint:
        await bus.as_operator().webhooks.add("ci", endpoint.url, thread="t")
        old.set("acmi:work:first:signals", '{"status":"done"}')
        post(old, "built")
        await bus.bridge.catch_up()
        async with in_background(run_webhooks(bus)):
            await eventually(lambda: "built" in endpoint.accepted)
    activity = Activity(bus, posts_only=False)
    rows = [await activity.row(entry) for entry in (await logged(bus))[start:]]
    assert [row["summary"] for row in rows if row][:2] == ["status: done", "built"]
    assert ["second" in summary for summary in await mail(bus, "coder")] == [True]


async def test_a_member_that_is_replaced_in_one_step_is_found(bus, old, following):
    draft = post(old, "draft", score=2000)
    post(old, "later", score=3000)
    async with following():
        await until(lambda: mail(bus, "reader"), ["draft", "later"])
        head = await bus.log.head()
        with old.pipeline() as edit:
            post(edit.zrem(THREAD, draft), "edited", score=2000)
            edit.execute()
        await until(bus.log.head, head + 2)
    await assert_log_explains_the_keys(bus, old)


async def test_a_post_that_our_own_write_comes_upon_is_still_news_and_not_ours(bus, old):
    post(old, "@reader theirs", "acmi:thread:new:timeline")
    await bus.as_agent("coder").timeline.append("thread:new", summary="ours")
    assert await mail(bus, "reader") == ["@reader theirs"]
    assert [entry.author for entry in (await logged(bus))[-2:]] == ["old", "coder"]


async def test_far_down_a_long_timeline_additions_and_removals_are_found(bus, old, following):
    old.zadd(THREAD, {f"filler {number}": 2000 + number for number in range(400)})
    await bus.timeline.append("thread:t", source="coder", summary="ours", ts=1500)
    await bus.bridge.catch_up()
    await bus.inbox("reader").ack("all")
    async with following():
        post(old, "backdated", score=1)
        await until(lambda: mail(bus, "reader"), ["backdated"])
        head = await bus.log.head()
        old.zremrangebyscore(THREAD, 1000, 2100)
        await until(bus.log.head, head + 103)
    old.zadd(THREAD, {"filler 0": 2000})
    assert await bus.bridge.catch_up() == 1
    await assert_log_explains_the_keys(bus, old)


async def test_archived_members_are_not_deleted_ones_and_deleted_ones_are_not_archived(
    bus, old, following, monkeypatch, tmp_path
):
    async def summaries():
        return [event["summary"] for event in await bus.timeline.read("thread:t")]

    archiving.scale_down(monkeypatch)
    for number in range(12):
        post(old, f"theirs {number}", score=2000 + 2 * number)
        await bus.timeline.append("thread:t", source="coder", summary=f"ours {number}", ts=2001 + 2 * number)
    old.zremrangebyscore(THREAD, 2000, 2000)  # before the bridge has seen it
    await bus.bridge.catch_up()
    async with following():
        head = await bus.log.head()
        old.zremrangebyscore(THREAD, 2002, 2003)
        await until(bus.log.head, head + 2)
        assert await archiving.trim(bus) == 16
        post(old, "last")
        await until(bus.log.head, head + 3)
    assert await bus.bridge.catch_up() == 0
    before = await summaries()
    assert len(before) == 23 and old.zcard(THREAD) == archiving.KEPT + 1
    for how in ("rebuild", "export"):
        await repair(bus, how, tmp_path)
        assert await summaries() == before


async def outdate_views(bus):
    store = bus._handle.engine.store
    position, stamp, _, generation = (await store.call("HGET", "acmi-bus:checkpoints", "views")).split()
    await store.call("HSET", "acmi-bus:checkpoints", "views", b" ".join([position, stamp, b"1", generation]))


async def repair(bus, how, tmp_path):
    if how.startswith("export"):
        await getattr(bus.custody, how)(tmp_path / "backup")
        await bus._handle.engine.store.call("FLUSHALL")
        await bus.custody.restore(tmp_path / "backup")
    elif how == "upgrade":
        await outdate_views(bus)
        await bus.profile.get("agent:coder")
    elif how == "purge":
        await bus.custody.purge()
    else:
        assert (await getattr(bus.custody, how)()).differences == []


@pytest.mark.parametrize("how", ["verify", "rebuild", "purge", "export", "export_all", "upgrade"])
async def test_with_no_bridge_running_nothing_undoes_what_old_programs_did(bus, old, tmp_path, how):
    await populate(bus)
    old.delete("acmi:agent:coder:profile", "acmi:work:login:timeline")
    old.set("acmi:agent:coder:signals", '{"by":"a script"}')
    old.zpopmin("acmi:thread:agent-coordination:timeline")
    old.zpopmin("acmi:agent:coder:spawns")
    old.hdel("acmi:agent:reviewer:active_context", "thread:agent-coordination")
    old.hset("acmi:agent:reader:active_context", "thread:t", '{"role":"lead"}')
    old.srem("acmi:work:login:sessions", "s1")
    old.srem("acmi:agent:list", "old")
    post(old, "new")
    before = contents(old, "acmi:")

    await repair(bus, how, tmp_path)

    assert contents(old, "acmi:") == before
    await bus.bridge.catch_up()
    await assert_log_explains_the_keys(bus, old)


@pytest.mark.parametrize("first", ["upgrade", "rebuild"])
async def test_a_store_that_an_earlier_release_adopted_is_shared_and_workers_follow_it(
    bus, old, following, tmp_path, first
):
    await bus.signals.all("agent:old")
    old.delete("acmi-bus:shared", "acmi-bus:bridge", SIGNALS)
    await (repair(bus, first, tmp_path) if first == "upgrade" else outdate_views(bus))
    await bus.custody.rebuild()
    assert not old.exists(SIGNALS) and (await bus.bridge.status()).state == "due"
    post(old, "last week", score=bus.now_ms() - 7 * 86_400_000)
    post(old, "an hour ago", score=bus.now_ms() - 3_600_000)
    await bus.timeline.append("thread:t", source="reader", summary="our write delivers nothing")
    async with following(), following():
        post(old, "now")
        await until(lambda: mail(bus, "reader"), ["an hour ago", "now"])
    await assert_log_explains_the_keys(bus, old)


async def test_what_is_posted_while_a_store_is_being_adopted_is_delivered(bus, server, monkeypatch):
    post(server.client, "@reader history", score=1000)
    nested_tenants = layouts.nested_tenants

    def post_meanwhile(*arguments):
        post(server.client, "@reader meanwhile", score=bus.now_ms() + 1_000)
        return nested_tenants(*arguments)

    monkeypatch.setattr(layouts, "nested_tenants", post_meanwhile)
    await bus.custody.adopt()
    assert await mail(bus, "reader") == ["@reader meanwhile"]


@pytest.mark.parametrize("act", ["rename", "copy", "edit", "score", "put back"])
async def test_what_a_script_makes_of_our_own_members_is_kept(bus, old, tmp_path, monkeypatch, act):
    archiving.scale_down(monkeypatch)
    for number in range(10):
        await bus.timeline.append(
            "thread:t", source="coder", summary=f"@qa secret {number}", ts=2000 + number
        )
    member = old.zrange(THREAD, 1, 1)[0]
    if act == "rename":
        old.rename(THREAD, "acmi:thread:u:timeline")
    elif act == "copy":
        old.copy(THREAD, "acmi:thread:u:timeline")
    elif act == "score":
        old.zincrby(THREAD, 0.5, member)
    else:
        old.zrem(THREAD, member)
        await bus.bridge.catch_up()
        old.zadd(THREAD, {member.replace(b"secret", b"...") if act == "edit" else member: 2000})

    async def state():
        return [await bus.timeline.read(f"thread:{name}") for name in "tu"], await mail(bus, "qa")

    before, _ = await state()
    assert await bus.bridge.catch_up() > await bus.bridge.catch_up() == 0
    timelines, delivered = await state()
    assert timelines == before and len(delivered) == len(set(delivered))
    assert await archiving.trim(bus)
    for how in ("verify", "export", "verify"):
        await repair(bus, how, tmp_path)
        assert await state() == (before, delivered)


async def test_a_scripts_change_to_a_registry_entry_that_we_wrote_is_kept(bus, old, tmp_path, monkeypatch):
    registry = bus.as_operator().registry
    for name in "abc":
        await registry.write(name, {"n": 1})
    before_next_append(bus, monkeypatch, lambda: old.set("acmi:registry:c", '{"n":1,"theirs":1}'))
    await registry.write("c", {"ours": 1}, mode="merge")
    old.delete("acmi:registry:a")
    old.mset({"acmi:registry:b": '{"n":2}', "acmi:registry:d": "{}"})
    await repair(bus, "export", tmp_path)
    found = [(await registry.read(name)).value for name in "abcd"]
    assert found == [None, {"n": 2}, {"n": 1, "theirs": 1, "ours": 1}, {}]


async def test_json_with_half_an_emoji_is_still_json(bus, old):
    await bus.sessions.bootstrap("coder")
    cut = "\U0001f600 \\ud83d \ud83d"  # as JavaScript's `slice` leaves it
    read = "\U0001f600 \\ud83d \ufffd"
    post(old, cut, kind="handoff", correlationId="h", to=["coder"])
    old.set(SIGNALS, json.dumps({"task": cut}))
    await bus.bridge.catch_up()
    assert await mail(bus, "coder") == [read] and len((await bus.fleet.get()).handoffs.rows) == 1
    await bus.signals.set("agent:old", "ours", 1)
    assert json.loads(old.get(SIGNALS)) == {"task": read, "ours": 1}
    await assert_log_explains_the_keys(bus, old)


async def test_a_write_on_the_bus_ends_a_long_pause_between_polls(bus, old, following, monkeypatch):
    pauses = []

    def pause_s(silence_s, _):
        pauses.append(silence_s)
        return 3_600 if silence_s else 0.01

    monkeypatch.setattr(polling, "pause_s", pause_s)
    async with following("client|tracking"):
        await eventually(lambda: any(pauses))
        await asyncio.sleep(0.2)  # for the look at every key with which it starts
        post(old, "waiting")
        await bus.signals.set("agent:coder", "status", "busy")
        await until(lambda: mail(bus, "reader"), ["waiting"])


async def test_our_write_does_not_bring_back_what_a_script_has_just_deleted(bus, old):
    old.delete(SIGNALS, THREAD)
    await bus.signals.set("agent:old", "new", True)
    await bus.timeline.append("thread:t", source="coder", summary="alone")
    await bus.custody.rebuild()
    assert json.loads(old.get(SIGNALS)) == {"new": True} and old.zcard(THREAD) == 1
    await assert_log_explains_the_keys(bus, old)


def before_next_append(bus, monkeypatch, act):
    log, acts = bus._handle.engine.log, [act]
    append = log.append

    def act_then_append(events):
        if acts:
            acts.pop()()
        return append(events)

    monkeypatch.setattr(log, "append", act_then_append)


@pytest.mark.parametrize("key", [SIGNALS, THREAD])
async def test_a_key_that_is_made_again_while_its_deletion_is_logged_stays(bus, old, monkeypatch, key):
    old.delete(key)
    before_next_append(bus, monkeypatch, lambda: old.set(key, "{}") if key == SIGNALS else post(old, "again"))
    await bus.bridge.catch_up()
    assert old.exists(key)
    await bus.bridge.catch_up()
    await assert_log_explains_the_keys(bus, old)


async def test_a_member_that_is_put_back_while_its_removal_is_logged_stays(bus, old, monkeypatch):
    member = post(old, "back and forth", score=5)
    await bus.bridge.catch_up()
    old.zrem(THREAD, member)
    before_next_append(bus, monkeypatch, lambda: old.zadd(THREAD, {member: 5}))
    assert await bus.bridge.catch_up() == await bus.bridge.catch_up() == 1
    assert old.zscore(THREAD, member) == 5


async def test_a_scripts_read_change_write_next_to_ours_loses_nothing(bus, old, settings):
    async with Bus.connect(settings=settings) as worker, in_background(worker.log.project()):
        for number in range(20):
            await bus.signals.set("agent:old", f"ours {number}", 1)
            old.set(SIGNALS, json.dumps(json.loads(old.get(SIGNALS)) | {f"theirs {number}": 1}))
            await bus.timeline.append("thread:t", source="coder", summary="ours")
            assert old.zcard(THREAD) == number + 2
    assert len(await bus.signals.all("agent:old")) == 41


async def test_a_script_that_writes_while_our_write_is_on_its_way_loses_nothing(bus, old, monkeypatch):
    await bus.signals.set("agent:old", "doomed", 1)
    before_next_append(bus, monkeypatch, lambda: old.set(SIGNALS, '{"n":1,"doomed":1,"theirs":1}'))
    await bus.signals.write("agent:old", {"ours": 1}, mode="merge", unset=["doomed"])
    assert json.loads(old.get(SIGNALS)) == {"n": 1, "theirs": 1, "ours": 1}
    assert not old.exists("acmi-bus:aside", "acmi-bus:unshown")
    await assert_log_explains_the_keys(bus, old)


async def test_a_store_is_shared_from_the_first_sign_of_another_program(bus, server):
    await bus.signals.set("agent:old", "n", 0)
    await bus.signals.all("agent:old")
    assert (await bus.bridge.status()).state == "unused"
    server.client.set(SIGNALS, '{"n":1}')
    post(server.client, "not adopted")
    await bus.signals.set("agent:old", "ours", 1)
    assert json.loads(server.client.get(SIGNALS)) == {"n": 1, "ours": 1}
    assert (await bus.bridge.status()).state == "noticed"
    server.client.delete(SIGNALS)
    await bus.custody.rebuild()
    assert not server.client.exists(SIGNALS) and not server.client.sismember(OWNED, THREAD)


@pytest.fixture
async def many(bus, old):
    names = [f"acmi:agent:a{number}:profile" for number in range(60)]
    old.mset(dict.fromkeys(names, "{}"))
    await bus.bridge.catch_up()
    return names


async def test_many_keys_vanishing_stops_deletions_and_rebuild_restores_them(
    bus, old, many, following, caplog
):
    async with following():
        old.delete(THREAD, *many[:25])
        await eventually(lambda: "26 of ACMI's keys vanished at once" in caplog.text)
        assert (await bus.bridge.status()).state == "stopped"
        with pytest.raises(Conflict, match="accept-deletions"):
            await bus.bridge.follow(raising=True)
        old.set(SIGNALS, '{"written":"since"}')
        await bus.profile.merge("agent:a0", {"ours": 1})
        assert ("acmi:agent:a1:profile", "missing") in (await bus.custody.verify()).differences

        await bus.custody.rebuild()

        assert old.exists(THREAD, *many) == 61 and old.get(SIGNALS) == b'{"written":"since"}'
        assert not old.exists("acmi-bus:floors")
        old.delete(many[0])
        await eventually(lambda: old.hexists("acmi-bus:floors", many[0]))


async def test_keys_that_go_one_by_one_are_judged_together(bus, old, many, following, monkeypatch):
    going, count = many[1:30], Sharing.vanished

    async def one_more_goes(self):
        if going:
            old.delete(going.pop())
        return await count(self)

    monkeypatch.setattr(follower, "_SETTLE_S", 0)
    monkeypatch.setattr(follower, "_GATHER_S", 0)
    async with following("client|tracking"):
        monkeypatch.setattr(Sharing, "vanished", one_more_goes)
        old.delete(many[0])
        await eventually(lambda: old.hexists("acmi-bus:bridge", "vanished"))
    assert not old.exists("acmi-bus:floors")


async def test_most_keys_of_a_small_store_are_many_even_with_no_bridge_running(bus, old):
    await populate(bus)
    before = contents(old, "acmi:")
    old.delete(*old.keys("acmi:*"))
    await bus.custody.rebuild()
    assert contents(old, "acmi:") == before and (await bus.bridge.status()).state == "on"


async def test_a_key_that_is_lost_with_our_own_views_is_restored(bus, old):
    old.delete(SIGNALS, "acmi-bus:checkpoints", "acmi-bus:heads")
    await bus.custody.rebuild()
    assert old.get(SIGNALS) == b'{"n":0}' and (await bus.bridge.status()).state == "on"


async def test_an_operator_can_say_that_it_was_meant(bus, old, many, env):
    old.delete(*many)
    assert await bus.bridge.catch_up() == 0
    assert cli_json(env, "adopt", "--accept-deletions") == {
        "ok": True,
        "events": 60,
        "bridge": {"state": "on", "running": None, "vanished": 0},
    }
    await assert_log_explains_the_keys(bus, old)


async def test_keys_that_adopt_leaves_alone_are_left_alone(bus, old):
    old.set("acmi:lock:x:signals", "{}", ex=1000)
    old.hset("acmi:work:w:signals", "status", "done")
    old.set("acmi:work:w:profile", "{}")
    old.rpush("acmi:agent:b:timeline", "pushed")
    old.set("acmi:madez:agent:a:profile", "{}")
    old.set("acmi:notion-sync:agent:a:profile", "{}")
    old.set(b"acmi:agent:\xff:profile", "{}")
    assert await bus.bridge.catch_up() == 0
    old.set(SIGNALS, "{}", ex=1000)
    assert await bus.bridge.catch_up() == 1 and old.ttl(SIGNALS) > 0


async def test_switched_off_it_stays_off_until_it_is_switched_on(bus, old, following):
    with pytest.raises(Forbidden):
        await bus.as_caller(Caller("a", bound=True)).bridge.switch_off()
    async with following():
        await bus.bridge.switch_off()
        await eventually(lambda: not old.pubsub_channels("*bridge*"))
        post(old, "while off")
        assert (await bus.custody.adopt()).events == 1
        assert (await bus.bridge.status()).state == "off" and not old.exists("acmi-bus:shared")
        await bus.bridge.switch_on()
        post(old, "on again")
        await until(lambda: mail(bus, "reader"), ["on again"])


async def test_the_command_adopts_a_tenant_and_follows_until_it_is_switched_off(server):
    env = environment(ACMI_REDIS_URL=server.url, ACMI_TENANT_ID="acme")
    post(server.client, "@reader history", f"acme:{THREAD}")
    async with Bus.connect(settings=Settings.from_env(env)) as bus:
        with running(
            env, "adopt", "--follow", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as process:
            await eventually(lambda: is_running(bus))
            post(server.client, "@reader another tenant's")
            post(server.client, "@reader news", f"acme:{THREAD}")
            await until(lambda: mail(bus, "reader"), ["@reader news"])
            await bus.bridge.switch_off()
            assert process.wait(30) == 0


@pytest.mark.parametrize("keys", [10, 3_500])
async def test_an_idle_poll_keeps_to_its_commands_a_day_whatever_the_number_of_keys(bus, server, keys):
    server.client.mset({f"acmi:agent:a{number}:signals": "{}" for number in range(keys)})
    changes = []
    async with AsyncExitStack() as stack:
        poller = polling.Poller(bus._handle.engine.store, bool, stack)
        for _ in range(2):
            await poller.poll(set(), [SIGNALS], changes.append)
        server.client.config_resetstat()
        assert not await poller.poll(set(), [SIGNALS], changes.append)
        sent = sum(
            row["calls"] for name, row in server.client.info("commandstats").items() if "config" not in name
        )
        assert sent <= 5 and sent * 86_400 / polling.pause_s(86_400, poller.commands) <= 4_000
        server.client.set("acmi:agent:a7:signals", "{}")
        assert await poller.poll(set(), [], changes.append) and "acmi:agent:a7:signals" in changes[-1]


@pytest.fixture
def requests(bus, monkeypatch):
    """The arguments and bytes of each command that the bus sends."""
    store, sizes = bus._handle.engine.store, []
    pipeline = store.pipeline

    def measured(commands, **options):
        sizes.extend((len(each), len(pack(each))) for each in commands)
        return pipeline(commands, **options)

    monkeypatch.setattr(store, "pipeline", measured)
    return sizes


async def test_no_request_is_larger_than_a_hosted_redis_takes(bus, server, requests):
    quoted = json.dumps({"text": '"' * 2_750_000})
    server.client.set("acmi:agent:large:profile", quoted)
    server.client.set("acmi:agent:huge:profile", "x" * 8_000_000)
    server.client.zadd(THREAD, {json.dumps({"correlationId": f"c{n}"}): n for n in range(1_500)})
    done = await bus.custody.adopt()
    assert [note[:2] for note in done.notes] == [("acmi:agent:huge:profile", "kept")]
    assert server.client.hget("acmi-bus:documents", "acmi:agent:large:profile") == quoted.encode()
    server.client.zadd(THREAD, {"x" * 8_000_000: 1})
    server.client.sadd("acmi:agent:list", "x" * 5_000_000)
    await bus.timeline.append("thread:t", source="a", summary=" ".join(f"@a{n}" for n in range(1_000)))
    await bus.batch(*(bus.signals.set(f"n{n}:x", "k", 1) for n in range(750)))
    assert await bus.bridge.catch_up() == 0
    assert max(count for count, _ in requests) <= 3_000 and max(size for _, size in requests) <= 8_000_000


async def test_large_kept_keys_are_copied_in_parts(bus, server, requests):
    with redis.Redis(host="127.0.0.1", port=server.port, db=1) as source:
        source.set("acmi:blob", b"ab" * 4_500_001)
        source.rpush("acmi:queue", *[b"x" * 3_000_000] * 3)
        await bus.custody.adopt(server.url.removesuffix("0") + "1")
        assert contents(server.client, "acmi:") == contents(source, "acmi:")
    assert max(size for _, size in requests) <= 8_000_000
