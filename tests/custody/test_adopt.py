"""The stores here are written with plain Redis commands, in the shapes that acmi-mcp and its scripts use."""

import json
import logging
from dataclasses import replace

import pytest
import redis

from acmi_bus.bus import Bus, InvalidArgument, Settings, Unavailable
from acmi_bus.bus.custody import opaque
from acmi_bus.bus.legacy import adoption, foreign
from support.mcp_client import in_process_tools
from support.processes import cli_json, environment, run_cli
from support.stores import contents, populate

ROOT = json.dumps({"ts": 1000, "source": "agent:a", "kind": "note", "correlationId": "root", "summary": "s"})
REPLY = (
    '{"timestamp":2000,"type":"reply","message":"hi","correlation_id":"leaf","parentCorrelationId":"root"}'
)
THREAD = "acmi:thread:t:timeline"
KEPT = (
    "counter",
    "queue",
    "jobs",
    "raw\\xff",
    "lock:x:signals",
    "agent:odd:timeline",
    "audit",
    "registry:policy",
)


def fill(old, prefix="acmi:"):
    old.set(f"{prefix}agent:a:profile", '{ "name" : "A" }')
    old.set(f"{prefix}agent:a:rollup:latest", b"\xff not JSON")
    old.hset(f"{prefix}agent:a:signals", mapping={"mood": "calm", "load": "3"})
    old.hset(f"{prefix}agent:a:active_context", "thread:t", '{"role":"lead","joined_at":5}')
    old.zadd(f"{prefix}agent:a:spawns", {'{"ts":7,"session_id":"s"}': 7})
    old.zadd(f"{prefix}thread:t:timeline", {ROOT: 1000, REPLY: 2000, "plain": 17787766236390001})
    old.zadd(f"{prefix}agent:a:timeline", {ROOT: 1000})
    old.rpush(f"{prefix}work:w:timeline", '{"ts":3,"summary":"twice"}', '{"ts":3,"summary":"twice"}')
    old.xadd(f"{prefix}work:v:timeline", {"summary": "streamed"}, id="9-0")
    old.sadd(f"{prefix}work:w:sessions", "s1")
    for name in ("client:duane", "undefined", "list"):
        old.set(f"{prefix}agent:{name}:profile", "{}")
    old.set(f"{prefix}registry:rules:profile", '{"strict":true}')
    old.sadd(f"{prefix}agent:list", "a", "gone")
    old.set(f"{prefix}counter", 41)
    old.zadd(f"{prefix}queue", {"job": 0.1, "never": float("inf")})
    old.rpush(f"{prefix}jobs", b"\x00\xff", "b", "b")
    old.sadd(prefix.encode() + b"raw\xff", b"\xfe")
    old.set(f"{prefix}lock:x:signals", "{}", ex=1000)
    old.hset(f"{prefix}agent:odd:timeline", "f", "v")
    old.xadd(f"{prefix}audit", {b"k": b"\xff"}, id="1-7")
    old.set(f"{prefix}registry:policy", "{}")
    old.set(f"{prefix}notion-sync:agent:a:profile", "{}")


async def assert_adopted(bus):
    assert await bus.profile.get("agent:a") == {"name": "A"}
    assert await bus.signals.all("agent:a") == {"mood": "calm", "load": 3}
    assert await bus.profile.get("registry:rules") == {"strict": True}
    assert [event["summary"] for event in await bus.timeline.read("thread:t")] == ["s", "hi", "plain"]
    assert [event["summary"] for event in await bus.timeline.read("work:w")] == ["twice", "twice"]
    assert [event["summary"] for event in await bus.timeline.read("work:v")] == ["streamed"]
    assert (await bus.entities.list("agent")).rows == ["a", "client:duane", "gone", "list", "undefined"]
    assert sorted(row["depth"] for row in (await bus.chains.get("leaf")).rows) == [0, 0, 1]
    assert (await bus.work.get("w")).sessions.rows == ["s1"]
    assert (await bus.custody.verify()).differences == []


def noted(migration, outcome):
    return sorted(note.key.removeprefix("acmi:") for note in migration.notes if note.outcome == outcome)


@pytest.fixture
def old(server):
    """Another database of the test's Redis."""
    with redis.Redis(host="127.0.0.1", port=server.port, db=1) as client:
        client.url = server.url.removesuffix("0") + "1"
        yield client


