from acmi_bus.bus.overview import digest


async def a_days_work(bus):
    shop, blog = bus.as_agent("coder").in_project("shop"), bus.as_agent("writer").in_project("blog")
    for name in ("login", "broken", "reopened", "later"):
        await shop.work.create(name, {"title": name.title()})
    for name, status in (("login", "done"), ("broken", "failed"), ("reopened", "done"), ("reopened", "open")):
        await shop.signals.update(f"work:{name}", {"status": status})
    await blog.timeline.append("thread:t", kind="decision", summary="Use Markdown")
    asked = await blog.timeline.append("thread:t", kind="hitl-required", summary="Publish?")
    await bus.as_person("ada").people.answer(asked.position, "Yes")
    await shop.timeline.append("thread:t", kind="hitl-resolved", summary="Of nothing", correlation_id="typo")
    await bus.timeline.append("thread:t", source="a", kind="handoff", summary="Review it")


def summaries(project, section):
    return [row.get("summary") or row["title"] for row in project[section]]


async def test_a_digest_says_by_project_what_was_finished_decided_and_failed_and_what_waits(bus):
    await a_days_work(bus)

    found = await bus.digest.get("24h")

    blog, shop, rest = found["projects"]
    assert (found["complete"], blog["project"], shop["project"], rest["project"]) == (
        True,
        "blog",
        "shop",
        None,
    )
    assert [(row["summary"], row["by"], row.get("question")) for row in blog["decided"]] == [
        ("Yes", "user:ada", "Publish?"),
        ("Use Markdown", "writer", None),
    ]
    assert (summaries(shop, "finished"), summaries(shop, "failed")) == (["Login"], ["Broken"])
    assert shop["counts"] == {"finished": 1, "decided": 0, "failed": 1, "waiting": 1, "unfinished": 2}
    assert summaries(rest, "waiting") == ["Review it"]

    blog, rest = (await bus.in_project("blog").digest.get(limit=1))["projects"]
    assert (summaries(blog, "decided"), blog["counts"]["decided"], rest["project"]) == (["Yes"], 2, None)


async def test_what_waits_is_shown_however_old_it_is_and_the_rest_only_since_then(bus):
    await a_days_work(bus)
    await bus.people.questions()

    shop, rest = (await bus.digest.get(bus.now_ms() + 60_000))["projects"]

    assert shop["counts"] == {"finished": 0, "decided": 0, "failed": 0, "waiting": 1, "unfinished": 2}
    assert summaries(rest, "waiting") == ["Review it"]


async def test_a_digest_that_could_not_read_everything_says_so(bus, monkeypatch):
    monkeypatch.setattr(digest, "_SCANNED_EVENTS", 2)
    for number in range(3):
        await bus.timeline.append("thread:t", source="a", kind="decision", summary=str(number))

    found = await bus.digest.get()

    assert (found["complete"], summaries(found["projects"][0], "decided")) == (False, ["2", "1"])


async def test_a_digest_parses_only_the_events_that_it_may_use(bus, monkeypatch):
    for kind in ("event", "decision", "note"):
        await bus.timeline.append("thread:t", source="a", kind=kind, summary='A "kind":"decision"')
    parsed, decode = [], digest.decode
    monkeypatch.setattr(digest, "decode", lambda *row: parsed.append(row[0]) or decode(*row))

    (found,) = (await bus.digest.get())["projects"]

    assert [row["position"] for row in found["decided"]] == parsed == [2]
