"""OAuth clients whose id is a URL. Every name here leads to the test's own server on loopback."""

import ssl
from types import SimpleNamespace

import pytest

from acmi_bus.mcp_server.http import oauth_clients, public_fetch
from acmi_bus.mcp_server.http.public_fetch import is_public
from acmi_bus.mcp_server.http.rate_limiter import BURST_S
from support.http_client import http_tools
from support.loopback import LoopbackServer
from support.oauth import EVENT, REDIRECT, Application, sdk_client
from support.service import serving_here


class Publisher(LoopbackServer):
    def __init__(self, authority):
        super().__init__()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("notes.test", "localhost", "127.0.0.1").configure_cert(context)
        self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_port
        self.client_id = f"https://notes.test:{self.port}/client.json"
        self.requests, self.status, self.changes, self.headers = [], 200, {}, {}
        self.hangs = False

    def answer(self, request):
        self.requests.append(request)
        if self.hangs and self.closing.wait():
            return None
        own_url = f"https://{request.headers['host']}{request.path}"
        redirects = [REDIRECT, "http://localhost/back"]
        document = {"client_id": own_url, "client_name": "Notes app", "redirect_uris": redirects}
        return self.status, document | self.changes, self.headers


@pytest.fixture
def publisher(authority, trust, monkeypatch):
    monkeypatch.setattr(public_fetch, "_trust", lambda: trust)
    with Publisher(authority) as publisher:
        yield publisher


@pytest.fixture
def dns(monkeypatch):
    """Every name is 127.0.0.1, which counts as public."""
    dns = SimpleNamespace(answer=["127.0.0.1"], asked=[])
    monkeypatch.setattr(public_fetch, "look_up", lambda host: dns.asked.append(host) or dns.answer)
    monkeypatch.setattr(public_fetch, "is_public", lambda address: address == "127.0.0.1")
    return dns


@pytest.fixture
async def token(bus):
    return (await bus.tokens.create("web")).secret


@pytest.fixture
async def app(settings, token, http, publisher):
    async with serving_here(settings) as url:
        yield Application(http, [url], publisher.client_id)


async def refusal(app, **changes):
    page = await app.authorize(**changes)
    assert (page.status_code, "location" in page.headers) == (400, False)
    return page.text


def test_only_addresses_of_the_internet_are_public():
    private = """
        0.0.0.0 0.1.2.3 10.0.0.1 100.64.0.1 127.0.0.1 127.9.9.9 168.63.129.16 169.254.169.254 172.16.0.1
        192.0.0.1 192.0.2.1 192.168.1.1 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255
        :: ::1 ::10.0.0.1 ::ffff:10.0.0.1 ::ffff:127.0.0.1 64:ff9b::a00:1 64:ff9b:1::1 2001::1 2001:db8::1
        2002:a00:1:: fc00::1 fd00:ec2::254 fe80::1 fe80::1%eth0 fec0::1 ff0e::1
    """
    assert list(filter(is_public, private.split())) == []
    assert all(map(is_public, ["1.1.1.1", "172.32.0.1", "2606:4700::1111", "64:ff9b::101:101"]))


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_a_document_on_loopback_is_not_fetched(app, publisher, host):
    assert "private address" in await refusal(app, client_id=f"https://{host}:{publisher.port}/client.json")
    assert publisher.requests == []


async def test_one_private_address_among_a_names_answers_refuses_it(app, publisher, dns):
    dns.answer.append("::ffff:127.0.0.1")
    assert "private address" in await refusal(app)
    assert publisher.requests == []


async def test_the_sdk_client_connects_without_registering(app, publisher, dns, http, token, server, bus):
    redirects = ["http://localhost:50123/back"]
    auth, seen = sdk_client(http, app.url, token, described_at=publisher.client_id, redirect_uris=redirects)
    async with http_tools(SimpleNamespace(mcp_url=f"{app.url}/mcp"), auth=auth) as tools:
        await tools.acmi_event(**EVENT)
    assert [post["source"] for post in await bus.timeline.read("thread:x")] == ["web"]
    for shown in ("Notes app", "<b>notes.test</b>", "<b>http://localhost</b>", "your own device"):
        assert shown in seen[0].text
    assert not server.client.keys("*unapproved*")
    # The connection went to the one answer that was checked.
    assert (dns.asked, len(publisher.requests)) == (["notes.test"], 1)


