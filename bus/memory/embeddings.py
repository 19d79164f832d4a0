"""Which vectors a recall uses: a larger model's once it has them all, or else the built-in one's."""

from typing import Any

import numpy as np

from acmi_bus.bus.core import Engine
from acmi_bus.bus.memory.index.index import Index
from acmi_bus.bus.memory.index.meaning import Meaning
from acmi_bus.bus.memory.index.model_choice import STATIC_MODEL, Semantic, configured_model
from acmi_bus.bus.memory.model_embeddings import ModelEmbeddings
from acmi_bus.bus.memory.static_embeddings import StaticEmbeddings
from acmi_bus.schemas.errors import InvalidArgument


class Embeddings:
    def __init__(self, engine: Engine) -> None:
        self._chosen = chosen = configured_model()
        self._static = StaticEmbeddings(engine) if chosen else None
        self._larger = ModelEmbeddings(engine, chosen) if chosen and chosen != STATIC_MODEL else None

    async def meaning(
        self, index: Index, text: str, semantic: Semantic
    ) -> tuple[Meaning | None, dict[str, Any]]:
        """What a query means, and what a recall's metadata says of that."""
        if not semantic or self._static is None:
            return None, {"mode": "lexical"}
        progress = {}
        if self._larger and semantic != STATIC_MODEL:
            if meaning := await self._larger.meaning(index, text):
                return meaning, {"mode": "hybrid", "model": self._chosen}
            progress = self._larger.progress(index)
        if meaning := await self._static.meaning(index, text):
            return meaning, {"mode": "hybrid", "model": STATIC_MODEL, **progress}
        return None, {"mode": "lexical", "pendingEmbeddings": self._static.pending(index), **progress}

    def start_in_background(self, index: Index, semantic: Semantic) -> None:
        """Embed what has no vector yet. Call it once a recall has its reply, or it would slow that down."""
        if self._larger and semantic and semantic != STATIC_MODEL:
            self._larger.start(index)
        elif self._static and semantic:
            self._static.start(index)

    async def finish(self, index: Index) -> int:
        """Embed every current memory, and say how many there are."""
        if (embeddings := self._larger or self._static) is None:
            raise InvalidArgument("embeddings are switched off by ACMI_EMBEDDING_MODEL")
        await embeddings.finish(index)
        return int(np.count_nonzero(index["live"]))
