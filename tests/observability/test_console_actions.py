"""Acting from the console, in real Chromium."""

import re
from dataclasses import replace

import pytest
from playwright.async_api import expect

from acmi_bus.bus import Bus, NotFound
from acmi_bus.console.routes import routes
from support.console import PHONE, panel, small_fleet, tab
from support.processes import eventually
from support.redis_server import RedisServer
from support.service import serving_here


@pytest.fixture
def person(bus):
    """Whoever opens a server that needs no token."""
    return bus.as_person().caller.person


def button(scope, name):
    return scope.get_by_role("button", name=name)


async def says(page, text):
    await expect(page.get_by_role("status")).to_contain_text(text)


async def authors_since(bus, position):
    return {entry.author for entry in (await bus.log.read(position)).entries} - {None}


async def mail_of(bus, agent):
    return [each.event["summary"] for each in (await bus.inbox(agent).read(order="direct_only")).messages]


async def sign_in(page, token):
    await page.get_by_label("Token").fill(token)
    await page.keyboard.press("Enter")


async def test_a_question_is_answered_by_a_choice_or_in_words_from_a_phone(page, url, bus, person):
    ask, long = bus.as_agent("coder").timeline.append, "Why? " * 100 + "Which name?"
    await ask("thread:a", kind="hitl-required", summary="When?", correlation_id="q", choices=["Now", "Later"])
    await ask("thread:a", kind="hitl-required", summary="Delete?", correlation_id="q", choices=["Yes", "No"])
    await ask("thread:a", kind="hitl-required", summary=long, to=[person])
    head = await bus.log.head()
    await page.set_viewport_size(PHONE)
    await page.goto(f"{url}/")
    await expect(page).to_have_title("(3) Overview · acmi-bus")
    await expect(button(page, "Now")).to_be_in_viewport()
    await button(page, "Later").click()
    await expect(page.locator(".request .prose")).to_have_text(["Delete?", long])
    await page.mouse.down(click_count=2)  # the second half of a double click, on what has moved up
    await page.mouse.up(click_count=2)
    await expect(panel(page, "Needs you")).to_be_focused()
    await page.get_by_label("Answer coder").fill("Call it Ada")
    await page.keyboard.press("Enter")
    await expect(page).to_have_title("(1) Overview · acmi-bus")
    assert await mail_of(bus, "coder") == ["Later", "Call it Ada"]
    assert await authors_since(bus, head) == {person}
    assert await mail_of(bus, person) == []


async def test_mail_is_read_replied_to_and_marked_and_a_post_reaches_its_agent(page, url, bus, person):
    coder = bus.as_agent("coder").in_project("shop")
    letter = await coder.timeline.append("thread:a", summary="It is live", to=[person])
    await page.goto(f"{url}/#/inbox")
    await button(panel(page, "Mail"), "Reply").click()
    await page.keyboard.type("Thanks")
    await page.keyboard.press("Control+Enter")
    await says(page, "Replied.")
    await expect(button(panel(page, "Mail"), "Reply")).to_be_focused()
    reply = (await bus.chains.get(letter.event["correlationId"])).rows[-1]
    assert (reply["source"], reply["project"], reply["depth"]) == (person, "shop", 1)
    await button(page, "Mark these read").click()
    await expect(panel(page, "Mail")).to_contain_text("No unread mail")

    await button(page, "New post").click()
    await page.get_by_label("Text").fill("Stop for today")
    await page.get_by_label("To", exact=True).fill("codr")
    await button(page.get_by_role("dialog"), "Post").click()
    await expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("coder")
    await page.get_by_label("To", exact=True).fill("coder")
    await page.keyboard.press("Enter")
    await says(page, "Posted.")
    assert await mail_of(bus, "coder") == ["Thanks", "Stop for today"]


async def test_a_post_whose_reply_was_lost_is_stored_once(page, url, bus):
    async def lose_the_reply(route):
        await route.fetch(headers=await route.request.all_headers())
        await route.abort()

    await page.route("**/actions/post", lose_the_reply, times=1)
    await page.goto(f"{url}/#/threads?entity=thread:a")
    field = page.get_by_label("Write here")
    await field.fill("Once")
    await page.keyboard.press("Enter")
    await expect(page.locator(".fault")).to_contain_text("does not answer")
    await page.keyboard.press("Enter")
    await expect(field).to_have_value("")
    assert await bus.timeline.size("thread:a") == 1