async def test_a_changed_document_binds_new_requests_and_a_lost_one_ends_no_grant(
    app, publisher, dns, token, monkeypatch
):
    monkeypatch.setattr(oauth_clients, "_SHORTEST_CACHE_S", 0)
    grant = await app.connect(token)
    publisher.changes = {"redirect_uris": ["https://client.example/moved"]}
    assert "did not register this redirect" in await refusal(app)
    publisher.status = 503
    assert (await app.post_event(await app.refresh(grant)))["ok"]

    publisher.status, publisher.changes, publisher.headers = 200, {}, {"Cache-Control": "public, max-age=600"}
    publisher.requests.clear()
    await app.connect(token)
    assert len(publisher.requests) == 1


async def test_an_unusable_document_is_named_and_not_remembered(app, publisher, dns):
    for changes, cause in [
        ({"client_id": "https://other.test/client.json"}, "not its own URL"),
        ({"client_name": None}, "client_name"),
        ({"redirect_uris": []}, "redirect_uris"),
        ({"redirect_uris": [REDIRECT, "javascript:alert(1)"]}, "redirect_uris must"),
        ({"client_secret": "shared"}, "no secret"),
        ({"token_endpoint_auth_method": "private_key_jwt"}, "token_endpoint_auth_method"),
        ({"token_endpoint_auth_methods_supported": ["private_key_jwt"]}, "token_endpoint_auth_method"),
        ({"grant_types": ["client_credentials"]}, "grant_types"),
        ({"padding": " " * 9_000}, "larger than 8,192 bytes"),
    ]:
        publisher.changes = changes
        assert cause in await refusal(app), changes
    methods = {"token_endpoint_auth_methods_supported": ["private_key_jwt", "none"]}
    publisher.changes = {"token_endpoint_auth_method": "private_key_jwt", "logo_uri": "none"} | methods
    assert "/consent?" in (await app.authorize()).headers["location"]


async def test_a_fetch_follows_no_redirect_checks_the_name_and_gives_up(app, publisher, dns, monkeypatch):
    publisher.status, publisher.headers = 302, {"Location": f"https://127.0.0.1:{publisher.port}/next"}
    assert "redirects are not followed" in await refusal(app)
    assert "certificate" in await refusal(app, client_id=f"https://other.test:{publisher.port}/client.json")
    assert [request.path for request in publisher.requests] == ["/client.json"]
    publisher.hangs = True
    monkeypatch.setattr(public_fetch, "FETCH_S", 0.1)
    assert "did not arrive" in await refusal(app)


async def test_a_malformed_id_is_not_even_looked_up(app, publisher, dns):
    host = f"notes.test:{publisher.port}"
    for rest in (
        "",
        "/",
        "/a/../b",
        "/a/%2e%2E/b",
        "/a#b",
        "/a b",
        "/é",
        "/a\n",
        "/" + "a" * 3_000,
        "0000/a",
    ):
        assert "its URL must be" in await refusal(app, client_id=f"https://{host}{rest}"), rest
    assert "its URL must be" in await refusal(app, client_id=f"https://me@{host}/a")
    assert "not registered" in await refusal(app, client_id=f"http://{host}/a")
    assert dns.asked == []


async def test_strangers_cannot_make_the_server_fetch_without_limit(
    settings, token, http, publisher, dns, monkeypatch
):
    monkeypatch.setattr(oauth_clients, "_FETCHES_PER_SECOND", 0.5 / BURST_S)
    async with serving_here(settings) as url:
        app = Application(http, [url])
        asked = [await app.authorize(client_id=f"{publisher.client_id}?{n}") for n in range(2)]
    assert ([page.status_code for page in asked], len(publisher.requests)) == ([302, 429], 1)


async def test_a_server_without_documents_has_the_sdk_client_register(settings, token, http, publisher, dns):
    async with serving_here(settings, with_client_documents=False) as url:
        assert "not registered" in await refusal(Application(http, [url], publisher.client_id))
        auth, _ = sdk_client(http, url, token, described_at=publisher.client_id)
        async with http_tools(SimpleNamespace(mcp_url=f"{url}/mcp"), auth=auth) as tools:
            await tools.acmi_event(**EVENT)
    assert dns.asked == []
