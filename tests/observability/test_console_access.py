"""The console for everyone: axe on every page, and a tour by keyboard alone in Firefox."""

import anyio.to_thread
import pytest
from playwright.async_api import expect
from selenium import webdriver
from selenium.common import TimeoutException
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait

from support.console import DESKTOP, FAULTS, PHONE, axe_source, small_fleet
from support.programs import required


@pytest.mark.parametrize(("size", "scheme"), [(DESKTOP, "dark"), (PHONE, "light")], ids=["desktop", "phone"])
async def test_axe_finds_nothing_on_any_page_or_in_a_dialog(page, url, bus, size, scheme):
    pages = await small_fleet(bus, bus.as_person().caller.person)
    await page.set_viewport_size(size)
    await page.emulate_media(color_scheme=scheme)
    await page.goto(f"{url}/#/nowhere")
    await page.evaluate(axe_source())
    for address, heading in {"post/0": "This page cannot be shown", **pages}.items():
        await page.goto(f"{url}/#/{address}")
        await expect(page.get_by_role("heading", level=1)).to_have_text(heading)
        assert (address, await page.evaluate(FAULTS)) == (address, [])
    await page.goto(f"{url}/#/work")
    for name in ("Add work", "Free claim"):
        await page.get_by_role("button", name=name).click()
        assert (name, await page.evaluate(FAULTS)) == (name, [])
        await page.keyboard.press("Escape")
    await page.evaluate("document.querySelector('main').append(document.createElement('button'))")
    assert "button-name" in str(await page.evaluate(FAULTS))  # so axe was really looking


class Geckodriver(webdriver.FirefoxService):
    def send_remote_shutdown_command(self):
        """It has none, and Selenium leaves the refusal unclosed."""


class Firefox:
    """The browser as Debian ships it, which Playwright cannot drive."""

    def __init__(self, driver):
        self.driver = driver
        self._wait = WebDriverWait(driver, 30, 0.2)

    def resize(self, size):
        self.driver.browsing_context.set_viewport(self.driver.current_window_handle, viewport=size)

    def type(self, *keys):
        ActionChains(self.driver).send_keys(*keys).perform()

    def shows(self, selector, text):
        script = "return document.querySelector(arguments[0])?.textContent.includes(arguments[1])"
        try:
            self._wait.until(lambda driver: driver.execute_script(script, selector, text))
        except TimeoutException:
            pytest.fail(f"{selector} lacks {text!r}:\n{self.driver.find_element('tag name', 'body').text}")

    def press(self, name):
        """Tab on to the control with this name, and press Enter."""
        self.tab_to(name)
        self.type(Keys.ENTER)

    def tab_to(self, name):
        for _ in range(80):
            self.type(Keys.TAB)
            if self.driver.switch_to.active_element.accessible_name.startswith(name):
                return
        pytest.fail(f"the keyboard does not reach {name}")

    def faults(self):
        return self.driver.execute_script(f"return {FAULTS}")


def tour(firefox, url, token, pages):
    firefox.resize(PHONE)
    firefox.driver.get(f"{url}/#/inbox")
    firefox.driver.find_element("name", "token").send_keys(token, Keys.ENTER)
    firefox.shows("h1", "Inbox")
    firefox.driver.execute_script(axe_source())
    for number, (address, heading) in enumerate(pages.items()):
        firefox.resize(PHONE if number % 2 else DESKTOP)  # each page has both widths in Chromium
        firefox.driver.get(f"{url}/#/{address}")
        firefox.shows("h1", heading)
        assert (address, firefox.faults()) == (address, [])

    firefox.resize(PHONE)
    firefox.type("/", "Migrate", Keys.ENTER)
    firefox.shows("title", "Search: Migrate")
    firefox.shows("main", "Migrate now?")
    firefox.driver.get(f"{url}/#/inbox")
    firefox.shows("h1", "Inbox")
    firefox.shows("title", "(3) Inbox")
    firefox.press("Tonight")
    firefox.shows("title", "(2) Inbox")  # the failed item's question, and the mail
    firefox.press("Reply")
    firefox.type("Thanks", Keys.TAB, Keys.TAB, Keys.ENTER)
    firefox.shows("[role=status]", "Replied.")

    firefox.resize(DESKTOP)
    firefox.type("/", "api", Keys.ENTER)
    firefox.shows("h1", "Make refunds safe")
    firefox.press("Free")
    firefox.press("Free the claim")
    firefox.shows("[role=status]", "Freed work:api")
    firefox.press("Show a refund's progress")
    firefox.shows("h1", "Show a refund's progress")
    firefox.driver.back()
    firefox.shows(".vertex:focus", "Show a refund's progress")


async def test_a_person_runs_the_fleet_from_firefox_by_keyboard(url, bus):
    pages = await small_fleet(bus, "user:ada")
    token = (await bus.tokens.create("ada", human=True)).secret
    options = webdriver.FirefoxOptions()
    options.binary_location, options.enable_bidi = required("firefox"), True
    options.add_argument("--headless")
    for costly in ("fission.autostart", "dom.ipc.processPrelaunch.enabled", "javascript.options.ion"):
        options.set_preference(costly, False)
    service = Geckodriver(required("geckodriver"))

    def run():
        with webdriver.Firefox(options, service) as driver:
            tour(Firefox(driver), url, token, pages)

    await anyio.to_thread.run_sync(run)  # the server runs on this test's own loop
    mail = (await bus.inbox("codex-shop-1").read(order="direct_only")).messages
    assert [each.event["summary"] for each in mail if each.event["source"] == "user:ada"][:2] == [
        "Tonight",
        "Thanks",
    ]
    assert not (await bus.claims.list()).rows