async def test_work_is_added_reordered_assigned_retried_freed_and_cancelled(page, url, bus, person):
    await bus.work.create("chore", {"title": "A chore"})
    await bus.work.create("flaky", {"title": "A flaky one", "status": "failed"})
    await bus.sessions.bootstrap("coder")
    head, dialog = await bus.log.head(), page.get_by_role("dialog")
    await page.goto(f"{url}/#/work?project=shop")
    await button(page, "Add work").click()
    await page.keyboard.type("Fix the login\n")
    await expect(panel(page, "Ready").locator(".title")).to_have_text(["A chore", "Fix the login"])
    await button(page, "Change Fix the login").click()
    await dialog.get_by_label("Priority").select_option("0")
    await dialog.get_by_label("Assigned to").fill("@coder")
    await page.keyboard.press("Enter")
    await button(page, "Retry A flaky one").click()
    await expect(panel(page, "Ready").locator(".title")).to_contain_text(["Fix the login", "A flaky one"])
    first = (await bus.work.board()).rows[0]
    assert (first["work_id"], first["owner"], first["project"]) == ("fix-the-login", "coder", "shop")
    assert await authors_since(bus, head) == {person}

    await bus.as_agent("coder").claims.next()
    await page.get_by_role("link", name="Fix the login", exact=True).click()
    await button(panel(page, "Item"), "Free").click()
    await expect(button(dialog, "Go back")).to_be_focused()
    await page.keyboard.press("Enter")
    assert len((await bus.claims.list()).rows) == 1
    await button(page, "Free").click()
    await button(dialog, "Free the claim").click()
    await expect(panel(page, "Item")).to_contain_text("Ready")
    assert "Stop work" in str(await mail_of(bus, "coder"))
    await button(page, "Cancel item").click()
    await button(dialog, "Cancel the item").click()
    await expect(panel(page, "Item")).to_contain_text("Cancelled")


async def test_a_claim_that_changed_hands_during_the_confirmation_is_left_alone(page, url, bus):
    await bus.as_agent("a").claims.acquire("deploy")
    await page.goto(f"{url}/#/work")
    await button(page, "Free claim on deploy").click()
    await bus.as_agent("a").claims.release("deploy")
    await bus.as_agent("b").claims.acquire("deploy")
    await button(page, "Free the claim").click()
    await says(page, "a no longer holds deploy")
    assert [claim["holder"] for claim in (await bus.claims.list()).rows] == ["b"]


async def test_a_memory_is_corrected_retired_and_deleted(page, url, bus, person):
    old = await bus.as_agent("coder").in_project("shop").memory.store("The port is 80", context="web")
    head = await bus.log.head()
    await page.goto(f"{url}/#/memory")
    await button(page, "Correct").click()
    await page.get_by_label("What is true").fill("The port is 443")
    await button(page, "Save").click()
    await expect(page.locator(".memory")).to_have_text([re.compile("443"), re.compile("80superseded")])
    (new,) = (await bus.memory.recall("port")).items
    assert (new["content"], new["context"], new["project"]) == ("The port is 443", "web", "shop")
    await button(page, "Retire").click()
    await button(page, "Retire the memory").click()
    await expect(page.locator(".memory").first).to_contain_text("retired")
    assert not (await bus.memory.recall("port")).items
    await page.goto(f"{url}/#/memory?id={old['id']}")
    await expect(page.locator(".memory")).to_have_count(1)
    await button(page, "Delete memory").click()
    await button(page, "Delete the memory").click()
    await expect(page.locator(".memory")).to_have_text([re.compile("443")])
    with pytest.raises(NotFound):
        await bus.memory.get(old["id"])
    assert await authors_since(bus, head) == {person}


async def test_a_bad_action_is_refused_with_its_cause_and_writes_nothing(url, http, bus):
    for action, body, status, cause in (
        ("post", '{"entity": "a", "text": " \\n"}', 400, "text: must not be empty"),
        ("post", '{"entity": "a", "text": "x", "source": "user:other"}', 400, "source"),
        ("post", "[", 400, "JSON"),
        ("answer", '{"position": "soon", "text": "x"}', 400, "position"),
        ("answer", '{"position": 7, "text": "x"}', 404, "no question"),
        ("add_work", '{"title": "x", "priority": 9}', 400, "priority"),
        ("retry_work", '{"work_id": "nobody"}', 404, "no work item"),
        ("launch", "{}", 404, "no such action"),
    ):
        reply = await http.post(f"{url}/console/api/actions/{action}", content=body, headers={"Origin": url})
        assert (reply.status_code, cause in reply.json()["error"]) == (status, True), reply.text
    assert await bus.log.head() == 0


