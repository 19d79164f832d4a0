"""The operations of the ACMI specification v1.3, through the SDK."""

import pytest

from acmi_bus.bus import BlockingBus, Bus, Conflict, InvalidArgument, Protected, TooLarge


async def test_a_profile_is_set_merged_shallowly_and_deleted(bus):
    assert await bus.profile.get("project:site") is None
    await bus.profile.set("project:site", {"name": "Site", "stack": {"db": "redis", "web": "go"}})
    merged = await bus.profile.merge("project:site", {"stack": {"db": "valkey"}, "live": True})
    assert merged == {"name": "Site", "stack": {"db": "valkey"}, "live": True}
    await bus.profile.set("project:site", {"name": "New"})
    assert await bus.profile.get("project:site") == {"name": "New"}
    assert await bus.profile.delete("project:site") is True
    assert await bus.profile.delete("project:site") is False
    assert await bus.profile.get("project:site") is None
    assert (await bus.entities.list("project")).total == 0


@pytest.mark.parametrize(("name", "kind"), [("agent:a", "agent"), ("user:u", "human"), ("cron:c", None)])
async def test_actor_and_speaker_types_follow_the_namespace(bus, name, kind):
    assert (await bus.profile.merge(name, {})).get("actor_type") == kind
    assert (await bus.timeline.append("thread:t", source=name, summary="hi")).event.get(
        "speaker_type"
    ) == kind


async def test_a_declared_actor_or_speaker_type_is_kept(bus):
    await bus.profile.set("user:client", {"actor_type": "external"})
    assert await bus.profile.merge("user:client", {"tier": 1}) == {"actor_type": "external", "tier": 1}
    posted = await bus.timeline.append(
        "thread:t", source="user:u", summary="x", extra={"speaker_type": "system"}
    )
    assert posted.event["speaker_type"] == "system"


async def test_signals_are_set_and_deleted_by_key(bus):
    assert await bus.signals.all("agent:a") == {}
    await bus.signals.set("agent:a", "focus", "login")
    await bus.signals.set("agent:a", "blocker", None)
    await bus.signals.delete("agent:a", "focus")
    assert await bus.signals.all("agent:a") == {"blocker": None}
    assert await bus.signals.get("agent:a", "focus", "unset") == "unset"
    assert await bus.signals.get("agent:a", "blocker", "unset") is None


async def test_a_timeline_reads_oldest_first_within_inclusive_bounds(bus):
    for ts in (30, 10, 40, 20):
        await bus.timeline.append("thread:t", source="a", summary="x", ts=ts)

    async def times(**options):
        return [event["ts"] for event in await bus.timeline.read("thread:t", **options)]

    assert await bus.timeline.size("thread:t") == 4
    assert await times() == [10, 20, 30, 40]
    assert await times(limit=2) == [10, 20]
    assert await times(limit=0) == []
    assert await times(reverse=True, limit=3) == [40, 30, 20]
    assert await times(since=20, until=30) == [20, 30]
    assert await times(since=20, until=30, reverse=True) == [30, 20]


async def test_events_of_one_millisecond_stay_in_log_order(bus):
    summaries = [f"{number * 7919 % 3001}" for number in range(2500)]
    for start in range(0, 2500, 500):
        some = summaries[start : start + 500]
        await bus.batch(*[bus.timeline.append("thread:t", source="a", summary=text, ts=5) for text in some])
    assert [event["summary"] for event in await bus.timeline.read("thread:t")] == summaries
    assert [event["summary"] for event in await bus.timeline.read("thread:t", reverse=True)] == summaries[
        ::-1
    ]


async def test_a_batch_is_stored_whole_or_not_at_all(bus):
    written = await bus.profile.set("work:a", {"title": "A"})

    def calls(version):
        yield bus.timeline.append("work:a", source="a", summary="renamed")
        yield bus.profile.set("work:a", {"title": "B"}, expected_version=version)

    with pytest.raises(Conflict, match="expected_version"):
        await bus.batch(*calls(written.version + 1))
    with pytest.raises(InvalidArgument, match="summary"):
        await bus.batch(*calls(written.version), bus.timeline.append("work:a", source="a", summary=""))
    assert await bus.log.head() == 1

    results = await bus.batch(*calls(written.version), idempotency_key="rename")
    assert [result.position for result in results] == [2, 3]
    assert await bus.batch(*calls(written.version), idempotency_key="rename") == results
    assert await bus.log.head() == 3


async def test_two_items_of_a_batch_cannot_both_win_one_version(bus):
    with pytest.raises(InvalidArgument, match="two items"):
        await bus.batch(*[bus.profile.set("work:a", {"by": name}, expected_version=0) for name in "ab"])


@pytest.mark.parametrize(("count", "size"), [(1001, 1), (5, 900_000)])
async def test_a_batch_past_its_limits_is_refused(bus, count, size):
    with pytest.raises(TooLarge, match="batch"):
        await bus.batch(
            *[bus.timeline.append("thread:t", source="a", summary="x" * size) for _ in range(count)]
        )
    assert await bus.log.head() == 0


async def test_merging_cannot_grow_a_document_past_the_limit(bus):
    await bus.signals.set("agent:a", "one", "x" * 600_000)
    with pytest.raises(TooLarge, match="value: once merged"):
        await bus.signals.set("agent:a", "two", "x" * 600_000)
    await bus.signals.set("agent:a", "one", "y" * 600_000)


async def test_only_an_operator_writes_the_registry(bus):
    with pytest.raises(Protected):
        await bus.profile.set("registry:policy", {"a": 1})
    await bus.as_operator().profile.set("registry:policy", {"a": 1})
    assert await bus.profile.get("registry:policy") == {"a": 1}
    with pytest.raises(Protected):
        await bus.as_operator().profile.set("notion-sync:state", {})


async def test_a_misspelt_option_is_refused(bus):
    with pytest.raises(InvalidArgument, match="correlationId"):
        await bus.timeline.append("thread:t", source="a", summary="x", correlationId="c")


async def test_throwaway_buses_share_nothing_and_leave_nothing():
    async with Bus.temporary() as one, Bus.temporary() as other:
        await one.signals.set("agent:a", "k", 1)
        assert await other.signals.all("agent:a") == {}
    assert not one.settings.home.exists()


def test_the_blocking_twin_calls_iterates_and_batches():
    with BlockingBus.temporary(agent="coder") as bus:
        bus.subscriptions.add("reviewer", "releases")
        bus.batch(*[bus.later.timeline.append("thread:releases", summary=text) for text in "abc"])
        for message in bus.inbox("reviewer"):
            message.ack()
            break
        bus.as_agent("reviewer").inbox().read().messages[0].ack()
        assert [message.event["summary"] for message in bus.inbox("reviewer").read().messages] == ["c"]
        with pytest.raises(InvalidArgument):
            bus.profile.get("no-namespace")
