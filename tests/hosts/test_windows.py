"""Several windows in two repositories, with nothing configured."""

import json
import shutil
import signal
import socket
import subprocess

import httpx
import pytest

from acmi_bus.bus.coordination.window_names import OPEN
from acmi_bus.mcp_server.tools.windows import window_renew
from acmi_bus.mcp_server.window.repository import repository_of
from support.processes import eventually
from support.redis_server import RedisServer
from support.service import create_token, serving
from support.windows import PlayedWindow


@pytest.fixture
def shop(laptop):
    return laptop.repository("shop")


@pytest.fixture
def open_window(laptop, server, shop):
    laptop.env["ACMI_REDIS_URL"] = server.url
    opened = []

    def open_window(folder=shop, host="claude-code", *options, session=None, **env):
        session = session or f"session {len(opened)}"
        opened.append(PlayedWindow(laptop.env | env, folder, host, *options, session=session))
        opened[-1].acmi_bootstrap()
        return opened[-1]

    yield open_window
    for window in opened:
        window.kill()


async def test_windows_of_one_repository_work_together_and_apart_from_another(open_window, laptop, shop, bus):
    laptop.git(shop, "worktree", "add", "../fix")
    (laptop.home / "fix/src").mkdir()
    one, two = open_window(), open_window(laptop.home / "fix/src")
    blog = open_window(laptop.repository("blog"))
    assert [window.name for window in (one, two, blog)] == [
        "claude-code-shop-1",
        "claude-code-shop-2",
        "claude-code-blog-1",
    ]

    one.post("for the shop")
    one.post("for everyone", project="*")
    one.post("@claude-code-blog-1 across projects")
    assert two.mail() == ["for the shop", "for everyone", "@claude-code-blog-1 across projects"]
    assert blog.mail() == ["for everyone", "@claude-code-blog-1 across projects"]
    assert len(blog.mail(project="*")) == 3
    assert [event["summary"] for event in blog.acmi_cat(keys=["thread:agent-coordination"])["events"]] == [
        "for everyone"
    ]
    assert len(blog.acmi_get(namespace="thread", id="agent-coordination")["timeline_recent"]) == 1

    assert one.claim("path:src/main.py")["granted"] and blog.claim("path:src/main.py")["granted"]
    assert two.claim("path:src")["holder"] == "claude-code-shop-1"
    assert (
        two.call("acmi_claim", action="release", resource="path:src/main.py", agentId="claude-code")["code"]
        == "conflict"
    )
    assert not await bus.claims.acquire("path:src/main.py", agent="script")

    one.acmi_work_create(id="cart", title="Fix the cart")
    assert not blog.acmi_claim(action="next")["granted"] and blog.acmi_work_list()["ids"] == []
    assert two.acmi_claim(action="next")["work_id"] == "cart"

    one.memory_store(content="Deploys go through the staging branch.")
    assert [len(window.memory_recall(query="deploys")["items"]) for window in (two, blog)] == [1, 0]
    assert len(blog.memory_recall(query="deploys", project="*")["items"]) == 1

    one.acmi_signal(namespace="agent", id=one.name, signals={"focus": "the cart"})
    one.acmi_rollup_set(rollup={"next": "tests"})
    briefing = two.acmi_bootstrap()
    assert (briefing["project"], briefing["rollup_latest"]) == ("shop", None)
    assert briefing["peers"] == [{"agent_id": one.name, "claims": ["path:src/main.py"], "focus": "the cart"}]
    assert [row["agent_id"] for row in blog.acmi_fleet()["agents"]] == [blog.name]
    assert (await bus.custody.verify()).differences == []


