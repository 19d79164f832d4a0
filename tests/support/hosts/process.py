"""A host as a process that reads and writes lines of JSON."""

import itertools
import json
import os
import queue
import signal
import subprocess
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import suppress

PATIENCE_S = 60


class HostProcess:
    """`answer` is given each message, and returns the reply if the message is a question."""

    def __init__(self, command, folder, env, answer=lambda message: None):
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = self._start(command, cwd=folder, env=env, stderr=self._stderr, start_new_session=True)
        self.pid = self._process.pid
        self.messages = []
        self._answer = answer
        self._unread = queue.SimpleQueue()
        self._ids = itertools.count(1)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _start(self, command, **options):
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)

    def _incoming(self):
        with self._process.stdout as lines:
            for line in lines:
                try:
                    yield json.loads(line)
                except ValueError:
                    yield {"text": line.decode(errors="replace")}

    def _read(self):
        for message in self._incoming():
            self.messages.append(message)
            if reply := self._answer(message):
                self.send(reply)
            else:
                self._unread.put(message)
        self._unread.put(None)

    def send(self, message):
        self._process.stdin.write(json.dumps(message).encode() + b"\n")
        self._process.stdin.flush()

    def wait_for(self, is_wanted):
        """The next such message. Those before it are passed over."""
        deadline_s = time.monotonic() + PATIENCE_S
        with suppress(queue.Empty):
            while (message := self._unread.get(timeout=max(0, deadline_s - time.monotonic()))) is not None:
                if is_wanted(message):
                    return message
        raise AssertionError(f"the host exited or fell silent\n{self.last_output()}")

    def request(self, method, **params):
        """A JSON-RPC call."""
        number = next(self._ids)
        self.send({"jsonrpc": "2.0", "id": number, "method": method, "params": params})
        reply = self.wait_for(lambda message: message.get("id") == number and "method" not in message)
        assert "error" not in reply, f"{method}: {reply['error']}\n{self.last_output()}"
        return reply["result"]

    def stderr(self):
        return os.pread(self._stderr.fileno(), 1 << 24, 0).decode(errors="replace")

    def last_output(self):
        return "\n".join([*(str(message)[:600] for message in self.messages[-8:]), self.stderr()[-3000:]])

    def close(self):
        """Ends its input, and waits for it to exit by itself."""
        self._process.stdin.close()
        self.wait_for_exit()

    def wait_for_exit(self):
        status = self._process.wait(PATIENCE_S)
        self._reader.join(PATIENCE_S)
        assert status == 0, f"the host exited with {status}\n{self.last_output()}"

    def kill(self):
        """SIGKILL for the host and all that it started, so that none of them can clean up."""
        if self._process.poll() is None:
            for pid in _family(self.pid):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self._process.wait()

    def discard(self):
        self.kill()
        self._reader.join(PATIENCE_S)
        self._close_input()
        self._stderr.close()

    def _close_input(self):
        with suppress(BrokenPipeError):
            self._process.stdin.close()


def _family(pid):
    """It and its descendants, youngest first. A group would miss those that hosts start in their own."""
    table = subprocess.run(["ps", "-A", "-o", "pid=,ppid="], capture_output=True, text=True, check=True)
    children = defaultdict(list)
    for line in table.stdout.splitlines():
        child, parent = map(int, line.split())
        children[parent].append(child)
    family = [pid]
    for member in family:
        family.extend(children[member])
    return family[::-1]
