"""Which tools a server lists."""

import os

from acmi_bus.mcp_server.tool import Tool
from acmi_bus.mcp_server.tools import (
    coordination,
    entities,
    memory,
    memory_extra,
    sessions,
    threads,
    timelines,
    work,
)
from acmi_bus.schemas.errors import InvalidArgument

TOOLSETS: dict[str, list[Tool]] = {
    "acmi": [*sessions.tools, *timelines.tools, *entities.tools, *work.tools],
    "coordination": [*threads.tools, *coordination.tools],
    "memory": memory.tools,
    "memory-extra": memory_extra.tools,
}
DEFAULT_TOOLSETS = ("acmi", "coordination", "memory")


def configured_tools() -> list[Tool]:
    names = os.environ.get("ACMI_TOOLSETS", "").replace(",", " ").lower().split() or DEFAULT_TOOLSETS
    if unknown := [name for name in names if name not in TOOLSETS]:
        raise InvalidArgument(f"{unknown[0]!r} is not one of {', '.join(TOOLSETS)}", field="ACMI_TOOLSETS")
    return [tool for name in dict.fromkeys(names) for tool in TOOLSETS[name]]
