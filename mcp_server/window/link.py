"""A window's two ways to the bus: its own connection, or a shared server. Both go through the tools."""

import asyncio
import json
import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol
from urllib.parse import quote

from pydantic_core import from_json

from acmi_bus.bus import Bus, Forbidden, Unavailable
from acmi_bus.mcp_server import brief
from acmi_bus.mcp_server.toolbox import Answer, Toolbox, failure
from acmi_bus.mcp_server.toolsets import TOOLSETS
from acmi_bus.schemas import limits

Reply = dict[str, Any]


class Who(NamedTuple):
    """With neither, a call is the connection's own agent's, in no project."""

    window: str | None = None
    project: str | None = None


class Link(Protocol):
    identity: str  # differs for each store, tenant and agent

    async def call(self, who: Who, tool: str, arguments: Mapping[str, Any]) -> Answer: ...


async def ask(link: Link, who: Who, tool: str, **arguments: Any) -> Reply:
    reply: Reply = from_json((await link.call(who, tool, arguments)).text)
    if not reply.pop("ok"):
        raise (Forbidden if reply["code"] == Forbidden.code else Unavailable)(reply["error"])
    return reply


async def project_name(link: Link, who: Who, wanted: str, **arguments: Any) -> str:
    return str((await ask(link, who, "window_project", name=wanted, **arguments))["project"])


class OwnLink:
    def __init__(self, bus: Bus) -> None:
        self.identity = repr((bus.settings.redis_url, bus.settings.tenant, bus.caller.agent))
        self._bus = bus
        self._handles = {Who(): bus}
        self._toolbox = Toolbox([*TOOLSETS["acmi"], *TOOLSETS["coordination"]])  # whatever ACMI_TOOLSETS says

    async def bus_for(self, who: Who) -> Bus:
        if who not in self._handles:
            bus = await self._bus.as_window(who.window) if who.window else self._bus
            self._handles[who] = bus.in_project(who.project)
        return self._handles[who]

    async def call(self, who: Who, tool: str, arguments: Mapping[str, Any]) -> Answer:
        return await self._toolbox.call(await self.bus_for(who), tool, arguments)


class ServerLink:
    """A stateless server needs no handshake, so a call is one POST. Redirects are not followed."""

    def __init__(self, url: str, token: str, agent: str | None, timeout_s: float) -> None:
        import httpx2

        self.identity = repr((url, token or agent))
        self.url = url
        self._timeout_s = timeout_s
        self._lost = httpx2.HTTPError
        # A token decides the agent. The name goes with it so that the server refuses a person's token here.
        credential = {"X-Acmi-Agent": quote(agent or "")} | (
            {"Authorization": f"Bearer {token}"} if token else {}
        )
        self.client = httpx2.AsyncClient(headers=credential, timeout=httpx2.Timeout(timeout_s, read=None))
        self._headers = {
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
            "MCP-Protocol-Version": "2025-06-18",
            brief.HEADER: "full",  # hooks read these replies too; the window makes the host's brief
            "Mcp-Session-Id": secrets.token_hex(16),  # a delete is confirmed by the session that previewed it
        }

    async def call(self, who: Who, tool: str, arguments: Mapping[str, Any]) -> Answer:
        request = {
            "jsonrpc": "2.0",
            "id": 1,
            "method": "tools/call",
            "params": {"name": tool, "arguments": arguments},
        }
        named = {"X-Acmi-Window": who.window, "X-Acmi-Project": who.project}
        headers = self._headers | {name: quote(value) for name, value in named.items() if value}
        try:
            async with asyncio.timeout(
                3 * self._timeout_s + limits.WAIT_SECONDS * bool(arguments.get("wait"))
            ):
                response = await self.client.post(self.url, content=json.dumps(request), headers=headers)
            if "result" in (reply := response.json()):
                return Answer(reply["result"]["content"][0]["text"], reply["result"].get("isError", False))
            refusal = Forbidden if response.status_code in (401, 403) else Unavailable
            return failure(refusal(reply["error"]["message"]), tool)
        except (self._lost, TimeoutError, ValueError, LookupError) as error:
            return failure(
                Unavailable(f"no answer from {self.url} ({type(error).__name__}); try again"), tool
            )
