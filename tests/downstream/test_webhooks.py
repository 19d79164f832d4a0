import asyncio
import json
import ssl
import subprocess
from functools import partial

import anyio
import pytest
import standardwebhooks

from acmi_bus.bus import Bus, Caller, Conflict, Forbidden, InvalidArgument, TooLarge
from acmi_bus.bus.consumers import progress
from acmi_bus.workers import webhooks as sender
from acmi_bus.workers.outbound import http_client
from acmi_bus.workers.runner import run_webhooks
from support.background import in_background
from support.loopback import Endpoint
from support.processes import cli_json, eventually, run_cli, running


@pytest.fixture
def endpoint():
    with Endpoint() as endpoint:
        yield endpoint


@pytest.fixture
def add(bus):
    return partial(bus.as_operator().webhooks.add, backoff_s=0.001)


def sending(bus):
    return in_background(run_webhooks(bus))


async def post(bus, *summaries, entity="thread:a", source="writer"):
    for summary in summaries:
        await bus.timeline.append(entity, source=source, summary=summary)


async def shows(bus, **expected):
    return expected.items() <= (await bus.consumers.list())[0].items()


async def is_held_up_by(bus, reason):
    return reason in str((await bus.consumers.list())[0]["error"])


async def test_a_threads_events_arrive_signed_and_in_order(bus, add, endpoint):
    await post(bus, "too early")
    async with sending(bus):
        webhook = await add("ci", f"{endpoint.url}/hook?key=1", thread="a")
        await post(bus, "elsewhere", entity="thread:b")
        await post(bus, *(summaries := [f"№ {n} 🚀" for n in range(50)]))
        await eventually(lambda: len(endpoint.accepted) >= 50)
        await post(bus, "elsewhere", entity="thread:b")
        await eventually(lambda: shows(bus, name="webhook:ci", lag=0))
    assert endpoint.accepted == summaries
    first = endpoint.requests[0]
    payload = standardwebhooks.Webhook(webhook.secret).verify(first.body, first.headers)
    assert (first.path, payload["type"]) == ("/hook?key=1", "timeline.appended")
    assert (payload["data"]["entity"], payload["data"]["position"]) == ("thread:a", 3)
    assert len({request.headers["webhook-id"] for request in endpoint.requests}) == 50


async def test_an_inbox_webhook_is_independent_of_the_agents_acks(bus, add, endpoint):
    await bus.subscriptions.add("bob", "a")
    await add("bob", endpoint.url, inbox="bob")
    await post(bus, "broadcast")
    await post(bus, "his own", source="bob")
    await post(bus, "not followed", entity="thread:b")
    await bus.inbox("bob").ack("all")
    async with sending(bus):
        await eventually(lambda: endpoint.accepted)
        await post(bus, "@bob look", entity="thread:b")
        await bus.subscriptions.add("bob", "c")
        await eventually(lambda: len(endpoint.accepted) == 2)
        await post(bus, "newly followed", entity="thread:c")
        await eventually(lambda: len(endpoint.accepted) == 3)
    assert endpoint.accepted == ["broadcast", "@bob look", "newly followed"]
    assert [json.loads(each.body)["data"]["direct"] for each in endpoint.requests] == [False, True, False]
    assert await bus.inbox("bob").unread() == 2


async def test_a_retry_keeps_its_id_and_its_place(bus, add, endpoint):
    replies = [(500, {}, {}), None, (429, {}, {"retry-after": "soon"})]
    endpoint.reply = lambda _: replies.pop(0) if replies else (200, {}, {})
    await add("ci", endpoint.url, thread="a")
    await post(bus, "one", "two")
    async with sending(bus):
        await eventually(lambda: endpoint.accepted == ["one", "two"])
    assert len({request.headers["webhook-id"] for request in endpoint.requests[:4]}) == 1


