"""What a search finds, through the SDK, the tool and the command."""

import json
from dataclasses import replace

import pytest

from acmi_bus.bus import Bus, Caller, InvalidArgument, NotFound, TooLarge
from acmi_bus.schemas import limits
from support.processes import run_cli

DEPLOY = "deploy:2027-01-05T09:30:00Z"


async def post(bus, summary, entity="thread:ops", **fields):
    posted = await bus.timeline.append(entity, source="writer", summary=summary, **fields)
    return "post", str(posted.position)


@pytest.mark.parametrize("padding", [0, 512], ids=["in the tail", "in the index"])
async def test_it_finds_what_was_meant(bus, find, pad, padding):
    coder = bus.as_agent("coder")
    await bus.profile.set("work:payments", {"title": "Retry the Gateway"})
    await bus.signals.update("work:payments", {"note": "ask finance"})
    await coder.claims.acquire("path:src/auth")
    memory = ("memory", (await bus.memory.store("Payments time out after 30 s"))["id"])
    deploy = await post(bus, "shipped", correlation_id=DEPLOY)
    mention = await post(bus, "@nobody 支付网关超时了", payload={"trace": [{"line": "Straße 4021"}]})
    on_thread = await bus.timeline.append("thread:payments-team", source="writer", summary="hello")
    await pad(padding)

    expected = {
        "payments": [("work", "payments"), ("thread", "payments-team"), memory],
        "gateway FINANCE": [("work", "payments")],
        "coder": [("agent", "coder"), ("claim", "path:src/auth")],
        "@coder": [("agent", "coder")],
        "path:src/auth": [("claim", "path:src/auth")],
        "src/auth/login.py": [("claim", "path:src/auth")],
        memory[1]: [memory],
        DEPLOY: [deploy],
        on_thread.event["correlationId"]: [("post", str(on_thread.position))],
        "@nobody": [mention],
        "网关": [mention],
        "超": [mention],
        "STRASSE 402": [mention],
        "shipped 网关": [],
        "@somebody": [],
    }
    assert {words: await find(words) for words in expected} == expected
    exact = [hit["exact"] for words in ("payments", DEPLOY) for hit in (await bus.search(words)).rows]
    assert exact == [True, False, False, True]


async def test_things_are_found_as_they_are_now(bus, find, pad):
    await bus.profile.set("work:a", {"title": "walrus"})
    await bus.profile.set("work:a", {"title": "narwhal"})
    coder = bus.as_agent("coder")
    await coder.claims.acquire("walrus-lock")
    await coder.claims.release("walrus-lock")
    await pad()
    assert (await find("walrus"), await find("narwhal")) == ([], [("work", "a")])


async def test_work_is_found_by_a_word_that_is_all_over_the_log(bus, find, pad):
    await bus.profile.set("work:barn", {"title": "Stack the hay"})
    await pad(2_400)
    assert await find("hay", types=["work"]) == [("work", "barn")]


async def test_pages_of_any_size_hold_each_hit_once(bus, find, pad):
    expected = []
    for number in range(4):
        await bus.profile.set(f"work:{number}", {"title": "otter"})
        expected[:0] = [await post(bus, "otter"), await post(bus, "otters")][::-1]
        await pad(150)
    expected[:0] = [("work", str(number)) for number in range(4)]
    for limit in (1, 3, 4, 12, 13):
        assert await find("otter", limit=limit) == expected
    assert ((await bus.search("otter")).total, (await bus.search("otter", limit=5)).total) == (12, None)


async def test_filters(bus, find, pad):
    old = await post(bus, "otter", ts=1_600_000_000_000, kind="Big Decision", tags=["river"])
    other = await post(bus, "otter", entity="work:Sea Life")
    memory = ("memory", (await bus.memory.store("otter"))["id"])
    await pad()
    assert await find("otter", types=["memory"]) == [memory]
    assert await find("otter", entities=["work:Sea Life"]) == [other]
    assert await find("otter", entities=["thread:ops", "work:Sea Life"], source="agent:writer") == [
        other,
        old,
    ]
    assert await find("otter", kind="Big Decision", tag="river") == [old]
    assert (await find("otter", since="1h"), await find("otter", until="1h")) == ([memory, other], [old])


