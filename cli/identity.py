"""Who is running a command: an agent, if its environment says so, and otherwise the person logged in."""

import json
import os
import sys

from acmi_bus.bus import Bus, Forbidden

# What each host sets in the shells that its agent runs.
HOST_VARIABLES = {
    "CLAUDE_CODE_SESSION_ID": "claude-code",
    "CODEX_THREAD_ID": "codex",
    "GEMINI_CLI": "gemini",
    "COPILOT_AGENT_SESSION_ID": "copilot",
}


def host_around() -> str | None:
    """The host whose agent's shell this is."""
    return next((host for name, host in HOST_VARIABLES.items() if os.environ.get(name)), None)


def window_around() -> str | None:
    """The agent whose shell this is."""
    from acmi_bus.mcp_server.window.hook_socket import hand_over

    session = os.environ.get("CODEX_THREAD_ID") or os.environ.get("COPILOT_AGENT_SESSION_ID")
    event = json.dumps({"session_id": session}).encode()
    answer = hand_over(None, "who", event, generations=50) if sys.platform != "win32" else None
    return (answer[1].decode() or None) if answer else None


async def as_speaker(bus: Bus) -> Bus:
    """The agent or token that the environment names, or else the person who is logged in."""
    named = await as_in_environment(bus)
    return named if named.caller.name else bus.as_person()


async def as_in_environment(bus: Bus) -> Bus:
    """The same handle, if the environment names nobody."""
    if bus.caller.agent:
        return bus
    if host := host_around():
        name = window_around() or host
        return await bus.as_window(name) if await bus.windows.find(name) else bus.as_agent(name)
    if secret := os.environ.get("ACMI_TOKEN", "").strip():
        if token := await bus.verifier.verify("token", secret):
            return bus.as_person(token.agent) if token.human else bus.as_agent(token.agent)
        # Or revoking an agent's token would make it a person. With no tokens here, it is another server's.
        if await bus.verifier.has_had_tokens():
            raise Forbidden(
                "ACMI_TOKEN is unknown, expired or revoked; replace it, or unset it to act as yourself"
            )
    return bus
