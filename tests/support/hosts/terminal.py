"""A host as a process in a terminal. Its messages are what it draws and the titles that it sets."""

import codecs
import os
import re
import subprocess
import termios
import time
from contextlib import suppress

from support.hosts.process import HostProcess

_TITLE = re.compile(r"\x1b\]0;(.*?)\x07")
_STYLE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


class TerminalProcess(HostProcess):
    def _start(self, command, env, **options):
        self._terminal, host_end = os.openpty()
        termios.tcsetwinsize(host_end, (50, 200))
        try:
            env = env | {"TERM": "xterm-256color"}
            return subprocess.Popen(command, stdin=host_end, stdout=host_end, env=env, **options)
        finally:
            os.close(host_end)

    def _incoming(self):
        decoder, pending = codecs.getincrementaldecoder("utf-8")("replace"), ""
        with suppress(OSError):  # how Linux says that the other end has closed
            while chunk := os.read(self._terminal, 1 << 16):
                *parts, pending = _TITLE.split(pending + decoder.decode(chunk))
                drawn, _, pending = pending.rpartition("\n")
                for index, part in enumerate([*parts, drawn]):
                    yield {"title": part} if index % 2 else {"text": _STYLE.sub("", part)}

    def wait_for_text(self, words):
        self.wait_for(lambda message: words in message.get("text", ""))

    def enter(self, line):
        """Pastes a short line, so that no character is taken for a shortcut, and presses Enter."""
        os.write(self._terminal, f"\x1b[200~{line}\x1b[201~".encode())
        self.wait_for_text(line)
        time.sleep(0.3)  # Gemini CLI takes an Enter that comes straight after a paste for part of it
        os.write(self._terminal, b"\r")

    def _close_input(self):
        os.close(self._terminal)
