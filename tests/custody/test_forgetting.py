import asyncio
import json
import random
import re
from dataclasses import replace

import pytest

from acmi_bus.bus import Bus, Conflict, InvalidArgument, NotFound, Settings, StoreFull
from acmi_bus.bus.core import segments
from acmi_bus.bus.custody.forgetting import fates, steps
from acmi_bus.bus.overview import changes as past
from acmi_bus.schemas.catalog import EVENT_TYPES
from support import archiving
from support.embedded import embedded_home
from support.forgetting import History, forget
from support.processes import environment, eventually
from support.redis_server import RedisServer
from support.stores import log_and_views

# The views that hold content or its traces, and those that forgetting's own event changes.
MAY_CHANGE = re.compile(
    r"acmi:.*:(timeline|spawns)$|acmi-bus:(log|counts|forgotten|owned|dated|adopted|trimmed|history:copies)"
)


@pytest.fixture
def small_steps(monkeypatch):
    archiving.scale_down(monkeypatch)
    monkeypatch.setattr(segments, "_BLOCK_ROWS", 16)
    monkeypatch.setattr(steps, "_EVENTS_PER_STEP", 1)
    monkeypatch.setattr(past, "_MERGES_PER_COPY", 2)


async def is_sound(bus):
    comparison, status = await bus.custody.verify(), await bus.log.status()
    assert (comparison.differences, status["parked_count"]) == ([], 0)
    return True


async def summaries(bus, entity):
    return [event["summary"] for event in await bus.timeline.read(entity)]


async def whole_log(bus):
    return repr(await bus._handle.engine.log.entries_from(1, 10_000))


def lasting_views(server):
    return {key: value for key, value in log_and_views(server.client).items() if not MAY_CHANGE.match(key)}


def test_every_event_type_has_an_answer():
    staying = [event.event_type for events in fates.STAYING.values() for event in events]
    assert sorted([*fates.RULES, *staying]) == sorted(EVENT_TYPES)


@pytest.mark.parametrize("seed", range(2))
async def test_current_state_survives_forgetting_any_history(
    bus, server, settings, tmp_path, small_steps, seed
):
    chance = random.Random(seed)
    history, forgotten = History(bus, server.client, chance), 0
    await bus.custody.adopt()
    await bus.bridge.switch_on()
    for through in (0.6, 1):
        await history.write(110)
        await archiving.trim(bus, int(await bus.log.head() * chance.random()))
        await history.write(20)
        state, views = await history.current_state(bus), lasting_views(server)
        forgotten += (await forget(bus, int(await bus.log.head() * through))).events
        await bus.bridge.catch_up()
        assert lasting_views(server) == views
        assert await history.current_state(bus) == state
        assert await is_sound(bus)
    assert forgotten > 50
    assert (await forget(bus)).events == 0

    # No text is left in the log unless something still shows it, or a deletion is not yet purged.
    await bus.custody.purge()
    shown = repr(lasting_views(server))
    for entity in ("thread:a", "thread:b", "agent:ann", *(f"work:w{number}" for number in range(3))):
        shown += repr(await bus.timeline.read(entity))
    left = set(re.findall(r"text-\d+-end", await whole_log(bus))) - set(re.findall(r"text-\d+-end", shown))
    kept = (await bus.custody.preview_forget(older_than="0s")).kept
    assert not left or "changes to a post that is kept" in kept

    state = await history.current_state(bus)
    await bus.custody.export(tmp_path / "backup")
    async with Bus.connect(settings=replace(settings, tenant="copy")) as copy:
        await copy.custody.restore(tmp_path / "backup")
        assert await history.current_state(copy) == state
    server.client.delete(*(key for key in lasting_views(server) if key.startswith("acmi-bus:")))
    await bus.custody.rebuild()
    assert await history.current_state(bus) == state


