"""Claude Code, with JSON on its standard input and output, or in a terminal."""

import json

from support.hosts.model_apis import AnthropicModel
from support.hosts.script import HostTool
from support.hosts.terminal import TerminalWindow
from support.hosts.window import Window

_PRINT = ["--print", "--verbose", "--output-format", "stream-json", "--permission-mode", "acceptEdits"]


class ClaudeCode(Window):
    program = "claude"
    model_api = AnthropicModel

    @staticmethod
    def prepare(desk):
        """Its variables say it all."""

    def variables(self):
        return {
            "ANTHROPIC_BASE_URL": self.model.url,
            "ANTHROPIC_API_KEY": "scripted",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "ENABLE_TOOL_SEARCH": "false",  # or the model would have to search for our tools first
            "DISABLE_AUTOUPDATER": "1",
            "DISABLE_TELEMETRY": "1",
        }

    def open(self, resume):
        piped = [
            "--input-format",
            "stream-json",
            "--permission-prompt-tool",
            "stdio",
            "--include-hook-events",
        ]
        self.launch([*_PRINT, *piped, "--allowedTools", "Bash", *(["--resume", resume] if resume else [])])
        self.session_id = resume

    def headless_arguments(self, prompt, resume):
        allowed = ["--allowedTools", "Bash,mcp__acmi-bus"]
        return [*_PRINT, *allowed, *(["--resume", resume] if resume else []), "--", prompt]

    def session_id_in(self, message):
        return message.get("session_id")

    def answer(self, message):
        if message.get("type") != "control_request":
            return None
        self.asked.append(request := message["request"])
        allowed = {"behavior": "allow", "updatedInput": request["input"]}
        response = {"subtype": "success", "request_id": message["request_id"], "response": allowed}
        return {"type": "control_response", "response": response}

    def hook_errors(self):
        ran = [message for message in self.process.messages if message.get("subtype") == "hook_response"]
        assert ran, "the host reported no hook"
        return [hook for hook in ran if hook["outcome"] == "error"]

    def prompt(self, text):
        self.process.send({"type": "user", "message": {"role": "user", "content": text}})
        self.wait_for_turn_end()

    def wait_for_turn_end(self):
        result = self.process.wait_for(lambda message: message.get("type") == "result")
        assert not result["is_error"], self.process.last_output()
        self.session_id = result["session_id"]

    def start_compaction(self):
        self.prompt("/compact")

    def clear(self):
        self.prompt("/clear")

    def write_tool(self, path, text):
        return HostTool("Write", {"file_path": str(self.folder / path), "content": text})

    def edit_tool(self, path, old, new):
        return HostTool("Edit", {"file_path": str(self.folder / path), "old_string": old, "new_string": new})

    def shell_tool(self, command):
        return HostTool("Bash", {"command": command})


class ClaudeCodeInTerminal(TerminalWindow, ClaudeCode):
    """Only here does it tell its hooks that a person is watching."""

    ready_text = "shortcuts"
    idle_status = "✳"
    permissive = ("--allowedTools=Bash", "--permission-mode=default")

    def open(self, resume):
        path = self.desk.home / ".claude.json"
        answers = {
            "hasCompletedOnboarding": True,
            "customApiKeyResponses": {"approved": ["scripted"]},
            "projects": {str(self.folder): {"hasTrustDialogAccepted": True}},
        }
        path.write_text(json.dumps(json.loads(path.read_text()) | answers))
        super().open(resume)