async def test_a_project_finds_its_own_and_what_has_none(bus, find, settings):
    expected = {}
    for name in ("shop", "blog", "*"):
        own = bus.as_agent(f"of-{name.strip('*')}").in_project(name)
        await own.profile.set(f"work:{own.caller.agent}", {"title": "otter"})
        await own.claims.acquire(f"path:otter/{own.caller.agent}")
        memory = await own.memory.store(f"otter {name}")
        expected[name] = {
            await post(own, "otter"),
            ("memory", memory["id"]),
            ("work", own.caller.agent),
            ("claim", f"path:otter/{own.caller.agent}"),
        }
    shop = bus.in_project("shop")
    assert set(await find("otter", shop)) == expected["shop"] | expected["*"]
    assert set(await find("otter", project="Blog")) == expected["blog"] | expected["*"]
    assert len(await find("otter", shop, project="*")) == 12
    async with Bus.connect(settings=replace(settings, tenant="other")) as other:
        assert await find("otter", other) == []


async def test_a_read_only_token_can_search_and_learns_no_fence(bus, pad):
    claim = await bus.as_agent("coder").claims.acquire("otter")
    await pad()
    found = await bus.as_caller(Caller("reader", bound=True, read_only=True)).search("otter")
    assert len(found.rows) == 1
    assert claim.fence not in json.dumps(found.rows)


async def test_a_call_that_runs_out_of_time_gives_a_cursor(bus, find, pad, monkeypatch):
    first = await post(bus, "otter")
    await pad()
    monkeypatch.setattr(limits, "SEARCH_SECONDS", -1)
    found = await bus.search("otter")
    assert (found.rows, found.total, found.next_cursor is None) == ([], None, False)
    assert await find("otter") == [first]


@pytest.mark.parametrize("is_new", [False, True], ids=["a timeline of ours", "one of its own"])
async def test_what_another_program_wrote_is_named_until_it_is_adopted(bus, server, tools, is_new):
    await post(bus, "ours")
    assert (await bus.search("otter")).unsearched == []
    thread = "theirs" if is_new else "ops"
    server.client.zadd(f"acmi:thread:{thread}:timeline", {json.dumps({"message": "an ötter"}): 5})
    server.client.sadd("acmi:thread:list", thread)
    assert "adopt" in (await tools.acmi_cat(query="ötter"))["not_searched"][0]
    assert (await tools.acmi_cat(keys=[f"thread:{thread}"], query="ötter"))["count"] == 1
    await bus.custody.adopt()
    found = await bus.search("ötter")
    assert ([hit["excerpt"] for hit in found.rows], found.unsearched) == (["an ötter"], [])


@pytest.mark.parametrize("has_foreign", [False, True])
async def test_a_search_of_timelines_keeps_their_order_far_back(bus, server, pad, has_foreign):
    for number, ts in enumerate([3, 1, 2, 2, 2]):
        await post(bus, f"otter {number}", f"thread:{'ab'[number % 2]}", ts=1_600_000_000_000 + ts)
    await pad(1_500, "thread:a")
    await post(bus, "otter 5", "thread:b")
    if has_foreign:
        server.client.zadd("acmi:thread:a:timeline", {json.dumps({"summary": "otter 6"}): 5})
    for limit in (1, 2, 50):
        seen, cursor = "", None
        while cursor or not seen:
            page = await bus.timeline.search(
                ["thread:a", "thread:b"], query="otter", limit=limit, cursor=cursor
            )
            seen, cursor = seen + "".join(row["summary"][-1] for row in page.rows), page.next_cursor
        assert seen == "504321" + "6" * has_foreign


