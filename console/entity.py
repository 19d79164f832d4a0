"""An entity's page: its documents and their history, and what is special to an agent or a work item."""

import asyncio
from graphlib import TopologicalSorter

from acmi_bus.bus import Bus, NotFound
from acmi_bus.console import lists, rows
from acmi_bus.console.query import Query, number
from acmi_bus.console.rows import Row
from acmi_bus.schemas import ids

_ROWS = 20
_DEPENDENCIES, _DEPENDENTS = 60, 20  # a larger graph cannot be read


async def entity(bus: Bus, query: Query) -> Row:
    bus = bus.in_project(ids.ALL_PROJECTS)  # what is asked for by name is shown whole
    name, then = ids.entity(query.get("entity", "")), number(query, "position")
    namespace, _, own_id = name.partition(":")
    state, changes, posts, size = await asyncio.gather(
        bus.entities.get(name, events=1) if then is None else bus.history.state(name, position=then),
        bus.history.changes(name, limit=_ROWS, cursor=query.get("history_cursor")),
        lists.posts(bus, [name], query, _ROWS),
        bus.timeline.size(name),
    )
    fields = await bus.history.differences(name, changes.rows)
    special = (
        await {"agent": _agent, "work": _item}[namespace](bus, own_id, query)
        if namespace in ("agent", "work")
        else {}
    )
    is_written = changes.rows or size or state["profile"] is not None or state["signals"] is not None
    if not (is_written or special):
        raise NotFound(f"Not found: nothing has been written about {name}.")
    return special | {
        "entity": name,
        "profile": rows.document(state["profile"]),
        "signals": rows.document(state["signals"]),
        "changes": rows.listing(
            changes, [rows.change(row, fields.get(row["position"])) for row in changes.rows]
        ),
        "posts": posts | {"total": size},
    }


async def _agent(bus: Bus, name: str, query: Query) -> Row:
    said, held, absent, seat = await asyncio.gather(
        bus.history.said(name, limit=_ROWS, cursor=query.get("said_cursor")),
        bus.claims.list(holder=name, limit=_ROWS, cursor=query.get("claims_cursor")),
        bus.fleet.absent([name]),
        bus.windows.find(name),
    )
    if not (said.rows or said.next_cursor or held.rows or seat):
        return {}
    return {
        "agent": {
            "name": name,
            "alive": not absent,
            "is_window": bool(seat),
            "project": seat and seat.project,
        },
        "said": rows.listing(said, map(rows.stored_post, said.rows)),
        "claims": await lists.claims(bus, held),
    }


async def _item(bus: Bus, work_id: str, query: Query) -> Row:
    found, needed, dependents = await asyncio.gather(
        bus.work.get(work_id, events=1),
        bus.work.graph([work_id], limit=_DEPENDENCIES),
        bus.work.dependents(work_id),
    )
    if work_id not in needed.items:
        return {}
    drawn = dependents[:_DEPENDENTS]
    above = await bus.work.graph(drawn, limit=len(drawn)) if drawn else needed
    items = {name: rows.item(row) for name, row in (needed.items | above.items).items()}
    items |= {name: {"work_id": name, "title": name, "state": "missing"} for name in needed.missing}
    needs = {
        name: [other for other in others if other in items]
        for name, others in (needed.depends_on | above.depends_on).items()
    }
    documents = [each for each in (found.profile, found.signals) if isinstance(each, dict)]
    texts = {
        name: rows.text(each[name], rows.WHOLE)
        for each in documents
        for name in ("description", "result")
        if each.get(name)
    }
    claims = await lists.held(bus, [found.claim] if found.claim else [])
    return {
        "item": items[work_id] | texts | {"claim": claims[0] if claims else None},
        "graph": {
            "items": list(items.values()),
            "links": [
                (other, name)
                for name in TopologicalSorter(needs).static_order()
                for other in needs.get(name, ())
            ],
            "left_out": [*needed.left_out, *dependents[_DEPENDENTS:]],
        },
    }
