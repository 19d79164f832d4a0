"""Brings a polypack store into the log. Each step skips what is here already, so it can be run again."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import anyio.to_thread

from acmi_bus.bus.core import Capability, Change
from acmi_bus.bus.core import keys as core_keys
from acmi_bus.bus.core.chunks import chunks
from acmi_bus.bus.core.entry import encode
from acmi_bus.bus.memory import graph, keys, records
from acmi_bus.bus.memory.index.activation import HALF_LIFE_MS, INITIAL_ACTIVATION, Standing
from acmi_bus.bus.memory.polypack_store import PolypackStore, read_store
from acmi_bus.bus.memory.records import Link
from acmi_bus.bus.memory.results import ImportReport
from acmi_bus.bus.redis import reads, together
from acmi_bus.schemas import limits
from acmi_bus.schemas import memory as schema
from acmi_bus.schemas.errors import BusError, InvalidArgument, quoted
from acmi_bus.schemas.events import Event
from acmi_bus.schemas.masking import Masking
from acmi_bus.schemas.memory import MemoriesLinked, MemoryImported, MemoryRetired

AUTHOR = "polypack"

_THEIR_INITIAL_ACTIVATION = 0.1
_BATCH_ITEMS = 250


class PolypackImport(Capability):
    async def run(self, folder: str | PathLike[str]) -> ImportReport:
        self._caller.check_writer()
        now_ms = (await self._engine.views.current()).now_ms
        store = await anyio.to_thread.run_sync(read_store, Path(folder).expanduser())
        # Everything is converted before anything is written, so a bad store changes nothing.
        converted = await anyio.to_thread.run_sync(_Conversion, store, now_ms)
        memories = await self._append(converted.memories, self._new_memories)
        await self._append(converted.retirements, self._new_retirements)
        edges = await self._append(converted.edges, self._new_edges)
        return {
            "memories": memories,
            "edges": edges,
            "memories_skipped": len(converted.memories) - memories,
            "edges_skipped": len(converted.edges) - edges,
            "notes": [f"{what}: {count:,}" for what, count in converted.oddities.items() if count],
        }

    async def _append[E: Event](
        self, events: Sequence[E], decide: Callable[[list[E]], Awaitable[Change]]
    ) -> int:
        async def authored(batch: list[E]) -> Change:
            return replace(await decide(batch), author=AUTHOR)

        return sum([len((await self._write(partial(authored, batch))).entries) for batch in _batches(events)])

    async def _new_memories(self, batch: list[MemoryImported]) -> Change:
        subjects = [event.key for event in batch]
        # A memory that is here, or was and has been deleted, has a place among the changes.
        snapshot = await self._read(reads.are_scored(keys.CHANGES, list(map(keys.memory_id, subjects))))
        new = [event for event, known in zip(batch, snapshot.value, strict=True) if not known]
        return Change(new, [snapshot.unchanged(*subjects)])

    async def _new_retirements(self, batch: list[MemoryRetired]) -> Change:
        snapshot = await self._read(records.read_all([event.memory for event in batch]))
        found = zip(batch, snapshot.value, strict=True)
        new = [event for event, record in found if record and "retired" not in record]
        subjects = [keys.subject(event.memory) for event in new]
        return Change(new, [snapshot.unchanged(*subjects)], subjects)

    async def _new_edges(self, batch: list[MemoriesLinked]) -> Change:
        links = [Link(event.source, event.relationship, event.target) for event in batch]
        subjects = graph.ends(links)
        deletions = reads.fields(core_keys.FLOORS, subjects, int)
        snapshot = await self._read(together(graph.created_ms_of(links), deletions))
        present, floors = snapshot.value
        deleted = {keys.memory_id(subject) for subject, floor in zip(subjects, floors, strict=True) if floor}
        absent = [event for event, there in zip(batch, present, strict=True) if there is None]
        new = [event for event in absent if deleted.isdisjoint((event.source, event.target))]
        return Change(new, [snapshot.unchanged(*subjects)], subjects)


def _batches[E: Event](events: Sequence[E]) -> Iterator[list[E]]:
    return chunks(events, lambda event: len(encode(event, None)), _BATCH_ITEMS, limits.BATCH_BYTES // 2)


class _Conversion:
    """A store as events, with a count of each kind of thing in it that we would not have written."""

    def __init__(self, store: PolypackStore, now_ms: int) -> None:
        self._now_ms = now_ms
        self.oddities = Counter({"unfinished writes at the end of wal.msgpack, left out": int(store.torn)})
        self.memories = _each(store.nodes, "memory", self._memory)
        self.memories.sort(key=lambda event: event.created_ms)
        edges = _each(store.edges, "edge", _edge)
        self.edges = list({(edge.source, edge.relationship, edge.target): edge for edge in edges}.values())
        retired: dict[str, MemoryRetired] = {}
        for edge in self.edges:
            source, target = edge.source, edge.target
            if source == target:
                self.oddities["edges from a memory to itself, kept"] += 1
            elif source not in store.nodes or target not in store.nodes:
                self.oddities["edges with a missing end, kept"] += 1
            elif edge.relationship == schema.SUPERSEDED_BY:
                retired[source] = MemoryRetired(memory=source, by=target, reason="superseded")
            elif edge.relationship == schema.CONSOLIDATED_FROM and target not in retired:
                retired[target] = MemoryRetired(memory=target, by=source, reason="consolidated")
        self.retirements = list(retired.values())

    def _memory(self, node: dict[str, Any]) -> MemoryImported:
        masking = Masking()
        data = masking.json(node.get("data") or {})
        self.oddities["secrets, masked"] += masking.count
        content, context = data.get("content") or "", data.get("context")
        confidence = node.get("confidence", data.get("confidence"))
        confidence = 1.0 if confidence is None else confidence
        memory_class: Any = node.get("memoryClass") or "semantic"
        self.oddities["memories with no content, kept"] += not content.strip()
        self.oddities["confidences outside 0 to 1, brought within"] += not 0 <= confidence <= 1
        if memory_class not in HALF_LIFE_MS:
            self.oddities["memories of an unknown class, made semantic"] += 1
            memory_class = "semantic"
        lineage = {name: node[name] for name in ("derivedFrom", "supersedes") if node.get(name) is not None}
        created_ms = int(node.get("insertedAt") or self._now_ms)
        state = node.get("activation") or {}
        standing = self._standing(state, created_ms, memory_class, data.get("suppressed"))
        return MemoryImported(
            key=keys.subject(records.checked_id(node["id"], "id")),
            content=content,
            memory_class=memory_class,
            context=None if context in (None, "") else str(context),
            confidence=_within_bounds(confidence),
            provenance=lineage | self._object(data.get("provenance")) or None,
            metadata=self._object(data.get("metadata")) or None,
            created_ms=created_ms,
            revision=node.get("revision") or 0,
            **standing._asdict(),
        )

    def _standing(self, state: dict[str, Any], created_ms: int, memory_class: str, hidden: Any) -> Standing:
        score = _within_bounds(state.get("score", _THEIR_INITIAL_ACTIVATION))
        # Their scale starts lower than ours; this curve joins the two starting points, and keeps 0 and 1.
        odds = INITIAL_ACTIVATION / (1 - INITIAL_ACTIVATION) * (1 / _THEIR_INITIAL_ACTIVATION - 1)
        activation = odds * score / (1 + (odds - 1) * score)
        standing = Standing(activation, 0.0, int(state.get("lastMeaningfulActivation") or created_ms))
        # polypack-mcp never shows a suppressed memory again, so here it starts out fully inhibited.
        return (standing.at(self._now_ms, memory_class).suppressed(1) if hidden else standing).rounded()

    def _object(self, value: Any) -> dict[str, Any]:
        if value is None or isinstance(value, dict):
            return value or {}
        self.oddities['provenance or metadata that was no object, kept under "value"'] += 1
        return {"value": value}


def _edge(edge: dict[str, Any]) -> MemoriesLinked:
    link = Link(edge["source"], edge["type"], edge["target"])
    return graph.linking(link, int(edge.get("createdAt") or 0) or None)


def _each[E: Event](
    items: dict[str, dict[str, Any]], kind: str, convert: Callable[[dict[str, Any]], E]
) -> list[E]:
    events = []
    for name, item in items.items():
        try:
            events.append(convert(item))
            encode(events[-1], None)
        except (BusError, KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise InvalidArgument(
                f"{kind} {quoted(name)} cannot be read ({error}); nothing was imported"
            ) from None
    return events


def _within_bounds(value: float) -> float:
    return max(0.0, min(1.0, value))
