"""What calls cost on a Redis that bills each command, and that limits the size of a request."""

import asyncio
import json
import time
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass

import pytest

from acmi_bus.bus import Bus
from acmi_bus.bus.core import projecting
from acmi_bus.bus.redis import Store
from acmi_bus.bus.redis.wire import pack
from acmi_bus.schemas import limits
from acmi_bus.workers import stand_in
from support.background import in_background
from support.mcp_client import in_process_tools
from support.processes import eventually

pytestmark = pytest.mark.anyio

THREAD, TIMELINE = "thread:builds", "acmi:thread:builds:timeline"


@dataclass
class Cost:
    commands: int = 0
    round_trips: int = 0  # one after another, until the block ended


class Meter:
    def __init__(self, server, monkeypatch):
        self.requests = []
        self._server, self._depth, self._paused_s = server, 0, 0
        send, clock = Store._round_trip, time.monotonic

        async def round_trip(store, commands, blocks_s):
            self.requests += commands
            depth = self._depth + 1
            replies = await send(store, commands, blocks_s)
            self._depth = max(self._depth, depth)
            return replies

        monkeypatch.setattr(Store, "_round_trip", round_trip)
        monkeypatch.setattr(time, "monotonic", lambda: clock() + self._paused_s)

    async def pause(self, seconds):
        """Longer than any recent count or check is trusted for."""
        self._paused_s += seconds
        await self.settled()

    async def settled(self):
        """Until the views have reached the head, and no more is sent. Its own commands are not counted."""
        client = self._server.client

        def is_level():
            reached = {int(stored.split()[0]) for stored in client.hvals("acmi-bus:checkpoints")}
            self._own += 2
            return reached == {client.xlen("acmi-bus:log")}

        self._own, sent = 0, -1
        while sent != len(self.requests):
            sent = len(self.requests)
            await eventually(is_level)
            await asyncio.sleep(0.02)

    @asynccontextmanager
    async def cost(self):
        await self.settled()
        cost, self._depth, before = Cost(), 0, self._total()
        yield cost
        cost.round_trips = self._depth
        await self.settled()
        cost.commands = self._total() - before - self._own - 1

    def _total(self):
        return self._server.client.info("stats")["total_commands_processed"]


@pytest.fixture
def meter(server, monkeypatch):
    return Meter(server, monkeypatch)


@pytest.fixture
async def coder(bus):
    coder = bus.as_agent("coder").in_project("shop")
    await coder.sessions.bootstrap()
    await coder.subscriptions.add(None, THREAD)
    for number in range(12):
        await coder.timeline.append(THREAD, summary=f"step {number}")
    await coder.entities.get(THREAD)
    return coder


@asynccontextmanager
async def worker(settings):
    async with Bus.connect(settings=settings) as own, in_background(own.log.project()):
        yield


@pytest.mark.parametrize("pause_s", [0, 60])
@pytest.mark.parametrize("interface", ["sdk", "mcp"])
async def test_a_post_a_get_and_an_empty_inbox_each_take_one_round_trip_and_few_commands(
    meter, coder, interface, pause_s
):
    async with in_process_tools(coder) if interface == "mcp" else nullcontext() as tools:
        thread = {"namespace": "thread", "id": "builds"}
        calls = [
            (25, lambda: tools.acmi_event(**thread, summary="green"), lambda: post(coder)),
            (9, lambda: tools.acmi_get(**thread), lambda: coder.entities.get(THREAD)),
            (9, lambda: tools.acmi_inbox(), lambda: coder.inbox().read()),
        ]
        await coder.inbox().read()
        for most, tool, method in calls * 2:
            await meter.pause(pause_s)
            async with meter.cost() as cost:
                await (tool if tools else method)()
            assert 0 < cost.commands <= most
            assert cost.round_trips == 1


def post(bus, summary="green", **options):
    return bus.timeline.append(THREAD, summary=summary, **options)


async def test_posts_in_a_row_share_their_projection(meter, coder):
    async with meter.cost() as cost:
        for _ in range(50):
            await post(coder)
    assert cost.commands <= 50 * 25


