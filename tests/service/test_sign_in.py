"""The sign-in and consent pages in real Chromium, at a phone's width and by keyboard."""

from dataclasses import replace
from urllib.parse import parse_qsl, urlsplit

import pytest
from playwright.async_api import async_playwright, expect
from starlette.responses import HTMLResponse
from starlette.routing import Route

from acmi_bus.bus import Bus
from support.console import FAULTS, PHONE, axe_source
from support.oauth import Application
from support.processes import eventually
from support.programs import required
from support.redis_server import RedisServer
from support.service import serving_here

expect.set_options(timeout=30_000)

WRITE = """fetch("/", {method: "POST", headers: {"X-Acmi-Key": localStorage.getItem("acmi-bus-key")}})
    .then((reply) => reply.status)"""


async def home(request):
    """Stands for the console."""
    await request.state.bus.log.head()
    form = '<form method="post" action="/sign-out"><button>Sign out</button></form>'
    return HTMLResponse(f"<h1>{request.state.person}</h1>{form}")


ROUTES = [Route("/", home, methods=["GET", "POST"])]


@pytest.fixture(scope="module")
async def browser():
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=required("chromium"))


@pytest.fixture
async def page(browser):
    faults = []
    async with await browser.new_context(viewport=PHONE) as context:
        page = await context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        yield page
    assert not faults


@pytest.fixture
async def url(settings):
    async with serving_here(settings, ROUTES) as url:
        yield url


async def submit(page, token):
    await expect(page.get_by_label("Token")).to_be_focused()
    await page.keyboard.insert_text(token)
    async with page.expect_navigation():
        await page.keyboard.press("Enter")


async def shows(page, heading, problem=None):
    await expect(page.get_by_role("heading")).to_contain_text(heading)
    if problem:
        await expect(page.get_by_role("alert")).to_contain_text(problem)
    assert await page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


async def open_consent(page, http, url, **metadata):
    app, redirect = Application(http, [url]), f"{url}/healthz"
    await app.register(redirect_uris=[redirect], **metadata)
    await page.goto((await app.authorize(redirect_uri=redirect, state='"><b>x')).headers["location"])
    return app, redirect


async def test_a_shared_address_outlasts_a_wrong_token_and_an_ended_session(page, url, bus):
    new, shared = await bus.tokens.create("ada", human=True), f"{url}/#/entity?entity=work%3Acaf%C3%A9"
    await page.goto(shared)
    await shows(page, "Sign in")
    await submit(page, "acmi_wrong")
    await shows(page, "Sign in", "unknown, expired or revoked")
    await submit(page, new.secret)
    await shows(page, "user:ada")
    assert (page.url, await page.evaluate("document.cookie"), await page.evaluate(WRITE)) == (shared, "", 200)

    await bus.tokens.revoke(new.token.id)

    async def has_ended():
        return (await page.reload()).status == 401

    await eventually(has_ended)
    await shows(page, "Sign in", "session has ended")
    await submit(page, (await bus.tokens.create("ada", human=True)).secret)
    await shows(page, "user:ada")
    assert page.url == shared


async def test_two_servers_on_one_host_keep_their_sessions_apart(page, url, settings, bus):
    async with serving_here(settings, ROUTES) as other:
        for server, name in ((url, "ada"), (other, "bo")):
            token = (await bus.tokens.create(name, human=True)).secret
            await page.goto(server)
            await submit(page, token)
            await shows(page, f"user:{name}")
        await page.get_by_role("button", name="Sign out").click()
        await shows(page, "Sign in")
    await page.goto(url)
    await shows(page, "user:ada")


