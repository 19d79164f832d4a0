"""Reading the console, in real Chromium."""

import json
import re

from playwright.async_api import expect

from support.console import PHONE, panel, tab

MARKUP = "<img src=x onerror=document.title='ran'><b id=made>"


async def jump(page, words):
    await page.get_by_label("Search or go to").fill(words)
    await page.keyboard.press("Enter")


async def top_of(locator):
    return round((await locator.bounding_box())["y"])


async def test_each_page_of_an_empty_bus_says_so(page, url):
    await page.goto(f"{url}/")
    await expect(panel(page, "Live")).to_contain_text("Nothing has been posted yet")
    for name, text in (
        ("Inbox", "No question waits for you"),
        ("Threads", "No thread has a post yet"),
        ("Digest", "Nothing was finished"),
        ("Work", "Nothing is claimed"),
        ("Fleet", "No agent has written yet"),
        ("Memory", "No memories yet"),
        ("Health", "The log is empty"),
    ):
        await tab(page, name).click()
        await expect(page.get_by_role("main")).to_contain_text(text)


async def test_a_thread_follows_posts_and_deletions_without_disturbing_the_reader(page, url, bus):
    await bus.timeline.append("thread:news", source="coder", summary="first", payload={"id": 2**70})
    await page.goto(f"{url}/#/threads")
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


async def test_the_readers_place_is_kept_through_new_posts_paging_and_going_back(page, url, bus):
    def posts(numbers):
        return bus.batch(
            *[bus.timeline.append("thread:news", source="a", summary=f"post {n}.") for n in numbers]
        )

    await posts(range(53))
    await page.goto(f"{url}/#/threads?entity=thread:news")
    read, older = page.get_by_text("post 3.", exact=True), page.get_by_role("link", name="Older")
    await older.focus()
    top = await top_of(read)
    await posts(range(53, 60))
    await expect(page.get_by_role("button", name="7 newer posts")).to_be_visible()
    assert await top_of(read) == top

    await page.keyboard.press("Enter")
    await expect(page.locator(".post .prose")).to_have_text(["post 2.", "post 1.", "post 0."])
    await expect(panel(page, "Posts")).to_be_focused()
    await expect(panel(page, "Posts")).to_contain_text("3 of 60")
    await page.go_back()
    await expect(older).to_be_focused()
    assert await top_of(read) == top
    await page.get_by_role("button", name="7 newer posts").click()
    await expect(page.get_by_text("post 59.")).to_be_in_viewport()

    await page.get_by_placeholder("Words in this thread").fill("52.")
    await page.keyboard.press("Enter")
    await expect(page.locator(".post .prose")).to_have_text(["post 52."])
    await expect(page.get_by_placeholder("Words in this thread")).to_be_focused()


async def test_a_chain_is_drawn_as_a_tree_from_any_of_its_events(page, url, bus):
    for name, parent in (("plan", None), ("code", "plan"), ("docs", "plan"), ("test", "code")):
        await bus.timeline.append(
            f"thread:{name}", source="a", summary=name, correlation_id=name, parent_correlation_id=parent
        )
    await page.goto(f"{url}/")
    await expect(panel(page, "Busiest chain").locator(".prose")).to_have_text(
        ["plan", "code", "test", "docs"]
    )
    await panel(page, "Live").get_by_title("The chain of test").click()
    nodes = panel(page, "Events").locator(".node")
    await expect(nodes.locator(".prose")).to_have_text(["plan", "code", "test", "docs"])
    plan, code, test, docs = [(await node.bounding_box())["x"] for node in await nodes.all()]
    assert plan < code == docs < test
    await expect(page.locator(".node[aria-current] .prose")).to_have_text("test")


async def test_a_long_deep_chain_has_true_totals_one_clock_and_room_on_a_phone(page, url, bus, monkeypatch):
    monkeypatch.setattr("acmi_bus.console.pages._CHAIN_EVENTS", 20)
    await bus.sessions.bootstrap("b")
    for n in range(30):
        await bus.timeline.append(
            "thread:t",
            source="a",
            summary=f"step {n} for @b",
            ts=1_700_000_000_000 + n * 1000,
            correlation_id=f"c{n}",
            parent_correlation_id=f"c{n - 1}" if n else None,
        )
    await page.set_viewport_size(PHONE)
    await page.goto(f"{url}/#/chain?id=c27")
    marked = page.locator(".node[aria-current]")
    await expect(marked).to_contain_text(re.compile(r"→ b.*\+27s.*step 27.*depth 27"))
    await expect(marked).to_be_in_viewport()
    await expect(panel(page, "Events")).to_contain_text("30 events")
    assert (await marked.bounding_box())["width"] > 280
    await page.get_by_role("link", name="Start").click()
    await expect(marked).to_contain_text("step 0")


