"""What a host tells a hook, whichever names that host gives to events and fields."""

import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from acmi_bus.schemas.errors import BusError

logger = logging.getLogger(__name__)

# busy: at a prompt, or after a tool call. idle: runs after a turn, and wakes the agent by exiting.
Moment = Literal["start", "busy", "edit", "stop", "idle", "compacting", "compacted", "end"]

_EVENTS: dict[Moment, str] = {
    "start": "sessionstart",
    "busy": "userpromptsubmit posttooluse posttoolusefailure beforeagent aftertool",
    "edit": "pretooluse beforetool",
    "stop": "stop afteragent",
    "compacting": "precompact precompress",
    "compacted": "postcompact",
    "end": "sessionend",
}
_MOMENTS = {name: moment for moment, names in _EVENTS.items() for name in names.split()}
_EDITING_TOOL = re.compile(r"(?!mcp).*(write|edit|replace|patch|create|insert|delete)", re.IGNORECASE)
_PATH_FIELDS = ("file_path", "notebook_path", "path", "filePath", "files", "replacements")
_PATCHED = re.compile(r"^[ \t]*\*\*\* (?:(?:Add|Update|Delete) File|Move to): (.+)$", re.MULTILINE)


@dataclass(frozen=True)
class HookEvent:
    host: str  # whose config the hook is in
    fields: Mapping[str, Any]
    is_idle: bool = False
    environment: Mapping[str, str] = field(default_factory=dict)  # of a hook that is a command

    @property
    def name(self) -> str:
        return self.text("hook_event_name")

    @property
    def moment(self) -> Moment | None:
        return "idle" if self.is_idle else _MOMENTS.get(self.name.lower())

    @property
    def session(self) -> str:
        return self.text("conversation_id", "session_id", "sessionId")

    def text(self, *names: str) -> str:
        """The first of these fields that it has."""
        found = next(filter(None, map(self.fields.get, names)), "")
        return str(found).encode(errors="replace").decode()

    @property
    def is_borrowed(self) -> bool:
        """Several hosts also run the hooks that they find in another's files."""
        if "cursor_version" in self.fields:
            return self.host != "cursor"
        if self.host in ("copilot", "vscode"):  # both read Copilot's folder of hooks
            return bool(self.environment.get("COPILOT_PROJECT_DIR")) and self.host == "vscode"
        own_session = self.environment.get("CLAUDE_CODE_SESSION_ID")
        return (
            self.host == "claude-code"
            and "CLAUDE_PROJECT_DIR" in self.environment
            and own_session != self.session
        )

    @property
    def is_unattended(self) -> bool:
        """`claude -p` waits for background hooks before it exits."""
        entrypoint = self.environment.get("CLAUDE_CODE_ENTRYPOINT", "")
        return entrypoint.startswith("sdk") or self.environment.get("CLAUDE_CODE_SESSION_ATTENDED") == "0"

    def edited_files(self) -> list[Path]:
        arguments = self.fields.get("tool_input")
        only_reads = isinstance(arguments, dict) and arguments.get("command") == "view"
        return self.named_files() if _EDITING_TOOL.match(self.text("tool_name")) and not only_reads else []

    def named_files(self) -> list[Path]:
        arguments = self.fields.get("tool_input")
        if isinstance(arguments, str):  # Copilot CLI gives a patch as it is
            arguments = {"input": arguments}
        return [Path(self.text("cwd"), name) for name in dict.fromkeys(_paths(arguments)) if name]


def log_failure(moment: Moment | None, error: Exception) -> None:
    """A warning only at a session's start, since some hosts show a hook's stderr to the user."""
    level = logging.WARNING if moment == "start" else logging.INFO
    logger.log(level, "the hook did nothing: %s", error if isinstance(error, BusError) else repr(error))


def _paths(arguments: Any) -> Iterator[str]:
    if isinstance(arguments, str):
        yield arguments
    elif isinstance(arguments, list):
        yield from (path for each in arguments for path in _paths(each))
    elif isinstance(arguments, dict):
        yield from _paths([arguments.get(name) for name in _PATH_FIELDS])
        yield from map(str.strip, _PATCHED.findall(str(arguments.get("command") or arguments.get("input"))))
