"""Tells agents what concerns them about work items.

The view lists what is owed. Whoever looks first, a reader of an inbox or a worker, posts it: on condition
that nobody else has, so each notice is given once.
"""

from dataclasses import replace
from typing import Any, cast

from acmi_bus.bus.coordination import handoffs
from acmi_bus.bus.coordination.claims import resources
from acmi_bus.bus.coordination.claims.holdings import subject_of
from acmi_bus.bus.coordination.group_mail import address_windows
from acmi_bus.bus.coordination.window_names import open_windows
from acmi_bus.bus.coordination.work.items import NEWS, Item, document_keys, read_items
from acmi_bus.bus.coordination.work.statuses import CANCELLED, FAILED, OPEN
from acmi_bus.bus.core import Capability, Change, Part, Snapshot
from acmi_bus.bus.core.indexes import first_number, rows_between
from acmi_bus.bus.mail.notices import Notices, notice
from acmi_bus.bus.mail.rules import InboxRule
from acmi_bus.bus.redis import Read
from acmi_bus.bus.state.directory import Directory
from acmi_bus.schemas import ids
from acmi_bus.schemas.coordination import RequestAnswered, WorkAnnounced
from acmi_bus.schemas.events import SignalsWritten, TimelineAppended

STATUS_OF_CHOICE = {"Retry": OPEN, "Cancel": CANCELLED}  # what a person can answer about a failed item

_SUBJECT = "the news of work"
_NEWS_PER_WRITE = 100
_SUMMARIES = {
    "assigned": "{} has been assigned to you.",
    "unblocked": "{} is yours, and all that it waited for is done.",
    "done": "{}, which you created, is done.",
}


class WorkNews(Capability, InboxRule):
    _directory = Part(Directory)
    _notices = Part(Notices)

    def next_due(self, agent: str) -> Read[int | None]:
        return first_number(NEWS)

    async def send_due(self, agent: str) -> None:
        await self.announce()

    async def announce(self) -> int:
        """Returns Redis's time at the fresh read that found nothing more to post."""
        while (owed := await self._read(first_number(NEWS))).value is not None and not self._caller.read_only:
            await self._notices.write(self._decide)
        return owed.now_ms

    async def _decide(self) -> Change:
        owed = await self._read(rows_between(NEWS, "", None, _NEWS_PER_WRITE))
        if not owed.value:
            return Change([])
        news = list(dict.fromkeys((row.split("\t")[1], row.last) for row in owed.value))
        found = await self._read(read_items([work_id for _, work_id in news]))
        changes = [Change([WorkAnnounced(news=[*owed.value])], [owed.unchanged(_SUBJECT)], [_SUBJECT])]
        for (kind, work_id), item in zip(news, found.value, strict=True):
            if kind in _SUMMARIES:
                changes.append(await self._tell(kind, work_id, item))
            elif (kind == "failed") == (item.state == "failed"):  # otherwise later news overtakes it
                changes.append(_failure(work_id, item, found) if kind == "failed" else _recovery(work_id))
        return replace(Change.join(changes), essential=True)

    async def _tell(self, kind: str, work_id: str, item: Item) -> Change:
        owner = item.facts.get("owner")
        agent = {"assigned": owner, "unblocked": item.holder or owner, "done": item.creator}[kind]
        is_stale = item.state != "done" if kind == "done" else not item.is_unfinished
        # An owner may be any text, such as a team's name.
        if is_stale or not agent or not agent.isprintable() or await self._directory.unknown([agent]):
            return Change([])
        summary, payload = _SUMMARIES[kind].format(resources.WORK + work_id), {"work_id": work_id}
        told = notice(
            ids.entity_of_member(agent),
            [agent],
            item.project,
            kind=f"work-{kind}",
            summary=summary,
            payload=payload,
        )
        address_windows(cast(TimelineAppended, told.events[0]), await open_windows(self._engine.store))
        return told


def _request_id(work_id: str) -> str:
    return f"failed-{work_id}"


def _failure(work_id: str, item: Item, snapshot: Snapshot[Any]) -> Change:
    resource, signals_key = resources.WORK + work_id, document_keys(work_id)[1]
    how = f"{item.failures} times" if item.failures > 1 else "for good"
    asked = notice(
        resource,
        [item.creator],
        item.project,
        kind="hitl-required",
        correlationId=_request_id(work_id),
        summary=f"{resource} has failed {how}; its timeline says why. "
        "Set its status to open to try again, or to cancelled.",
        payload={"reason": "failed", "work_id": work_id},
        choices=list(STATUS_OF_CHOICE),
    )
    marked = (
        []
        if item.meaning == FAILED
        else [SignalsWritten(key=signals_key, value={"status": FAILED}, mode="merge")]
    )
    return Change.join(
        [Change(marked, [snapshot.unchanged(subject_of(resource), *document_keys(work_id))]), asked]
    )


def _recovery(work_id: str) -> Change:
    topic = handoffs.topic_of({"kind": "hitl-required", "correlationId": _request_id(work_id)})
    return Change([RequestAnswered(topics=[topic])], touches=[topic])
