"""The console in real Chromium."""

import json
import re

import pytest
from playwright.async_api import async_playwright, expect

from support.programs import required

expect.set_options(timeout=30_000)

MARKUP = "<img src=x onerror=document.title='ran'><b id=made>"


@pytest.fixture(scope="module")
async def browser():
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=required("chromium"))


@pytest.fixture
async def page(browser, url):
    """It fails its test on a script error, a broken policy, or a request to anywhere else."""
    faults = []
    async with await browser.new_context(base_url=url, viewport={"width": 1500, "height": 950}) as context:
        page = await context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Failed to load resource" in line.text or faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        yield page
    assert not faults


def panel(page, title):
    return page.get_by_role("region", name=title, exact=True)


async def test_each_page_of_an_empty_bus_says_so(page):
    await page.goto("/")
    await expect(panel(page, "Live")).to_contain_text("Nothing has been posted yet")
    for tab, text in (
        ("Threads", "No thread has an event yet"),
        ("Work", "Nothing is claimed"),
        ("Fleet", "No agent has written yet"),
        ("Memory", "No memories yet"),
        ("Health", "The log is empty"),
    ):
        await page.get_by_role("navigation").get_by_text(tab).click()
        await expect(page.get_by_role("main")).to_contain_text(text)


async def test_a_thread_follows_posts_and_deletions_without_disturbing_the_reader(page, bus):
    await bus.timeline.append("thread:news", source="coder", summary="first", payload={"id": 2**70})
    await page.goto("/#/threads")
    await page.get_by_text("payload").click()
    await page.get_by_placeholder("Words in this thread").fill("half-typed")
    await bus.timeline.append("thread:news", source="coder", summary="second")
    await bus.timeline.append("thread:other", source="coder", summary="elsewhere")
    await expect(panel(page, "Threads")).to_contain_text("#other")
    await expect(page.locator(".post .prose")).to_have_text(["second", "first"])
    await expect(page.get_by_text(str(2**70))).to_be_visible()
    await expect(page.get_by_placeholder("Words in this thread")).to_be_focused()
    await expect(page.get_by_placeholder("Words in this thread")).to_have_value("half-typed")
    await bus.keys.delete("acmi:thread:news:timeline")
    await expect(page.locator(".post")).to_have_count(0)


async def test_a_long_thread_can_be_paged_and_searched(page, bus):
    await bus.batch(
        *[bus.timeline.append("thread:news", source="a", summary=f"post {n}.") for n in range(53)]
    )
    await page.goto("/#/threads?entity=thread:news")
    await page.get_by_role("link", name="Older").click()
    await expect(page.locator(".post .prose")).to_have_text(["post 2.", "post 1.", "post 0."])
    await page.get_by_placeholder("Words in this thread").fill("52.")
    await page.keyboard.press("Enter")
    await expect(page.locator(".post .prose")).to_have_text(["post 52."])


async def test_a_chain_is_drawn_as_a_tree_from_any_of_its_events(page, bus):
    for name, parent in (("plan", None), ("code", "plan"), ("docs", "plan"), ("test", "code")):
        await bus.timeline.append(
            f"thread:{name}", source="a", summary=name, correlation_id=name, parent_correlation_id=parent
        )
    await page.goto("/")
    await expect(panel(page, "Busiest chain").locator(".prose")).to_have_text(
        ["plan", "code", "test", "docs"]
    )
    await panel(page, "Live").get_by_title("The chain of test").click()
    nodes = panel(page, "Chain plan").locator(".node")
    await expect(nodes.locator(".prose")).to_have_text(["plan", "code", "test", "docs"])
    plan, code, test, docs = [(await node.bounding_box())["x"] for node in await nodes.all()]
    assert plan < code == docs < test
    await expect(page.locator(".node[aria-current] .prose")).to_have_text("test")


async def test_work_moves_across_the_board_with_its_claim(page, bus):
    await bus.work.create("api", {"title": "The API"})
    await bus.work.create("ui", {"title": "The page", "status": "todo"}, depends_on=["api"])
    await page.goto("/#/work")
    await expect(panel(page, "Ready").locator(".title")).to_have_text(["The API"])
    await expect(panel(page, "Blocked")).to_contain_text("waits for api")
    coder = bus.as_agent("coder")
    await coder.claims.acquire("work:api")
    await coder.claims.acquire("path:src/**", project="shop")
    await expect(panel(page, "In progress").locator(".hold .who")).to_have_text("coder")
    await expect(panel(page, "Claims")).to_contain_text("path:src/**")
    await coder.signals.update("work:api", {"status": "Completed"})
    await expect(panel(page, "Done").locator(".title")).to_have_text(["The API"])
    await expect(panel(page, "Ready").locator(".title")).to_have_text(["The page"])


