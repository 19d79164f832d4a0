"""How use changes a memory: feedback, suppression and supersession."""

from dataclasses import dataclass
from typing import Any, Unpack

from acmi_bus.bus.core import Capability, Change, Part, Snapshot, WriteOptions
from acmi_bus.bus.memory import graph, keys, records, storing
from acmi_bus.bus.memory.graph import Edges
from acmi_bus.bus.memory.index.weights import learn
from acmi_bus.bus.memory.learning import WEIGHTS, Impressions
from acmi_bus.bus.memory.records import Link, Record
from acmi_bus.bus.redis import together
from acmi_bus.schemas import memory as schema
from acmi_bus.schemas.errors import Conflict, InvalidArgument, quoted
from acmi_bus.schemas.memory import Feedback


@dataclass(slots=True)
class Suppressed:
    activation: float
    position: int


class Adapting(Capability):
    _edges = Part(Edges)

    async def feedback(
        self, memory_id: str, useful: bool, *, agent: str | None = None, **options: Unpack[WriteOptions]
    ) -> Feedback:
        """Lift or lower a memory. If a recall showed it to this caller, the ranking learns too."""
        author = self._caller.acting_as(agent) if agent is not None else None
        record, subject = records.existing(memory_id), keys.subject(memory_id)
        useful = storing.validated(bool, useful)
        self._caller.check_writer()
        evidence = await self._engine.shared(Impressions).take(self._caller.agent, memory_id)

        async def decide() -> Change:
            snapshot = await self._read(together(record, WEIGHTS))
            before, weights = records.standing_at(snapshot.value[0], snapshot.now_ms), snapshot.value[1]
            after = before.reinforced() if useful else before.doubted()
            learned = learn(weights, evidence, useful)
            event = schema.MemoryJudged(
                memory=memory_id,
                useful=useful,
                activation_before=records.shown_activation(before),
                activation_after=records.shown_activation(after),
                weights=learned if learned != weights else None,
            )
            subjects = [subject, keys.WEIGHTS_SUBJECT] if event.weights else [subject]
            return Change([event], [snapshot.unchanged(*subjects)], subjects, author=author)

        (entry,) = (await self._write(decide, ("feedback", memory_id, useful, author), options)).entries
        return {
            "memory_id": memory_id,
            "useful": useful,
            "activation_before": entry.data["activation_before"],
            "activation_after": entry.data["activation_after"],
            "weights_changed": entry.data.get("weights") is not None,
            "position": entry.position,
        }

    async def suppress(
        self, memory_id: str, amount: float = 0.5, **options: Unpack[WriteOptions]
    ) -> Suppressed:
        """Inhibit a memory by an amount up to 1, which fades. Useful feedback undoes half of it."""
        if not 0 < amount <= 1:
            raise InvalidArgument("must be above 0 and at most 1", field="amount")

        async def decide() -> Change:
            snapshot = await self._read(records.existing(memory_id))
            standing = records.standing_at(snapshot.value, snapshot.now_ms)
            activation = records.shown_activation(standing.suppressed(amount))
            event = schema.MemorySuppressed(key=keys.subject(memory_id), amount=amount, activation=activation)
            return Change([event], [snapshot.unchanged(event.key)])

        (entry,) = (await self._write(decide, ("suppress", memory_id, amount), options)).entries
        return Suppressed(entry.data["activation"], entry.position)

    async def supersede(self, new_id: str, old_id: str, **options: Unpack[WriteOptions]) -> int:
        """Retire a memory in favour of another, for good. Returns the position as of which that holds."""
        if new_id == old_id:
            raise InvalidArgument("a memory cannot supersede itself; store a new one first", field="new_id")
        both = together(records.existing(new_id, "new_id"), records.existing(old_id, "old_id"))

        async def decide() -> Change:
            snapshot = await self._read(both)
            new, old = snapshot.value
            if old.get("retired") == ["superseded", new_id]:
                return Change([])
            check_current(old, "old_id", "supersede that one")
            check_current(new, "new_id", "store the replacement as a new memory")
            return await supersession(self._edges, new_id, old_id, snapshot)

        return (await self._write(decide, ("supersede", new_id, old_id), options)).last_position

    async def retire(self, memory_id: str, **options: Unpack[WriteOptions]) -> int:
        """Withdraw a memory for good, with none in its place. Returns the position as of which that holds."""

        async def decide() -> Change:
            snapshot, subject = await self._read(records.existing(memory_id)), keys.subject(memory_id)
            if "retired" in snapshot.value:
                return Change([])
            event = schema.MemoryWithdrawn(memory=memory_id)
            return Change([event], [snapshot.unchanged(subject)], [subject])

        return (await self._write(decide, ("retire", memory_id), options)).last_position


async def supersession(edges: Edges, new_id: str, old_id: str, snapshot: Snapshot[Any]) -> Change:
    links = [Link(new_id, schema.SUPERSEDES, old_id), Link(old_id, schema.SUPERSEDED_BY, new_id)]
    retirement = schema.MemoryRetired(memory=old_id, by=new_id, reason="superseded")
    events = [retirement, *await edges.missing(links)]
    return Change(events, [snapshot.unchanged(*graph.ends(links))], graph.ends(links))


def check_current(record: Record, field: str, way_out: str) -> None:
    if "retired" in record:
        reason, successor = record["retired"]
        advice = f", by {quoted(successor)}; {way_out}" if successor else "; store a new one"
        raise Conflict(f"this memory was already {reason}{advice}", field=field)
