"""Writes to state outside the log, which must go on when Redis is full."""

from acmi_bus.bus.redis import Argument, Command, Script

_WRITE = Script(__file__, "write.lua")


def even_if_full(command: Argument, key: Argument, *arguments: Argument) -> Command:
    return _WRITE([key], [command, *arguments])
