"""Codex, through the app server that its own terminal interface uses."""

from support.hosts.model_apis import ResponsesModel
from support.hosts.script import HostTool
from support.hosts.window import Window

_ADDRESS = "model_providers.scripted.base_url"
_CONFIG = """\
model = "gpt-5.5"
model_provider = "scripted"
check_for_update_on_startup = false
sandbox_mode = "danger-full-access"  # its sandbox needs rights that containers lack
analytics.enabled = false
feedback.enabled = false

[model_providers.scripted]  # each window overrides the address
name = "scripted"
base_url = "http://127.0.0.1:0"

[features]
apps = false
plugins = false
daemon_updates = false
"""


class Codex(Window):
    program = "codex"
    model_api = ResponsesModel

    @staticmethod
    def prepare(desk):
        desk.write(".codex/config.toml", _CONFIG)

    def variables(self):
        return {}

    def connect(self):
        self.launch(["app-server"])
        self.process.request("initialize", clientInfo={"name": "tests", "version": "1"})
        self.process.send({"method": "initialized"})

    def trust_hooks(self):
        """What a user does in /hooks."""
        [listed] = self.process.request("hooks/list", cwds=[str(self.folder)])["data"]
        trusted = {hook["key"]: {"trusted_hash": hook["currentHash"]} for hook in listed["hooks"]}
        edit = {"keyPath": "hooks.state", "value": trusted, "mergeStrategy": "upsert"}
        self.process.request("config/batchWrite", edits=[edit])

    def open(self, resume):
        self.connect()
        if resume:
            self._enter("thread/resume", threadId=resume)
        else:
            self._enter("thread/start")

    def _enter(self, method, **params):
        config = {_ADDRESS: f"{self.model.url}/v1"}
        entered = self.process.request(method, cwd=str(self.folder), config=config, **params)
        self.session_id = entered["thread"]["id"]

    def open_beside(self, folder):
        """Another window in this one's process, as Codex's daemon holds a user's terminals.

        Those in one folder share an MCP server. They take turns one at a time; `close` and `kill` end all.
        """
        window = self.desk.new_window("codex", folder, {})
        window.process, window.asked = self.process, self.asked
        window._enter("thread/start")
        return window

    def headless_arguments(self, prompt, resume):
        options = ["--json", "--skip-git-repo-check", "--config", f"{_ADDRESS}={self.model.url}/v1"]
        return ["exec", *options, *(["resume", resume] if resume else []), prompt]

    def session_id_in(self, message):
        return message.get("thread_id")

    def answer(self, message):
        if not {"id", "method"} <= message.keys():
            return None
        self.asked.append(message["params"])
        elicits = message["method"] == "mcpServer/elicitation/request"
        return {"id": message["id"], "result": {"action" if elicits else "decision": "accept"}}

    def hook_errors(self):
        ran = [
            each["params"]["run"] for each in self.process.messages if each.get("method") == "hook/completed"
        ]
        assert ran, "the host reported no hook"
        return [hook for hook in ran if hook["status"] == "failed"]

    def prompt(self, text):
        self.process.request("turn/start", threadId=self.session_id, input=[{"type": "text", "text": text}])
        self.wait_for_turn_end()

    def wait_for_turn_end(self):
        def is_end(message):
            return (
                message.get("method") == "turn/completed" and message["params"]["threadId"] == self.session_id
            )

        ended = self.process.wait_for(is_end)
        assert ended["params"]["turn"]["status"] == "completed", self.process.last_output()

    def start_compaction(self):
        self.process.request("thread/compact/start", threadId=self.session_id)
        self.wait_for_turn_end()

    def clear(self):
        self.process.request("thread/unsubscribe", threadId=self.session_id)
        self._enter("thread/start", sessionStartSource="clear")

    def write_tool(self, path, text):
        lines = "".join(f"+{line}\n" for line in text.splitlines())
        return HostTool("apply_patch", f"*** Begin Patch\n*** Add File: {path}\n{lines}*** End Patch\n")

    def edit_tool(self, path, old, new):
        patch = f"*** Begin Patch\n*** Update File: {path}\n@@\n-{old}\n+{new}\n*** End Patch\n"
        return HostTool("apply_patch", patch)

    def shell_tool(self, command):
        return HostTool("exec_command", {"cmd": command, "login": False})
