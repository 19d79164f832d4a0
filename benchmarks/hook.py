"""What hooks cost a host."""

import asyncio
import json
import shlex
import statistics
import subprocess
import sys
import tempfile
from itertools import count
from pathlib import Path

from benchmarks.harness import OUR_SERVER, Call, RedisServer, Report, medians, ms, stdio_client
from tests.support.processes import run_cli

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # the hosts' drivers import each other from there

from support.hosts.desk import Desk
from support.hosts.script import Edit, HostTool, Write

_ROUNDS = 5


def process(command: list[str], env: dict[str, str], event: str = "", *, speaks: bool = False) -> Call:
    fields = json.dumps({"hook_event_name": event, "session_id": "benchmark"})

    async def run_it() -> None:
        done = await asyncio.to_thread(
            subprocess.run, command, input=fields, env=env, capture_output=True, text=True, check=True
        )
        # A hook that fails is silent too, so its log must be empty as well.
        if done.stderr or bool(done.stdout) != speaks:
            raise RuntimeError(f"{command} printed {done.stdout!r} and {done.stderr!r}")

    return run_it


async def command_hook(report: Report, desk: Desk, redis: RedisServer) -> None:
    """This process plays Gemini CLI, whose hooks are commands."""
    run_cli(desk.env, "setup", "gemini", "--write")
    (group,) = json.loads((desk.home / ".gemini/settings.json").read_text())["hooks"]["AfterTool"]
    command, env = shlex.split(group["hooks"][0]["command"]), desk.env | {"ACMI_LOG_LEVEL": "info"}
    hook = process(command, env, "AfterTool")
    async with stdio_client([*OUR_SERVER, "--host", "gemini"], desk.env) as server:
        await process(command, env, "SessionStart", speaks=True)()
        await server.call("acmi_claim", action="acquire", resource="path:src/")
        base, ours = await medians(
            process([sys.executable, "-c", "import redis"], env), hook, times=report.size(40, 5)
        )

        async def commands_for_a_hook() -> int:
            before = redis.client.info("stats")["total_commands_processed"]
            await hook()
            return int(redis.client.info("stats")["total_commands_processed"] - before - 1)  # less the INFO

        # The median, since the window's own upkeep falls into a few.
        commands = statistics.median([await commands_for_a_hook() for _ in range(report.size(21, 5))])
    report.figure('`python -c "import redis"`', ms(base))
    report.target("A hook that is a command", ours / base, at_most=0.4, detail=ms(ours))
    report.target("Sent to Redis by a hook with no news", commands, at_most=0, unit="commands")


def claude_code(report: Report, with_us: Desk, without_us: Desk) -> None:
    """From the model's reply to the host's next request. Two windows take turns, so that drift hits both."""
    with_us.set_up("claude-code")
    windows = [desk.open("claude-code", desk.repository("shop")) for desk in (without_us, with_us)]
    names, calls = (f"{number}.py" for number in count()), report.size(20, 3)
    samples: dict[str, list[list[float]]] = {"Read": [[], []], "Edit": [[], []]}
    for round_ in range(_ROUNDS + 1):
        files = [next(names) for _ in range(calls)]
        for index, window in enumerate(windows):
            steps = {
                "Read": [HostTool("Read", {"file_path": str(window.folder / file)}) for file in files],
                "Edit": [Edit(file, "old", "new") for file in files],
            }
            window.turn("Write.", [Write(file, "old\n") for file in files])
            for tool, its_steps in steps.items():
                results = window.turn("Go on.", its_steps).results
                samples[tool][index] += [result.seconds for result in results if round_]  # after a warm-up
            if (window.folder / files[-1]).read_text() != "new\n":
                raise RuntimeError(f"the edit failed: {results[-1].text}")
    if errors := windows[1].hook_errors():
        raise RuntimeError(f"hooks failed: {errors}")
    for tool, both in samples.items():
        base, ours = map(statistics.median, both)
        name = f"Claude Code's {tool}, against the same without acmi-bus"
        report.target(name, ours / base, at_most=1.5, detail=f"{ms(ours)} against {ms(base)}")


async def run(report: Report) -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer() as redis,
        Desk(Path(folder, "with"), ACMI_REDIS_URL=redis.url, ACMI_EMBEDDING_MODEL="static") as desk,
        Desk(Path(folder, "without")) as bare,
    ):
        await command_hook(report, desk, redis)
        if (Desk.installed / "node_modules/.bin/claude").exists():
            claude_code(report, desk, bare)
        else:
            report.figure(
                "Claude Code's tool calls", "not run: `sh ops/dev/hosts.sh claude-code` installs it"
            )
