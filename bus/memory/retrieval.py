"""Recall and the working set: from the index's ranking to a reply within its limits."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from acmi_bus.bus.core import Capability, Part
from acmi_bus.bus.memory import periods, records, rivals
from acmi_bus.bus.memory.embeddings import Embeddings
from acmi_bus.bus.memory.index.arrays import Mask
from acmi_bus.bus.memory.index.entry import context_hash
from acmi_bus.bus.memory.index.index import Index
from acmi_bus.bus.memory.index.model_choice import Semantic
from acmi_bus.bus.memory.index.query import Query, has_meaning
from acmi_bus.bus.memory.index.search import Search
from acmi_bus.bus.memory.index.selection import Hit, working_set
from acmi_bus.bus.memory.index_updater import IndexUpdater
from acmi_bus.bus.memory.neighbors import Neighbors
from acmi_bus.bus.memory.records import Record
from acmi_bus.bus.memory.results import Pick, Recollection
from acmi_bus.bus.memory.scope import NeighborOptions, Scope
from acmi_bus.bus.memory.spelling import same_context
from acmi_bus.bus.redis import Read
from acmi_bus.schemas import memory as schema
from acmi_bus.schemas.errors import InvalidArgument, TooLarge
from acmi_bus.schemas.memory import NEIGHBOR_DEPTH, QUERY_CHARACTERS
from acmi_bus.schemas.values import check_json

RETRIEVAL_VERSION = "acmi-bus-1"

COMPARED = 8  # however few matches are asked for, this many are looked through for a newer statement


class Retrieval(Capability):
    _neighbors = Part(Neighbors)

    async def recall(
        self, query: str, scope: Scope, following: NeighborOptions | None, semantic: Semantic
    ) -> Recollection:
        if not isinstance(query, str) or not (check_json(query, "query").strip() or scope.period):
            raise InvalidArgument(
                "must not be empty; to list memories, give since, or ask for a context", field="query"
            )
        if len(query) > QUERY_CHARACTERS:
            raise TooLarge(f"has {len(query):,} characters; the limit is {QUERY_CHARACTERS:,}", field="query")
        return await self._engine.shared(IndexUpdater).using(
            partial(self._recall, query, scope, following, semantic)
        )

    async def _recall(
        self,
        query: str,
        scope: Scope,
        following: NeighborOptions | None,
        semantic: Semantic,
        index: Index,
        weights: dict[str, float],
    ) -> Read[Recollection]:
        period = scope.period or periods.named_in(query, index.now_ms)
        if period and not periods.has_subject(query):
            return self._by_time(index, scope._replace(period=period))
        search, mode = await self.search(index, query, scope, semantic)
        count, direct = max(scope.limit, COMPARED), following is not None
        ranked = search.select(weights, count, None, direct=direct)
        hits = ranked[: scope.limit]
        if scope.token_budget and sum(hit.tokens for hit in hits) > scope.token_budget:
            hits = search.select(weights, scope.limit, scope.token_budget, direct=direct)
        metadata = _metadata(index, scope, search.matched) | mode
        if period and not scope.period:
            # A time word may be part of the subject, as in "who is on call today", so it only reorders.
            timely, _ = await self.search(index, query, scope._replace(period=period), semantic)
            first = [hit for hit in timely.select(weights, scope.limit, None, direct=direct) if hit.strong]
            hits = list({hit.memory_id: hit for hit in [*first, *hits]}.values())
        picks, more = list(map(_primary, hits)), False
        if following is not None:
            picks, more = await self._neighbors.added_to(index, scope, following, picks)
            metadata |= {
                "depthRequested": following.depth,
                "depthApplied": min(following.depth, NEIGHBOR_DEPTH),
            }
        spare = map(_primary, () if direct or hits == ranked else ranked[:COMPARED])

        def start_in_background(found: Recollection) -> Recollection:
            self._engine.shared(Embeddings).start_in_background(index, semantic)
            return found

        metadata["moreNeighborsAvailable"] = more
        return self._reply(picks, scope, metadata, spare).then(start_in_background)

    async def search(
        self, index: Index, query: str, scope: Scope, semantic: Semantic
    ) -> tuple[Search, dict[str, Any]]:
        """A search to use at once, and what a recall's metadata says of its mode."""
        subject = query
        semantic = has_meaning(query) and semantic
        if semantic and index.runs.any_conversation():
            subject = Query(query, index, index.admitted(*scope.bounds)).subject()
        meaning, mode = await self._engine.shared(Embeddings).meaning(index, subject, semantic)
        search = Search(index, query, *scope.bounds)
        if meaning:
            search.add_meaning(meaning)
        return search, mode

    def _by_time(self, index: Index, scope: Scope) -> Read[Recollection]:
        admitted = index.admitted(*scope.bounds)
        rows = np.flatnonzero(admitted & (index["tokens"] <= (scope.token_budget or np.inf)))
        rows = rows[np.argsort(index["created_ms"][rows], kind="stable")[::-1][: scope.limit]]
        fields = {"retrievalRole": "primary", "match": "strong"}
        picks = [Pick(index.ids[row], int(index["tokens"][row]), fields) for row in rows.tolist()]
        metadata = _metadata(index, scope, admitted) | {"mode": "time", "moreNeighborsAvailable": False}
        return self._reply(picks, scope, metadata)

    async def working_set(self, scope: Scope) -> Recollection:
        index, weights = await self._engine.shared(IndexUpdater).current()
        admitted = index.admitted(*scope.bounds)
        hits = working_set(index, admitted, scope.context, weights, scope.limit, scope.token_budget)
        picks = [Pick(hit.memory_id, hit.tokens, {}) for hit in hits]
        metadata = _metadata(index, scope, admitted) | {"selectionCount": 0}
        return await self._get(self._reply(picks, scope, metadata))

    async def embed(self) -> int:
        index, _ = await self._engine.shared(IndexUpdater).current()
        return await self._engine.shared(Embeddings).finish(index)

    def _reply(
        self, picks: Sequence[Pick], scope: Scope, metadata: dict[str, Any], spare: Iterable[Pick] = ()
    ) -> Read[Recollection]:
        """One of the `spare` picks comes only if it is the newer statement of what another says."""
        wanted = {pick.memory_id: pick for pick in [*spare, *picks]} if picks else {}

        def recollection(stored: Sequence[Record | None]) -> Recollection:
            # Since it was ranked, it may have been deleted or moved to another context.
            known = {each["id"]: each for each in stored if each and scope.admits(each["context"])}
            ranked = [pick.memory_id for pick in picks if pick.memory_id in known]
            items: list[Any] = []
            room, now_ms = scope.token_budget or float("inf"), self._engine.views.now_ms()
            for memory_id, mark in rivals.newer_first(ranked, known).items():
                if len(items) < scope.limit and (pick := wanted[memory_id]).tokens <= room:
                    items.append({**records.as_memory(known[memory_id], now_ms), **pick.fields, **mark})
                    room -= pick.tokens
            found = Recollection(items, metadata | _fallback(scope, items, metadata["candidateCount"]))
            found.metadata = found.metadata_for(items)
            return found

        return records.read_all(list(wanted)).then(recollection)


