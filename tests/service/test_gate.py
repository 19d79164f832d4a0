import asyncio

import pytest

from acmi_bus.bus import Forbidden, InvalidArgument
from acmi_bus.mcp_server.http.addresses import Addresses, listening
from acmi_bus.mcp_server.http.rate_limiter import BURST_S
from acmi_bus.mcp_server.window.link import ServerLink, Who, ask
from support.http_client import NEWEST, OLDER, bearer, http_tools, rpc, tool_call, tool_reply
from support.processes import eventually
from support.service import serving

PAGES = ["/", "/metrics", "/console/anything", "/no-such-page", "/healthz/", "/mcp/x", "/%6dcp"]


async def status_of_ping(http, service, token=None, **headers):
    return (await http.post(service.mcp_url, **rpc("ping", token=token, headers=headers))).status_code


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "localhost:8765"}, 200),
        ({"Host": "[::1]:8765"}, 200),
        ({"Origin": "http://localhost:6274"}, 200),
        ({"Authorization": "Bearer"}, 200),
        ({"Host": "rebound.example"}, 421),
        ({"Host": "localhost.rebound.example:8765"}, 421),
        ({"Host": "127.0.0.1.rebound.example"}, 421),
        ({"Origin": "https://elsewhere.example"}, 403),
        ({"Origin": "http://localhost.elsewhere.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"X-Forwarded-For": "203.0.113.9"}, 401),
        ({"Forwarded": "for=203.0.113.9"}, 401),
        ({"Authorization": "Bearer acmi_of_another_store"}, 401),
    ],
    ids=str,
)
async def test_an_open_server_admits_only_this_machine(open_service, http, headers, status):
    assert await status_of_ping(http, open_service, **headers) == status


async def test_pages_have_the_same_host_check(open_service, http):
    assert (await http.get(open_service.url, headers={"Host": "rebound.example"})).status_code == 421


async def test_a_header_names_the_agent_only_where_no_token_does(open_service, service, token_for):
    event, header = {"namespace": "thread", "id": "names", "summary": "hi"}, {"X-Acmi-Agent": "zo%C3%AB"}
    async with http_tools(open_service, headers=header) as tools:
        assert (await tools.acmi_event(**event))["event"]["source"] == "zoë"
    async with http_tools(service, await token_for("coder"), headers=header) as tools:
        assert (await tools.acmi_event(**event))["event"]["source"] == "coder"


async def test_an_agents_host_cannot_use_a_persons_token(service, operator, token_for):
    token, event = await token_for("ada", human=True), {"namespace": "thread", "id": "x", "summary": "hi"}
    link = ServerLink(service.mcp_url, token, None, 30)  # what `setup` gives a host and its hooks
    async with link.client:
        with pytest.raises(Forbidden, match="a person's token"):
            await ask(link, Who(), "acmi_event", **event)
    async with http_tools(service, token) as by_hand:
        await by_hand.acmi_event(**event)
    assert [post["source"] for post in await operator.timeline.read("thread:x")] == ["user:ada"]


async def test_only_the_health_checks_answer_without_a_token(service, http):
    for path in ("/healthz", "/readyz"):
        assert (await http.get(service.url + path)).json() == {"ok": True}
    for path in ["/mcp", "/mcp/", *PAGES]:
        for method in ("GET", "HEAD", "POST", "DELETE", "OPTIONS"):
            response = await http.request(method, service.url + path)
            assert (path, response.status_code) == (path, 401)
            assert response.headers["www-authenticate"].startswith("Bearer ")


async def test_only_the_whole_token_in_its_header_counts(service, operator, http):
    new = await operator.tokens.create("coder")
    assert await status_of_ping(http, service, Authorization=f"bearer  {new.secret}") == 200
    for wrong in (
        new.secret[:-1],
        new.secret + "0",
        new.secret.upper(),
        new.token.id,
        f"acmi_{new.token.id}",
    ):
        assert await status_of_ping(http, service, wrong) == 401
    assert (await http.post(f"{service.mcp_url}?access_token={new.secret}", **rpc("ping"))).status_code == 401
    assert await status_of_ping(http, service, new.secret, Origin="https://elsewhere.example") == 403
    assert new.secret not in service.log


async def test_the_first_token_closes_an_open_server_for_good(server, env, bus, http):
    with serving(env) as service:
        waiting = asyncio.create_task(
            http.post(service.mcp_url, **tool_call("acmi_inbox", {"agentId": "coder", "wait": 50}))
        )
        await eventually(lambda: server.client.pubsub_channels())
        new = await bus.tokens.create("coder", tenant="acme")
        assert await status_of_ping(http, service) == 401
        assert await status_of_ping(http, service, new.secret) == 200
        assert (await waiting).status_code == 401

        # Its tenant has workers for as long as a token names it.
        await eventually(lambda: server.client.keys("acme:acmi-bus:lease:*"))
        await bus.tokens.revoke(new.token.id)
        await eventually(lambda: not server.client.keys("acme:acmi-bus:lease:*"))

        assert await status_of_ping(http, service) == 401
        server.client.flushall()
        assert await status_of_ping(http, service) == 401


