"""Sorts another program's members into chunks for the log, and turns its timelines into sorted sets."""

import secrets
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator

from acmi_bus.bus.core import Engine, keys
from acmi_bus.bus.core.chunks import chunks
from acmi_bus.bus.core.log import LOG_FUNCTIONS
from acmi_bus.bus.legacy import foreign
from acmi_bus.bus.legacy.foreign import Member
from acmi_bus.bus.redis import Script
from acmi_bus.schemas import limits
from acmi_bus.schemas.errors import Conflict, Unavailable

_CONVERT = Script(__file__, "convert.lua", LOG_FUNCTIONS)

_CONVERSION_ATTEMPTS = 5
_RUN_BYTES, _MEMBER_OVERHEAD_BYTES = 8 * limits.MIB, 200
_MEMBERS_PER_WRITE = 500
_BYTES_PER_WRITE = limits.BATCH_BYTES // 20  # leaves room for JSON's escapes, and for a post's second copy


async def make_sorted_set(engine: Engine, key: str) -> bool:
    """False unless it was a list or a stream. One step replaces it, so no late push is lost."""
    store = engine.store
    for _ in range(_CONVERSION_ATTEMPTS):
        fingerprint = await store.call(*_CONVERT([key], []))
        if fingerprint is None:
            return False
        converted, count = f"{store.prefix}acmi-bus:converting:{secrets.token_hex(8)}", 0
        try:
            async for chunk in oldest_first(foreign.timeline(store, key)):
                scored = [part for member in chunk for part in (member.score or 0, member.value)]
                await store.pipeline([("ZADD", converted, *scored), ("EXPIRE", converted, 600)])
                count += len(chunk)
        except Unavailable:
            if await store.call("TYPE", key) == b"zset":
                return True  # another process converted it while we read
            raise
        places = [key, converted, store.prefix + keys.ASIDE, *engine.log.keys_for()]
        if await store.call(*_CONVERT(places, [fingerprint, count])):
            return True
    raise Conflict(f"another program keeps writing to {key} as a list or a stream; stop it and retry")


async def oldest_first(members: AsyncIterable[Member]) -> AsyncIterator[list[Member]]:
    """Each run of 8 MiB is put oldest first, since chains are shown in log order."""
    run: list[Member] = []
    size_bytes = 0
    async for member in members:
        run.append(member)
        size_bytes += len(member.value) + _MEMBER_OVERHEAD_BYTES
        if size_bytes > _RUN_BYTES:
            for chunk in write_chunks(sorted(run, key=_time_of)):
                yield chunk
            run, size_bytes = [], 0
    for chunk in write_chunks(sorted(run, key=_time_of)):
        yield chunk


def write_chunks(members: Iterable[Member]) -> Iterator[list[Member]]:
    return chunks(members, lambda member: len(member.value), _MEMBERS_PER_WRITE, _BYTES_PER_WRITE)


def _time_of(member: Member) -> float:
    return float(member.score or 0)
