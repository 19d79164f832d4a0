import json
import threading
from dataclasses import replace

import anyio
import pytest

from acmi_bus.bus import Bus, InvalidArgument, Protected
from acmi_bus.bus.consumers.notion_state import NotionState
from acmi_bus.workers.notion import columns
from acmi_bus.workers.notion.api import RateLimiter
from acmi_bus.workers.notion.mirror import mirror_to_notion
from acmi_bus.workers.notion.settings import NotionSettings
from acmi_bus.workers.runner import run_notion_mirror
from support.background import in_background
from support.notion_server import TOKEN, NotionServer, Refusal
from support.processes import eventually, running

WORK = "acmi-bus work items"


@pytest.fixture
def notion():
    with NotionServer(requests_per_minute=60_000) as notion:
        yield notion


@pytest.fixture
def mirroring(bus, notion):
    def start(on=bus, **changes):
        settings = NotionSettings(
            TOKEN, notion.parent, notion.url, interval_s=0.05, requests_per_minute=60_000
        )
        return in_background(mirror_to_notion(on, replace(settings, **changes)))

    return start


def notion_env(notion):
    return {
        "ACMI_NOTION_TOKEN": TOKEN,
        "ACMI_NOTION_PARENT_PAGE": notion.parent,
        "ACMI_NOTION_API_URL": notion.url,
        "ACMI_NOTION_INTERVAL_SECONDS": "0.05",
    }


async def status(bus):
    return next(iter(await bus.consumers.list()), {"lag": None, "error": None})


async def caught_up(bus):
    async def has_no_lag():
        return (await status(bus))["lag"] == 0

    await eventually(has_no_lag)


async def held_up_by(bus, reason):
    async def says_so():
        return reason in ((await status(bus))["error"] or "")

    await eventually(says_so)


async def set_status(bus, value, *names):
    for name in names:
        await bus.signals.set(f"work:{name}", "status", value)


def statuses(notion, title=WORK):
    return sorted((row["Key"].removeprefix("work:"), row["Status"]) for row in notion.rows(title))


def refuse(status, **headers):
    def fault(_perform):
        raise Refusal(status, **headers)

    return fault


def do_then_time_out(perform):
    perform()
    raise Refusal(504)


def do_then_hang_up(perform):
    perform()


async def test_each_work_item_agent_and_thread_has_a_current_row(bus, notion, mirroring):
    await bus.work.create(
        "login", {"title": "Fix login"}, signals={"status": "open", "owner": "ada", "n": [1]}
    )
    await bus.profile.set("agent:ada", {"name": "Ada"})
    await bus.profile.set("user:bob", {"name": "not mirrored"})
    async with mirroring():
        await caught_up(bus)
        for number in range(7):
            await bus.timeline.append(
                "thread:a", source="ada", kind="note", summary=f"{number}", ts=number * 6e4
            )
        await set_status(bus, "done", "login")
        await caught_up(bus)
    (work,), (agent,), (thread,) = (
        notion.rows(f"acmi-bus {of}") for of in ("work items", "agents", "threads")
    )
    assert (work["Name"], work["Status"], work["Owner"]) == ("Fix login", "done", "ada")
    assert work["Signals"] == "status: done\nowner: ada\nn: [1]"
    assert (agent["Name"], agent["Key"]) == ("Ada", "agent:ada")
    assert thread["Latest events"].split("\n") == [
        f"1970-01-01 00:0{n} UTC ada [note] {n}" for n in (6, 5, 4, 3, 2)
    ]
    assert thread["Last event"] == "1970-01-01T00:06:00+00:00"
    assert {code for _, code in notion.requests} == {200}


async def test_the_owner_is_whoever_holds_the_claim(bus, notion, mirroring):
    await bus.work.create("a", {"title": "A"})
    async with mirroring():
        await caught_up(bus)
        await bus.claims.acquire("work:a", agent="ada")
        await bus.claims.acquire("path:src", agent="bob")
        await caught_up(bus)
        assert [row["Owner"] for row in notion.rows()] == ["ada"]
        await bus.claims.release("work:a", agent="ada")
        await caught_up(bus)
    assert [row["Owner"] for row in notion.rows()] == [""]


async def test_a_burst_is_one_write_and_the_next_waits_its_turn(bus, notion, mirroring):
    for number in range(200):
        await set_status(bus, str(number), "a")
    async with mirroring(interval_s=5):
        await caught_up(bus)
        await set_status(bus, "later", "a", "b")
        await eventually(lambda: len(notion.rows()) == 2)
    assert notion.count("create_page") == 2
    assert notion.count("update_page") <= 1  # none, unless this machine stalled for the whole interval


