"""Before an edit: whether another agent holds the file, or another window has just been at it."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from acmi_bus.mcp_server.window import notice
from acmi_bus.mcp_server.window.link import ask
from acmi_bus.mcp_server.window.paths import by_repository
from acmi_bus.mcp_server.window.window import Window


class Verdict(NamedTuple):
    refusal: str = ""
    warning: str = ""


async def check_edit(window: Window, files: Sequence[Path]) -> Verdict:
    paths = await asyncio.to_thread(by_repository, files, window.launch.repository)  # it may run git
    overlaps = []
    for repository, names in paths.items():
        who = window.who._replace(project=await window.project_of(repository))
        reply = await ask(window.link, who, "window_edit", paths=names)
        if reply["blocked"]:
            return Verdict(refusal=notice.refusal(reply["blocked"]))
        overlaps += reply["overlaps"]
    return Verdict(warning=notice.overlap(overlaps) if overlaps else "")
