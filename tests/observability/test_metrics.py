import json
import subprocess
from dataclasses import replace
from types import SimpleNamespace

from acmi_bus.bus import Bus
from acmi_bus.bus.core import keys
from acmi_bus.workers.runner import run_workers
from support.background import in_background
from support.http_client import http_tools
from support.loopback import LoopbackServer
from support.processes import eventually, run_cli
from support.programs import required


def tools_at(url, token=None):
    return http_tools(SimpleNamespace(url=url, mcp_url=f"{url}/mcp"), token)


def append_unprojected(server, stored, age_ms=0):
    """What a writer leaves when it dies just after its append."""
    seconds, microseconds = server.client.time()
    fields = {"at": seconds * 1000 + microseconds // 1000 - age_ms, "stamp": "0123456789", "event": stored}
    server.client.xadd(keys.LOG, fields, id=f"{server.client.xlen(keys.LOG) + 1}-0")


async def test_an_empty_bus_has_every_figure_and_passes_promtool(url, scrape, http):
    found = await scrape(url)
    assert (found["log_events"], found["events_total", "timeline.appended"], found["agents_alive"]) == (
        0,
        0,
        0,
    )
    assert [found["scrape_success", part] for part in ("store", "events", "consumers", "fleet")] == [1] * 4
    # Without a series before it, Prometheus would see no increase at the first failure.
    assert all(("delivery_failures_total", name) in found for name in ("webhook", "notion", "notification"))
    text = (await http.get(f"{url}/metrics")).text
    lint = subprocess.run(
        [required("promtool"), "check", "metrics"], input=text, capture_output=True, text=True
    )
    assert lint.returncode == 0, lint.stderr


async def test_another_process_is_counted_once_however_often_it_is_scraped(url, scrape, env):
    run_cli(env, "post", "thread:news", "hello", "--source", "coder", "--project", "shop")
    for _ in range(2):
        found = await scrape(url)
        assert found["events_total", "timeline.appended"] == found["log_events"] == 1
    assert 0 < found["log_bytes"] < found["redis_memory_used_bytes"]


async def test_gauges_follow_the_fleet(url, scrape, bus):
    coder, reviewer = bus.as_agent("coder"), bus.as_agent("reviewer")
    await reviewer.sessions.bootstrap()
    await coder.claims.acquire("path:src")
    for name, kind, due in (("a", "handoff", "0s"), ("b", "handoff", "1h"), ("c", "hitl-required", None)):
        await coder.timeline.append(
            "thread:agent-coordination", summary=name, kind=kind, correlation_id=name, due=due
        )
    expected = {
        "agents_alive": 2,
        "claims_held": 1,
        "handoffs_open": 2,
        "handoffs_overdue": 1,
        "needs_human": 1,
        "unread_messages": 3,
        "inboxes_behind": 1,
    }
    assert expected.items() <= (await scrape(url)).items()

    await reviewer.timeline.append(
        "thread:other", summary="mine", kind="handoff-complete", correlation_id="a"
    )
    await reviewer.inbox().ack("all")
    await coder.inbox().ack("all")
    await coder.claims.release("path:src")
    expected |= {"claims_held": 0, "handoffs_open": 1, "handoffs_overdue": 0}
    assert (expected | {"unread_messages": 0, "inboxes_behind": 0}).items() <= (await scrape(url)).items()


async def test_lag_is_reported_as_the_scrape_found_it(url, scrape, server):
    joined = json.dumps({"type": "agent.joined", "version": 1, "data": {"agent": "coder"}})
    append_unprojected(server, joined, age_ms=3_600_000)
    append_unprojected(server, "not an event")
    found = await scrape(url)
    for group in ("views", "fanout"):
        assert (found["projection_lag_events", group], found["projection_worker", group]) == (2, 0)
        assert 3_600 <= found["projection_lag_seconds", group] < 7_200
    found = await scrape(url)
    assert (found["projection_lag_events", "views"], found["projection_lag_seconds", "views"]) == (0, 0)
    assert found["parked_events"] == 2  # by each of the two groups


async def test_stuck_views_do_not_hide_their_lag(url, scrape, server, http):
    append_unprojected(server, json.dumps({"type": "from.the.future", "version": 1, "data": {}}))
    found = await scrape(url)
    assert found["projection_lag_events", "views"] == 1
    assert (found["scrape_success", "store"], found["scrape_success", "fleet"]) == (1, 0)
    assert "agents_alive" not in found
    assert (await http.get(f"{url}/console/api/pulse")).json()["lag"] == 1
    assert "upgrade" in (await http.get(f"{url}/console/api/health")).json()["stuck"]


async def test_a_consumer_shows_its_lag_and_what_it_parked(url, scrape, bus):
    async def refuse(entry):
        raise ValueError

    await bus.timeline.append("thread:news", source="coder", summary="parked")
    await bus.consumers.run("audit", refuse, attempts=1, follow=False)
    for _ in range(2):
        await bus.timeline.append("thread:news", source="coder", summary="owed")
    found = await scrape(url)
    assert (found["consumer_parked_events", "audit"], found["consumer_lag_events", "audit"]) == (1, 2)
    assert found["consumer_running", "audit"] == 0

    async def has_aged():
        return (await scrape(url))["consumer_lag_seconds", "audit"] > 0

    await eventually(has_aged)


async def test_calls_errors_and_conflicts_are_timed_and_counted(url, scrape):
    before = await scrape(url)
    async with tools_at(url) as tools:
        for agent in ("coder", "reviewer"):
            await tools.acmi_claim(agentId=agent, action="acquire", resource="deploy")
        await tools.memory_recall(query="deploy")
        await tools.refused("acmi_event", "invalid_argument", namespace="thread")
    grown = {name: value - before.get(name, 0) for name, value in (await scrape(url)).items()}
    assert grown["tool_seconds_count", "acmi_claim"] == grown["tool_calls_total", "ok", "acmi_claim"] == 2
    assert grown["tool_calls_total", "invalid_argument", "acmi_event"] == 1
    assert grown["claim_attempts_total", "granted"] == grown["claim_attempts_total", "conflict"] == 1
    assert grown["recall_seconds_count"] == grown["append_seconds_count"] == 1


async def test_no_name_that_a_caller_chooses_becomes_a_label(url, scrape):
    async with tools_at(url) as tools:

        async def series_after(name):
            await tools.acmi_event(namespace=name, id=name, source=name, kind=name, summary=name)
            await tools.acmi_claim(agentId=name, action="acquire", resource=name)
            await tools.call(f"no_tool_{name}")
            return (await scrape(url)).keys()

        assert await series_after("first") == await series_after("second")


async def test_a_token_is_needed_and_shows_only_its_tenant(url, scrape, bus, settings, http):
    tokens = bus.as_operator().tokens
    own = (await tokens.create("prometheus", read_only=True)).secret
    guest = (await tokens.create("prometheus", tenant="red", read_only=True)).secret
    async with Bus.connect(settings=replace(settings, tenant="red")) as red:
        await red.timeline.append("thread:news", source="coder", summary="only in red")
    for path in ("/metrics", "/", "/console/main.js", "/console/api/overview"):
        assert (await http.get(url + path)).status_code == 401
    of_own, of_guest = await scrape(url, own), await scrape(url, guest)
    assert (of_own["log_events"], of_guest["log_events"]) == (0, 1)
    assert "append_seconds_count" in of_own.keys() - of_guest.keys()
    for token, is_shown in ((own, False), (guest, True)):
        page = await http.get(f"{url}/console/api/overview", headers={"Authorization": f"Bearer {token}"})
        assert ("only in red" in page.text) is is_shown


async def test_failing_workers_and_deliveries_are_counted(url, scrape, bus, server):
    class Refusing(LoopbackServer):
        def answer(self, request):
            return 500, {}, {}

    async def has_grown(*name):
        return (await scrape(url)).get(name, 0) > before.get(name, 0)

    before = await scrape(url)
    with Refusing() as endpoint:
        await bus.as_operator().webhooks.add("ci", endpoint.url, thread="news")
        await bus.timeline.append("thread:news", source="coder", summary="hello")
        async with in_background(run_workers(bus)):
            await eventually(lambda: has_grown("delivery_failures_total", "webhook"))
            assert (await scrape(url))["consumer_lag_events", "webhook:ci"] == 1
            append_unprojected(server, json.dumps({"type": "from.the.future", "version": 1, "data": {}}))
            await eventually(lambda: has_grown("worker_restarts_total", "projector"))


async def test_windows_count_by_project_and_one_that_is_gone_is_no_backlog(url, scrape, bus):
    opened = [await bus.in_project(project).windows.open("codex") for project in ("shop", "shop", 'b"\\log')]
    one, two, _ = [await bus.as_window(window.name) for window in opened]
    await one.claims.acquire("path:src", project="SHOP")
    await one.timeline.append("thread:t", kind="handoff", summary="yours", to=[opened[1].name])
    await one.timeline.append("thread:t", kind="hitl-required", summary="may I?", project="*")
    expected = {
        ("windows_open", "shop"): 2,
        ("windows_open", 'b"\\log'): 1,
        ("project_claims_held", "shop"): 1,
        ("project_handoffs_open", "shop"): 1,
        ("project_needs_human", "shop"): 0,
        ("project_needs_human", ""): 1,
        "unread_messages": 1,
    }
    assert expected.items() <= (await scrape(url)).items()

    await two.windows.close(opened[1].lease)
    expected |= {("windows_open", "shop"): 1, "unread_messages": 0, "inboxes_behind": 0}
    assert expected.items() <= (await scrape(url)).items()


async def test_only_the_busiest_projects_get_series_of_their_own(url, scrape, bus):
    for number in [*range(53), 52]:
        await bus.in_project(f"p{number}").windows.open("codex")

    windows = {key[1]: value for key, value in (await scrape(url)).items() if key[0] == "windows_open"}

    assert (len(windows), windows["p52"], windows["*"], sum(windows.values())) == (52, 2, 3, 54)
