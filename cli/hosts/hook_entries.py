"""Which hooks each host gets. Setup installs, upgrades and removes whatever is listed here."""

from typing import Any

from acmi_bus.mcp_server.window.hook_socket import HOOK_TOOL, IDLE_S

Entries = dict[str, list[dict[str, Any]]]

_TIMEOUT_S = 15


def hook_entries(host: str, command: str, server: str | None) -> Entries:
    """Each event's entries, in the host's own format.

    `command` is the shell line of `acmi-bus hook HOST`. `server` names the window's own server, if it has
    one: a host that can call it as a hook starts no process.
    """
    run: dict[str, Any] = {"type": "command", "command": command, "timeout": _TIMEOUT_S}

    def group(event: str, *fields: str, matcher: str = "", **more: Any) -> Entries:
        given = {name: f"${{{name}}}" for name in ("session_id", *fields)} | more
        call = {"type": "mcp_tool", "server": server, "tool": HOOK_TOOL, "timeout": _TIMEOUT_S}
        handler = call | {"input": {"hook_event_name": event, **given}} if server else run
        return {event: [({"matcher": matcher} if matcher and server else {}) | {"hooks": [handler]}]}

    match host:
        case "claude-code":
            # At startup it cannot call a server yet, so the first prompt brings the bootstrap.
            entries = group("SessionStart", matcher="clear|compact") | group("UserPromptSubmit", "prompt")
            touched = {name: f"${{tool_input.{name}}}" for name in ("file_path", "notebook_path", "command")}
            entries |= group("PostToolUse", "agent_id", "cwd", tool_input=touched)
            entries |= group("PostToolUseFailure", "agent_id")
            entries |= group("Stop", "last_assistant_message")
            idle = {"command": f"{command} --idle", "timeout": IDLE_S + 120, "asyncRewake": True}
            entries["Stop"].append({"hooks": [run | idle]})
            if server:
                paths = {
                    "file_path": "${tool_input.file_path}",
                    "notebook_path": "${tool_input.notebook_path}",
                }
                tools = "Write|Edit|MultiEdit|NotebookEdit"
                entries |= group("PreToolUse", "cwd", "tool_name", matcher=tools, tool_input=paths)
                entries |= group("PostCompact", "compact_summary")
            return entries
        case "codex":  # it fails a hook that names a field which the event lacks
            entries = group("SessionStart") | group("UserPromptSubmit", "prompt")
            entries |= group("PostToolUse", "cwd", "tool_input")
            entries |= group("Stop", "last_assistant_message")
            if server:
                entries |= group("PreToolUse", "cwd", "tool_name", "tool_input", matcher="apply_patch")
                entries |= group("PreCompact") | {"SessionEnd": [{"hooks": [run | {"timeout": 3}]}]}
            return entries
        case "gemini":
            handlers = {"hooks": [run | {"timeout": _TIMEOUT_S * 1000}]}
            edits: Entries = {"BeforeTool": [{"matcher": "^(write_file|replace)$", **handlers}]}
            # It reports an automatic compression before every request, whether or not it makes one.
            compression: Entries = {"PreCompress": [{"matcher": "manual", **handlers}]}
            return (
                _on(handlers, "SessionStart", "BeforeAgent", "AfterTool", "AfterAgent") | edits | compression
            )
        case "copilot":
            # It refuses an edit when the hook fails, as it would once acmi-bus is uninstalled.
            handler = {"type": "command", "bash": command, "timeoutSec": _TIMEOUT_S}
            edits = {"PreToolUse": [handler | {"matcher": "Write|Edit", "bash": f"{command} || true"}]}
            events = ("SessionStart", "UserPromptSubmit", "PostToolUse", "PostToolUseFailure", "Stop")
            return _on(handler, *events, "PreCompact", "SessionEnd") | edits
        case "cursor":
            handler = {"command": command, "timeout": _TIMEOUT_S}
            edits = {"preToolUse": [handler | {"matcher": "Write|Delete"}]}
            return (
                _on(handler, "sessionStart", "postToolUse", "postToolUseFailure", "preCompact", "stop")
                | edits
            )
        case "vscode":  # it takes no context at a prompt
            return _on(run, "SessionStart", "PreToolUse", "PostToolUse", "PreCompact", "Stop")
        case _:
            return {}


def _on(entry: dict[str, Any], *events: str) -> Entries:
    return {event: [entry] for event in events}