@pytest.mark.parametrize(
    ("words", "options", "error", "field"),
    [
        (" ", {}, InvalidArgument, "query"),
        ("a" * 2_001, {}, TooLarge, "query"),
        ("a", {"types": "post"}, InvalidArgument, "types"),
        ("a", {"types": ["work"], "kind": "note"}, InvalidArgument, "types"),
        ("a", {"entities": "thread:a"}, InvalidArgument, "entities"),
        ("a", {"cursor": "nonsense"}, InvalidArgument, "cursor"),
        ("a", {"limit": 0}, InvalidArgument, "limit"),
    ],
)
async def test_bad_input_is_named(bus, words, options, error, field):
    with pytest.raises(error) as refused:
        await bus.search(words, **options)
    assert refused.value.field == field


async def test_a_post_is_read_whole_by_its_position(bus):
    traceback = "line\n" * 2_400 + "KeyError: otter @coder"
    await bus.profile.set("agent:coder", {})
    await post(bus, traceback)
    (hit,) = (await bus.search("keyerror")).rows
    assert hit["excerpt"].startswith("…") and hit["excerpt"].endswith("KeyError: otter @coder")
    whole = await bus.timeline.at(hit["position"])
    assert (whole.entity, whole.event["summary"], whole.recipients) == ("thread:ops", traceback, ["coder"])
    await bus.keys.delete("acmi:thread:ops:timeline")
    for position in (0, 1, hit["position"], 10**9):
        with pytest.raises(NotFound):
            await bus.timeline.at(position)


async def test_the_tool_pages_within_its_budget(bus, tools):
    await bus.profile.set("work:a", {"title": "otter"})
    for number in range(6):
        await post(bus, f"{number} otter " + "x" * (5_000 if number == 3 else 200))
    pages = [await tools.acmi_cat(query="otter", max_bytes=1_000)]
    while cursor := pages[-1].get("next_cursor"):
        pages.append(await tools.acmi_cat(keys=[], query="otter", max_bytes=1_000, cursor=cursor))
    assert pages[0]["things"] == [{"type": "work", "id": "a", "excerpt": "otter", "state": "ready"}]
    assert [event["summary"][0] for page in pages for event in page["events"]] == list("543210")
    (whole,) = [page["truncated"]["first_row"] for page in pages if "truncated" in page]
    assert "x" * 5_000 in json.dumps(await getattr(tools, whole["tool"])(**whole["arguments"]))
    assert "query" in await tools.refused("acmi_cat", "invalid_argument")


async def test_the_command(bus, env):
    await bus.profile.set("work:a", {"title": "otter"})
    await post(bus, "older otter")
    await post(bus, "an \x1b[31m otter")
    shown = run_cli(env, "search", "OTTER", "-n", "2")
    work, latest = shown.stdout.splitlines()
    assert work == "work a (ready)  otter"
    assert latest.startswith("post 3 ") and latest.endswith("thread:ops  writer [event]  an \\x1b[31m otter")
    rest = json.loads(run_cli(env, "search", "otter", "--json", "--cursor", shown.stderr.split()[-1]).stdout)
    assert ([hit["excerpt"] for hit in rest["hits"]], rest["next_cursor"]) == (["older otter"], None)
    nothing = run_cli(env, "search", "otter", "--in", "elsewhere", status=1)
    assert (nothing.stdout, nothing.stderr) == ("", "Nothing was found.\n")


async def test_an_accent_is_found_whether_or_not_it_is_a_character_of_its_own(bus, find, pad):
    for summary in ("Cafe\u0301 menu", "caf\u00e9 bill"):
        await bus.timeline.append("thread:t", source="a", summary=summary)
    await pad()

    assert await find("CAF\u00c9") == await find("cafe\u0301") == [("post", "2"), ("post", "1")]