async def test_a_redirect_is_not_followed_and_is_parked_at_last(bus, add, endpoint):
    with Endpoint() as elsewhere:
        endpoint.reply = lambda summary: (307 if summary == "one" else 200, {}, {"location": elsewhere.url})
        await add("ci", endpoint.url, thread="a", attempts=3)
        await post(bus, "one", "two")
        async with sending(bus):
            await eventually(lambda: endpoint.accepted == ["two"])
            (parked,) = await bus.consumers.parked("webhook:ci")
            assert (parked["attempts"], parked["error"]) == (3, "HTTP 307 (redirects are not followed)")
            endpoint.reply = lambda _: (200, {}, {})
            await bus.consumers.retry("webhook:ci")
            await eventually(lambda: shows(bus, parked=0))
        assert (endpoint.accepted, elsewhere.requests) == (["two", "one"], [])


async def test_retry_after_is_honoured_until_the_operator_says_otherwise(bus, add, endpoint, server):
    endpoint.reply = lambda _: (503, {}, {"retry-after": 900})
    await add("ci", endpoint.url, thread="a")
    await post(bus, "one")
    async with sending(bus):
        await eventually(lambda: shows(bus, lag=1, error="HTTP 503"))
        *_, retry_at_s = json.loads(server.client.hget("acmi-bus:consumers", "webhook:ci"))["failure"]
        assert retry_at_s > server.client.time()[0] + 800
        endpoint.reply = lambda _: (200, {}, {})
        await bus.consumers.retry("webhook:ci")
        await eventually(lambda: shows(bus, lag=0, error=None))
    assert len(endpoint.requests) == 2


async def test_an_endpoint_that_is_gone_is_disabled_and_loses_nothing(bus, add, endpoint, env):
    endpoint.reply = lambda _: (410, {}, {})
    await add("ci", endpoint.url, thread="a", attempts=1)
    await post(bus, "one")
    async with sending(bus):
        await eventually(lambda: shows(bus, disabled=True))
    await post(bus, "two")
    async with sending(bus):
        await eventually(lambda: shows(bus, disabled=True, running=True, lag=2, parked=0))
        for command in ("webhook", "consumer"):
            table = (await anyio.to_thread.run_sync(run_cli, env, command, "list")).stdout
            assert "disabled; the endpoint answered HTTP 410; `acmi-bus webhook retry ci`" in table
        assert len(endpoint.requests) == 1
        endpoint.reply = lambda _: (200, {}, {})
        run_cli(env, "webhook", "retry", "ci")
        await eventually(lambda: shows(bus, disabled=False, lag=0, error=None))
    assert endpoint.accepted == ["one", "two"]


async def test_a_410_to_a_parked_event_disables_it_too(bus, add, endpoint):
    endpoint.reply = lambda _: (500, {}, {})
    await add("ci", endpoint.url, thread="a", attempts=1)
    await post(bus, "one", "two")
    async with sending(bus):
        await eventually(lambda: shows(bus, parked=2))
        endpoint.reply = lambda _: (410, {}, {})
        await bus.consumers.retry("webhook:ci")
        await eventually(lambda: shows(bus, disabled=True, parked=2))
        endpoint.reply = lambda _: (200, {}, {})
        await bus.consumers.retry("webhook:ci")
        await eventually(lambda: shows(bus, disabled=False, parked=0))
    assert (endpoint.accepted, len(endpoint.requests)) == (["one", "two"], 5)


async def test_a_worker_follows_removals_additions_and_rotations(bus, add, endpoint, server):
    webhooks = bus.as_operator().webhooks
    await add("ci", f"{endpoint.url}/old", thread="a")
    async with sending(bus):
        await eventually(lambda: shows(bus, running=True))
        await webhooks.remove("ci")
        await add("ci", f"{endpoint.url}/new", thread="b")
        await post(bus, "not followed")
        await post(bus, "one", entity="thread:b")
        await eventually(lambda: endpoint.accepted and shows(bus, lag=0))
        rotated = await webhooks.rotate("ci")
        await post(bus, "two", entity="thread:b")
        await eventually(lambda: endpoint.accepted == ["one", "two"])
        await webhooks.remove("ci")
        await eventually(lambda: not server.client.keys("acmi-bus:lease:consumer:*"))
        assert await bus.consumers.list() == []
    assert [request.path for request in endpoint.requests] == ["/new", "/new"]
    standardwebhooks.Webhook(rotated.secret).verify(endpoint.requests[1].body, endpoint.requests[1].headers)


