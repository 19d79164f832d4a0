import asyncio
import json
import socket

import pytest

from acmi_bus.mcp_server.http.admission import MAX_HELD_BYTES_PER_TOKEN
from acmi_bus.schemas import limits
from support.http_client import NEWEST, OLDER, bearer, http_tools, plain_http, rpc, tool_call, tool_reply
from support.processes import eventually, run_cli
from support.redis_server import RedisServer
from support.service import serving

EVENT = {"namespace": "thread", "id": "news", "summary": "hello"}
both_eras = pytest.mark.parametrize("revision", [OLDER, NEWEST])


def listeners(redis, tenant=""):
    """How many servers hold a wait of this tenant."""
    return redis.client.pubsub_numsub(f"{tenant and f'{tenant}:'}acmi-bus:wake:0")[0][1]


@both_eras
@pytest.mark.parametrize("path", ["/mcp", "/mcp/"])
async def test_both_paths_answer_without_a_redirect(service, http, token_for, path, revision):
    call = tool_call("acmi_event", EVENT, token=await token_for("coder"), revision=revision)
    assert tool_reply(await http.post(service.url + path, **call))["event"]["source"] == "coder"


async def test_a_batch_is_answered_on_the_revision_that_has_them(service, http, token_for):
    call = tool_call("acmi_event", EVENT, token=await token_for("coder"), revision="2025-03-26")
    call["json"] = [call["json"], 7, call["json"] | {"id": 2}]
    replies = (await http.post(service.mcp_url, **call)).json()
    assert [(reply["id"], "result" in reply) for reply in replies] == [(1, True), (None, False), (2, True)]


@both_eras
async def test_the_short_path_runs_no_call_that_the_sdk_would_refuse(service, http, token_for, revision):
    token, outcomes = await token_for("coder"), set()
    for meta, headers in [
        ({"progressToken": "p", "vendor/trace": [1]}, {}),
        ({"progressToken": []}, {}),
        ({"progressToken": None}, {}),
        ({"io.modelcontextprotocol/clientInfo": {}}, {}),
        ({"io.modelcontextprotocol/clientCapabilities": {"roots": 3}}, {}),
        ({"io.modelcontextprotocol/logLevel": "loud"}, {}),
        ({}, {"Accept": "text/html"}),
    ]:
        call = tool_call("acmi_list", {"namespace": "agent"}, token=token, revision=revision, headers=headers)
        call["json"]["params"].setdefault("_meta", {}).update(meta)
        short = await http.post(service.mcp_url, **call)
        call["json"]["params"]["unusual"] = True
        full = await http.post(service.mcp_url, **call)
        assert short.status_code == full.status_code, (meta, headers)
        assert (short.content and short.json()) == (full.content and full.json()), (meta, headers)
        outcomes.add("result" in short.text)
    assert outcomes == {True, False}


async def test_a_header_that_contradicts_the_body_is_refused(service, operator, http, token_for):
    headers, token = {"Mcp-Name": "acmi_get"}, await token_for("coder")
    call = tool_call("acmi_event", EVENT, token=token, revision=NEWEST, headers=headers)
    assert (await http.post(service.mcp_url, **call)).status_code == 400
    assert await operator.log.head() == 0


@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_the_sdk_client_reads_its_own_write(service, token_for, mode):
    async with http_tools(service, await token_for("coder"), mode=mode) as tools:
        await tools.acmi_signal(namespace="agent", id="coder", signals={"focus": "登录 🙂", "none": None})
        read = await tools.acmi_get(namespace="agent", id="coder")
        assert read["signals"] == {"focus": "登录 🙂", "none": None}
        assert (tools.client.protocol_version == NEWEST) == (mode == "auto")


