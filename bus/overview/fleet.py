"""The fleet at a glance: who is alive, who holds what, what waits on whom, and what has stalled."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, cast, get_args

from pydantic import Field

from acmi_bus.bus.coordination.claims.holdings import EXPIRIES, live_row, read_holdings_in_order
from acmi_bus.bus.coordination.handoffs import HANDOFF, HUMAN
from acmi_bus.bus.coordination.listed import Listed, Lists, open_requests
from acmi_bus.bus.coordination.presence import WAITS, WRITES, Presence
from acmi_bus.bus.coordination.sweeping import Sweeper
from acmi_bus.bus.coordination.window_names import Seat, seats_of
from acmi_bus.bus.coordination.work import items
from acmi_bus.bus.core import Part
from acmi_bus.bus.core.indexes import IndexRow, padded
from acmi_bus.bus.redis import Read, each, reads
from acmi_bus.schemas import limits
from acmi_bus.schemas.coordination import STALLED_AFTER, AgentRow, ClaimRow, FleetCounts, RequestRow, WorkRow
from acmi_bus.schemas.errors import InvalidArgument
from acmi_bus.schemas.paging import Page, decode_cursor, encode_cursor
from acmi_bus.schemas.times import Moment, moment_ms
from acmi_bus.schemas.values import check_count

FleetSection = Literal["agents", "claims", "handoffs", "needs_human", "stalled_work"]
SECTIONS: tuple[FleetSection, ...] = get_args(FleetSection)


_Offset = Annotated[int, Field(ge=0, le=10**7)]


@dataclass(slots=True)
class Overview:
    now: int
    counts: FleetCounts
    agents: Page[AgentRow]  # most recently seen first
    claims: Page[ClaimRow]  # soonest to expire first
    handoffs: Page[RequestRow]  # soonest due first
    needs_human: Page[RequestRow]
    stalled_work: Page[WorkRow]  # longest silent first


class Fleet(Sweeper):
    """Who is alive, who holds what, and what is waiting."""

    _pages = Part(Lists)
    _presence = Part(Presence)

    async def get(
        self,
        *,
        limit: int = 50,
        section: FleetSection | None = None,
        cursor: str | None = None,
        stalled_after: Moment = STALLED_AFTER,
    ) -> Overview:
        """The first `limit` rows of each section. A section's `next_cursor` continues that `section`."""
        limit, cursors = check_count(limit, "limit"), {section: cursor}
        if section not in (None, *SECTIONS) or (cursor and section is None):
            raise InvalidArgument(f"must be one of {', '.join(SECTIONS)}; a cursor needs it", field="section")
        now_ms = await self._news.announce()  # a failed item's request for a person may be waiting
        lists = _lists(now_ms, stalled_after)
        found: list[Any] = await asyncio.gather(
            self._agents(None, limit, cursors.get("agents")),
            *(self._pages.page(rows, limit, cursors.get(name)) for name, rows in lists.items()),
        )
        (agents, alive), pages = found[0], dict(zip(lists, found[1:], strict=True))
        counts: Any = {name: page.total for name, page in pages.items()}
        counts["agents_alive"] = sum(
            n for project, n in Counter(alive.values()).items() if self._caller.sees(project)
        )
        return Overview(now_ms, counts, agents, **{name: pages[name] for name in SECTIONS[1:]})

    async def agents(
        self, *, alive: bool | None = None, limit: int = 50, cursor: str | None = None
    ) -> Page[AgentRow]:
        """Most recently seen first. With `alive`, only those that are or are not, and their `total`."""
        return (await self._agents(alive, check_count(limit, "limit"), cursor))[0]

    async def _agents(
        self, alive: bool | None, limit: int, cursor: str | None
    ) -> tuple[Page[AgentRow], dict[str, str | None]]:
        """The page, and all the agents that are alive, each with its project."""
        offset = decode_cursor(cursor, _Offset) if cursor else 0
        is_narrowed = alive is not None or self._caller.project is not None
        depth = max(offset + limit + 1, limits.SCANNED_ROWS if is_narrowed else 0)
        (writes, waits), present = await asyncio.gather(
            self._get(each(reads.scored(key, 0, depth - 1, "REV") for key in (WRITES, WAITS))),
            self._presence.alive(fresh=True),
        )
        seen = {reads.text(name): int(at) for name, at in sorted(writes + waits, key=lambda row: row.score)}
        ranked = sorted(seen, key=lambda agent: (seen[agent], agent), reverse=True)
        if alive is not None:
            ranked = [name for name in ranked if (name in present) == alive]
        needed = ranked if self._caller.project else ranked[offset : offset + limit]
        seats = dict(zip(needed, await self._pages.in_chunks(seats_of, needed), strict=True))
        if self._caller.project:
            ranked = [name for name, seat in seats.items() if self._caller.sees(seat and seat.project)]
        rows = [
            _agent_row(name, seen[name], name in present, seats[name])
            for name in ranked[offset : offset + limit]
        ]
        total = len(ranked) if is_narrowed else None
        page = Page.of(rows, len(ranked) > offset + limit, lambda count: encode_cursor(offset + count), total)
        return page, present

    async def absent(self, agents: Sequence[str]) -> list[str]:
        """Those of these agents that have gone, or fallen silent."""
        return await self._presence.absent(agents)

    async def claims(self, *, limit: int = 50, cursor: str | None = None) -> Page[ClaimRow]:
        """That section of `get` by itself."""
        return await self.section("claims", limit=limit, cursor=cursor)

    async def handoffs(self, *, limit: int = 50, cursor: str | None = None) -> Page[RequestRow]:
        """That section of `get` by itself."""
        return await self.section("handoffs", limit=limit, cursor=cursor)

    async def section(
        self,
        section: FleetSection,
        *,
        limit: int = 50,
        cursor: str | None = None,
        stalled_after: Moment = STALLED_AFTER,
    ) -> Page[Any]:
        """One section of `get`, without the cost of reading and counting the others."""
        if section not in SECTIONS:
            raise InvalidArgument(f"must be one of {', '.join(SECTIONS)}", field="section")
        if section == "agents":
            return await self.agents(limit=limit, cursor=cursor)
        if section == "needs_human":
            await self._news.announce()
        lists = _lists((await self._engine.views.current()).now_ms, stalled_after)
        return await self._pages.page(lists[section], check_count(limit, "limit"), cursor)

    async def counts(self, *, stalled_after: Moment = STALLED_AFTER) -> FleetCounts:
        """Of every project."""
        counts = (await self._engine.views.read_now(lambda now_ms: _counts(now_ms, stalled_after))).value
        return counts | {"agents_alive": len(await self._presence.alive())}

    async def note_exit(self, agent: str | None = None) -> None:
        """An agent's process is ending, so that it shows as gone until it is next seen."""
        self._caller.check_writer()
        await self._presence.note_exit(self._caller.acting_as(agent))


