"""What a scripted model can do in a turn, on any host, and what came of it.

A step is one of these classes, or a function. A function runs while the host waits for the model; if it
returns a step, that step is taken next.
"""

from dataclasses import dataclass, field
from pathlib import Path


class Call:
    """Calls an MCP tool by its plain name: `Call("acmi_inbox", limit=5)`."""

    def __init__(self, tool, /, **arguments):
        self.tool, self.arguments = tool, arguments


@dataclass
class Write:
    """Writes a file with the host's own tool. The path may be relative to the window's folder."""

    path: str | Path
    text: str


@dataclass
class Edit:
    """Replaces one line of a file. Claude Code edits only what this window has read or written."""

    path: str | Path
    old: str
    new: str


@dataclass
class Shell:
    command: str


@dataclass
class HostTool:
    """Calls any other tool, by the host's name for it."""

    name: str
    arguments: dict | str
    namespace: str | None = None


@dataclass
class Say:
    """Ends the turn. Later steps are taken only if a hook makes the host go on."""

    text: str


Step = Call | Write | Edit | Shell | HostTool | Say


@dataclass
class ToolResult:
    text: str
    seconds: float  # from the model's reply to the host's next request


@dataclass
class Turn:
    results: list[ToolResult] = field(default_factory=list)
    requests: list[dict] = field(default_factory=list)
    shown: str = ""  # all text in the requests but the tool list, so earlier turns too
    news: str = ""  # the part of it that this window had not been shown before
    steps_left: list = field(default_factory=list)
