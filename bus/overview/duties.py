"""What one agent has taken on: its claims, open requests and unfinished work."""

from typing import NamedTuple

from pydantic_core import from_json

from acmi_bus.bus.coordination import handoffs
from acmi_bus.bus.coordination.claims import resources
from acmi_bus.bus.coordination.claims.holdings import live_names, live_row, read_holdings_in_order
from acmi_bus.bus.coordination.work import items
from acmi_bus.bus.core import Capability
from acmi_bus.bus.core.indexes import LAST_FIELD, rows_under
from acmi_bus.bus.redis import reads, together
from acmi_bus.schemas.coordination import BRIEFED_ROWS, ClaimRow, RequestRow, WorkRow


class AgentDuties(NamedTuple):
    active_work: list[WorkRow]
    claims: list[ClaimRow]
    handoffs: list[RequestRow]


class TakenOn(NamedTuple):
    """The names of an agent's claims and work items, and its open requests: what the first read finds."""

    agent: str
    claim_names: list[str]
    work_ids: list[str]
    handoffs: list[RequestRow]

    def topics(self) -> list[str]:
        """What memories about them would cite."""
        topics = [resources.WORK + work_id for work_id in self.work_ids]
        return topics + [f"correlation:{handoff['correlationId']}" for handoff in self.handoffs]


class Duties(Capability):
    async def taken_on(self, agent: str) -> TakenOn:
        involved = rows_under(handoffs.INVOLVED, agent, BRIEFED_ROWS)
        first = await self._engine.views.read_now(
            lambda now_ms: together(
                live_names(agent, now_ms, BRIEFED_ROWS),
                reads.looked_up(involved, handoffs.REQUESTS, from_json, LAST_FIELD),
                rows_under(items.OWNED, agent, BRIEFED_ROWS),
            )
        )
        names, (_, requests), owned = first.value
        work_ids = [*filter(None, map(resources.work_id, names)), *(row.last for row in owned)]
        return TakenOn(agent, names, work_ids, handoffs.rows_of(list(requests.values()), first.now_ms))

    async def of(self, taken_on: TakenOn) -> AgentDuties:
        """Up to 25 of each, most urgent first."""
        agent, names, work_ids, requests = taken_on
        if not names and not work_ids:
            return AgentDuties([], [], requests)
        second = await self._read(
            together(read_holdings_in_order(names), items.read_items(work_ids)), fresh=False
        )
        now_ms, (held, work) = second.now_ms, second.value
        claims = [row for claim in held if (row := live_row(claim, now_ms)) and row["holder"] == agent]
        live = {claim["resource"] for claim in claims}
        active = {
            row["work_id"]: row
            for row in map(items.unfinished_row, work_ids, work)
            if row and (resources.WORK + row["work_id"] in live or row.get("owner") == agent)
        }
        return AgentDuties(list(active.values())[:BRIEFED_ROWS], claims, requests)