async def test_work_moves_across_the_board_with_its_claim(page, url, bus):
    await bus.work.create("api", {"title": "The API"})
    await bus.work.create("ui", {"title": "The page", "status": "todo"}, depends_on=["api"])
    await page.goto(f"{url}/#/work")
    await expect(panel(page, "Ready").locator(".title")).to_have_text(["The API"])
    await expect(panel(page, "Blocked")).to_contain_text(re.compile("waits for.*api"))
    coder = bus.as_agent("coder")
    await coder.claims.acquire("work:api")
    await coder.claims.acquire("path:src/**", project="shop")
    await expect(panel(page, "In progress").locator(".hold .who")).to_have_text("coder")
    await expect(panel(page, "Claims")).to_contain_text("path:src/**")
    await coder.signals.update("work:api", {"status": "Completed"})
    await expect(panel(page, "Done").locator(".title")).to_have_text(["The API"])
    await expect(panel(page, "Ready").locator(".title")).to_have_text(["The page"])


async def test_an_items_blockers_are_links_and_its_dependencies_a_graph(page, url, bus):
    needs = {"a": [], "b": ["a"], "c": ["a"], "d": ["a", "b", "c", "nobody"], "e": ["d"]}
    for name, needed in needs.items():
        await bus.work.create(name, {"title": f"Item {name}"}, depends_on=needed)
    await bus.as_agent("coder").claims.acquire("work:a")
    await bus.fleet.note_exit("coder")
    await page.goto(f"{url}/#/work")
    await expect(panel(page, "In progress")).to_contain_text("holder is silent")
    await expect(panel(page, "Claims")).to_contain_text("holder is silent")
    await expect(page.locator(".card", has_text="Item d").locator(".after a")).to_have_text(needs["d"])
    await page.get_by_role("link", name="Item d").click()
    await expect(page.locator(".vertex[aria-current]")).to_contain_text("Item d")
    await expect(page.locator(".graph svg path")).to_have_count(7)
    await expect(page.locator(".vertex", has_text="Not created")).to_contain_text("nobody")
    a, b, c, d, e = [await page.locator(".vertex", has_text=f"Item {name}").bounding_box() for name in needs]
    assert a["x"] < b["x"] == c["x"] < d["x"] < e["x"]
    assert abs(b["y"] - c["y"]) >= b["height"]


async def test_a_long_list_has_its_true_count_and_leads_on_to_its_end(page, url, bus, monkeypatch):
    monkeypatch.setattr("acmi_bus.console.lists.ROWS", 2)
    for n in range(3):
        agent = bus.as_agent(f"a{n}")
        await agent.work.create(f"w{n}", {}, depends_on=["nobody"])
        await agent.claims.acquire(f"path:{n}")
        await agent.memory.store(f"Lesson {n}")
        for kind in ("handoff", "hitl-required"):
            await agent.timeline.append(f"thread:t{n}", kind=kind, summary="A request")
        await agent.timeline.append(f"thread:t{n}", summary=f"Letter {n}", to=[bus.as_person().caller.person])
    await page.goto(f"{url}/")
    await panel(page, "Blocked").get_by_role("link", name="and 1 more").click()
    for name, title, row in (
        (None, "Blocked", ".card"),
        ("Work", "Claims", ".claim"),
        ("Inbox", "Needs you", ".request"),
        (None, "Mail", ".post"),
        ("Threads", "Threads", ".choice"),
        ("Fleet", "Agents", ".agent"),
        ("Fleet", "Open handoffs", ".request"),
        ("Memory", "Memories", ".memory"),
    ):
        if name:
            await tab(page, name).click()
        listed = panel(page, title)
        await expect(listed).to_contain_text("2 of 3")
        first = await listed.locator(row).all_text_contents()
        await listed.get_by_role("link", name="→").click()
        await expect(listed).to_contain_text("1 of 3")
        assert await listed.locator(row).text_content() not in first
    await tab(page, "Overview").click()
    await page.get_by_role("link", name="All posts").click()
    await page.get_by_role("link", name="Older").click()
    await expect(page.locator(".post .prose")).to_have_text(["A request", "Letter 1"])


