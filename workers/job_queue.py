"""One of a tenant's arq queues. Its worker runs only while there is a job, so an idle one never polls."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Self

import anyio
from arq import ArqRedis, Worker, func
from pydantic_core import from_json, to_json
from redis.asyncio.client import Pipeline
from redis.exceptions import RedisError

from acmi_bus.bus import Bus, Unavailable
from acmi_bus.bus.consumers.job_connections import JobConnections

JOB_TIMEOUT_S = 6  # arq locks a job for 10 s more, which is how long a worker that died holds it

_POLLS_PER_TIMEOUT, _LONGEST_POLL_S = 120, 5


class _Pipeline(Pipeline):
    def __del__(self, *_: Any) -> None:
        """One that was cut short still holds its connection. `JobQueue` closes that, so no warning is due."""


class _Redis(ArqRedis):
    def pipeline(self, transaction: bool = True, shard_hint: str | None = None) -> Pipeline:
        return _Pipeline(self.connection_pool, self.response_callbacks, transaction, shard_hint)


class _Worker(Worker):
    _is_closing = False

    async def close(self) -> None:
        self._is_closing = True
        await super().close()

    async def finish_job(self, *arguments: Any, **options: Any) -> None:
        """arq shields this step, so it may outlive the worker. asyncio would then print its error in full."""
        try:
            await super().finish_job(*arguments, **options)
        except RedisError, Unavailable:
            if not self._is_closing:
                raise


class JobQueue:
    """Use it in one short `async with`, which closes its connections."""

    def __init__(
        self,
        bus: Bus,
        name: str,
        jobs: Mapping[str, Callable[[], Awaitable[None]]],
        timeout_s: float = JOB_TIMEOUT_S,
    ) -> None:
        self._timeout_s = timeout_s
        self._connections = JobConnections(bus.settings)
        self.is_supported = not self._connections.topology.is_cluster  # arq's keys span slots
        self._key = f"{self._connections.topology.prefix}acmi-bus:jobs:{name}"
        self._jobs = jobs

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        with anyio.CancelScope(shield=True):
            await self._connections.disconnect()

    async def enqueue(self, job: str, *, job_id: str) -> bool:
        """Add the job and work until the queue is empty. False if a job with this id was there already."""

        async def run(ctx: dict[Any, Any], *_: Any, **__: Any) -> None:
            await self._jobs[job]()

        redis = _Redis(self._connections, to_json, from_json, self._key)
        worker = _Worker(
            [func(run, name=job)],
            queue_name=self._key,
            redis_pool=redis,
            burst=True,
            poll_delay=min(self._timeout_s / _POLLS_PER_TIMEOUT, _LONGEST_POLL_S),
            handle_signals=False,
            job_timeout=self._timeout_s,
            keep_result=0,
            job_serializer=to_json,
            job_deserializer=from_json,
        )
        try:
            with anyio.fail_after(self._timeout_s + 1):
                added = await redis.enqueue_job(job, _job_id=f"{self._key}:{job_id}")
                await worker.async_run()
        except (RedisError, TimeoutError) as error:
            raise Unavailable(f"cannot use the job queue ({str(error) or 'it took too long'})") from error
        finally:
            with anyio.move_on_after(1, shield=True):  # hands back a job that was cut short
                await asyncio.gather(worker.close(), return_exceptions=True)
        return added is not None