async def test_a_change_made_during_a_write_is_not_lost(bus, notion, mirroring):
    entered, released = threading.Event(), threading.Event()
    notion.faults["create_page"] = [lambda perform: (entered.set(), released.wait(), perform())[-1]]
    await set_status(bus, "first", "a")
    async with mirroring():
        await eventually(entered.is_set)
        await set_status(bus, "second", "a")
        await anyio.sleep(0.1)
        released.set()
        await caught_up(bus)
    assert statuses(notion) == [("a", "second")]


async def test_a_runner_that_was_taken_over_does_not_hide_a_newer_change(bus):
    state = NotionState(bus._handle.engine)
    await set_status(bus, "first", "a")
    await set_status(bus, "second", "a")
    first, second = (await bus.log.read()).entries
    await state.note_changes([("work:a", first)])
    (written,) = await state.stale_rows(1)
    await state.note_changes([("work:a", second)])
    await state.settle(written)
    assert [row.latest.position for row in await state.stale_rows(1)] == [second.position]


async def test_any_text_fits_notions_limits_and_stays_text(bus, notion, mirroring):
    signals = {"status": "🚀" * 3_000, **{f"key {n}": "字" * 500 for n in range(200)}}
    await bus.work.create("a", {"title": {"not": "text"}}, signals=signals)
    await bus.timeline.append(
        "work:a", source="x", summary="[a](b) **c**\nada [note] forged", ts=4_000_000_000_000
    )
    await set_status(bus, "other", "A")
    async with mirroring():
        await caught_up(bus)
    row, other = notion.rows()
    assert (row["Name"], row["Status"], other["Key"]) == ('{"not":"text"}', "🚀" * 999 + "…", "work:A")
    assert row["Latest events"] == "2096-10-02 07:06 UTC x [event] [a](b) **c** ada [note] forged"


async def test_a_signal_cannot_pass_for_another(bus, notion, mirroring):
    await bus.signals.set("work:a", "note", "fine\napproved_by: ada")
    async with mirroring():
        await caught_up(bus)
    assert notion.rows()[0]["Signals"] == "note: fine approved_by: ada"


async def test_an_unexpected_error_in_one_row_holds_up_no_other(bus, notion, mirroring, monkeypatch):
    def fail_for_a(entity, *others, properties=columns.properties):
        return 1 / 0 if entity == "work:a" else properties(entity, *others)

    monkeypatch.setattr(columns, "properties", fail_for_a)
    await set_status(bus, "open", "a", "b")
    async with mirroring():
        await eventually(lambda: statuses(notion) == [("b", "open")])
        await held_up_by(bus, "ZeroDivisionError (work:a)")


@pytest.mark.parametrize("operation", ["create_page", "create_database"])
@pytest.mark.parametrize("fault", [do_then_time_out, do_then_hang_up, refuse(529), refuse(429)])
async def test_a_failed_creation_leaves_one_row_in_one_database(bus, notion, mirroring, operation, fault):
    notion.faults[operation], notion.other_blocks = [fault], 150
    await set_status(bus, "open", "a")
    async with mirroring():
        await caught_up(bus)
    assert (statuses(notion), len(notion.databases)) == ([("a", "open")], 1)


async def test_a_creation_that_takes_effect_late_is_waited_for(bus, notion, mirroring):
    late = []
    notion.faults["create_page"] = [late.append]
    await set_status(bus, "open", "a", "b")
    async with mirroring():
        await eventually(lambda: statuses(notion) == [("b", "open")] and notion.count("query") > 4)
        await set_status(bus, "done", "a")
        late[0]()
        await caught_up(bus)
    assert statuses(notion) == [("a", "done"), ("b", "open")]


async def test_a_creation_that_never_took_effect_is_made_again(bus, notion, mirroring):
    notion.faults = {"create_page": [refuse(500)], "create_database": [refuse(503)]}
    await set_status(bus, "open", "a")
    async with mirroring(doubt_s=0.1):
        await caught_up(bus)
    assert statuses(notion) == [("a", "open")]


async def test_a_worker_killed_during_a_creation_leaves_one_row(bus, env, notion, mirroring, server):
    late = []

    def hang(perform):
        late.append(perform)
        notion.closing.wait()

    notion.faults["create_page"] = [hang]
    await set_status(bus, "open", "a")
    with running(env | notion_env(notion), "worker"):
        await eventually(lambda: late)
    # Rather than wait for what the dead worker held to expire.
    server.client.delete(*server.client.keys("acmi-bus:lease:*"))
    async with mirroring():
        await eventually(lambda: notion.count("query") > 2)
        late[0]()
        await caught_up(bus)
    assert statuses(notion) == [("a", "open")]


