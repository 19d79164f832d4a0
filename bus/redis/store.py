"""Round trips to Redis: a few connections, a deadline, and resending when a reply is lost."""

from __future__ import annotations

import asyncio
import logging
import math
import ssl
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from redis import exceptions as redis_errors

from acmi_bus.bus.redis import splitting
from acmi_bus.bus.redis.embedded import LONGEST_LOAD_S
from acmi_bus.bus.redis.programs import OLDEST, release
from acmi_bus.bus.redis.reads import Read, raise_if_our_mistake
from acmi_bus.bus.redis.refusals import hosts_refusal, lacks, lasting_refusal, unreachable
from acmi_bus.bus.redis.script import for_full_redis, is_script, with_clock, with_source
from acmi_bus.bus.redis.settings import Settings
from acmi_bus.bus.redis.topology import topology_of
from acmi_bus.bus.redis.wire import Argument, Command, Wire
from acmi_bus.schemas.errors import TooLarge, Unavailable

logger = logging.getLogger(__name__)

_CONNECTIONS = 10
_LOOK_UP_S = 0.5
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.005, 0.25
# The server refused before doing anything, and it or its successor may accept shortly.
_CLUSTER_REFUSALS = ("MOVED", "ASK ", "TRYAGAIN", "CLUSTERDOWN")
_PASSING_REFUSALS = (
    *_CLUSTER_REFUSALS,
    "MASTERDOWN",
    "NOREPLICAS",
    "BUSY ",
    "UNBLOCKED",
    "max concurrent connections",
)
# Redis recognises a resend for ten minutes. The deadline alone would not keep us within that, because its
# clock stops while a laptop sleeps.
_LATEST_RESEND_S = 300
_ERRORS_OF_OLD_LUA = ("Error compiling script", "Error running script")


@dataclass
class _Unanswered(Exception):
    cause: str
    was_loading: bool


