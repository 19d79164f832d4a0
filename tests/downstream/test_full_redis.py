import pytest

from acmi_bus.bus import Unavailable
from acmi_bus.workers.notion.mirror import mirror_to_notion
from acmi_bus.workers.notion.settings import NotionSettings
from acmi_bus.workers.runner import run_webhooks
from support.background import in_background
from support.loopback import Endpoint
from support.notion_server import TOKEN, NotionServer
from support.processes import eventually
from support.redis_server import RedisServer


@pytest.fixture
def server():
    with RedisServer("--appendonly", "yes", "--appendfsync", "no") as server:
        yield server


async def fill(bus, server):
    server.client.config_set("maxmemory", 1)
    with pytest.raises(Unavailable):
        await bus.timeline.append("thread:a", source="ada", summary="refused")


async def is_caught_up(bus, parked):
    return [(row["lag"], row["parked"]) for row in await bus.consumers.list()] == [(0, parked)]


async def test_a_webhook_delivers_parks_and_retries_its_backlog(bus, server):
    with Endpoint() as endpoint:
        endpoint.reply = lambda summary: (500 if summary == "two" else 200, {}, {})
        await bus.as_operator().webhooks.add("ci", endpoint.url, thread="a", attempts=2, backoff_s=0.001)
        for summary in ("one", "two", "three"):
            await bus.timeline.append("thread:a", source="ada", summary=summary)
        await fill(bus, server)
        async with in_background(run_webhooks(bus)):
            await eventually(lambda: is_caught_up(bus, parked=1))
            endpoint.reply = lambda _: (200, {}, {})
            await bus.consumers.retry("webhook:ci")
            await eventually(lambda: is_caught_up(bus, parked=0))
    assert endpoint.accepted == ["one", "three", "two"]


async def test_the_mirror_writes_parks_and_deletes_rows(bus, server):
    for name in "ab":
        await bus.work.create(name, {"title": name})
    await fill(bus, server)
    with NotionServer(requests_per_minute=60_000) as notion:
        notion.blocks_left = 2  # a database and one row
        settings = NotionSettings(
            TOKEN, notion.parent, notion.url, interval_s=0.05, requests_per_minute=60_000
        )
        async with in_background(mirror_to_notion(bus, settings)):
            await eventually(lambda: is_caught_up(bus, parked=1))
            notion.blocks_left = 1
            await bus.consumers.retry("notion-sync")
            await eventually(lambda: len(notion.rows()) == 2)
            await bus.profile.delete("work:a")
            await eventually(lambda: [row["Key"] for row in notion.rows()] == ["work:b"])
