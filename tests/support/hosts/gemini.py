"""Gemini CLI, in a terminal. Through the Agent Client Protocol it would run no hook around a tool."""

import json
import uuid

from support.hosts.model_apis import GeminiModel
from support.hosts.script import HostTool
from support.hosts.terminal import TerminalProcess
from support.hosts.window import Window


class Gemini(Window):
    program = "gemini"
    model_api = GeminiModel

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

    def open(self, resume):
        self.session_id = resume or str(uuid.uuid4())
        command = [self.program, "--yolo", "--resume" if resume else "--session-id", self.session_id]
        self.process = TerminalProcess(command, self.folder, self.env)
        self.process.wait_for_text("Type your message")

    def prompt(self, text):
        self.process.enter(text)
        self.process.wait_for(lambda message: "Ready" in message.get("title", "") and self.model.has_spoken())

    def start_compaction(self):
        self.process.enter("/compress")
        self.process.wait_for_text("Chat history compressed")

    def close(self):
        self.process.enter("/quit")
        self.process.wait_for_exit()

    def write_tool(self, path, text):
        return HostTool("write_file", {"file_path": str(self.folder / path), "content": text})

    def edit_tool(self, path, old, new):
        change = {"old_string": old, "new_string": new, "instruction": "Replace the line"}
        return HostTool("replace", {"file_path": str(self.folder / path), **change})

    def shell_tool(self, command):
        return HostTool("run_shell_command", {"command": command})
