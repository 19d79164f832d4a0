"""What each page reads from the bus."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import cast

from acmi_bus.bus import Bus, NotFound, Unavailable, WorkState
from acmi_bus.console import finding, lists, person, rows
from acmi_bus.console.entity import entity
from acmi_bus.console.query import Query, number, words
from acmi_bus.console.rows import Row
from acmi_bus.schemas import ids

_FEED_TIMELINES = _FEED_POSTS = 40
_OVERVIEW_AGENTS, _OVERVIEW_REQUESTS, _OVERVIEW_CARDS = 20, 5, 2
_COLUMN_CARDS = 20
_RECALLED = 10
_CHAIN_EVENTS, _CHAIN_PAGES_SEARCHED = 500, 20
_DIGEST_ROWS = 10


async def _latest_posts(bus: Bus, query: Query) -> Row:
    if not (entities := await bus.measures.recent_timelines(_FEED_TIMELINES)):
        return {"rows": []}
    return await lists.posts(
        bus, [ids.slot_key(name, "timeline") for name in entities], query, _FEED_POSTS, rows.LINE
    )


async def overview(bus: Bus, query: Query) -> Row:
    found, agents, absent, board, posts, consumers = await asyncio.gather(
        bus.fleet.get(limit=_OVERVIEW_REQUESTS),
        lists.agents(bus, alive=True, limit=_OVERVIEW_AGENTS),
        bus.fleet.agents(alive=False, limit=1),
        lists.board(bus, _OVERVIEW_CARDS),
        _latest_posts(bus, query),
        bus.consumers.list(),
    )
    return {
        "totals": found.counts,
        "questions": await lists.requests(bus, found.needs_human),
        "handoffs": await lists.requests(bus, found.handoffs),
        "agents": agents,
        "absent": absent.total,
        "board": board,
        "posts": posts,
        "parked_by_consumers": sum(consumer["parked"] for consumer in consumers),
    }


async def fleet(bus: Bus, query: Query) -> Row:
    agents, absent, handoffs = await asyncio.gather(
        lists.agents(bus, alive=True, limit=lists.ROWS, cursor=query.get("agents_cursor")),
        lists.agents(bus, alive=False, limit=lists.ROWS, cursor=query.get("absent_cursor")),
        bus.fleet.handoffs(limit=lists.ROWS, cursor=query.get("handoffs_cursor")),
    )
    return {"agents": agents, "absent": absent, "handoffs": await lists.requests(bus, handoffs)}


async def work(bus: Bus, query: Query) -> Row:
    state = cast(WorkState | None, words(query, "state"))
    board, claims = await asyncio.gather(
        lists.board(bus, 1 if state else _COLUMN_CARDS),
        bus.fleet.claims(limit=lists.ROWS, cursor=query.get("claims_cursor")),
    )
    if state:
        board |= await lists.board(bus, lists.ROWS, state, query.get("cursor"))
    return {"board": board, "claims": await lists.claims(bus, claims)}


async def threads(bus: Bus, query: Query) -> Row:
    recent = await bus.measures.recent_threads(lists.ROWS, query.get("threads_cursor"))
    page: Row = {"threads": rows.listing(recent, [thread._asdict() for thread in recent.rows])}
    if not (name := query.get("entity") or next((thread.entity for thread in recent.rows), None)):
        return page
    page["entity"] = name = ids.entity(name)
    if wanted := words(query, "query"):
        found = await bus.search(wanted, entities=[name], limit=lists.ROWS, cursor=query.get("cursor"))
        return page | {"hits": await finding.hits(bus, found)}
    posts = await lists.posts(bus, [name], query)
    return page | {"posts": posts | {"total": None if bus.caller.project else await bus.timeline.size(name)}}


async def posts(bus: Bus, query: Query) -> Row:
    """Every timeline as one list. Here `until` is a position, since the list is in the log's order."""
    cursor = query.get("cursor")
    until = None if cursor else number(query, "until")
    page = await bus.history.latest(limit=lists.ROWS, cursor=cursor, through=until)
    latest = (await bus.history.latest(limit=lists.COUNTED_NEWER)).rows if until else []
    newer = sum(each.position > (until or 0) for each in latest)
    return {"posts": rows.listing(page, map(rows.stored_post, page.rows)) | lists.newer(newer)}


