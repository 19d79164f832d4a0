"""One fault at a time, at the worst moment."""

import asyncio
import time

import anyio
import pytest
from faults.load import THREAD, assert_views_match_log, under_load
from faults.proxy import Proxy
from faults.servers import DURABLE, paused

from acmi_bus.bus import Bus, Settings
from acmi_bus.bus.coordination.claims.holdings import held_key
from acmi_bus.bus.core.projector import Projector
from acmi_bus.schemas.errors import Unavailable
from support.processes import eventually
from support.redis_server import RedisServer

APPEND, COMMIT = b"acmi-bus:sent:", b"acmi-bus:aside"  # keys that only those scripts name


@pytest.fixture
def own_server():
    with RedisServer(*DURABLE) as server:
        yield server


@pytest.fixture
async def proxy(server):
    async with Proxy(server.port) as proxy:
        yield proxy


def post(bus, summary, **options):
    return bus.timeline.append(THREAD, source="writer", summary=summary, **options)


def stall_commits(store):
    """Two events: set once a batch is ready to commit, and to be set to let it go."""
    ready, woken, send = anyio.Event(), anyio.Event(), store.pipeline

    async def pipeline(commands, **options):
        if any(COMMIT.decode() in command for command in commands):
            ready.set()
            await woken.wait()
        return await send(commands, **options)

    store.pipeline = pipeline
    return ready, woken


@pytest.mark.parametrize("script", [APPEND, COMMIT], ids=["append", "commit"])
async def test_a_script_whose_reply_is_lost_takes_effect_once(proxy, script):
    async with Bus.connect(proxy.url) as bus:
        await bus.subscriptions.add("reader", THREAD)
        await post(bus, "first")
        await bus.timeline.size(THREAD)
        proxy.drop_replies(1, to=script)
        await asyncio.gather(*(post(bus, "same") for _ in range(3)))
        assert await assert_views_match_log(bus) == ["first", "same", "same", "same"]
        assert proxy.replies_dropped == 1


async def test_a_write_is_not_sent_again_after_a_sleep_that_outlasts_its_marker(proxy, server, monkeypatch):
    async with Bus.connect(proxy.url) as bus:
        await post(bus, "first")
        proxy.drop_replies(1, to=APPEND)
        now = time.time
        monkeypatch.setattr(time, "time", lambda: now() + 3600 * proxy.replies_dropped)
        with pytest.raises(Unavailable, match="may have been stored"):
            await post(bus, "before the lid closed")
        assert server.client.xlen("acmi-bus:log") == 2


@pytest.mark.parametrize("fate", ["killed", "resumed"])
async def test_a_projector_that_stalls_mid_batch_while_another_takes_over_changes_nothing(bus, proxy, fate):
    await bus.subscriptions.add("reader", THREAD)
    async with Bus.connect(proxy.url) as slow:
        engine = slow._handle.engine
        fetched, woken = stall_commits(engine.store)
        for group in engine.groups:  # so that the writer leaves its events to a worker
            await bus._handle.engine.store.call("SET", f"acmi-bus:lease:{group.name}", "slow")
        await bus.timeline.size(THREAD)
        projector = Projector(engine.store, engine.log, engine.groups, "")
        async with anyio.create_task_group() as tasks:

            async def project():
                while not fetched.is_set():
                    await bus.batch(post(bus, "early"), bus.signals.update("agent:a", {"step": 1}))
                    await projector.advance()

            tasks.start_soon(project)
            await fetched.wait()
            await post(bus, "late")
            await bus.signals.update("agent:a", {"step": 2})
            assert await bus.signals.get("agent:a", "step") == 2
            checkpoints = await bus._handle.engine.store.call("HGETALL", "acmi-bus:checkpoints")
            tasks.cancel_scope.cancel() if fate == "killed" else woken.set()
    assert await bus._handle.engine.store.call("HGETALL", "acmi-bus:checkpoints") == checkpoints
    assert (await assert_views_match_log(bus))[-2:] == ["early", "late"]
    assert await bus.signals.get("agent:a", "step") == 2


async def test_work_resumes_after_redis_is_killed_and_after_it_forgets_its_scripts(own_server):
    async with Bus.connect(own_server.url) as bus, under_load(bus) as load:
        own_server.kill()
        await anyio.to_thread.run_sync(own_server.start)
        await load.goes_on()
        own_server.client.script_flush()


