"""The memories worth showing unasked. To find that there are none, Redis need not be asked."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import reduce
from typing import TYPE_CHECKING, Any

from acmi_bus.bus.core import Capability, Engine
from acmi_bus.bus.memory import files, keys, records, rivals
from acmi_bus.bus.memory.background import BackgroundTask
from acmi_bus.bus.memory.learning import Impressions
from acmi_bus.bus.memory.results import Reminders
from acmi_bus.bus.memory.scope import Scope
from acmi_bus.bus.redis import reads
from acmi_bus.schemas.errors import BusError

if TYPE_CHECKING:
    from acmi_bus.bus.memory.index.index import Index

    type _Current = tuple[Index, dict[str, float]]

_SHOWN = 3
_PATHS, _NAMING = 20, 30
_PROMPT_CHARACTERS, _SENTENCES, _SENTENCE_WORDS = 2_000, 4, 4
_SENTENCE_END = re.compile(r"(?<=[.!?。])\s+|\n")
_GATHERING_S = 1
_ANY_STORED = reads.test("EXISTS", keys.RECORDS)


class WatchedIndex:
    """This process's index, followed in the background from the first time that it is asked for."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._current: _Current | None = None
        self._is_stale = True
        self._refreshing = asyncio.Lock()
        self._watch = engine.listener.watch()
        engine.listener.register(self._watch, {keys.CHANGED})
        engine.closing.callback(engine.listener.unregister, self._watch)
        BackgroundTask(engine).start(self._follow())

    async def current(self) -> _Current | None:
        """None while there are no memories, so that numpy need not be loaded."""
        async with self._refreshing:
            if self._is_stale or self._watch.woken.is_set() or self._engine.views.owes_writes:
                self._is_stale = True  # until the refresh has succeeded
                self._watch.woken.clear()
                if self._current is not None or await self._engine.views.get(_ANY_STORED):
                    from acmi_bus.bus.memory.index_updater import IndexUpdater

                    self._current = await self._engine.shared(IndexUpdater).current()
                self._is_stale = False
        if self._current:
            self._current[0].advance_clock(self._engine.views.now_ms())
        return self._current

    async def _follow(self) -> None:
        while await self._watch.woken.wait():
            await asyncio.sleep(_GATHERING_S)
            with suppress(BusError):
                await self.current()


class Reminding(Capability):
    async def of(self, prompt: str, paths: Sequence[str], shown: Collection[str]) -> Reminders:
        if not (current := await self._engine.shared(WatchedIndex).current()):
            return Reminders([], [])
        index, weights = current
        matches = await self._matches(index, weights, prompt[:_PROMPT_CHARACTERS]) if prompt.strip() else {}
        naming = [memory_id for path in paths[:_PATHS] for memory_id in self._may_name(index, path)]
        strong = [memory_id for memory_id, is_strong in matches.items() if is_strong]
        if all(memory_id in shown for memory_id in [*strong, *naming]):
            return Reminders([], [])

        snapshot = await self._read(records.read_all(list(dict.fromkeys([*matches, *naming]))))
        known = {record["id"]: record for record in records.visible(snapshot.value, snapshot.now_ms)}
        for memory_id in filter(known.__contains__, naming):
            names = files.files_named_in(known[memory_id]["content"])
            if any(files.is_name_of(name, path) for name in names for path in paths[:_PATHS]):
                strong.append(memory_id)
        ordered = rivals.newer_first([each for each in dict.fromkeys(strong) if each in known], known)
        # Two files may say the same, and then one memory stands for both.
        said: dict[str, str] = {}
        for each in sorted(ordered, key=lambda each: each not in shown):
            said.setdefault(known[each]["content"], each)
        passed = [each for each, mark in ordered.items() if mark or said[known[each]["content"]] != each]
        due = [each for each in ordered if each not in passed and each not in shown]
        items: list[Any] = [records.as_memory(known[each], snapshot.now_ms) for each in due[:_SHOWN]]
        if not self._caller.read_only:
            self._engine.shared(Impressions).note_matches(self._caller.agent, due[:_SHOWN])
        return Reminders(items, passed)

    async def _matches(self, index: Index, weights: dict[str, float], prompt: str) -> dict[str, bool]:
        """Each with whether it is compelling. A prompt may have several subjects, one to a sentence."""
        from acmi_bus.bus.memory.embeddings import Embeddings
        from acmi_bus.bus.memory.retrieval import COMPARED, Retrieval

        scope = Scope.checked(None, False, COMPARED, None, self._caller.project)
        sentences = [part for part in _SENTENCE_END.split(prompt) if len(part.split()) >= _SENTENCE_WORDS]
        matches: dict[str, bool] = {}
        for query in dict.fromkeys([prompt, *sentences[:_SENTENCES]]):
            search, _ = await self._handle.part(Retrieval).search(index, query, scope, semantic=True)
            self._engine.shared(Embeddings).start_in_background(
                index, "static"
            )  # a larger model might be a download
            hits = search.select(weights, COMPARED, direct=True)
            if any(hit.compelling for hit in hits):
                matches |= {
                    hit.memory_id: hit.compelling or matches.get(hit.memory_id, False) for hit in hits
                }
        return matches

    def _may_name(self, index: Index, path: str) -> list[str]:
        """The memories that hold every term of the file's name, the most present first."""
        import numpy as np

        from acmi_bus.bus.memory.index.entry import term_hash
        from acmi_bus.bus.memory.index.tokenizer import terms

        wanted = [term_hash(term) for term in terms(path.rpartition("/")[2])]
        if not wanted:
            return []
        rows = reduce(np.intersect1d, sorted(map(index.postings.of(wanted).rows, wanted), key=len))
        rows = rows[index.admitted(None, False, self._caller.project)[rows]]
        activation, _ = index.standing(rows)
        return [index.ids[row] for row in rows[np.lexsort((-rows, -activation))[:_NAMING]].tolist()]
