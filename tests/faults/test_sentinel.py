import pytest
from anyio.to_thread import run_sync
from faults.load import under_load
from faults.servers import is_following, paused, sentinel_group, until

from acmi_bus.bus import Bus, Settings
from acmi_bus.schemas.errors import Unavailable
from support.processes import eventually


async def test_no_acknowledged_write_is_lost_when_the_primary_is_killed_under_load():
    with sentinel_group(replicas=1) as (url, (primary, replica), _):
        async with Bus.connect(url) as bus, under_load(bus):
            assert primary.client.info("commandstats")["cmdstat_wait"]["calls"]
            primary.kill()
            await run_sync(until, lambda: replica.client.info()["role"] == "master")


async def test_a_write_sent_to_a_primary_that_hangs_is_stored_once_on_its_successor():
    with sentinel_group(replicas=1) as (url, (primary, replica), _):
        async with Bus.connect(settings=Settings(url, timeout_s=90)) as bus:
            await bus.timeline.append("thread:t", source="a", summary="before")
            with paused(primary.process):
                await bus.timeline.append("thread:t", source="a", summary="during")
                assert replica.client.xlen("acmi-bus:log") == await bus.timeline.size("thread:t") == 2


@pytest.fixture(scope="module")
def group():
    with sentinel_group(replicas=1) as group:
        yield group


async def test_a_replica_that_is_cut_off_but_could_be_promoted_is_still_waited_for(group):
    url, (primary, replica), _ = group
    replica.client.config_set("masterauth", "wrong")
    primary.client.client_kill_filter(_type="slave")
    try:
        async with Bus.connect(settings=Settings(url, tenant="cut", timeout_s=1.5)) as bus:
            with pytest.raises(Unavailable, match="on 0 replicas"):
                await bus.signals.set("agent:a", "step", 1)
    finally:
        replica.client.config_set("masterauth", "")
        until(lambda: is_following(replica))


async def test_the_primary_is_found_while_one_sentinel_hangs_and_kept_while_all_do(group):
    url, _, (first, second, third) = group
    with paused(first.process):
        async with Bus.connect(url, tenant="quiet") as bus:
            await bus.signals.set("agent:a", "step", 1)
            with paused(second.process), paused(third.process):
                bus._handle.engine.store.topology.doubt()
                await bus.signals.set("agent:a", "step", 2)
            assert await bus.signals.get("agent:a", "step") == 2


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [("/fleet/", "/flet/", "No such master"), ("=watch", "=x", "sentinel_password")],
)
async def test_a_wrong_name_or_password_is_named(group, right, wrong, cause):
    async with Bus.connect(group[0].replace(right, wrong)) as bus:
        with pytest.raises(Unavailable, match=cause):
            await bus.log.head()


async def test_readers_and_writers_leave_a_deposed_primary_that_still_answers():
    with sentinel_group(replicas=1) as (url, (deposed, replica), sentinels):
        async with Bus.connect(url) as bus, Bus.connect(url) as reader:
            async with under_load(bus):
                await reader.log.head()
                sentinels[0].client.sentinel_failover("fleet")
                await run_sync(until, lambda: all(map(names_primary(replica), sentinels)))
            await bus.signals.set("agent:a", "after", True)
            assert await eventually(lambda: reader.signals.get("agent:a", "after"))
            assert replica.client.exists("acmi:agent:a:signals")
            assert deposed.client.ping()


def names_primary(server):
    return lambda sentinel: sentinel.client.sentinel_master("fleet")["port"] == server.port
