"""The SDK's MCP client, against our server."""

import json
from contextlib import asynccontextmanager
from dataclasses import replace

from mcp import Client, StdioServerParameters

from acmi_bus.mcp_server.server import build_server
from acmi_bus.mcp_server.toolbox import Toolbox
from acmi_bus.mcp_server.toolsets import TOOLSETS
from support.processes import ACMI_BUS


class Tools:
    """`await tools.acmi_get(namespace=..., id=...)` is the reply of a call that must succeed."""

    def __init__(self, client):
        self.client = client
        self.last_text = ""

    async def call(self, name, /, **arguments):
        result = await self.client.call_tool(name, arguments)
        (block,) = result.content
        self.last_text = block.text
        reply = json.loads(block.text)
        assert reply["ok"] is not result.is_error
        return reply

    async def refused(self, name, code, /, **arguments):
        """The error of a call that must fail with `code`."""
        reply = await self.call(name, **arguments)
        assert (reply["ok"], reply.get("code"), reply.get("tool")) == (False, code, name), reply
        return reply["error"]

    def __getattr__(self, name):
        async def succeed(**arguments):
            reply = await self.call(name, **arguments)
            assert reply["ok"], reply
            return reply

        return succeed


@asynccontextmanager
async def stdio_tools(env, **client_options):
    """`acmi-bus mcp` as a process. It takes a second or two to start."""
    async with Client(
        StdioServerParameters(command=ACMI_BUS, args=["mcp"], env=env), **client_options
    ) as client:
        yield Tools(client)


@asynccontextmanager
async def in_process_tools(bus):
    """The same server, with every toolset, inside the test's process."""
    toolbox = Toolbox([tool for tools in TOOLSETS.values() for tool in tools])
    bus = bus.as_caller(replace(bus.caller, is_client=True))
    async with Client(build_server(toolbox, lambda _: bus)) as client:
        yield Tools(client)