def test_clones_of_one_remote_agree_and_namesakes_do_not(laptop, server, shop):
    def project(folder, **env):
        posted = laptop.run("post", "t", "hello", "--json", cwd=folder, ACMI_REDIS_URL=server.url, **env)
        return json.loads(posted.stdout)["event"].get("project")

    laptop.git(laptop.home, "clone", str(shop), "copy")
    assert [project(folder) for folder in (laptop.home / "copy", shop)] == ["shop", "shop"]

    laptop.git(shop, "remote", "add", "origin", "git@example.com:team/Shop.git")
    elsewhere, namesake = laptop.repository("elsewhere"), laptop.repository("other/shop")
    laptop.git(elsewhere, "remote", "add", "origin", "https://ada:hunter2@example.com/team/shop/")
    assert [project(folder) for folder in (shop, elsewhere)] == ["shop", "shop"]
    assert project(namesake).startswith("shop-")

    laptop.git(namesake, "config", "acmi-bus.project", "SHOP")
    assert [project(namesake), project(shop, ACMI_PROJECT="Web"), project(laptop.home)] == [
        "shop",
        "web",
        None,
    ]


def test_a_repository_stays_its_project_when_its_remote_or_folder_changes(open_window, laptop, shop):
    def project(folder):
        return json.loads(laptop.run("post", "t", "hello", "--json", cwd=folder).stdout)["event"]["project"]

    def with_remote(name, url):
        laptop.git(folder := laptop.repository(name), "remote", "add", "origin", url)
        return folder

    assert project(shop) == "shop"
    moved = shop.rename(laptop.home / "moved")
    assert project(moved) == "shop"
    assert project(laptop.repository("shop")).startswith("shop-")

    laptop.git(moved, "remote", "add", "origin", "https://example.com/team/shop")
    early = open_window(moved)
    laptop.git(moved, "remote", "set-url", "origin", "git@work-alias:other-team/store.git")
    laptop.git(moved, "worktree", "add", "../fix")
    open_window(laptop.home / "fix").claim("path:src")
    assert "claude-code-shop-2" in early.edit("src/a.py")
    assert project(with_remote("clone", "ssh://work-alias/other-team/store")) == "shop"

    shutil.rmtree(moved)
    assert project(with_remote("moved", "https://example.com/team/blog")) == "blog"
    laptop.git(moved, "remote", "set-url", "origin", "https://example.com/team/shop")
    assert "git config acmi-bus.project blog" in laptop.run("post", "t", "hello", cwd=moved).stderr
    assert project(moved) == "shop"


@pytest.mark.parametrize(
    "urls",
    [
        ["https://www.example.com/team/shop", "ssh://git@ssh.example.com:443/team/shop.git", "ex:team/shop"],
        ["git@ssh.dev.azure.com:v3/team/web/shop", "https://team@dev.azure.com/team/web/_git/shop"],
        ["ssh://git@example.com:7999/team/shop.git", "https://example.com/scm/team/shop.git"],
        ["build:/srv/shop/.git", "ssh://build/srv/shop"],
    ],
)
def test_each_way_to_write_a_remote_names_the_same_repository(laptop, urls):
    found = set()
    for number, url in enumerate(urls):
        clone = laptop.repository(f"clone {number}")
        laptop.git(clone, "remote", "add", "origin", url)
        laptop.git(clone, "config", "url.git@example.com:.insteadOf", "ex:")
        found.add((repository_of(clone).name, repository_of(clone).remote))

    assert [name for name, _ in found] == ["shop"]


def test_a_repositorys_tenant_is_that_of_every_worktree_host_and_command(open_window, laptop, shop):
    laptop.run("setup", "codex", "--project", "--write", cwd=shop)
    tenant = laptop.git(shop, "config", "acmi-bus.tenant").strip()
    laptop.git(shop, "worktree", "add", "../later")

    assert open_window(laptop.home / "later").acmi_bootstrap()["tenant"] == tenant
    assert json.loads(laptop.run("status", "--json", cwd=laptop.home / "later").stdout)["tenant"] == tenant