async def test_a_session_that_may_not_write_sees_no_controls(page, url, bus):
    pages = await small_fleet(bus, "user:ada")
    await page.goto(f"{url}/")
    await sign_in(page, (await bus.tokens.create("ada", human=True, read_only=True)).secret)
    await expect(page.get_by_role("contentinfo")).to_contain_text("Read-only")
    for address, heading in pages.items():
        await page.goto(f"{url}/#/{address}")
        await expect(page.get_by_role("heading", level=1)).to_have_text(heading)
        assert await page.locator("main :is(button, textarea):not(.search *)").count() == 0


async def test_an_ended_session_leads_to_sign_in_and_back_to_the_half_written_answer(page, url, bus):
    asked = await bus.timeline.append("thread:a", source="coder", kind="hitl-required", summary="Why?")
    first, second = [await bus.tokens.create("ada", human=True) for _ in range(2)]
    await page.goto(f"{url}/#/post/{asked.position}")
    await sign_in(page, first.secret)
    await page.get_by_label("Answer coder").fill("Because")
    await bus.tokens.revoke(first.token.id)
    await expect(page.get_by_role("alert")).to_contain_text("session has ended")
    await sign_in(page, second.secret)
    await expect(page.get_by_label("Answer coder")).to_have_value("Because")
    await button(page, "Answer").click()
    await says(page, "Answered.")
    assert (await bus.timeline.read("thread:a"))[-1]["source"] == "user:ada"
    await button(page, "Sign out").click()
    await expect(page.get_by_label("Token")).to_be_visible()


async def test_a_store_that_is_full_or_down_is_named_and_the_page_recovers(page, settings):
    with RedisServer("--appendonly", "yes") as redis:
        own = replace(settings, redis_url=redis.url)
        async with Bus.connect(settings=own) as bus, serving_here(own, routes()) as url:
            await bus.timeline.append("thread:a", source="coder", summary="Before")
            await page.goto(f"{url}/#/threads")
            await page.get_by_label("Write here").fill("After")
            redis.client.config_set("maxmemory", 1)
            await page.keyboard.press("Enter")
            await expect(page.locator(".fault")).to_contain_text("memory")
            redis.kill()
            await tab(page, "Threads").click()
            await expect(page.locator(".problem")).to_contain_text("cannot reach its store")
            redis.start()
            await expect(page.locator("button.status")).to_have_text("live")
            await button(panel(page, "Posts"), "Post").click()
            await expect(page.locator(".post .prose")).to_have_text(["After", "Before"])


async def test_notifications_tell_of_each_new_thing_once_and_of_a_burst_together(page, url, bus, person):
    await page.context.grant_permissions(["notifications"])
    await bus.as_agent("coder").timeline.append("thread:a", kind="hitl-required", summary="An old one")
    await page.goto(f"{url}/#/health")
    await page.evaluate("""() => {
      window.shown = [];
      window.Notification = class extends Notification {
        constructor(...given) { super(...given); shown.push(this); }
      };
    }""")
    say = bus.as_agent("coder").timeline.append
    await button(page, "Notifications").click()
    await says(page, "Notifications are on")

    async def shown(count):
        async def enough():
            found = await page.evaluate("shown.slice(1).map((each) => [each.title, each.body])")
            return len(found) >= count and found

        return await eventually(enough)

    asked = await say("thread:a", kind="hitl-required", summary="Now?", to=[person])
    assert await shown(1) == [["coder", "Now?"]]
    await page.evaluate("Object.defineProperty(document, 'hidden', { value: true })")
    await bus.batch(
        say("thread:a", summary="Chatter"),
        say("thread:a", summary="Done", to=[person]),
        say("thread:a", kind="hitl-required", summary="More?"),
    )
    assert (await shown(2))[1:] == [["2 things need you", "coder: Done"]]
    await page.evaluate("shown[1].dispatchEvent(new Event('click'))")
    await expect(page).to_have_url(re.compile(f"/#/post/{asked.position}$"))
