"""Two clients of `/mcp`: the SDK's, and a bare one that shows status codes."""

import json
from contextlib import asynccontextmanager

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from support.mcp_client import Tools

OLDER, NEWEST = "2025-06-18", "2026-07-28"


def bearer(token):
    return {"Authorization": f"Bearer {token}"} if token else {}


def plain_http(**options):
    """It loads no certificates, which would take longer than most tests."""
    return httpx2.AsyncClient(**{"timeout": 60, "verify": False, "trust_env": False} | options)


@asynccontextmanager
async def http_tools(service, token=None, *, headers=None, auth=None, verify=False, **client_options):
    async with (
        plain_http(headers=bearer(token) | (headers or {}), auth=auth, verify=verify) as http,
        Client(streamable_http_client(service.mcp_url, http_client=http), **client_options) as client,
    ):
        yield Tools(client)


def rpc(method, params=None, *, token=None, revision=OLDER, headers=None):
    """The arguments of a POST that makes one request, with no handshake before it."""
    params = dict(params or {})
    own = {"Accept": "application/json, text/event-stream", "MCP-Protocol-Version": revision}
    if revision == NEWEST:
        params["_meta"] = {
            "io.modelcontextprotocol/protocolVersion": revision,
            "io.modelcontextprotocol/clientCapabilities": {},
        }
        own |= {"Mcp-Method": method} | ({"Mcp-Name": params["name"]} if "name" in params else {})
    return {
        "json": {"jsonrpc": "2.0", "id": 1, "method": method, "params": params},
        "headers": own | bearer(token) | (headers or {}),
    }


def tool_call(name, arguments=None, **options):
    return rpc("tools/call", {"name": name, "arguments": arguments or {}}, **options)


def tool_reply(response):
    assert response.status_code == 200, response.text
    return json.loads(response.json()["result"]["content"][0]["text"])
