"""Correlation chains: the tree of events that `parentCorrelationId` links, across entities."""

import re
from bisect import bisect_right
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from sys import intern
from typing import Annotated, Any, NamedTuple

from pydantic import Field
from pydantic_core import to_json

from acmi_bus.bus.core import Capability, Draft, Engine, Entries, Entry, Part, Projection
from acmi_bus.bus.core.chunks import slices
from acmi_bus.bus.core.graph import FOLLOWED, NODES, Graph, hashed
from acmi_bus.bus.core.outlines import outlined
from acmi_bus.bus.state import posts
from acmi_bus.bus.state.posts import StoredPost
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.errors import TooLarge
from acmi_bus.schemas.events import MemberAdopted, TimelineAppended
from acmi_bus.schemas.paging import Page, decode_cursor, encode_cursor
from acmi_bus.schemas.values import check_count
from acmi_bus.schemas.views import ChainEvent

# Each id is a node. Its targets are the positions of its events, and its parents' and children's ids.
# That only finds the events to read: the tree is made from the events themselves.
GRAPH = Graph("acmi-bus:chain:graph")
_LINKED = 2**38  # in a target: its low bits are the position of an event that may have a parent

_REMEMBERED_CHAINS = 8
_ANSWERABLE_POSTS = 20
_Position = Annotated[int, Field(ge=0, lt=limits.POSITIONS)]
_ID = re.compile(rf"[^\x00-\x1f\x7f\ud800-\udfff]{{1,{limits.LABEL_CHARACTERS}}}")

chains = Projection()


def _target(name: str) -> int:
    """A generated id's node is its position, which saves an edge."""
    position = posts.generated_position(name)
    return FOLLOWED | (_LINKED | position if position and position < NODES else hashed(name))


def _ids_in(entry: Entry, event: Mapping[str, Any]) -> tuple[str, str | None] | None:
    """A post's own id and its parent's. Another program's may be anything."""
    own, parent = event["correlationId"], event.get("parentCorrelationId")
    if entry.type == MemberAdopted.event_type:
        parent = parent or event.get("parent_correlation_id")
    return (own, parent if parent != own and _is_id(parent) else None) if _is_id(own) else None


def _is_id(value: object) -> bool:
    return isinstance(value, str) and bool(_ID.fullmatch(value))


def _index(view: Draft, entry: Entry, event: Mapping[str, Any]) -> None:
    if (names := _ids_in(entry, event)) is None:
        return
    own, parent = _target(names[0]), names[1] and _target(names[1])
    if own != FOLLOWED | _LINKED | entry.position:
        GRAPH.add(view, own % NODES, (_LINKED if parent else 0) | entry.position)
    if parent:
        GRAPH.add(view, own % NODES, parent)
        GRAPH.add(view, parent % NODES, own)


@chains.on(TimelineAppended)
def _posted(view: Draft, entry: Entry) -> None:
    post = entry.data["event"]
    if "correlationId" in post or "parentCorrelationId" in post:
        _index(view, entry, posts.event_of(entry))


@chains.on(MemberAdopted)
def _adopted(view: Draft, entry: Entry) -> None:
    if post := posts.post_in(entry):
        _index(view, entry, post.event)


class _Brief(NamedTuple):
    """What the tree and the totals need of a post."""

    position: int
    own: str
    parent: str | None
    ts: Any
    entity: str
    source: str
    recipients: tuple[str, ...]


@dataclass(slots=True)
class ChainTotals:
    """Of a whole chain. Times are its events' least and greatest `ts`."""

    events: int = 0
    first_ts: int | float | None = None
    last_ts: int | float | None = None
    entities: list[str] = field(default_factory=list)  # each list is in order of first appearance
    sources: list[str] = field(default_factory=list)
    recipients: list[str] = field(default_factory=list)


@dataclass(slots=True)
class Chain(Page[ChainEvent]):
    root: str = ""
    totals: ChainTotals | None = None  # None, like `total`, only if it has over 100,000 events
    posts: list[StoredPost] = field(default_factory=list)  # for each row: its position and its recipients


class _Outline(NamedTuple):
    """All that the pages of one chain have in common."""

    as_of: int
    root: str
    depths: dict[str, int]
    positions: list[int]
    start: int  # the positions are those past it
    is_cut: bool  # more follow them
    totals: ChainTotals | None
    entities: list[str]
    floors: dict[str, int] | None = None  # of each of their timelines, once it is remembered


