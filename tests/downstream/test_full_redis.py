import threading

import pytest

from acmi_bus.workers.downstream import WORKERS
from acmi_bus.workers.job_queue import JobQueue, Retry
from acmi_bus.workers.notion.mirror import mirror_to_notion
from acmi_bus.workers.notion.settings import NotionSettings
from support.background import in_background
from support.loopback import Endpoint
from support.notion_server import TOKEN, NotionServer
from support.processes import eventually
from support.redis_server import RedisServer


@pytest.fixture
def server():
    with RedisServer("--appendonly", "yes", "--appendfsync", "no") as server:
        yield server


def set_full(server, is_full):
    server.client.config_set("maxmemory", int(is_full))


async def says_full(bus, name):
    return any(
        row["name"] == name and "Redis is full" in str(row["error"]) for row in await bus.consumers.list()
    )


async def test_a_job_that_ends_on_a_full_redis_does_not_stay_locked(bus, server):
    runs = []

    async def fill():
        runs.append(1)
        if len(runs) == 1:
            set_full(server, True)
            raise Retry(0)

    async with JobQueue(bus, "test", {"fill": fill}, timeout_s=600) as queue:
        await queue.enqueue("fill", job_id="a")
        await eventually(lambda: server.client.exists("acmi-bus:jobs-hindrance:test"))
        set_full(server, False)
        await eventually(lambda: len(runs) == 2)


async def test_webhooks_say_why_they_wait_and_repeat_nothing(bus, server):
    released = threading.Event()
    with Endpoint() as slow, Endpoint() as other:
        slow.reply = lambda _: released.wait(60) and (200, {}, {})
        webhooks = bus.as_operator().webhooks
        await webhooks.add("slow", slow.url, thread="a")
        await webhooks.add("other", other.url, thread="a")
        await bus.timeline.append("thread:a", source="ada", summary="one")
        async with in_background(WORKERS["webhooks"](bus)):
            await eventually(lambda: slow.requests and other.accepted)
            await eventually(lambda: server.client.zcard("acmi-bus:jobs:webhooks") == 1)
            set_full(server, True)
            await bus.consumers.reset("webhook:other", "beginning")
            await eventually(lambda: says_full(bus, "webhook:other"))
            released.set()
            set_full(server, False)
            await eventually(lambda: other.accepted == ["one", "one"] and slow.accepted)
    assert len(slow.requests) == 1


async def test_the_mirror_says_why_it_waits_and_then_catches_up(bus, server):
    await bus.work.create("a", {"title": "A"})
    with NotionServer(requests_per_minute=60_000) as notion:
        settings = NotionSettings(
            TOKEN, notion.parent, notion.url, interval_s=0.05, requests_per_minute=60_000
        )
        async with in_background(mirror_to_notion(bus, settings)):
            await eventually(lambda: notion.rows() and not server.client.exists("acmi-bus:jobs:notion"))
            set_full(server, True)
            await bus.profile.delete("work:a")
            await eventually(lambda: says_full(bus, "notion-sync"))
            set_full(server, False)
            await eventually(lambda: not notion.rows())
