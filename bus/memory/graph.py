"""Edges between memories."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Unpack

from pydantic_core import from_json

from acmi_bus.bus.core import Capability, Change, Part, WriteOptions
from acmi_bus.bus.memory import keys, records
from acmi_bus.bus.memory.records import Link
from acmi_bus.bus.memory.storing import check_batch
from acmi_bus.bus.redis import Read, each, reads, together
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.errors import InvalidArgument
from acmi_bus.schemas.events import Event
from acmi_bus.schemas.memory import RESPONDS_TO, THREAD_DEPTH, Edge, MemoriesLinked, MemoriesUnlinked, Memory
from acmi_bus.schemas.paging import Page, encode_cursor, offset_and_limit
from acmi_bus.schemas.values import check_count

_EDGES_PER_HOP = 10_000
_LEAST_EDGES_PER_MEMORY = 50


class Step(NamedTuple):
    """An edge that a walk followed, and the memory that it led to."""

    link: Link
    created_ms: int
    reached: str


@dataclass(slots=True)
class Unlinked:
    edges: list[Edge]
    position: int


@dataclass(slots=True)
class MemoryThread:
    items: list[Memory]  # oldest first
    complete: bool  # False if it goes on past the depth or the size that one call follows


def checked_link(source: str, target: str, relationship: str) -> Link:
    source, relationship = records.checked_id(source, "source"), ids.label(relationship, "relationship")
    link = Link(source, relationship, records.checked_id(target, "target"))
    if source == target:
        raise InvalidArgument("is the source itself; link two different memories", field="target")
    return link


def edges_at(memory_id: str, start: int = 0, count: int = limits.PAGE_ROWS) -> Read[list[tuple[Link, int]]]:
    """Each with the time of its making."""
    found = reads.scored(keys.edges_of(memory_id), start, start + count - 1)
    return found.then(lambda rows: [(Link.parse(member), int(at)) for member, at in rows])


def created_ms_of(links: Sequence[Link]) -> Read[list[int | None]]:
    """None for an edge that is not there."""
    return reads.fields(keys.EDGES, [link.member for link in links], int)


def linking(link: Link, created_ms: int | None = None) -> MemoriesLinked:
    return MemoriesLinked(**link._asdict(), created_ms=created_ms)


def unlinking(link: Link, created_ms: int) -> MemoriesUnlinked:
    return MemoriesUnlinked(**link._asdict(), created_ms=created_ms)


def ends(links: Sequence[Link]) -> list[str]:
    """The subjects that a change to these edges moves."""
    return list({keys.subject(end) for link in links for end in (link.source, link.target)})


class Edges(Capability):
    async def missing(self, links: Sequence[Link]) -> list[Event]:
        """For a decision: the events that would add those of these edges that are not there."""
        present = await self._get(created_ms_of(links))
        return [linking(link) for link, there in zip(links, present, strict=True) if there is None]

    async def hop(
        self, frontier: Sequence[str], types: set[str] | None, visited: Mapping[str, Any]
    ) -> tuple[list[Step], bool]:
        """A step to each memory that is one edge further out, and whether every edge was looked at."""
        share = max(_LEAST_EDGES_PER_MEMORY, _EDGES_PER_HOP // len(frontier))
        found = await self._get(each(edges_at(memory_id, 0, share + 1) for memory_id in frontier))
        steps: dict[str, Step] = {}
        for memory_id, edges in zip(frontier, found, strict=True):
            for link, created_ms in edges[:share]:
                reached = link.other_end(memory_id)
                if reached not in visited and (not types or link.relationship in types):
                    steps.setdefault(reached, Step(link, created_ms, reached))
        return list(steps.values()), all(len(edges) <= share for edges in found)


class Graph(Capability):
    """The edges between memories."""

    _edges = Part(Edges)

    async def link(
        self, source: str, target: str, relationship: str = RESPONDS_TO, **options: Unpack[WriteOptions]
    ) -> int:
        """Add an edge, unless it is there. Returns the position as of which it is."""
        return await self.link_many([(source, target, relationship)], **options)

    async def link_many(self, links: Sequence[tuple[str, str, str]], **options: Unpack[WriteOptions]) -> int:
        """Add all of these (source, target, relationship) edges, or none."""
        check_batch(links, "links")
        wanted = list(dict.fromkeys(checked_link(*link) for link in links))
        named = {link.target: "target" for link in wanted}
        named |= {link.source: "source" for link in wanted}

        async def decide() -> Change:
            snapshot = await self._read(together(created_ms_of(wanted), each(map(records.exists, named))))
            present, found = snapshot.value
            for (memory_id, field), exists in zip(named.items(), found, strict=True):
                if not exists:
                    raise records.unknown(memory_id, field)
            new = [link for link, there in zip(wanted, present, strict=True) if there is None]
            return Change(list(map(linking, new)), [snapshot.unchanged(*ends(wanted))], ends(new))

        return (await self._write(decide, ("link", wanted), options)).last_position

    async def unlink(
        self, source: str, target: str, relationship: str | None = None, **options: Unpack[WriteOptions]
    ) -> Unlinked:
        """Remove the edge of this type from source to target, or those of every type."""
        records.checked_id(source, "source")
        records.checked_id(target, "target")

        async def decide() -> Change:
            ends_exist = each(map(records.exists, (source, target)))
            snapshot = await self._read(together(reads.names("HKEYS", keys.EDGE_TYPES), ends_exist))
            in_use, found = snapshot.value
            types = [ids.label(relationship, "relationship")] if relationship else in_use
            links = [Link(source, name, target) for name in types]
            times = await self._get(created_ms_of(links))
            events = [unlinking(link, at) for link, at in zip(links, times, strict=True) if at]
            # An imported edge may lack an end, and must still be removable.
            if not events and not all(found):
                raise records.unknown(*((target, "target") if found[0] else (source, "source")))
            subjects = [keys.subject(source), keys.subject(target)]
            return Change(events, [snapshot.unchanged(*subjects)], subjects, essential=True)

        receipt = await self._write(decide, ("unlink", source, target, relationship), options)
        gone = [entry.data for entry in receipt.entries]
        removed = [Link(source, edge["relationship"], target).edge(edge["created_ms"]) for edge in gone]
        return Unlinked(removed, receipt.last_position)

    async def edges(self, memory_id: str, *, limit: int = 100, cursor: str | None = None) -> Page[Edge]:
        """A memory's edges in both directions, oldest first."""
        start, limit = offset_and_limit(cursor, limit)
        edges = edges_at(memory_id, start, limit + 1)
        _, found = await self._get(together(records.existing(memory_id), edges))
        rows = [link.edge(created_ms) for link, created_ms in found]
        return Page.of(rows[:limit], len(rows) > limit, lambda count: encode_cursor(start + count))

    async def edge_types(self) -> dict[str, int]:
        """How many edges there are of each type."""
        return dict(sorted((await self._get(reads.all_fields(keys.EDGE_TYPES, int))).items()))

    async def diagnostics(
        self, *, limit: int = 100, cursor: str | None = None
    ) -> Page[tuple[str, list[str]]]:
        """Each [source, target] where `provenance.responds_to` and the RESPONDS_TO edges disagree.

        Rows are labelled "provenanceOnly", which come first, or "edgeOnly".
        """
        start, limit = offset_and_limit(cursor, limit)
        listed = reads.names("ZRANGE", keys.PROVENANCE_ONLY, start, start + limit)
        total, unlinked = await self._get(together(reads.number("ZCARD", keys.PROVENANCE_ONLY), listed))
        later = max(0, start - total)
        unclaimed = await self._get(reads.names("ZRANGE", keys.EDGE_ONLY, later, later + limit))
        rows = [("provenanceOnly", from_json(pair)) for pair in unlinked]
        rows += [("edgeOnly", from_json(pair)) for pair in unclaimed]
        return Page.of(rows[:limit], len(rows) > limit, lambda count: encode_cursor(start + count))

    async def thread(self, start_id: str, max_depth: int = 10) -> MemoryThread:
        """The memories joined to this one by RESPONDS_TO edges, but for hidden and retired ones."""
        depth = check_count(max_depth, "max_depth", THREAD_DEPTH)
        await self._get(records.existing(start_id, "start_id"))
        members, frontier, complete = {start_id: None}, [start_id], True
        for hops in range(depth + 1):
            steps, whole = await self._edges.hop(frontier, {RESPONDS_TO}, members)
            room = limits.PAGE_ROWS - len(members) if hops < depth else 0
            complete = complete and whole and len(steps) <= room
            if not (frontier := [step.reached for step in steps[:room]]):
                break
            members |= dict.fromkeys(frontier)
        snapshot = await self._read(records.read_all(list(members)))
        found = records.visible(snapshot.value, snapshot.now_ms)
        found.sort(key=lambda record: (record["created_ms"], record["position"]))
        return MemoryThread([records.as_memory(record, snapshot.now_ms) for record in found], complete)
