import asyncio

import pytest

from acmi_bus.bus import Bus, Conflict
from acmi_bus.bus.coordination.claims.resources import covers

THREAD = "thread:agent-coordination"


async def test_a_project_hears_its_own_posts_and_those_of_none_in_order(bus):
    shop, blog = (bus.as_agent(name).in_project(name.upper()) for name in ("shop", "blog"))
    await shop.sessions.bootstrap()

    async def heard():
        return [message.event["summary"] for message in (await shop.inbox().read()).messages]

    for summary, project in enumerate([None, "blog", "Shop", "*", "blog", None]):
        await bus.timeline.append(THREAD, source="peer", summary=str(summary), project=project)
    assert await heard() == ["0", "2", "3", "5"]

    await bus.keys.delete(f"acmi:{THREAD}:timeline")
    await blog.timeline.append(THREAD, summary="after the deletion")
    assert await heard() == []
    assert (await bus.custody.verify()).differences == []


async def test_counting_unread_mail_does_not_read_other_projects_posts(bus, server):
    shop = bus.as_agent("a").in_project("shop")
    await shop.sessions.bootstrap()
    await asyncio.gather(
        *(bus.timeline.append(THREAD, source="b", summary="x", project="blog") for _ in range(3_000))
    )
    await shop.inbox().unread()

    before = server.client.info("stats")["total_net_output_bytes"]
    assert await shop.inbox().unread() == 0
    assert server.client.info("stats")["total_net_output_bytes"] - before < 5_000


@pytest.mark.parametrize(
    ("one", "other", "winners"), [("Webshop", "webshop", 1), ("shop", None, 1), ("shop", "blog", 2)]
)
async def test_paths_conflict_within_a_project_and_with_none_even_in_a_race(
    bus, settings, one, other, winners
):
    async with Bus.connect(settings=settings) as second:
        for number in range(20):
            claims = await asyncio.gather(
                bus.claims.acquire(f"path:{number}/", agent="a", project=one),
                second.in_project(other).claims.acquire(f"path:{number}/a.py", agent="b"),
            )
            assert sum(map(bool, claims)) == winners


async def test_a_claim_is_released_whatever_the_case_of_its_project(bus):
    await bus.claims.acquire("path:src", agent="a", project="Webshop")

    assert (await bus.in_project("webshop").claims.release("path:src", agent="a")).released


async def test_work_stays_in_the_project_that_made_it(bus):
    shop, blog = (bus.as_agent(name).in_project(name) for name in ("shop", "blog"))
    await shop.work.create("cart", {"title": "Cart"})
    await shop.signals.update("work:tax", {"status": "open"})
    await blog.profile.set("work:tax", {"title": "Tax"})
    await bus.work.create("chore", {"title": "For anyone"})

    assert (await blog.work.list()).rows == ["chore"]
    assert [(await blog.claims.next()).resource for _ in range(2)] == ["work:chore", None]
    assert (await blog.claims.next(project="*")).resource == "work:cart"
    with pytest.raises(Conflict, match="'shop' has a work item"):
        await blog.work.create("cart", {"title": "Cart"})


async def test_one_sentence_in_two_projects_is_two_memories(bus):
    shop, blog = bus.in_project("shop"), bus.in_project("blog")
    own, other = [await handle.memory.store("Run the linter first.") for handle in (shop, blog)]
    await bus.memory.graph.link(own["id"], other["id"])

    found = await shop.memory.recall("linter", include_neighbors=True)
    assert [item["id"] for item in found.items] == [own["id"]]
    assert len((await bus.memory.recall("linter")).items) == 2


async def test_windows_that_open_together_get_different_names(bus):
    await bus.profile.set("agent:codex-shop-2", {"role": "no window"})

    windows = await asyncio.gather(*(bus.in_project("shop").windows.open("codex") for _ in range(6)))

    assert sorted(window.name[-1] for window in windows) == list("134567")


async def test_a_window_whose_name_was_taken_cannot_keep_or_close_it(bus):
    window = await bus.windows.open("codex")
    own = await bus.as_window(window.name)
    await own.claims.acquire("path:src")

    assert not await own.windows.keep("an earlier window's lease")
    await own.windows.close("an earlier window's lease")
    assert len((await bus.claims.list()).rows) == 1 and await own.windows.keep(window.lease)


async def test_deleting_a_timeline_takes_back_mail_that_had_waited(bus):
    await bus.timeline.append("thread:t", source="peer", summary="@codex a secret")
    own = await bus.as_window((await bus.windows.open("codex")).name)
    assert await own.inbox().unread() == 1

    await bus.keys.delete("acmi:thread:t:timeline")

    assert (await own.inbox().read()).messages == []


@pytest.mark.parametrize(
    ("claimed", "path", "is_covered"),
    [
        (".", "a.py", True),
        ("src", "src/auth/a.py", True),
        ("src/a.py/x", "src/a.py", False),
        ("src/*.py", "src/auth/a.py", False),
        ("src/**/*.py", "src/a.py", True),
        ("src/**/*.py", "src/auth/a.md", False),
        ("src/*.{ts,tsx}", "src/a.tsx", True),
        ("pages/[id].tsx", "pages/[id].tsx", True),
        ("pages/[id].tsx", "pages/index.tsx", False),
        ("pages/index.tsx", "pages/[id].tsx", False),
    ],
)
def test_a_claim_covers_just_the_files_that_it_names(claimed, path, is_covered):
    assert covers(f"path:{claimed}", path) is is_covered


async def test_a_file_whose_name_is_too_long_to_claim_is_still_under_its_folders_claim(bus):
    await bus.claims.acquire("path:deep", agent="holder")

    assert await bus.claims.blocking(["deep/" + "folder/" * 200 + "a.py"], agent="editor")


async def test_a_bootstrap_leaves_out_the_paths_that_a_peer_holds_in_other_projects(bus):
    for project in ("shop", "blog"):
        await bus.claims.acquire(f"path:{project}.py", agent="script", project=project)

    briefing = await bus.in_project("shop").sessions.bootstrap("coder")

    assert briefing.peers == [{"agent_id": "script", "claims": ["path:shop.py"]}]


async def test_many_files_are_checked_as_each_is_alone_but_in_few_commands(bus, server):
    shop = bus.as_agent("checker").in_project("shop")
    for path, project in [("src/Auth", "shop"), ("web/*.ts", None), ("docs/a/b.md", "shop"), ("lib", "blog")]:
        await bus.claims.acquire(f"path:{path}", agent="other", project=project)
    near = [
        "src/auth/a.py",
        "src/b.py",
        "src/",
        "web/a.ts",
        "web/a.md",
        "docs/",
        "docs/a/b.md",
        "lib/c.py",
        "./",
    ]
    alone = {path: claim for one in near for path, claim in (await shop.claims.blocking([one])).items()}
    assert list(alone) == ["src/auth/a.py", "src/", "web/a.ts", "docs/", "docs/a/b.md", "./"]

    before = server.client.info("stats")["total_commands_processed"]
    assert await shop.claims.blocking([*near, *(f"vendor/{n}/x.py" for n in range(500))]) == alone
    assert server.client.info("stats")["total_commands_processed"] - before < 200