async def test_events_of_other_threads_cost_a_webhook_nothing(bus, add, endpoint, monkeypatch):
    loads, load = [], progress.Progress.load
    monkeypatch.setattr(progress.Progress, "load", lambda self: loads.append(self.name) or load(self))
    await add("quiet", endpoint.url, thread="b")
    await add("busy", endpoint.url, thread="a")
    async with sending(bus):
        for count in range(1, 41):
            await post(bus, "news")
            await eventually(lambda count=count: len(endpoint.accepted) == count)
    assert loads.count("webhook:quiet") < 15 < 40 <= loads.count("webhook:busy")


async def test_the_limits_hold_when_additions_race(bus, add, endpoint, monkeypatch):
    async def refused(calls, error):
        results = await asyncio.gather(*calls, return_exceptions=True)
        return sum(isinstance(result, error) for result in results)

    assert await refused((add("same", endpoint.url, thread="a") for _ in range(5)), Conflict) == 4
    assert await refused((add(f"w{n}", endpoint.url, thread="a") for n in range(110)), TooLarge) == 11
    assert len(await bus.webhooks.list()) == len(await bus.consumers.list()) == 100
    monkeypatch.setattr(progress, "MAX_CONSUMERS", 103)
    assert await refused((bus.consumers.run(f"c{n}", print, follow=False) for n in range(10)), TooLarge) == 7
    assert len(await bus.consumers.list()) == 103


async def test_endpoints_that_hang_delay_no_other(bus, add, endpoint):
    with Endpoint() as dead:
        dead.reply = lambda _: dead.closing.wait() and None
        for number in range(4):
            await add(f"dead-{number}", dead.url, thread="a")
        await add("live", endpoint.url, thread="a")
        async with sending(bus):
            await post(bus, "one")
            await eventually(lambda: len(dead.requests) == 4)
            await post(bus, "two", "three")
            await eventually(lambda: endpoint.accepted == ["one", "two", "three"])
            assert [each["error"] for each in await bus.consumers.list()] == [None] * 5  # all still hang


async def test_an_endpoint_that_never_answers_fails_in_the_end(bus, add, endpoint, monkeypatch):
    monkeypatch.setattr(sender, "REQUEST_TIMEOUT_S", 0.05)
    endpoint.reply = lambda _: endpoint.closing.wait() and None
    await add("ci", endpoint.url, thread="a", attempts=1)
    await post(bus, "one")
    async with sending(bus):
        (parked,) = await eventually(lambda: bus.consumers.parked("webhook:ci"))
    assert parked["error"].startswith("no answer")


async def test_two_workers_send_each_event_once(bus, add, endpoint, settings):
    await add("ci", endpoint.url, thread="a")
    async with Bus.connect(settings=settings) as other, sending(bus), sending(other):
        for summary in (summaries := [str(n) for n in range(10)]):
            await post(bus, summary)
            await eventually(lambda summary=summary: summary in endpoint.accepted)
    assert endpoint.accepted == summaries


async def test_an_event_deleted_between_attempts_is_not_sent(bus, add, endpoint):
    endpoint.reply = lambda summary: (500 if summary == "secret" else 200, {}, {})
    await add("ci", endpoint.url, thread="a", backoff_s=900)
    await post(bus, "secret")
    async with sending(bus):
        await eventually(lambda: shows(bus, error="HTTP 500"))
        await bus.keys.delete("acmi:thread:a:timeline")
        await post(bus, "anew")
        await bus.consumers.retry("webhook:ci")
        await eventually(lambda: endpoint.accepted == ["anew"])
    assert len(endpoint.requests) == 2


async def test_both_secrets_verify_after_a_rotation(bus, add, endpoint):
    old = await add("ci", endpoint.url, thread="a")
    new = await bus.as_operator().webhooks.rotate("ci")
    await post(bus, "one")
    async with sending(bus):
        (request,) = await eventually(lambda: endpoint.requests)
    for secret in {old.secret, new.secret}:
        standardwebhooks.Webhook(secret).verify(request.body, request.headers)
    assert new.secrets_at(new.old_secret_until) == [new.secret] != [old.secret]


