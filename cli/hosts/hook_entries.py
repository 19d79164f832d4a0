"""Which hooks each host gets. Setup installs, upgrades and removes whatever is listed here."""

from typing import Any

from acmi_bus.cli.hosts.catalog import IDLE_S

Entries = dict[str, list[dict[str, Any]]]

_TIMEOUT_S = 15
_TURN_EVENTS = ("SessionStart", "UserPromptSubmit", "PostToolUse", "Stop")


def hook_entries(host: str, command: str, server: str) -> Entries:
    """Each event's entries, in the host's own format.

    `command` is the shell line of `acmi-bus hook HOST`. `server` is the name for a hook of type `mcp_tool`.
    """
    handler = {"type": "command", "command": command, "timeout": _TIMEOUT_S}
    match host:
        case "claude-code":
            entries = _on(_TURN_EVENTS, {"hooks": [handler]})
            idle = {"command": f"{command} --idle", "timeout": IDLE_S + 120, "asyncRewake": True}
            entries["Stop"].append({"hooks": [handler | idle]})
            return entries
        case "codex":
            return _on(_TURN_EVENTS, {"hooks": [handler]})
        case "gemini":
            events = ("SessionStart", "BeforeAgent", "AfterTool", "AfterAgent")
            return _on(events, {"hooks": [handler | {"timeout": _TIMEOUT_S * 1000}]})
        case "cursor":
            return _on(("sessionStart", "postToolUse", "stop"), {"command": command, "timeout": _TIMEOUT_S})
        case "copilot":
            return _on(_TURN_EVENTS, {"type": "command", "bash": command, "timeoutSec": _TIMEOUT_S})
        case "vscode":  # it takes no context at a prompt
            return _on(("SessionStart", "PostToolUse", "Stop"), handler)
        case _:
            return {}


def _on(events: tuple[str, ...], entry: dict[str, Any]) -> Entries:
    return {event: [entry] for event in events}