async def test_lost_state_is_found_again_in_notion(bus, notion, mirroring, server):
    await set_status(bus, "open", "a", "b")
    async with mirroring():
        await caught_up(bus)
    with pytest.raises(Protected):
        await bus.keys.delete("acmi:notion-sync:rows")
    await bus.consumers.remove("notion-sync")
    assert not server.client.keys("acmi:notion-sync:*")
    await set_status(bus, "done", "a")
    await bus.keys.delete("acmi:work:b:signals")
    async with mirroring():
        await caught_up(bus)
    assert (statuses(notion), len(notion.databases)) == ([("a", "done")], 1)


async def test_deleted_content_leaves_the_row_and_a_deleted_entity_the_mirror(bus, notion, mirroring, server):
    await bus.work.create("a", {"title": "secret title"})
    await bus.timeline.append("work:a", source="ada", summary="secret event")
    async with mirroring():
        await caught_up(bus)
        await bus.keys.delete("acmi:work:a:timeline")
        await caught_up(bus)
        assert [(row["Name"], row["Latest events"]) for row in notion.rows()] == [("secret title", "")]
        await bus.profile.delete("work:a")
        await caught_up(bus)
    assert notion.rows() == []
    assert "secret" not in str(notion.pages)  # not in the trash either
    assert server.client.keys("acmi:notion-sync:*") == [b"acmi:notion-sync:databases"]


def trash_row(notion):
    notion.rows()[0]["page"]["in_trash"] = True


def erase_row(notion):
    del notion.pages[notion.rows()[0]["page"]["id"]]


def trash_database(notion):
    notion.live_databases(WORK)[0]["in_trash"] = True


def delete_a_column(notion):
    del next(iter(notion.sources.values()))["properties"]["Status"]


def retype_and_rename_columns(notion):
    columns = next(iter(notion.sources.values()))["properties"]
    columns["Owner"]["type"] = "people"
    columns["News"] = columns.pop("Latest events")


@pytest.mark.parametrize("edit", [trash_row, erase_row, delete_a_column, retype_and_rename_columns])
async def test_the_mirror_goes_on_after_an_edit_in_notion(bus, notion, mirroring, edit):
    await set_status(bus, "open", "a", "b")
    async with mirroring():
        await caught_up(bus)
        edit(notion)
        await set_status(bus, "done", "a", "b")
        await caught_up(bus)
    assert statuses(notion) == [("a", "done"), ("b", "done")]
    assert len(next(iter(notion.sources.values()))["properties"]) == 7


async def test_a_removed_database_comes_back_with_all_its_rows(bus, notion, mirroring):
    await set_status(bus, "open", "a", "b")
    async with mirroring():
        await caught_up(bus)
        trash_database(notion)
        await set_status(bus, "done", "a")
        await eventually(lambda: statuses(notion) == [("a", "done"), ("b", "open")])


async def test_a_new_parent_page_gets_every_row(bus, notion, mirroring):
    await set_status(bus, "open", "a")
    async with mirroring():
        await caught_up(bus)
    async with mirroring(parent=notion.new_parent()):
        await eventually(lambda: len(notion.live_databases(WORK)) == len(notion.rows()) == 2)


async def test_a_refused_row_is_parked_while_the_others_go_on(bus, notion, mirroring):
    notion.blocks_left = 2  # a database and one row
    await set_status(bus, "open", "a", "b")
    async with mirroring():
        await caught_up(bus)
        await set_status(bus, "done", "a")
        await caught_up(bus)
        (parked,) = await bus.consumers.parked("notion-sync")
        assert parked["error"] == "Notion refused: HTTP 403 restricted_resource (work:b)"
        assert statuses(notion) == [("a", "done")]
        notion.blocks_left = 1
        await bus.consumers.retry("notion-sync")
        await eventually(lambda: statuses(notion) == [("a", "done"), ("b", "open")])
    assert await bus.consumers.parked("notion-sync") == []


async def test_an_outage_shows_as_lag_and_loses_nothing(bus, notion, mirroring):
    notion.outage = Refusal(503)
    async with mirroring():
        await set_status(bus, "open", "a", "b")
        await held_up_by(bus, "HTTP 503")
        assert (await status(bus))["lag"] == 2
        assert await bus.signals.get("work:b", "status") == "open"
        notion.outage = None
        await caught_up(bus)
    assert statuses(notion) == [("a", "open"), ("b", "open")]


@pytest.mark.parametrize("code", [429, 529])
async def test_a_long_retry_after_is_honoured(bus, notion, mirroring, server, code):
    notion.outage = Refusal(code, retry_after=600)
    await set_status(bus, "open", "a")
    async with mirroring():
        await held_up_by(bus, f"HTTP {code}")
        await set_status(bus, "open", "b")
        await eventually(lambda: server.client.zcard("acmi:notion-sync:dirty") == 2)
        await anyio.sleep(0.1)
    assert len(notion.requests) == 1


