"""The form in which each host takes a hook's answer."""

from typing import Any


class Dialect:
    """Claude Code's. It moves anything past 10,000 UTF-16 units into a file, as Cursor does."""

    def length(self, text: str) -> int:
        return len(text.encode("utf-16-le")) // 2

    def context(self, event: str, text: str) -> dict[str, Any]:
        return {"hookSpecificOutput": {"hookEventName": event, "additionalContext": text}}

    def interruption(self, text: str) -> dict[str, Any]:
        return {"decision": "block", "reason": text}

    def refusal(self, text: str) -> dict[str, Any]:
        decision = {"permissionDecision": "deny", "permissionDecisionReason": text}
        return {"hookSpecificOutput": {"hookEventName": "PreToolUse", **decision}}


class _Codex(Dialect):
    def length(self, text: str) -> int:
        return len(text.encode())  # past 10,000 bytes, it cuts out the middle


class _Gemini(Dialect):
    def interruption(self, text: str) -> dict[str, Any]:
        return {"decision": "deny", "reason": text}

    refusal = interruption


class _Copilot(Dialect):
    def context(self, event: str, text: str) -> dict[str, Any]:
        return {"additionalContext": text}


class _Cursor(Dialect):
    def context(self, event: str, text: str) -> dict[str, Any]:
        return {"additional_context": text}

    def interruption(self, text: str) -> dict[str, Any]:
        return {"followup_message": text}

    def refusal(self, text: str) -> dict[str, Any]:
        return {"permission": "deny", "agent_message": text, "user_message": text}


class _VsCode(Dialect):
    def interruption(self, text: str) -> dict[str, Any]:
        return {"hookSpecificOutput": {"hookEventName": "Stop", **super().interruption(text)}}


DIALECTS = {
    "claude-code": Dialect(),
    "codex": _Codex(),
    "gemini": _Gemini(),
    "copilot": _Copilot(),
    "cursor": _Cursor(),
    "vscode": _VsCode(),
}
