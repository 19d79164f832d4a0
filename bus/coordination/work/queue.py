"""The rules of the work queue: which item comes next, what it may depend on, who may change its status."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from acmi_bus.bus.coordination.claims import resources
from acmi_bus.bus.coordination.claims.holdings import EXPIRIES, read_holding, subject_of
from acmi_bus.bus.coordination.claims.lapses import Lapses
from acmi_bus.bus.coordination.work.items import (
    DEPENDENTS,
    FINISHED,
    KEY_PREFIX,
    READY,
    Item,
    document_keys,
    facts_in,
    place_of,
    read_item,
    read_items,
)
from acmi_bus.bus.core import Capability, Change, Condition, Engine, Part
from acmi_bus.bus.core.indexes import first_number, rows_under
from acmi_bus.bus.legacy import foreign
from acmi_bus.bus.legacy.adoption import Adoption, DocumentState, document_state
from acmi_bus.bus.redis import Read, each, reads, together
from acmi_bus.bus.state.rules import DocumentRule
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.coordination import DEPENDENCIES, NextItem
from acmi_bus.schemas.errors import Conflict, InvalidArgument, TooLarge, quoted
from acmi_bus.schemas.events import DocumentWritten, SignalsWritten
from acmi_bus.schemas.times import iso

_CANDIDATES = 4
_MAX_ANCESTORS = 100_000
_SHOWN_CYCLE = 12


def _dependencies_subject(work_id: str) -> str:
    return f"what {work_id} depends on"


def _dependents_subject(work_id: str) -> str:
    return f"what depends on {work_id}"


def checked_dependencies(depends_on: Sequence[str]) -> list[str]:
    if isinstance(depends_on, str):
        raise InvalidArgument("must be a list of work ids", field="depends_on")
    if len(depends_on) > DEPENDENCIES:
        raise TooLarge(
            f"names over {DEPENDENCIES:,} items; group them under a few others", field="depends_on"
        )
    names = [name.removeprefix(resources.WORK) if isinstance(name, str) else name for name in depends_on]
    return sorted({ids.segment(name, "depends_on") for name in names})


class Pick(NamedTuple):
    work_id: str
    item: Item
    documents: list[DocumentState]  # its profile and signals
    still_ready: Condition


def _choices(engine: Engine) -> dict[object, str]:
    """The item that each caller in this process is about to claim, so that the others choose another."""
    return {}


def _with_documents(work_id: str) -> Read[tuple[Item, list[DocumentState]]]:
    return together(read_item(work_id), each(map(document_state, document_keys(work_id))))


class WorkQueue(Capability):
    _adoption = Part(Adoption)
    _lapses = Part(Lapses)

    @contextmanager
    def turn(self) -> Iterator[object]:
        choices, turn = self._engine.shared(_choices), object()
        choices[turn] = ""
        try:
            yield turn
        finally:
            del choices[turn]

    async def pick(self, turn: object, agent: str, projects: Sequence[str], tag: str) -> Pick | None:
        """The oldest item that is ready for this agent."""
        choices = self._engine.shared(_choices)
        owners, lapses_logged = {"", agent, self._caller.group or ""}, False
        while True:
            count = min(_CANDIDATES + len(choices), limits.PAGE_ROWS)
            lanes = each(rows_under(READY, f"{o}\t{p}\t{tag}", count) for o in owners for p in projects)
            snapshot = await self._read(together(first_number(EXPIRIES), lanes))
            soonest, found = snapshot.value
            if soonest is not None and soonest <= snapshot.now_ms and not lapses_logged:
                await self._lapses.log_all()
                lapses_logged = True
                continue
            ready = [row.last for row in sorted(chain(*found), key=lambda row: row.split("\t")[3])[:count]]
            if not ready:
                return None
            choices[turn] = ""
            taken = set(choices.values())
            work_id = choices[turn] = next((name for name in ready if name not in taken), ready[0])
            item, documents = await self._get(_with_documents(work_id))
            # Once what another program wrote is adopted, the item may not be ready after all.
            if not (any(state.is_foreign for state in documents) and await self._adopt(work_id)):
                subjects = [subject_of(resources.WORK + work_id), _dependencies_subject(work_id)]
                subjects += [key for name in (work_id, *item.depends_on) for key in document_keys(name)]
                return Pick(work_id, item, documents, snapshot.unchanged(*subjects))

    async def describe(self, work_id: str, pick: Pick | None) -> NextItem:
        item, documents = (pick.item, pick.documents) if pick else await self._get(_with_documents(work_id))
        profile, signals = [
            await foreign.value_of(self._engine.store, key, state.visible)
            for key, state in zip(document_keys(work_id), documents, strict=True)
        ]
        return {"work_id": work_id, "profile": profile, "signals": signals, "depends_on": item.depends_on}

    async def without_cycle(self, work_id: str, depends_on: Sequence[str]) -> Change:
        """The conditions under which these dependencies close no cycle.

        Its subjects are single items, so that creators do not hold each other up, and so that a batch
        can create an item after the ones that it depends on.
        """
        touches = [_dependencies_subject(work_id), *map(_dependents_subject, depends_on)]
        if not depends_on:
            return Change([], touches=touches)
        snapshot = await self._read(reads.test("HEXISTS", DEPENDENTS.key, work_id))
        if not snapshot.value and work_id not in depends_on:
            return Change([], [snapshot.unchanged(_dependents_subject(work_id))], touches)
        needed_by = dict.fromkeys(depends_on, work_id)
        frontier = list(depends_on)
        while frontier and work_id not in needed_by:
            some, frontier = frontier[: limits.PAGE_ROWS], frontier[limits.PAGE_ROWS :]
            for name, item in zip(some, await self._get(read_items(some)), strict=True):
                unseen = [other for other in item.depends_on if other not in needed_by]
                needed_by |= dict.fromkeys(unseen, name)
                frontier += unseen
            if len(needed_by) > _MAX_ANCESTORS:
                raise TooLarge(
                    f"leads to over {_MAX_ANCESTORS:,} items; drop finished ones", field="depends_on"
                )
        if work_id in needed_by:
            raise InvalidArgument(
                f"would make a cycle: {_cycle(work_id, needed_by)}; drop one link", field="depends_on"
            )
        return Change([], [snapshot.unchanged(*map(_dependencies_subject, needed_by))], touches)

    async def unknown(self, work_ids: Sequence[str]) -> list[str]:
        """Those that do not exist. One that only another program has written is adopted."""
        found = await self._get(read_items(work_ids))
        absent = [name for name, item in zip(work_ids, found, strict=True) if not item.exists]
        adopted = await asyncio.gather(*map(self._adopt, absent))
        return [name for name, events in zip(absent, adopted, strict=True) if not events]

    async def _adopt(self, work_id: str) -> int:
        # Signals first, or a finished item would be ready for a moment.
        return sum([await self._adoption.document(key) for key in reversed(document_keys(work_id))])


class StatusRule(Capability, DocumentRule):
    """Only its holder changes the status of a claimed item, and finishing it ends the claim."""

    key_prefix = KEY_PREFIX

    async def on_delete(self, key: str, fence: str | None) -> Sequence[Condition]:
        """Deleting a document takes its status away, as replacing it with an empty one would."""
        if key.endswith((":profile", ":signals")):
            return (await self.on_write(SignalsWritten(key=key, value={}), fence)).conditions
        return ()

    async def on_write(self, write: DocumentWritten, fence: str | None) -> Change:
        place, write.project = place_of(write.key), self._caller.project
        is_unset = "status" in (write.unset or ())
        if place is None or not (write.mode == "replace" or "status" in write.value or is_unset):
            return Change([])
        work_id, slot = place
        resource = resources.WORK + work_id
        snapshot = await self._read(together(read_holding(resource), read_item(work_id)))
        claim, before = snapshot.value
        if claim is None:
            return Change([], [snapshot.unchanged(subject_of(resource))])
        facts: dict[str, Any] = {slot: {} if is_unset else facts_in(write.value)}
        status = replace(before, **facts).status
        is_another = self._caller.agent not in (None, claim.holder) and fence != claim.fence
        if is_another and snapshot.now_ms < claim.expires_at:
            if status != before.status:
                raise Conflict(
                    f"{resource} is claimed by {claim.holder!r} until {iso(claim.expires_at)}; "
                    "only the holder can change it, so write to that agent",
                    field="status",
                )
            return Change([], [snapshot.unchanged(claim.subject, *document_keys(work_id))])
        if status in FINISHED:
            return claim.ending(snapshot)
        return Change([], [snapshot.unchanged(claim.subject)])


def _cycle(work_id: str, needed_by: dict[str, str]) -> str:
    path = [work_id, needed_by[work_id]]
    while path[-1] != work_id:
        path.append(needed_by[path[-1]])
    shown = list(map(quoted, reversed(path)))
    return " needs ".join(shown if len(shown) <= _SHOWN_CYCLE else [*shown[:_SHOWN_CYCLE], "..."])