async def test_in_place_the_log_comes_to_hold_it_all(bus, server):
    fill(server.client)
    before = contents(server.client)
    preview = await bus.custody.adopt(dry_run=True, convert=True)
    assert contents(server.client) == before

    done = await bus.custody.adopt(convert=True)

    assert done == replace(preview, dry_run=False) and done.events == await bus.log.head()
    assert noted(done, "kept") == sorted(KEPT)
    assert noted(done, "converted") == ["agent:a:signals", "work:v:timeline", "work:w:timeline"]
    after = contents(server.client)
    changed = {key.removeprefix("acmi:") for key in before if before[key] != after[key]}
    assert changed == {*noted(done, "converted"), "agent:list"}
    assert (await bus.custody.adopt()).events == 0

    server.client.delete(*(key for key in server.client.scan_iter() if key != b"acmi-bus:log"))
    await bus.custody.rebuild()
    await assert_adopted(bus)
    for key in (THREAD, "acmi:agent:a:rollup:latest", "acmi:agent:a:profile", "acmi:agent:a:active_context"):
        assert contents(server.client)[key] == before[key]


async def test_scripts_that_write_other_types_go_on_until_told_to_convert(bus, server, env):
    fill(server.client)
    done = await bus.custody.adopt()
    assert noted(done, "waiting") == ["agent:a:signals", "work:v:timeline", "work:w:timeline"]
    await bus.custody.rebuild()

    server.client.hset("acmi:agent:a:signals", "mood", "busy")
    server.client.rpush("acmi:work:w:timeline", "pushed")
    server.client.xadd("acmi:work:v:timeline", {"summary": "added"})
    assert await bus.signals.get("agent:a", "mood") == "busy"

    assert cli_json(env, "adopt", "--convert")["events"] == 1 + 3 + 2
    found = await bus.custody.verify()
    assert found.differences == [] and server.client.type("acmi:work:w:timeline") == b"zset"


@pytest.mark.parametrize("kind", ["list", "stream"])
async def test_a_push_to_a_capped_timeline_during_its_conversion_is_kept(bus, server, monkeypatch, kind):
    def push(summary):
        if kind == "stream":
            server.client.xadd(THREAD, {"summary": summary}, maxlen=2, approximate=False)
        else:
            server.client.pipeline().lpush(THREAD, summary).ltrim(THREAD, 0, 1).execute()

    push("first")
    push("second")
    read, late = foreign.timeline, ["late"]

    async def read_then_push(store, key):
        async for member in read(store, key):
            yield member
        if late:
            push(late.pop())

    monkeypatch.setattr(foreign, "timeline", read_then_push)
    await bus.custody.adopt(convert=True)
    assert {event["summary"] for event in await bus.timeline.read("thread:t")} == {"second", "late"}


async def test_a_scripts_value_that_the_source_displaces_stays_in_the_log(bus, server, old):
    old.set("acmi:agent:a:profile", '{"from":"there"}')
    server.client.set("acmi:agent:a:profile", '{"from":"here"}')
    await bus.custody.adopt(old.url, prefer_source=True)
    assert await bus.profile.get("agent:a") == {"from": "there"}
    assert [entry.data["text"] async for entry in entries(bus)] == ['{"from":"here"}', '{"from":"there"}']


async def test_what_a_script_writes_just_after_its_value_was_read_is_not_rolled_back(
    bus, server, monkeypatch
):
    key, adopted = "acmi:agent:a:signals", adoption.value_adopted

    def write_again(*arguments):
        server.client.set(key, '{"step":2}')
        return adopted(*arguments)

    server.client.set(key, '{"step":1}')
    monkeypatch.setattr(adoption, "value_adopted", write_again)
    await bus.custody.adopt()
    assert await bus.signals.all("agent:a") == {"step": 2}
    assert [entry.data["text"] async for entry in entries(bus)] == ['{"step":1}', '{"step":2}']
    assert (await bus.custody.verify()).differences == []


async def test_adopted_subscriptions_get_new_mail_but_not_old(bus, server):
    fill(server.client)
    await bus.custody.adopt()
    await bus.timeline.append("thread:t", source="b", summary="new")
    assert [message.event["summary"] for message in (await bus.inbox("a").read()).messages] == ["new"]


async def test_what_the_bus_wrote_is_not_adopted_and_what_scripts_add_later_is(bus, server):
    await populate(bus)
    assert (await bus.custody.adopt(dry_run=True)).events == (await bus.custody.adopt()).events == 0
    server.client.zadd("acmi:work:login:timeline", {ROOT: 1000})
    server.client.set("acmi:agent:coder:signals", '{"by":"script"}')
    server.client.sadd("acmi:work:login:sessions", "s2")
    server.client.hset("acmi:agent:reviewer:active_context", "thread:agent-coordination", '{"role":"lead"}')
    assert (await bus.custody.adopt()).events == 4
    found = await bus.custody.verify()
    assert (found.differences, found.foreign_keys) == ([], 0)


