"""Deleting a memory, with its edges."""

from dataclasses import dataclass, replace
from typing import Unpack

from acmi_bus.bus.core import Capability, Change, Part, WriteOptions
from acmi_bus.bus.memory import graph, keys, records
from acmi_bus.bus.redis import Read, reads, together
from acmi_bus.bus.state.previews import Previews
from acmi_bus.schemas import limits
from acmi_bus.schemas.errors import Conflict, InvalidArgument
from acmi_bus.schemas.events import KeyDeleted
from acmi_bus.schemas.memory import Memory


@dataclass(slots=True)
class Forgotten:
    removed_edges: int
    position: int


def _edge_count(memory_id: str) -> Read[int]:
    return reads.number("ZCARD", keys.edges_of(memory_id))


class Deleting(Capability):
    _previews = Part(Previews)

    async def preview_delete(
        self, memory_id: str, *, expected_revision: int | None = None
    ) -> tuple[Memory, int]:
        """The memory and its count of edges. For ten minutes, this caller may then `confirm_delete` it."""
        self._caller.check_writer()
        snapshot = await self._read(together(records.existing(memory_id), _edge_count(memory_id)))
        record, edges = snapshot.value
        memory = records.as_memory(records.at_revision(record, expected_revision), snapshot.now_ms)
        await self._previews.note(keys.subject(memory_id))
        return memory, edges

    async def confirm_delete(
        self,
        memory_id: str,
        confirm: str,
        *,
        expected_revision: int | None = None,
        **options: Unpack[WriteOptions],
    ) -> Forgotten:
        self._caller.check_writer()
        if confirm != memory_id:
            raise InvalidArgument("must be the previewed memory's id; nothing was deleted", field="confirm")
        await self._previews.check(keys.subject(records.checked_id(memory_id)))
        return await self.delete(memory_id, expected_revision=expected_revision, **options)

    async def delete(
        self, memory_id: str, *, expected_revision: int | None = None, **options: Unpack[WriteOptions]
    ) -> Forgotten:
        """Remove a memory and its edges from every view; `purge` then erases its content from the log."""
        record, key = records.existing(memory_id), keys.subject(memory_id)

        async def shed_edges() -> Change:
            snapshot = await self._read(together(record, graph.edges_at(memory_id)))
            found, edges = snapshot.value
            records.at_revision(found, expected_revision)
            subjects = [key, *graph.ends([link for link, _ in edges])]
            events = [graph.unlinking(*edge) for edge in edges]
            return Change(events, [snapshot.unchanged(key)], subjects, essential=True)

        async def decide() -> Change:
            change = await shed_edges()
            if len(change.events) == limits.PAGE_ROWS:
                raise Conflict("edges are still being added to this memory; try again", field="memory_id")
            return replace(change, events=[*change.events, KeyDeleted(target=key)])

        # Edges that would not fit in one append with the deletion go first.
        removed = 0
        while await self._get(_edge_count(memory_id)) >= limits.PAGE_ROWS:
            removed += len((await self._write(shed_edges, options={"fence": options.get("fence")})).entries)
        entries = (await self._write(decide, ("delete", key, expected_revision), options)).entries
        await self._engine.store.call("HDEL", self._engine.store.prefix + keys.VECTORS, memory_id)
        return Forgotten(removed + len(entries) - 1, entries[-1].position)
