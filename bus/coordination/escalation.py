"""Tells the fleet of overdue requests and stalled work.

Each notice is stored with the event that marks it as given, on condition that nobody else has given it.
So any number of callers, at any time, give each exactly once.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from acmi_bus.bus.coordination import handoffs
from acmi_bus.bus.coordination.claims import resources
from acmi_bus.bus.coordination.claims.holdings import Holding, read_holdings_in_order, subject_of
from acmi_bus.bus.coordination.work import items
from acmi_bus.bus.coordination.work.items import document_keys
from acmi_bus.bus.core import Capability, Change, Part, Snapshot
from acmi_bus.bus.core.indexes import IndexRow, padded, rows_between
from acmi_bus.bus.mail.notices import Notices, notice
from acmi_bus.bus.redis import together
from acmi_bus.schemas import ids
from acmi_bus.schemas.coordination import RequestEscalated, RequestRow, WorkEscalated
from acmi_bus.schemas.times import Moment, iso, moment_ms

KIND = "escalation"

_NOTICES_PER_WRITE = 20  # even the largest then fit in one batch
_NAMED = 5


class Escalations(Capability):
    _notices = Part(Notices)

    async def of_requests(self) -> int:
        async def changes() -> list[Change]:
            due = await self._due(handoffs.UNESCALATED, lambda now_ms: now_ms)
            snapshot = await self._read(handoffs.read_requests(due))
            requests = handoffs.rows_of(snapshot.value, snapshot.now_ms)
            return [_overdue(row, snapshot) for row in requests if row["overdue"] and not row["escalated"]]

        return await self._give(changes)

    async def of_work(self, stalled_after: Moment) -> int:
        def cutoff_ms(now_ms: int) -> int:
            return moment_ms(stalled_after, "stalled_after", now_ms)

        async def changes() -> list[Change]:
            names = [row.last for row in await self._due(items.UNESCALATED, cutoff_ms)]
            claims = read_holdings_in_order([resources.WORK + name for name in names])
            snapshot = await self._read(together(items.read_items(names), claims))
            return [
                _stalled(name, item, claim, snapshot)
                for name, item, claim in zip(names, *snapshot.value, strict=True)
                if item.is_unfinished
                and item.awaits_escalation
                and item.last_activity <= cutoff_ms(snapshot.now_ms)
            ]

        return await self._give(changes)

    async def _due(self, index: str, cutoff_ms: Callable[[int], int]) -> list[IndexRow]:
        due = await self._engine.views.read_now(
            lambda now_ms: rows_between(index, "", padded(cutoff_ms(now_ms) + 2), _NOTICES_PER_WRITE)
        )
        return due.value

    async def _give(self, changes: Callable[[], Awaitable[list[Change]]]) -> int:
        async def decide() -> Change:
            return Change.join(await changes())

        given = 0
        while entries := await self._notices.write(decide):
            given += sum("event" in entry.data for entry in entries)
        return given


def _overdue(request: RequestRow, snapshot: Snapshot[Any]) -> Change:
    is_handoff = handoffs.ASKS[request["kind"]] == handoffs.HANDOFF
    receivers = ", ".join(request["to"][:_NAMED]) or ("anyone" if is_handoff else "a person")
    accepter = request.get("accepted_by")
    state = f"{accepter} has accepted but not completed it" if accepter else "has no answer"
    told = notice(
        ids.COORDINATION_THREAD,
        [ids.agent_of(request["source"]), *([ids.agent_of(accepter)] if accepter else request["to"])],
        kind=KIND,
        summary=f"Overdue: {request['kind']} {request['correlationId']} from {request['source']} "
        f"to {receivers} was due at {iso(request['due'])} and {state}.",
        project=request.get("project"),
        parentCorrelationId=request["correlationId"],
        payload={"reason": "overdue", "source_key": request["source_key"], "position": request["position"]},
    )
    topic = handoffs.topic_of(request)
    marked = Change([RequestEscalated(request=request["position"])], [snapshot.unchanged(topic)], [topic])
    return Change.join([marked, told])


def _stalled(work_id: str, item: items.Item, claim: Holding | None, snapshot: Snapshot[Any]) -> Change:
    resource, subject = resources.WORK + work_id, f"the escalation of {work_id}"
    owner = item.facts.get("owner")
    told = notice(
        ids.COORDINATION_THREAD,
        [claim.holder if claim else None, ids.agent_of(owner) if owner and owner.isprintable() else None],
        kind=KIND,
        summary=f"Stalled: {resource} is unfinished, and has been silent since {iso(item.last_activity)}.",
        project=item.project,
        payload={"reason": "stalled", "work_id": work_id},
    )
    silence = (subject, subject_of(resource), ids.slot_key(resource, "timeline"), *document_keys(work_id))
    return Change.join([Change([WorkEscalated(id=work_id)], [snapshot.unchanged(*silence)], [subject]), told])