@pytest.mark.parametrize("has_lease", [True, False])
async def test_a_worker_does_not_make_a_post_cost_more(
    meter, coder, server, settings, monkeypatch, has_lease
):
    monkeypatch.setattr(projecting, "_LEASE_S", 600 if has_lease else 0.15)
    monkeypatch.setattr(projecting, "_LEFT_TO_WRITER_S", 0.01)
    async with worker(settings):
        await eventually(lambda: server.client.keys("acmi-bus:lease:*"))
        await eventually(lambda: has_lease or not server.client.keys("acmi-bus:lease:*"))
        costs = []
        for _ in range(6):
            async with meter.cost() as cost:
                await post(coder)
            costs.append(cost.commands)
    # The worker's first posts fetch state, and a writer that is slow to project is helped.
    assert sorted(costs)[2] <= 25


@asynccontextmanager
async def watching(bus, meter):
    """As a window does. Yields the summaries that it has heard."""
    heard = []

    async def listen():
        async for message in bus.inbox():
            heard.append(message.event["summary"])

    async with in_background(listen()):
        await post(bus.as_agent("reviewer"), "first")
        await eventually(lambda: heard)
        await meter.settled()
        yield heard


async def test_a_watcher_does_not_read_its_inbox_for_its_own_post_and_misses_no_other(meter, bus, coder):
    async with watching(coder, meter) as heard:
        async with meter.cost() as cost:
            await post(coder)
        assert cost.commands <= 25
        await asyncio.gather(post(coder), post(bus.as_agent("reviewer"), "in the same commit"), post(coder))
        await eventually(lambda: len(heard) == 2)
        await post(coder, "to itself", to=["coder"])
        await eventually(lambda: len(heard) == 3)
    assert heard == ["first", "in the same commit", "to itself"]


async def test_a_watcher_reads_once_for_anothers_post(meter, bus, coder):
    async with watching(coder, meter) as heard, meter.cost() as cost:
        await post(bus.as_agent("reviewer"))
        await eventually(lambda: len(heard) == 2)
    assert cost.commands <= 25 + 15


async def test_a_post_beside_old_programs_is_shown_without_a_read(meter, bus, coder, server):
    await bus.bridge.switch_on()
    async with meter.cost() as cost:
        await post(coder, "shown")
        (newest,) = server.client.zrange(TIMELINE, -1, -1)
    assert json.loads(newest)["summary"] == "shown"
    assert cost.commands <= 25 + 4  # with our own look, and the commit's note of how far it has come


async def test_a_window_looks_for_a_notifier_only_when_the_log_has_grown(meter, coder, monkeypatch):
    monkeypatch.setattr(stand_in, "_LOOK_EVERY_S", 0)
    called = asyncio.Event()

    async def looks_after(call):
        await call
        called.set()
        await meter.settled()
        return sum(request[:2] == ("HGETALL", "acmi-bus:notifiers") for request in meter.requests)

    async with in_background(stand_in.stand_in_for_worker(coder, called)):
        assert [await looks_after(coder.entities.get(THREAD)) for _ in range(3)] == [1, 1, 1]
        assert await looks_after(post(coder)) == 2
        assert await looks_after(meter.pause(600)) == 3


async def test_a_process_that_outlives_a_flush_lists_the_views_again(meter, bus, server):
    """Backups, purges and rebuilds know a view by that list."""

    async def families_after_a_post():
        await post(bus, source="a")
        await meter.settled()
        return server.client.smembers("acmi-bus:families")

    before = await families_after_a_post()
    server.client.flushall()
    assert await families_after_a_post() == before != set()


async def test_a_get_does_not_wait_for_the_commit_of_the_write_before_it(meter, coder):
    trips = []
    for number in range(5):
        async with meter.cost() as cost:
            await post(coder, str(number))
            assert (await coder.entities.get(THREAD))["timeline_recent"][0]["summary"] == str(number)
        trips.append(cost.round_trips)
    assert min(trips) == 2  # on its own connection, a read may overtake the commit and ask again


