"""Takes a guard out of one client's copy of a script, to show that the checker notices."""

import hashlib

from acmi_bus.bus.core import log, views
from acmi_bus.bus.redis.script import _SOURCES

# name: the script, the guard's text, and what takes its place
GUARDS = {
    "resend-marker": (log._APPEND, b"tonumber(previous_sequence) >= sequence", b"false"),
    "conditions": (log._APPEND, b"not is_met(unpack(condition))", b"false"),
    "catch-up": (views._READ, b"if target < 0 or target > head then target = head end", b"target = 0"),
}


def take_out(name):
    script, guard, nothing = GUARDS[name]
    assert script.source.count(guard) == 1, f"the {name} guard has been reworded"
    script.source = script.source.replace(guard, nothing)
    script.sha = hashlib.sha1(script.source).hexdigest()
    _SOURCES[script.sha] = script.source
