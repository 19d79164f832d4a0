from contextlib import ExitStack

from faults.servers import Cluster

from acmi_bus.bus import Bus
from support.loopback import Endpoint
from support.notion_server import TOKEN, NotionServer
from support.processes import environment, eventually, running


async def test_a_worker_needs_no_second_redis_on_a_cluster():
    with ExitStack() as stack, Endpoint() as endpoint, NotionServer() as notion:
        url = Cluster(stack).url
        env = environment(
            ACMI_REDIS_URL=url,
            ACMI_TENANT_ID="red",
            ACMI_NOTION_TOKEN=TOKEN,
            ACMI_NOTION_PARENT_PAGE=notion.parent,
            ACMI_NOTION_API_URL=notion.url,
        )
        async with Bus.connect(url, tenant="red") as bus:

            async def has_logged_the_lapse():
                return any(entry.type == "claim.lapsed" for entry in (await bus.log.read()).entries)

            await bus.as_operator().webhooks.add("ci", endpoint.url, thread="a")
            await bus.timeline.append("thread:a", source="ada", summary="one")
            await bus.claims.acquire("deploy", agent="ada", ttl_s=0.001)
            with running(env, "worker"):
                await eventually(lambda: endpoint.accepted and notion.rows("acmi-bus threads (red)"))
                await eventually(has_logged_the_lapse)
                assert [each["error"] for each in await bus.consumers.list()] == [None, None]
