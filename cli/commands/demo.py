import argparse
import asyncio
import json
import os
import sys
from contextlib import suppress

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from acmi_bus.bus import Bus, Unavailable
from acmi_bus.cli.commands.chain import tree
from acmi_bus.schemas.ids import COORDINATION_THREAD

_COLOURS = {"planner": "magenta", "coder": "cyan", "reviewer": "green"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--watch", action="store_true", help="keep a simulated fleet running, for the console"
    )
    parser.add_argument("--port", type=int, default=8765, help="of that console (default: 8765)")
    parser.set_defaults(service_process=True)


async def run(args: argparse.Namespace) -> None:
    if args.watch:
        from acmi_bus.cli.simulation import watch

        return await watch(args.port)
    console = Console(highlight=False, markup=False)
    async with Bus.temporary() as bus:
        console.rule(f"Three agents, three processes, one {COORDINATION_THREAD}")
        await _run_agents(console, bus)
        console.rule("The correlation chain")
        for branch, event in tree((await bus.chains.get("approved")).rows):
            console.print(
                Text.assemble(
                    (branch, "dim"), _name(event["source"]), (f" {event['kind']}: ", "dim"), event["summary"]
                )
            )
        console.rule("What the coder's next session bootstraps")
        await _show_bootstrap(console, bus)
    console.print("\nThat store is gone. To connect your own agents: acmi-bus setup --help")


def _name(agent: str, width: int = 0) -> Text:
    return Text(agent.ljust(width), style=f"bold {_COLOURS[agent]}")


async def _run_agents(console: Console, bus: Bus) -> None:
    # No setting of the user's may reach the agents, or they would write to the real store.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("ACMI_", "UPSTASH_"))}
    env |= {
        "ACMI_HOME": str(bus.settings.home),
        "ACMI_LOG_LEVEL": "error",
        "ACMI_EMBEDDING_MODEL": "off",
    }
    everyone_joined = asyncio.Barrier(len(_COLOURS))

    async def run_agent(name: str) -> None:
        pipe = asyncio.subprocess.PIPE
        command = (sys.executable, "-m", "acmi_bus.cli.demo_agents", name)
        process = await asyncio.create_subprocess_exec(*command, env=env, stdin=pipe, stdout=pipe)
        assert process.stdin and process.stdout
        try:
            async for line in process.stdout:
                step = json.loads(line)
                kind = f"{step['kind']}: " if "kind" in step else ""
                style = "dim" if step["verb"] == "hears" else ""
                console.print(
                    Text.assemble(
                        _name(name, 9), (f"{step['verb']:7}", "dim"), (kind, "yellow"), (step["text"], style)
                    )
                )
                if step["verb"] == "joins":
                    await everyone_joined.wait()
                    process.stdin.close()
            if await process.wait():
                raise Unavailable(f"the demo's {name} failed; its error is above")
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    try:
        async with asyncio.TaskGroup() as agents:
            for name in _COLOURS:
                agents.create_task(run_agent(name))
    except* Unavailable as failures:
        raise failures.exceptions[0] from None


async def _show_bootstrap(console: Console, bus: Bus) -> None:
    briefing = await bus.sessions.bootstrap("coder")
    parts = {
        "rollup": [json.dumps(briefing.rollup_latest)],
        "unread": [
            f"{message.event['source']}: {message.event['summary']}" for message in briefing.inbox.messages
        ],
        "claims": [claim["resource"] for claim in briefing.claims],
        "memories": [memory["content"] for memory in briefing.memories],
        "timeline": [event["summary"] for event in briefing.timeline_recent],
    }
    table = Table.grid(Column(style="bold"), Column(), padding=(0, 2))
    for title, lines in parts.items():
        table.add_row(title, Text("\n".join(lines)))
    console.print(table)
