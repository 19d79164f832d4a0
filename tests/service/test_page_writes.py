"""Who may write through the pages. The route here stands for any of the console's."""

import getpass

import pytest
from starlette.responses import JSONResponse
from starlette.routing import Route

from support.http_client import bearer
from support.service import serving_here

ORIGINS = ["http://127.0.0.1:1", "http://localhost:{port}", "https://app.example", "null", ""]


async def act(request):
    if request.method == "POST" or "write" in request.query_params:
        await request.state.bus.timeline.append("thread:x", summary="hello")
    return JSONResponse({"person": request.state.person, "may_write": request.state.may_write})


@pytest.fixture
async def url(settings):
    routes = [Route("/act", act, methods=["GET", "POST"])]
    async with serving_here(settings, routes, origins=["https://app.example"]) as url:
        yield url


async def authors(bus):
    return [event["source"] for event in await bus.timeline.read("thread:x")]


async def sign_in(http, url, bus, name, key="", **options):
    token = (await bus.tokens.create(name, **options)).secret
    assert (await http.post(f"{url}/sign-in", data={"token": token, "key": key})).status_code == 303
    return token


async def test_on_an_open_server_the_person_is_the_machines_user(url, http, bus):
    person = f"user:{getpass.getuser().lower()}"
    assert (await http.get(f"{url}/act")).json() == {"person": person, "may_write": True}
    assert (await http.post(f"{url}/act", headers={"Origin": url})).status_code == 200
    as_agent = await http.post(f"{url}/act", headers={"Origin": url, "X-Acmi-Agent": "coder"})
    assert (as_agent.status_code, await authors(bus)) == (403, [person])


@pytest.mark.parametrize("is_open", [True, False])
async def test_only_a_post_from_the_servers_own_origin_writes(url, http, bus, is_open):
    if not is_open:
        await sign_in(http, url, bus, "ada", human=True)
    for origin in ORIGINS:
        headers = {"Origin": origin.format(port=url.rpartition(":")[2])} if origin else {}
        assert (origin, (await http.post(f"{url}/act", headers=headers)).status_code) == (origin, 403)
    assert (await http.get(f"{url}/act?write", headers={"Origin": url})).status_code == 403
    assert (await http.put(f"{url}/act", headers={"Origin": url})).status_code == 405
    assert (await http.post(f"{url}/act", headers={"Origin": url}, content=b" " * 2**22)).status_code == 413
    assert await authors(bus) == []
    assert (await http.post(f"{url}/act", headers={"Origin": url})).status_code == 200


@pytest.mark.parametrize(
    ("options", "person", "cause"),
    [({}, None, "--human"), ({"human": True, "read_only": True}, "user:ada", "read-only")],
)
async def test_an_agents_token_and_a_read_only_one_cannot_write(url, http, bus, options, person, cause):
    token = await sign_in(http, url, bus, "ada", **options)
    for credential in ({}, bearer(token)):
        assert (await http.get(f"{url}/act", headers=credential)).json() == {
            "person": person,
            "may_write": False,
        }
        refused = await http.post(f"{url}/act", headers={"Origin": url} | credential)
        assert (refused.status_code, cause in refused.json()["error"]) == (403, True)
    assert await authors(bus) == []


async def test_a_cookie_that_another_port_has_read_cannot_write_without_the_pages_key(url, http, bus):
    await sign_in(http, url, bus, "ada", key="in-local-storage", human=True)
    for key, status in (("", 403), ("a-guess", 403), ("in-local-storage", 200)):
        assert (
            await http.post(f"{url}/act", headers={"Origin": url, "X-Acmi-Key": key})
        ).status_code == status
    assert await authors(bus) == ["user:ada"]


async def test_another_port_cannot_sign_a_browser_in_or_out(url, http, bus):
    token = await sign_in(http, url, bus, "ada", human=True)
    for path in ("/sign-in", "/sign-out", "/consent"):
        refused = await http.post(url + path, data={"token": token}, headers={"Origin": ORIGINS[0]})
        assert (path, refused.status_code) == (path, 403)
    assert (await http.get(f"{url}/act")).json()["person"] == "user:ada"
