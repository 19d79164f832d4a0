"""Copilot CLI, in a terminal. Through the Agent Client Protocol it would end the session after each turn."""

from support.hosts.model_apis import AnthropicModel, ResponsesModel
from support.hosts.script import HostTool
from support.hosts.terminal import TerminalWindow


class Copilot(TerminalWindow):
    program = "copilot"
    model_api = AnthropicModel
    ready_text = "Interactive"
    idle_status = "9;4;0"
    compact_command = "/compact"
    compacted_text = "Compaction completed"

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
            "WT_SESSION": "1",  # it draws a progress bar only in terminals that it knows
            "COPILOT_CACHE_HOME": str(self.desk.installed / "cache"),  # it unpacks 235 MB on first start
        }

    def headless_arguments(self, prompt, resume):
        return ["--output-format", "json", *([f"--resume={resume}"] if resume else []), "--prompt", prompt]

    def session_id_in(self, message):
        return message.get("sessionId")

    def write_tool(self, path, text):
        (self.folder / path).parent.mkdir(exist_ok=True)  # its tool makes no folders
        return HostTool("create", {"path": str(self.folder / path), "file_text": text})

    def edit_tool(self, path, old, new):
        return HostTool("edit", {"path": str(self.folder / path), "old_str": old, "new_str": new})

    def shell_tool(self, command):
        return HostTool("bash", {"command": command, "description": "Run a command"})


class CopilotWithGpt(Copilot):
    """OpenAI's models get other editing tools."""

    model_api = ResponsesModel

    def variables(self):
        return super().variables() | {
            "COPILOT_PROVIDER_TYPE": "openai",
            "COPILOT_PROVIDER_WIRE_API": "responses",
            "COPILOT_MODEL": "gpt-5.3-codex",
        }

    def write_tool(self, path, text):
        return HostTool("apply_patch", f"*** Begin Patch\n*** Add File: {path}\n+{text}\n*** End Patch\n")