async def test_the_box_goes_to_what_was_meant_or_searches_or_says_not_found(page, url, bus):
    coder, moment = bus.as_agent("coder"), "deploy:2027-01-05T09:30:00Z"
    posted = await coder.timeline.append("thread:payments", summary="A zebra crossed", correlation_id=moment)
    await coder.work.create("login", {"title": "Stripe the zebra"})
    await coder.claims.acquire("path:src/**")
    memory = await coder.memory.store("A zebra is no horse")
    await page.goto(f"{url}/#/health")
    for words, heading, text in (
        ("payments", "#payments", "A zebra crossed"),
        ("coder", "coder", "A zebra crossed"),
        ("login", "Stripe the zebra", "Ready"),
        (memory["id"], "Memory", "no horse"),
        (moment, f"Chain {moment}", "A zebra crossed"),
        (str(posted.position), f"Post {posted.position}", "A zebra crossed"),
        ("path:src/auth", "Search", "path:src/**"),
        ("@nobody", "Search", "Not found"),
        ("zebra", "Search", re.compile("Stripe the zebra.*no horse.*A zebra crossed")),
    ):
        await jump(page, words)
        await expect(page.get_by_role("heading", level=1)).to_have_text(heading)
        await expect(page.get_by_role("main")).to_contain_text(text)
        await expect(page.locator("main :focus")).to_have_count(1)
    await page.get_by_role("link", name="Posts").click()
    await expect(panel(page, "Results").get_by_role("listitem")).to_have_text([re.compile("A zebra crossed")])


async def test_the_digest_tells_by_project_what_happened_and_what_waits(page, url, bus):
    shop, blog = bus.as_agent("a").in_project("shop"), bus.as_agent("b").in_project("blog")
    await shop.work.create("cart", {"title": "The cart"})
    await shop.work.update("cart", status="done")
    asked = await shop.timeline.append("thread:t", kind="hitl-required", summary="Ship it?")
    await bus.as_person("ada").people.answer(asked.position, "On Monday")
    await blog.timeline.append("thread:t", kind="hitl-required", summary="Which font?")
    await page.goto(f"{url}/#/digest")
    await expect(panel(page, "shop")).to_contain_text(
        re.compile(r"Decided.*Ship it\?On Monday.*Finished.*The cart")
    )
    await expect(panel(page, "blog")).to_contain_text(re.compile("Still waiting.*Which font"))
    await page.goto(f"{url}/#/digest?project=blog&since=1h")
    await expect(page.get_by_role("heading", level=2)).to_have_text(["blog"])


async def test_the_fleet_shows_who_is_alive_and_what_waits_for_a_human(page, url, bus):
    coder = bus.as_agent("coder")
    await bus.as_agent("reviewer").signals.update("agent:reviewer", {"focus": "the login"})
    await coder.timeline.append("thread:a", kind="handoff", summary="Read it", to=["reviewer"], due="0s")
    await coder.timeline.append("thread:a", kind="hitl-required", summary="Drop it?", correlation_id="q")
    await page.goto(f"{url}/#/fleet")
    await expect(page.locator(".agent[data-alive]")).to_have_text(
        [re.compile("coder"), re.compile("1 unread.*the login")]
    )
    await expect(panel(page, "Open handoffs")).to_contain_text(re.compile("reviewer.*overdue.*Read it"))
    await expect(page).to_have_title("(1) Fleet · acmi-bus")


async def test_windows_are_open_or_gone_with_what_they_do(page, url, bus):
    leases = [await bus.in_project("shop").windows.open("codex") for _ in range(3)]
    first, *others = [await bus.as_window(window.name) for window in leases]
    await first.signals.update("agent:codex-shop-1", {"focus": "the cart"})
    await first.claims.acquire("path:src")
    await first.windows.note_edit(["src/cart.py"])
    for window, lease in zip(others, leases[1:], strict=True):
        await window.signals.update(f"agent:{lease.name}", {"focus": "leaving"})
        await window.windows.close(lease.lease)
    await page.goto(f"{url}/#/fleet")
    await expect(page.locator(".agent[data-alive]")).to_have_text(
        re.compile("codex-shop-1openshop.*the cartholds path:srcedits src/cart.py")
    )
    await expect(page.locator(".agent:not([data-alive]) .badge")).to_have_text(["gone"] * 2)


