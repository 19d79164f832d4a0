"""What each host reads, and where."""

import os
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

SERVER_NAME = "acmi-bus"
SKILL_FILE = Path(SERVER_NAME, "SKILL.md")
DELETE_TOOLS = ("acmi_delete", "memory_delete")  # the host still asks before these


@dataclass(frozen=True)
class Files:
    servers: Path
    hooks: Path | None = None
    skills: Path | None = None
    scope: tuple[str, ...] = ()  # the keys in `servers` under which the list of servers is

    def under(self, root: Path) -> Files:
        return Files(
            root / self.servers, self.hooks and root / self.hooks, self.skills and root / self.skills
        )


@dataclass(frozen=True)
class Host:
    name: str
    title: str
    project_files: Files | None = None
    hook_file: Mapping[str, Any] | None = None  # what its file of hooks holds besides; None: it has none
    program: str | None = None  # its command, if it has one
    servers_key: str = "mcpServers"
    stdio_type: str | None = None
    environment_key: str = "env"
    command_is_list: bool = False  # of the program and its arguments
    entry_defaults: Mapping[str, Any] = field(default_factory=dict)  # the user's own values win
    # What to add to lists in the file that holds its hooks, by each list's keys.
    permissions: Mapping[tuple[str, ...], tuple[str, ...]] = field(default_factory=dict)
    hooks_off: tuple[tuple[str, ...], bool] | None = None  # the setting and value that stop all of its hooks
    url_key: str | None = "url"  # None: its config file takes no URL
    url_type: str | None = None
    headers_key: str = "headers"
    passes_environment: bool = True  # to a stdio server
    starts_in_project: bool = True  # False: a server's folder may not lead it to the repository's tenant
    next_step: str = "Restart it."

    def is_installed(self) -> bool:
        files = self.user_files()
        match self.name:
            case "claude-code":
                traces = [files.servers, *([files.hooks.parent] if files.hooks else [])]
            case "copilot":  # VS Code keeps its hooks in the same folder
                traces = [files.servers, files.servers.with_name("config.json")]
            case _:
                traces = [files.servers.parent]
        return bool(self.program and shutil.which(self.program)) or any(path.exists() for path in traces)

    def user_files(self) -> Files:
        home = Path.home()
        match self.name:
            case "claude-code":
                folder = _moved_by("CLAUDE_CONFIG_DIR", home / ".claude")
                servers = _moved_by("CLAUDE_CONFIG_DIR", home) / ".claude.json"
                return Files(servers, folder / "settings.json", folder / "skills")
            case "claude-desktop":
                return Files(_applications_folder() / "Claude/claude_desktop_config.json")
            case "codex":
                folder = _moved_by("CODEX_HOME", home / ".codex")
                return Files(folder / "config.toml", folder / "hooks.json", home / ".agents/skills")
            case "cursor":
                return _CURSOR_FILES.under(home)
            case "gemini":
                return _GEMINI_FILES.under(_moved_by("GEMINI_CLI_HOME", home))
            case "copilot":
                own = Files(Path("mcp-config.json"), Path("hooks/acmi-bus.json"), Path("skills"))
                return own.under(_moved_by("COPILOT_HOME", home / ".copilot"))
            case "vscode":
                servers = _applications_folder() / "Code/User/mcp.json"
                return Files(servers, home / ".copilot/hooks/acmi-bus-vscode.json", home / ".copilot/skills")
            case "opencode":
                folder = _moved_by("XDG_CONFIG_HOME", home / ".config") / "opencode"
                names = (folder / "opencode.json", folder / "opencode.jsonc")
                return Files(next(filter(Path.exists, names), names[0]), None, home / ".agents/skills")
            case "cline":
                return Files(
                    _moved_by("CLINE_MCP_SETTINGS_PATH", _cline_file()), None, home / ".cline/skills"
                )
            case _:
                return Files(Path("mcp_config.json"), None, Path("skills")).under(home / ".codeium/windsurf")


def _moved_by(variable: str, default: Path) -> Path:
    return Path(os.environ.get(variable) or default).expanduser().absolute()


