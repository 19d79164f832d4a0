"""Work that goes on behind the call that began it."""

import asyncio
import contextvars
from collections.abc import Coroutine
from typing import Any

from acmi_bus.bus.core import Engine


class BackgroundTask:
    """Runs one task at a time, and cancels it when the bus closes."""

    def __init__(self, engine: Engine) -> None:
        self._task: asyncio.Task[None] | None = None
        engine.closing.push_async_callback(self._stop)

    @property
    def running(self) -> asyncio.Task[None] | None:
        return None if self._task is None or self._task.done() else self._task

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Only while none is `running`."""
        self._task = asyncio.create_task(work, context=contextvars.Context())
        return self._task

    async def _stop(self) -> None:
        if task := self.running:
            task.cancel()
            await asyncio.wait([task])
