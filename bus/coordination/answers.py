"""Which open requests an answer is for, and who may give it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import from_json

from acmi_bus.bus.coordination.handoffs import (
    ACCEPTS,
    ANSWERS,
    ASKS,
    BY_TOPIC,
    HANDOFF,
    HUMAN,
    INVOLVED,
    QUESTION,
    REQUESTS,
    RESOLVES,
    open_key,
    read_request,
    read_requests,
    rows_of,
    topic_of,
    topics_answered,
    was_answered,
)
from acmi_bus.bus.core import Capability, Change, Entries, Part, Snapshot
from acmi_bus.bus.core.indexes import IndexRow, rows_between, rows_under
from acmi_bus.bus.mail import notices
from acmi_bus.bus.mail.feeds import Feeds
from acmi_bus.bus.redis import each, reads, together
from acmi_bus.bus.state.chains import Chains, Parents
from acmi_bus.bus.state.rules import PostRule
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.coordination import PostNotes, RequestAnswered, RequestRow
from acmi_bus.schemas.errors import Conflict, Forbidden, InvalidArgument, TooLarge
from acmi_bus.schemas.events import Event, TimelineAppended
from acmi_bus.schemas.values import check_position, digest
from acmi_bus.schemas.views import TimelineEvent

POSITION_FIELD = "requestPosition"  # of an answer: the one request that it is for

_LISTED = 10

type Request = dict[str, Any]


def _tell_askers(post: TimelineAppended, requests: Sequence[Request]) -> None:
    """What the bus asked, it asked on behalf of those whom it told."""
    askers = {
        name
        for request in requests
        for name in (
            request["to"] if request["source"] == notices.SOURCE else [ids.member_of(request["source"])]
        )
        if name and name != ids.member_of(post.event["source"])
    }
    post.recipients = list(dict.fromkeys([*(post.recipients or ()), *sorted(askers)])) or None


def _refusal(request: Request) -> Forbidden:
    position, asker = request["position"], request["source"]
    if request["kind"] == QUESTION:
        return Forbidden(
            f"only a person, or {asker} who asked it, can close the question at position {position}; "
            "to comment on it, post with another kind"
        )
    whose = request.get("accepted_by") or ", ".join(request["to"][:_LISTED])
    return Forbidden(
        f"the handoff at position {position} is for {whose}; only they, {asker} or a person can answer it"
    )


class _Rule(Capability, PostRule):
    async def _open_under(self, topics: Sequence[str]) -> Snapshot[list[Request | None]]:
        """Oldest first."""
        places = [place for topic in topics for place in await BY_TOPIC.read(self._engine.views, topic)]
        return await self._read(reads.fields(REQUESTS, sorted(places)[: limits.PAGE_ROWS], from_json))

    def _still_open(self, questions: Sequence[Request]) -> PostNotes:
        rows = rows_of(questions[:_LISTED], self._engine.views.now_ms())
        return {"still_open": rows} if rows else {}


class Replies(_Rule):
    """An ordinary reply reaches whom it answers. It may be a query, so it closes no request."""

    _parents = Part(Parents)

    def applies_to(self, reply: TimelineAppended) -> bool:
        post = reply.event
        # Agents give one id to every post of a task, so of theirs only a child counts as a reply.
        names_one = "parentCorrelationId" in post or (
            "correlationId" in post and ids.is_person(post["source"])
        )
        return names_one and post["kind"] not in ANSWERS and post["kind"] not in ASKS

    async def before(self, reply: TimelineAppended) -> Change[PostNotes]:
        topics = topics_answered({**reply.event, "kind": RESOLVES})
        if any(await self._get(reads.fields(BY_TOPIC.key, topics, bool))):
            questions = list(filter(None, (await self._open_under(topics)).value))
            _tell_askers(reply, questions)
            return Change([], result=self._still_open(questions))
        post = reply.event
        if "parentCorrelationId" in post and "to" not in post:
            writer = ids.member_of(post["source"])
            source = await self._parents.source_answered(post["parentCorrelationId"], writer)
            if source and source != notices.SOURCE:
                _tell_askers(reply, [{"source": source}])
        return Change([])


class Answers(_Rule):
    _chains = Part(Chains)
    _entries = Part(Entries)
    _feeds = Part(Feeds)

    def applies_to(self, answer: TimelineAppended) -> bool:
        return answer.event["kind"] in ANSWERS

    decides = applies_to

    async def before(self, answer: TimelineAppended) -> Change[PostNotes]:
        post: Any = answer.event
        if post.get("unverified"):
            self._caller.check_person(None, "answer in a person's name, as with `acmi-bus answer`", "source")
        snapshot = await self._named_by(post)
        named = list(filter(None, snapshot.value))
        chosen = await self._permitted(post["source"], named)
        if named and not chosen:
            raise _refusal(named[0])
        notes = PostNotes()
        if chosen and post["kind"] == RESOLVES:
            # One answer must not approve a second question that happens to have the same id.
            chosen = [max(chosen, key=lambda question: _likeness(answer, question))]
            post[POSITION_FIELD] = chosen[0]["position"]
            notes = self._still_open([question for question in named if question is not chosen[0]])
        answer.answers = [request["position"] for request in chosen]
        if not chosen:
            return Change([])
        _tell_askers(answer, chosen)
        topics = list(dict.fromkeys(map(topic_of, chosen)))
        accepter = post["source"].removeprefix("agent:") if post["kind"] == ACCEPTS else None
        subjects = [f"the request at position {position}" for position in answer.answers]
        answered = RequestAnswered(topics=topics, requests=answer.answers, accepted_by=accepter)
        events = [answered, *([] if accepter else await self._marks(chosen))]
        return Change(events, [snapshot.unchanged(*subjects)], [*topics, *subjects], result=notes)

    async def _marks(self, closed: Sequence[Request]) -> list[Event]:
        """A closed request is no longer unread mail for the people whom it asked."""
        asked = defaultdict[str, set[int]](set)
        for request in closed:
            for person in filter(ids.is_person, request["to"]):
                asked[person].add(request["position"])
        return [event for person in asked for event in await self._feeds.marks(person, asked[person])]

    async def _named_by(self, post: Any) -> Snapshot[list[Request | None]]:
        """Fills in the answer's parent. One with no id is linked to its author's only request."""
        if POSITION_FIELD in post:
            return await self._at(check_position(post[POSITION_FIELD], POSITION_FIELD), post)
        if not topics_answered(post):
            own = await self._open_for(post)
            names = {request["correlationId"] for request in own}
            if len(names) == 1 and len(own) < _LISTED:
                post["parentCorrelationId"] = names.pop()
        elif "parentCorrelationId" not in post and (parent := await self._request_above(post)):
            post["parentCorrelationId"] = parent
        return await self._open_under(topics_answered(post))

    async def _at(self, position: int, post: Any) -> Snapshot[list[Request | None]]:
        snapshot = await self._read(each([read_request(position)]))
        if (request := snapshot.value[0]) is None:
            raise Conflict(
                f"the request at position {position} is not open; it may have been answered already"
            )
        if ASKS[request["kind"]] != ANSWERS[post["kind"]]:
            raise InvalidArgument(f"{post['kind']} does not answer a {request['kind']}", field="kind")
        post["parentCorrelationId"] = request["correlationId"]
        return snapshot

    async def _permitted(self, source: str, requests: Sequence[Request]) -> list[Request]:
        """An agent counts as who it is, whatever source it gives."""
        if ids.is_person(source):
            return list(requests)
        name = self._caller.agent or source.removeprefix("agent:")

        def is_party(request: Request) -> bool:
            if name == request["source"].removeprefix("agent:"):
                return True
            receivers = [request["accepted_by"]] if "accepted_by" in request else request["to"]
            is_receiver = not receivers or name in receivers or self._caller.group in receivers
            return is_receiver and ASKS[request["kind"]] == HANDOFF

        others = [request["position"] for request in requests if not is_party(request)]
        # It may have asked under another source.
        written = {entry.position for entry in await self._entries.at(others) if entry.author == name}
        return [request for request in requests if is_party(request) or request["position"] in written]

    async def _request_above(self, answer: Mapping[str, Any]) -> str | None:
        """The request that an earlier event gave as the parent of this answer's id."""
        name, family = answer["correlationId"], ANSWERS[answer["kind"]]
        if await self._is_request(family, name):
            return None
        try:
            events = (await self._chains.get(name, limit=limits.PAGE_ROWS)).rows
        except TooLarge:
            return None
        parents = (event.get("parentCorrelationId") for event in events if event["correlationId"] == name)
        parent = next(filter(None, parents), None)
        return parent if parent and await self._is_request(family, parent) else None

    async def _is_request(self, family: str, correlation_id: str) -> bool:
        """Open or answered."""
        topic = digest((family, correlation_id))
        return any(await self._get(together(reads.test("HEXISTS", BY_TOPIC.key, topic), was_answered(topic))))

    async def after(self, stored: TimelineEvent) -> PostNotes:
        """If it matched nothing, the open requests: its author's, or else all."""
        matched, anyones = await self._get(
            together(
                each(map(was_answered, topics_answered(stored))),
                rows_between(open_key(ANSWERS[stored["kind"]]), "", None, _LISTED),
            )
        )
        if any(matched):
            return {}
        return {"open_requests": await self._open_for(stored) or await self._seen(anyones)}

    async def _open_for(self, answer: Mapping[str, Any]) -> list[RequestRow]:
        """A handoff is answered by its receiver; a person's decision may be relayed by the asker."""
        name, family = ids.member_of(answer["source"]), ANSWERS[answer["kind"]]
        if name is None:
            return []
        role = "asking" if family == HUMAN and not ids.is_person(name) else "asked"
        return await self._rows(await self._get(rows_under(INVOLVED, f"{name}\t{role}\t{family}", _LISTED)))

    async def _seen(self, found: Sequence[IndexRow]) -> list[RequestRow]:
        return [row for row in await self._rows(found) if self._caller.sees(row.get("project"))]

    async def _rows(self, found: Sequence[IndexRow]) -> list[RequestRow]:
        return rows_of(await self._get(read_requests(found)), self._engine.views.now_ms())


def _likeness(answer: TimelineAppended, question: Request) -> tuple[bool, ...]:
    """Of questions with one id, an answer is for the one that it is most like, and then for the oldest."""
    return (
        ids.agent_of(question["source"]) in (answer.recipients or ()),
        question["source_key"] == answer.key,
        question.get("project") == ids.project_in(answer.event.get("project")),
    )
