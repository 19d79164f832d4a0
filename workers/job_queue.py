"""arq on the bus's own Redis: one named queue of one tenant, and this process's worker for it."""

import asyncio
import logging
import math
import os
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Self

import anyio
from arq import ArqRedis, Retry, Worker, func
from arq.constants import in_progress_key_prefix
from arq.worker import Function
from pydantic_core import from_json, to_json
from redis.asyncio.connection import AbstractConnection, ConnectionPool
from redis.exceptions import OutOfMemoryError, RedisError

from acmi_bus.bus import Bus
from acmi_bus.bus.consumers import hindrance, keys
from acmi_bus.bus.redis.topology import Topology, topology_of
from acmi_bus.schemas.errors import InvalidArgument, Unavailable

__all__ = ["JobQueue", "QueueUnconfigured", "Retry"]

logger = logging.getLogger(__name__)

Job = Callable[..., Awaitable[None]]

# Whoever enqueues a job also runs a worker and wakes it, so a poll only finds what a dead process left.
_IDLE_POLL_S = 30.0
_TAKEN_POLL_S = 2.0
_AFTER_OUTAGE_S = 1.0
_WARN_EVERY_S = 60.0
_GRACE_S = 2.0
_LOCK_MARGIN_S = 10  # arq locks a job for this much longer than its timeout
_JOB_LIFETIME_MS = 90 * 86_400_000
_FULL = "Redis is full, so no job can be queued or started; they go on once it has room"
_UNREACHABLE = "the job queue cannot be reached; see the worker's log"


class QueueUnconfigured(InvalidArgument):
    """There is no Redis that arq can use. Trying again does not help."""


