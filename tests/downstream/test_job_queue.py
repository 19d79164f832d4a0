import asyncio
import gc
import json
import signal

import anyio
import pytest
from redis.asyncio.client import Pipeline

from acmi_bus.bus import Bus
from acmi_bus.workers.job_queue import JobQueue
from acmi_bus.workers.jobs import escalate
from support.background import in_background
from support.processes import eventually
from support.redis_server import RedisServer


async def run_job(bus, job):
    async with JobQueue(bus, "test", {"job": job}) as queue:
        return await queue.enqueue("job", job_id="a")


async def sweep_one_lapse(bus):
    async def is_logged():
        return any(entry.type == "claim.lapsed" for entry in (await bus.log.read()).entries)

    await bus.claims.acquire("deploy", agent="ada", ttl_s=0.001)
    async with in_background(escalate(bus)):
        await eventually(is_logged)


async def test_the_sweep_goes_through_the_queue_on_the_embedded_store(caplog):
    caplog.set_level("INFO", "arq")
    async with Bus.temporary() as bus:
        await sweep_one_lapse(bus)
    assert "acmi-bus:jobs:escalations:sweep" in caplog.text
    assert "without the job queue" not in caplog.text


async def test_two_workers_run_a_job_once_and_leave_nothing(bus, server):
    runs, released = [], anyio.Event()

    async def job():
        (key,) = server.client.keys("arq:job:*")
        runs.append(json.loads(server.client.get(key))["f"])
        await released.wait()

    def polls():
        return server.client.info("commandstats").get("cmdstat_exists", {"calls": 0})["calls"]

    await bus.log.head()
    clients = len(server.client.client_list())
    first = asyncio.create_task(run_job(bus, job))
    await eventually(lambda: runs)
    second, before = asyncio.create_task(run_job(bus, job)), polls()
    await eventually(lambda: polls() > before + 10)
    released.set()
    assert (await first, await second, runs) == (True, False, ["job"])
    assert server.client.keys("arq:*") == server.client.keys("acmi-bus:jobs:*") == []
    await eventually(lambda: len(server.client.client_list()) <= clients)


async def test_a_job_cut_short_by_a_shutdown_runs_on_the_next_worker(bus):
    started, runs = anyio.Event(), []

    async def hang():
        started.set()
        await anyio.sleep_forever()

    async def record():
        runs.append(1)

    async with in_background(run_job(bus, hang)):
        await started.wait()
    assert (await run_job(bus, record), runs) == (False, [1])


async def test_tenants_share_no_jobs(settings):
    async with (
        Bus.connect(settings=settings, tenant="red") as red,
        Bus.connect(settings=settings, tenant="blue") as blue,
    ):
        added = []

        async def inside_reds_job():
            added.append(await run_job(blue, anyio.lowlevel.checkpoint))

        await run_job(red, inside_reds_job)
    assert added == [True]


async def test_a_job_that_a_dead_worker_holds_does_not_stop_the_sweep(bus, server):
    server.client.zadd("acmi-bus:jobs:escalations", {"acmi-bus:jobs:escalations:sweep": 1})
    server.client.set("arq:in-progress:acmi-bus:jobs:escalations:sweep", 1)
    await sweep_one_lapse(bus)


async def test_jobs_can_have_a_redis_of_their_own(bus, server, monkeypatch):
    found = []
    with RedisServer() as jobs_server:

        async def look():
            found.extend(len(each.client.keys("arq:job:*")) for each in (jobs_server, server))

        monkeypatch.setenv("ACMI_JOBS_REDIS_URL", jobs_server.url)
        await run_job(bus, look)
    assert found == [1, 0]


async def test_a_bad_jobs_url_is_named_and_does_not_stop_the_sweep(bus, monkeypatch, caplog):
    monkeypatch.setenv("ACMI_JOBS_REDIS_URL", "jobs")
    await sweep_one_lapse(bus)
    assert "ACMI_JOBS_REDIS_URL" in caplog.text


@pytest.mark.parametrize("step", ["exists", "zrem"])  # while a job is added, and while it is finished
async def test_a_queue_that_is_stopped_while_redis_hangs_logs_nothing(step, monkeypatch, caplog):
    with RedisServer() as hanging, anyio.CancelScope() as running:
        send = getattr(Pipeline, step)

        def hang_first(*arguments):
            hanging.process.send_signal(signal.SIGSTOP)
            running.deadline = anyio.current_time() + 0.05
            return send(*arguments)

        monkeypatch.setattr(Pipeline, step, hang_first)
        async with Bus.connect(hanging.url) as bus:
            await run_job(bus, anyio.lowlevel.checkpoint)
    await eventually(lambda: not any("finish_job" in repr(task) for task in asyncio.all_tasks()))
    gc.collect()
    assert running.cancelled_caught and caplog.text == ""
