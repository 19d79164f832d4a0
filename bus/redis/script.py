"""Lua scripts, and the other forms in which some servers need them."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from pathlib import Path

from acmi_bus.bus.redis.wire import Argument, Command

_IDLE_WRITE = b"redis.pcall('RENAMENX', KEYS[1], KEYS[1]) "


class Script:
    """A Lua file, named by the module that wraps it. `uses` is a file of functions that it may call.

    Its `#!lua` line is not sent, since hosted servers do not all promise to read one. Without it, a full
    Redis refuses a script whose first write adds something. One marked `allow-oom` is then sent again
    behind a write that does nothing, since Redis lets a script finish once it has written.
    """

    def __init__(self, module_file: str, name: str, uses: Script | None = None) -> None:
        own, flags = Path(module_file).with_name(name).read_bytes(), b""
        if own.startswith(b"#!"):
            flags, _, own = own.partition(b"\n")
        self.source: bytes = own if uses is None else b"\n".join((uses.source, own))
        self.sha = hashlib.sha1(self.source, usedforsecurity=False).hexdigest()
        _SOURCES[self.sha] = self.source
        if b"allow-oom" in flags:
            _WHEN_FULL[self.sha] = _WHEN_FULL[self.source] = _IDLE_WRITE + self.source

    def __call__(self, keys: Sequence[Argument], arguments: Sequence[Argument] = ()) -> Command:
        return ("EVALSHA", self.sha, len(keys), *keys, *arguments)


_SOURCES: dict[Argument, bytes] = {}
_WHEN_FULL: dict[Argument, bytes] = {}
_LENT_CLOCK = Script(__file__, "lent_clock.lua")


def is_script(command: Command) -> bool:
    return command[0] in ("EVALSHA", "EVAL")


def with_source(command: Command) -> Command:
    return ("EVAL", _SOURCES[command[1]], *command[2:]) if command[0] == "EVALSHA" else command


def for_full_redis(command: Command) -> Command:
    is_marked = is_script(command) and command[1] in _WHEN_FULL
    return ("EVAL", _WHEN_FULL[command[1]], *command[2:]) if is_marked else command


def with_clock(command: Command, clock: list[bytes]) -> Command:
    if not is_script(command):
        return command
    source = _SOURCES.get(command[1], command[1])
    assert isinstance(source, bytes)
    return ("EVAL", _LENT_CLOCK.source + source, *command[2:], *clock)
