"""The demo's windows. It plays their hosts: each has a real `acmi-bus mcp --host …`, run in a repository."""

import json
import logging
import os
import sys
from pathlib import Path
from typing import Any, Self

import anyio
from anyio.abc import TaskGroup, TaskStatus
from mcp import Client, StdioServerParameters
from mcp_types import TextContent
from rich.console import Console
from rich.text import Text

# With these, a window would reach the user's own store or repository, or take up the user's session.
_USERS_OWN = ("ACMI_", "UPSTASH_", "GIT_", "CLAUDE_CODE_")
_SETTINGS = {"ACMI_LOG_LEVEL": "error", "ACMI_EMBEDDING_MODEL": "off", "GIT_CONFIG_GLOBAL": os.devnull}
_COLOURS = {"claude-code-shop-1": "magenta", "claude-code-shop-2": "cyan"}

logging.getLogger("client").setLevel(logging.ERROR)  # MCP's client warns that the hooks' tool is not listed


def new_repository(folder: Path) -> Path:
    """The least that git takes for a repository, so that the demo also runs where git is not installed."""
    for part in ("objects", "refs"):
        (folder / ".git" / part).mkdir(parents=True)
    (folder / ".git/HEAD").write_text("ref: refs/heads/main\n")
    return folder.resolve()


class DemoWindow:
    def __init__(self, console: Console, host: str, repository: Path) -> None:
        self._console, self._host, self._folder = console, host, repository
        self._closing, self._closed = anyio.Event(), anyio.Event()

    async def open(self, tasks: TaskGroup) -> Self:
        self._client: Client = await tasks.start(self._serve)
        self.briefing = await self.call("acmi_bootstrap")
        self.name: str = self.briefing["agent_id"]
        self.tell("opens", f"in the project {self.briefing['project']}")
        return self

    async def _serve(self, task_status: TaskStatus[Client]) -> None:
        env = {name: value for name, value in os.environ.items() if not name.startswith(_USERS_OWN)}
        env |= _SETTINGS
        env["ACMI_HOME"] = str(self._folder.parent)  # the repositories are in the store's folder
        words = ["-m", "acmi_bus.cli", "mcp", "--host", self._host]
        server = StdioServerParameters(command=sys.executable, args=words, env=env, cwd=self._folder)
        async with Client(server) as client:
            task_status.started(client)
            await self._closing.wait()
        self._closed.set()

    async def close(self) -> None:
        self._closing.set()
        await self._closed.wait()

    def tell(self, verb: str, text: str) -> None:
        name = (f"{self.name:19}", f"bold {_COLOURS.get(self.name, 'green')}")
        self._console.print(Text.assemble(name, (f"{verb:7}", "dim"), text))

    async def _answer(self, tool: str, arguments: dict[str, Any]) -> Any:
        (block,) = (await self._client.call_tool(tool, arguments)).content
        assert isinstance(block, TextContent)
        return json.loads(block.text or "{}")

    async def call(self, tool: str, **arguments: Any) -> Any:
        if not (reply := await self._answer(tool, arguments))["ok"]:
            raise RuntimeError(f"the demo's {tool} failed: {reply['error']}")
        return reply

    async def post(self, kind: str, summary: str, own_id: str, parent: str | None = None) -> None:
        thread = {"namespace": "thread", "id": "agent-coordination"}
        chain = {"correlationId": own_id, "parentCorrelationId": parent}
        await self.call("acmi_event", **thread, **chain, kind=kind, summary=summary)
        self.tell("posts", f"{kind}: {summary}")

    async def read_mail(self) -> None:
        mail = await self.call("acmi_inbox")
        for message in mail["messages"]:
            self.tell(
                "hears", f"{'direct mail' if message['direct'] else 'a broadcast'} from {message['source']}"
            )
        if mail["messages"]:
            await self.call("acmi_inbox", ack=mail["ack_token"])
        else:
            self.tell("hears", "nothing")

    async def claim(self, resource: str) -> None:
        claim = await self.call("acmi_claim", action="acquire", resource=resource)
        self.tell("claims", f"{resource}: {'granted' if claim['granted'] else claim['reason']}")

    async def edit(self, path: str) -> None:
        """Runs the hook that a host runs before an edit."""
        edit = {"tool_name": "Edit", "tool_input": {"file_path": str(self._folder / path)}}
        answer = await self._answer(
            "acmi_hook", {"hook_event_name": "PreToolUse", "cwd": str(self._folder), **edit}
        )
        refusal = answer.get("hookSpecificOutput", {}).get("permissionDecisionReason")
        self.tell("edits", f"{path}: {'refused' if refusal else 'allowed'}")
        if refusal:
            self._console.print(refusal, style="yellow")
