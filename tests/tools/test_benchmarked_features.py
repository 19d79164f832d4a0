"""The benchmarks are run by hand, so this keeps their tables of features true to the SDK and the tools."""

from benchmarks import features
from benchmarks.harness import Report
from benchmarks.interfaces import Interface, Timer
from benchmarks.used_store import AGENT, PERSON, PROJECT, fill
from support.mcp_client import in_process_tools


async def test_each_benchmarked_call_does_its_job(bus, settings):
    await fill(settings, 500)
    shop, report = bus.in_project(PROJECT), Report()
    timer = Timer(report, shop.as_agent("agent1"))
    await timer.other.windows.open(features.GROUP)
    callers = {
        shop.as_agent(AGENT): (features.reads, features.writes, features.archived),
        shop.as_person(PERSON): (features.people,),
    }
    for caller, tables in callers.items():
        async with in_process_tools(caller) as tools:
            interfaces = [
                Interface("sdk", lambda call, caller=caller: call(caller)),
                Interface(
                    "tool", lambda tool, tools=tools: getattr(tools, tool["name"])(**tool["arguments"])
                ),
            ]
            for table in tables:
                await timer.table("", table, interfaces, 1)

    assert [name for name, figures, *_ in report.rows if figures.startswith("–")] == []
    requests = [*(await shop.fleet.handoffs()).rows, *(await shop.people.questions()).rows]
    # Those that were made to be answered have ids of their own.
    assert {row["correlationId"][:4] for row in requests} == {"evt-"}