async def test_the_fleet_shows_who_is_alive_and_what_waits_for_a_human(page, bus):
    coder = bus.as_agent("coder")
    await bus.as_agent("reviewer").signals.update("agent:reviewer", {"focus": "the login"})
    await coder.timeline.append("thread:a", kind="handoff", summary="Read it", to=["reviewer"], due="0s")
    await coder.timeline.append("thread:a", kind="hitl-required", summary="Drop it?", correlation_id="q")
    await page.goto("/#/fleet")
    await expect(page.locator(".agent[data-alive]")).to_have_text(
        [re.compile("coder"), re.compile("1 unread.*the login")]
    )
    await expect(panel(page, "Open handoffs")).to_contain_text(re.compile("reviewer.*overdue.*Read it"))
    await expect(panel(page, "Needs a human")).to_contain_text("Drop it?")
    await expect(page).to_have_title("(1) Fleet · acmi-bus")
    await bus.timeline.append(
        "thread:a", source="user:op", kind="hitl-resolved", summary="No", correlation_id="q"
    )
    await expect(panel(page, "Needs a human")).to_contain_text("Nothing waits for you")


async def test_windows_are_open_or_gone_with_what_they_do(page, bus):
    leases = [await bus.in_project("shop").windows.open("codex") for _ in range(23)]
    first, *others = [await bus.as_window(window.name) for window in leases]
    await first.signals.update("agent:codex-shop-1", {"focus": "the cart"})
    await first.claims.acquire("path:src")
    await first.windows.note_edit(["src/cart.py"])
    for window, lease in zip(others, leases[1:], strict=True):
        await window.signals.update(f"agent:{lease.name}", {"focus": "leaving"})
        await window.windows.close(lease.lease)
    await page.goto("/")
    await expect(page.locator(".agent[data-alive]")).to_have_text(
        re.compile("codex-shop-1open.*shopthe cartholds path:srcedits src/cart.py")
    )
    await expect(page.locator(".agent:not([data-alive]) .badge")).to_have_text(["gone"] * 19)


async def test_each_row_shows_its_project_and_the_filter_stays_in_the_address(page, bus):
    for name in ("blog", "shop"):
        window = await bus.as_window((await bus.in_project(name).windows.open("codex")).name)
        await window.work.create(name, {"title": "An item"})
        await window.claims.acquire("path:src")
        await window.memory.store("A lesson")
        for kind in ("handoff", "hitl-required"):
            await window.timeline.append("thread:t", kind=kind, summary="A request")
    await bus.timeline.append("thread:t", source="cron:night", summary="For all")
    chooser = page.get_by_label("Project", exact=True)

    async def every_page_shows(projects):
        for tab, rows, each in (
            ("Threads", [".post"], 2),
            ("Work", [".card", ".claim"], 1),
            ("Fleet", [".agent"], 1),
            ("Memory", [".memory"], 1),
            ("Overview", [".post", ".waiting"], 2),
        ):
            await page.get_by_role("navigation").get_by_text(tab).click()
            for row in rows:
                await expect(page.locator(f"{row} .project")).to_have_count(each * len(projects))
                assert set(await page.locator(f"{row} .project").all_text_contents()) == projects

    await page.goto("/")
    await every_page_shows({"blog", "shop"})
    await chooser.select_option("shop")
    await expect(page).to_have_url(re.compile(r"overview\?project=shop$"))
    await page.reload()
    await every_page_shows({"shop"})
    await expect(chooser).to_have_value("shop")
    await expect(panel(page, "Live")).to_contain_text("For all")
    await expect(page).to_have_title("(2) Overview · acmi-bus")  # a filter hides no call for a person
    await chooser.select_option("")
    await page.locator(".card .project", has_text="blog").click()
    await expect(page.locator(".card .project")).to_have_text(["blog"])


async def test_history_shows_an_entity_as_it_stood(page, bus):
    earlier = await bus.signals.update("work:api", {"status": "open"})
    await bus.signals.update("work:api", {"status": "done"})
    await page.goto("/")
    await expect(panel(page, "Live")).to_be_visible()
    await page.keyboard.type("/work:api\n")
    await expect(panel(page, "Signals")).to_contain_text("done")
    await panel(page, "History").get_by_role("link", name=str(earlier.position), exact=True).click()
    await expect(panel(page, "Signals")).to_contain_text("open")
    await page.get_by_role("link", name="Back to now").click()
    await expect(panel(page, "Signals")).to_contain_text("done")


async def test_searching_memory_finds_it_and_writes_nothing(page, bus):
    await bus.as_agent("coder").memory.store("Refunds need an idempotency key", context="shop")
    await bus.as_agent("coder").memory.store("The replica trails at night")
    head = await bus.log.head()
    await page.goto("/#/memory")
    await expect(page.locator(".memory")).to_have_count(2)
    await page.get_by_placeholder("What has the fleet learned?").fill("refund")
    await page.get_by_role("button", name="Search").click()
    await expect(page.locator(".memory .prose")).to_have_text(["Refunds need an idempotency key"])
    assert await bus.log.head() == head


