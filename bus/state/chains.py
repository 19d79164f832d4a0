"""Correlation chains: the tree of events that `parentCorrelationId` links, across entities."""

import heapq
import re
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple, cast

from pydantic import Field

from acmi_bus.bus.core import Capability, Draft, Entries, Entry, Part, Projection
from acmi_bus.bus.core.chunks import slices
from acmi_bus.bus.core.indexes import rows_between, rows_under
from acmi_bus.bus.legacy import foreign
from acmi_bus.bus.legacy.adoption import adopted_bytes
from acmi_bus.bus.redis import each, reads
from acmi_bus.bus.state import posts
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.errors import TooLarge
from acmi_bus.schemas.events import MemberAdopted, TimelineAppended
from acmi_bus.schemas.paging import Page, decode_cursor, encode_cursor
from acmi_bus.schemas.values import check_count
from acmi_bus.schemas.views import ChainEvent, TimelineEvent

# Sorted sets of tab-separated rows, read by prefix. Linked ids share a label, so that a tree
# is a few range reads however deep it is.
_LINKS = "acmi-bus:chain:links"  # label, position, id, parent, timeline, the label of the tree it joins
_UNLINKED = "acmi-bus:chain:events"  # id, position: events that have no parent
_LABELS = "acmi-bus:chain:labels"  # hash: id -> label

_LINKS_PER_READ = 2_000
_ID = re.compile(rf"[^\x00-\x1f\x7f\ud800-\udfff]{{1,{limits.LABEL_CHARACTERS}}}")

chains = Projection()


def _event_in(entry: Entry) -> TimelineEvent:
    if entry.type == TimelineAppended.event_type:
        return posts.event_of(entry)
    return foreign.as_event(adopted_bytes(entry), float(entry.data["score"]))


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
    if ids.split_key(entry.data["key"])[1] == "timeline":
        event = _event_in(entry)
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


class _Found(NamedTuple):
    position: int
    event: TimelineEvent
    timeline: str


@dataclass(slots=True)
class Chain(Page[ChainEvent]):
    root: str = ""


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
        """The whole tree that this id is part of, in log order."""
        ids.label(correlation_id, "correlation_id")
        limit = check_count(limit, "limit")
        after: int = decode_cursor(cursor, Annotated[int, Field(ge=0, lt=10**13)]) if cursor else 0
        links = await self._links(correlation_id)
        parents = {link.own: link.parent for link in reversed(links)}  # an id's first parent counts
        tops = _tops(correlation_id, parents)
        # In a cycle the oldest event is the root, from wherever one asks.
        oldest = (await self._events(tops, links, 0, 1, 1))[0] if len(tops) > 1 else []
        root = oldest[0].event["correlationId"] if oldest else min(tops)
        depths = _depths(root, parents)
        found, more = await self._events(depths, links, after, limit, max_bytes)
        rows: list[ChainEvent] = [
            {**event, "source_key": timeline, "depth": depths[event["correlationId"]]}
            for _, event, timeline in found
        ]
        chain = Chain.of(rows, more, lambda count: encode_cursor(found[count - 1].position))
        chain.root = root
        return chain

    async def _events(
        self, names: Collection[str], links: Iterable[_Link], after: int, limit: int, max_bytes: int
    ) -> tuple[list[_Found], bool]:
        """The next events that have one of these ids, and whether there may be more."""
        linked = [link.position for link in links if link.own in names]
        found: list[_Found] = []
        more, count = True, limit
        while more and not found:
            positions = {*await self._unlinked(list(names), after, count + 1), *linked}
            upcoming = heapq.nsmallest(count + 1, (position for position in positions if position > after))
            entries = await self._entries.at(upcoming[:count], max_bytes)
            more, after = len(upcoming) > len(entries), entries[-1].position if entries else after
            for entry in await self._entries.undeleted(entries):
                is_post = entry.type in (TimelineAppended.event_type, MemberAdopted.event_type)
                if is_post and ids.split_key(entry.data["key"])[1] == "timeline":
                    event = _event_in(entry)
                    if _is_id(event["correlationId"]) and event["correlationId"] in names:
                        found.append(_Found(entry.position, event, entry.data["key"]))
            count, max_bytes = limits.PAGE_ROWS, limits.MIB  # if all were deleted, look at many more
        return found[:limit], more or len(found) > limit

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

    async def _unlinked(self, names: Sequence[str], after: int, count: int) -> list[int]:
        """For each id, the next positions of its events that have no parent."""
        positions = [position for name in names if (position := posts.generated_position(name))]
        for some in slices(names, limits.PAGE_ROWS):
            found = await self._get(each(rows_under(_UNLINKED, own, count, f"{after:013d}") for own in some))
            positions += [int(row.last) for rows in found for row in rows]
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