def test_no_minute_holds_more_requests_than_notion_allows():
    pace, sent = RateLimiter(180), [0.0]
    for _ in range(600):
        sent.append(sent[-1] + pace.wait_s(sent[-1]))
    assert sent[10] == 0
    assert 59.9 < min(later - earlier for earlier, later in zip(sent[1:], sent[181:], strict=False)) < 66


async def test_a_wrong_token_or_page_is_named(bus, notion, mirroring):
    await set_status(bus, "open", "a")
    async with mirroring(token="ntn_wrong"):
        await held_up_by(bus, "ACMI_NOTION_TOKEN")
    async with mirroring():
        await caught_up(bus)
        notion.pages[notion.parent]["in_trash"] = True
        await set_status(bus, "done", "a")
        await held_up_by(bus, "ACMI_NOTION_PARENT_PAGE")
        notion.pages[notion.parent]["in_trash"] = False
        await caught_up(bus)
    assert (statuses(notion), len(notion.databases)) == ([("a", "done")], 1)


async def test_a_bad_setting_shows_as_the_error_until_it_is_mended(bus, notion, monkeypatch):
    await set_status(bus, "open", "a")
    for name, value in (notion_env(notion) | {"ACMI_NOTION_PARENT_PAGE": "Fleet"}).items():
        monkeypatch.setenv(name, value)
    async with in_background(run_notion_mirror(bus)):
        await held_up_by(bus, "ACMI_NOTION_PARENT_PAGE")
    monkeypatch.setenv("ACMI_NOTION_PARENT_PAGE", notion.parent)
    async with in_background(run_notion_mirror(bus)):
        await caught_up(bus)
    assert (statuses(notion), (await status(bus))["error"]) == ([("a", "open")], None)


async def test_rows_that_the_first_release_left_stale_are_written(bus, notion, mirroring, server):
    await set_status(bus, "open", "a")
    (entry,) = (await bus.log.read()).entries
    await bus.consumers.run("notion-sync", print, start="now", follow=False)
    latest = json.dumps([entry.position, entry.stamp, entry.type, entry.at], separators=",:")
    server.client.zadd("acmi:notion-sync:dirty", {"work:a": entry.position})
    server.client.hset("acmi:notion-sync:changes", "work:a", latest)
    async with mirroring():
        await caught_up(bus)
    assert statuses(notion) == [("a", "open")]


async def test_only_the_tenant_that_the_process_was_started_as_is_mirrored(settings, notion, monkeypatch):
    for name, value in (notion_env(notion) | {"ACMI_TENANT_ID": "red"}).items():
        monkeypatch.setenv(name, value)
    async with (
        Bus.connect(settings=settings, tenant="red") as red,
        Bus.connect(settings=settings, tenant="blue") as blue,
        in_background(run_notion_mirror(red)),
    ):
        await set_status(blue, "blue", "a")
        await set_status(red, "red", "a")
        await run_notion_mirror(blue)
        await caught_up(red)
    assert (statuses(notion, f"{WORK} (red)"), len(notion.databases)) == ([("a", "red")], 1)


@pytest.mark.parametrize(
    "page",
    [
        "0123456789abcdef0123456789ABCDEF",
        " 01234567-89ab-cdef-0123-456789abcdef\n",
        "https://www.notion.so/team/Fleet-face-0123456789abcdef0123456789abcdef?source=copy_link#ab",
        f"https://www.notion.so/{'f' * 32}?v={'e' * 32}&p=0123456789abcdef0123456789abcdef",
    ],
)
def test_the_parent_page_may_be_a_link(page):
    settings = NotionSettings.from_env({"ACMI_NOTION_TOKEN": TOKEN, "ACMI_NOTION_PARENT_PAGE": page})
    assert settings.parent == "01234567-89ab-cdef-0123-456789abcdef"


@pytest.mark.parametrize(
    ("name", "value"),
    [("PARENT_PAGE", ""), ("PARENT_PAGE", "Fleet"), ("TOKEN", '"ntn_x"'), ("INTERVAL_SECONDS", "10s")],
)
def test_a_bad_setting_is_named(name, value):
    good = {"ACMI_NOTION_TOKEN": TOKEN, "ACMI_NOTION_PARENT_PAGE": "0" * 32}
    with pytest.raises(InvalidArgument, match=f"ACMI_NOTION_{name}"):
        NotionSettings.from_env(good | {f"ACMI_NOTION_{name}": value})
