import argparse
import asyncio
import json
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import TaskGroup
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from acmi_bus.bus import Bus
from acmi_bus.cli.commands.chain import tree

_FILE, _WORK = "src/auth/session.py", "login-timeout"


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
        try:
            async with anyio.create_task_group() as tasks:
                await _play(console, bus.settings.home, tasks)
        except* SystemExit:  # how the console stops when its reader, such as `head`, has gone
            raise SystemExit(1) from None
        console.rule("The correlation chain")
        for branch, event in tree((await bus.chains.get("fixed")).rows):
            source, kind = (event["source"], "bold"), (f" {event['kind']}: ", "dim")
            console.print(Text.assemble((branch, "dim"), source, kind, event["summary"]))
    console.print("\nThat store is gone. To connect your own windows: acmi-bus setup --write")


async def _play(console: Console, home: Path, tasks: TaskGroup) -> None:
    from acmi_bus.cli.demo_windows import DemoWindow, new_repository  # slow, and `--help` need not wait

    shop, blog = new_repository(home / "shop"), new_repository(home / "blog")
    console.rule("Three windows in two repositories, with nothing configured")
    places = [("claude-code", shop), ("claude-code", shop), ("codex", blog)]
    windows = await asyncio.gather(*(DemoWindow(console, *place).open(tasks) for place in places))
    lead, coder, writer = sorted(windows, key=lambda window: window.name)

    console.rule("Mail stays in its project")
    await lead.call("acmi_work_create", id=_WORK, title="Sessions expire after five minutes")
    await lead.post("coord-broadcast", "The login timeout blocks 2.4", "release")
    await lead.post("handoff", f"@{coder.name} fix work:{_WORK}", "fix", "release")
    await coder.read_mail()
    await writer.read_mail()
    await coder.post("handoff-ack", "On it", "taken", "fix")

    console.rule("A claim stops others' edits, in its project")
    await coder.claim(f"work:{_WORK}")
    await coder.claim("path:src/auth")
    for window in (coder, writer, lead):
        await window.edit(_FILE)

    console.rule("A window closes, and the next takes its place")
    await coder.call("memory_store", content="SESSION_TTL is in minutes, but was read as seconds")
    await coder.call("acmi_rollup_set", rollup={"done": "the fix", "next": "a regression test"})
    await coder.close()
    coder.tell("closes", "leaving a memory and a rollup")
    await lead.edit(_FILE)
    await lead.post("question", f"@{coder.name} is it tested?", "tested", "taken")
    successor = await DemoWindow(console, "claude-code", shop).open(tasks)
    console.print(_briefing_table(successor.briefing))
    await successor.call("acmi_work_signal", id=_WORK, signals={"status": "done"})
    await successor.post("handoff-complete", "Fixed, with a test", "fixed", "fix")
    await asyncio.gather(lead.close(), writer.close(), successor.close())


def _briefing_table(briefing: dict[str, Any]) -> Table:
    parts = {
        "rollup": [json.dumps(briefing["rollup_latest"])],
        "unread": [f"{message['source']}: {message['summary']}" for message in briefing["inbox"]["messages"]],
        "claims": [claim["resource"] for claim in briefing["claims"]],
        "memories": [memory["content"] for memory in briefing["memories"]],
        "peers": [peer["agent_id"] for peer in briefing["peers"]],
    }
    table = Table.grid(Column(style="bold"), Column(), padding=(0, 2))
    for title, lines in parts.items():
        table.add_row(f"  {title}", Text("\n".join(lines)))
    return table