class Store:
    """Any command may be sent twice, so each must be safe to repeat. Keys are not prefixed here."""

    def __init__(self, settings: Settings) -> None:
        self.topology = topology_of(settings)
        self.prefix = self.topology.prefix
        self.timeout_s = settings.timeout_s
        self.replicas = settings.replicas
        self.failures = 0  # a failure may mean a failover, so cached facts about the server watch this
        self.loading_at_s = -math.inf  # when a call last outlasted its timeout because the server was loading
        self._said_loading_at_s = 0.0
        self._lends_clock = False  # to scripts, since this server refuses TIME inside one
        self._idle: list[Wire] = []
        self._slots = asyncio.Semaphore(_CONNECTIONS)

    async def call(self, *command: Argument, blocks_s: float = 0) -> Any:
        return (await self.pipeline([command], blocks_s=blocks_s))[0]

    async def fetch[T](self, read: Read[T]) -> T:
        """From the tenant's keys as they stand, in one round trip but not at one instant."""
        commands = [
            (words[0], self.prefix + words[1], *words[2:]) if words[1:] else words for words in read.commands
        ]
        return read.decode(iter(await self.pipeline(commands)))

    async def page(self, command_for: Callable[[int], Command], count: int) -> Any:
        """Asks for up to `count` rows, and for fewer if a host finds the reply too large."""
        while True:
            try:
                return await self.call(*command_for(count))
            except TooLarge:
                if not (count := count // 4 or count // 2):
                    raise

    async def scan(self, command: Command, *options: Argument) -> AsyncIterator[list[bytes]]:
        """The pages of SCAN, or of HSCAN and its kin with their key. A page may be empty."""
        cursor = None
        while cursor != b"0":
            cursor, found = await self.call(*command, cursor or 0, *options)
            yield found

    async def info(self) -> dict[str, str]:
        # Hosted servers often disable CONFIG, but all of them answer INFO.
        # The PING waits out a restart, during which INFO would deny having an AOF.
        return info_fields((await self.pipeline([("PING",), ("INFO",)]))[1])

    async def pipeline(self, commands: Sequence[Command], *, blocks_s: float = 0) -> list[Any]:
        """The replies to `commands`, in one round trip. A server that is loading its data is waited for."""
        if not commands:
            return []
        if any(map(splitting.is_long, commands)):
            split = list(map(splitting.parts_of, commands))
            replies = iter(await self._round_trip([part for parts in split for part in parts], blocks_s))
            return [splitting.joined(parts, replies) for parts in split]
        return await self._round_trip(commands, blocks_s)

    async def _round_trip(self, commands: Sequence[Command], blocks_s: float) -> list[Any]:
        began_s, was_loading = time.time(), False
        while True:
            try:
                return await self._resend(commands, blocks_s, began_s)
            except _Unanswered as silence:
                await self._start_afresh()
                label = self.topology.label
                # A load may have ended just before the timeout did, so one more is allowed after it.
                is_allowed, was_loading = was_loading, silence.was_loading or self.topology.is_starting()
                if not (is_allowed or was_loading):
                    raise unreachable(silence.cause, label) from None
                self.loading_at_s = time.monotonic()
                if time.time() - began_s > min(LONGEST_LOAD_S, _LATEST_RESEND_S):
                    raise Unavailable(f"{label} is still loading its data; try again") from None
                if began_s > self._said_loading_at_s:
                    self._said_loading_at_s = time.time()
                    logger.warning("waiting for %s to load its data", label)

    async def _resend(self, commands: Sequence[Command], blocks_s: float, began_s: float) -> list[Any]:
        """Until there is an answer, or one timeout has passed."""
        cause, was_loading, pause_s = "no answer", False, 0.0
        deadline_s = asyncio.get_running_loop().time() + self.timeout_s + blocks_s
        try:
            while True:
                try:
                    if self._lends_clock and any(map(is_script, commands)):
                        (clock,) = await self._exchange([("TIME",)], deadline_s)
                        timed = [with_clock(command, clock) for command in commands]
                        return await self._exchange(timed, deadline_s)
                    return await self._exchange(commands, deadline_s)
                except redis_errors.RedisError as error:
                    if (adapted := await self._adapted(commands, error, deadline_s)) is not None:
                        commands = adapted
                        continue
                    self._raise_if_lasting(error)
                    cause = str(error)
                    was_loading |= isinstance(error, redis_errors.BusyLoadingError)
                await self._start_afresh()
                async with asyncio.timeout_at(deadline_s):
                    await asyncio.sleep(pause_s)
                if time.time() - began_s > _LATEST_RESEND_S + blocks_s:
                    raise TimeoutError
                pause_s = min(max(pause_s * 2, _FIRST_PAUSE_S), _LONGEST_PAUSE_S)
        except TimeoutError:
            raise _Unanswered(cause, was_loading) from None

    async def _adapted(
        self, commands: Sequence[Command], error: redis_errors.RedisError, deadline_s: float
    ) -> Sequence[Command] | None:
        """The commands to send at once, if the error only says that this server needs them another way."""
        if isinstance(error, redis_errors.NoScriptError):
            return list(map(with_source, commands))
        is_full = isinstance(error, redis_errors.OutOfMemoryError)
        if is_full and (insistent := list(map(for_full_redis, commands))) != list(commands):
            return insistent
        if not self._lends_clock and lacks(error, "TIME"):
            self._lends_clock = True
            return commands
        if str(error).startswith(_ERRORS_OF_OLD_LUA):
            (report,) = await self._exchange([("INFO",)], deadline_s)
            check_version(info_fields(report), self.topology.label)
        return None

    async def _exchange(self, commands: Sequence[Command], deadline_s: float) -> list[Any]:
        elects = self.topology.elects
        if self._idle and not elects and not self._slots.locked():  # nothing to wait for, so no timer
            await self._slots.acquire()
            wire = self._idle.pop()
        else:
            async with asyncio.timeout_at(deadline_s):
                wire = await self._free_wire()
        try:
            answer = wire.ask(commands, deadline_s)
            replies = await (self._unless_deposed(wire, answer, deadline_s) if elects else answer)
        except BaseException:
            await wire.close()
            raise
        finally:
            self._slots.release()
        self._idle.append(wire)
        self.topology.note_answer()
        return replies

    async def _free_wire(self) -> Wire:
        """It takes a slot, which the caller gives back."""
        await self._slots.acquire()
        try:
            await self._leave_deposed_primary()
            return self._idle.pop() if self._idle else await Wire.over(await self.topology.connect())
        except BaseException:
            self._slots.release()
            raise

    async def _unless_deposed(
        self, wire: Wire, answer: asyncio.Future[list[Any]], deadline_s: float
    ) -> list[Any]:
        """A machine that has died closes no connection, so look for its successor while waiting."""
        try:
            while not (await asyncio.wait([answer], timeout=_LOOK_UP_S))[0]:
                async with asyncio.timeout_at(deadline_s):
                    if not await self.topology.is_current(wire.connection):
                        raise redis_errors.ConnectionError("the primary has changed")
            return answer.result()
        finally:
            if not answer.cancel() and not answer.cancelled():
                answer.exception()  # retrieved, so that asyncio does not report it

    async def _leave_deposed_primary(self) -> None:
        while self._idle:
            latest = self._idle[-1]
            if not await self.topology.is_current(latest.connection):
                self.failures += 1
                await self.close()
            elif self._idle and self._idle[-1] is latest:
                return

    async def _start_afresh(self) -> None:
        self.failures += 1
        self.topology.doubt()
        await self.close()  # the idle connections lead to the same server

    def _raise_if_lasting(self, error: redis_errors.RedisError) -> None:
        label = self.topology.label
        if not self.topology.is_cluster and str(error).startswith((*_CLUSTER_REFUSALS, "CROSSSLOT")):
            raise Unavailable(
                f"{label} is part of a Redis Cluster; write its URL as redis+cluster://host:port "
                "(rediss+cluster:// for TLS) and set ACMI_TENANT_ID"
            ) from error
        if refusal := hosts_refusal(error, label):
            raise refusal from error
        raise_if_our_mistake(error)
        if not _may_pass(error):
            raise lasting_refusal(error, label) from error

    async def close(self) -> None:
        while self._idle:
            with suppress(redis_errors.RedisError):
                await self._idle.pop().close()


def check_version(info: dict[str, str], label: str) -> None:
    # Upstash has called itself 6.2 while it ran what we need.
    version = info.get("redis_version", "")
    if "upstash_version" not in info and () < release(version) < OLDEST:
        raise Unavailable(
            f"{label} is Redis {version}, and acmi-bus needs Redis 7.0 or later, or Valkey. Upgrade it, or "
            "start another, as with `docker run -p 127.0.0.1:6380:6379 redis:8 --appendonly yes`, "
            "and name that in ACMI_REDIS_URL"
        )


def info_fields(report: bytes) -> dict[str, str]:
    return dict(line.split(":", 1) for line in report.decode(errors="replace").splitlines() if ":" in line)


def _may_pass(error: redis_errors.RedisError) -> bool:
    untrusted = isinstance(error.__context__, ssl.SSLCertVerificationError)
    if untrusted or isinstance(error, redis_errors.AuthenticationError):
        return False
    lost = redis_errors.ConnectionError | redis_errors.TimeoutError | redis_errors.ReadOnlyError
    return isinstance(error, lost) or str(error).startswith(_PASSING_REFUSALS)