async def test_a_process_that_posted_before_a_whole_timeline_was_forgotten_posts_to_it_again(bus):
    """It remembers that the timeline is listed as the log's, which forgetting undoes behind its back."""
    for summary in ("one", "two"):
        await bus.timeline.append("thread:a", source="ann", summary=summary)
    for _ in range(5):
        await bus.timeline.append("thread:b", source="ann", summary="elsewhere")
    assert len(await summaries(bus, "thread:a")) == 2
    await forget(bus)
    assert await summaries(bus, "thread:a") == []
    await bus.timeline.append("thread:a", source="ann", summary="three")
    assert await summaries(bus, "thread:a") == ["three"]
    assert await is_sound(bus)


async def test_it_may_stop_after_any_step_while_others_write(bus, server, small_steps, monkeypatch):
    history, commit = History(bus, server.client, random.Random(7)), steps.Steps._commit
    await history.write(60)
    await archiving.trim(bus)
    through = await bus.log.head()

    async def commit_and_die(*arguments):
        await history.post(bus.as_agent("ann"))
        await commit(*arguments)
        raise asyncio.CancelledError

    monkeypatch.setattr(steps.Steps, "_commit", commit_and_die)
    stops = 0
    while stops < 50:
        try:
            await forget(bus, through)
            break
        except asyncio.CancelledError:
            stops += 1
            assert await is_sound(bus)
    assert 2 < stops < 50


async def test_the_past_is_right_or_said_to_be_forgotten(bus, small_steps):
    history, key = History(bus, None, random.Random(3)), "service:db"

    async def state_at(position):
        try:
            return await bus.history.state(key, position=position)
        except NotFound:
            return None

    for _ in range(60):
        await history.document(bus, key)
    before = [await state_at(position) for position in range(61)]
    for through in (20, 40):
        await forget(bus, through)
        after = [await state_at(position) for position in range(61)]
        assert all(now in (None, then) for now, then in zip(after, before, strict=True))
        assert None in after[:through]
        assert None not in after[through:]
    assert await is_sound(bus)


async def test_history_and_chains_say_what_was_forgotten(bus):
    ann = bus.as_agent("ann")
    first = await ann.signals.update("service:db", {"port": "secret", "host": "db1"})
    second = await ann.signals.update("service:db", {"port": 2})
    await ann.timeline.append("thread:t", summary="secret", correlation_id="root", idempotency_key="once")
    await ann.timeline.append(
        "thread:t", summary="secret", correlation_id="middle", parent_correlation_id="root"
    )
    through = await bus.log.head()
    await ann.timeline.append(
        "thread:t", summary="recent", correlation_id="leaf", parent_correlation_id="middle"
    )
    await ann.signals.update("service:db", {"port": 3})

    done = await forget(bus, through)

    assert (done.kinds, done.timelines) == ({"timeline.appended": 2, "signals.written": 1}, {"thread:t": 2})
    assert "secret" not in await whole_log(bus)
    with pytest.raises(NotFound, match="forgotten"):
        await bus.history.state("service:db", position=first.position)
    assert (await bus.history.state("service:db", position=second.position))["signals"] == {
        "port": 2,
        "host": "db1",
    }
    changes = (await bus.history.changes("service:db")).rows
    assert [(row["type"], row.get("was")) for row in changes][1:] == [
        ("signals.written", None),
        ("forgotten", "signals.written"),
    ]
    assert list(await bus.history.differences("service:db", changes)) == [changes[0]["position"]]
    assert [
        (row["summary"], row["depth"], "forgotten" in row) for row in (await bus.chains.get("leaf")).rows
    ] == [
        ("(forgotten)", 0, True),
        ("(forgotten)", 1, True),
        ("recent", 2, False),
    ]
    found = await bus.search("secret")
    assert (found.rows, found.unsearched) == ([], [])
    with pytest.raises(Conflict, match="forgotten"):
        await ann.timeline.append("thread:t", summary="secret", correlation_id="root", idempotency_key="once")