async def test_consent_keeps_the_tick_after_a_wrong_token(page, url, bus, http):
    token, name = (await bus.tokens.create("web")).secret, '<img src=x>"App"' + "W" * 80
    app, redirect = await open_consent(page, http, url, client_name=name)
    await shows(page, "Connect")
    assert name in await page.inner_text("main")
    await expect(page.get_by_label("Token")).to_be_focused()
    for key in ("Tab", "Space", "Shift+Tab"):
        await page.keyboard.press(key)
    await submit(page, "acmi_wrong")
    await shows(page, "Connect", "unknown, expired or revoked")
    await submit(page, token)
    answer = dict(parse_qsl(urlsplit(page.url).query))
    grant = await app.exchange(answer["code"], redirect_uri=redirect)
    assert (answer["state"], grant["scope"]) == ('"><b>x', "read")


@pytest.mark.parametrize("scheme", ["light", "dark"])
async def test_axe_finds_nothing_on_the_forms_or_a_refusal(page, url, bus, http, scheme):
    async def faults():
        await page.evaluate(axe_source())
        return await page.evaluate(FAULTS)

    await page.emulate_media(color_scheme=scheme)
    await page.goto(f"{url}/authorize")
    await shows(page, "refused", "no OAuth")
    assert await faults() == []
    await bus.tokens.create("web")
    await page.goto(url)
    await submit(page, "acmi_wrong")
    await shows(page, "Sign in", "unknown")
    assert await faults() == []
    await open_consent(page, http, url)
    await submit(page, "acmi_wrong")
    await shows(page, "Connect", "unknown")
    assert await faults() == []


async def test_a_full_store_is_named_and_does_not_stop_signing_out(page, url, bus, server, http):
    token, agent = [(await bus.tokens.create("ada", human=human)).secret for human in (True, False)]
    await page.goto(url)
    await submit(page, token)
    (cookie,) = await page.context.cookies()
    consent = await page.context.new_page()
    await open_consent(consent, http, url)
    await consent.get_by_label("Let it only read").check()
    await consent.get_by_label("Token").focus()
    server.client.config_set("maxmemory", 1)
    try:
        await submit(consent, agent)
        await shows(consent, "Connect", "store is full")
        await expect(consent.get_by_label("Let it only read")).to_be_checked()
        await page.reload()
        await page.get_by_role("button", name="Sign out").click()
        await submit(page, token)
        await shows(page, "Sign in", "store is full")
        assert await bus.verifier.grants.find("cookie", cookie["value"]) is None
    finally:
        server.client.config_set("maxmemory", 0)
    await submit(page, token)
    await shows(page, "user:ada")


async def test_pages_recover_from_an_outage_and_a_sign_out_during_it_holds(page, browser, settings, http):
    with RedisServer("--appendonly", "yes", "--appendfsync", "always") as redis:
        settings = replace(settings, redis_url=redis.url)
        async with (
            Bus.connect(settings=settings) as bus,
            serving_here(replace(settings, timeout_s=1), ROUTES) as url,
            await browser.new_context(viewport=PHONE) as elsewhere,
        ):
            token = (await bus.tokens.create("ada", human=True)).secret
            leaving, consent = await elsewhere.new_page(), await elsewhere.new_page()
            for each in (page, leaving):
                await each.goto(f"{url}/#/work")
                await submit(each, token)
            (cookie,) = await elsewhere.cookies()
            await open_consent(consent, http, url)
            await consent.get_by_label("Let it only read").check()
            await consent.get_by_label("Token").focus()

            redis.kill()
            await page.reload()
            await shows(page, "unavailable", "cannot reach its store")
            await submit(consent, "acmi_any")
            await shows(consent, "unavailable")
            await leaving.get_by_role("button", name="Sign out").click()
            await submit(leaving, token)
            await shows(leaving, "Sign in", "cannot reach its store")
            assert await elsewhere.cookies() == []

            redis.start()
            await shows(page, "user:ada")
            assert page.url == f"{url}/#/work"
            await expect(consent.get_by_label("Let it only read")).to_be_checked()

            async def is_revoked():
                return await bus.verifier.grants.find("cookie", cookie["value"]) is None

            await eventually(is_revoked)