async def test_each_row_shows_its_project_and_the_filter_stays_in_the_address(page, url, bus):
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
        for name, rows, each in (
            ("Threads", [".post"], 2),
            ("Work", [".card", ".claim"], 1),
            ("Fleet", [".agent"], 1),
            ("Memory", [".memory"], 1),
            ("Overview", [".post", ".request"], 2),
        ):
            await tab(page, name).click()
            for row in rows:
                await expect(page.locator(f"{row} .project")).to_have_count(each * len(projects))
                assert set(await page.locator(f"{row} .project").all_text_contents()) == projects

    await page.goto(f"{url}/")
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


async def test_history_shows_an_entity_as_it_stood(page, url, bus):
    earlier = await bus.signals.update("work:api", {"status": "open", "note": "soon"})
    await bus.signals.write("work:api", {"status": "done"}, mode="replace")
    await bus.timeline.append("work:api", source="user:ada", summary="Thanks")
    await page.goto(f"{url}/")
    await expect(panel(page, "Live")).to_be_visible()
    await page.keyboard.type("/work:api\n")
    await expect(page.locator(".change").first).to_contain_text("user:ada")
    await expect(page.locator(".differences").first.locator("li")).to_have_text(
        ['statuswas "open"now "done"', 'notewas "soon"removed']
    )
    await expect(panel(page, "Signals")).to_contain_text("done")
    await panel(page, "History").get_by_role("link", name=str(earlier.position), exact=True).click()
    await expect(panel(page, "Signals")).to_contain_text("open")
    await page.get_by_role("link", name="Back to now").first.click()
    await expect(panel(page, "Signals")).to_contain_text("done")


async def test_searching_memory_finds_it_and_writes_nothing(page, url, bus):
    await bus.as_agent("coder").memory.store("Refunds need an idempotency key", context="shop")
    old = await bus.as_agent("coder").memory.store("The replica trails at night")
    await bus.memory.store("It keeps up since March", supersedes=old["id"])
    head = await bus.log.head()
    await page.goto(f"{url}/#/memory")
    await expect(page.locator(".memory")).to_have_count(3)
    await page.get_by_placeholder("What has the fleet learned?").fill("refund")
    await page.get_by_role("button", name="Search").click()
    await expect(page.locator(".memory .prose")).to_have_text(["Refunds need an idempotency key"])
    await page.goto(f"{url}/#/memory?query=replica")
    await expect(page.locator(".memory", has_text="replica")).to_contain_text("superseded")
    await page.goto(f"{url}/#/memory?context=Shop")
    await expect(page.locator(".memory .prose")).to_have_text(["Refunds need an idempotency key"])
    assert await bus.log.head() == head


async def test_what_a_consumer_has_parked_or_still_owes_is_shown(page, url, bus):
    def fail(entry):
        raise ValueError("no")

    await bus.timeline.append("thread:news", source="a", summary="poison")
    await bus.consumers.run("audit", fail, follow=False, start="beginning", attempts=1)
    await page.goto(f"{url}/")
    parked = page.locator(".tile", has_text="Parked")
    await expect(parked.locator("strong")).to_have_text("1")
    await bus.batch(*[bus.timeline.append("thread:news", source="a", summary="owed") for _ in range(3)])
    await parked.click()
    await expect(panel(page, "Consumers").get_by_role("cell")).to_contain_text(["audit", "1", "3"])
    await expect(panel(page, "Events by type")).to_contain_text("timeline.appended4")


async def test_each_line_has_its_own_direction_and_code_reads_from_the_left(page, url, bus):
    hebrew = "האם למחוק את התיקייה"
    text = f"{hebrew}\nrm -rf ./build/\n{hebrew} `./dist/`\n```sh\n./out/ \u202eabc\n```"
    await bus.timeline.append("thread:t", source="a", summary=text)
    await page.goto(f"{url}/#/threads")
    await expect(page.locator(".prose pre")).to_have_text("./out/ \\u202eabc")
    goes_right = """(prose, piece) => {
      const walker = document.createTreeWalker(prose, NodeFilter.SHOW_TEXT);
      while (!walker.nextNode().data.includes(piece));
      const node = walker.currentNode, start = node.data.indexOf(piece), range = new Range();
      const left = (at) => {
        range.setStart(node, at);
        range.setEnd(node, at + 1);
        return range.getClientRects()[0].left;
      };
      return [...piece].slice(1).every((_, at) => left(start + at) < left(start + at + 1));
    }"""
    pieces = {"rm -rf ./build/": True, "./dist/": True, "./out/": True, hebrew: False}
    assert {piece: await page.locator(".prose").evaluate(goes_right, piece) for piece in pieces} == pieces


