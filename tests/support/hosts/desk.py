"""A user's machine with the real hosts on it: a scratch HOME, and no way out but loopback."""

import os
import socket
import subprocess
from contextlib import ExitStack, chdir
from pathlib import Path

import tomlkit

from support.hosts.claude_code import ClaudeCode, ClaudeCodeInTerminal
from support.hosts.codex import Codex
from support.hosts.copilot import Copilot
from support.hosts.gemini import Gemini
from support.processes import run_cli

HOSTS = {"claude-code": ClaudeCode, "codex": Codex, "gemini": Gemini, "copilot": Copilot}


class Desk(ExitStack):
    """`settings` are variables of the user's shell. Leaving the block kills the windows still open."""

    installed = Path(__file__).parents[3] / ".tools/hosts"

    def __init__(self, home, **settings):
        super().__init__()
        self.home = home.resolve()
        # Bound but not listening, so it refuses whatever a host would send to the internet.
        dead_end = self.enter_context(socket.socket())
        dead_end.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{dead_end.getsockname()[1]}"
        proxies = dict.fromkeys(["http_proxy", "https_proxy", "all_proxy"], proxy)
        proxies["no_proxy"] = "127.0.0.1,localhost"
        self.env = {
            "HOME": str(self.home),
            "PATH": os.pathsep.join([str(self.installed / "node_modules/.bin"), os.environ["PATH"]]),
            "LANG": "C.UTF-8",
            "SHELL": "/bin/bash",
            **proxies,
            **{name.upper(): value for name, value in proxies.items()},
            **{name: os.environ[name] for name in ["PYTHONPATH"] if name in os.environ},
            **settings,
        }
        self.write(".gitconfig", "[user]\nname = test\nemail = test@example.com\n")
        for window_class in HOSTS.values():
            window_class.prepare(self)

    def write(self, name, text):
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def git(self, folder, *arguments):
        subprocess.run(["git", *arguments], cwd=folder, env=self.env, check=True, capture_output=True)

    def repository(self, name):
        self.git(self.home, "init", name)
        self.git(self.home / name, "commit", "--allow-empty", "--message", f"Start {name}")
        return self.home / name

    def worktree(self, repository, name):
        self.git(repository, "worktree", "add", self.home / name)
        return self.home / name

    def set_up(self, host, *options, folder=None):
        """Runs `acmi-bus setup HOST --write`, and does what it tells the user to do next."""
        with chdir(folder or self.home):
            run_cli(self.env, "setup", host, "--write", *options)
        if host == "codex":
            self.trust_codex_hooks()

    def _pass_python_path_to_codex(self):
        """Codex hides most variables from a server, which might then run another checkout's code."""
        path = self.home / ".codex/config.toml"
        config = tomlkit.parse(path.read_text())
        config["mcp_servers"]["acmi-bus"].setdefault("env_vars", []).append("PYTHONPATH")
        path.write_text(tomlkit.dumps(config))

    def trust_codex_hooks(self):
        self._pass_python_path_to_codex()
        window = self.new_window("codex", self.home, {})
        window.connect()
        window.trust_hooks()
        window.close()

    def open(self, host, folder, *, resume=None, **env):
        window = self.new_window(host, folder, env)
        window.open(resume)
        return window

    def open_attended(self, host, folder, **env):
        """A window that its host takes a person to be watching."""
        window = self.new_window(host, folder, env, ClaudeCodeInTerminal if host == "claude-code" else None)
        window.open(None)
        return window

    def headless(self, host, folder, prompt, steps=(), *, resume=None, **env):
        """Runs one prompt to the host's exit. Returns the turn and the session's id."""
        window = self.new_window(host, folder, env)
        return window.run_headless(prompt, steps, resume), window.session_id

    def new_window(self, host, folder, env, window_class=None):
        program = self.installed / "node_modules/.bin" / HOSTS[host].program
        assert program.exists(), f"{host} is not installed; run `sh ops/dev/hosts.sh {host}`"
        window = (window_class or HOSTS[host])(self, folder, env)
        self.callback(window.discard)
        return window
