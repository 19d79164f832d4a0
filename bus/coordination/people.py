"""People: what waits for them, and their answers."""

from functools import partial
from typing import Any, Unpack

from acmi_bus.bus.coordination import handoffs
from acmi_bus.bus.coordination.answers import POSITION_FIELD
from acmi_bus.bus.coordination.listed import Lists, open_requests
from acmi_bus.bus.coordination.work.news import STATUS_OF_CHOICE, WorkNews
from acmi_bus.bus.core import Capability, Entries, Part, WriteOptions
from acmi_bus.bus.mail import notices
from acmi_bus.bus.mail.inbox import Inbox, Mail, Message
from acmi_bus.bus.redis import reads
from acmi_bus.bus.state import posts
from acmi_bus.bus.state.directory import PEOPLE
from acmi_bus.bus.state.documents import Signals
from acmi_bus.bus.state.timelines import Posted, Timelines
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.coordination import RequestRow
from acmi_bus.schemas.errors import InvalidArgument, NotFound, quoted
from acmi_bus.schemas.paging import Page
from acmi_bus.schemas.values import check_count, check_position


class People(Capability):
    """The questions that wait for a person. `Bus.as_person` gives a handle that can answer them."""

    _entries = Part(Entries)
    _lists = Part(Lists)
    _news = Part(WorkNews)
    _signals = Part(Signals)
    _timelines = Part(Timelines)

    async def names(self) -> list[str]:
        """Those who have acted on this bus, or been written to; at most 1,000."""
        return sorted(await self._get(reads.names("SRANDMEMBER", PEOPLE, limits.PAGE_ROWS)))

    async def questions(self, *, limit: int = 50, cursor: str | None = None) -> Page[RequestRow]:
        """The open ones, soonest due first."""
        now_ms = await self._news.announce()  # that of a failed item may be waiting to be posted
        return await self._lists.page(
            open_requests(handoffs.HUMAN, now_ms), check_count(limit, "limit"), cursor
        )

    async def mail(self, *, limit: int = 50, cursor: str | None = None) -> Page[Message]:
        """The person's unread direct mail, oldest first, without what `questions` lists. An agent has none.

        The total is None once 1,000 messages wait, or 4 MiB.
        """
        limit = check_count(limit, "limit")
        if self._caller.person is None:
            return Page.of([], False, str, 0)
        read = partial(Inbox(self._handle, None).read, order="direct_only", limit=limits.PAGE_ROWS)
        mail = await read()
        total = None if mail.is_cut else len(self._without_questions(mail))
        if cursor:
            mail = await read(cursor=cursor)
        messages = self._without_questions(mail)
        following = mail.messages[-1].cursor if mail.is_cut else None
        return Page(messages, following, lambda count: messages[count - 1].cursor or "", total).first(limit)

    def _without_questions(self, mail: Mail) -> list[Message]:
        return [
            each
            for each in mail.messages
            if each.event["kind"] != handoffs.QUESTION and self._caller.sees(each.event.get("project"))
        ]

    async def reply(self, position: int, text: str, **options: Unpack[WriteOptions]) -> Posted:
        """Post under the post at this position, as direct mail to its writer. A request stays open."""
        earlier = await self._timelines.at(position)
        writer = ids.member_of(str(earlier.event["source"]))
        return await self._timelines.append(
            earlier.entity,
            kind="reply",
            summary=text,
            parent_correlation_id=earlier.event["correlationId"] or None,
            to=[writer] if writer and writer != (self._caller.person or self._caller.agent) else None,
            project=ids.project_in(earlier.event.get("project")) or ids.ALL_PROJECTS,
            **options,
        )

    async def request(self, position: int) -> RequestRow | None:
        """The question or handoff at this position, with its whole summary; None unless it is open."""
        snapshot = await self._read(handoffs.read_request(check_position(position, "position")))
        if row := handoffs.request_row(snapshot.value, snapshot.now_ms):
            row["summary"] = (await self._asked_at(position))["summary"]
        return row

    async def answer(
        self,
        position: int,
        text: str | None = None,
        *,
        choice: str | None = None,
        **options: Unpack[WriteOptions],
    ) -> Posted:
        """Close the question or handoff at this position, and no other. Its asker gets direct mail.

        Give `text`, one of the question's choices, or both. Raises Conflict if it is closed already.
        """
        asked = await self._asked_at(check_position(position, "position"))
        offered = {name.casefold(): name for name in asked["choices"]}
        text = (text or "").strip()
        if choice is None and text.casefold() in offered:
            choice, text = text, ""
        if choice is not None:
            if choice.strip().casefold() not in offered:
                offers = ", ".join(map(quoted, offered.values())) or "no choices"
                raise InvalidArgument(f"this request offers {offers}", field="choice")
            choice = offered[choice.strip().casefold()]
        elif not text:
            raise InvalidArgument("say what the answer is", field="text")
        entity = ids.entity_of(asked["key"])
        post = partial(
            self._timelines.append,
            entity,
            kind=handoffs.RESOLVES if asked["kind"] == handoffs.QUESTION else handoffs.COMPLETES,
            summary=": ".join(filter(None, (choice, text))),
            project=ids.project_in(asked.get("project")) or ids.ALL_PROJECTS,
            extra={POSITION_FIELD: position} | ({"choice": choice} if choice else {}),
        )
        if asked["source"] != notices.SOURCE or choice not in STATUS_OF_CHOICE:
            return await post(**options)
        # The bus asked about a failed item, and no agent waits to act on the answer.
        calls = [self._signals.update(entity, {"status": STATUS_OF_CHOICE[choice]}), post()]
        posted: Posted = (await self._handle.writer.batch(calls, options))[-1]
        return posted

    async def _asked_at(self, position: int) -> dict[str, Any]:
        is_stored = 0 < position <= await self._engine.log.head()
        for entry in await self._entries.undeleted_at([position]) if is_stored else ():
            if entry.data.get("event", {}).get("kind") in handoffs.ASKS:
                return {
                    **posts.event_of(entry),
                    "key": entry.data["key"],
                    "choices": entry.data.get("choices", ()),
                }
        raise NotFound(f"there is no question or handoff at position {position}", field="position")
