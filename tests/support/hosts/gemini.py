"""Gemini CLI, in a terminal. Through the Agent Client Protocol it would run no hook around a tool."""

import json

from support.hosts.model_apis import GeminiModel
from support.hosts.script import HostTool
from support.hosts.terminal import TerminalWindow


class Gemini(TerminalWindow):
    program = "gemini"
    model_api = GeminiModel
    ready_text = "Type your message"
    idle_status = "Ready"
    compact_command = "/compress"
    compacted_text = "Chat history compressed"

    @staticmethod
    def prepare(desk):
        settings = {
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
            "privacy": {"usageStatisticsEnabled": False},
            "telemetry": {"enabled": False},
            "security": {"auth": {"selectedType": "gemini-api-key"}, "folderTrust": {"enabled": False}},
            "model": {"name": "gemini-2.5-pro", "disableLoopDetection": True},
        }
        desk.write(".gemini/settings.json", json.dumps(settings))

    def variables(self):
        return {"GOOGLE_GEMINI_BASE_URL": self.model.url, "GEMINI_API_KEY": "scripted"}

    def headless_arguments(self, prompt, resume):
        resuming = ["--resume", resume] if resume else []
        return ["--yolo", "--output-format", "stream-json", *resuming, "--prompt", prompt]

    def session_id_in(self, message):
        return message.get("session_id")

    def paste(self, line):
        """It drops what comes while it resumes a session, and takes an early Enter for part of the paste."""
        start = len(self.process.messages)
        for _ in range(20):
            self.process.type("\x15")  # Ctrl+U empties the line
            super().paste(line)
            self.process.wait_until_still()
            drawn = "".join(shown.get("text", "") for shown in self.process.messages[start:])
            if f"* {line[:40]}" in drawn:
                return
        raise AssertionError(f"the host never showed the line\n{self.process.last_output()}")

    def write_tool(self, path, text):
        return HostTool("write_file", {"file_path": str(self.folder / path), "content": text})

    def edit_tool(self, path, old, new):
        change = {"old_string": old, "new_string": new, "instruction": "Replace the line"}
        return HostTool("replace", {"file_path": str(self.folder / path), **change})

    def shell_tool(self, command):
        return HostTool("run_shell_command", {"command": command})
