import asyncio
import json
from contextlib import aclosing

import pytest
from mcp.shared.exceptions import MCPError

from acmi_bus.mcp_server import watching
from acmi_bus.mcp_server.watching import MAX_RESOURCES
from support.http_client import bearer, http_tools, rpc

ENTITY, INBOX = "acmi://entity/work/login", "acmi://inbox/coder"
SESSION = {"Mcp-Session-Id": "one"}


async def updated_uris(stream):
    async with aclosing(stream.aiter_lines()) as lines:
        async for line in lines:
            if line.startswith("data:"):
                yield json.loads(line[5:])["params"]["uri"]


async def test_a_listener_hears_of_its_own_tenants_changes_only(service, operator, token_for):
    stranger = await token_for("lead", tenant=f"{operator.settings.tenant}-other")
    async with (
        http_tools(service, await token_for("coder")) as tools,
        http_tools(service, stranger) as elsewhere,
        tools.client.listen(resource_subscriptions=[ENTITY, INBOX, "acmi://playbook"]) as updates,
    ):
        assert updates.honored.resource_subscriptions == [ENTITY, INBOX]
        await elsewhere.acmi_work_signal(id="login", signals={"status": "done"})
        await operator.signals.update("work:unrelated", {"status": "done"})
        await operator.timeline.append("thread:x", source="lead", summary="@coder hello")
        assert (await anext(updates)).uri == INBOX
        await operator.signals.update("work:login", {"status": "open"})
        assert (await anext(updates)).uri == ENTITY
        read = await tools.client.read_resource(ENTITY)
        assert json.loads(read.contents[0].text)["signals"] == {"status": "open"}


async def test_an_inbox_reports_threads_joined_later_and_mail_behind_a_backlog(service, operator, token_for):
    await asyncio.gather(
        *(operator.timeline.append("thread:x", source="lead", summary="@coder old") for _ in range(150))
    )
    async with (
        http_tools(service, await token_for("coder")) as tools,
        tools.client.listen(resource_subscriptions=[INBOX]) as updates,
    ):
        await tools.acmi_active(threadKey="later")
        for _ in range(2):
            await operator.timeline.append("thread:later", source="lead", summary="news")
            assert (await anext(updates)).uri == INBOX


async def test_an_inbox_is_heard_again_after_the_log_was_lost(bus, server):
    for _ in range(3):
        await bus.timeline.append("thread:t", source="a", summary="earlier")
    before = (await watching._inbox(bus, None, "b")).state
    server.client.flushall()
    await bus.timeline.append("thread:t", source="a", summary="@b at a position that was used before")
    assert (await watching._inbox(bus, before, "b")).state != before


async def test_nobody_listens_to_anothers_inbox_or_to_too_much(service, http, token_for):
    token = await token_for("other")
    many = [f"acmi://entity/work/{number}" for number in range(MAX_RESOURCES + 1)]
    async with http_tools(service, token) as tools:
        for uris, reason in (([INBOX], "belongs to 'other'"), (many, "at most")):
            with pytest.raises(MCPError, match=reason):
                async with tools.client.listen(resource_subscriptions=uris):
                    pass
    refused = await http.post(
        service.mcp_url, **rpc("resources/subscribe", {"uri": INBOX}, token=token, headers=SESSION)
    )
    assert refused.json()["error"]["data"] == {"code": "forbidden"}


async def test_an_older_client_subscribes_on_one_replica_and_listens_on_another(
    service, replica, operator, http, token_for
):
    token = await token_for("coder")

    async def ask(method, uri):
        response = await http.post(service.mcp_url, **rpc(method, {"uri": uri}, token=token, headers=SESSION))
        assert response.json()["result"] == {}

    await ask("resources/subscribe", ENTITY)
    await operator.signals.update("work:login", {"status": "changed before the stream opened"})
    async with (
        http.stream("GET", replica.mcp_url, headers=bearer(token) | SESSION) as stream,
        aclosing(updated_uris(stream)) as uris,
    ):
        assert await anext(uris) == ENTITY
        await ask("resources/unsubscribe", ENTITY)
        await ask("resources/subscribe", INBOX)
        await operator.timeline.append("thread:x", source="lead", summary="@coder one")
        assert await anext(uris) == INBOX
        await operator.signals.update("work:login", {"status": "nobody listens"})
        await operator.timeline.append("thread:x", source="lead", summary="@coder two")
        assert await anext(uris) == INBOX


async def test_a_session_id_gives_another_token_nothing(service, operator, http, token_for):
    coder, other = await token_for("coder"), await token_for("other")
    for token, uri in ((coder, ENTITY), (other, "acmi://inbox/other")):
        await http.post(
            service.mcp_url, **rpc("resources/subscribe", {"uri": uri}, token=token, headers=SESSION)
        )
    await operator.signals.update("work:login", {"status": "open"})
    async with (
        http.stream("GET", service.mcp_url, headers=bearer(other) | SESSION) as stream,
        aclosing(updated_uris(stream)) as uris,
    ):
        for _ in range(2):
            await operator.timeline.append("thread:x", source="lead", summary="@other hello")
            assert await anext(uris) == "acmi://inbox/other"
