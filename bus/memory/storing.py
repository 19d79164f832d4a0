"""Deciding what a store adds: a new memory, or more activation for the one that it repeats."""

from __future__ import annotations

import secrets
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pydantic import ValidationError
from pydantic.alias_generators import to_snake

from acmi_bus.bus.core import Change, Condition, Engine, Mark
from acmi_bus.bus.core.indexes import rows_under
from acmi_bus.bus.core.log import HEAD
from acmi_bus.bus.core.projection import VIEWS, read_checkpoint
from acmi_bus.bus.memory import keys, records
from acmi_bus.bus.redis import Read, each, reads, together
from acmi_bus.schemas import limits
from acmi_bus.schemas.errors import Conflict, InvalidArgument, TooLarge, quoted
from acmi_bus.schemas.events import Event
from acmi_bus.schemas.masking import Masking, masked
from acmi_bus.schemas.memory import MemoryRepeated, MemoryStored, NewMemory
from acmi_bus.schemas.values import adapter_for, check_json, check_size, digest

MAX_LEAD = 200  # events by which a writer may run ahead of the views


@dataclass(slots=True)
class Proposal:
    """A memory that has been checked and not yet stored."""

    fields: dict[str, Any]
    fingerprint: str
    chosen_id: str | None
    masked: int  # how many secrets were taken out of it

    @classmethod
    def of(cls, given: Mapping[str, Any], project: str | None) -> Proposal:
        new = validated(NewMemory, {name: value for name, value in given.items() if value is not None})
        if not new["content"].strip():
            raise InvalidArgument("must not be empty", field="content")
        check_size(len(new["content"]), "content")
        provenance = dict(new.get("provenance", {}))
        if "correlation_id" in new:
            provenance["correlationId"] = new["correlation_id"]
        if "work_id" in new:
            provenance["workId"] = new["work_id"].removeprefix("work:")
        masking = Masking()
        fields = {
            "content": masking.text(check_json(new["content"], "content")),
            "memory_class": new.get("memory_class", "semantic"),
            "context": masking.json(records.checked_context(new.get("context"))),
            "confidence": new.get("confidence", 1.0),
            "provenance": masking.json(provenance) or None,
            "metadata": masking.json(new.get("metadata")) or None,
        }
        chosen_id = records.checked_id(new["id"], "id") if "id" in new else None
        if chosen_id and masked(chosen_id) != chosen_id:
            raise InvalidArgument("looks like a secret; choose another, or omit it", field="id")
        if project:  # only then, so that the digests of other requests stay what they were
            fields["project"] = project
        return cls(fields, records.fingerprint(fields), chosen_id, masking.count)

    def with_fields(self, changed: Mapping[str, Any]) -> Proposal:
        fields = self.fields | dict(changed)
        return replace(self, fields=fields, fingerprint=records.fingerprint(fields))

    @property
    def request(self) -> str:
        """What a repeat of an idempotency key must match."""
        return digest([*self.fields.values(), self.chosen_id])


def validated[T](shape: type[T], given: Any) -> T:
    try:
        valid: T = adapter_for(shape).validate_python(given)
    except ValidationError as error:
        raise InvalidArgument.from_validation(error) from None
    return valid


def check_batch(items: Sequence[Any], field: str) -> None:
    if isinstance(items, str) or not items:
        raise InvalidArgument("must be a list with at least one item", field=field)
    if len(items) > limits.BATCH_ITEMS:
        raise TooLarge(
            f"has {len(items):,} items, over the limit of {limits.BATCH_ITEMS:,}; split it", field=field
        )


def proposals(memories: Sequence[Mapping[str, Any]], project: str | None) -> list[Proposal]:
    check_batch(memories, "memories")
    checked = []
    for number, item in enumerate(memories):
        try:
            checked.append(Proposal.of({to_snake(name): value for name, value in item.items()}, project))
        except (InvalidArgument, TooLarge) as error:
            raise error.within(f"memories.{number}") from None
    return checked