async def test_a_persons_words_that_a_nameless_client_reported_are_marked(page, url, bus, tools):
    await bus.as_person("ada").timeline.append("thread:t", summary="mine", correlation_id="c")
    await tools.acmi_event(namespace="thread", id="t", source="user:ada", summary="said", correlationId="c")

    for address in ("post/2", "chain?id=c"):
        await page.goto(f"{url}/#/{address}")
        await expect(page.locator(".badge", has_text="unverified").first).to_be_visible()
    await expect(page.get_by_text("mine")).to_be_visible()
    await expect(page.locator(".badge", has_text="unverified")).to_have_count(1)


async def test_what_agents_write_stays_text_on_every_page(page, url, bus):
    agent, thread, work = bus.as_agent(MARKUP).in_project(MARKUP), f"thread:{MARKUP}", f"work:{MARKUP}"
    await agent.signals.update(f"agent:{MARKUP}", {"focus": MARKUP})
    await agent.work.create(MARKUP, {"title": MARKUP}, signals={"status": MARKUP})
    await agent.claims.acquire(work)
    await agent.memory.store(MARKUP, context=MARKUP)
    for kind in (MARKUP, "handoff"):
        await agent.timeline.append(
            thread, kind=kind, summary=MARKUP, tags=[MARKUP], payload=MARKUP, parent_correlation_id=MARKUP
        )
    asked = await agent.timeline.append(
        thread, kind="hitl-required", summary=f"`{MARKUP}`", choices=[MARKUP, "No"]
    )
    for address in (
        "overview",
        "threads",
        "work",
        "fleet",
        "memory",
        "inbox",
        "digest",
        "posts",
        f"post/{asked.position}",
        f"search?words={MARKUP}",
        f"chain?id={MARKUP}",
        f"entity?entity={work}",
    ):
        await page.goto(f"{url}/#/{address}")
        await expect(page.locator(f'.view[data-page^="{address[:4]}"]')).to_contain_text(MARKUP)
        await expect(page.locator("main img, #made, main a:not([href^='#/'])")).to_have_count(0)
    await page.get_by_label("Project", exact=True).select_option(MARKUP.lower())
    await tab(page, "Memory").click()
    await expect(page.locator(".memory .project")).to_have_text(MARKUP.lower())
    await expect(page.locator("#made")).to_have_count(0)


async def test_events_of_any_shape_or_size_are_shown(page, url, bus, server):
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
    await bus.timeline.append(
        "thread:old", source="a" * 250, summary="x" * 90_000 + " The end", ts=4_000_000_000_000
    )
    await page.goto(f"{url}/#/threads")
    texts = ["plain", "86,008 more characters", '{"b": 1}']
    await expect(page.locator(".post .prose")).to_contain_text(texts)
    await page.get_by_role("link", name="Read it whole").click()
    await expect(page).to_have_url(re.compile(r"/#/post/\d+$"))
    await expect(page.locator(".prose")).to_have_text(["x" * 90_000 + " The end"])
    await page.set_viewport_size(PHONE)
    await page.goto(f"{url}/")
    await expect(panel(page, "Live").locator(".post")).to_have_count(3)
    assert await page.evaluate("document.documentElement.scrollWidth") == 390


async def test_a_bad_address_names_its_fault(page, url):
    await page.goto(f"{url}/#/entity?entity=work:a&position=soon")
    await expect(page.get_by_role("alert")).to_contain_text("position: must be a position")
    for address in ("chain?id=unheard-of", "entity?entity=agent:nobody", "nowhere"):
        await page.goto(f"{url}/#/{address}")
        await expect(page.get_by_role("alert")).to_contain_text(re.compile("Not found"))
        await page.goto(f"{url}/#/post/9")
        await expect(page.get_by_role("alert")).to_contain_text("no post at 9")
    await tab(page, "Work").click()
    await expect(page.get_by_role("alert")).to_be_hidden()


async def test_it_says_when_it_is_offline_or_paused_and_then_catches_up(page, url, bus):
    await page.goto(f"{url}/")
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