async def test_from_another_redis_it_is_all_copied_and_the_source_is_untouched(bus, server, old):
    fill(old)
    source = contents(old)
    preview = await bus.custody.adopt(old.url, dry_run=True)
    assert server.client.keys() == []

    done = await bus.custody.adopt(old.url)

    assert done == replace(preview, dry_run=False)
    await assert_adopted(bus)
    here = contents(server.client)
    for name in KEPT:
        key = "acmi:" + name.replace("\\xff", "\udcff")
        assert here[key] == source[key]
    assert 0 < server.client.ttl("acmi:lock:x:signals") <= 1000
    again = await bus.custody.adopt(old.url)
    assert (again.events, noted(again, "conflict"), contents(old)) == (0, [], source)


async def test_a_repeat_neither_undoes_our_writes_nor_hides_a_conflict(bus, server, old):
    fill(old)
    await bus.custody.adopt(old.url)
    await bus.profile.set("agent:a", {"by": "the bus"})
    await bus.signals.update("agent:a", {"by": "the bus"})
    old.hset("acmi:agent:a:signals", "by", "a script")
    old.set("acmi:agent:list:profile", '{"by":"a script"}')
    old.incr("acmi:counter")
    old.zadd(THREAD, {"late": 3000})

    again = await bus.custody.adopt(old.url)

    assert (again.events, noted(again, "conflict")) == (2, ["agent:a:signals", "counter"])
    assert await bus.signals.get("agent:a", "by") == "the bus"
    assert await bus.profile.get("agent:list") == {"by": "a script"}

    await bus.custody.adopt(old.url, prefer_source=True)
    assert await bus.signals.get("agent:a", "by") == "a script"
    assert (await bus.profile.get("agent:a"))["by"] == "the bus"
    assert server.client.get("acmi:counter") == b"42"


async def test_a_repeat_does_not_bring_back_what_was_deleted(bus, old):
    old.set("acmi:agent:a:profile", "{}")
    old.sadd("acmi:agent:list", "a")
    old.set("acmi:counter", 1)
    old.zadd(THREAD, {"secret": 1000})
    await bus.custody.adopt(old.url)
    for key in ("acmi:agent:a:profile", "acmi:counter", THREAD):
        await bus.keys.delete(key)
    await bus.custody.purge()
    old.zadd(THREAD, {"written since": bus.now_ms() + 60_000})

    again = await bus.custody.adopt(old.url, prefer_source=True)

    assert noted(again, "skipped") == ["agent:a:profile", "counter", "thread:t:timeline"]
    assert [event["summary"] for event in await bus.timeline.read("thread:t")] == ["written since"]
    assert (await bus.entities.list("agent")).total == 0


@pytest.mark.parametrize(
    "prefix", ["acme:acmi:", "acmi:madez:", "acmi:client:duane:", "acmi:tenant:t1:", "acmi:workspace:w1:"]
)
async def test_each_layout_is_adopted_by_its_prefix_and_only_by_it(bus, server, prefix):
    fill(server.client, prefix)
    unnamed = await bus.custody.adopt()
    assert (unnamed.events, unnamed.other_prefixes) == (0, [prefix] if prefix.startswith("acmi:") else [])
    await bus.custody.adopt(prefix=prefix)
    await assert_adopted(bus)


@pytest.mark.parametrize("convert", [False, True])
async def test_adopted_work_can_be_claimed_unless_it_is_done(bus, server, convert):
    server.client.sadd("acmi:work:list", "finished", "waiting")
    server.client.zadd("acmi:work:finished:timeline", {ROOT: 1000})
    server.client.set("acmi:work:finished:profile", '{"title":"Old"}')
    server.client.hset("acmi:work:finished:signals", "status", "done")
    server.client.set("acmi:work:waiting:profile", '{"title":"New"}')
    await bus.custody.adopt(convert=convert)
    assert (await bus.claims.next(agent="a")).resource == "work:waiting"
    assert not await bus.claims.next(agent="b")


async def test_a_long_list_with_repeats_is_adopted_whole_and_in_order(bus, server):
    server.client.rpush(THREAD, *["same"] * 600, *(json.dumps({"ts": 10**12 + n}) for n in range(700)))
    await bus.timeline.append("thread:t", source="a", summary="first append")
    logged = [entry async for entry in entries(bus)]
    assert len(logged) == await bus.timeline.size("thread:t") == 1301
    assert [float(entry.data["score"]) for entry in logged[600:-1]] == [10**12 + n for n in range(700)]
    (dump,) = server.client.hvals("acmi-bus:aside")
    server.client.restore("original", 0, dump)
    assert server.client.llen("original") == 1300