def _fallback(scope: Scope, items: Sequence[schema.Memory], candidates: int) -> dict[str, Any]:
    """What the metadata says of a context that had too little."""
    if scope.context is not None and not scope.strict:
        own = sum([same_context(item["context"], scope.context) for item in items])
        return {"fallbackAttempted": own < scope.limit}
    if scope.context is not None and not items and not candidates:
        return {"fallbackAttempted": False, "reason": "no_context_match", "searchedContext": scope.context}
    return {"fallbackAttempted": False}


def _primary(hit: Hit) -> Pick:
    match = "strong" if hit.strong else "weak"
    score = round(sum(hit.components.values()), 4)
    fields = {"retrievalRole": "primary", "match": match, "score": score, "scoreComponents": hit.components}
    return Pick(hit.memory_id, hit.tokens, fields)


def _metadata(index: Index, scope: Scope, candidates: Mask) -> dict[str, Any]:
    count = int(np.count_nonzero(candidates))
    own = candidates & (index["context"] == context_hash(scope.context)) if scope.context else False
    return {
        "retrievalVersion": RETRIEVAL_VERSION,
        "candidateCount": count,
        "excludedCount": len(index.rows) - count,
        "matchedContext": int(np.count_nonzero(own)),
        "budgetRequested": scope.token_budget,
        **(scope.period.described() if scope.period else {}),
        **({"limitApplied": scope.limit} if scope.limit != scope.limit_requested else {}),
    }
