"""The calls that store a memory, or change its fields."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack, cast

from acmi_bus.bus.core import Capability, Change, Entry, Part, WriteOptions
from acmi_bus.bus.core.change import guess_then
from acmi_bus.bus.memory import graph, keys, records, storing
from acmi_bus.bus.memory.adapting import check_current, supersession
from acmi_bus.bus.memory.graph import Edges
from acmi_bus.bus.memory.records import Link, Record
from acmi_bus.bus.memory.storing import Proposal
from acmi_bus.bus.redis import each, together
from acmi_bus.bus.state.search.words import folded
from acmi_bus.schemas import memory as schema
from acmi_bus.schemas.errors import Conflict, InvalidArgument
from acmi_bus.schemas.masking import Masking
from acmi_bus.schemas.memory import MemoryClass, MemoryPatch, WrittenMemory

if TYPE_CHECKING:
    from acmi_bus.bus.memory.similar import SimilarSearch


class Writing(Capability):
    _edges = Part(Edges)

    async def store(
        self,
        content: str,
        *,
        memory_class: MemoryClass | None = None,
        context: str | None = None,
        confidence: float = 1.0,
        provenance: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        correlation_id: str | None = None,
        work_id: str | None = None,
        supersedes: str | None = None,
        **options: Unpack[WriteOptions],
    ) -> WrittenMemory:
        """Store a memory, with secrets masked; the same sentence again reinforces it.

        The two ids cite where it came from. `supersedes` is the id of a memory to retire in the same write;
        the reply's `similar` suggests some. The class is that memory's by default, and otherwise semantic.
        """
        given = {
            "content": content,
            "memory_class": memory_class,
            "context": context,
            "confidence": confidence,
            "provenance": provenance,
            "metadata": metadata,
            "correlation_id": correlation_id,
            "work_id": work_id,
        }
        proposal = Proposal.of(given, self._caller.project)
        similar = self._similar_search(proposal)
        if supersedes is None:
            (memory,) = await self._store([proposal], options, similar.rows)
        else:
            memory = await self._store_over(proposal, supersedes, memory_class, options)
        return await similar.with_similar(memory)

    async def store_many(
        self, memories: Sequence[Mapping[str, Any]], **options: Unpack[WriteOptions]
    ) -> list[WrittenMemory]:
        """Store all of these or none. Each is a `NewMemory`."""
        return await self._store(storing.proposals(memories, self._caller.project), options)

    async def store_linked(
        self,
        memory: Mapping[str, Any],
        target: str,
        relationship: str = schema.RESPONDS_TO,
        *,
        reverse: bool = False,
        **options: Unpack[WriteOptions],
    ) -> WrittenMemory:
        """Store a `NewMemory` together with an edge from it to `target`, or with `reverse` the other way."""
        proposal, existing = Proposal.of(memory, self._caller.project), records.existing(target, "target")

        async def decide() -> Change:
            snapshot = await self._read(together(storing.lookups([proposal]), existing))
            change = storing.decide([proposal], snapshot.value[0], snapshot.mark)
            pair = [storing.stored_id(change), target]
            link = graph.checked_link(pair[reverse], pair[not reverse], relationship)
            events = await self._edges.missing([link])
            linking = Change(events, [snapshot.unchanged(keys.subject(target))], graph.ends([link]))
            return Change.join([change, linking])

        request = ("store_linked", proposal.request, target, relationship, reverse)
        similar = self._similar_search(proposal)
        (memory,) = await self._written((await self._write(decide, request, options)).entries, [proposal])
        return await similar.with_similar(memory)

    async def consolidate(
        self,
        source_ids: Sequence[str],
        content: str,
        *,
        context: str | None = None,
        memory_class: MemoryClass = "semantic",
        confidence: float = 1.0,
        **options: Unpack[WriteOptions],
    ) -> WrittenMemory:
        """Retire some memories in favour of their summary, which by default takes the context they share."""
        storing.check_batch(source_ids, "source_ids")
        sources = list(dict.fromkeys(records.checked_id(source, "source_ids") for source in source_ids))
        given = {
            "content": content,
            "context": context,
            "memory_class": memory_class,
            "confidence": confidence,
        }

        async def decide() -> Change:
            snapshot = await self._read(each(records.existing(source, "source_ids") for source in sources))
            found = snapshot.value
            contexts = {folded(record["context"]): record["context"] for record in found if record["context"]}
            shared = {"context": contexts.popitem()[1]} if context is None and len(contexts) == 1 else {}
            # The summary of what every project knew must not be lost to all but one.
            projects = {record.get("project") for record in found}
            project = projects.pop() if len(projects) == 1 else None
            proposal = Proposal.of(given | shared | {"provenance": {"derivedFrom": sources}}, project)
            change = await self._decide([proposal])
            summary = storing.stored_id(change)
            links = [Link(summary, schema.CONSOLIDATED_FROM, source) for source in sources]
            events = await self._edges.missing(links)
            current = [record["id"] for record in found if "retired" not in record]
            events += [schema.MemoryRetired(memory=one, by=summary, reason="consolidated") for one in current]
            subjects = list(map(keys.subject, sources))
            return Change.join([change, Change(events, [snapshot.unchanged(*subjects)], subjects)])

        receipt = await self._write(decide, ("consolidate", sources, given), options)
        return (await self._written(receipt.entries, [Proposal.of(given, None)]))[0]

    async def update(
        self,
        memory_id: str,
        patch: MemoryPatch,
        *,
        expected_revision: int | None = None,
        **options: Unpack[WriteOptions],
    ) -> WrittenMemory:
        """Replace a memory's context, confidence, provenance or metadata, but never its content."""
        if not patch or patch.keys() - MemoryPatch.__optional_keys__:
            raise InvalidArgument(
                "takes one or more of context, confidence, provenance and metadata; "
                "to change the content, store a new memory that supersedes this one",
                field="patch",
            )
        masking = Masking()
        checked = masking.json(storing.validated(MemoryPatch, patch))
        if "context" in checked:
            checked["context"] = records.checked_context(checked["context"])
        event = schema.MemoryUpdated(key=keys.subject(records.checked_id(memory_id)), patch=dict(checked))

        async def decide() -> Change[Record]:
            snapshot = await self._read(records.existing(memory_id))
            record = records.at_revision(snapshot.value, expected_revision)
            updated = cast(Record, {**record, **checked, "revision": record["revision"] + 1})
            return Change([event], [snapshot.unchanged(event.key)], result=updated)

        receipt = await self._write(decide, ("update", memory_id, checked, expected_revision), options)
        (entry,) = receipt.entries
        memory = records.as_memory(receipt.result or await self._get(records.existing(memory_id)), entry.at)
        return cast(WrittenMemory, {**memory, **_masked(masking.count), "position": entry.position})

    def _similar_search(self, proposal: Proposal) -> SimilarSearch:
        from acmi_bus.bus.memory.similar import SimilarSearch  # and with it the tokenizer

        return SimilarSearch(self._engine, self._caller, proposal.fields["content"])

    async def _store(
        self, proposed: Sequence[Proposal], options: WriteOptions, along: storing.ReadAlong | None = None
    ) -> list[WrittenMemory]:
        guess = partial(storing.if_all_new, self._engine, proposed, along)
        decide = guess_then(guess, partial(self._decide, proposed))
        request = ("store", [proposal.request for proposal in proposed]) if options else None
        return await self._written((await self._write(decide, request, options)).entries, proposed)

    async def _store_over(
        self, proposal: Proposal, old_id: str, memory_class: MemoryClass | None, options: WriteOptions
    ) -> WrittenMemory:
        existing = records.existing(old_id, "supersedes")

        async def decide() -> Change:
            snapshot = await self._read(existing)
            old = snapshot.value
            # Those who could recall the old one, in any project or under its topic, must find the new.
            inherited = {
                "context": proposal.fields["context"] or old["context"],
                "project": old.get("project"),
                "memory_class": memory_class or old["memory_class"],
            }
            replacement = proposal.with_fields(inherited)
            found = await self._read(storing.lookups([replacement]))
            (twin,) = found.value.twins
            if twin == old_id and old["content"] != replacement.fields["content"]:
                twin = None  # it corrects the spelling
            change = storing.decide([replacement], found.value._replace(twins=[twin]), found.mark)
            if twin and (twin == old_id or old.get("retired") == ["superseded", twin]):
                return change
            check_current(old, "supersedes", "supersede that one")
            retiring = await supersession(self._edges, storing.stored_id(change), old_id, snapshot)
            return Change.join([change, retiring])

        receipt = await self._write(decide, ("store", proposal.request, old_id), options)
        (memory,) = await self._written(receipt.entries, [proposal])
        if memory["id"] != old_id:
            memory["superseded"] = old_id
            memory["provenance"] = {"supersedes": old_id} | memory["provenance"]
        return memory

    async def _decide(self, proposed: Sequence[Proposal]) -> Change:
        snapshot = await self._read(storing.lookups(proposed))
        return storing.decide(proposed, snapshot.value, snapshot.mark)

    async def _written(self, entries: Sequence[Entry], proposed: Sequence[Proposal]) -> list[WrittenMemory]:
        """The first entries are those of the proposals."""
        repeats = [entry.data["key"] for entry in entries if entry.type == schema.MemoryRepeated.event_type]
        found = await self._get(records.read_all(list(map(keys.memory_id, repeats))))
        known = dict(zip(repeats, found, strict=True))
        written: list[Any] = []
        for entry, proposal in zip(entries, proposed, strict=False):
            if entry.type == schema.MemoryStored.event_type:
                memory, notes = records.as_memory(records.new_record(entry), entry.at), {}
            elif stored := known[entry.data["key"]]:
                memory, notes = records.as_memory(stored, entry.at), {"reinforced": True}
            else:
                raise Conflict("repeats a memory that was deleted meanwhile; store it again", field="content")
            written.append({**memory, **notes, **_masked(proposal.masked), "position": entry.position})
        return written


def _masked(count: int) -> dict[str, int]:
    return {"masked": count} if count else {}
