"""Our own command as a real process, and waiting for what it does."""

import inspect
import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import anyio

from acmi_bus.cli.identity import HOST_VARIABLES

ACMI_BUS = str(Path(sys.executable).with_name("acmi-bus"))
Process = subprocess.Popen  # the suite sets `Forked` here; benchmarks time whole starts
_REAL_HOME = os.environ.get("HOME")
_READ_BY_THE_INTERPRETER = (
    "PYTHONUTF8",
    "PYTHONIOENCODING",
    "PYTHONCOERCECLOCALE",
    "PYTHONPROFILEIMPORTTIME",
    "LC_ALL",
)


def start(words, *, env, **options):
    """Like `subprocess.Popen`."""
    is_plain = str(words[0]) == ACMI_BUS and all(
        env.get(name) == os.environ.get(name) for name in _READ_BY_THE_INTERPRETER
    )
    is_plain = is_plain and options.keys() <= {"cwd", "stdin", "stdout", "stderr", "text", "encoding"}
    return (Process if is_plain else subprocess.Popen)(words, env=env, **options)


def finished(words, *, env, cwd=None, stdin=None):
    """Like `subprocess.run`, with its output as text."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with start([str(word) for word in words], env=env, cwd=cwd, text=True, **pipes) as process:
        try:
            output = process.communicate(stdin, timeout=120)
        finally:
            process.kill()
    return subprocess.CompletedProcess(words, process.returncode, *output)


def environment(**settings):
    """This process's environment without our settings or any sign of an agent's shell, plus `settings`."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("ACMI_", "UPSTASH_", *HOST_VARIABLES))
    }
    inherited["ACMI_EMBEDDING_MODEL"] = "static"
    inherited["ACMI_PROJECT"] = "*"  # or commands would take the checkout's
    if "ACMI_HOME" in settings and "ACMI_REDIS_URL" not in settings and inherited.get("HOME") == _REAL_HOME:
        # A command refuses the embedded store if the hosts of whoever runs the suite use another.
        inherited["HOME"] = str(Path(settings["ACMI_HOME"]).parent)
    return inherited | {name: str(value) for name, value in settings.items()}


def run_cli(env, *arguments, status=0, stdin=None):
    done = finished([ACMI_BUS, *arguments], env=env, stdin=stdin)
    assert done.returncode == status, done.stderr + done.stdout
    return done


def cli_json(env, *arguments, **options):
    return json.loads(run_cli(env, *arguments, "--json", **options).stdout)


@contextmanager
def running(env, *arguments, program=(ACMI_BUS,), **popen_options):
    with start([*program, *map(str, arguments)], env=env, **popen_options) as process:
        try:
            yield process
        finally:
            process.kill()


async def eventually(check, timeout_s=30):
    """The first truthy result of `check`, which may be async."""
    deadline_s = time.monotonic() + timeout_s
    while True:
        result = check()
        if result := await result if inspect.isawaitable(result) else result:
            return result
        assert time.monotonic() < deadline_s, "the condition never held"
        await anyio.sleep(0.02)
