"""Whether a server can be trusted with the only copy."""

import asyncio
import logging
import time
from dataclasses import dataclass
from typing import Any

from acmi_bus.bus.redis.refusals import MAKE_ROOM, lacks
from acmi_bus.bus.redis.store import Store, check_version, info_fields
from acmi_bus.bus.redis.wire import Command
from acmi_bus.schemas.errors import Unavailable
from acmi_bus.schemas.limits import MIB

logger = logging.getLogger(__name__)

_RECHECK_S = 10
_SHORT_RECHECK_S = 0.25
_WAIT_MS = 250
_POLL_S = 0.05
_LARGEST_RESERVE = 100 * MIB
_SAVE_POLLS = 72_000  # an hour


class _Unsafe(Unavailable):
    pass


@dataclass(frozen=True)
class ServerFacts:
    version: str
    durable: bool
    has_aof: bool
    eviction_policy: str
    used_memory_bytes: int
    max_memory_bytes: int
    replicas: int  # that have finished their first copy
    is_billed: bool  # by the command

    @property
    def writable_bytes(self) -> int:
        """Where new writes stop; 0 if nowhere.

        A full Redis still lets us project and acknowledge. A full Upstash does not, so we stop sooner.
        """
        reserve = min(self.max_memory_bytes // 10, _LARGEST_RESERVE) if self.is_billed else 0
        return self.max_memory_bytes - reserve

    @property
    def why_full(self) -> str | None:
        if self.eviction_policy != "noeviction" or not 0 < self.writable_bytes <= self.used_memory_bytes:
            return None
        if not self.is_billed:
            return "Redis has reached its limit on memory, and refuses new writes"
        return (
            f"the database holds {self.used_memory_bytes / MIB:,.0f} of its plan's "
            f"{self.max_memory_bytes / MIB:,.0f} MiB, and the rest is kept for reads and deletes; "
            f"take a larger plan, or {MAKE_ROOM}"
        )


def _figure(info: dict[str, str], *names: str) -> int:
    return next((int(info[name]) for name in names if info.get(name, "").isdecimal()), 0)


async def server_facts(store: Store) -> ServerFacts:
    return _facts_in(await store.info(), store)


def _facts_in(info: dict[str, str], store: Store) -> ServerFacts:
    check_version(info, store.topology.label)
    return ServerFacts(
        version=info.get("valkey_version") or info.get("redis_version", "unknown"),
        durable=info.get("aof_enabled") != "0" or "upstash_version" in info,  # which has storage of its own
        has_aof=info.get("aof_enabled") == "1",
        eviction_policy=info.get("maxmemory_policy") or "noeviction",
        # Upstash keeps data on disk, and its plans limit that. Its `maxmemory` is only a cache's size.
        used_memory_bytes=_figure(info, "total_data_size", "used_memory"),
        max_memory_bytes=_figure(info, "max_data_size", *["maxmemory"] * ("upstash_version" not in info)),
        replicas=sum(",state=online," in value for value in info.values()),
        is_billed="upstash_version" in info,
    )


async def idle_info(store: Store) -> dict[str, str]:
    """INFO, once no file is being written: one that was begun before a purge holds what that erased."""
    for _ in range(_SAVE_POLLS):
        info = await store.info()
        busy = ("aof_rewrite_in_progress", "aof_rewrite_scheduled", "rdb_bgsave_in_progress")
        if all(info.get(name, "0") == "0" for name in busy):
            return info
        await asyncio.sleep(_POLL_S)
    raise Unavailable("Redis has been writing its files for an hour; try again once it has finished")


class Safety:
    def __init__(self, store: Store, *, expect_durable: bool) -> None:
        self._store = store
        self._expect_durable = expect_durable
        self._warned: set[str] = set()
        self._trusted_until_s = 0.0
        self._failures = 0
        self._replicas = 0
        self._can_wait = True
        self.why_full: str | None = None  # for a host that would not refuse a write in time itself

    async def check(self) -> int:
        """How many replicas must have a write. It asks again now and then, since a server can change."""
        if time.monotonic() < self._trusted_until_s and self._failures == self._store.failures:
            return self._replicas
        return await self._trust(await server_facts(self._store))

    async def admit(self) -> None:
        """Before `write`. Raises unless the server was safe when last asked, and nothing has failed since."""
        is_routine = self._trusted_until_s and self._failures == self._store.failures
        if self.why_full or self._replicas or not is_routine:
            await self.check()

    async def write(self, write: Command) -> Any:
        """Like `replicate`, but a routine check shares the round trip, and so can stop only later writes."""
        store = self._store
        if self._replicas:
            return await self.replicate(write)
        if time.monotonic() < self._trusted_until_s:
            return (await store.pipeline([write]))[0]
        reply, report = await store.pipeline([write, ("INFO",)])
        try:
            replicas = await self._trust(_facts_in(info_fields(report), store))
        except _Unsafe:
            return reply
        return await self.replicate(write) if replicas else reply

    async def _trust(self, facts: ServerFacts) -> int:
        store, self._trusted_until_s = self._store, 0.0
        self._judge(facts)
        self.why_full = facts.why_full if facts.is_billed else None
        replicas = store.replicas
        if replicas is None:
            replicas = int(self._can_wait and (facts.replicas > 0 or await store.topology.has_successor()))
            if self._replicas and not replicas and self._can_wait:
                logger.warning("%s has no replica left; writes now rest on one server", store.topology.label)
        self._replicas, self._failures = replicas, store.failures
        awaits_change = self.why_full or (store.topology.elects and not replicas and self._can_wait)
        self._trusted_until_s = time.monotonic() + (_SHORT_RECHECK_S if awaits_change else _RECHECK_S)
        return replicas

    async def replicate(self, write: Command) -> Any:
        """The reply to a write that is safe to repeat, once enough replicas have it."""
        store = self._store
        deadline_s = time.monotonic() + store.timeout_s
        while replicas := await self.check():
            # WAIT covers only its own connection, so after a failover both must be sent again.
            try:
                reply, copies = await store.pipeline([write, ("WAIT", replicas, _WAIT_MS)])
            except Unavailable as error:
                if store.replicas is not None or not lacks(error, "WAIT"):
                    raise
                self._warn_once("%s has no WAIT command, so a failover can lose the latest writes")
                self._can_wait, self._trusted_until_s = False, 0.0
                continue
            if copies >= replicas:
                return reply
            if time.monotonic() > deadline_s:
                raise Unavailable(
                    f"{store.topology.label} has the write on {copies} replicas, not {replicas}, "
                    "so a failover could lose it; check the replicas"
                )
            store.topology.doubt()
            self._trusted_until_s = 0.0
        return await store.call(*write)

    def _judge(self, facts: ServerFacts) -> None:
        # Upstash's `optimistic-volatile` goes on to any key. So may whatever else we do not know.
        if not facts.eviction_policy.startswith(("noeviction", "volatile-")):
            fix = (
                "Turn Eviction off in the database's configuration, in Upstash's console"
                if facts.is_billed or facts.eviction_policy.startswith("optimistic")
                else "Run: CONFIG SET maxmemory-policy noeviction. If the host forbids that, choose it "
                "in its console, or in ElastiCache's parameter group"
            )
            raise _Unsafe(
                f"{self._store.topology.label} has the eviction policy {facts.eviction_policy}, which can "
                f"drop the whole log; nothing was written. {fix}"
            )
        if facts.eviction_policy.startswith("volatile") and facts.max_memory_bytes:
            self._warn_once(
                "%s evicts keys that expire, so when it is nearly full a retried write can be stored twice; "
                "set `maxmemory-policy noeviction` there"
            )
        if self._expect_durable and not facts.durable:
            self._warn_once(
                "%s has no AOF, so a restart can lose acknowledged writes; "
                "set `appendonly yes` and `appendfsync always` there"
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message, self._store.topology.label)
