"""Talking to Redis: connections, typed reads, and the embedded server."""

from acmi_bus.bus.redis.reads import OtherType, Read, Scored, each, together
from acmi_bus.bus.redis.script import Script
from acmi_bus.bus.redis.store import Store
from acmi_bus.bus.redis.wire import Argument, Command
