"""What the console's tests share: its parts by name, a fleet to show, and the accessibility check."""

from support.programs import installed

DESKTOP, PHONE = {"width": 1440, "height": 900}, {"width": 390, "height": 844}

# Every rule that axe enables by itself, best practices included, and WCAG 2.2's size of targets.
FAULTS = """axe.run({ rules: { "target-size": { enabled: true } }, resultTypes: ["violations"] })
  .then(({ violations }) => [
    ...violations.flatMap(({ id, nodes }) => nodes.map((at) => `${id}: ${at.html} ${at.failureSummary}`)),
    ...(document.documentElement.scrollWidth > innerWidth ? ["the page scrolls sideways"] : []),
  ])"""


def axe_source():
    return (installed("axe-core@4.14.2") / "node_modules/axe-core/axe.min.js").read_text()


def panel(page, title):
    return page.get_by_role("region", name=title, exact=True)


def tab(page, name):
    return page.get_by_role("navigation", name="Pages").get_by_role("link", name=name)


async def small_fleet(bus, person):
    """Something of every kind. Returns the address of each page, with its heading."""
    coder = await bus.as_window((await bus.in_project("shop").windows.open("codex")).name)
    await coder.work.plan(
        [
            {"id": "schema", "title": "Add the refunds table", "status": "done"},
            {"id": "api", "title": "Make refunds safe to retry", "priority": 0, "depends_on": ["schema"]},
            {"id": "page", "title": "Show a refund's progress", "depends_on": ["api", "flaky"]},
            {"id": "flaky", "title": "Mend the flaky test", "status": "failed"},
        ]
    )
    await coder.claims.acquire("work:api")
    await coder.signals.update("work:api", {"status": "in_progress"})
    old = await coder.memory.store("Refunds take a day", context="billing")
    await coder.memory.store("Refunds take a week", supersedes=old["id"])
    say = coder.timeline.append
    await say("thread:refunds", kind="decision", summary="Use `refund_id` as the key", correlation_id="plan")
    await say("thread:refunds", kind="handoff", summary="Review it", parent_correlation_id="plan", due="0s")
    await say("thread:refunds", summary="The refund numbers are in", to=[person], payload={"count": 41})
    asked = await say(
        "thread:refunds", kind="hitl-required", summary="Migrate now?", choices=["Now", "Tonight"]
    )
    await bus.people.questions()  # posts the failed item's question, as a worker would
    return {
        **{
            name.lower(): name
            for name in ("Overview", "Inbox", "Work", "Fleet", "Memory", "Digest", "Health")
        },
        "posts": "All posts",
        "threads": "#refunds",
        f"post/{asked.position}": f"Post {asked.position}",
        "chain?id=plan": "Chain plan",
        "entity?entity=work:api": "Make refunds safe to retry",
        "entity?entity=agent:codex-shop-1": "codex-shop-1",
        "search?words=refund": "Search",
    }
