"""Talking to Redis: connections, typed reads, and the embedded server."""

from acmi_bus.bus.redis.reads import OtherType, Read, Scored, each, together
from acmi_bus.bus.redis.store import Argument, Command, Script, Store
