import random
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import anyio
import pytest

from acmi_bus.bus import BlockingBus, Bus, Conflict, Forbidden, InvalidArgument, NotFound, Unavailable
from acmi_bus.bus.consumers import delivery as delivery
from acmi_bus.bus.consumers import progress
from acmi_bus.bus.core.caller import Caller
from acmi_bus.bus.core.entry import Mark
from support.background import in_background
from support.processes import cli_json, eventually, run_cli
from support.redis_server import RedisServer

EXAMPLE = Path(__file__).parents[2] / "examples" / "sqlite_mirror.py"


async def post(bus, *summaries, entity="thread:a"):
    for summary in summaries:
        await bus.timeline.append(entity, source="writer", summary=str(summary))


class Recorder:
    def __init__(self, *poison):
        self.seen, self.tried, self.poison = [], [], set(poison)

    async def handle(self, entry):
        summary = entry.data["event"]["summary"] if "event" in entry.data else entry.type
        self.tried.append(summary)
        if summary in self.poison:
            raise ValueError(f"cannot handle {summary}")
        self.seen.append(summary)


async def drain(bus, recorder=None, name="c", **options):
    recorder = recorder or Recorder()
    await bus.consumers.run(name, recorder.handle, follow=False, **{"backoff_s": 0.001} | options)
    return recorder.seen


async def status(bus):
    (only,) = await bus.consumers.list()
    return only


async def test_a_consumer_gets_every_event_in_order_and_goes_on_where_it_stopped(bus):
    for start in (0, 600, 1200):
        await bus.batch(
            *(bus.timeline.append("thread:a", source="w", summary=str(n)) for n in range(start, start + 600))
        )
    assert await drain(bus) == [str(n) for n in range(1800)]
    await post(bus, "later")
    assert await drain(bus) == ["later"]
    assert await drain(bus) == []


async def test_the_start_counts_only_for_a_new_consumer(bus):
    await post(bus, "one", "two")
    assert await drain(bus, start="now") == []
    await post(bus, "three")
    assert await drain(bus, start="now") == ["three"]
    assert await drain(bus, name="other", start=1) == ["two", "three"]


async def test_types_and_entities_select_events(bus):
    await post(bus, "on a")
    await post(bus, "on login", entity="work:login[1]")
    await bus.signals.update("work:login[1]", {"status": "open"})
    await bus.keys.delete("acmi:work:login[1]:signals")
    assert await drain(bus, name="a", types="timeline.*") == ["on a", "on login"]
    assert await drain(bus, name="b", entities="work:*") == ["on login", "key.deleted"]
    assert await drain(bus, name="c", entities=["work:login[1]"], types=["timeline.appended"]) == ["on login"]
    assert [each["lag"] for each in await bus.consumers.list()] == [0, 0, 0]


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"types": "timeline.apended"}, "types"),
        ({"types": []}, "types"),
        ({"entities": "login"}, "entities"),
        ({"start": "yesterday"}, "start"),
        ({"start": 5}, "start"),
        ({"attempts": 0}, "attempts"),
        ({"backoff_s": float("nan")}, "backoff_s"),
        ({"name": "webhook:x"}, "name"),
        ({"filter": "x"}, "filter"),
    ],
)
async def test_bad_options_are_named_and_leave_nothing(bus, options, field):
    with pytest.raises(InvalidArgument, match=f"^{field}:"):
        await drain(bus, **options)
    assert await bus.consumers.list() == []


async def test_a_read_only_caller_cannot_move_a_checkpoint(bus):
    await drain(bus)
    with pytest.raises(Forbidden):
        await bus.as_caller(Caller(read_only=True)).consumers.reset("c", "now")


async def test_a_failing_event_holds_up_the_rest_until_it_is_parked(bus, server):
    await post(bus, "one", "secret", "three")
    recorder = Recorder("secret")
    await drain(bus, recorder, attempts=3)
    assert recorder.tried == ["one", "secret", "secret", "secret", "three"]
    (parked,) = await bus.consumers.parked("c")
    assert (parked["position"], parked["attempts"]) == (2, 3)
    assert parked["error"].startswith("ValueError at test_consumers.py:")
    stored = [server.client.hgetall(key) for key in server.client.keys("acmi-bus:consumer*")]
    assert "secret" not in str(stored)


async def test_pauses_grow_up_to_a_limit():
    retries = delivery.Retries(None, 1, 2, 60)
    pauses = [retries.pause_s(attempts, ValueError()) for attempts in (1, 2, 3, 10, 10**6)]
    assert 1 <= pauses[0] < 2 <= pauses[1] < 4 <= pauses[2] < pauses[3] == pauses[4] == 60


async def test_a_running_consumer_retries_parked_events_when_asked(bus):
    await post(bus, "one", "two")
    recorder = Recorder("one", "two")
    async with in_background(bus.consumers.run("c", recorder.handle, attempts=1)):
        await eventually(lambda: len(recorder.tried) == 2)
        await eventually(lambda: parked_attempts(bus, {1: 1, 2: 1}))
        recorder.poison.remove("two")
        assert await bus.consumers.retry("c") == 2
        await eventually(lambda: parked_attempts(bus, {1: 2}))
    assert recorder.seen == ["two"]
    with pytest.raises(NotFound, match="no parked event at 2"):
        await bus.consumers.retry("c", 2)