class JobQueue:
    """`async with JobQueue(...) as queue` runs due jobs in the background until the block ends.

    A job runs at least once. It runs again if it raises `Retry(seconds)` or `Unavailable`, if its worker
    stops, or `timeout_s` + 10 s after it began if its worker died. Any other error is logged and ends it.
    Arguments are JSON. Pass ids and positions, never content: deletion does not reach a queue.
    """

    def __init__(
        self,
        bus: Bus,
        name: str,
        jobs: Mapping[str, Job],
        *,
        timeout_s: float = 30,
        max_jobs: int = 10,
        after_job: Callable[[], None] = lambda: None,
    ) -> None:
        topology = _topology_for_jobs(bus)
        self._topology = topology
        self._redis_timeout_s = bus.settings.timeout_s
        self._hindered = partial(hindrance.note, bus._handle.engine.store, name)
        self._warned_at_s = -math.inf
        self._key = bus._handle.engine.store.prefix + keys.jobs(name)
        self._redis = ArqRedis(
            _Pool(topology),
            job_serializer=to_json,
            job_deserializer=from_json,
            default_queue_name=self._key,
            expires_extra_ms=_JOB_LIFETIME_MS,
        )
        self._functions = [self._function(job_name, job) for job_name, job in jobs.items()]
        self._timeout_s = timeout_s
        self._max_jobs = max_jobs
        self._after_job = after_job
        self._running: dict[str, asyncio.Task[Any]] = {}
        self._bodies: set[asyncio.Task[Any]] = set()  # the jobs themselves, without arq's bookkeeping
        self._adding: set[asyncio.Task[bool]] = set()
        self._left_locked: set[str] = set()
        self._changed = asyncio.Event()
        self._is_open = True

    async def __aenter__(self) -> Self:
        self._working = asyncio.create_task(self._work())
        return self

    async def __aexit__(self, *_: object) -> None:
        """Lets arq finish its bookkeeping, or a job would stay locked as if its worker had died."""
        self._is_open = False
        self._changed.set()
        with anyio.CancelScope(shield=True):
            for body in self._bodies:
                body.cancel()  # arq hands it back to the queue
            await asyncio.wait([self._working], timeout=_GRACE_S)
            await asyncio.wait(self._tasks(), timeout=_GRACE_S)
            while left := [task for task in self._tasks() if task.cancel()]:
                await asyncio.wait(left, timeout=_GRACE_S)
            await self._redis.connection_pool.disconnect()

    def _tasks(self) -> list[asyncio.Task[Any]]:
        return [self._working, *self._adding, *self._running.values()]

    async def enqueue(self, job: str, *arguments: Any, job_id: str, defer_s: float = 0) -> bool:
        """False, and nothing changes, if a job with this id is waiting or running."""
        # In a task of its own: cancelled in mid-transaction, redis-py never gives its connection back.
        adding = asyncio.create_task(self._add(job, arguments, job_id, defer_s))
        self._adding.add(adding)
        adding.add_done_callback(self._adding.discard)
        return await asyncio.shield(adding)

    async def _add(self, job: str, arguments: tuple[Any, ...], job_id: str, defer_s: float) -> bool:
        async with self._reaching():
            added = await self._redis.enqueue_job(
                job, *arguments, _job_id=f"{self._key}:{job_id}", _defer_by=max(defer_s, 0)
            )
        if added:
            self._changed.set()
        return added is not None

    async def ensure(self, job: str, *arguments: Any, job_id: str, within_s: float = 0) -> None:
        """Like `enqueue`, but a job with this id that is due later is brought forward."""
        name = f"{self._key}:{job_id}"
        if name in self._running or await self.enqueue(job, *arguments, job_id=job_id, defer_s=within_s):
            return
        due_ms = int((time.time() + max(within_s, 0)) * 1000)
        async with self._reaching():
            if await self._redis.zadd(self._key, {name: due_ms}, xx=True, lt=True, ch=True):
                self._changed.set()

    @asynccontextmanager
    async def _reaching(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._redis_timeout_s):
                yield
        except OutOfMemoryError as error:
            await self._hindered(_FULL)
            raise self._unavailable(_FULL) from error
        except (RedisError, TimeoutError) as error:
            self._topology.doubt()
            await self._redis.connection_pool.disconnect(inuse_connections=False)
            await self._hindered(_UNREACHABLE)
            cause = str(error) or "no answer"
            raise self._unavailable(
                f"cannot use the job queue on {self._topology.label} ({cause})"
            ) from error

    def _unavailable(self, reason: str) -> Unavailable:
        if time.monotonic() > self._warned_at_s + _WARN_EVERY_S:
            self._warned_at_s = time.monotonic()
            logger.warning("%s: %s", self._key, reason)
        return Unavailable(reason)

    async def _work(self) -> None:
        worker = self._new_worker()
        while self._is_open:
            self._changed.clear()
            try:
                pause_s = await self._start_due_jobs(worker)
            except Unavailable:
                # An error while arq takes a job costs that worker one of its slots for good.
                worker, pause_s = self._new_worker(), _AFTER_OUTAGE_S
            with suppress(TimeoutError):
                async with asyncio.timeout(pause_s):
                    await self._changed.wait()

    async def _start_due_jobs(self, worker: Worker) -> float:
        """Stands in for arq's loop, which polls twice a second and ends at a lost connection."""
        async with self._reaching():
            while self._left_locked:
                await self._redis.delete(in_progress_key_prefix + self._left_locked.pop())
            queued = await self._redis.zrange(self._key, 0, self._max_jobs + 100, withscores=True)
        now_ms, pause_s = time.time() * 1000, _IDLE_POLL_S
        for job_id, due_ms in queued:
            if due_ms > now_ms or not self._is_open:
                return min(pause_s, float(due_ms - now_ms) / 1000 + 0.002)
            if (name := job_id.decode()) in self._running or len(self._running) >= self._max_jobs:
                continue
            async with self._reaching():
                await worker.start_jobs([job_id])
            if task := worker.tasks.pop(name, None):
                self._running[name] = task
                # Past its lock, a job can only be waiting on a connection that will never answer.
                overdue = asyncio.get_running_loop().call_later(self._timeout_s + _LOCK_MARGIN_S, task.cancel)
                task.add_done_callback(partial(self._ended, name, overdue))
            else:
                async with self._reaching():
                    # arq takes a full Redis for a job that is taken. This write changes nothing, but tells.
                    await self._redis.zadd(self._key, {"": 0}, xx=True)
                pause_s = _TAKEN_POLL_S
        return pause_s

    def _ended(self, name: str, overdue: asyncio.TimerHandle, task: asyncio.Task[Any]) -> None:
        overdue.cancel()
        del self._running[name]
        if not task.cancelled() and (error := task.exception()):
            logger.warning("job %s will run again: %s", name, error)
            if isinstance(
                error, OutOfMemoryError
            ):  # arq's transaction was refused, so the lock is still ours
                self._left_locked.add(name)
        self._changed.set()
        self._after_job()

    def _new_worker(self) -> Worker:
        return Worker(
            self._functions,
            queue_name=self._key,
            redis_pool=self._redis,
            handle_signals=False,
            max_jobs=self._max_jobs,
            job_timeout=self._timeout_s,
            keep_result=0,
            max_tries=sys.maxsize,  # a restart counts as a try here, so jobs count their own
            job_serializer=to_json,
            job_deserializer=from_json,
        )

    def _function(self, name: str, job: Job) -> Function:
        async def run(ctx: dict[Any, Any], *arguments: Any, **_: Any) -> None:
            if not self._is_open or (body := asyncio.current_task()) is None:
                raise Retry(0)
            self._bodies.add(body)
            try:
                await job(*arguments)
            except Unavailable as error:
                logger.info("job %s will run again: %s", name, error)
                raise Retry(_AFTER_OUTAGE_S) from error
            finally:
                self._bodies.remove(body)

        return func(run, name=name)


class _Pool(ConnectionPool):
    """Connects as the bus does, so that jobs follow a failover and restart the embedded store."""

    def __init__(self, topology: Topology) -> None:
        super().__init__()
        self._topology = topology

    async def get_connection(self, *_: Any, **__: Any) -> AbstractConnection:
        connection = await self._idle_connection() or await self._topology.connect()
        self._in_use_connections.add(connection)
        return connection

    async def _idle_connection(self) -> AbstractConnection | None:
        while self._available_connections:
            connection, is_usable = self._available_connections.pop(), False
            try:
                with suppress(RedisError):
                    is_open = connection.is_connected and not await connection.can_read_destructive()
                    is_usable = is_open and await self._topology.is_current(connection)
            finally:
                if not is_usable:
                    await connection.disconnect(nowait=True)
            if is_usable:
                return connection
        return None


def _topology_for_jobs(bus: Bus) -> Topology:
    url, topology = os.environ.get("ACMI_JOBS_REDIS_URL", "").strip(), bus._handle.engine.store.topology
    if url:
        try:
            topology = topology_of(replace(bus.settings, redis_url=url))
        except InvalidArgument as error:
            raise QueueUnconfigured(str(error).replace("ACMI_REDIS_URL", "ACMI_JOBS_REDIS_URL")) from None
    if topology.is_cluster:
        raise QueueUnconfigured(
            "ACMI_JOBS_REDIS_URL: arq cannot run on Redis Cluster, so webhooks and the Notion "
            "mirror are off; set this to a Redis that is not a Cluster, such as redis://jobs:6379/0"
        )
    return topology
