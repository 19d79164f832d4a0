"""The built-in model's vectors. They cost microseconds each, so a process makes its own and stores none."""

import asyncio
import logging

import anyio.to_thread

from acmi_bus.bus.core import Engine
from acmi_bus.bus.memory import records
from acmi_bus.bus.memory.background import BackgroundTask
from acmi_bus.bus.memory.index.index import Index
from acmi_bus.bus.memory.index.meaning import Meaning
from acmi_bus.bus.memory.index.static_model import CALIBRATION, DIMENSIONS, StaticModel, static_model
from acmi_bus.bus.memory.index.vectors import Vectors, quantize

logger = logging.getLogger(__name__)

_PAGE_ROWS = 200
_PAGE_TOKENS = 250_000  # about a megabyte
# A recall waits for this many vectors. A larger backlog is embedded in the background.
_AWAITED_ROWS = 20_000
# A little text takes less time than handing it to a thread.
_INLINE_CHARACTERS = 2_000


class StaticEmbeddings:
    def __init__(self, engine: Engine) -> None:
        self._store = engine.store
        self._model: StaticModel | None = None
        self._index: Index | None = None
        self._vectors = Vectors(DIMENSIONS)
        self._next_row = 1
        self._background = BackgroundTask(engine)

    async def meaning(self, index: Index, text: str) -> Meaning | None:
        """None if there is nothing to search, or too much of it has no vector yet."""
        if self.pending(index) > _AWAITED_ROWS:
            return None
        await self.finish(index)
        if self._model is None or index is not self._index:
            return None
        vectors, model = self._vectors, self._model
        if len(text) <= _INLINE_CHARACTERS:
            return Meaning(vectors, model.embed(text), CALIBRATION)
        return Meaning(vectors, await anyio.to_thread.run_sync(model.embed, text), CALIBRATION)

    def pending(self, index: Index) -> int:
        return len(index.ids) - (self._next_row if index is self._index else 1)

    def start(self, index: Index) -> asyncio.Task[None] | None:
        """The task that embeds what has no vector, if there is any such work."""
        if not self.pending(index):
            return None
        if not (working := self._background.running):
            if index is not self._index:
                self._index, self._vectors, self._next_row = index, Vectors(DIMENSIONS), 1
            working = self._background.start(self._work(index))
            working.add_done_callback(_log_failure)
        return working

    async def finish(self, index: Index) -> None:
        while working := self.start(index):
            await asyncio.shield(working)

    async def _work(self, index: Index) -> None:
        model = self._model = self._model or await anyio.to_thread.run_sync(static_model)
        while (first := self._next_row) < len(index.ids):
            fitting = index["tokens"][first : first + _PAGE_ROWS].cumsum().searchsorted(_PAGE_TOKENS)
            rows = range(first, first + max(1, int(fitting)))
            stored = await self._store.fetch(records.read_all(index.ids[first : rows.stop]))
            texts = [record["content"] if record else "" for record in stored]
            if sum(map(len, texts)) <= _INLINE_CHARACTERS:
                self._vectors.put(rows, _embedded(model, texts))
            else:
                self._vectors.put(rows, await anyio.to_thread.run_sync(_embedded, model, texts))
            self._next_row = rows.stop


def _embedded(model: StaticModel, texts: list[str]) -> list[bytes]:
    return [quantize(model.embed(text)) for text in texts]


def _log_failure(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        logger.info("embedding stopped, and the next recall resumes it: %s", error)
