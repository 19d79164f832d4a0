"""Handoffs and requests for a human: ordinary posts that stay open until another post completes them."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from pydantic_core import from_json

from acmi_bus.bus.coordination.claims.holdings import DEADLINES
from acmi_bus.bus.core import Capability, Change, Draft, Entry, Part, Projection
from acmi_bus.bus.core.bucketed_set import BucketedSet
from acmi_bus.bus.core.indexes import IndexRow, padded, rows_between, rows_under
from acmi_bus.bus.redis import Read, each, reads, together
from acmi_bus.bus.state import posts
from acmi_bus.bus.state.chains import Chains
from acmi_bus.bus.state.directory import Directory
from acmi_bus.bus.state.rules import PostRule
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.coordination import DUE_MS, PostNotes, RequestAnswered, RequestEscalated, RequestRow
from acmi_bus.schemas.errors import TooLarge
from acmi_bus.schemas.events import KeyDeleted, TimelineAppended
from acmi_bus.schemas.values import digest
from acmi_bus.schemas.views import TimelineEvent

HANDOFF, HUMAN = "handoff", "human"
ASKS = {"handoff": HANDOFF, "handoff-request": HANDOFF, "hitl-required": HUMAN}
ANSWERS = {"handoff-ack": HANDOFF, "handoff-complete": HANDOFF, "hitl-resolved": HUMAN}

REQUESTS = "acmi-bus:requests"  # hash: position -> an open request
UNESCALATED = "acmi-bus:requests:unescalated"  # rows: due, position
INVOLVED = "acmi-bus:requests:involved"  # rows: agent, "asked" or "asking", family, due, position
_ANSWERED = "acmi-bus:requests:answered"  # set: topics, so that completing after an ack is no mistake
_BY_TOPIC = BucketedSet("acmi-bus:requests:by-topic")
_BY_TIMELINE = BucketedSet("acmi-bus:requests:by-timeline")

_ACCEPTS = "handoff-ack"
_SUMMARY_CHARACTERS = 300
_LISTED = 10

handoffs = Projection()


def open_key(family: str) -> str:
    return f"acmi-bus:requests:open:{family}"  # rows: due, position


def topic_of(request: Mapping[str, Any]) -> str:
    """What an answer must name. It is a digest, because it outlives the deletion of the posts."""
    return digest((ASKS[request["kind"]], request["correlationId"]))


def _topics_answered(post: Mapping[str, Any]) -> list[str]:
    named = (post.get("correlationId"), post.get("parentCorrelationId"))
    return [digest((ANSWERS[post["kind"]], name)) for name in dict.fromkeys(named) if name]


def read_requests(rows: Sequence[IndexRow]) -> Read[list[dict[str, Any] | None]]:
    """The open requests that these rows of an index name, each once."""
    return reads.fields(REQUESTS, list(dict.fromkeys(row.last for row in rows)), from_json)


def request_row(request: dict[str, Any] | None, now_ms: int) -> RequestRow | None:
    return None if request is None else cast(RequestRow, request | {"overdue": request["due"] <= now_ms})


def rows_of(requests: Sequence[dict[str, Any] | None], now_ms: int) -> list[RequestRow]:
    return [row for request in requests if (row := request_row(request, now_ms))]


def _place(request: Mapping[str, Any]) -> str:
    return f"{padded(request['due'])}\t{padded(request['position'])}"


def _asked(request: Mapping[str, Any]) -> list[str]:
    """Once one agent has accepted it, it is that agent's."""
    accepter = ids.agent_of(request.get("accepted_by", ""))
    return [accepter] if accepter else list(request["to"])


def _set_open(view: Draft, request: dict[str, Any], is_open: bool) -> None:
    family, place, field = ASKS[request["kind"]], _place(request), padded(request["position"])
    rows = [(open_key(family), place), (UNESCALATED, place)]
    rows += [(INVOLVED, f"{agent}\tasked\t{family}\t{place}") for agent in _asked(request)]
    if sender := ids.agent_of(request["source"]):
        rows.append((INVOLVED, f"{sender}\tasking\t{family}\t{place}"))
    for key, row in rows:
        (view.index if is_open else view.unindex)(key, row)
    _BY_TOPIC.set(view, topic_of(request), field, present=is_open)
    _BY_TIMELINE.set(view, request["source_key"], field, present=is_open)
    if is_open:
        view.put(REQUESTS, field, request)
    else:
        view.remove(REQUESTS, field)


def _close(view: Draft, fields: Sequence[str]) -> None:
    for field in fields:
        if request := view.get(REQUESTS, field):
            _set_open(view, request, False)


@handoffs.on(TimelineAppended)
def _posted(view: Draft, entry: Entry) -> None:
    kind = entry.data["event"]["kind"]
    if kind in ASKS:
        event = posts.event_of(entry)
        summary = event["summary"]
        request = {
            "correlationId": event["correlationId"],
            "kind": kind,
            "source": event["source"],
            "to": entry.data.get("addressees")
            or entry.data.get("recipients")
            or _addressee(entry.data["key"], event["source"]),
            "summary": summary
            if len(summary) <= _SUMMARY_CHARACTERS
            else f"{summary[:_SUMMARY_CHARACTERS]}…",
            "source_key": entry.data["key"],
            "position": entry.position,
            "ts": event["ts"],
            "due": event.get("due", int(event["ts"]) + DUE_MS),
            "escalated": False,
        }
        if project := ids.project_in(event.get("project")):
            request["project"] = project
        _set_open(view, request, True)
        view.wake(DEADLINES)
    elif kind in ANSWERS and not entry.data.get("keeps_open"):
        _answer(view, _topics_answered(entry.data["event"]))