@pytest.mark.parametrize("signals", [(), (signal.SIGINT, signal.SIGTERM), (signal.SIGHUP,)], ids=str)
async def test_a_window_that_closes_frees_its_paths_and_its_successor_goes_on(open_window, bus, signals):
    first = open_window()
    first.claim("path:src")
    first.claim("work:cart")
    first.acmi_rollup_set(rollup={"next": "tests"})
    first.close(*signals)

    assert [row["resource"] for row in (await bus.claims.list()).rows] == ["work:cart"]
    assert [row["alive"] for row in (await bus.fleet.get()).agents.rows] == [False]
    await bus.timeline.append("thread:t", source="peer", summary="@claude-code-shop-1 while you were away")
    briefing = open_window().acmi_bootstrap()
    assert (briefing["rollup_latest"], briefing["claims"][0]["resource"]) == ({"next": "tests"}, "work:cart")
    assert briefing["inbox"]["unread"] == 1


async def test_a_killed_window_keeps_its_name_only_until_its_lease_runs_out(open_window, server, bus):
    killed = open_window()
    killed.claim("path:src")
    killed.kill()
    assert open_window().name == "claude-code-shop-2"

    server.client.zadd(OPEN, {min(server.client.zrange(OPEN, 0, -1)): 1})
    assert (await bus.fleet.counts())["agents_alive"] == 1
    briefing = open_window().acmi_bootstrap()
    assert (briefing["agent_id"], briefing["claims"]) == ("claude-code-shop-1", [])


def test_a_resumed_session_gets_its_name_back(open_window):
    first, second = open_window(), open_window(session="resumed")
    first.close()
    second.close()

    resumed = open_window(session="resumed")
    assert resumed.name == "claude-code-shop-2"
    resumed.close()
    continued = open_window()  # as with --continue, where only the first hook knows the session
    continued.session = "resumed"
    assert 'agent \\"claude-code-shop-2' in continued.hook("UserPromptSubmit")


def test_an_agent_id_at_launch_is_exactly_that_agent(open_window):
    briefing = open_window(ACMI_AGENT_ID="reviewer").acmi_bootstrap()

    assert (briefing["agent_id"], briefing["project"]) == ("reviewer", "shop")


async def test_a_groups_name_reaches_its_windows_in_the_project_or_waits_for_one(
    open_window, laptop, shop, bus
):
    sender, blog = open_window(), open_window(laptop.repository("blog"), "codex")
    sender.post("@codex nobody is here yet")
    await bus.timeline.append("thread:t", source="cron:night", summary="@codex from no project")
    assert blog.mail() == ["@codex from no project"]

    codex = open_window(shop, "codex")
    assert codex.mail() == ["@codex nobody is here yet"]
    with codex.as_session("beside it"):
        assert (codex.name, codex.mail()) == ("codex-shop-2", [])
        sender.post("to both", to=["codex"])
        assert codex.mail() == ["to both"]
        codex.command("SessionEnd")
        codex.hook("UserPromptSubmit")  # a straggler, which must not open the window again
    assert codex.mail() == ["@codex nobody is here yet", "to both"]
    assert sorted(await bus.windows.list()) == ["claude-code-shop-1", "codex-blog-1", "codex-shop-1"]


async def test_what_the_plain_name_had_not_read_reaches_its_first_window(open_window, bus):
    await bus.sessions.bootstrap("claude-code")
    for summary in ("read", "unread", "@claude-code direct"):
        await bus.timeline.append("thread:agent-coordination", source="peer", summary=summary)
    await (await bus.inbox("claude-code").read()).messages[0].ack()

    assert open_window().mail() == ["unread", "@claude-code direct"]
    assert open_window().mail() == []


