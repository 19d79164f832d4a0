"""Copies a key that the bus does not understand from another Redis, byte for byte.

Unlike a backup, it runs no script on the source, and it stops when this Redis is full.
"""

from acmi_bus.bus.core.chunks import chunks
from acmi_bus.bus.custody.pieces import WRITES, arguments_of, size_of
from acmi_bus.bus.custody.workspace import Workspace
from acmi_bus.bus.legacy import foreign
from acmi_bus.bus.redis import Command, Script, Store
from acmi_bus.schemas import limits

_PLACE = Script(__file__, "place.lua")

_BYTES_PER_WRITE = limits.BATCH_BYTES


async def fingerprint(store: Store, key: bytes, kind: str) -> int:
    """The same for keys of equal content, in whatever order a server lists their members."""
    total = index = 0
    async for rows in foreign.stored_rows(store, key, kind):
        for row in rows:
            index += kind == "list"
            content = (row[0], float(row[1])) if kind == "zset" else row  # servers print a score differently
            total += int.from_bytes(foreign.digest(repr((index, content)).encode()))
    return total


async def copy(space: Workspace, source: Store, key: bytes, kind: str, target: bytes) -> None:
    """It appears whole, with the time that it had left to live."""
    store, partial, failures = space.store, space.new_prefix() + "copy", space.store.failures
    async for rows in foreign.stored_rows(source, key, kind):
        if kind == "string":
            value = rows[0][0]
            rows = [
                (value[at : at + _BYTES_PER_WRITE],) for at in range(0, len(value) or 1, _BYTES_PER_WRITE)
            ]
        writes: list[Command] = [(WRITES[kind], partial, *parts) for parts in arguments_of(kind, rows)]
        for some in chunks(writes, size_of, limits.PAGE_ROWS, _BYTES_PER_WRITE):
            await store.pipeline(some)
    if kind in ("list", "string") and store.failures != failures:  # what was sent again is there twice
        return await copy(space, source, key, kind, target)
    if (left_ms := await source.call("PTTL", key)) != -2:
        await store.call(*_PLACE([partial, target], [left_ms]))