async def parked_attempts(bus, expected):
    return {note["position"]: note["attempts"] for note in await bus.consumers.parked("c")} == expected


async def test_a_consumer_with_no_room_to_park_waits_rather_than_drop(bus, monkeypatch):
    monkeypatch.setattr(delivery, "MAX_PARKED", 1)
    await post(bus, "one", "two", "three")
    recorder = Recorder("one", "two")
    async with in_background(bus.consumers.run("c", recorder.handle, attempts=1, backoff_s=0.001)):
        await eventually(lambda: recorder.tried.count("two") > 3)
        assert recorder.seen == []
        await bus.consumers.discard("c", 1)
        await eventually(lambda: recorder.seen == ["three"])


async def test_an_outage_of_the_bus_is_not_the_events_fault(bus):
    await post(bus, "one")

    async def needs_the_bus(_):
        raise Unavailable("cannot reach it")

    with pytest.raises(Unavailable):
        await bus.consumers.run("c", needs_the_bus, attempts=1, follow=False)
    assert await drain(bus) == ["one"]


async def test_deleted_content_is_neither_replayed_nor_retried(bus):
    await post(bus, "secret")
    await drain(bus, Recorder("secret"), attempts=1)
    await bus.keys.delete("acmi:thread:a:timeline")
    await bus.consumers.retry("c")
    assert await drain(bus) == ["key.deleted"]
    assert await bus.consumers.parked("c") == []
    assert await drain(bus, name="new") == ["key.deleted"]


async def test_a_failed_batch_parks_only_the_event_at_fault(bus):
    await post(bus, *range(5))
    stored = []

    async def store(entries):
        summaries = [entry.data["event"]["summary"] for entry in entries]
        if "2" in summaries:
            raise ValueError
        stored.append(summaries)

    await bus.consumers.run_batches("c", store, attempts=1, follow=False)
    assert stored == [["0"], ["1"], ["3", "4"]]
    assert await parked_attempts(bus, {3: 1})


async def test_one_runner_works_and_a_standby_takes_over_without_a_gap(bus, settings):
    first, second = Recorder(), Recorder()
    async with (
        Bus.connect(settings=settings) as other,
        in_background(bus.consumers.run("c", first.handle)) as active,
    ):
        await post(bus, 0)
        await eventually(lambda: first.seen)
        async with in_background(other.consumers.run("c", second.handle)):
            await post(bus, *range(1, 50))
            await eventually(lambda: len(first.seen) == 50)
            with pytest.raises(Conflict, match="is running"):
                await bus.consumers.remove("c")
            active.cancel()
            await eventually(active.done)
            await post(bus, "after")
            await eventually(lambda: "after" in second.seen)
    assert second.seen == ["after"]


async def test_a_runner_that_loses_its_lease_is_stopped_in_mid_event(bus, server):
    await post(bus, "one")
    calls = []

    async def slow(_):
        try:
            calls.append("began")
            await anyio.sleep_forever()
        finally:
            calls.append("stopped")

    async with in_background(bus.consumers.run("c", slow, lease_s=1)):
        await eventually(lambda: calls)
        server.client.set("acmi-bus:lease:consumer:c", "another runner")
        await eventually(lambda: calls[-1] == "stopped")
    assert (await status(bus))["position"] == 0


async def test_a_handler_that_blocks_for_longer_than_the_lease_still_makes_progress(bus):
    await post(bus, "one")
    calls = []

    async def blocks(entry):
        calls.append(entry.position)
        time.sleep(0.6)

    await bus.consumers.run("c", blocks, lease_s=0.5, follow=False)
    assert calls == [1]


async def test_a_handler_that_hangs_has_failed(bus):
    await post(bus, "one", "two")

    async def hangs_at_one(entry):
        if entry.position == 1:
            await anyio.sleep_forever()

    await bus.consumers.run("c", hangs_at_one, timeout_s=0.01, attempts=1, follow=False)
    (parked,) = await bus.consumers.parked("c")
    assert (parked["position"], parked["error"]) == (1, "the handler took over 0.01 s")


async def test_a_slow_handler_does_not_get_what_was_deleted_since_its_batch_was_read(bus, monkeypatch):
    monkeypatch.setattr(delivery, "_STEP_S", 0)
    await post(bus, "one")
    await post(bus, "secret", entity="thread:b")
    seen = []

    async def deletes(entry):
        seen.append(entry.position)
        await bus.keys.delete("acmi:thread:b:timeline")

    await bus.consumers.run("c", deletes, types="timeline.*", follow=False)
    assert seen == [1]


async def test_a_purge_and_a_rebuild_leave_a_consumer_where_it_was(bus, env):
    await post(bus, "secret")
    await drain(bus, Recorder("secret"), attempts=1)
    await bus.keys.delete("acmi:thread:a:timeline")
    await drain(bus)
    await post(bus, "new")
    for command in ("purge", "rebuild"):
        run_cli(env, command)
    await bus.consumers.retry("c")
    assert await drain(bus) == ["new"]


