"""A host as a process in a terminal. Its messages are what it draws and the status that it sets."""

import codecs
import os
import re
import subprocess
import termios
import time
import uuid
from contextlib import suppress

from support.hosts.process import PATIENCE_S, HostProcess
from support.hosts.window import Window

_STATUS = re.compile(r"\x1b\]([09];.*?)(?:\x07|\x1b\\)")  # the title, or the progress bar
_UNFINISHED = re.compile(r"(\x1b(\[[0-?]*|\][^\x07\x1b]*\x1b?)?)?\Z")  # an escape that a read cut short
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
                output = pending + decoder.decode(chunk)
                cut = _UNFINISHED.search(output).start()
                output, pending = output[:cut], output[cut:]
                for index, part in enumerate(_STATUS.split(output)):
                    yield {"status": part} if index % 2 else {"text": _STYLE.sub("", part)}

    def wait_until_still(self):
        """A host that is starting or running a hook animates a spinner, and may drop what is typed."""
        deadline_s, count = time.monotonic() + PATIENCE_S, None
        while count != (count := len(self.messages)):
            assert time.monotonic() < deadline_s, f"the host never came to rest\n{self.last_output()}"
            time.sleep(1)

    def type(self, keys):
        os.write(self._terminal, keys.encode())

    def _close_input(self):
        os.close(self._terminal)


class TerminalWindow(Window):
    """A window that is typed into. Its user allows everything beforehand, so `asked` stays empty."""

    ready_text: str
    idle_status: str
    compact_command: str
    compacted_text: str
    permissive = ("--yolo",)

    def open(self, resume):
        self.session_id = resume or str(uuid.uuid4())
        session = f"--resume={resume}" if resume else f"--session-id={self.session_id}"
        self.process = TerminalProcess([self.program, *self.permissive, session], self.folder, self.env)
        self.wait_for_text(self.ready_text)

    def prompt(self, text):
        self._enter(text)
        self.wait_for_turn_end()

    def wait_for_turn_end(self):
        self.process.wait_for(
            lambda shown: self.idle_status in shown.get("status", "") and self.model.has_spoken()
        )

    def hook_errors(self):
        drawn = "".join(shown.get("text", "") for shown in self.process.messages)
        return re.findall(r"(?i)hook.{0,80}(?:fail|error).{0,80}", drawn)

    def start_compaction(self):
        self._enter(self.compact_command)
        self.wait_for_text(self.compacted_text)

    def close(self):
        self._enter("/quit")
        self.process.wait_for_exit()

    def wait_for_text(self, words):
        drawn = ""

        def completes_words(shown):
            nonlocal drawn
            drawn = drawn[-len(words) :] + shown.get("text", "")
            return words in drawn

        self.process.wait_for(completes_words)

    def paste(self, line):
        """Typed fast, a character such as ? would be taken for a shortcut."""
        self.process.type(f"\x1b[200~{line}\x1b[201~")

    def _enter(self, line):
        self.process.wait_until_still()
        self.paste(line)
        self.process.type("\r")
