"""One start of the user's command."""

import asyncio
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from acmi_bus.cli.runner.family import Family
from acmi_bus.cli.runner.tail import Tail

_GRACE_S = 5  # between SIGTERM and SIGKILL
_CHUNK_BYTES = 1 << 20  # all that a pipe can hold


class Command:
    """Raises OSError if it cannot be started. Whoever starts one must `close` it."""

    def __init__(self, words: Sequence[str], env: Mapping[str, str], brief: str, family: Family) -> None:
        self._family, self._loop, self.tail = family, asyncio.get_running_loop(), Tail(env)
        # A file, so that it does not matter whether or when the command reads it.
        with tempfile.TemporaryFile() as stdin:
            stdin.write(brief.encode(errors="backslashreplace"))
            stdin.seek(0)
            process = subprocess.Popen(
                words,
                env=env,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        assert process.stdout
        family.session, self._output = process.pid, process.stdout
        os.set_blocking(self._output.fileno(), False)
        self._loop.add_reader(self._output.fileno(), self._read)
        # asyncio's own subprocesses count as running for as long as a grandchild keeps their pipe open.
        self._threads = ThreadPoolExecutor(2)
        self.exited = self._loop.run_in_executor(self._threads, process.wait)

    def _read(self) -> None:
        with suppress(BlockingIOError):
            if chunk := os.read(self._output.fileno(), _CHUNK_BYTES):
                self.tail.add(chunk)
            else:
                self._loop.remove_reader(self._output.fileno())

    async def close(self) -> None:
        """Stops the command if it still runs, and whatever it has left running."""
        await self._loop.run_in_executor(self._threads, self._family.stop, _GRACE_S)
        await asyncio.wait([self.exited], timeout=_GRACE_S)
        self._threads.shutdown(wait=False)
        self._read()
        self._loop.remove_reader(self._output.fileno())
        self._output.close()


def in_words(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return (
        f"was killed by {signal.Signals(-status).name if -status in signal.Signals else f'signal {-status}'}"
    )