def _applications_folder() -> Path:
    if sys.platform == "darwin":
        return Path.home() / "Library/Application Support"
    return _moved_by("APPDATA" if sys.platform == "win32" else "XDG_CONFIG_HOME", Path.home() / ".config")


def _cline_file() -> Path:
    """Cline's own folder, unless only its VS Code extension has a file."""
    name = "settings/cline_mcp_settings.json"
    own = Path.home() / ".cline/data" / name
    extension = _applications_folder() / "Code/User/globalStorage/saoudrizwan.claude-dev" / name
    return extension if extension.exists() and not own.exists() else own


_CURSOR_FILES = Files(Path(".cursor/mcp.json"), Path(".cursor/hooks.json"), Path(".cursor/skills"))
# Codex reads .agents/skills too, and Gemini CLI warns about a skill that it finds in two folders.
_GEMINI_FILES = Files(Path(".gemini/settings.json"), Path(".gemini/settings.json"), Path(".agents/skills"))

HOSTS = {
    host.name: host
    for host in (
        Host(
            "claude-code",
            "Claude Code",
            Files(Path(".mcp.json"), Path(".claude/settings.local.json"), Path(".claude/skills")),
            {},
            program="claude",
            hooks_off=(("disableAllHooks",), True),
            permissions={
                ("permissions", "allow"): (f"mcp__{SERVER_NAME}",),
                ("permissions", "ask"): tuple(f"mcp__{SERVER_NAME}__{tool}" for tool in DELETE_TOOLS),
            },
            url_type="http",
            next_step="Start a new session; /mcp lists acmi-bus.",
        ),
        Host("claude-desktop", "Claude Desktop", url_key=None, passes_environment=False),
        Host(
            "codex",
            "Codex",
            Files(Path(".codex/config.toml"), Path(".codex/hooks.json"), Path(".agents/skills")),
            {},
            program="codex",
            hooks_off=(("features", "hooks"), False),
            servers_key="mcp_servers",
            entry_defaults={
                # It passes on only these.
                "env_vars": [
                    "ACMI_AGENT_ID",
                    "ACMI_JOB",
                    "ACMI_PROJECT",
                    "ACMI_TENANT_ID",
                    "ACMI_LAST_WORDS",
                    "ACMI_UNASKED_RECALL",
                    "CODEX_HOME",
                ],
                "required": True,  # or the first request to the model may go without our tools
                "default_tools_approval_mode": "approve",
                "tools": {tool: {"approval_mode": "prompt"} for tool in DELETE_TOOLS},
            },
            headers_key="http_headers",
            passes_environment=False,
            next_step="Start a new session and trust the hooks in /hooks, or Codex will not run them.",
        ),
        Host(
            "cursor",
            "Cursor",
            _CURSOR_FILES,
            {"version": 1},
            program="cursor",
            starts_in_project=False,
        ),
        Host(
            "gemini",
            "Gemini CLI",
            _GEMINI_FILES,
            {},
            url_key="httpUrl",
            program="gemini",
            hooks_off=(("hooksConfig", "enabled"), False),
            next_step="Start a new session in a trusted folder; /mcp lists acmi-bus.",
        ),
        Host(
            "copilot",
            "Copilot CLI",
            Files(Path(".github/mcp.json"), Path(".github/hooks/acmi-bus.json"), Path(".agents/skills")),
            {"version": 1},
            program="copilot",
            stdio_type="local",
            entry_defaults={"tools": ["*"]},
            url_type="http",
            next_step="Start a new session; /mcp lists acmi-bus.",
        ),
        Host(
            "vscode",
            "VS Code",
            Files(
                Path(".vscode/mcp.json"), Path(".github/hooks/acmi-bus-vscode.json"), Path(".agents/skills")
            ),
            {},
            program="code",
            servers_key="servers",
            stdio_type="stdio",
            url_type="http",
        ),
        Host(
            "opencode",
            "OpenCode",
            Files(Path("opencode.json"), None, Path(".agents/skills")),
            program="opencode",
            servers_key="mcp",
            stdio_type="local",
            environment_key="environment",
            command_is_list=True,
            url_type="remote",
        ),
        Host("cline", "Cline", program="cline", url_type="streamableHttp"),
        Host("windsurf", "Windsurf", program="windsurf", url_key="serverUrl"),
    )
}