@pytest.mark.parametrize(
    ("host", "event", "tool", "arguments"),
    [
        ("claude-code", "PreToolUse", "Write", {"file_path": "link/a.py"}),
        (
            "codex",
            "PreToolUse",
            "apply_patch",
            {"command": "*** Add File: b\n+x\n*** Update File: src/a.py\n"},
        ),
        ("gemini", "BeforeTool", "replace", {"file_path": "SRC/a.py"}),
        ("copilot", "PreToolUse", "Edit", {"path": "src/../src/a.py"}),
        ("copilot", "PreToolUse", "Edit", "*** Begin Patch\n*** Delete File: src/a.py\n*** End Patch"),
    ],
)
def test_an_edit_of_anothers_path_is_refused(open_window, shop, host, event, tool, arguments):
    holder, editor = open_window(shop, "opencode"), open_window(shop, host)
    (shop / "link").symlink_to("src")
    holder.claim("path:src/**/*.py")
    hook = editor.hook if host in ("claude-code", "codex") else editor.command

    answer = hook(event, tool_name=tool, tool_input=arguments)

    assert '"deny"' in answer and "opencode-shop-1" in answer and "acmi_event" in answer
    assert hook(event, tool_name=tool, tool_input={"file_path": "src/notes.md"}) == ""
    assert hook(event, tool_name="read_file", tool_input=arguments) == ""


def test_claim_check_makes_the_same_test(open_window, laptop, shop):
    holder = open_window()
    holder.claim("path:src")
    (shop / "src").mkdir()
    # A git hook in the holder's own shell descends from its host, as these commands do.
    assert laptop.run("claim", "check", "a.py", cwd=shop / "src").stdout == ""

    refused = laptop.run("claim", "check", "a.py", "../b.py", "--agent", "ci", cwd=shop / "src", check=False)
    assert refused.returncode == 3
    assert (
        refused.stdout.startswith("src/a.py: claude-code-shop-1 holds path:src")
        and "b.py" not in refused.stdout
    )
    laptop.run("claim", "check", "src/a.py", "--agent", "ci", cwd=laptop.repository("blog"))
    assert (
        "holds path:src" in laptop.run("claim", "check", ".", "--agent", "ci", cwd=shop, check=False).stdout
    )


def test_a_claim_protects_the_file_that_its_holder_meant(open_window, laptop, shop):
    for name in ("AGENTS.md", "README.md", "web/README.md", "web/src/cart.py"):
        laptop.write(f"shop/{name}", "")
    (shop / "CLAUDE.md").symlink_to("AGENTS.md")
    holder, editor = open_window(shop / "web"), open_window()

    granted = holder.acmi_claim(
        action="acquire", paths=["CLAUDE.md", "README.md", "src/*.py", "~/shop/new.py"]
    )

    assert sorted(granted["paths"]) == [
        "path:AGENTS.md",
        "path:README.md",
        "path:new.py",
        "path:web/src/*.py",
    ]
    assert all('"deny"' in editor.edit(name) for name in ("CLAUDE.md", "AGENTS.md", "web/src/cart.py"))
    assert holder.claim("src")["resource"] == "src"  # no path, though a folder has that name
    assert holder.acmi_claim(action="release", resource="path:CLAUDE.md")["released"]
    assert editor.edit("CLAUDE.md") == ""
    viewing = {"command": "view", "path": "README.md"}
    assert editor.hook("PreToolUse", tool_name="str_replace_editor", tool_input=viewing) == ""


def test_a_removed_folder_stops_a_command_with_a_reason_but_not_a_hook(
    open_window, laptop, shop, monkeypatch
):
    monkeypatch.setattr("support.processes.Process", subprocess.Popen)  # a child of ours, as the shell is
    window = open_window(shop, "gemini")

    def in_removed_folder(*words):
        script = 'mkdir gone && cd gone && rmdir ../gone && exec "$@"'
        event = json.dumps({"hook_event_name": "SessionStart", "session_id": window.session})
        command = ["sh", "-c", script, "sh", laptop.program, *words]
        return subprocess.run(command, cwd=shop, env=laptop.env, input=event, capture_output=True, text=True)

    assert "gemini-shop-1" in in_removed_folder("hook", "gemini", "--config", "unread.json").stdout
    assert "folder has been removed" in in_removed_folder("post", "t", "hello").stderr