async def test_what_somebody_waits_for_stays_and_is_named(bus):
    ann = bus.as_agent("ann")
    await bus.subscriptions.add("bob", "thread:heard")
    await ann.timeline.append("thread:heard", summary="broadcast")
    await ann.timeline.append("thread:t", summary="@cy direct")
    await ann.timeline.append("thread:t", summary="open", kind="handoff")
    await ann.timeline.append("thread:t", summary="poison")

    def handle(entry):
        assert "poison" not in repr(entry)

    await bus.consumers.run("slow", handle, follow=False, attempts=1)
    await ann.timeline.append("thread:t", summary="not yet delivered")

    done = await bus.custody.forget(older_than="0s")
    assert (done.events, done.held_back_by) == (0, ["slow"])
    assert done.kept == dict.fromkeys(
        ["unread by bob", "unread by cy", "open requests", "parked by consumer slow"], 1
    )

    await bus.consumers.remove("slow")
    await bus.inbox("bob").ack("all")
    await bus.inbox("cy").ack("all")
    assert (await bus.custody.forget(older_than="0s")).timelines == {"thread:t": 3, "thread:heard": 1}
    assert await summaries(bus, "thread:t") == ["open"]


@pytest.mark.parametrize("feed", [{"thread": "quiet"}, {"inbox": "bob"}])
async def test_a_webhook_holds_events_back_only_from_the_first_that_it_is_owed(bus, feed):
    await bus.webhooks.add("hook", "http://127.0.0.1/never-sent", **feed)
    await bus.timeline.append("thread:t", source="ann", summary="not for it")
    done = await bus.custody.forget(older_than="0s")
    assert (done.events, done.held_back_by) == (1, [])

    await bus.timeline.append("thread:t", source="ann", summary="nor this")
    await bus.timeline.append("thread:quiet", source="ann", summary="@bob owed")
    await bus.inbox("bob").ack("all")
    done = await bus.custody.forget(older_than="0s")
    assert (done.timelines, done.held_back_by) == ({"thread:t": 1}, ["webhook:hook"])
    assert await summaries(bus, "thread:quiet") == ["@bob owed"]


async def test_a_kept_post_that_was_archived_is_still_read(bus, small_steps):
    for number in range(20):
        await bus.timeline.append("thread:t", source="ann", summary=f"@cy {number}" if number < 3 else "gone")
    await archiving.trim(bus)
    await forget(bus)
    assert await summaries(bus, "thread:t") == ["@cy 0", "@cy 1", "@cy 2"]
    assert await is_sound(bus)


async def test_a_search_index_forgets_too(bus, server):
    await asyncio.gather(*(bus.timeline.append("thread:t", source="a", summary="secret") for _ in range(600)))
    assert (await bus.search("secret")).rows
    await bus.custody.forget(older_than="0s")
    assert server.client.keys("acmi-bus:cache:search*") == []
    assert (await bus.search("secret")).rows == []
    assert await is_sound(bus)


async def test_what_was_adopted_and_forgotten_does_not_come_back(bus, server):
    def fill(prefix):
        for number in range(6):
            server.client.zadd(f"{prefix}thread:t{number}:timeline", {json.dumps({"summary": "secret"}): 1})
        server.client.set(f"{prefix}agent:old:profile", '{"name": "secret"}')

    fill("acmi:")
    fill("old:")
    await bus.custody.adopt()
    await bus.bridge.switch_on()
    await bus.profile.set("agent:old", {"name": "New"})
    assert (await bus.custody.forget(older_than="0s")).events == 7
    head = await bus.log.head()

    await bus.bridge.catch_up()
    await bus.custody.adopt()
    await bus.custody.adopt(server.url, prefix="old:", prefer_source=True)

    assert await bus.log.head() == head
    assert "secret" not in await whole_log(bus)
    server.client.delete("acmi:agent:old:profile")  # emptied timelines are not mistaken for damage
    await bus.bridge.catch_up()
    assert await bus.log.head() == head + 1
    assert (await bus.keys.delete("acmi:thread:t0:timeline")).deleted
    assert await is_sound(bus)


