"""Copilot CLI, which stays open through the Agent Client Protocol."""

from support.hosts.model_apis import AnthropicModel
from support.hosts.script import HostTool
from support.hosts.window import Window


class Copilot(Window):
    program = "copilot"
    model_api = AnthropicModel

    @staticmethod
    def prepare(desk):
        """Its variables say it all."""

    def variables(self):
        return {
            "COPILOT_OFFLINE": "true",  # no sign-in, telemetry or updates
            "COPILOT_PROVIDER_TYPE": "anthropic",
            "COPILOT_PROVIDER_BASE_URL": self.model.url,
            "COPILOT_PROVIDER_API_KEY": "scripted",
            "COPILOT_MODEL": "claude-sonnet-4.5",
            "COPILOT_ALLOW_ALL": "true",  # also trusts the folder
            "COPILOT_CACHE_HOME": str(self.desk.installed / "cache"),  # it unpacks 235 MB on first start
        }

    def open(self, resume):
        self.launch(["--acp"])
        self.process.request("initialize", protocolVersion=1, clientCapabilities={})
        place = {"cwd": str(self.folder), "mcpServers": []}
        if resume:
            self.process.request("session/load", sessionId=resume, **place)
        self.session_id = resume or self.process.request("session/new", **place)["sessionId"]

    def answer(self, message):
        if message.get("method") != "session/request_permission":
            return None
        self.asked.append(message["params"]["toolCall"])
        [option] = (option for option in message["params"]["options"] if option["kind"] == "allow_once")
        outcome = {"outcome": "selected", "optionId": option["optionId"]}
        return {"jsonrpc": "2.0", "id": message["id"], "result": {"outcome": outcome}}

    def prompt(self, text):
        self.process.request(
            "session/prompt", sessionId=self.session_id, prompt=[{"type": "text", "text": text}]
        )

    def headless_arguments(self, prompt, resume):
        return ["--output-format", "json", *([f"--resume={resume}"] if resume else []), "--prompt", prompt]

    def session_id_in(self, message):
        return message.get("sessionId")

    def start_compaction(self):
        self.prompt("/compact")

    def write_tool(self, path, text):
        return HostTool("create", {"path": str(self.folder / path), "file_text": text})

    def edit_tool(self, path, old, new):
        return HostTool("edit", {"path": str(self.folder / path), "old_str": old, "new_str": new})

    def shell_tool(self, command):
        return HostTool("bash", {"command": command, "description": "Run a command"})