async def test_an_inbox_with_news_and_a_busy_agents_bootstrap_take_two_round_trips(
    meter, bus, coder, settings
):
    reviewer = bus.as_agent("reviewer").in_project("shop")
    await reviewer.claims.acquire("src/cart.py")
    await post(reviewer, "for everyone")
    await post(reviewer, "take this", kind="handoff", to=["coder"], correlation_id="cart")
    await coder.claims.acquire("deploy")
    await coder.memory.store("The cart rounds each line, and never the total.")
    async with Bus.connect(settings=settings) as new_process:
        me = new_process.as_agent("coder").in_project("shop")
        async with meter.cost() as cost:
            briefing = await me.sessions.bootstrap()
        assert cost.round_trips == 2
        parts = (
            briefing.claims,
            briefing.handoffs,
            briefing.memories,
            briefing.peers,
            briefing.timeline_recent,
        )
        assert all(parts)
        async with meter.cost() as cost:
            mail = await me.inbox().read()
        assert [message.event["summary"] for message in mail.messages] == ["for everyone", "take this"]
        assert cost.round_trips == 2


async def test_a_count_that_is_carried_past_our_own_posts_still_sees_anothers(meter, bus, coder):
    async with in_process_tools(coder) as tools:

        async def unread(**post):
            await meter.pause(2)
            reply = await tools.acmi_event(namespace="thread", id="builds", summary="green", **post)
            return reply.get("unread", 0)

        assert [await unread(), await unread()] == [0, 0]
        await post(bus.as_agent("reviewer"))
        assert [await unread(), await unread(), await unread(to=["coder"])] == [1, 1, 2]


@pytest.mark.parametrize("watches", [True, False])
async def test_mail_is_counted_beside_a_call_that_follows_another_process(meter, coder, settings, watches):
    thread = {"namespace": "thread", "id": "builds"}
    async with (
        Bus.connect(settings=settings) as other,
        in_process_tools(coder) as tools,
        watching(coder, meter) if watches else nullcontext(),
    ):
        unread, posts, gets = int(watches), [], []
        for _ in range(3):
            for costs, call in (
                (posts, lambda: tools.acmi_event(**thread, summary="green")),
                (gets, lambda: tools.acmi_get(**thread)),
            ):
                await post(other.as_agent("reviewer"))
                await meter.pause(2)
                meter.requests.clear()
                async with meter.cost() as cost:
                    assert (await call())["unread"] == (unread := unread + 1)
                counts = [at for at, request in enumerate(meter.requests) if '"NEWS"' in str(request)]
                assert len(counts) == 1
                # Sent before the projection fetches its state, so not after the append and its commit.
                assert "HGET" not in [request[0] for request in meter.requests[: counts[0]]]
                costs.append(cost)
        # A post's projection may be answered before the count is, and the meter takes that for a second trip.
        assert min(cost.round_trips for cost in posts) <= 2
        assert min(cost.commands for cost in posts) <= 39
        assert all(cost.round_trips == 1 and cost.commands <= 14 for cost in gets)
        await post(other.as_agent("reviewer"))
        await meter.pause(2)
        assert (await tools.acmi_event(**thread, summary="a note", to=["coder"]))["unread"] == unread + 2

        for _ in range(3):  # alone again
            await meter.pause(2)
            async with meter.cost() as cost:
                await tools.acmi_event(**thread, summary="green")
        assert cost.commands <= 25


async def test_a_post_that_names_an_agent_reads_once(meter, bus, coder):
    await post(bus.as_agent("reviewer"))
    for _ in range(2):
        async with meter.cost() as cost:
            await post(coder, "@reviewer have a look")
    assert cost.round_trips == 2
    assert cost.commands <= 31


async def test_signals_written_again_need_no_read_and_miss_no_other_writer(meter, bus, server, settings):
    async def kept(**signals):
        return set((await bus.signals.write("agent:a", signals, mode="merge", name_kept=True)).kept)

    await kept(first=1)
    async with meter.cost() as cost:
        assert await kept(second=2) == {"first"}
    assert cost.round_trips == 1
    async with Bus.connect(settings=settings) as other:
        await other.signals.update("agent:a", {"theirs": 3})
    assert await kept(first=4) == await kept(first=4) == {"second", "theirs"}
    await meter.settled()
    server.client.set("acmi:agent:a:signals", '{"script":5}')
    assert await kept(first=6) == {"script"}
    assert await bus.signals.all("agent:a") == {"script": 5, "first": 6}


