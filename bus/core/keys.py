"""The engine's own keys. Each capability names its views beside its projection."""

import re
from functools import lru_cache

LOG = "acmi-bus:log"  # stream: every event, until some are sealed; then a notice for earlier releases
RECENT = f"{LOG}:recent"  # stream: the events that follow the sealed ones
CATALOG = f"{LOG}:catalog"  # sorted set: each segment's heading, by its last position
REWRITTEN = f"{LOG}:rewritten"  # string: changes when the stream's rows do, so that no older copy is sealed
GROWTH = f"{LOG}:growth"  # sorted set: the positions at which the log had grown by each recent megabyte
TRIMMED_THROUGH = f"{LOG}:trimmed"  # string: how far timelines have been archived, which no event says
CHECKPOINTS = "acmi-bus:checkpoints"  # hash: group -> checkpoint
HEADS = "acmi-bus:heads"  # hash: subject -> its last position, and its quota's total; for decisions in flight
PARKED = "acmi-bus:parked"  # hash: "<position> <group>" -> why the event could not be applied
ASIDE = "acmi-bus:aside"  # hash: "<key> <epoch µs>@<position> <form>" -> what another program wrote there
DOCUMENTS = "acmi-bus:documents"  # hash: ACMI key -> the string that the log says it holds
VERSIONS = "acmi-bus:versions"  # hash: ACMI key -> position of that string's last change
SHARED = "acmi-bus:shared"  # hash that exists while other programs write ACMI's keys too; see commit.lua
UNSHOWN = "acmi-bus:unshown"  # hash: document whose key lacks our last writes -> what the log had before them
# Release 0.1.0 knows it by another name, and so reads the views, and stops, before it adds to any of these.
OWNED = "acmi-bus:owned:2"  # set: the ACMI collections that the log has written to
FLOORS = "acmi-bus:floors"  # hash: key -> position at which it was last deleted
FEEDS = "acmi-bus:feeds"  # hash: feed -> its head; see feeds.py
OVERFLOW = "acmi-bus:overflow"  # hash: a view that a host would not let grow -> what it said
FAMILIES = "acmi-bus:families"  # set: each `family` that a projection has written; all its keys are views
TURNS = "acmi-bus:turns"  # stream: whose turn it is to project, while processes contend
HOLD = "acmi-bus:hold"  # while it exists the views stand still, for a few milliseconds of a verify
CACHE = "acmi-bus:cache:"  # what is derived from content goes under it, so that a purge can drop it


@lru_cache(maxsize=4096)
def family(key: str) -> str | None:
    """`acmi-bus:feeds` for `acmi-bus:feeds:app:x`; none for a cache, or a key that is not the bus's own."""
    is_own = key.startswith("acmi-bus:") and not key.startswith(CACHE)
    return f"acmi-bus:{key[9:].partition(':')[0]}" if is_own else None


def tenant_of_log(key: str) -> str | None:
    """Whose log a whole key name is: "" for no tenant's. None if it is no log, or a scratch copy of one."""
    found = re.fullmatch(rf"(?:\{{?([A-Za-z0-9_.-]{{1,64}})\}}?:)?{LOG}", key)
    return (found[1] or "") if found and found[1] not in ("acmi", "acmi-bus") else None


def segment(first: int | str) -> str:
    return f"{LOG}:segment:{first}"  # string: sealed events from that position


def stamps(page: int | str) -> str:
    return f"{LOG}:stamps:{page}"  # string: the stamps of a page of sealed positions


def sent(sender: str) -> str:
    return f"acmi-bus:sent:{sender}"


def idempotency(digest: str) -> str:
    return f"acmi-bus:once:{digest}"


def lease(name: str) -> str:
    return f"acmi-bus:lease:{name}"