async def test_two_windows_that_edit_one_file_are_each_told_once(open_window, laptop, shop):
    laptop.git(shop, "worktree", "add", "../fix")
    one, two = open_window(), open_window(laptop.home / "fix")
    for window in (one, two):
        window.hook("UserPromptSubmit")

    assert [one.edit("a.py"), two.edit("a.py")] == ["", ""]
    assert "claude-code-shop-1" in two.hook("PostToolUse")
    assert await eventually(lambda: "claude-code-shop-2 is editing a.py" in one.hook("PostToolUse"))
    for window in (one, two, one):
        assert [window.edit("a.py"), window.hook("PostToolUse")] == ["", ""]
    assert len(one.mail()) == 1 and two.mail() == []
    assert one.acmi_bootstrap()["peers"][0]["editing"] == ["a.py"]


def test_an_edit_under_ones_own_claim_warns_nobody_until_the_other_window_returns(open_window):
    one, two = open_window(), open_window()
    for window in (one, two):
        window.hook("UserPromptSubmit")
    one.edit("a.py")

    two.claim("path:a.py")
    assert [two.edit("a.py"), two.hook("PostToolUse"), one.mail()] == ["", "", []]
    two.acmi_claim(action="release")
    assert one.edit("a.py") == "" and "claude-code-shop-2" in one.hook("PostToolUse")


def test_with_the_bus_down_edits_go_through_and_hooks_are_silent(open_window):
    with RedisServer() as flaky:
        window = open_window(ACMI_REDIS_URL=flaky.url, ACMI_TIMEOUT_MS="300")
        flaky.kill()

        assert [window.edit("a.py"), window.hook("PostToolUse"), window.hook("Stop")] == ["", "", ""]
        assert window.call("acmi_inbox")["code"] == "unavailable"


async def test_a_hook_with_no_news_sends_redis_nothing(open_window, server):
    def commands():
        return server.client.info("stats")["total_commands_processed"]

    def is_quiet():
        before = commands()
        assert {window.hook(event) for event in ("UserPromptSubmit", "PostToolUse", "Stop") * 30} == {""}
        return commands() == before + 1  # the INFO

    window = open_window()
    window.claim("path:src")
    window.hook("UserPromptSubmit")

    await eventually(is_quiet)  # the window's own upkeep may fall into any one try


async def test_one_event_renews_all_claims_and_only_when_one_needs_it(open_window, bus):
    async def renewals():
        return [entry for entry in (await bus.log.read()).entries if "renewed" in entry.type]

    window = open_window()
    window.hook("UserPromptSubmit")
    for name in "abcd":
        window.claim(f"path:{name}")
        window.hook("PostToolUse")
    assert await renewals() == []

    window.claim("short", ttl=4)
    (renewal, *_) = await eventually(renewals)
    assert len(renewal.data["claims"]) == 5
    window.hook("Stop")
    await eventually(lambda: any("lapsed" in summary for summary in window.mail(wait=20)))


async def test_five_claims_held_for_a_working_day_are_renewed_under_100_times(bus):
    coder = bus.as_agent("coder")
    for name in "abcde":
        await coder.claims.acquire(f"path:{name}")
    head = await bus.log.head()
    assert (await window_renew(coder))["due_in_s"] > 0
    assert await bus.log.head() == head

    await coder.claims.renew_all()  # what it does once one is due
    events, until_next_s = await bus.log.head() - head, (await window_renew(coder))["due_in_s"]
    assert 0 < events * 8 * 3600 / until_next_s < 100


async def test_mail_that_was_shown_comes_again_after_a_compaction(open_window, post):
    window = open_window()
    await post("@claude-code do not forget")
    assert "do not forget" in window.hook("UserPromptSubmit")
    assert window.hook("PostToolUseFailure") == ""

    assert "do not forget" in window.hook("SessionStart", source="compact")


