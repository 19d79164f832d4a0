"""The fleet at a glance: who is alive, who holds what, what waits on whom, and what has stalled."""

import asyncio
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, cast, get_args

from pydantic import Field

from acmi_bus.bus.coordination import handoffs
from acmi_bus.bus.coordination.claims.holdings import DEADLINES, EXPIRIES, live_row, read_holdings_in_order
from acmi_bus.bus.coordination.claims.lapses import Lapses
from acmi_bus.bus.coordination.escalation import Escalations
from acmi_bus.bus.coordination.handoffs import HANDOFF, HUMAN, open_key, request_row
from acmi_bus.bus.coordination.presence import WAITS, WRITES, Presence
from acmi_bus.bus.coordination.window_names import seats_of
from acmi_bus.bus.coordination.work import items
from acmi_bus.bus.coordination.work.news import WorkNews
from acmi_bus.bus.coordination.work.queue import WorkQueue
from acmi_bus.bus.core import Capability, Part
from acmi_bus.bus.core.indexes import IndexRow, first_number, padded, page_of, row_after, rows_between
from acmi_bus.bus.redis import Read, Scored, each, reads, together
from acmi_bus.schemas import limits
from acmi_bus.schemas.coordination import STALLED_AFTER, AgentRow, ClaimRow, FleetCounts, RequestRow, WorkRow
from acmi_bus.schemas.errors import InvalidArgument
from acmi_bus.schemas.paging import Page, decode_cursor, encode_cursor
from acmi_bus.schemas.times import Moment, moment_ms
from acmi_bus.schemas.values import check_count

FleetSection = Literal["agents", "claims", "handoffs", "needs_human", "stalled_work"]
SECTIONS: tuple[FleetSection, ...] = get_args(FleetSection)


_LONGEST_WAIT_MS = 60_000
_CALM_S = 0.25  # between looks, since a busy fleet makes new deadlines all the time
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


class Swept(NamedTuple):
    lapsed_claims: int
    overdue_requests: int
    stalled_work: int