class Known(NamedTuple):
    twins: list[str | None]  # for each proposal, the memory that it repeats
    taken: list[bool]  # for each, whether its chosen id is in use


def _twin(proposal: Proposal) -> Read[str | None]:
    """A memory that is to have a chosen id repeats only the one with that id."""
    if chosen := proposal.chosen_id:
        listed = reads.are_scored(keys.FINGERPRINTS, [f"{proposal.fingerprint}\t{chosen}"])
        return listed.then(lambda found: chosen if found[0] else None)
    return rows_under(keys.FINGERPRINTS, proposal.fingerprint, 1).then(
        lambda rows: rows[0].last if rows else None
    )


def lookups(proposed: Sequence[Proposal]) -> Read[Known]:
    twins = each(map(_twin, proposed))
    chosen_ids = [proposal.chosen_id for proposal in proposed]
    taken = each(records.exists(chosen) if chosen else reads.constant(False) for chosen in chosen_ids)
    return together(twins, taken).then(Known._make)


@dataclass(slots=True)
class ReadAlong[T = Any]:
    """A read that shares a store's round trip. It gets no value if the views lack others' writes."""

    read: Read[T]
    value: T | None = None
    as_of: int = 0  # the position of the views that gave the value


async def if_all_new(
    engine: Engine, proposed: Sequence[Proposal], along: ReadAlong | None = None
) -> Change | None:
    """The change, if the views as they stand hold no twin, without waiting for them to catch up.

    That is safe: should the log have a twin past their checkpoint, the change's condition fails.
    A writer that has run far ahead of the views does wait, or it would leave readers a long backlog.
    """
    if any(proposal.chosen_id for proposal in proposed):
        return None
    version = next(group.version for group in engine.groups if group.name == VIEWS)
    views = read_checkpoint(VIEWS, version)
    wanted = together(lookups(proposed), along.read if along else reads.NOTHING)
    head, reached, (known, value), after = await engine.store.fetch(together(HEAD, views, wanted, views))
    if reached != after or reached.version != version or head - reached.position > MAX_LEAD:
        return None
    if along and (head == reached.position or engine.views.owes_writes):
        along.value, along.as_of = value, reached.position
    return None if any(known.twins) else decide(proposed, known, Mark(reached.position, reached.stamp))


def decide(proposed: Sequence[Proposal], known: Known, as_of: Mark) -> Change:
    """One event for each proposal, in order."""
    events: list[Event] = []
    added: dict[tuple[str, str | None], str] = {}
    subjects: set[str] = set()
    for proposal, twin, is_taken in zip(proposed, *known, strict=True):
        key = keys.subject(twin) if twin else added.get((proposal.fingerprint, proposal.chosen_id))
        if key:
            events.append(MemoryRepeated(key=key))
            subjects.add(key)
            continue
        key = added[proposal.fingerprint, proposal.chosen_id] = keys.subject(proposal.chosen_id or _new_id())
        if proposal.chosen_id:
            if is_taken or key in subjects:
                raise Conflict(f"another memory has the id {quoted(proposal.chosen_id)}; omit it", field="id")
            subjects.add(key)
        events.append(MemoryStored(key=key, **proposal.fields))
    fingerprints = [keys.fingerprint_subject(fingerprint) for fingerprint, _ in added]
    return Change(events, [Condition(as_of, [*subjects, *fingerprints])], fingerprints)


def _new_id() -> str:
    """Twelve letters are 56 random bits, and cost a model a quarter of the tokens of a UUID."""
    number = secrets.randbelow(26**12)
    return "".join(string.ascii_lowercase[number // 26**place % 26] for place in range(12))


def stored_id(change: Change) -> str:
    """Of the memory that a change from `decide` adds or repeats first."""
    return keys.memory_id(vars(change.events[0])["key"])
