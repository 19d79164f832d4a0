"""The `acmi-bus` command. A host waits for each hook, so one goes to its window's server before all else."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence

# At the default, the collector walks each batch of events many times.
_OBJECTS_PER_COLLECTION = 20_000


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    try:
        os.getcwd()  # noqa: PTH109 (pathlib is slow to import)
    except FileNotFoundError:  # as after `git worktree remove`
        if words[:1] != ["hook"]:
            print("acmi-bus: the current folder has been removed; change to another", file=sys.stderr)
            return 1
        os.chdir("/")  # a hook finds its window by its parent
    if (
        words[:1] == ["hook"]
        and words[2:3] == ["--config"]
        and sys.platform != "win32"
        and not sys.stdin.isatty()
    ):
        from acmi_bus.mcp_server.window.hook_socket import hand_over

        event = sys.stdin.buffer.read()
        if answer := hand_over(words[1], "idle" if "--idle" in words else "event", event):
            status, text = answer
            (sys.stderr if status else sys.stdout).buffer.write(text)
            return status
        sys.stdin = io.TextIOWrapper(io.BytesIO(event))

    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    atexit.register(gc.freeze)  # a last collection would be a sixth of a short command's time

    from acmi_bus.cli.dispatch import dispatch

    return dispatch(words)