async def post(bus: Bus, query: Query) -> Row:
    found = await bus.timeline.at(number(query, "position") or 0)
    request = await bus.people.request(found.position)
    return {
        "post": rows.request(request, found, rows.WHOLE) if request else rows.stored_post(found, rows.WHOLE),
        "is_open": request is not None,
        "author": found.author,
        "other_fields": rows.other_fields(found),
    }


async def chain(bus: Bus, query: Query) -> Row:
    """Without a cursor, the page that holds the event that was asked for."""
    wanted, cursor = query.get("id", ""), query.get("cursor")
    found = await bus.chains.get(wanted, limit=_CHAIN_EVENTS, cursor=cursor)
    if not (found.rows or cursor):
        raise NotFound("Not found: no event has this correlation id.")
    for _ in range(0 if cursor or wanted == found.root else _CHAIN_PAGES_SEARCHED):
        if not found.next_cursor or any(event["correlationId"] == wanted for event in found.rows):
            break
        cursor = found.next_cursor
        found = await bus.chains.get(wanted, limit=_CHAIN_EVENTS, cursor=cursor)
    events = [
        rows.stored_post(each) | {"depth": row["depth"]}
        for each, row in zip(found.posts, found.rows, strict=True)
    ]
    totals = found.totals
    return rows.listing(found, events) | {
        "root": found.root,
        "is_later": cursor is not None,
        "started_at": totals and totals.first_ts,
        "sources": totals and len(totals.sources),
        "timelines": totals and len(totals.entities),
    }


async def memory(bus: Bus, query: Query) -> Row:
    context, cursor = words(query, "context"), query.get("cursor")
    if memory_id := words(query, "id"):
        return {"one": rows.memory(await bus.memory.get(memory_id), rows.WHOLE)}
    if not (wanted := words(query, "query")):
        page = await bus.memory.browse(context, limit=lists.ROWS, cursor=cursor)
        return {"all": rows.listing(page, map(rows.memory, page.rows))}
    # A recall leaves out what is suppressed or retired, and stops at the best few. A search does neither.
    recalled, found = await asyncio.gather(
        bus.memory.recall(wanted, context=context, strict_context=bool(context), limit=_RECALLED),
        bus.search(wanted, types=["memory"], limit=lists.ROWS, cursor=cursor),
    )
    shown = {each["id"] for each in recalled.items}
    others = found.where(
        lambda hit: (
            hit["id"] not in shown
            and (context is None or context.casefold() == (hit["memory"]["context"] or "").casefold())
        )
    )
    return {
        "recalled": list(map(rows.memory, recalled.items)),
        "others": rows.listing(others, [rows.memory(hit["memory"]) for hit in others.rows]),
    }


async def digest(bus: Bus, query: Query) -> Row:
    limit = number(query, "limit", "a number of rows") or _DIGEST_ROWS
    return dict(await bus.digest.get(words(query, "since") or "24h", limit=limit))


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
            "has_aof": status["has_aof"],
            "used_memory_bytes": status["used_memory_bytes"],
            "max_memory_bytes": status["max_memory_bytes"],
        },
    }
    try:
        return page | {"events": await bus.measures.events()}
    except Unavailable as error:  # when the views are stuck, this is the page that must still load
        return page | {"events": {}, "stuck": str(error)}


READS: dict[str, Callable[[Bus, Query], Awaitable[Row]]] = {
    read.__name__: read
    for read in (
        *(overview, threads, posts, post, chain, work, fleet, entity, memory, digest, health),
        *(person.inbox, person.news, finding.search, finding.destination),
    )
}
