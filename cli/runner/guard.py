"""A small process that stops a runner's commands if the runner is killed.

Otherwise they would work on after their claims had lapsed, beside whoever took the items next.
"""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from acmi_bus.cli.runner.family import Family

type Guard = Callable[[list[Family]], None]  # is told all the families that there are now


@contextmanager
def guarding() -> Iterator[Guard]:
    program = [sys.executable, "-P", "-m", __name__]
    with subprocess.Popen(program, stdin=subprocess.PIPE, bufsize=0, start_new_session=True) as process:

        def tell(families: list[Family]) -> None:
            assert process.stdin
            with suppress(BrokenPipeError):  # someone has killed it; the runner still stops its own commands
                process.stdin.write(json.dumps([[f.job, f.session] for f in families]).encode() + b"\n")

        yield tell


if __name__ == "__main__":
    last = b"[]"
    for line in sys.stdin.buffer:  # it ends when the runner does, however that comes about
        last = line if line.endswith(b"\n") else last
    for job, session in json.loads(last):
        Family(job, session).stop(grace_s=0)