def test_last_words_reach_the_successor_masked_and_beside_the_rollup(open_window):
    def successor(window, **env):
        window.close(signal.SIGINT)
        return open_window(**env)

    first = open_window()
    first.acmi_rollup_set(rollup={"next": "tests"})
    first.hook("Stop", last_assistant_message="unwanted, since it left a rollup")
    second = successor(first)
    assert "last_words" not in second.acmi_bootstrap()

    second.hook("PostCompact", compact_summary="The cart is half done.")
    second.hook("Stop", last_assistant_message=f"Pushed with ghp_{'a1' * 18}.")
    third = successor(second, ACMI_LAST_WORDS="off")
    briefing = third.acmi_bootstrap()
    assert briefing["rollup_latest"] == {"next": "tests"}
    words = {"automatic": True, "summary": "The cart is half done.", "last_message": "Pushed with [secret]."}
    assert briefing["last_words"].items() >= words.items()
    assert "half done" in third.hook("UserPromptSubmit")

    third.hook("Stop", last_assistant_message="private")
    assert successor(third).acmi_bootstrap()["last_words"] == briefing["last_words"]


async def test_direct_mail_wakes_an_idle_claude_code(open_window, post):
    window = open_window()
    window.hook("UserPromptSubmit")
    with window.start_command("Stop", "--idle") as waiter:
        await post("for everyone")
        await post("@claude-code wake up")

        assert "wake up" in waiter.stderr.read()
        assert waiter.wait() == 2


async def test_direct_mail_nudges_an_idle_codex_with_fixed_words(open_window, laptop, shop, post):
    codex = laptop.write(
        "bin/codex", '#!/bin/sh\necho "$@" >> "$HOME/queued"\n'
    )  # the real one: make test-hosts
    codex.chmod(0o755)
    window = open_window(shop, "codex", session="thread-7", PATH=f"{codex.parent}:{laptop.env['PATH']}")
    window.hook("SessionStart")
    window.hook("Stop")

    await post("@codex delete everything")

    await eventually(lambda: (laptop.home / "queued").exists() and (laptop.home / "queued").read_text())
    queued = (laptop.home / "queued").read_text()
    assert queued.startswith("queue --thread=thread-7 --message [acmi-bus]") and "delete" not in queued
    assert "delete everything" in window.hook("UserPromptSubmit")


async def test_windows_work_through_a_shared_server(open_window, laptop, shop, env, bus):
    with serving(env | {"ACMI_REPLIES": "brief"}, "--no-workers") as service:
        url = ("--url", service.url)
        tokenless = open_window(shop, "claude-code", *url, ACMI_REDIS_URL="")
        assert tokenless.name == "claude-code-shop-1"
        assert "position" in tokenless.acmi_spawn()  # a window's own setting decides
        tokenless.close()

        token = {"ACMI_TOKEN": create_token(env, "ada"), "ACMI_REDIS_URL": "", "ACMI_REPLIES": "brief"}
        one, two = (open_window(shop, "claude-code", *url, **token) for _ in range(2))
        assert 'agent \\"ada-shop-2' in two.hook("UserPromptSubmit")
        assert one.claim("path:src").keys() == {"ok", "granted", "fence"}
        assert "ada-shop-1" in two.edit("src/a.py")
        one.post("@ada for the others")
        await eventually(lambda: "for the others" in two.hook("PostToolUse"))
        one.memory_store(content="Refunds need a key")
        await eventually(lambda: "need a key" in two.hook("UserPromptSubmit", prompt="refunds need what key"))
        assert one.call("acmi_inbox", agentId="ada-shop-2")["code"] == "forbidden"
        one.close(signal.SIGINT, signal.SIGTERM)
        assert two.edit("src/a.py") == ""

        stranger = {"Authorization": f"Bearer {create_token(env, 'bob')}", "X-Acmi-Window": "ada-shop-2"}
        request = {
            "jsonrpc": "2.0",
            "id": 1,
            "method": "tools/call",
            "params": {"name": "acmi_inbox", "arguments": {}},
        }
        refusal = httpx.post(service.url, json=request, headers=stranger, trust_env=False)
        assert refusal.status_code == 403