async def test_replicas_need_no_sticky_routing(service, replica, http, token_for):
    token = await token_for("coder")
    hello = {"protocolVersion": OLDER, "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    greeted = await http.post(service.mcp_url, **rpc("initialize", hello, token=token))
    session = {"Mcp-Session-Id": greeted.headers["mcp-session-id"]}

    async def call(server, name, arguments):
        return tool_reply(
            await http.post(server.mcp_url, **tool_call(name, arguments, token=token, headers=session))
        )

    key = (await call(replica, "acmi_event", EVENT))["key"]
    assert (await call(service, "acmi_delete", {"key": key}))["exists"]
    assert (await call(replica, "acmi_delete", {"key": key, "confirm": key}))["deleted"]


@both_eras
async def test_a_wait_on_one_replica_is_woken_through_another(
    deployment, operator, http, token_for, revision
):
    one, two = deployment.replicas
    call = tool_call("acmi_inbox", {"wait": 50}, token=await token_for("reviewer"), revision=revision)
    waiting = asyncio.create_task(http.post(one.mcp_url, **call))
    await eventually(lambda: listeners(deployment.redis, operator.settings.tenant))
    post = tool_call("acmi_event", EVENT | {"summary": "@reviewer ready"}, token=await token_for("coder"))
    tool_reply(await http.post(two.mcp_url, **post))
    assert [message["summary"] for message in tool_reply(await waiting)["messages"]] == ["@reviewer ready"]


@both_eras
async def test_a_client_that_left_is_not_granted_the_claim_it_waited_for(
    deployment, service, operator, http, token_for, revision
):
    held, token = await operator.claims.acquire("deploy", agent="boss"), await token_for("gone")
    acquire = {"action": "acquire", "resource": "deploy", "wait": 50}
    async with plain_http() as leaving:
        waiting = asyncio.create_task(
            leaving.post(service.mcp_url, **tool_call("acmi_claim", acquire, token=token, revision=revision))
        )
        await eventually(lambda: listeners(deployment.redis, operator.settings.tenant))
        waiting.cancel()
        await asyncio.wait([waiting])
    listing = tool_call("acmi_claim", {"action": "list"}, token=token)
    await http.post(
        service.mcp_url, **listing
    )  # by its reply, the server has seen the other connection close
    await operator.claims.release(fence=held.fence)
    for _ in range(3):
        assert tool_reply(await http.post(service.mcp_url, **listing))["claims"] == []


async def test_a_cancellation_ends_a_wait(deployment, service, operator, http, token_for):
    token, session = await token_for("reviewer"), {"Mcp-Session-Id": "one"}
    waiting = asyncio.create_task(
        http.post(service.mcp_url, **tool_call("acmi_inbox", {"wait": 50}, token=token, headers=session))
    )
    await eventually(lambda: listeners(deployment.redis, operator.settings.tenant))
    notice = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}
    assert (await http.post(service.mcp_url, json=notice, headers=bearer(token) | session)).status_code == 202
    assert "cancelled" in tool_reply(await waiting)["error"]


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b"", -32700),
        (b"{", -32700),
        (b"\xff\xfe\x00", -32700),
        (b"[" * 100_000, -32700),
        (b"[]", -32600),
        (b"7", -32600),
    ],
    ids=["empty", "cut", "binary", "deep", "batch", "number"],
)
async def test_a_body_that_is_no_message_is_refused(open_service, http, body, code):
    response = await http.post(
        open_service.mcp_url, content=body, headers={"Content-Type": "application/json"}
    )
    assert (response.status_code, response.json()["error"]["code"], response.json()["id"]) == (
        400,
        code,
        None,
    )


@pytest.mark.parametrize(
    "change",
    [
        {"method": "\ud800"},
        {"id": "\ud800"},
        {"method": "resources/read", "params": {"uri": "\ud800"}},
        {"method": "resources/subscribe", "params": {"uri": "acmi://inbox/\ud800"}},
    ],
    ids=["method", "id", "read", "subscribe"],
)
async def test_a_lone_surrogate_outside_the_arguments_is_an_error(service, http, token_for, change):
    request = rpc(
        "ping",
        token=await token_for("coder"),
        headers={"Content-Type": "application/json", "Mcp-Session-Id": "s"},
    )
    body = json.dumps(request["json"] | change)
    assert "error" in (await http.post(service.mcp_url, content=body, headers=request["headers"])).json()


