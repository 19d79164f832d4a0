"""The lists that several pages show, each as its rows, its total and the cursor of its next page."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from acmi_bus.bus import Bus, Card, ClaimRow, InvalidArgument, NotFound, Page, RequestRow, WorkState
from acmi_bus.console import rows
from acmi_bus.console.query import Query, number
from acmi_bus.console.rows import Row

ROWS = 50
COUNTED_NEWER = 100

_ACTIVITIES = 3


def newer(count: int) -> Row:
    return {"newer": count, "has_more_newer": count == COUNTED_NEWER}


async def posts(
    bus: Bus, entities: Sequence[str], query: Query, limit: int = ROWS, max_length: int = rows.LISTED
) -> Row:
    """Newest first. With `until`, the reader's list stands still, and the posts since are only counted."""
    cursor = query.get("cursor")
    until = None if cursor else number(query, "until", "a time in milliseconds")
    page = await bus.timeline.search(entities, limit=limit, cursor=cursor, until=until)
    since = (await bus.timeline.search(entities, since=until + 1, limit=COUNTED_NEWER)).rows if until else []
    shown = [
        rows.post(event, position, max_length)
        for event, position in zip(page.rows, page.positions, strict=True)
    ]
    return rows.listing(page, shown) | newer(len(since))


async def requests(bus: Bus, page: Page[RequestRow]) -> Row:
    async def whole(row: RequestRow) -> Row | None:
        with suppress(NotFound):  # deleted just now
            return rows.request(row, await bus.timeline.at(row["position"]))
        return None

    return rows.listing(page, filter(None, await asyncio.gather(*map(whole, page.rows))))


async def agents(bus: Bus, *, alive: bool, limit: int, cursor: str | None = None) -> Row:
    page = await bus.fleet.agents(alive=alive, limit=limit, cursor=cursor)
    names = [row["agent_id"] for row in page.rows]
    backlog, activity, signals = await asyncio.gather(
        bus.measures.backlog(page.rows),
        bus.measures.activity(names, _ACTIVITIES),
        asyncio.gather(*(_signals(bus, name) for name in names)),
    )
    shown = [
        rows.agent(row, its_signals, backlog.get(row["agent_id"], 0)) | its_activity._asdict()
        for row, its_signals, its_activity in zip(page.rows, signals, activity, strict=True)
    ]
    # By name, or each write would move its author to the top.
    return rows.listing(
        page, sorted(shown, key=lambda row: (row["project"] or "", row["name"])) if alive else shown
    )


async def _signals(bus: Bus, agent: str) -> Row:
    try:
        return await bus.signals.all(f"agent:{agent}")
    except InvalidArgument:  # a post's source can be a name that no entity could have
        return {}


async def held(bus: Bus, found: Sequence[ClaimRow]) -> list[Row]:
    silent = await bus.fleet.absent(list({claim["holder"] for claim in found}))
    return [rows.claim(claim, silent) for claim in found]


async def claims(bus: Bus, page: Page[ClaimRow]) -> Row:
    return rows.listing(page, await held(bus, page.rows))


async def board(bus: Bus, limit: int, state: WorkState | None = None, cursor: str | None = None) -> Row:
    columns = await bus.measures.board(limit, state=state, cursor=cursor)
    found = [card.claim for page in columns.values() for card in page.rows if card.claim]
    by_resource = {claim["resource"]: claim for claim in await held(bus, found)}

    def card(each: Card) -> Row:
        claim = each.claim and by_resource[each.claim["resource"]]
        return rows.item(each.item) | {"claim": claim, "stalled": each.stalled}

    return {name: rows.listing(page, map(card, page.rows)) for name, page in columns.items()}
