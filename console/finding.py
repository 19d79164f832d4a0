"""The search box: it goes to what its words name, or else lists what holds them."""

from contextlib import suppress
from typing import Any, cast

from acmi_bus.bus import Bus, Found, Hit, HitType, InvalidArgument, NotFound, TooLarge
from acmi_bus.console import lists, rows
from acmi_bus.console.query import Query, is_number, words
from acmi_bus.console.rows import Row
from acmi_bus.schemas import ids

_NAMED_TYPES: list[HitType] = ["agent", "work", "thread"]


def _place(page: str, **query: Any) -> Row:
    return {"page": page, "query": query}


async def _entity(bus: Bus, name: str) -> Row | None:
    name = {"#": f"thread:{name[1:]}", "@": f"agent:{name[1:]}"}.get(name[0], name)
    if not (await bus.history.changes(name, limit=1)).rows:
        return None
    return _place("threads" if name.startswith("thread:") else "entity", entity=ids.entity(name))


async def _only_thing(bus: Bus, name: str) -> Row | None:
    found = await bus.search(name, types=_NAMED_TYPES, limit=2)
    exact = [hit for hit in found.rows if hit["exact"]]
    if len(exact) != 1:
        return None
    return _place("threads" if exact[0]["type"] == "thread" else "entity", entity=exact[0]["entity"])


async def _memory(bus: Bus, name: str) -> Row:
    return _place("memory", id=(await bus.memory.get(name.removeprefix("memory:")))["id"])


async def _chain(bus: Bus, name: str) -> Row | None:
    return _place("chain", id=name) if (await bus.chains.get(name, limit=1)).rows else None


async def _post(bus: Bus, name: str) -> Row | None:
    return _place("post", position=(await bus.timeline.at(int(name))).position) if is_number(name) else None


async def destination(bus: Bus, query: Query) -> Row:
    """The page of what has this name or id, and otherwise that of a search."""
    name = words(query, "words") or ""
    for look_up in (_entity, _memory, _chain, _only_thing, _post) if name else ():
        with suppress(InvalidArgument, NotFound, TooLarge):  # it is not a name of that kind
            if place := await look_up(bus, name):
                place["query"]["asked"] = name
                return place
    return _place("search", words=name)


async def _hit(bus: Bus, hit: Hit) -> Row:
    row: Row = {name: hit.get(name) for name in ("type", "id", "entity", "project")}
    row["excerpt"] = rows.text(hit["excerpt"])
    if "post" in hit:
        event = {**hit["post"], "source_key": ids.slot_key(hit["entity"], "timeline")}
        row["post"] = rows.post(event, hit["position"], rows.LINE)
    elif "memory" in hit:
        row["memory"] = rows.memory(hit["memory"], rows.LINE)
    elif "work" in hit:
        row["work"] = rows.item(hit["work"])
    elif "claim" in hit:
        (row["claim"],) = await lists.held(bus, [hit["claim"]])
    return row


async def hits(bus: Bus, found: Found) -> Row:
    return rows.listing(found, [await _hit(bus, hit) for hit in found.rows]) | {
        "unsearched": found.unsearched
    }


async def search(bus: Bus, query: Query) -> Row:
    kind = cast(HitType | None, words(query, "type"))
    found = await bus.search(
        query.get("words", ""), types=[kind] if kind else None, limit=lists.ROWS, cursor=query.get("cursor")
    )
    return await hits(bus, found)