class Fleet(Capability):
    """Who is alive, who holds what, and what is waiting."""

    _escalations = Part(Escalations)
    _lapses = Part(Lapses)
    _news = Part(WorkNews)
    _queue = Part(WorkQueue)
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
        limit = check_count(limit, "limit")
        await self._news.announce()  # a failed item's request for a person may be waiting to be posted
        if section not in (None, *SECTIONS) or (cursor and section is None):
            raise InvalidArgument(f"must be one of {', '.join(SECTIONS)}; a cursor needs it", field="section")
        offset = decode_cursor(cursor, _Offset) if cursor and section == "agents" else 0
        # The indexes hold every project's rows, so a caller with a project looks through more of them.
        wanted, limit = limit, limits.PAGE_ROWS if self._caller.project else limit
        after = {section: "" if section == "agents" else row_after(cursor)}

        def first_rows(now_ms: int) -> Read[tuple[list[list[IndexRow]], list[list[Scored]], FleetCounts]]:
            now, silent = _bounds(now_ms, stalled_after)
            indexes = [
                rows_between(EXPIRIES, max(after.get("claims", ""), now), None, limit + 1),
                rows_between(open_key(HANDOFF), after.get("handoffs", ""), None, limit + 1),
                rows_between(open_key(HUMAN), after.get("needs_human", ""), None, limit + 1),
                rows_between(items.SILENT, after.get("stalled_work", ""), silent, limit + 1),
            ]
            seen = each(reads.scored(key, 0, offset + limit, "REV") for key in (WRITES, WAITS))
            return together(each(indexes), seen, _counts(now_ms, stalled_after))

        (claims, asked, humans, silent), (writes, waits), counts = (
            await self._engine.views.read_now(first_rows)
        ).value
        silent_ids = [row.last for row in silent]
        second = await self._read(
            together(
                read_holdings_in_order([row.after_number for row in claims]),
                handoffs.read_requests(asked),
                handoffs.read_requests(humans),
                items.read_items(silent_ids),
            )
        )
        now_ms, (held, of_agents, of_humans, stalled) = second.now_ms, second.value
        overview = Overview(
            now_ms,
            counts,
            await self._agents(writes + waits, offset, limit),
            page_of(claims, [live_row(claim, now_ms) for claim in held], limit, counts["claims"]),
            page_of(
                asked, [request_row(request, now_ms) for request in of_agents], limit, counts["handoffs"]
            ),
            page_of(
                humans, [request_row(request, now_ms) for request in of_humans], limit, counts["needs_human"]
            ),
            page_of(
                silent,
                list(map(items.unfinished_row, silent_ids, stalled, strict=True)),
                limit,
                counts["stalled_work"],
            ),
        )
        counts["agents_alive"] = len(await self._presence.alive())
        return self._narrowed(overview, wanted) if self._caller.project else overview

    def _narrowed(self, whole: Overview, limit: int) -> Overview:
        pages: dict[str, Any] = {
            name: getattr(whole, name).where(lambda row: self._caller.sees(row.get("project")))
            for name in SECTIONS
        }
        counts: Any = {name: len(page.rows) for name, page in pages.items() if name != "agents"}
        counts["agents_alive"] = sum(row["alive"] for row in pages["agents"].rows)
        counts["overdue_handoffs"] = sum(row["overdue"] for row in pages["handoffs"].rows)
        return Overview(whole.now, counts, **{name: page.first(limit) for name, page in pages.items()})

    async def _agents(self, scored: list[Scored], offset: int, limit: int) -> Page[AgentRow]:
        seen = {reads.text(name): int(at) for name, at in sorted(scored, key=lambda row: row.score)}
        ranked = sorted(seen, key=lambda agent: (seen[agent], agent), reverse=True)
        names = ranked[offset : offset + limit]
        seats, absent = await asyncio.gather(
            self._get(seats_of(names), fresh=False), self._presence.absent(names)
        )
        rows: list[Any] = [
            {"agent_id": name, "last_seen": seen[name], "alive": name not in absent}
            | {field: value for field, value in (seat._asdict() if seat else {}).items() if value}
            for name, seat in zip(names, seats, strict=True)
        ]
        return Page.of(rows, len(ranked) > offset + limit, lambda count: encode_cursor(offset + count))

    async def counts(self, *, stalled_after: Moment = STALLED_AFTER) -> FleetCounts:
        """Of every project."""
        counts = (await self._engine.views.read_now(lambda now_ms: _counts(now_ms, stalled_after))).value
        return counts | {"agents_alive": len(await self._presence.alive())}

    async def note_exit(self, agent: str | None = None) -> None:
        """An agent's process is ending, so that it shows as gone until it is next seen."""
        self._caller.check_writer()
        await self._presence.note_exit(self._caller.acting_as(agent))

    async def sweep(self, *, stalled_after: Moment = STALLED_AFTER) -> Swept:
        """Announce lapsed claims, overdue requests and stalled work, each once, whoever else is sweeping."""
        lapsed = await self._lapses.log_all()
        await self._queue.promote_due()
        await self._news.announce()
        return Swept(
            lapsed,
            await self._escalations.of_requests(),
            await self._escalations.of_work(stalled_after),
        )

    async def until_sweep_is_due(self) -> None:
        """Returns once `sweep` has something to announce."""
        indexes = (EXPIRIES, handoffs.UNESCALATED, items.UNESCALATED, items.NEWS)
        with self._engine.listener.watch() as watch:
            while True:
                snapshot = await self._read(each(map(first_number, indexes)))
                now_ms = snapshot.now_ms
                cutoffs = (now_ms, now_ms, moment_ms(STALLED_AFTER, "stalled_after", now_ms), now_ms)
                left_ms = [
                    at - cutoff for at, cutoff in zip(snapshot.value, cutoffs, strict=True) if at is not None
                ]
                if (left_s := min([*left_ms, _LONGEST_WAIT_MS]) / 1000) <= 0:
                    return
                if await watch.wait([DEADLINES], left_s):
                    await asyncio.sleep(_CALM_S)


def _bounds(now_ms: int, stalled_after: Moment) -> tuple[str, str]:
    """Index rows before the first have fallen due, and those before the second have stalled."""
    return padded(now_ms + 1), padded(moment_ms(stalled_after, "stalled_after", now_ms) + 1)


def _counts(now_ms: int, stalled_after: Moment) -> Read[FleetCounts]:
    now, silent = _bounds(now_ms, stalled_after)
    counts = {
        "claims": reads.number("ZLEXCOUNT", EXPIRIES, f"({now}", "+"),
        "handoffs": reads.number("ZCARD", open_key(HANDOFF)),
        "overdue_handoffs": reads.number("ZLEXCOUNT", open_key(HANDOFF), "-", f"({now}"),
        "needs_human": reads.number("ZCARD", open_key(HUMAN)),
        "stalled_work": reads.number("ZLEXCOUNT", items.SILENT, "-", f"({silent}"),
    }
    return each(counts.values()).then(lambda found: cast(FleetCounts, dict(zip(counts, found, strict=True))))
