"""The built-in model's vectors for an index. They cost microseconds each, so every process makes its own."""

import asyncio
import contextvars
import logging

import anyio.to_thread

from acmi_bus.bus.core import Engine
from acmi_bus.bus.memory import records
from acmi_bus.bus.memory.index.index import Index
from acmi_bus.bus.memory.index.static_model import DIMENSIONS, StaticModel, static_model
from acmi_bus.bus.memory.index.vectors import Vectors, quantize

logger = logging.getLogger(__name__)

_PAGE = 200
# A caller waits for this many vectors. A larger backlog is worked off behind it.
_AWAITED = 20_000
# A few texts take less time than handing them to a thread.
_INLINE = 8


class StaticEmbeddings:
    def __init__(self, engine: Engine) -> None:
        self._store = engine.store
        self._model: StaticModel | None = None
        self._index: Index | None = None
        self._vectors = Vectors(DIMENSIONS)
        self._next_row = 1
        self._working: asyncio.Task[None] | None = None
        engine.closing.push_async_callback(self._stop)

    async def ready(self, index: Index, *, whole: bool = False) -> tuple[StaticModel, Vectors]:
        """The model and the index's vectors: all of them, unless many are missing and `whole` is not set."""
        model = self._model = self._model or await anyio.to_thread.run_sync(static_model)
        if self._index is not index:
            self._index, self._vectors, self._next_row = index, Vectors(DIMENSIONS), 1
        vectors, size = self._vectors, len(index.ids)
        while self._index is index and self._next_row < size:
            if self._working is None or self._working.done():
                self._working = asyncio.create_task(self._work(model), context=contextvars.Context())
                self._working.add_done_callback(_log_failure)
            if size - self._next_row > _AWAITED and not whole:
                break
            await asyncio.shield(self._working)
        return model, vectors

    async def _work(self, model: StaticModel) -> None:
        index, vectors = self._index, self._vectors
        while index is not None and index is self._index and self._next_row < len(index.ids):
            rows = range(self._next_row, min(len(index.ids), self._next_row + _PAGE))
            stored = await self._store.fetch(records.read_all(index.ids[rows.start : rows.stop]))
            texts = [record["content"] if record else "" for record in stored]
            if len(texts) <= _INLINE:
                vectors.put(rows, _embedded(model, texts))
            else:
                vectors.put(rows, await anyio.to_thread.run_sync(_embedded, model, texts))
            if index is self._index:
                self._next_row = rows.stop

    async def _stop(self) -> None:
        if self._working is not None:
            self._working.cancel()
            await asyncio.wait([self._working])


def _embedded(model: StaticModel, texts: list[str]) -> list[bytes]:
    return [quantize(model.embed(text)) for text in texts]


def _log_failure(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        logger.info("embedding stopped, and the next recall resumes it: %s", error)
