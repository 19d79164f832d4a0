"""Adaptive memory, shared by every agent of a tenant."""

from __future__ import annotations

import time
from collections.abc import Collection, Sequence
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import anyio.to_thread

from acmi_bus.bus.core import Part, telemetry
from acmi_bus.bus.memory import keys, records
from acmi_bus.bus.memory.adapting import Adapting
from acmi_bus.bus.memory.briefing import Topics
from acmi_bus.bus.memory.deleting import Deleting
from acmi_bus.bus.memory.files import Checkout
from acmi_bus.bus.memory.graph import Graph
from acmi_bus.bus.memory.index.model_choice import Semantic, configured_model
from acmi_bus.bus.memory.learning import WEIGHTS, Impressions
from acmi_bus.bus.memory.periods import Period
from acmi_bus.bus.memory.results import ImportReport, MarkdownReport, MemoryStats, Recollection, Reminders
from acmi_bus.bus.memory.scope import NeighborOptions, Scope
from acmi_bus.bus.memory.writing import Writing
from acmi_bus.bus.redis import each, reads, together
from acmi_bus.bus.state.search.words import folded
from acmi_bus.schemas.memory import Memory, MemoryClass
from acmi_bus.schemas.paging import Page, all_rows
from acmi_bus.schemas.times import Moment

if TYPE_CHECKING:
    from acmi_bus.bus.memory.retrieval import Retrieval

_RETIREMENT = {"supersededBy", "consolidatedInto", "withdrawn"}


class Memories(Writing, Adapting, Deleting):
    """What the fleet has learned."""

    graph = Part(Graph)
    _topics = Part(Topics)

    @cached_property
    def _retrieval(self) -> Retrieval:
        from acmi_bus.bus.memory.retrieval import Retrieval  # and with it numpy

        return self._handle.part(Retrieval)

    async def get(self, memory_id: str) -> Memory:
        """Any memory that is not deleted, also a suppressed or superseded one."""
        snapshot = await self._read(records.existing(memory_id))
        return records.as_memory(snapshot.value, snapshot.now_ms)

    async def recall(
        self,
        query: str = "",
        *,
        context: str | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        limit: int = 10,
        strict_context: bool = False,
        token_budget: int | None = None,
        include_neighbors: bool = False,
        edge_types: Sequence[str] | None = None,
        depth: int = 1,
        neighbor_limit: int = 1,
        semantic: Semantic = True,
    ) -> Recollection:
        """The memories that best answer a query, and on request those linked to them.

        `since` and `until` bound when they were stored; with no query, the newest come first.
        With `semantic=False` it goes by words alone. With "static" it loads no model but the built-in one.
        """
        period = Period.between(since, until, self._engine.views.now_ms())
        scope = Scope.checked(context, strict_context, limit, token_budget, self._caller.project, period)
        following = NeighborOptions.checked(edge_types, depth, neighbor_limit)
        started_s = time.perf_counter()
        found = await self._retrieval.recall(query, scope, following if include_neighbors else None, semantic)
        telemetry.record("recall", (), time.perf_counter() - started_s)
        if not self._caller.read_only:
            self._engine.shared(Impressions).note(self._caller.agent, found.items)
        return found

    async def remind(
        self, prompt: str = "", *, paths: Sequence[str] = (), shown: Collection[str] = ()
    ) -> Reminders:
        """Up to three memories to show unasked: strong matches of a prompt, and those that name these files.

        `paths` count from the repository's root. `shown` holds the ids to leave out.
        """
        from acmi_bus.bus.memory.reminders import Reminding

        return await Reminding(self._handle).of(prompt, paths, shown)

    async def context(
        self,
        context: str | None = None,
        *,
        limit: int = 10,
        token_budget: int | None = None,
        strict_context: bool = False,
    ) -> Recollection:
        """The most active memories of a context, then unscoped ones; with no context, of all."""
        return await self._retrieval.working_set(
            Scope.checked(context, strict_context, limit, token_budget, self._caller.project)
        )

    async def browse(
        self, context: str | None = None, *, limit: int = 50, cursor: str | None = None
    ) -> Page[Memory]:
        """Every memory, or those of one context, newest first: also the suppressed and the retired."""
        from acmi_bus.bus.memory.browsing import Browsing  # and with it numpy

        return await Browsing(self._handle).page(records.checked_context(context), limit, cursor)

    async def embed(self) -> int:
        """Load the embedding model, and return once every current memory has a vector: how many do."""
        return await self._retrieval.embed()

    async def citing(self, source: str, *, limit: int = 100, cursor: str | None = None) -> Page[Memory]:
        """The current memories that cite a correlation id or `work:<id>`, the most active first."""
        return await self._topics.citing(source, limit, cursor)

    async def contexts(self) -> dict[str | None, int]:
        """How many memories each context holds, retired ones included; None stands for the unscoped."""
        counts = await self._get(reads.all_fields(keys.CONTEXTS, int))
        # Of the spellings of one context, the commonest stands for all.
        names = {folded(name): name for name in sorted(counts, key=lambda name: (counts[name], name))}
        totals = dict.fromkeys(sorted(names.values()), 0)
        for name, count in counts.items():
            totals[names[folded(name)]] += count
        return {name or None: count for name, count in totals.items()}

    async def stats(self) -> MemoryStats:
        sizes = each(reads.number("HLEN", key) for key in (keys.RECORDS, keys.EDGES, keys.VECTORS))
        (memories, edges, embedded), weights = await self._get(together(sizes, WEIGHTS))
        return MemoryStats(
            memories=memories,
            edges=edges,
            embedded=embedded,
            embeddingModel=configured_model(),
            weights=weights,
        )

    async def import_polypack(self, folder: str | PathLike[str]) -> ImportReport:
        """Bring in a polypack-mcp store with its ids and edges. What is already here is left as it is."""
        from acmi_bus.bus.memory.polypack import PolypackImport

        return await PolypackImport(self._handle).run(folder)

    async def import_markdown(
        self,
        paths: str | PathLike[str] | Sequence[str | PathLike[str]],
        *,
        root: str | PathLike[str] | None = None,
        memory_class: MemoryClass | None = None,
        context: str | None = None,
        dry_run: bool = False,
    ) -> MarkdownReport:
        """Store each point of these Markdown files and folders. A repeat follows what has changed in them.

        Files under `root`, the project's folder, are known by their path from there.
        """
        from acmi_bus.bus.memory.markdown_import import MarkdownImport

        named = list(map(Path, [paths] if isinstance(paths, str | PathLike) else paths))
        return await MarkdownImport(self._handle).run(
            named, Path(root) if root else None, memory_class, context, dry_run
        )

    async def export_markdown(
        self, context: str | None = None, *, retired: bool = False, checkout: Checkout | None = None
    ) -> str:
        """The memories that the caller sees, or those of one context, for a person to review."""
        from acmi_bus.bus.memory.markdown_export import as_markdown

        found = (await all_rows(partial(self.browse, context)))[::-1]
        found = [memory for memory in found if retired or _RETIREMENT.isdisjoint(memory)]
        if checkout:
            await anyio.to_thread.run_sync(checkout.mark, found, self._caller.project)
        return await anyio.to_thread.run_sync(as_markdown, found)