async def test_it_reaches_the_embedded_stores_files_and_backups(tmp_path):
    with embedded_home(tmp_path / "home") as home:
        async with home.bus() as bus:
            await bus._handle.engine.store.call("CONFIG", "SET", "rdbcompression", "no")
            await bus.timeline.append("thread:t", source="a", summary="hunter2")
            await bus.custody.back_up()
            earlier = home.backups()
            await bus.retention.set(forget_after="0s")
            assert (await bus.retention.run_if_due()).forgotten == 1
            assert home.backups() == earlier  # a policy leaves them to their rotation

            preview = await bus.custody.preview_forget(older_than="9d")
            assert (preview.events, preview.backups) == (0, earlier)
            done = await bus.custody.forget(older_than="9d")
            assert (done.backups, done.left_to_do) == (earlier, [])
            (made,) = home.backups()
            assert made not in earlier
            assert (await bus.custody.preview_forget(older_than="0s")).backups == []
            await bus.custody.forget(older_than="0s")
            assert home.backups() == [made]

            def holders():
                files = (path for path in (tmp_path / "home").rglob("*") if path.is_file())
                return [path for path in files if b"hunter2" in path.read_bytes()]

            await eventually(lambda: not holders())


async def test_it_spares_a_backup_that_is_the_only_copy_of_another_tenant(tmp_path):
    with embedded_home(tmp_path / "home") as home:
        await home.post("old")
        covered = await home.back_up()
        await home.post("precious", tenant="other")
        only_copy = await home.back_up()
        with home.client() as client:
            client.delete(*client.keys("other:*"))
        async with home.bus() as bus:
            assert (await bus.custody.preview_forget(older_than="0s")).backups == [covered.name]
            (step,) = (await bus.custody.forget(older_than="0s")).left_to_do
        assert only_copy.name in step
        assert home.backups()[1:] == [only_copy.name]


async def test_minutes_are_refused_since_they_may_be_meant_as_months(bus):
    for job in (bus.custody.preview_forget, bus.custody.forget):
        with pytest.raises(InvalidArgument, match="360s for minutes, or 180d for months"):
            await job(older_than="6m")
    with pytest.raises(InvalidArgument, match=r"forget_after.*minutes or months"):
        await bus.retention.set(forget_after=" 30 m ")
    assert (await bus.retention.set(archive_after="30m")).forget_after is None


@pytest.mark.parametrize("way_out", ["forget", "purge"])
async def test_a_full_redis_has_a_way_out(way_out):
    with RedisServer("--maxmemory-policy", "noeviction") as server:
        settings = Settings.from_env(environment(ACMI_REDIS_URL=server.url))
        async with Bus.connect(settings=replace(settings, durable=False)) as bus:

            def used():
                return server.client.info("memory")["used_memory_dataset"]

            async def fill(number):
                agent = bus.as_agent(f"agent-{number % 10}")
                for step in range(3):
                    summary = (
                        f"Step {step} of task {number} is finished, and its tests pass on the second try."
                    )
                    await agent.timeline.append(f"thread:t{number}", summary=summary)
                    await agent.signals.update(f"agent:{agent.caller.agent}", {"focus": summary})
                    await agent.inbox().ack("all")

            await bus.subscriptions.add("absent", "thread:t1")
            await fill(0)
            await bus.custody.verify()
            empty = used()
            for start in range(0, 300, 50):
                await asyncio.gather(*map(fill, range(start, start + 50)))
            await bus._handle.engine.views.current()
            full = used()
            server.client.config_set("maxmemory", server.client.info("memory")["used_memory"] - 200_000)
            with pytest.raises(StoreFull, match="acmi-bus retention forget"):
                await fill(0)

            if way_out == "forget":
                await bus.subscriptions.remove("absent", "thread:t1")
                assert (await bus.custody.forget(older_than="0s")).kept == {}
            else:
                doomed = [
                    key.decode()
                    for slot in ("timeline", "signals")
                    for key in server.client.keys(f"acmi:*:{slot}")
                ]
                await asyncio.gather(*map(bus.keys.delete, doomed))
                await bus.custody.purge()

            await eventually(lambda: used() - empty < (full - empty) / 2, 5)
            await fill(0)
            assert await is_sound(bus)