@dataclass(slots=True)
class _PageOfPosts:
    after: int
    limit: int
    bytes_left: int
    posts: list[StoredPost] = field(default_factory=list)

    def offer(self, post: StoredPost) -> None:
        if post.position > self.after and len(self.posts) < self.limit and self.bytes_left > 0:
            self.posts.append(post)
            self.bytes_left -= len(to_json(post.event))

    def is_start_of(self, positions: Sequence[int]) -> bool:
        """Whether it holds the first of these, and as many as fit."""
        held = [post.position for post in self.posts]
        return held == positions[: len(held) if self.bytes_left <= 0 else self.limit]


def _outlines(engine: Engine) -> dict[str, _Outline]:
    return {}  # of the chains that are being paged through, so that each page need not trace them again


class Chains(Capability):
    """The trees of events that `parent_correlation_id` links."""

    _entries = Part(Entries)

    async def get(
        self,
        correlation_id: str,
        *,
        limit: int = 200,
        cursor: str | None = None,
        max_bytes: int = limits.MAX_REPLY_BYTES,
    ) -> Chain:
        """The whole tree that this id is part of, in log order. Each page has the totals of all."""
        ids.label(correlation_id, "correlation_id")
        limit = check_count(limit, "limit")
        after, as_of = decode_cursor(cursor, tuple[_Position, _Position]) if cursor else (0, limits.POSITIONS)
        outline = await self._remembered(correlation_id, after, as_of)
        positions = outline.positions if outline else []
        first = bisect_right(positions, after)
        entries = await self._entries.at(positions[first : first + limit], max_bytes)
        if outline and entries and entries[-1].position < positions[-1]:
            found, last = await self._posts(entries, outline.depths), entries[-1].position
        else:
            # Traced afresh for the last page too, so that it has what was posted while the others were read.
            page = _PageOfPosts(after, limit, max_bytes)
            outline = await self._outline(correlation_id, after if outline and outline.start else 0, page)
            while outline.is_cut and outline.positions[-1] <= after:
                outline = await self._outline(correlation_id, after, page)
            first = bisect_right(outline.positions, after)
            found, wanted = page.posts, outline.positions[first : first + limit]
            if not page.is_start_of(wanted):
                found = await self._posts(await self._entries.at(wanted, max_bytes), outline.depths)
            last = found[-1].position if found else after
        rows: list[ChainEvent] = [
            {
                **post.event,
                "source_key": ids.slot_key(post.entity, "timeline"),
                "depth": outline.depths[post.event["correlationId"]],
            }
            for post in found
        ]
        if more := outline.is_cut or any(position > last for position in outline.positions[-1:]):
            await self._remember(correlation_id, outline)
        return Chain(
            rows,
            encode_cursor((last, outline.as_of)) if more and last > after else None,
            lambda count: encode_cursor((found[count - 1].position, outline.as_of)),
            outline.totals.events if outline.totals else None,
            outline.root,
            outline.totals,
            found,
        )

    async def _remembered(self, correlation_id: str, after: int, as_of: int) -> _Outline | None:
        outline = self._engine.shared(_outlines).get(correlation_id)
        if outline is None or outline.as_of < as_of or outline.start > after:
            return None
        return outline if await self._floors(outline.entities) == outline.floors else None

    async def _remember(self, correlation_id: str, outline: _Outline) -> None:
        if outline.floors is None:
            outline = outline._replace(floors=await self._floors(outline.entities))
        outlines = self._engine.shared(_outlines)
        outlines.pop(correlation_id, None)
        outlines[correlation_id] = outline
        if len(outlines) > _REMEMBERED_CHAINS:
            del outlines[next(iter(outlines))]

    async def _floors(self, entities: Sequence[str]) -> dict[str, int]:
        return await self._entries.floors([ids.slot_key(entity, "timeline") for entity in entities])

    async def _outline(self, correlation_id: str, start: int, page: _PageOfPosts) -> _Outline:
        """The totals take every post, so they are offered to `page` on the way."""
        linked, unlinked = await self._trace(correlation_id)
        as_of = self._engine.views.mark.position
        briefs = await self._briefs(sorted([*linked, *unlinked[: limits.PAGE_ROWS]]), page)
        # An id's first parent counts. In a cycle the oldest event is the root, from wherever one asks.
        parents = {brief.own: brief.parent for brief in reversed(briefs) if brief.parent}
        tops = _tops(correlation_id, parents)
        root = next((brief.own for brief in briefs if brief.own in tops), min(tops))
        depths = _depths(root, parents)
        members = [brief for brief in briefs if brief.own in depths and brief.position > start]
        enough = len(members) + limits.CHAIN_LINKS
        for some in slices(
            unlinked[max(bisect_right(unlinked, start), limits.PAGE_ROWS) :], limits.PAGE_ROWS
        ):
            if len(members) > enough:
                break
            members += [brief for brief in await self._briefs(some, page) if brief.own in depths]
        is_cut, members = len(members) > limits.CHAIN_LINKS, sorted(members)[: limits.CHAIN_LINKS]
        positions, totals = [brief.position for brief in members], _totals(members)
        return _Outline(
            as_of,
            root,
            depths,
            positions,
            start,
            is_cut,
            None if start or is_cut else totals,
            totals.entities,
        )

    async def _trace(self, correlation_id: str) -> tuple[set[int], list[int]]:
        """Where the chain's events may be: those that may have a parent, then in order those with none."""
        own = _target(correlation_id)
        linked, unlinked = {own % NODES} if own & _LINKED else set(), set[int]()
        async for targets in GRAPH.walk(self._engine.views, own % NODES):
            linked.update(target % _LINKED for target in targets if target & _LINKED)
            unlinked.update(target for target in targets if target < _LINKED)
            if len(linked) > limits.CHAIN_LINKS + 1:  # the root may be among them
                raise TooLarge(
                    f"its chain has over {limits.CHAIN_LINKS:,} links; search its timelines instead",
                    field="correlation_id",
                )
        return linked, sorted(unlinked - linked)

    async def _briefs(self, positions: Sequence[int], page: _PageOfPosts) -> list[_Brief]:
        briefs, done = [], 0
        while done < len(positions):
            entries = await self._entries.at(positions[done : done + limits.PAGE_ROWS])
            done += len(entries)
            for entry in map(outlined, await self._entries.undeleted(entries, forgotten=True)):
                if (post := posts.post_in(entry)) and (names := _ids_in(entry, post.event)):
                    page.offer(post)
                    entity, source = intern(post.entity), intern(str(post.event["source"]))
                    briefs.append(
                        _Brief(post.position, *names, post.event["ts"], entity, source, (*post.recipients,))
                    )
        return briefs

    async def _posts(self, entries: Sequence[Entry], names: Collection[str]) -> list[StoredPost]:
        undeleted = await self._entries.undeleted(entries, forgotten=True)
        found = filter(None, map(posts.post_in, map(outlined, undeleted)))
        return [post for post in found if _is_id(own := post.event["correlationId"]) and own in names]