async def test_health_shows_how_far_a_consumer_is_behind(page, bus):
    await bus.consumers.run("audit", lambda entry: None, follow=False)
    await page.goto("/#/health")
    await bus.batch(*[bus.timeline.append("thread:news", source="a", summary="owed") for _ in range(3)])
    await expect(panel(page, "Consumers").get_by_role("cell")).to_contain_text(["audit", "0", "3"])
    await expect(panel(page, "Events by type")).to_contain_text("timeline.appended3")


async def test_what_agents_write_stays_text_on_every_page(page, bus):
    agent, thread, work = bus.as_agent(MARKUP).in_project(MARKUP), f"thread:{MARKUP}", f"work:{MARKUP}"
    await agent.signals.update(f"agent:{MARKUP}", {"focus": MARKUP})
    await agent.work.create(MARKUP, {"title": MARKUP}, signals={"status": MARKUP})
    await agent.claims.acquire(work)
    await agent.memory.store(MARKUP, context=MARKUP)
    for kind in (MARKUP, "handoff", "hitl-required"):
        await agent.timeline.append(
            thread, kind=kind, summary=MARKUP, tags=[MARKUP], payload=MARKUP, parent_correlation_id=MARKUP
        )
    for address in (
        "overview",
        "threads",
        "work",
        "fleet",
        "memory",
        f"chain?id={MARKUP}",
        f"entity?entity={work}",
    ):
        await page.goto(f"/#/{address}")
        await expect(page.locator(f'.view[data-key^="#/{address[:4]}"]')).to_contain_text(MARKUP)
        await expect(page.locator("main img, #made, main a:not([href^='#/'])")).to_have_count(0)
    await page.get_by_label("Project", exact=True).select_option(MARKUP.lower())
    await page.get_by_role("navigation").get_by_text("Memory").click()
    await expect(page.locator(".memory .project")).to_have_text(MARKUP.lower())
    await expect(page.locator("#made")).to_have_count(0)


async def test_events_of_any_shape_or_size_are_shown(page, bus, server):
    odd = {
        "source": 7,
        "kind": ["a"],
        "summary": {"b": 1},
        "ts": "noon",
        "to": "x",
        "tags": 3,
        "correlationId": {},
    }
    server.client.zadd("acmi:thread:old:timeline", {json.dumps(odd): 1, b"plain \xff": float("inf")})
    await bus.timeline.append("thread:old", source="a" * 250, summary="x" * 900_000, ts=4_000_000_000_000)
    await page.goto("/#/threads")
    texts = ["plain", "892,000 more characters", '{"b": 1}']
    await expect(page.locator(".post .prose")).to_contain_text(texts)
    await page.set_viewport_size({"width": 390, "height": 800})
    await page.goto("/")
    await expect(panel(page, "Live").locator(".post")).to_have_count(3)
    assert await page.evaluate("document.documentElement.scrollWidth") == 390


async def test_a_bad_address_names_its_fault(page):
    await page.goto("/#/entity?entity=work:a&position=soon")
    await expect(page.get_by_role("alert")).to_contain_text("position: must be a position")
    await page.goto("/#/chain?id=unheard-of")
    await expect(page.get_by_role("main")).to_contain_text("No event has this correlation id")
    await expect(page.get_by_role("alert")).to_be_hidden()


async def test_it_says_when_it_is_offline_or_paused_and_then_catches_up(page, bus):
    await page.goto("/")
    status = page.locator("button.status")
    await expect(status).to_have_text("live")
    await page.context.set_offline(True)
    await bus.timeline.append("thread:news", source="a", summary="while away")
    await expect(status).to_have_text("offline")
    await page.context.set_offline(False)
    await expect(panel(page, "Live")).to_contain_text("while away")
    await status.click()
    await expect(status).to_have_text("paused")
    await bus.timeline.append("thread:news", source="a", summary="while paused")
    await status.click()
    await expect(panel(page, "Live")).to_contain_text("while paused")


async def test_a_browser_signs_in_with_a_token_and_loses_the_page_when_it_is_revoked(page, bus):
    tokens = bus.as_operator().tokens
    token = (await tokens.create("operator", read_only=True)).secret
    await bus.timeline.append("thread:news", source="coder", summary="for members only")
    assert (await page.goto("/")).status == 401
    await page.locator("input[type=password]").fill(token)
    await page.keyboard.press("Enter")
    await expect(panel(page, "Live")).to_contain_text("for members only")
    await page.get_by_role("button", name="Sign out").click()
    await page.locator("input[type=password]").fill(token)
    await page.keyboard.press("Enter")
    await expect(panel(page, "Agents")).to_contain_text("coder")
    await tokens.revoke(token)
    await expect(page.get_by_role("alert")).to_contain_text("no longer accepted")
    await expect(page.get_by_role("main")).to_be_empty()