def _addressee(key: str, source: str) -> list[str]:
    """A request that names nobody, left on another agent's own timeline, is for that agent."""
    namespace, _, name = ids.entity_of(key).partition(":")
    return [name] if namespace == "agent" and name != ids.agent_of(source) else []


@handoffs.on(RequestAnswered)
def _answered(view: Draft, entry: Entry) -> None:
    if not (agent := entry.data.get("accepted_by")):
        return _answer(view, entry.data["topics"])
    for topic in entry.data["topics"]:
        for field in _BY_TOPIC.members(view, topic):
            if request := view.get(REQUESTS, field):
                view.add(_ANSWERED, topic)
                _set_open(view, request, False)
                _set_open(view, request | {"accepted_by": agent}, True)
                if request["escalated"]:
                    view.unindex(UNESCALATED, _place(request))


def _answer(view: Draft, topics: Sequence[str]) -> None:
    for topic in topics:
        if fields := _BY_TOPIC.members(view, topic):
            view.add(_ANSWERED, topic)
            _close(view, fields)


@handoffs.on(RequestEscalated)
def _escalated(view: Draft, entry: Entry) -> None:
    field = padded(entry.data["request"])
    if request := view.get(REQUESTS, field):
        view.put(REQUESTS, field, request | {"escalated": True})
        view.unindex(UNESCALATED, _place(request))


@handoffs.on(KeyDeleted)
def _deleted(view: Draft, entry: Entry) -> None:
    _close(view, _BY_TIMELINE.members(view, entry.data["target"]))


class Requests(Capability, PostRule):
    """A request is direct mail to whoever it is for."""

    _directory = Part(Directory)

    def applies_to(self, request: TimelineAppended) -> bool:
        return request.event["kind"] in ASKS

    async def before(self, request: TimelineAppended) -> Change:
        """An `@word` that is no agent's name does not take a request from one that is."""
        named = request.recipients or []
        own = [] if request.event.get("to") else _addressee(request.key, request.event["source"])
        unknown = await self._directory.unknown(named)
        addressees = list(dict.fromkeys([*own, *(name for name in named if name not in unknown)]))
        request.addressees = addressees if addressees and unknown else None
        request.recipients = list(dict.fromkeys([*own, *named])) or None
        return Change([])


class Answers(Capability, PostRule):
    _chains = Part(Chains)

    def applies_to(self, answer: TimelineAppended) -> bool:
        return answer.event["kind"] in ANSWERS

    async def before(self, answer: TimelineAppended) -> Change:
        """An answer with no id is linked to its author's only request."""
        post = answer.event
        if not _topics_answered(post):
            own = await self._open_for(post)
            names = {request["correlationId"] for request in own}
            if len(names) != 1 or len(own) == _LISTED:
                return Change([])
            post["parentCorrelationId"] = names.pop()
        elif "parentCorrelationId" not in post and (parent := await self._request_above(post)):
            post["parentCorrelationId"] = parent
        topics = _topics_answered(post)
        askers = {ids.agent_of(request["source"]) for request in await self._requests_about(topics)}
        askers -= {ids.agent_of(post["source"])}
        answer.recipients = (
            list(dict.fromkeys([*(answer.recipients or ()), *sorted(filter(None, askers))])) or None
        )
        answer.keeps_open = post["kind"] == _ACCEPTS or None
        accepter = post["source"].removeprefix("agent:") if answer.keeps_open else None
        return Change([RequestAnswered(topics=topics, accepted_by=accepter)], touches=topics)

    async def _requests_about(self, topics: Sequence[str]) -> list[dict[str, Any]]:
        places = [place for topic in topics for place in await _BY_TOPIC.read(self._engine.views, topic)]
        found = await self._get(reads.fields(REQUESTS, places[: limits.PAGE_ROWS], from_json), fresh=False)
        return list(filter(None, found))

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
        is_open, is_answered = (
            reads.test("HEXISTS", _BY_TOPIC.key, topic),
            reads.test("SISMEMBER", _ANSWERED, topic),
        )
        return any(await self._get(together(is_open, is_answered)))

    async def after(self, stored: TimelineEvent) -> PostNotes:
        """If it matched nothing, the open requests: its author's, or else all."""
        matched, anyones = await self._get(
            together(
                reads.are_members(_ANSWERED, _topics_answered(stored)),
                rows_between(open_key(ANSWERS[stored["kind"]]), "", None, _LISTED),
            )
        )
        return (
            {}
            if any(matched)
            else {"open_requests": await self._open_for(stored) or await self._seen(anyones)}
        )

    async def _open_for(self, answer: Mapping[str, Any]) -> list[RequestRow]:
        """A handoff is answered by its receiver; a person's decision may be relayed by the asker."""
        agent, family = ids.agent_of(answer["source"]), ANSWERS[answer["kind"]]
        if agent is None:
            return []
        roles = ("asked",) if family == HANDOFF else ("asked", "asking")
        found = await self._get(
            each(rows_under(INVOLVED, f"{agent}\t{role}\t{family}", _LISTED) for role in roles)
        )
        return await self._rows([row for rows in found for row in rows][:_LISTED])

    async def _seen(self, found: Sequence[IndexRow]) -> list[RequestRow]:
        return [row for row in await self._rows(found) if self._caller.sees(row.get("project"))]

    async def _rows(self, found: Sequence[IndexRow]) -> list[RequestRow]:
        return rows_of(await self._get(read_requests(found)), self._engine.views.now_ms())
