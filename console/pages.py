"""What each page reads from the bus. Every read is bounded, so a page costs the same however long the log."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from acmi_bus.bus import Bus, InvalidArgument, Unavailable
from acmi_bus.console import rows
from acmi_bus.console.rows import Row
from acmi_bus.schemas import ids

Query = Mapping[str, str]

_POSTS, _CHANGES = 50, 20
_FEED_TIMELINES, _FEED_POSTS = 40, 80
_THREADS = 100
_OVERVIEW_ROWS, _FLEET_ROWS = 20, 200
_CARDS = 50
_MEMORIES = 30
_ACTIVITIES = 3
_SEARCHER = "console:"  # no agent's name, so that a search here is not taken for that agent's own recall


def position(query: Query, field: str) -> int | None:
    if (text := query.get(field)) is None:
        return None
    if not (text.isascii() and text.isdecimal() and len(text) <= 13):
        raise InvalidArgument("must be a position in the log, such as 42", field=field)
    return int(text)


async def pulse(bus: Bus) -> Row:
    now, needs_human = await bus.log.pulse(), None
    with suppress(Unavailable):  # the page itself will say why
        needs_human = (await bus.fleet.counts())["needs_human"]
    return {
        "needs_human": needs_human,
        "tenant": bus.settings.tenant,
        "projects": sorted({seat.project for seat in (await bus.windows.list()).values() if seat.project}),
        "head": now["head"],
        "now_ms": now["now"],
        "lag": max(group["lag"] for group in now["groups"].values()),
        "lag_seconds": max(group["lag_s"] for group in now["groups"].values()),
        "parked": now["parked_count"],
    }


async def _fleet(bus: Bus, limit: int) -> Row:
    # More rows than a short list shows, or windows that have just closed would crowd out those that are open.
    found = await bus.fleet.get(limit=_FLEET_ROWS)
    agents = sorted(found.agents.rows, key=lambda row: not row["alive"])[:limit]
    agents.sort(
        key=lambda row: (not row["alive"], "group" not in row, row.get("project", ""), row["agent_id"])
    )
    names = [row["agent_id"] for row in agents]
    backlog, activity, signals = await asyncio.gather(
        bus.measures.backlog(agents),
        bus.measures.activity(names, _ACTIVITIES),
        asyncio.gather(*(_signals(bus, name) for name in names)),
    )
    return {
        "totals": found.counts,
        "agents": [
            rows.agent(row, its_signals, backlog.get(row["agent_id"], 0)) | its_activity._asdict()
            for row, its_signals, its_activity in zip(agents, signals, activity, strict=True)
        ],
        "handoffs": list(map(rows.request, found.handoffs.rows[:limit])),
        "needs_human": list(map(rows.request, found.needs_human.rows[:limit])),
    }


async def _signals(bus: Bus, agent: str) -> Row:
    try:
        return await bus.signals.all(f"agent:{agent}")
    except InvalidArgument:  # a post's source can be a name that no entity could have
        return {}


async def _board(bus: Bus) -> Row:
    columns = await bus.measures.board(_CARDS)
    return {
        state: {"rows": list(map(rows.card, page.rows)), "total": page.total}
        for state, page in columns.items()
    }


async def _latest_posts(bus: Bus) -> list[Row]:
    if not (entities := await bus.measures.recent_timelines(_FEED_TIMELINES)):
        return []
    page = await bus.timeline.search([ids.slot_key(name, "timeline") for name in entities], limit=_FEED_POSTS)
    return [rows.post(event, rows.LINE_CHARACTERS) for event in page.rows]


async def overview(bus: Bus, query: Query) -> Row:
    members, board, posts = await asyncio.gather(_fleet(bus, _OVERVIEW_ROWS), _board(bus), _latest_posts(bus))
    return members | {"work": board, "posts": posts}


async def fleet(bus: Bus, query: Query) -> Row:
    return await _fleet(bus, _FLEET_ROWS)


async def work(bus: Bus, query: Query) -> Row:
    board, found = await asyncio.gather(_board(bus), bus.fleet.get(limit=_FLEET_ROWS, section="claims"))
    return {"work": board, "claims": list(map(rows.claim, found.claims.rows)), "totals": found.counts}


async def threads(bus: Bus, query: Query) -> Row:
    found = await bus.measures.recent_threads(_THREADS)
    recent, total = found.rows, found.total
    listed = {"threads": [thread._asdict() for thread in recent], "total": total}
    if not (name := query.get("entity") or next((thread.entity for thread in recent), None)):
        return listed
    page = await bus.timeline.search(
        [ids.slot_key(name, "timeline")], query=query.get("query"), limit=_POSTS, cursor=query.get("cursor")
    )
    return listed | {
        "entity": name,
        "posts": list(map(rows.post, page.rows)),
        "next_cursor": page.next_cursor,
    }


async def chain(bus: Bus, query: Query) -> Row:
    found = await bus.chains.get(query.get("id", ""), cursor=query.get("cursor"))
    events = list(map(rows.post, found.rows))
    return {"root": found.root, "events": events, "next_cursor": found.next_cursor}


async def entity(bus: Bus, query: Query) -> Row:
    bus = bus.in_project(ids.ALL_PROJECTS)  # what is asked for by name is shown whole
    name, then = ids.entity(query.get("entity", "")), position(query, "position")
    state, changes, posts = await asyncio.gather(
        bus.entities.get(name, events=1) if then is None else bus.history.state(name, position=then),
        bus.history.changes(name, limit=_CHANGES, cursor=query.get("cursor")),
        bus.timeline.search([name], limit=_OVERVIEW_ROWS),
    )
    return {
        "entity": name,
        "profile": rows.document(state["profile"]),
        "signals": rows.document(state["signals"]),
        "changes": list(map(rows.change, changes.rows)),
        "next_cursor": changes.next_cursor,
        "posts": list(map(rows.post, posts.rows)),
    }


async def memory(bus: Bus, query: Query) -> Row:
    memories = bus.as_caller(replace(bus.caller, agent=_SEARCHER)).memory
    words, context = query.get("query", "").strip(), query.get("context", "").strip() or None
    if words:
        found = await memories.recall(words, context=context, strict_context=bool(context), limit=_MEMORIES)
    else:
        found = await memories.context(context, strict_context=bool(context), limit=_MEMORIES)
    return {"memories": list(map(rows.memory, found.items))}


async def health(bus: Bus, query: Query) -> Row:
    status = await bus.log.status()
    page: Row = {
        "head": status["head"],
        "log_bytes": status["log_bytes"],
        "parked": status["parked_count"],
        "set_aside": status["set_aside_count"],
        "projections": [{"name": name, **group} for name, group in status["groups"].items()],
        "consumers": await bus.consumers.list(),
        "store": {
            "version": status["server_version"],
            "durable": status["durable"],
            "used_memory_bytes": status["used_memory_bytes"],
            "max_memory_bytes": status["max_memory_bytes"],
        },
    }
    try:
        return page | {"events": await bus.measures.events()}
    except Unavailable as error:  # when the views are stuck, this is the page that must still load
        return page | {"events": {}, "stuck": str(error)}


PAGES: dict[str, Callable[[Bus, Query], Awaitable[Row]]] = {
    page.__name__: page for page in (overview, threads, chain, work, fleet, entity, memory, health)
}