class Parents(Capability):
    _entries = Part(Entries)

    async def source_answered(self, correlation_id: str, by: str | None) -> str | None:
        """Whom a reply to this id is for: who last wrote to `by` under it, or else who first used it."""
        own = _target(correlation_id)
        targets = [own % NODES] if own & _LINKED else []
        targets += await self._get(GRAPH.targets(own % NODES))
        positions = sorted({target % _LINKED for target in targets if not target & FOLLOWED})
        entries = await self._entries.undeleted_at(sorted({*positions[:1], *positions[-_ANSWERABLE_POSTS:]}))
        found = [
            post
            for post in map(posts.post_in, entries)
            if post and post.event["correlationId"] == correlation_id
        ]
        answered = [post for post in found if by in post.recipients][-1:] or found[:1]
        return str(answered[0].event["source"]) if answered else None


def _totals(members: Sequence[_Brief]) -> ChainTotals:
    times = [brief.ts for brief in members if isinstance(brief.ts, int | float)]
    return ChainTotals(
        len(members),
        min(times, default=None),
        max(times, default=None),
        list(dict.fromkeys(brief.entity for brief in members)),
        list(dict.fromkeys(brief.source for brief in members)),
        list(dict.fromkeys(name for brief in members for name in brief.recipients)),
    )


def _tops(member: str, parents: Mapping[str, str]) -> set[str]:
    """The id at the top of `member`'s tree, or all those of the cycle there."""
    climbed: dict[str, int] = {}
    while member in parents and member not in climbed:
        climbed[member] = len(climbed)
        member = parents[member]
    return set(list(climbed)[climbed[member] :]) if member in climbed else {member}


def _depths(root: str, parents: Mapping[str, str]) -> dict[str, int]:
    children: dict[str, list[str]] = {}
    for own, parent in parents.items():
        children.setdefault(parent, []).append(own)
    depths = {root: 0}
    frontier = deque([root])
    while frontier:
        parent = frontier.popleft()
        for child in children.get(parent, ()):
            if child not in depths:
                depths[child] = depths[parent] + 1
                frontier.append(child)
    return depths