async def test_a_hung_redis_is_reported_and_used_again_once_it_wakes(own_server):
    async with Bus.connect(settings=Settings(own_server.url, timeout_s=0.5)) as bus:
        with paused(own_server.process), pytest.raises(Unavailable, match="cannot reach"):
            await bus.log.head()
        assert await bus.log.head() == 0


async def test_a_waiter_gets_mail_that_came_while_its_connection_was_down(bus, proxy, server):
    await bus.subscriptions.add("reader", THREAD)
    async with Bus.connect(proxy.url) as reader:
        waiting = asyncio.create_task(reader.inbox("reader").read(wait_s=50))
        await eventually(lambda: server.client.pubsub_channels())
        proxy.hold()
        await post(bus, "unheard")
        await bus.timeline.size(THREAD)
        proxy.cut()
        proxy.release()
        assert [message.event["summary"] for message in (await waiting).messages] == ["unheard"]


async def test_a_write_that_lands_during_a_catch_up_is_projected_too(bus, server):
    ready, woken = stall_commits(bus._handle.engine.store)
    await post(bus, "first")
    await ready.wait()
    await post(bus, "second")
    await anyio.sleep(0.05)  # its own turn to be projected comes and goes
    woken.set()
    await eventually(lambda: server.client.zcard(f"acmi:{THREAD}:timeline") == 2)


async def test_a_full_redis_refuses_new_writes_while_reads_acks_and_deletes_go_on(own_server):
    async with Bus.connect(own_server.url) as bus:
        await bus.subscriptions.add("reader", THREAD)
        claim = await bus.claims.acquire("deploy", agent="reader")
        await bus.profile.set("agent:old", {"big": "x" * 1000})
        first = await post(bus, "kept", idempotency_key="k")
        own_server.client.setrange("ballast", 8 * 2**20, "x")
        own_server.client.config_set("maxmemory", "4mb")
        own_server.client.script_flush()

        with pytest.raises(Unavailable, match="Redis is full, so nothing was written"):
            await post(bus, "refused")
        assert (await post(bus, "kept", idempotency_key="k")).position == first.position
        assert (await bus.sessions.bootstrap("reader")).claims
        assert (await bus.claims.release(fence=claim.fence)).released
        mail = await bus.inbox("reader").read(wait_s=1)
        assert [message.event["summary"] for message in mail.messages] == ["kept"]
        await bus.inbox("reader").ack(mail.ack_token)
        assert await bus.inbox("reader").unread() == 0
        key = "acmi:agent:old:profile"
        await bus.keys.preview_delete(key)
        assert (await bus.keys.confirm_delete(key, key)).deleted
        assert await bus.profile.get("agent:old") is None

        own_server.client.delete("ballast")
        await post(bus, "room again")
        assert [event["summary"] for event in await bus.timeline.read(THREAD)] == ["kept", "room again"]


@pytest.mark.parametrize("mend", ["a read", "rebuild"])
async def test_dropped_views_come_back_with_the_same_ids_inboxes_and_read_marks(bus, server, mend):
    await bus.subscriptions.add("reader", THREAD)
    for summary in ("read", "also read", "unread @reader", "unread"):
        await post(bus, summary)
    await bus.inbox("reader").ack((await bus.inbox("reader").read(limit=2)).ack_token)

    async def seen():
        mail = await bus.inbox("reader").read()
        return await bus.timeline.read(THREAD), [message.event for message in mail.messages], mail.ack_token

    before = await seen()
    kept = {b"acmi-bus:log"} | ({b"acmi-bus:checkpoints"} if mend == "rebuild" else set())
    server.client.delete(*set(server.client.keys()) - kept)
    if mend == "rebuild":
        assert (await bus.custody.rebuild()).differences
    assert await seen() == before
    assert [event["summary"] for event in before[1]] == ["unread @reader", "unread"]


async def test_an_inbox_read_ends_even_if_a_damaged_view_lists_a_claim_that_is_not_there(bus, server):
    server.client.zadd(held_key("reader"), {"ghost": 1})
    with anyio.fail_after(10):
        assert not (await bus.inbox("reader").read()).messages
