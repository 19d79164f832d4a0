"""Whole entities, and the list of each namespace."""

import heapq
import time
from functools import lru_cache
from math import inf
from typing import NamedTuple

from pydantic_core import to_json

from acmi_bus.bus.core import Capability, Draft, Entry, Part, Projection
from acmi_bus.bus.legacy import foreign, members
from acmi_bus.bus.legacy.adoption import adopted_bytes, visible_document
from acmi_bus.bus.redis import OtherType, Read, each, reads, together
from acmi_bus.bus.state.registry_entries import RegistryEntries
from acmi_bus.bus.state.sorted_sets import Glimpse, SortedSets, Span
from acmi_bus.bus.state.timelines import Timelines
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.errors import TooLarge
from acmi_bus.schemas.events import (
    Adopted,
    DocumentWritten,
    KeyDeleted,
    MemberAdopted,
    MemberRemoved,
    TimelineAppended,
)
from acmi_bus.schemas.paging import Page, decode_cursor, encode_cursor
from acmi_bus.schemas.values import check_count
from acmi_bus.schemas.views import EntityView, TimelineEvent

listings = Projection()


def sorted_key(list_key: str) -> str:
    return f"acmi-bus:sorted:{list_key}"  # the same ids in order, since a set cannot be paged


@listings.on(DocumentWritten, TimelineAppended, Adopted)
def _list(view: Draft, entry: Entry) -> None:
    if listing := _listing_of(entry.data["key"]):
        list_key, its_sorted_key, entity_id = listing
        view.add(list_key, entity_id)
        view.index(its_sorted_key, entity_id)


@lru_cache(maxsize=4096)
def _listing_of(key: str) -> tuple[str, str, str] | None:
    entity, slot = ids.split_key(key)
    if entity is None or slot not in ids.LISTED_SLOTS:
        return None
    namespace, _, entity_id = entity.partition(":")
    return ids.list_key(namespace), sorted_key(ids.list_key(namespace)), entity_id


@listings.on(MemberAdopted)
def _adopt(view: Draft, entry: Entry) -> None:
    if ids.is_list_key(key := entry.data["key"]):
        view.index(sorted_key(key), reads.text(adopted_bytes(entry)))


@listings.on(MemberRemoved)
def _remove(view: Draft, entry: Entry) -> None:
    if ids.is_list_key(key := entry.data["key"]):
        view.unindex(sorted_key(key), reads.text(adopted_bytes(entry)))


@listings.on(KeyDeleted)
def _unlist(view: Draft, entry: Entry) -> None:
    view.drop(sorted_key(entry.data["target"]))
    if entry.data["last"]:
        namespace, _, entity_id = ids.entity_of(entry.data["target"]).partition(":")
        view.discard(ids.list_key(namespace), entity_id)
        view.unindex(sorted_key(ids.list_key(namespace)), entity_id)


class _WholeEntity(NamedTuple):
    signals_key: str
    latest: Span
    read: Read[tuple[list[bytes | OtherType | None], Glimpse]]


@lru_cache(maxsize=256)  # so that concurrent readers of an entity fetch it once
def _whole(entity: str, profile: str, events: int, max_bytes: int) -> _WholeEntity:
    signals, timeline = ids.slot_key(entity, "signals"), ids.slot_key(entity, "timeline")
    latest = Span(timeline, inf, -inf, reverse=True, skip=0, size=events, max_bytes=max_bytes)
    documents = each(map(visible_document, (profile, signals)))
    return _WholeEntity(signals, latest, together(documents, latest.glimpse()))


class Entities(Capability):
    """Whole entities, and the ids of a namespace."""

    _registry = Part(RegistryEntries)
    _sets = Part(SortedSets)
    _timelines = Part(Timelines)

    async def get(
        self, entity: str, *, events: int = 10, max_bytes: int = limits.MAX_REPLY_BYTES
    ) -> EntityView:
        """Profile, signals and the latest events, all as of one position. Events stop past `max_bytes`."""
        entity, events, store = ids.entity(entity), check_count(events, "events"), self._engine.store
        profile_key = ids.slot_key(entity, "profile")
        if entity.startswith("registry:"):
            profile_key = await self._registry.key(entity.removeprefix("registry:"))
        signals_key, latest, read = _whole(entity, profile_key, events, max_bytes)
        (profile, signals), glimpse = await self._get(read)
        timeline = await self._sets.page(latest, glimpse)
        if isinstance(timeline, OtherType):
            recent = await self._timelines.read(entity, limit=events, reverse=True)
        else:
            recent = members.events_in(timeline[0])
        if self._caller.project and entity.startswith("thread:"):  # the one entity that projects share
            recent = await self._seen_on(entity, recent, events, max_bytes)
        return {
            "profile": await foreign.value_of(store, profile_key, profile),
            "signals": await foreign.value_of(store, signals_key, signals),
            "timeline_recent": recent,
        }

    async def _seen_on(
        self, thread: str, latest: list[TimelineEvent], count: int, max_bytes: int
    ) -> list[TimelineEvent]:
        if all(self._caller.sees(event.get("project")) for event in latest):
            return latest
        # The reply has no cursor, so a short page would pass for all that there is.
        seen, cursor, deadline_s = list[TimelineEvent](), None, time.monotonic() + limits.SEARCH_SECONDS
        while True:
            page = await self._timelines.search(
                [thread], limit=count - len(seen), cursor=cursor, max_bytes=max_bytes
            )
            seen += page.rows
            max_bytes -= sum(len(to_json(event)) for event in page.rows)
            if (cursor := page.next_cursor) is None or len(seen) == count or max_bytes < 0:
                return seen
            if time.monotonic() > deadline_s:
                raise TooLarge(
                    f"{thread} has too many posts of other projects to pass over in one call; "
                    "page through it with acmi_cat or `timeline.search`"
                )

    async def list(
        self, namespace: str, *, limit: int = limits.PAGE_ROWS, cursor: str | None = None
    ) -> Page[str]:
        """A namespace's ids, sorted."""
        parts = ids.label(namespace, "namespace").split(":")  # scripts nest them, as workspace:w:issue
        key = ids.list_key(":".join(ids.segment(part, "namespace") for part in parts))
        limit = check_count(limit, "limit")
        after = decode_cursor(cursor, str) if cursor else ""
        counts = each([reads.number("SCARD", key).or_else(-1), reads.number("ZCARD", sorted_key(key))])
        following = reads.names("ZRANGE", sorted_key(key), f"({after}", "+", "BYLEX", "LIMIT", 0, limit + 1)
        (total, logged), names = await self._get(together(counts, following))
        if total != logged:  # another program has changed the set
            found = foreign.members(self._engine.store, self._engine.store.prefix + key)
            everyone = {reads.text(member.value) async for member in found}
            total = len(everyone)
            names = heapq.nsmallest(limit + 1, (name for name in everyone if name > after))
        return Page.of(names[:limit], len(names) > limit, lambda kept: encode_cursor(names[kept - 1]), total)
