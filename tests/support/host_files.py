"""Where each host keeps its list of MCP servers, and our entry in it."""

import json
import stat
import sys
import tomllib

APPLICATIONS = "Library/Application Support" if sys.platform == "darwin" else ".config"
SERVER_FILES = {
    "claude-code": ".claude.json",
    "claude-desktop": f"{APPLICATIONS}/Claude/claude_desktop_config.json",
    "codex": ".codex/config.toml",
    "cursor": ".cursor/mcp.json",
    "gemini": ".gemini/settings.json",
    "copilot": ".copilot/mcp-config.json",
    "vscode": f"{APPLICATIONS}/Code/User/mcp.json",
    "opencode": ".config/opencode/opencode.json",
    "cline": ".cline/data/settings/cline_mcp_settings.json",
    "windsurf": ".codeium/windsurf/mcp_config.json",
}
SECRET_URL = "redis://:hunter2@127.0.0.1:1/0"


def load(path):
    text = path.read_text(encoding="utf-8-sig")
    return tomllib.loads(text) if path.suffix == ".toml" else json.loads(text)


def entry(path):
    data = load(path)
    [key] = data.keys() & {"mcpServers", "mcp_servers", "servers", "mcp"}
    return data[key]["acmi-bus"]


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)
