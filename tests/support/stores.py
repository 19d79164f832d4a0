"""Filling a bus with some of everything, and looking at a whole Redis."""

from acmi_bus.bus.core import keys


async def populate(bus):
    await bus.sessions.bootstrap("reviewer")
    await bus.sessions.spawn("coder", session_id="s1", model_id="m1")
    await bus.profile.set("agent:coder", {"name": "Coder", "big": 2**70, "ratio": 0.1, "empty": []})
    await bus.signals.update("agent:coder", {"focus": "登录 🎉"})
    await bus.rollups.set("coder", {"done": ["login"]})
    await bus.work.create("login", {"title": "Fix the login"}, signals={"status": "open"})
    await bus.timeline.append("work:login", source="coder", summary="began", session_id="s1", ts=1.5)
    thread = "thread:agent-coordination"
    await bus.timeline.append(thread, source="coder", summary="@reviewer look", correlation_id="a")
    await bus.inbox("reviewer").ack("all")
    await bus.timeline.append(
        thread, source="coder", summary="and this", correlation_id="b", parent_correlation_id="a"
    )
    await bus._handle.engine.views.current()


def contents(client, prefix=""):
    """Every key under `prefix` with its value, in a form that compares."""
    readers = {
        b"string": client.get,
        b"hash": client.hgetall,
        b"set": client.smembers,
        b"list": lambda key: client.lrange(key, 0, -1),
        b"zset": lambda key: client.zrange(key, 0, -1, withscores=True),
        b"stream": client.xrange,
    }
    return {
        key.decode(errors="surrogateescape").removeprefix(prefix): readers[kind](key)
        for key in client.scan_iter(f"{prefix}*", count=1000)
        if (kind := client.type(key)) != b"none"
    }


def log_and_views(client, prefix=""):
    found = contents(client, prefix)
    families = {name.decode() for name in found.get(keys.FAMILIES, ())}
    return {
        key: value
        for key, value in found.items()
        if key.startswith("acmi:") or key in (keys.LOG, keys.DOCUMENTS) or keys.family(key) in families
    }