async def test_a_stop_keeps_what_was_handled_of_a_batch(bus):
    await post(bus, "one", "two", "three")
    reached = anyio.Event()

    async def stops_at_two(entry):
        if entry.position == 2:
            reached.set()
            await anyio.sleep_forever()

    async with in_background(bus.consumers.run("c", stops_at_two)):
        await reached.wait()
    assert await drain(bus) == ["two", "three"]


async def test_a_checkpoint_past_a_lost_tail_skips_none_of_its_replacement(bus, server):
    await post(bus, *range(20))
    await bus.timeline.size("thread:a")
    await drain(bus)
    backup = {key: server.client.dump(key) for key in server.client.keys("*")}
    for lost in range(3):
        await post(bus, f"lost {lost}")
        await drain(bus)
    await bus.timeline.size("thread:a")
    del backup[b"acmi-bus:consumers"]  # the checkpoint outlives the restore
    for key, value in backup.items():
        server.client.restore(key, 0, value, replace=True)
    await post(bus, *(f"new {n}" for n in range(5)))
    seen = await drain(bus)
    assert seen[-5:] == [f"new {n}" for n in range(5)]
    assert "0" not in seen  # it did not have to start over


def test_the_trail_stays_short_and_always_has_a_mark_near_a_lost_tail():
    trail, steps = [Mark(0, "")], random.Random(1)
    for _ in range(20_000):
        trail = progress._extended(trail, Mark(trail[0].position + steps.randint(1, 3), "s"))
    head = trail[0].position
    assert len(trail) < 25
    for lost in (3, 30, 300, 3_000):
        assert head - next(mark.position for mark in trail if mark.position <= head - lost) <= 4 * lost


async def test_a_consumer_outlives_a_restart_of_redis():
    recorder = Recorder()
    with RedisServer("--appendonly", "yes", "--appendfsync", "always") as server:
        async with Bus.connect(server.url) as bus, in_background(bus.consumers.run("c", recorder.handle)):
            await post(bus, "before")
            await eventually(lambda: recorder.seen)
            server.kill()
            server.start()
            await post(bus, "after")
            await eventually(lambda: recorder.seen[-1] == "after")


async def test_a_reset_reaches_a_running_consumer(bus):
    await post(bus, "one", "two")
    recorder = Recorder()
    async with in_background(bus.consumers.run("c", recorder.handle)):
        await eventually(lambda: len(recorder.seen) == 2)
        await bus.consumers.reset("c", 1)
        await eventually(lambda: recorder.seen == ["one", "two", "two"])


async def test_tenants_have_their_own_consumers(bus, settings):
    await post(bus, "ours")
    await drain(bus)
    async with Bus.connect(settings=settings, tenant="red") as red:
        assert await red.consumers.list() == []
        await post(red, "theirs")
        assert await drain(red) == ["theirs"]


def test_a_plain_function_may_use_the_blocking_bus(settings):
    with BlockingBus.connect(settings=settings) as bus:
        bus.timeline.append("thread:a", source="writer", summary="one")
        bus.consumers.run(
            "c",
            lambda entry: bus.signals.set("thread:a", "at", entry.position),
            types="timeline.*",
            follow=False,
        )
        assert bus.signals.get("thread:a", "at") == 1


async def test_the_command_shows_lag_and_works_on_parked_events(bus, env):
    await post(bus, "one", "two")
    await drain(bus, Recorder("one", "two"), attempts=1)
    await post(bus, "three")
    (row,) = cli_json(env, "consumer")["consumers"]
    assert (row["name"], row["lag"], row["parked"], row["running"]) == ("c", 1, 2, False)
    assert row["lag_s"] > 0
    assert "lag 1, 2 parked" in run_cli(env, "status").stdout
    assert "ValueError" in run_cli(env, "consumer", "parked", "c").stdout
    assert "--all" in run_cli(env, "consumer", "discard", "c", status=2).stderr
    run_cli(env, "consumer", "discard", "c", 1)
    run_cli(env, "consumer", "retry", "c")
    assert await drain(bus) == ["two", "three"]
    assert cli_json(env, "consumer", "reset", "c", "--to", "beginning") == {"position": 0}
    run_cli(env, "consumer", "remove", "c")
    assert await bus.consumers.list() == []


async def test_the_example_mirrors_into_sqlite(bus, env, tmp_path):
    def mirror(name):
        subprocess.run([sys.executable, EXAMPLE, tmp_path / name, "--once"], env=env, check=True)
        with closing(sqlite3.connect(tmp_path / name)) as db:
            return [summary for (summary,) in db.execute("SELECT summary FROM events ORDER BY position")]

    await post(bus, "it's one", "二")
    await post(bus, "secret", entity="thread:b")
    assert mirror("fleet.db") == ["it's one", "二", "secret"]
    await bus.keys.delete("acmi:thread:b:timeline")
    await post(bus, "anew", entity="thread:b")
    await bus.consumers.reset((await status(bus))["name"], "beginning")  # so that events come twice
    assert mirror("fleet.db") == mirror("second.db") == ["it's one", "二", "anew"]
