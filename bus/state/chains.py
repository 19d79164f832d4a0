"""Correlation chains: the tree of events that `parentCorrelationId` links, across entities."""

import re
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import AsyncIterator, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple, cast

from pydantic import Field
from pydantic_core import to_json

from acmi_bus.bus.core import Capability, Draft, Engine, Entries, Entry, Part, Projection
from acmi_bus.bus.core.indexes import rows_between, rows_under
from acmi_bus.bus.redis import each, reads
from acmi_bus.bus.state import posts
from acmi_bus.bus.state.posts import StoredPost
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.errors import TooLarge
from acmi_bus.schemas.events import MemberAdopted, TimelineAppended
from acmi_bus.schemas.paging import Page, decode_cursor, encode_cursor
from acmi_bus.schemas.values import check_count
from acmi_bus.schemas.views import ChainEvent

# Sorted sets of tab-separated rows, read by prefix. Linked ids share a label, so that a tree
# is a few range reads however deep it is.
_LINKS = "acmi-bus:chain:links"  # label, position, id, parent, timeline, the label of the tree it joins
_UNLINKED = "acmi-bus:chain:events"  # id, position: events that have no parent
_LABELS = "acmi-bus:chain:labels"  # hash: id -> label

_LINKS_PER_READ = 2_000
_UNLINKED_PER_READ = 10_000
_REMEMBERED_CHAINS = 8
_Position = Annotated[int, Field(ge=0, lt=limits.POSITIONS)]
_ID = re.compile(rf"[^\x00-\x1f\x7f\ud800-\udfff]{{1,{limits.LABEL_CHARACTERS}}}")

chains = Projection()


def _index(view: Draft, entry: Entry, own: str, parent: str | None) -> None:
    if parent is None or parent == own:
        view.index(_UNLINKED, f"{own}\t{entry.position:013d}")
        return
    own_label, parent_label = view.get(_LABELS, own), view.get(_LABELS, parent)
    label = parent_label or own_label or parent
    for name, its_label in ((own, own_label), (parent, parent_label)):
        if its_label is None:
            view.put(_LABELS, name, label)
    link = f"{entry.position:013d}\t{own}\t{parent}\t{entry.data['key']}"
    joined = own_label if own_label not in (None, label) else ""
    view.index(_LINKS, f"{label}\t{link}\t{joined}")
    if joined:
        view.index(_LINKS, f"{joined}\t{link}\t{label}")


@chains.on(TimelineAppended)
def _posted(view: Draft, entry: Entry) -> None:
    post = entry.data["event"]
    if "correlationId" in post or "parentCorrelationId" in post:
        _index(view, entry, posts.event_of(entry)["correlationId"], post.get("parentCorrelationId"))


@chains.on(MemberAdopted)
def _adopted(view: Draft, entry: Entry) -> None:
    if post := posts.post_in(entry):
        event = post.event
        own = event["correlationId"]
        parent = event.get("parentCorrelationId") or event.get("parent_correlation_id")
        if _is_id(own):
            _index(view, entry, own, cast(str, parent) if _is_id(parent) else None)


def _is_id(value: object) -> bool:
    return isinstance(value, str) and bool(_ID.fullmatch(value))


class _Link(NamedTuple):
    position: int
    own: str
    parent: str
    timeline: str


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
            page = _PageOfPosts(after, limit, max_bytes)
            # Traced afresh for the last page too, so that it has what was posted while the others were read.
            outline = await self._outline(correlation_id, after if outline and outline.start else 0, page)
            while outline.is_cut and outline.positions[-1] <= after:
                outline = await self._outline(correlation_id, after, page)
            found, last = page.posts, page.posts[-1].position if page.posts else after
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
        """The totals take every post, so `page` is filled on the way."""
        links = await self._links(correlation_id)
        as_of = self._engine.views.mark.position
        parents = {link.own: link.parent for link in reversed(links)}  # an id's first parent counts
        tops = _tops(correlation_id, parents)
        # In a cycle the oldest event is the root, from wherever one asks.
        oldest = await anext(self._each_post(tops, links, 0), None) if len(tops) > 1 else None
        root = oldest.event["correlationId"] if oldest else min(tops)
        depths = _depths(root, parents)
        positions: list[int] = []
        times: list[int | float] = []
        entities, sources, recipients = Counter[str](), Counter[str](), Counter[str]()
        is_cut = False
        async for post in self._each_post(depths, links, start):
            if is_cut := len(positions) == limits.CHAIN_LINKS:
                break
            positions.append(post.position)
            page.offer(post)
            if isinstance(post.event["ts"], int | float):  # another program's may be anything
                times.append(post.event["ts"])
            entities[post.entity] += 1
            sources[str(post.event["source"])] += 1
            recipients.update(post.recipients)
        span = min(times, default=None), max(times, default=None)
        totals = ChainTotals(len(positions), *span, list(entities), list(sources), list(recipients))
        return _Outline(
            as_of, root, depths, positions, start, is_cut, None if start or is_cut else totals, list(entities)
        )

    async def _each_post(
        self, names: Collection[str], links: Iterable[_Link], after: int
    ) -> AsyncIterator[StoredPost]:
        """The posts past `after` that have one of these ids, in order."""
        linked = (link.position for link in links if link.own in names)
        positions = sorted(one for one in {*await self._unlinked(names, after), *linked} if one > after)
        done = 0
        while done < len(positions):
            entries = await self._entries.at(positions[done : done + limits.PAGE_ROWS])
            done += len(entries)
            for post in await self._posts(entries, names):
                yield post

    async def _posts(self, entries: Sequence[Entry], names: Collection[str]) -> list[StoredPost]:
        found = filter(None, map(posts.post_in, await self._entries.undeleted(entries)))
        return [post for post in found if _is_id(own := post.event["correlationId"]) and own in names]

    async def _links(self, correlation_id: str) -> list[_Link]:
        label = await self._get(reads.json_field(_LABELS, correlation_id))
        labels = {label} if label else set()
        pending = deque((label, f"{label}\t") for label in labels)
        links: set[_Link] = set()
        while pending:
            label, start = pending.popleft()
            rows = await self._get(rows_between(_LINKS, start, f"{label}\n", _LINKS_PER_READ))
            if len(rows) == _LINKS_PER_READ:
                pending.append((label, rows[-1]))
            for row in rows:
                _, position, own, parent, timeline, joined = row.split("\t")
                links.add(_Link(int(position), own, parent, timeline))
                if joined and joined not in labels:
                    labels.add(joined)
                    pending.append((joined, f"{joined}\t"))
            if len(links) > limits.CHAIN_LINKS:
                raise TooLarge(
                    f"its chain has over {limits.CHAIN_LINKS:,} links; search its timelines instead",
                    field="correlation_id",
                )
        floors = await self._entries.floors(list({link.timeline for link in links}))
        return sorted(link for link in links if link.position > floors.get(link.timeline, 0))

    async def _unlinked(self, names: Collection[str], after: int) -> list[int]:
        """The positions past `after` of the events that have one of these ids, and no parent."""
        positions = [position for name in names if (position := posts.generated_position(name))]
        pending = [(name, f"{after:013d}") for name in names]
        while pending:
            some, pending = pending[: limits.PAGE_ROWS], pending[limits.PAGE_ROWS :]
            count = _UNLINKED_PER_READ // len(some)
            found = await self._get(each(rows_under(_UNLINKED, own, count, last) for own, last in some))
            for (own, _), rows in zip(some, found, strict=True):
                positions += [int(row.last) for row in rows]
                if len(rows) == count:
                    pending.append((own, rows[-1].last))
        return positions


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