async def entries(bus):
    position = 0
    while (stretch := await bus.log.read(position)).entries:
        position = stretch.position
        for entry in stretch.entries:
            yield entry


async def test_naming_our_own_redis_as_the_source_means_in_place(bus, server):
    await populate(bus)
    assert (await bus.custody.adopt(server.url)).events == 0


async def test_a_bad_source_is_refused_without_showing_its_password(bus):
    with pytest.raises(InvalidArgument, match=r"^url: give the URL") as refusal:
        await bus.custody.adopt("https://user:hunter2@localhost")
    assert "hunter2" not in str(refusal.value)


def acmi_mcp_environment(server, **more):
    return environment(ACMI_REDIS_HOST="127.0.0.1", ACMI_REDIS_PORT=server.port, **more)


async def test_with_the_config_of_acmi_mcp_2_tools_say_to_adopt_until_it_is_done(server):
    server.client.set("acmi:madez:agent:a:profile", '{"name":"A"}')
    server.client.sadd("acmi:madez:agent:a:active_threads", "t:lead:5", "t:participant:4")
    env = acmi_mcp_environment(server)
    async with Bus.connect(settings=Settings.from_env(env)) as bus, in_process_tools(bus) as tools:
        advice = "acmi-bus adopt --prefix acmi:madez:"
        assert advice in await tools.refused("acmi_get", "unavailable", namespace="agent", id="a")
        post = {"namespace": "thread", "id": "t", "source": "b", "summary": "x"}
        assert advice in await tools.refused("acmi_event", "unavailable", **post)

        assert "Would add 2 events" in run_cli(env, "adopt", "--dry-run").stdout
        assert cli_json(env, "adopt")["prefix"] == "acmi:madez:"

        assert (await tools.acmi_get(namespace="agent", id="a"))["profile"] == {"name": "A"}
        assert await bus.subscriptions.all("a") == {"thread:t": {"role": "lead", "joined_at": 5}}


async def test_a_tenant_is_told_of_unprefixed_data_only_if_it_may_be_its_own(server, settings, caplog):
    fill(server.client)
    inherited = Settings.from_env(acmi_mcp_environment(server, ACMI_TENANT_ID="acme"))
    async with Bus.connect(settings=inherited) as acme:
        with pytest.raises(Unavailable, match="adopt --prefix acmi:`"):
            await acme.profile.get("agent:a")
        async with Bus.connect(settings=inherited, tenant="guest") as guest:
            with caplog.at_level(logging.WARNING):
                assert await guest.profile.get("agent:a") is None
        assert "adopt --prefix acmi:" in caplog.text

        await acme.custody.adopt(prefix="acmi:")
        await assert_adopted(acme)

    async with Bus.connect(settings=settings) as untenanted:
        await untenanted.signals.update("agent:b", {"mine": True})
    async with Bus.connect(
        settings=Settings.from_env(acmi_mcp_environment(server, ACMI_TENANT_ID="x"))
    ) as other:
        assert await other.profile.get("agent:a") is None


async def test_strings_that_are_not_acmis_are_copied_whole(bus, server, old, monkeypatch):
    monkeypatch.setattr(opaque, "_BYTES_PER_WRITE", 4)
    values = {"acmi:empty": b"", "acmi:exact": b"12345678", "acmi:longer": b"123456789"}
    old.mset(values)
    await bus.custody.adopt(old.url)
    assert server.client.mget(list(values)) == list(values.values())


async def test_the_report_says_what_of_a_stream_is_not_copied(bus, server, old):
    for key in ("acmi:jobs", "acmi:plain"):
        old.xadd(key, {"job": "build"}, id="1-0")
    for key in ("acmi:jobs", "acmi:empty"):
        old.xgroup_create(key, "workers", mkstream=True)

    for options in ({"dry_run": True}, {}, {}):
        notes = (await bus.custody.adopt(old.url, **options)).notes
        assert [(note.key, note.outcome, "consumer groups" in note.reason) for note in notes] == [
            ("acmi:empty", "skipped", True),
            ("acmi:jobs", "kept", True),
            ("acmi:plain", "kept", False),
        ]
    assert server.client.xrange("acmi:jobs") == old.xrange("acmi:jobs")
