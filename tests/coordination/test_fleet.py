import pytest

from acmi_bus.bus.coordination.presence import WRITES
from acmi_bus.bus.coordination.work.items import UNESCALATED
from acmi_bus.bus.core.caller import Caller
from acmi_bus.bus.legacy.adoption import Adoption
from acmi_bus.bus.overview.fleet import SECTIONS
from support.processes import cli_json, run_cli


async def alive(bus):
    return {row["agent_id"]: row["alive"] for row in (await bus.fleet.get()).agents.rows}


async def test_any_write_shows_its_agent_as_alive(bus):
    await bus.timeline.append("thread:t", source="agent:poster", summary="@mentioned hello")
    await bus.timeline.append("thread:t", source="user:ada", summary="not an agent")
    await bus.signals.update("agent:heartbeat", {"status": "busy"})
    await bus.sessions.spawn("spawned")
    await bus.claims.acquire("deploy", agent="claimant")
    await bus.as_agent("manager").signals.update("agent:managed", {"status": "paused"})
    await bus.profile.set("agent:registered", {})

    assert await alive(bus) == dict.fromkeys(["poster", "heartbeat", "spawned", "claimant", "manager"], True)
    await bus.keys.delete("acmi:agent:heartbeat:signals")
    assert "heartbeat" not in await alive(bus)


async def test_an_agent_that_only_ever_waited_is_gone_once_it_exits(bus):
    await bus.inbox("listener").read(wait_s=0.01)
    assert await alive(bus) == {"listener": True}

    await bus.fleet.note_exit("listener")
    assert await alive(bus) == {"listener": False}
    assert (await bus.fleet.get()).counts["agents_alive"] == 0


async def test_an_agent_is_silent_after_15_minutes_unless_it_waits(bus, server):
    for name, minutes in (("recent", 14), ("silent", 16), ("waiting", 16), ("with-token", 16)):
        await bus.sessions.spawn(name)
        await bus._handle.engine.views.current()
        server.client.zincrby(WRITES, -minutes * 60_000, name)
    head = await bus.log.head()

    await bus.inbox("waiting").read(wait_s=0.01)
    await bus.as_caller(Caller("with-token", bound=True, read_only=True)).inbox().read(wait_s=0.01)
    await bus.as_caller(Caller(read_only=True)).inbox("silent").read(wait_s=0.01)
    await bus.inbox("silent").read()

    assert await alive(bus) == {"recent": True, "silent": False, "waiting": True, "with-token": True}
    assert (await bus.fleet.counts())["agents_alive"] == 3 and await bus.log.head() == head


async def test_silent_work_is_escalated_once_for_each_silence(bus):
    async def stalled(since):
        return [row["work_id"] for row in (await bus.fleet.get(stalled_after=since)).stalled_work.rows]

    await bus.work.create("silent", {}, signals={"owner": "a"})
    await bus.work.create("finished", {}, signals={"status": "done"})
    await bus.work.create("busy", {})
    cutoff = (await bus.fleet.get()).now
    while (await bus.timeline.append("work:busy", source="b", summary="progress")).event["ts"] <= cutoff:
        pass
    await bus.timeline.append("work:finished", source="b", summary="an afterthought")

    assert (await stalled("48h"), await stalled(cutoff)) == ([], ["silent"])
    assert (await bus.fleet.sweep()).stalled_work == 0
    assert [(await bus.fleet.sweep(stalled_after=cutoff)).stalled_work for _ in range(2)] == [1, 0]
    (message,) = (await bus.inbox("a").read()).messages
    assert message.event["source_key"] == "acmi:thread:agent-coordination:timeline"
    assert await stalled(cutoff) == ["silent"]

    last = await bus.timeline.append("work:silent", source="a", summary="back")
    assert (await bus.fleet.sweep(stalled_after=last.event["ts"])).stalled_work == 2