async def test_a_lone_surrogate_in_an_argument_is_named(service, http, token_for):
    call = tool_call("acmi_event", EVENT | {"summary": "\ud800"}, token=await token_for("coder"))
    headers = call["headers"] | {"Content-Type": "application/json"}
    reply = tool_reply(await http.post(service.mcp_url, content=json.dumps(call["json"]), headers=headers))
    assert (reply["code"], "surrogate" in reply["error"]) == ("invalid_argument", True)


async def test_other_methods_and_types_are_refused(open_service, http):
    assert (await http.get(open_service.mcp_url)).status_code == 405
    assert (await http.delete(open_service.mcp_url, headers={"Mcp-Session-Id": "s"})).status_code == 405
    assert (await http.put(open_service.mcp_url)).status_code == 405
    assert (await http.post(open_service.mcp_url, data={"a": "b"})).status_code == 415
    unknown = await http.post(open_service.mcp_url, **rpc("tools/list", revision="1999-01-01"))
    assert unknown.status_code == 400


async def test_a_request_is_limited_in_size_whether_or_not_it_says_its_length(open_service, http):
    async def chunks():
        for _ in range(limits.REQUEST_BYTES // limits.MIB + 1):
            yield b" " * limits.MIB

    headers = {"Content-Type": "application/json"}
    for content in (b" " * (limits.REQUEST_BYTES + 1), chunks()):
        response = await http.post(open_service.mcp_url, content=content, headers=headers)
        assert (response.status_code, response.json()["error"]["data"]) == (413, {"code": "too_large"})
    largest = json.dumps(rpc("ping")["json"]).ljust(limits.REQUEST_BYTES)
    assert (await http.post(open_service.mcp_url, content=largest, headers=headers)).status_code == 200


async def test_one_token_cannot_fill_the_servers_memory_with_requests_that_stay_open(
    service, http, token_for
):
    token, other = await token_for("bulky"), await token_for("calm")
    call = tool_call("acmi_inbox", {"wait": 50}, token=token, headers={"Content-Type": "application/json"})
    largest = json.dumps(call["json"]).encode().ljust(limits.REQUEST_BYTES)
    async with plain_http() as leaving:
        waits = [
            asyncio.create_task(leaving.post(service.mcp_url, content=largest, headers=call["headers"]))
            for _ in range(MAX_HELD_BYTES_PER_TOKEN // limits.REQUEST_BYTES + 1)
        ]
        refused = await next(asyncio.as_completed(waits))
        assert (refused.status_code, "large requests" in refused.text) == (429, True)
        assert (await http.post(service.mcp_url, **rpc("ping", token=other))).status_code == 200
        for wait in waits:
            wait.cancel()
        await asyncio.wait(waits)

    async def is_served():
        return (await http.post(service.mcp_url, **rpc("ping", token=token))).status_code == 200

    await eventually(is_served)


@pytest.mark.parametrize("ending", ["close", "keep-alive"])
def test_a_head_that_has_no_body_after_it_is_sent(open_service, ending):
    body = json.dumps(rpc("ping")["json"]).encode()
    fields = f"HTTP/1.1\r\nHost: localhost\r\nConnection: {ending}\r\n"
    address = ("127.0.0.1", int(open_service.url.rpartition(":")[2]))
    with socket.create_connection(address, 30) as connection:
        connection.sendall(f"HEAD /healthz {fields}\r\n".encode())
        assert connection.recv(4096).startswith(b"HTTP/1.1 200")
    with socket.create_connection(address, 30) as connection:
        about = f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\nExpect: 100-continue\r\n"
        connection.sendall(f"POST /mcp {fields}{about}\r\n".encode())
        assert connection.recv(4096).startswith(b"HTTP/1.1 100")
        connection.sendall(body)
        assert connection.recv(4096).startswith(b"HTTP/1.1 200")


def test_headers_that_never_end_are_refused(open_service):
    with socket.create_connection(("127.0.0.1", int(open_service.url.rpartition(":")[2])), 30) as connection:
        start = b"GET /healthz HTTP/1.1\r\nX-Long: "
        connection.sendall(start.ljust(65_537, b"a"))
        assert b"400 Bad Request" in connection.recv(1024)


async def test_a_stop_answers_waits_and_finishes_writes(server, env, http, bus):
    with serving(env) as service:
        waits = [
            asyncio.create_task(
                http.post(
                    service.mcp_url, **tool_call("acmi_inbox", {"agentId": "a", "wait": 50}, revision=each)
                )
            )
            for each in (OLDER, NEWEST)
        ]
        call = tool_call("acmi_event", EVENT | {"source": "b"}, headers={"Content-Type": "application/json"})
        started, may_finish = asyncio.Event(), asyncio.Event()

        async def slow_body():
            yield b" "
            started.set()
            await may_finish.wait()
            yield json.dumps(call["json"]).encode()

        writing = asyncio.create_task(
            http.post(service.mcp_url, content=slow_body(), headers=call["headers"])
        )
        await started.wait()
        async with http.stream("GET", service.mcp_url, headers={"Mcp-Session-Id": "s"}) as stream:
            await eventually(lambda: listeners(server))
            service.process.terminate()
            assert (await stream.aread()).startswith(b": listening")
        for wait in waits:
            reply = tool_reply(await wait)
            assert (reply["code"], "stopping" in reply["error"]) == ("unavailable", True)
        may_finish.set()
        assert tool_reply(await writing)["ok"]
        assert await asyncio.to_thread(service.process.wait, 30) == 0
        assert "ERROR" not in service.log
    assert server.client.zcard("acmi:thread:news:timeline") == 1
    assert not server.client.keys("acmi-bus:lease:*")


async def test_without_redis_it_is_alive_but_not_ready_and_then_recovers(env, http):
    with (
        RedisServer() as redis,
        serving(env | {"ACMI_REDIS_URL": redis.url, "ACMI_TIMEOUT_MS": "500"}) as service,
    ):
        call = tool_call("acmi_list", {"namespace": "agent"})

        async def works():
            return tool_reply(await http.post(service.mcp_url, **call))["ok"]

        await eventually(works)
        redis.kill()
        health, ready, called = await asyncio.gather(
            http.get(f"{service.url}/healthz"),
            http.get(f"{service.url}/readyz"),
            http.post(service.mcp_url, **call),
        )
        assert (health.status_code, ready.status_code, tool_reply(called)["code"]) == (
            200,
            503,
            "unavailable",
        )
        assert str(redis.port) not in ready.text + called.text
        redis.start()
        await eventually(works)
        assert (await http.get(f"{service.url}/readyz")).status_code == 200


def test_a_port_in_use_is_named(env, open_service):
    port = open_service.url.rpartition(":")[2]
    assert f"cannot listen on 127.0.0.1:{port}" in run_cli(env, "serve", "--port", port, status=1).stderr


@both_eras
async def test_a_client_asks_for_brief_replies_with_a_header(service, http, token_for, operator, revision):
    token = await token_for("coder")

    async def post(replies):
        call = tool_call(
            "acmi_event", EVENT, token=token, revision=revision, headers={"X-Acmi-Replies": replies}
        )
        return await http.post(service.mcp_url, **call)

    assert tool_reply(await post("brief")).keys() == {"ok", "event"}
    assert "position" in tool_reply(await post("full"))
    assert "X-Acmi-Replies" in (await post("short")).text
    assert await operator.timeline.size("thread:news") == 2
