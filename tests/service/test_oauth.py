import asyncio

import pytest

from acmi_bus.bus.access import vault
from acmi_bus.bus.access.grants import LIFETIME_S, REFRESH_GRACE_S
from support.http_client import bearer, http_tools
from support.oauth import EVENT, Application, query_of, sdk_client
from support.processes import eventually


@pytest.fixture
async def app(deployment, http):
    application = Application(http, [replica.url for replica in deployment.replicas])
    await application.register()
    return application


@pytest.mark.parametrize("authentication", [None, "none", "client_secret_basic"])
async def test_the_sdk_client_connects_by_url_and_refreshes(
    service, operator, http, token_for, authentication
):
    token = await token_for("web")
    auth, seen = sdk_client(http, service.url, token, token_endpoint_auth_method=authentication)
    storage = auth.context.storage
    async with http_tools(service, auth=auth) as tools:
        await tools.acmi_event(**EVENT)
        first = storage.tokens
        auth.context.token_expiry_time = 1
        await tools.acmi_event(**EVENT)
        await tools.refused("acmi_event", "forbidden", **EVENT, source="someone-else")
    assert ["Notes app" in page.text for page in seen] == [True]
    assert first.access_token != storage.tokens.access_token
    assert first.refresh_token != storage.tokens.refresh_token
    assert token not in storage.tokens.model_dump_json()
    assert [event["source"] for event in await operator.timeline.read("thread:x")] == ["web", "web"]


async def test_a_replayed_code_is_refused_and_revokes_what_it_gave(app, token_for):
    code = query_of(await app.consent(await token_for("web")))["code"]
    grant = await app.exchange(code)
    assert (await app.post_event(grant))["ok"]
    assert (await app.exchange(code))["error"] == "invalid_grant"
    await eventually(lambda: app.is_locked_out(grant))
    assert (await app.refresh(grant))["error"] == "invalid_grant"


async def test_windows_that_refresh_together_all_stay_connected(app, token_for):
    shared = await app.connect(await token_for("web"))
    for grant in await asyncio.gather(*(app.refresh(shared) for _ in range(3))):
        assert (await app.post_event(grant))["ok"]
        assert (await app.post_event(await app.refresh(grant)))["ok"]


async def test_a_refresh_token_replayed_after_the_grace_revokes_its_successor(app, deployment, token_for):
    first = await app.connect(await token_for("web"))
    second = await app.refresh(first)
    assert (await app.post_event(second))["ok"]
    spent = vault.key(f"refresh:{vault.digest(first['refresh_token'])}:spent")
    assert deployment.redis.client.expire(spent, LIFETIME_S["refresh"] - REFRESH_GRACE_S)  # as time would
    assert (await app.refresh(first))["error"] == "invalid_grant"
    await eventually(lambda: app.is_locked_out(second))
    assert (await app.refresh(second))["error"] == "invalid_grant"


async def test_a_wrong_redirect_is_refused_at_every_step(app, token_for):
    token, wrong = await token_for("web"), "https://client.example/callback/../other"
    for refused in (await app.authorize(redirect_uri=wrong), await app.consent(token, redirect_uri=wrong)):
        assert (refused.status_code, "location" in refused.headers) == (400, False)
    code = query_of(await app.consent(token))["code"]
    assert (await app.exchange(code, redirect_uri=wrong))["error"] == "invalid_request"


async def test_a_code_needs_its_verifier_and_its_client(app, token_for):
    code, own_id = query_of(await app.consent(await token_for("web")))["code"], app.client_id
    assert (await app.exchange(code, code_verifier="w" * 50))["error"] == "invalid_grant"
    await app.register()
    assert (await app.exchange(code))["error"] == "invalid_grant"
    assert "access_token" in await app.exchange(code, client_id=own_id)


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"code_challenge": None}, "invalid_request"),
        ({"code_challenge": "short"}, "invalid_request"),
        ({"code_challenge_method": "plain"}, "invalid_request"),
        ({"resource": "https://elsewhere.example/mcp"}, "invalid_target"),
        ({"scope": "admin"}, "invalid_scope"),
        ({"response_type": "token"}, "unsupported_response_type"),
        ({"response_type": None}, "invalid_request"),
    ],
    ids=str,
)
async def test_a_bad_request_never_reaches_the_consent_page(app, changes, error):
    answer = query_of(await app.authorize(**changes))
    assert (answer["error"], answer["state"], answer["iss"]) == (error, "s&t=1", app.servers[0])


async def test_the_metadata_promises_the_issuer_that_every_answer_names(app, service, http, token_for):
    metadata = (await http.get(f"{service.url}/.well-known/oauth-authorization-server")).json()
    assert metadata["authorization_response_iss_parameter_supported"] is True
    assert metadata["client_id_metadata_document_supported"] is True
    app.servers = [service.url]
    for answers in ({}, {"deny": "yes"}):
        assert query_of(await app.consent(await token_for("web"), **answers))["iss"] == metadata["issuer"]


