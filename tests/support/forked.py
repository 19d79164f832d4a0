"""Our command as a process that is forked from one which has done the imports already.

Those take longer than most commands do, and the suite runs over a thousand. All else is as in a new process.
"""

import multiprocessing
import multiprocessing.connection
import multiprocessing.reduction
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        __name__,
        "uvloop",
        "acmi_bus.bus.lazy_exports",
        "acmi_bus.cli.dispatch",
        "acmi_bus.mcp_server.stdio",
        "acmi_bus.workers.runner",
    ]
)


class _Descriptor(int):
    """Arrives in the child as a copy of the same open file."""

    def __reduce__(self):
        return _received, (multiprocessing.reduction.DupFd(int(self)),)


def _received(copy):
    return copy.detach()


def _run(words, env, folder, descriptors):
    from acmi_bus.cli.main import main

    for standard, descriptor in enumerate(descriptors):
        os.dup2(descriptor, standard)
        os.close(descriptor)
    sys.stdin = os.fdopen(0, closefd=False)
    sys.stdout = os.fdopen(1, "w", closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(folder)
    time.tzset()
    sys.argv = words
    sys.exit(main())


class Forked(subprocess.Popen):
    """All such processes of one test run have the same parent, as a host's server and its hooks do."""

    def __init__(self, words, *, env, cwd=None, **options):
        self._setting = ([str(word) for word in words], dict(env), cwd or Path.cwd())
        self._reaping = threading.Lock()
        super().__init__(words, **options)

    def _execute_child(self, *arguments):
        ends = arguments[10:16]  # both of each of the three pipes
        own = [standard if end == -1 else end for standard, end in enumerate((ends[0], ends[3], ends[5]))]
        self._process = _CONTEXT.Process(
            target=_run, args=(*self._setting, list(map(_Descriptor, own))), daemon=True
        )
        self._process.start()
        self.pid = self._process.pid
        self._close_pipe_fds(*ends)

    def poll(self):
        with self._reaping:
            self.returncode = self._process.exitcode
        return self.returncode

    def wait(self, timeout=None):
        if self.poll() is None and not multiprocessing.connection.wait([self._process.sentinel], timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()
