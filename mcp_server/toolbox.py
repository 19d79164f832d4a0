"""Calls tools, and gives every reply the same shape."""

import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pydantic_core import to_json

from acmi_bus.bus import Bus, telemetry
from acmi_bus.mcp_server.tool import Tool
from acmi_bus.schemas.errors import BusError, Internal, NotFound, Unavailable, quoted

logger = logging.getLogger(__name__)

_UNREAD_FRESH_S = 0.9
_INBOX_TOOL = "acmi_inbox"


class Answer(NamedTuple):
    text: str
    failed: bool


class Toolbox:
    def __init__(self, tools: Sequence[Tool]) -> None:
        self.tools = {tool.name: tool for tool in tools}

    async def call(self, bus: Bus, name: str, arguments: Mapping[str, Any]) -> Answer:
        started_s = time.perf_counter()
        tool, code = self.tools.get(name), "ok"
        try:
            if tool is None:
                raise NotFound(f"no tool is called {quoted(name)}; ACMI_TOOLSETS decides which are listed")
            reply = await tool.function(bus, **tool.arguments.parse(arguments))
            fields = (reply if isinstance(reply, bytes) else to_json(reply))[1:-1]
            body = b'"ok":true,' + fields if fields else b'"ok":true'
        except Exception as error:
            if not isinstance(error, BusError):
                logger.exception("%s failed", name)
                error = Internal(
                    f"a bug in acmi-bus ({type(error).__name__}); the server's log has the details"
                )
            code = error.code
            message = (
                error.message(tool.arguments.spell if tool else str)
                .encode(errors="backslashreplace")
                .decode()
            )
            body = to_json(
                {
                    "ok": False,
                    "error": message,
                    "code": code,
                    "tool": name if tool else ascii(name[:100])[1:-1],
                }
            )[1:-1]
        # The inbox's own reply has the count already.
        if (
            bus.caller.agent
            and name != _INBOX_TOOL
            and code != Unavailable.code
            and (unread := await _unread(bus))
        ):
            body += b',"unread":%d' % unread
        telemetry.record("tool", (name if tool else "unknown", code), time.perf_counter() - started_s)
        return Answer(f"{{{body.decode()}}}", code != "ok")


async def _unread(bus: Bus) -> int:
    try:
        return await bus.inbox().unread(max_age_s=_UNREAD_FRESH_S)
    except BusError as error:
        logger.info("could not count unread mail: %s", error)
        return 0