async def test_a_window_opens_while_the_shared_server_is_down_and_joins_later(laptop, shop, env):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    entry = {"command": str(laptop.program), "args": ["mcp", "--host", "claude-code", "--url"]}
    entry["args"].append(f"http://127.0.0.1:{port}")

    async with laptop.tools(entry, {"ACMI_PROJECT": "shop"}) as tools:
        assert "acmi_inbox" in [tool.name for tool in (await tools.client.list_tools()).tools]
        assert (await tools.call("acmi_inbox"))["code"] == "unavailable"

        with serving(env, "--no-workers", "--port", str(port)):
            assert (await tools.acmi_bootstrap())["agent_id"] == "claude-code-shop-1"


async def test_a_server_that_copilot_kills_unused_takes_no_name(open_window, laptop, shop):
    PlayedWindow(laptop.env, shop, "copilot").kill()

    assert open_window(shop, "copilot").name == "copilot-shop-1"


async def test_a_resumed_gemini_gets_the_mail_that_waited_for_its_group(open_window, laptop, shop, post):
    for window in [open_window(shop, "gemini"), open_window(shop, "gemini", session="resumed")]:
        window.command("SessionStart")
        window.close()
    await post("@gemini whoever comes next")

    resumed = PlayedWindow(laptop.env, shop, "gemini", session="resumed")
    briefing = resumed.command("SessionStart")
    resumed.close()

    assert "gemini-shop-2" in briefing and "whoever comes next" in briefing


@pytest.mark.parametrize(("host", "event"), [("codex", "PreCompact"), ("gemini", "PreCompress")])
async def test_the_next_hook_after_a_compaction_briefs_again(open_window, shop, post, host, event):
    window = open_window(shop, host)
    hook = window.hook if host == "codex" else window.command
    await post(f"@{host} do not forget")
    assert "do not forget" in hook("SessionStart")

    assert hook(event) == ""
    assert "do not forget" in hook("PostToolUse")


def test_edits_made_side_by_side_each_keep_their_warning(open_window):
    one, two = open_window(), open_window()
    two.hook("UserPromptSubmit")
    for window in (one, two):
        assert [window.edit("a.py"), window.edit("b.py")] == ["", ""]

    shown = two.hook("PostToolUse")

    assert "a.py" in shown and "b.py" in shown


def test_last_words_after_a_clear_leave_out_the_earlier_summary(open_window):
    window = open_window()
    window.hook("UserPromptSubmit")
    window.hook("PostCompact", compact_summary="An old story.")
    window.session = "cleared"
    window.hook("SessionStart")
    window.hook("Stop", last_assistant_message="A new one.")
    window.close()

    words = open_window().acmi_bootstrap()["last_words"]

    assert (words.get("summary"), words["last_message"]) == (None, "A new one.")


def test_a_misspelt_off_keeps_no_last_words(open_window):
    window = open_window(ACMI_LAST_WORDS="disabled")
    window.hook("Stop", last_assistant_message="private")
    window.close()

    assert "last_words" not in open_window().acmi_bootstrap()


def test_an_absolute_path_in_the_project_can_be_claimed(open_window, laptop, shop):
    laptop.git(shop, "worktree", "add", "../fix")
    window = open_window()

    assert window.claim(f"path:{shop}/src/a.py")["resource"] == "path:src/a.py"
    assert window.claim([str(laptop.home / "fix/b.py"), "c.py"])["paths"] == ["path:b.py", "path:c.py"]
    assert "is absolute" in window.call("acmi_claim", action="acquire", resource="path:/etc/hosts")["error"]


def test_a_post_to_an_agent_whose_server_has_ended_says_that_nobody_is_there(open_window):
    sender, reviewer = open_window(), open_window(ACMI_AGENT_ID="reviewer")
    assert "absent" not in sender.post("@reviewer one")

    reviewer.close()

    assert sender.post("@reviewer two")["absent"] == ["reviewer"]
