"""What waits for the person: the bar's count, the inbox, and the news for a notification."""

import asyncio
from contextlib import suppress

from acmi_bus.bus import Bus, Unavailable
from acmi_bus.console import lists, rows
from acmi_bus.console.query import Query, number
from acmi_bus.console.rows import Row
from acmi_bus.schemas import ids, limits

_SUGGESTED_AGENTS = 100


async def pulse(bus: Bus) -> Row:
    now = await bus.log.pulse()
    found: Row = {
        "tenant": bus.settings.tenant,
        "head": now["head"],
        "now_ms": now["now"],
        "lag": max(group["lag"] for group in now["groups"].values()),
        "lag_seconds": max(group["lag_s"] for group in now["groups"].values()),
        "parked": now["parked_count"],
        "agents": [],
        "projects": [],
    }
    with suppress(Unavailable):  # the views are stuck, and the page itself will say why
        questions, mail, agents = await asyncio.gather(
            bus.people.questions(limit=1),
            bus.people.mail(limit=limits.PAGE_ROWS),
            bus.fleet.agents(limit=_SUGGESTED_AGENTS),
        )
        found["waiting"] = (questions.total or 0) + len(mail.rows)
        found["agents"] = sorted(
            {row.get(name) for row in agents.rows for name in ("agent_id", "group")} - {None}, key=str
        )
        found["projects"] = sorted({row["project"] for row in agents.rows if "project" in row})
    return found


async def inbox(bus: Bus, query: Query) -> Row:
    questions, mail = await asyncio.gather(
        bus.people.questions(limit=lists.ROWS, cursor=query.get("questions_cursor")),
        bus.people.mail(limit=lists.ROWS, cursor=query.get("mail_cursor")),
    )
    return {
        "questions": await lists.requests(bus, questions),
        "mail": rows.listing(mail, [rows.post(each.event, each.position) for each in mail.rows]),
        "cursors": [each.cursor for each in mail.rows],
    }


async def news(bus: Bus, query: Query) -> Row:
    """The open questions and unread mail between two positions, in every project."""
    after, through = number(query, "after") or 0, number(query, "through") or 0
    questions, mail = await asyncio.gather(
        bus.people.questions(limit=limits.PAGE_ROWS),
        bus.people.mail(limit=limits.PAGE_ROWS, cursor=str(after)),
    )
    events = [(row["position"], ids.speaker_of(row), row["summary"]) for row in questions.rows]
    events += [(each.position, ids.speaker_of(each.event), each.event["summary"]) for each in mail.rows]
    fresh = [
        {"position": position, "source": rows.text(source), "summary": rows.text(summary)}
        for position, source, summary in sorted(events)
        if after < position <= through
    ]
    return {"first": fresh[0] if fresh else None, "total": len(fresh)}
