"""A larger model's vectors: computed in the background by a process that recalls, and cached for all."""

import asyncio
import logging
import random
import struct
import threading
import time
from concurrent.futures import Future
from hashlib import blake2b
from typing import Any

import anyio.to_thread
import numpy as np

from acmi_bus.bus.core import Engine
from acmi_bus.bus.core.chunks import slices
from acmi_bus.bus.memory import keys, records
from acmi_bus.bus.memory.background import BackgroundTask
from acmi_bus.bus.memory.index.arrays import Ints
from acmi_bus.bus.memory.index.embedder import Embedder
from acmi_bus.bus.memory.index.index import Index
from acmi_bus.bus.memory.index.meaning import Meaning
from acmi_bus.bus.memory.index.vectors import Vectors, quantize
from acmi_bus.bus.redis import Script, reads
from acmi_bus.schemas import limits
from acmi_bus.schemas.errors import BusError, Unavailable

logger = logging.getLogger(__name__)

_CACHE = Script(__file__, "cache_vectors.lua")

_BATCH = 16
_BRIEF_WAIT_S = 0.25
_RETRY_AFTER_S = 300
# A cached vector starts with what it was made from: the model, and the position of the memory's store.
_ORIGIN = struct.Struct("<8sq")


class ModelEmbeddings:
    def __init__(self, engine: Engine, model: str) -> None:
        self._store = engine.store
        self._model = model
        self._embedder: Embedder | None = None
        self._failure: str | None = None
        self._failed_at_s = 0.0
        self._held: tuple[Index, Vectors] | None = None
        self._background = BackgroundTask(engine)

    async def meaning(self, index: Index, text: str) -> Meaning | None:
        """None until the model is loaded and every row has a vector. It waits only for the last few."""
        if (embedder := self._embedder) is None:
            return None
        vectors = self._vectors(index, embedder)
        if 0 < len(_pending(index, vectors)) <= _BATCH and (working := self.start(index)):
            await asyncio.wait([working], timeout=_BRIEF_WAIT_S)
        if len(_pending(index, vectors)):
            return None
        return Meaning(vectors, await anyio.to_thread.run_sync(embedder.embed, text), embedder.calibration)

    def progress(self, index: Index) -> dict[str, Any]:
        """Why there is no meaning yet, for a recall's metadata."""
        if self._failure:
            return {"semantic": f"unavailable: {self._failure}"}
        if self._embedder is None:
            return {"semantic": "loading"}
        return {"pendingEmbeddings": len(_pending(index, self._vectors(index, self._embedder)))}

    def start(self, index: Index) -> asyncio.Task[None] | None:
        """The task that loads the model and embeds what has no vector, if there is any such work."""
        if working := self._background.running:
            return working
        if self._failure and time.monotonic() - self._failed_at_s < _RETRY_AFTER_S:
            return None
        if self._embedder and not len(_pending(index, self._vectors(index, self._embedder))):
            return None
        return self._background.start(self._work(index))

    async def finish(self, index: Index) -> None:
        self._failure = None
        while working := self.start(index):
            await asyncio.wait([working])
        if self._failure:
            raise Unavailable(f"could not embed with {self._model}: {self._failure}")

    def _vectors(self, index: Index, embedder: Embedder) -> Vectors:
        if self._held is None or self._held[0] is not index:
            self._held = index, Vectors(embedder.dimensions)
        return self._held[1]

    async def _work(self, index: Index) -> None:
        try:
            embedder = self._embedder = self._embedder or await _load(self._model)
            self._failure = None
            vectors = self._vectors(index, embedder)
            while pending := _pending(index, vectors).tolist():
                missing: list[int] = []
                for some in slices(pending, limits.PAGE_ROWS):
                    missing += await self._from_cache(embedder, index, vectors, list(some))
                # Processes that share a backlog take it in different orders, and so split it.
                random.shuffle(missing)
                for some in slices(missing, _BATCH):
                    if rows := await self._from_cache(embedder, index, vectors, list(some)):
                        await self._compute(embedder, index, vectors, rows)
        except Exception as error:
            logger.warning("embedding with %s failed; recall goes on without it: %s", self._model, error)
            self._failure, self._failed_at_s = str(error)[:300] or type(error).__name__, time.monotonic()

    async def _from_cache(
        self, embedder: Embedder, index: Index, vectors: Vectors, rows: list[int]
    ) -> list[int]:
        """Take in the cached vectors of these rows, and return the rows that have none."""
        cached = await self._store.fetch(reads.fields(keys.VECTORS, [index.ids[row] for row in rows], bytes))
        hits = {
            row: value[_ORIGIN.size :]
            for row, origin, value in zip(rows, _origins(embedder, index, rows), cached, strict=True)
            if value and value.startswith(origin)
        }
        vectors.put(list(hits), list(hits.values()))
        return [row for row in rows if row not in hits]

    async def _compute(self, embedder: Embedder, index: Index, vectors: Vectors, rows: list[int]) -> None:
        prefix, memory_ids = self._store.prefix, [index.ids[row] for row in rows]
        stored = await self._store.fetch(records.read_all(memory_ids))
        texts = [record["content"] if record else "" for record in stored]
        made = await anyio.to_thread.run_sync(lambda: [quantize(embedder.embed(text)) for text in texts])
        vectors.put(rows, made)
        values = map(bytes.__add__, _origins(embedder, index, rows), made)
        fields = [part for pair in zip(memory_ids, values, strict=True) for part in pair]
        try:
            await self._store.call(*_CACHE([prefix + keys.RECORDS, prefix + keys.VECTORS], fields))
        except BusError as error:
            logger.info("could not cache embeddings: %s", error)


def _pending(index: Index, vectors: Vectors) -> Ints:
    return np.flatnonzero(index["live"] & ~vectors.present(len(index.ids)))


def _origins(embedder: Embedder, index: Index, rows: list[int]) -> list[bytes]:
    model = blake2b(embedder.name.encode(), digest_size=8).digest()
    return [_ORIGIN.pack(model, position) for position in index["position"][rows].tolist()]


async def _load(model: str) -> Embedder:
    """On a daemon thread, so that a slow download cannot keep the process from exiting."""
    loaded: Future[Embedder] = Future()
    loaded.set_running_or_notify_cancel()

    def load() -> None:
        try:
            loaded.set_result(Embedder(model))
        except Exception as error:
            loaded.set_exception(error)

    threading.Thread(target=load, name="embedding model", daemon=True).start()
    return await asyncio.wrap_future(loaded)