@pytest.mark.parametrize(
    ("registered", "asked", "is_accepted"),
    [
        ("http://127.0.0.1:33418/back", "http://127.0.0.1:50123/back", True),
        ("http://localhost/back", "http://localhost:50123/back", True),
        ("http://[::1]:33418/back?a=1", "http://[::1]/back?a=1", True),
        ("http://127.0.0.1:33418/back", "http://127.0.0.1:50123/other", False),
        ("http://127.0.0.1:33418/back", "http://127.0.0.1:50123/back?to=x", False),
        ("http://127.0.0.1:33418/back", "http://127.0.0.1:50123/back#x", False),
        ("http://127.0.0.1:33418/back", "http://me@127.0.0.1:50123/back", False),
        ("http://127.0.0.1:33418/back", "http://localhost:33418/back", False),
        ("https://client.example/back", "https://client.example:8443/back", False),
    ],
)
async def test_only_a_loopback_redirect_may_change_and_only_its_port(
    app, token_for, registered, asked, is_accepted
):
    await app.register(redirect_uris=[registered])
    if not is_accepted:
        refused = await app.authorize(redirect_uri=asked)
        assert (refused.status_code, "location" in refused.headers) == (400, False)
        return
    allowed = await app.consent(await token_for("web"), {"redirect_uri": asked})
    assert allowed.headers["location"].startswith(asked)
    code = query_of(allowed)["code"]
    assert (await app.exchange(code, redirect_uri=registered))["error"] == "invalid_request"
    assert (await app.post_event(await app.exchange(code, redirect_uri=asked)))["ok"]


async def test_a_persons_token_is_never_lent_to_an_application(app, token_for):
    page = await app.consent(await token_for("ada", human=True))
    assert (page.status_code, "location" in page.headers) == (403, False)
    assert "token create --agent" in page.text


@pytest.mark.parametrize(
    ("uri", "status"),
    [
        ("http://127.0.0.1:33418/callback", 201),
        ("http://[::1]:33418/callback", 201),
        ("cursor://anysphere.cursor-mcp/oauth/callback", 201),
        ("http://client.example/callback", 400),
        ("javascript:alert(1)", 400),
        ("https://client.example/callback#part", 400),
        ("https://trusted.example@client.example/", 400),
        ("https://client.example/" + "a" * 9_000, 400),
    ],
    ids=lambda value: str(value)[:40],
)
async def test_registration_takes_only_safe_redirects(app, uri, status):
    assert (await app.register(redirect_uris=[uri])).status_code == status


async def test_consent_takes_only_a_live_token_of_the_operator(app, operator, token_for):
    grant = await app.connect(await token_for("web"))
    for wrong in ("", "acmi_wrong", grant["access_token"], grant["refresh_token"]):
        page = await app.consent(wrong)
        assert (page.status_code, "location" in page.headers) == (401, False)
    denied = query_of(await app.consent(await token_for("web"), deny="yes"))
    assert (denied["error"], denied["state"], "code" in denied) == ("access_denied", "s&t=1", False)


@pytest.mark.parametrize("narrowed_by", ["token", "scope", "checkbox"])
async def test_a_read_only_grant_stays_so(app, token_for, narrowed_by):
    grant = await app.connect(
        await token_for("web", read_only=narrowed_by == "token"),
        {"scope": "read" if narrowed_by == "scope" else "read write"},
        **{"read_only": "on"} if narrowed_by == "checkbox" else {},
    )
    assert (grant["scope"], (await app.post_event(grant))["code"]) == ("read", "forbidden")
    assert (await app.refresh(grant, scope="read write"))["error"] == "invalid_scope"
    assert (await app.post_event(await app.refresh(grant)))["code"] == "forbidden"


async def test_a_grant_ends_with_its_token(app, operator, token_for):
    token = await token_for("web", expires="10m")
    grant = await app.connect(token)
    assert grant["expires_in"] <= 600
    assert (await app.post_event(grant))["ok"]
    await operator.tokens.revoke(token)
    await eventually(lambda: app.is_locked_out(grant))
    assert (await app.refresh(grant))["error"] == "invalid_grant"


async def test_a_client_revokes_its_grant_but_not_the_token(app, service, http, token_for):
    token = await token_for("web")
    grant = await app.connect(token)
    await http.post(f"{app.url}/revoke", data={"token": grant["refresh_token"], "client_id": app.client_id})
    await eventually(lambda: app.is_locked_out(grant))
    assert (await app.post_event({"access_token": token}))["ok"]


async def test_each_secret_is_good_for_one_purpose(app, service, http, token_for):
    token = await token_for("web")
    grant, code = await app.connect(token), query_of(await app.consent(token))["code"]
    for secret in (code, grant["refresh_token"]):
        assert await app.is_locked_out({"access_token": secret})
    assert (
        await http.get(f"{service.url}/metrics", headers=bearer(grant["access_token"]))
    ).status_code == 401
    assert (await app.refresh({"refresh_token": grant["access_token"]}))["error"] == "invalid_grant"


async def test_an_open_server_offers_no_oauth(open_service, http):
    assert (await http.get(f"{open_service.url}/.well-known/oauth-protected-resource/mcp")).status_code == 404
