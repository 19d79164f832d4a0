"""What waits for the person: the bar's count, the inbox, and the news for a notification."""

import asyncio
from contextlib import suppress
from itertools import takewhile

from acmi_bus.bus import Bus, Mail, Message, Unavailable
from acmi_bus.console import lists, rows
from acmi_bus.console.query import Query, number
from acmi_bus.console.rows import Row
from acmi_bus.schemas import ids, limits

_SUGGESTED_AGENTS = 100


async def _mail(bus: Bus, limit: int, cursor: str | None = None) -> Mail:
    """An agent's token has no person, and its agent's mail is not the console's to show."""
    if bus.caller.person is None:
        return Mail([], 0, [])
    return await bus.inbox().read(order="direct_only", limit=limit, cursor=cursor)


def _is_question(message: Message) -> bool:
    return message.event["kind"] == "hitl-required"


def _letters(mail: Mail) -> list[Message]:
    """A question that names the person is mail too, but is shown and counted among the questions."""
    return [message for message in mail.messages if not _is_question(message)]


async def clear_questions(bus: Bus) -> None:
    """Marks those at the front of the inbox as read, or in time they would hide the mail behind them."""
    if questions := list(takewhile(_is_question, (await _mail(bus, limits.UNREAD_COUNT)).messages)):
        await questions[-1].ack()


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
            bus.fleet.needs_human(limit=1),
            _mail(bus, limits.UNREAD_COUNT),
            bus.fleet.agents(limit=_SUGGESTED_AGENTS),
        )
        found["waiting"] = (questions.total or 0) + len(_letters(mail))
        found["agents"] = sorted(
            {row.get(name) for row in agents.rows for name in ("agent_id", "group")} - {None}, key=str
        )
        found["projects"] = sorted({row["project"] for row in agents.rows if "project" in row})
    return found


async def inbox(bus: Bus, query: Query) -> Row:
    questions, mail = await asyncio.gather(
        bus.fleet.needs_human(limit=lists.ROWS, cursor=query.get("questions_cursor")),
        _mail(bus, limits.UNREAD_COUNT),
    )
    return {
        "questions": await lists.requests(bus, questions),
        "mail": [rows.post(message.event, message.position) for message in _letters(mail)],
        "has_more_mail": len(mail.messages) == limits.UNREAD_COUNT,
        "ack_token": mail.ack_token,
    }


async def news(bus: Bus, query: Query) -> Row:
    """The open questions and unread mail between two positions, in every project."""
    after, through = number(query, "after") or 0, number(query, "through") or 0
    questions, mail = await asyncio.gather(
        bus.fleet.needs_human(limit=limits.PAGE_ROWS), _mail(bus, limits.UNREAD_COUNT, str(after))
    )
    events = [(row["position"], ids.speaker_of(row), row["summary"]) for row in questions.rows]
    events += [(each.position, ids.speaker_of(each.event), each.event["summary"]) for each in _letters(mail)]
    fresh = [
        {"position": position, "source": rows.text(source), "summary": rows.text(summary)}
        for position, source, summary in sorted(events)
        if after < position <= through
    ]
    return {"first": fresh[0] if fresh else None, "total": len(fresh)}