def _agent_row(name: str, last_seen: int, is_alive: bool, seat: Seat | None) -> AgentRow:
    of_window = {field: value for field, value in seat._asdict().items() if value} if seat else {}
    return cast(AgentRow, {"agent_id": name, "last_seen": last_seen, "alive": is_alive} | of_window)


def _lists(now_ms: int, stalled_after: Moment) -> dict[Any, Listed]:
    """The lists that the fleet shows or counts, under the names that `FleetCounts` gives them."""
    now, silent = padded(now_ms + 1), padded(moment_ms(stalled_after, "stalled_after", now_ms) + 1)

    def claims(rows: Sequence[IndexRow]) -> Read[list[Any]]:
        held = read_holdings_in_order([row.after_number for row in rows])
        return held.then(lambda found: [live_row(claim, now_ms) for claim in found])

    def work(rows: Sequence[IndexRow]) -> Read[list[Any]]:
        names = [row.last for row in rows]
        return items.read_items(names).then(lambda found: list(map(items.unfinished_row, names, found)))

    return {
        "claims": Listed(EXPIRIES, now, None, claims),
        "handoffs": open_requests(HANDOFF, now_ms),
        "overdue_handoffs": open_requests(HANDOFF, now_ms, now),
        "needs_human": open_requests(HUMAN, now_ms),
        "stalled_work": Listed(items.SILENT, "", silent, work),
    }


def _counts(now_ms: int, stalled_after: Moment) -> Read[FleetCounts]:
    lists = _lists(now_ms, stalled_after)
    sizes = each(listed.size for listed in lists.values())
    return sizes.then(lambda found: cast(FleetCounts, dict(zip(lists, found, strict=True))))
