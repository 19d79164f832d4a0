"""One search over everything: what there is now, and then the log from its end to its start."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Annotated, TypedDict, Unpack, get_args

from pydantic import Field

from acmi_bus.bus.core import Capability, Entries, Entry, Part
from acmi_bus.bus.memory.memories import Memories
from acmi_bus.bus.overview import search_things
from acmi_bus.bus.overview.search_things import ThingSearch
from acmi_bus.bus.redis import each, reads
from acmi_bus.bus.state import posts
from acmi_bus.bus.state.entities import sorted_key
from acmi_bus.bus.state.search import MEMORY_EVENTS, excerpt, holds, post_filter, text_in, text_of, words_of
from acmi_bus.bus.state.search_index import BLOCK, SearchIndex
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.errors import InvalidArgument, NotFound
from acmi_bus.schemas.paging import Page, decode_cursor, encode_cursor
from acmi_bus.schemas.search import Hit, HitType
from acmi_bus.schemas.times import Moment, moment_ms
from acmi_bus.schemas.values import check_count

TYPES: tuple[HitType, ...] = get_args(HitType)

# The rank of the last thing given, or else the position below which the log has yet to be searched.
_Cursor = tuple[bool, int, str, str] | Annotated[int, Field(ge=1, le=limits.POSITIONS)]


class SearchOptions(TypedDict, total=False):
    """`entities`, `kind`, `source` and `tag` keep only posts; `since` and `until`, posts and memories."""

    types: Sequence[HitType] | None
    entities: Sequence[str] | None
    kind: str | None
    source: str | None
    tag: str | None
    since: Moment | None
    until: Moment | None
    limit: int
    cursor: str | None


@dataclass(slots=True)
class Found(Page[Hit]):
    """There is no more to find only if `next_cursor` is None and `unsearched` is empty."""

    unsearched: list[str] = field(default_factory=list)  # what no page will cover, each as a phrase


class Search(Capability):
    _entries = Part(Entries)
    _index = Part(SearchIndex)
    _memories = Part(Memories)
    _things = Part(ThingSearch)

    async def find(self, query: str, **options: Unpack[SearchOptions]) -> Found:
        if not isinstance(query, str) or not (words := words_of(query, "words")):
            raise InvalidArgument("give at least one word to look for", field="words")
        limit, types = check_count(options.get("limit", 50), "limit"), _types(options)
        place = decode_cursor(cursor, _Cursor) if (cursor := options.get("cursor")) else None
        snapshot = await self._read(_FOREIGN_ENTITIES)
        head = snapshot.mark.position
        unsearched = [_FOREIGN] if snapshot.value else []
        hits: list[Hit] = []
        if not isinstance(place, int):
            things = await self._things.find(words, types, None)
            hits = [hit for hit in things.hits if place is None or search_things.rank(hit) > place]
            unsearched += things.unsearched
        below = min(place, head + 1) if isinstance(place, int) else head + 1
        if types.isdisjoint(("post", "memory")):
            below = 1
        deadline_s = time.monotonic() + 10
        wanted = self._wanted(words, types, options)
        blocks = await self._index.blocks(words, below - 1)
        while blocks and len(hits) <= limit and time.monotonic() < deadline_s:
            block = blocks.bit_length() - 1
            blocks ^= 1 << block
            entries = await self._between(block * BLOCK, min((block + 1) * BLOCK, below - 1))
            for entry in reversed(await self._entries.undeleted(list(filter(wanted, entries)))):
                if hit := await self._hit(entry, words):
                    hits.append(hit)
            below = block * BLOCK + 1

        def cursor_after(count: int) -> str:
            last = hits[count - 1]
            return encode_cursor(last.get("position") or search_things.rank(last))

        following = cursor_after(limit) if len(hits) > limit else encode_cursor(below) if blocks else None
        total = None if cursor or blocks else len(hits)
        return Found(hits[:limit], following, cursor_after, total, unsearched)

    async def _between(self, after: int, through: int) -> list[Entry]:
        entries: list[Entry] = []
        while after < through and (more := (await self._engine.log.tail(after, through - after)).entries()):
            entries += more
            after = more[-1].position
        return entries

    def _wanted(
        self, words: Sequence[str], types: Collection[HitType], options: SearchOptions
    ) -> Callable[[Entry], bool]:
        now_ms, since, until = self._engine.views.now_ms(), options.get("since"), options.get("until")
        low = float("-inf") if since is None else moment_ms(since, "since", now_ms)
        high = float("inf") if until is None else moment_ms(until, "until", now_ms) + 1
        entities = _entities(options)
        passes = post_filter(self._caller, options.get("kind"), options.get("source"), options.get("tag"), [])

        def wanted(entry: Entry) -> bool:
            if post := posts.post_in(entry):
                event = post.event
                if "post" not in types or (entities and post.entity not in entities):
                    return False
                ts = (
                    event["ts"] if isinstance(event["ts"], int | float) else float(entry.data.get("score", 0))
                )
                own = str(event["correlationId"])
                return (
                    holds(text_of(event), [word for word in words if word != own])
                    and low <= ts < high
                    and (passes is None or passes(event))
                )
            return (
                entry.type in MEMORY_EVENTS
                and "memory" in types
                and low <= entry.data.get("created_ms", entry.at) < high
                and self._caller.sees(entry.data.get("project"))
                and holds(text_in(entry), words)
            )

        return wanted

    async def _hit(self, entry: Entry, words: Sequence[str]) -> Hit | None:
        hit: Hit
        if post := posts.post_in(entry):
            event, project = post.event, post.event.get("project")
            hit = {
                "type": "post",
                "id": str(entry.position),
                "excerpt": excerpt([str(event["summary"]), text_of(event.get("payload"))], words),
                "exact": " ".join(words) == str(event["correlationId"]).casefold(),
                "entity": post.entity,
                "position": entry.position,
                "post": event,
            }
        else:
            try:
                memory = await self._memories.get(entry.data["key"].partition(":")[2])
            except NotFound:  # deleted just now
                return None
            project = memory.get("project")
            hit = {
                "type": "memory",
                "id": memory["id"],
                "excerpt": excerpt([memory["content"]], words),
                "exact": " ".join(words) in (memory["id"].casefold(), entry.data["key"].casefold()),
                "position": entry.position,
                "memory": memory,
            }
        if name := ids.project_in(project):
            hit["project"] = name
        return hit


_FOREIGN = "what other programs wrote straight to Redis; `acmi-bus adopt` brings it in"
# ACMI's programs list each entity that they write to, so their work shows as a list longer than the log's.
_FOREIGN_ENTITIES = each(
    each([reads.number("SCARD", key).or_else(0), reads.number("ZCARD", sorted_key(key))])
    for key in map(ids.list_key, ("agent", "thread", "work"))
).then(lambda sizes: any(listed > logged for listed, logged in sizes))


def _types(options: SearchOptions) -> set[HitType]:
    given = options.get("types") or TYPES
    if isinstance(given, str) or not all(one in TYPES for one in given):
        raise InvalidArgument(f"give a list out of {', '.join(TYPES)}", field="types")
    types = set(given)
    if any(options.get(name) is not None for name in ("since", "until")):
        types &= {"post", "memory"}
    if any(options.get(name) for name in ("entities", "kind", "source", "tag")):
        types &= {"post"}
    if not types:
        raise InvalidArgument("the other filters apply only to posts, which this leaves out", field="types")
    return types


def _entities(options: SearchOptions) -> set[str]:
    given = options.get("entities") or ()
    if isinstance(given, str) or len(given) > limits.MERGED_TIMELINES:
        raise InvalidArgument(f"give a list of up to {limits.MERGED_TIMELINES} timelines", field="entities")
    return {ids.entity_of(ids.timeline_key(name)) for name in given}
