import re
import subprocess

from acmi_bus.cli.simulation import Simulation
from support.background import in_background
from support.processes import eventually, running


async def test_the_simulated_fleet_keeps_shipping_past_the_end_of_its_script(bus):
    async def has_shipped_enough():
        return await bus.timeline.size("thread:releases") > 20

    async with in_background(Simulation(bus, step_s=0.001).run()):
        await eventually(has_shipped_enough, timeout_s=120)
    kinds = {event["kind"] for event in (await bus.chains.get("index-104")).rows}
    assert {"handoff", "handoff-complete", "hitl-required", "hitl-resolved", "shipped"} <= kinds
    assert not (await bus.as_operator().custody.verify()).differences


async def test_the_simulated_fleet_outlasts_a_person_who_frees_its_claims(bus):
    async def has_freed_some():
        claims = (await bus.claims.list()).rows
        freed.extend([await bus.as_person("ada").claims.free(claim["resource"]) for claim in claims])
        return len(freed) > 10

    async def has_shipped():
        return await bus.timeline.size("thread:releases") > shipped + 6

    freed = []
    async with in_background(Simulation(bus, step_s=0.001).run()):
        await eventually(has_freed_some)
        shipped = await bus.timeline.size("thread:releases")
        await eventually(has_shipped)


async def test_watch_serves_a_busy_console_from_a_store_that_it_removes(env, server, http, tmp_path):
    (scratch := tmp_path / "t").mkdir()
    arguments = ("demo", "--watch", "--port", 0)
    with running(env | {"TMPDIR": str(scratch)}, *arguments, stdout=subprocess.PIPE, text=True) as demo:
        try:
            url = re.search(r"http://\S+/", demo.stdout.readline())[0]

            async def posts():
                return (await http.get(f"{url}console/api/overview")).json()["posts"]["rows"]

            assert (await eventually(posts))[-1]["source"] == "planner"
            assert list(scratch.iterdir())
        finally:
            demo.terminate()
        assert demo.wait(60) == 0
    assert not list(scratch.iterdir())
    assert not server.client.keys()
