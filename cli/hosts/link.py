"""The hook's two ways to the bus. Both call the same tools as the agent does."""

import json
import re
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol
from urllib.parse import urlsplit

from acmi_bus.bus import Settings
from acmi_bus.cli.hosts.server_entry import mcp_url
from acmi_bus.schemas.errors import InvalidArgument, Unavailable

if TYPE_CHECKING:
    from acmi_bus.bus import Bus
    from acmi_bus.bus.overview.glance import Glance

Reply = dict[str, Any]


def position(cursor: str) -> int:
    """Of a cursor of `acmi_inbox`."""
    return int(re.findall(r"\d+", cursor)[0])


class Link(Protocol):
    identity: str  # differs for each store, tenant and agent

    async def glance(self, cursor: str, timeout_s: float) -> "Glance | None":
        """Comes before any call. Fails fast if the bus is down, and says what is new if that is cheap."""

    async def call(self, tool: str, **arguments: Any) -> Reply: ...

    async def close(self) -> None: ...


class RedisLink:
    """The SDK is imported by the first call, which a quiet inbox never needs."""

    def __init__(self, settings: Settings, agent: str) -> None:
        self.identity = repr((settings.redis_url, settings.tenant, agent))
        self._settings = settings
        self._agent = agent
        self._bus: Bus | None = None

    async def glance(self, cursor: str, timeout_s: float) -> "Glance":
        from acmi_bus.bus.overview.glance import glance
        from acmi_bus.bus.redis.store import Store

        store = Store(replace(self._settings, timeout_s=timeout_s))
        try:
            return await glance(store, self._agent, position(cursor), cursor.partition("-")[2])
        finally:
            await store.close()

    async def call(self, tool: str, **arguments: Any) -> Reply:
        from acmi_bus.bus import Bus
        from acmi_bus.mcp_server.toolbox import Toolbox
        from acmi_bus.mcp_server.toolsets import TOOLSETS

        self._bus = self._bus or Bus.connect(settings=self._settings, agent=self._agent)
        toolbox = Toolbox([*TOOLSETS["acmi"], *TOOLSETS["coordination"]])
        return _parse((await toolbox.call(self._bus, tool, arguments)).text)

    async def close(self) -> None:
        if self._bus:
            await self._bus.close()


class ServerLink:
    """A stateless server needs no handshake, so a call is one POST. Redirects are not followed."""

    def __init__(self, url: str, token: str, agent: str) -> None:
        from http.client import HTTPConnection, HTTPSConnection

        self.identity = repr((mcp_url(url), token or agent))
        self._url = urlsplit(mcp_url(url))
        if self._url.scheme not in ("http", "https") or not self._url.hostname:
            raise InvalidArgument("write it as https://bus.example.com", field="ACMI_URL")
        connect = HTTPSConnection if self._url.scheme == "https" else HTTPConnection
        self._connection = connect(self._url.netloc)
        self._timeout_s = 0.0
        self._agent = {} if token else {"agentId": agent}  # a token names its own agent
        self._headers = {
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
            "MCP-Protocol-Version": "2025-06-18",
        } | ({"Authorization": f"Bearer {token}"} if token else {})

    async def glance(self, cursor: str, timeout_s: float) -> None:
        self._connection.close()
        self._connection.timeout = self._timeout_s = timeout_s
        self._connection.connect()

    async def call(self, tool: str, **arguments: Any) -> Reply:
        params = {"name": tool, "arguments": self._agent | arguments}
        request = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
        self._connection.request("POST", self._url.path, request, self._headers)
        self._connection.sock.settimeout(self._timeout_s + arguments.get("wait", 0))
        response = self._connection.getresponse()
        body = response.read()
        if response.status != 200:
            raise Unavailable(f"{self._url.hostname} answered {response.status} {response.reason}")
        return _parse(json.loads(body)["result"]["content"][0]["text"])

    async def close(self) -> None:
        self._connection.close()


def _parse(text: str) -> Reply:
    reply: Reply = json.loads(text)
    if not reply.pop("ok"):
        raise Unavailable(f"{reply['tool']}: {reply['error']}")
    return reply