async def test_behind_a_proxy_it_is_never_open_and_each_token_has_its_own_rate(env, bus, http):
    public = "https://bus.example.com"
    options = ("--public-url", f"{public}/mcp", "--allow-origin", "https://app.example", "--rate-limit", 1)
    with serving(env, "--no-workers", *options) as service:
        refused = await http.post(service.mcp_url, **rpc("ping", headers={"Host": "bus.example.com"}))
        assert f'resource_metadata="{public}/.well-known/' in refused.headers["www-authenticate"]
        assert await status_of_ping(http, service) == 401
        metadata = await http.get(f"{service.url}/.well-known/oauth-authorization-server")
        assert metadata.json()["issuer"] == public

        busy, calm, bulky = [(await bus.tokens.create(name)).secret for name in ("busy", "calm", "bulky")]
        assert await status_of_ping(http, service, calm, Origin="https://app.example") == 200
        statuses = [await status_of_ping(http, service, busy) for _ in range(BURST_S * 3)]
        assert statuses[:BURST_S] == [200] * BURST_S
        assert 429 in statuses
        assert await status_of_ping(http, service, calm) == 200

        await http.post(service.mcp_url, **rpc("ping", {"padding": " " * 2**21}, token=bulky))
        slowed = await http.post(service.mcp_url, **rpc("ping", token=bulky))
        assert (slowed.status_code, int(slowed.headers["retry-after"]) > 1) == (429, True)


async def test_off_loopback_a_token_is_needed_from_the_start(env, bus, http):
    with serving(env, "--no-workers", "--host", "0.0.0.0") as service:
        assert await status_of_ping(http, service) == 401
        token = (await bus.tokens.create("coder")).secret
        assert await status_of_ping(http, service, token, Host="server:8765") == 200
        unnamed = await http.get(f"{service.url}/authorize", headers={"Host": "server:8765"})
        assert "--public-url" in unnamed.json()["error"]


@pytest.mark.parametrize("url", ["http://bus.example.com", "bus.example.com", "https://bus.example.com/bus"])
def test_a_public_url_that_cannot_work_is_refused(url):
    with listening("localhost", 0) as sockets, pytest.raises(InvalidArgument, match="--public-url"):
        Addresses(sockets, url)


async def test_revocation_ends_open_waits_and_streams_on_every_replica(deployment, operator, http, token_for):
    one, two = deployment.replicas
    token, other = await token_for("coder"), await token_for("coder")
    waits = [
        asyncio.create_task(
            http.post(
                server.mcp_url, **tool_call("acmi_inbox", {"wait": 50}, token=secret, revision=revision)
            )
        )
        for server, secret, revision in ((one, token, OLDER), (two, token, NEWEST), (one, other, OLDER))
    ]
    listen = rpc(
        "subscriptions/listen",
        {"notifications": {"resourceSubscriptions": ["acmi://inbox/coder"]}},
        token=token,
        revision=NEWEST,
    )
    async with (
        http.stream("POST", one.mcp_url, **listen) as listening,
        http.stream("GET", two.mcp_url, headers=bearer(token) | {"Mcp-Session-Id": "s"}) as stream,
    ):
        assert (listening.status_code, stream.status_code) == (200, 200)
        await operator.tokens.revoke(token)
        await listening.aread()
        await stream.aread()
    assert [(await wait).status_code for wait in waits[:2]] == [401, 401]
    assert [await status_of_ping(http, server, token) for server in (one, two)] == [401, 401]
    await operator.timeline.append("thread:x", source="lead", summary="@coder still there?")
    assert tool_reply(await waits[2])["unread"] == 1


async def test_a_token_that_expires_ends_its_wait(service, http, token_for):
    token = await token_for("coder", expires="1s")
    response = await http.post(service.mcp_url, **tool_call("acmi_inbox", {"wait": 50}, token=token))
    assert (response.status_code, "expired" in response.text) == (401, True)
    assert await status_of_ping(http, service, token) == 401


async def test_a_browser_trades_a_token_for_a_cookie_that_only_opens_pages(
    service, operator, http, token_for
):
    token = await token_for("coder")
    form = await http.get(service.url, headers={"Accept": "text/html"})
    assert (form.status_code, 'action="/sign-in"' in form.text) == (401, True)
    assert (await http.post(f"{service.url}/sign-in", data={"token": "acmi_wrong"})).status_code == 401
    foreign = {"Origin": "https://elsewhere.example"}
    assert (
        await http.post(f"{service.url}/sign-in", data={"token": token}, headers=foreign)
    ).status_code == 403

    signed_in = await http.post(f"{service.url}/sign-in", data={"token": f" {token}\n"})
    assert (signed_in.status_code, "HttpOnly" in signed_in.headers["set-cookie"]) == (303, True)
    ((name, cookie),) = http.cookies.items()
    assert token not in cookie
    assert (await http.get(f"{service.url}/metrics")).status_code == 200
    assert (await http.post(f"{service.url}/metrics")).status_code == 403
    assert await status_of_ping(http, service) == 401
    assert await status_of_ping(http, service, cookie) == 401

    await http.post(f"{service.url}/sign-out")
    assert (await http.get(service.url, headers={"Cookie": f"{name}={cookie}"})).status_code == 401

    await http.post(f"{service.url}/sign-in", data={"token": token})
    await operator.tokens.revoke(token)

    async def is_signed_out():
        return (await http.get(service.url)).status_code == 401

    await eventually(is_signed_out)
