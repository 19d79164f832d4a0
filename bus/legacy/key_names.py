"""The names of keys that anyone may have written: decoding them, listing them, and telling their kinds."""

from collections.abc import AsyncIterator

from acmi_bus.bus.legacy.layout import glob_escaped
from acmi_bus.bus.redis import Store, reads
from acmi_bus.schemas import ids

TIMELINE_SLOTS = ("timeline", "spawns")

_KEYS_PER_SCAN = 1_000


def key_name(raw: bytes) -> str:
    """Lossless, since another program's key may be any bytes."""
    return raw.decode(errors="surrogateescape")


def key_bytes(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def printable(name: str) -> str:
    """With an escape for each byte that is not UTF-8."""
    return reads.text(key_bytes(name))


def is_timeline(name: str) -> bool:
    return ids.split_key(name)[1] in TIMELINE_SLOTS


async def scan(store: Store, prefix: str, pattern: str = "*") -> AsyncIterator[list[str]]:
    """Keys under `prefix`, without it, a page at a time. One may come twice."""
    match = glob_escaped(prefix) + pattern
    async for found in store.scan(("SCAN",), "MATCH", match, "COUNT", _KEYS_PER_SCAN):
        if found:
            yield [key_name(key).removeprefix(prefix) for key in found]