async def test_an_https_endpoint_gets_nothing_until_its_certificate_is_trusted(
    bus, add, monkeypatch, tmp_path
):
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out certificate"
    names = ["-subj", "/CN=endpoint", "-addext", "subjectAltName=IP:127.0.0.1"]
    await anyio.run_process(["openssl", *request.split(), *names], cwd=tmp_path)
    context, endpoint = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), Endpoint()
    context.load_cert_chain(tmp_path / "certificate", tmp_path / "key")
    endpoint._server.socket = context.wrap_socket(endpoint._server.socket, server_side=True)
    await add("ci", endpoint.url.replace("http", "https"), thread="a", backoff_s=900)
    await post(bus, "one")
    with endpoint:
        async with sending(bus):
            await eventually(lambda: is_held_up_by(bus, "CERTIFICATE_VERIFY_FAILED"))
        assert not endpoint.requests
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "certificate"))
        await bus.consumers.retry("webhook:ci")
        async with sending(bus):
            await eventually(lambda: endpoint.accepted == ["one"])


@pytest.mark.parametrize(
    ("name", "value"), [("SSL_CERT_FILE", "absent.pem"), ("HTTPS_PROXY", "ftp://me:hunter2@127.0.0.1")]
)
async def test_a_setting_that_stops_the_sender_is_named(bus, add, endpoint, monkeypatch, caplog, name, value):
    for other in ("no_proxy", "NO_PROXY", name.lower()):
        monkeypatch.delenv(other, raising=False)
    monkeypatch.setenv(name, value)
    await add("ci", endpoint.url, thread="a")
    await post(bus, "one")
    async with sending(bus):
        await eventually(lambda: is_held_up_by(bus, name))
    assert "hunter2" not in caplog.text + str(await bus.consumers.list())
    monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "*")
    async with sending(bus):
        await eventually(lambda: shows(bus, lag=0, error=None))
    assert endpoint.accepted == ["one"]


async def test_an_endpoints_cookies_are_not_kept(endpoint):
    endpoint.reply = lambda _: (200, {}, {"set-cookie": "visit=1"})
    async with http_client() as client:
        reply = await client.post(endpoint.url, json={"data": {"event": {"summary": "one"}}})
    assert reply.cookies
    assert not client.cookies


async def test_only_an_operator_registers_one_and_no_tool_can(bus, add, endpoint):
    with pytest.raises(Forbidden):
        await bus.as_caller(Caller("a", bound=True)).webhooks.add("ci", endpoint.url, thread="a")
    await add("ci", endpoint.url, thread="a")
    with pytest.raises(Conflict):
        await add("ci", endpoint.url, thread="b")
    with pytest.raises(InvalidArgument, match="webhook remove"):
        await bus.consumers.remove("webhook:ci")
    with pytest.raises(InvalidArgument):  # what acmi_get calls
        await bus.keys.get("acmi-bus:webhooks")


@pytest.mark.parametrize(
    "url", ["", "hook", "ftp://127.0.0.1/a", "http://", "http://127.0.0.1:99999", "http://127.0.0.1/a b"]
)
async def test_a_bad_url_is_refused(bus, add, url):
    with pytest.raises(InvalidArgument, match=r"^url:"):
        await add("ci", url, thread="a")
    assert await bus.consumers.list() == []


async def test_the_command_and_a_real_worker(bus, env, endpoint):
    await post(bus, "from before")
    url = endpoint.url.replace("//", "//ci:hunter2@") + "/private-path"
    secret = run_cli(env, "webhook", "add", "ci", url, "--thread", "a", "--from", "beginning").stdout.strip()
    with running(env | {"ACMI_LOG_LEVEL": "debug"}, "worker", stderr=subprocess.PIPE, text=True) as worker:
        await eventually(lambda: shows(bus, lag=0))
        worker.terminate()
        log = worker.communicate()[1]
    assert worker.returncode == 0
    (request,) = endpoint.requests
    standardwebhooks.Webhook(secret).verify(request.body, request.headers)
    assert request.headers["authorization"].startswith("Basic ")
    table = run_cli(env, "webhook", "list").stdout
    assert endpoint.url in table
    shown = log + table + str(cli_json(env, "webhook"))
    assert not any(private in shown for private in (secret, "hunter2", "private-path"))
    run_cli(env, "webhook", "remove", "ci")
    assert await bus.consumers.list() == await bus.webhooks.list() == []