async def test_events_in_memory_are_not_projected_if_the_log_has_lost_them(bus, server, monkeypatch):
    """As after a failover that no connection noticed: position 2 is used again, and ours follows it."""
    await post(bus, "kept", source="a")
    await bus.entities.get(THREAD)
    saved = {key: server.client.dump(key) for key in server.client.scan_iter()}
    monkeypatch.setattr(bus._handle.engine.log, "on_append", lambda *_: None)
    await post(bus, "lost", source="a")
    ((_, row),) = server.client.xrange("acmi-bus:log", 2, 2)
    for key, value in saved.items():
        server.client.restore(key, 0, value, replace=True)
    theirs = {b"stamp": b"0123456789", b"event": row[b"event"].replace(b"lost", b"theirs")}
    server.client.xadd("acmi-bus:log", row | theirs, "2-0")
    await post(bus, "last", source="a")
    assert [event["summary"] for event in await bus.timeline.read(THREAD)] == ["kept", "theirs", "last"]


def assert_all_fit(requests):
    assert max(map(len, requests)) <= 3_000
    assert max(len(pack(request)) for request in requests) <= 8_000_000


async def test_no_batch_or_crowd_of_calls_makes_a_request_too_large(meter, bus):
    def on_its_own_key(number, **options):
        return bus.timeline.append(f"thread:t{number}", source="a", summary="x", **options)

    await bus.batch(*(on_its_own_key(number, session_id="s") for number in range(1_000)))
    await asyncio.gather(*(on_its_own_key(number, idempotency_key=str(number)) for number in range(1_600)))
    await post(bus, " ".join(f"@Agent{number}" for number in range(1_000)), source="a")
    assert (await bus.entities.list("thread")).total == 1_601
    assert await bus.inbox("agent999").unread() == 1
    assert_all_fit(meter.requests)


async def test_a_huge_adopted_document_jams_nothing(meter, bus, server):
    server.client.set("acmi:agent:old:profile", json.dumps({"notes": "x" * 7_000_000}))
    await bus.profile.merge("agent:old", {"notes": "short"})
    assert (await bus.profile.get("agent:old"))["notes"] == "short"
    assert_all_fit(meter.requests)


async def test_a_write_fetches_the_document_that_it_changes_once(bus, server):
    await bus.profile.set("agent:a", {"notes": "x" * 500_000})
    await bus.profile.get("agent:a")
    sent = server.client.info("stats")["total_net_output_bytes"]
    await bus.profile.write("agent:a", {"role": "coder"}, mode="replace")
    assert 500_000 < server.client.info("stats")["total_net_output_bytes"] - sent < 600_000


async def test_one_event_whose_commit_is_too_large_is_sent_in_parts(meter, bus, server, monkeypatch):
    monkeypatch.setattr(limits, "COMMAND_BYTES", 100_000)
    monkeypatch.setattr(limits, "BATCH_BYTES", 50_000)
    signals = {name: name * 90_000 for name in "abc"}
    for name, value in signals.items():
        await bus.signals.set("agent:a", name, value)
    await meter.settled()
    assert json.loads(server.client.get("acmi:agent:a:signals")) == signals
    assert max(len(pack(request)) for request in meter.requests) <= 100_000
    assert not server.client.keys("acmi-bus:cache:commit:*")


async def test_a_script_reaches_the_keys_that_its_request_had_no_room_for(bus, monkeypatch):
    monkeypatch.setattr(limits, "COMMAND_KEYS", 8)
    await bus.subscriptions.add("reader", "thread:load")
    for summary in ("one", "two"):
        await bus.timeline.append("thread:load", source="writer", summary=summary)
    assert len((await bus.sessions.bootstrap("reader")).inbox.messages) == 2
    assert not (await bus.custody.verify()).differences
