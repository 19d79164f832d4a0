import gc

import anyio
import httpx
import pytest
from playwright.async_api import async_playwright, expect
from prometheus_client.parser import text_string_to_metric_families

from acmi_bus.bus import Bus
from acmi_bus.console.routes import routes as console_routes
from acmi_bus.mcp_server.http.addresses import Addresses, listening
from acmi_bus.mcp_server.http.service import serve_http
from acmi_bus.workers.metrics import routes as metrics_routes
from support.background import in_background
from support.console import DESKTOP
from support.programs import required

expect.set_options(timeout=30_000)


def pytest_itemcollected(item):
    """A server that stops under a live page now and then leaves one Redis connection to the collector."""
    item.add_marker(pytest.mark.filterwarnings("ignore:unclosed (Connection|<StreamWriter):ResourceWarning"))


@pytest.fixture(scope="module", autouse=True)
def collect_garbage():
    """So that such a connection is not blamed on a test in another folder."""
    yield
    gc.collect()


@pytest.fixture
async def url(settings):
    """The real HTTP server, without workers, inside the test's process and on connections of its own."""
    with listening("127.0.0.1", 0) as sockets:
        addresses, ready = Addresses(sockets), anyio.Event()
        async with Bus.connect(settings=settings) as home:
            routes = [*metrics_routes(home), *console_routes()]
            async with in_background(serve_http(home, addresses, routes=routes, on_ready=ready.set)):
                await ready.wait()
                yield addresses.url


@pytest.fixture(scope="session")
async def shared_page():
    """One tab for all, since a new one costs more than most tests."""
    async with async_playwright() as playwright:
        # Without a GPU, and for pages that live a second, these only cost time.
        options = ["--disable-gpu", "--disable-software-rasterizer", "--js-flags=--max-opt=1"]
        browser = await playwright.chromium.launch(executable_path=required("chromium"), args=options)
        yield await browser.new_page()
        await browser.close()


@pytest.fixture
async def page(shared_page, url):
    """It fails its test on a script error, or on anything that the security policy had to refuse."""
    page, faults = shared_page, []
    watchers = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda line: "Failed to load resource" in line.text or faults.append(line.text),
    }
    for event, watcher in watchers.items():
        page.on(event, watcher)
    await page.set_viewport_size(DESKTOP)
    yield page
    for event, watcher in watchers.items():
        page.remove_listener(event, watcher)
    await page.context.set_offline(False)
    await page.context.clear_cookies()
    await page.evaluate("localStorage.clear(), sessionStorage.clear()")
    await page.goto("about:blank")
    assert not faults


@pytest.fixture
async def http():
    async with httpx.AsyncClient(trust_env=False, timeout=60, verify=False) as client:
        yield client


@pytest.fixture
def scrape(http):
    """Samples by name and label values, the tenant's left out: `found["events_total", "key.deleted"]`."""

    async def samples(url, token=None):
        reply = await http.get(
            f"{url}/metrics", headers={"Authorization": f"Bearer {token}"} if token else {}
        )
        assert reply.status_code == 200, reply.text
        found = {}
        for family in text_string_to_metric_families(reply.text):
            for sample in family.samples:
                name = sample.name.removeprefix("acmi_bus_")
                labels = [value for label, value in sorted(sample.labels.items()) if label != "tenant"]
                found[(name, *labels) if labels else name] = sample.value
        return found

    return samples