async def test_a_large_fleet_stays_within_the_budget_and_each_section_pages_to_its_end(bus, tools):
    def writes(number):
        agent = f"agent-{number}"
        yield bus.work.create(f"w{number}", {"title": "t" * 200})
        yield bus.claims.acquire(f"n{number}", agent=agent)
        for kind in ("handoff", "hitl-required"):
            yield bus.timeline.append("thread:t", source=agent, kind=kind, summary="s" * 400)

    await bus.batch(*[write for number in range(120) for write in writes(number)])

    overview = await tools.acmi_fleet(stalledAfter="0s", max_bytes=6000)
    assert len(tools.last_text.encode()) <= 6000 and all(overview[name] for name in SECTIONS)
    assert set(overview["counts"].values()) == {120, 0}
    for name in SECTIONS:
        arguments, rows, page = overview["truncated"][name]["arguments"], [], {"next_cursor": None}
        while "next_cursor" in page:
            page = await tools.acmi_fleet(**arguments, cursor=page["next_cursor"], max_bytes=8000)
            rows += page[name]
        assert len(rows) == len(set(map(str, rows))) == 120, name


@pytest.mark.parametrize("arguments", [{"cursor": "abc"}, {"stalledAfter": "a while"}, {"section": "all"}])
async def test_a_bad_argument_is_refused(tools, arguments):
    assert next(iter(arguments)) in await tools.refused("acmi_fleet", "invalid_argument", **arguments)


async def test_the_commands_claim_and_show_the_fleet_and_history(bus, env):
    created = await bus.work.create("w", {"title": "Clear \x9b2J"})
    await bus.timeline.append("work:w", source="a", kind="handoff", summary="@b \x1b[31mred", due="0s")

    claim = cli_json(env, "claim", "next", "--agent", "a")
    lost = run_cli(env, "claim", "acquire", "work:w", "--agent", "b", status=3)
    fleet = run_cli(env, "fleet", "--stalled-after", "0s", "--sweep").stdout
    assert "held by 'a'" in lost.stdout and claim["work_id"] == "w"
    assert all(text in fleet for text in ("overdue requests 1", "alive", "work:w", "OVERDUE", "Clear"))
    assert claim["fence"] in run_cli(env, "claim", "renew", "--agent", "a").stdout
    assert "Released work:w" in run_cli(env, "claim", "release", "--fence", claim["fence"]).stdout

    history = run_cli(env, "history", "work:w").stdout
    assert "claim.released" in history and not {"\x1b", "\x9b"} & set(fleet + history)
    assert cli_json(env, "history", "work:w", "--position", created.position)["signals"] is None


async def test_an_adopted_item_shows_as_stalled_but_is_escalated_only_once_the_fleet_has_used_it(bus, server):
    await bus.work.create("native", {})
    for name in ("old", "resumed", "native"):
        server.client.set(f"acmi:work:{name}:profile", '{"title":"By acmi-mcp"}')
        await bus._handle.part(Adoption).document(f"acmi:work:{name}:profile")
    await bus.timeline.append("work:resumed", source="a", summary="picking this up")

    assert (await bus.fleet.sweep(stalled_after="0s")).stalled_work == 2
    rows = (await bus.fleet.get(stalled_after="0s")).stalled_work.rows
    assert {row["work_id"]: row["escalated"] for row in rows} == {
        "old": False,
        "resumed": True,
        "native": True,
    }
    assert server.client.zcard(UNESCALATED) == 0  # or the worker would never rest


async def test_bootstrap_keeps_the_claims_that_expire_soonest(bus, tools):
    await bus.batch(
        *[bus.claims.acquire(f"n{number}", agent="a", ttl_s=600 + number) for number in range(30)]
    )

    reply = await tools.acmi_bootstrap(agentId="a")

    assert [row["resource"] for row in reply["claims"]] == [f"n{number}" for number in range(25)]
    assert "claims" in reply["truncated"]
