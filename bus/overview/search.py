"""One search over everything: what there is now, and then the log from its end to its start."""

from collections.abc import Callable, Collection, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple, TypedDict, Unpack, get_args

from pydantic import Field
from pydantic_core import to_json

from acmi_bus.bus.core import Capability, Entries, Entry, Part, keys
from acmi_bus.bus.core.chunks import slices
from acmi_bus.bus.memory import keys as memory_keys
from acmi_bus.bus.memory import records
from acmi_bus.bus.overview import search_things
from acmi_bus.bus.overview.search_things import ThingSearch
from acmi_bus.bus.redis import each, reads
from acmi_bus.bus.state import posts
from acmi_bus.bus.state.entities import sorted_key
from acmi_bus.bus.state.search.coverage import is_all_logged
from acmi_bus.bus.state.search.lookup import Lookup
from acmi_bus.bus.state.search.segment import BLOCK
from acmi_bus.bus.state.search.words import (
    MEMORY_EVENTS,
    excerpt,
    folded,
    holds,
    post_filter,
    text_in,
    text_of,
    words_of,
)
from acmi_bus.schemas import ids, limits, times
from acmi_bus.schemas.errors import InvalidArgument
from acmi_bus.schemas.paging import Page, decode_cursor, encode_cursor
from acmi_bus.schemas.search import Hit, HitType
from acmi_bus.schemas.times import Moment
from acmi_bus.schemas.values import check_count

TYPES: tuple[HitType, ...] = get_args(HitType)

# The rank of the last thing given, or else the position below which the log has yet to be searched.
_Cursor = tuple[bool, int, str, str] | Annotated[int, Field(ge=1, le=limits.POSITIONS)]

_CHECKED_KEYS = 2_000
_UNLOGGED = "anything that other programs wrote straight to Redis, until `acmi-bus adopt` brings it in"
# ACMI's programs list each entity that they write to, so their work shows as a list longer than the log's.
_UNLOGGED_ENTITIES = each(
    each([reads.number("SCARD", key).or_else(0), reads.number("ZCARD", sorted_key(key))])
    for key in map(ids.list_key, ("agent", "thread", "work"))
).then(lambda sizes: any(listed > logged for listed, logged in sizes))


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


class _Wanted(NamedTuple):
    words: Sequence[str]
    indexed: Sequence[str]  # what to look up
    matches: Callable[[Entry], bool]


class Search(Capability):
    _entries = Part(Entries)
    _things = Part(ThingSearch)

    async def find(self, query: str, **options: Unpack[SearchOptions]) -> Found:
        if unknown := options.keys() - SearchOptions.__optional_keys__:
            raise TypeError(f"search() got an unexpected keyword argument {min(unknown)!r}")
        if not isinstance(query, str) or not (words := words_of(query)):
            raise InvalidArgument("give at least one word to look for", field="query")
        limit, types = check_count(options.get("limit", 50), "limit"), _types(options)
        place = decode_cursor(cursor, _Cursor) if (cursor := options.get("cursor")) else None
        wanted = self._wanted(words, types, options)
        snapshot = await self._read(_UNLOGGED_ENTITIES)
        lookup = await Lookup.begin(self._engine, snapshot.mark.position)
        hits, unsearched = list[Hit](), list[str]()
        if not isinstance(place, int):
            things, unsearched = await self._things.find(words, types, lookup)
            hits = [hit for hit in things if place is None or search_things.rank(hit) > place]
        left = min(place - 1, lookup.head) if isinstance(place, int) else lookup.head
        if types.isdisjoint(("post", "memory")):
            left = 0
        elif len(hits) <= limit:
            if "post" not in types:
                left = min(left, await self._get(records.LAST_CHANGE, fresh=False))
            left = await self._read_back(lookup, left, wanted, hits, limit)

        def cursor_after(count: int) -> str:
            last = hits[count - 1]
            return encode_cursor(last.get("position") or search_things.rank(last))

        entities = _entities(options)
        if (snapshot.value and not entities) or not await self._is_all_logged(
            entities, thorough=not (hits or left)
        ):
            unsearched.append(_UNLOGGED)
        following = cursor_after(limit) if len(hits) > limit else encode_cursor(left + 1) if left else None
        return Found(hits[:limit], following, cursor_after, None if cursor or left else len(hits), unsearched)

    async def _read_back(
        self, lookup: Lookup, left: int, wanted: _Wanted, hits: list[Hit], limit: int
    ) -> int:
        """Adds to `hits` from position `left` down. Returns the last position still to be searched."""
        examined = size_bytes = 0
        async with aclosing(lookup.blocks(wanted.indexed, left, self._caller.project)) as blocks:
            async for block in blocks:
                has_enough = len(hits) > limit or (hits and examined >= limits.SCANNED_ROWS)
                if has_enough or (examined and lookup.is_out_of_time):
                    return min(left, (block + 1) * BLOCK)
                examined += BLOCK
                entries = [
                    entry for entry in await lookup.entries(block, wanted.indexed) if entry.position <= left
                ]
                entries = await self._entries.undeleted(list(filter(wanted.matches, entries)))
                memories = await self._memories_of(entries)
                for entry in reversed(entries):
                    if len(hits) > limit or size_bytes > limits.MAX_REPLY_BYTES:
                        return entry.position
                    if hit := self._hit(entry, wanted.words, memories.get(entry.position)):
                        hits.append(hit)
                        size_bytes += len(to_json(hit))
        return 0

    async def _is_all_logged(self, entities: Collection[str], *, thorough: bool) -> bool:
        """Of these timelines; with none, of all, but only when the answer would otherwise be "nothing"."""
        names = [ids.slot_key(entity, "timeline") for entity in entities]
        if thorough and not names:
            owned = await self._get(reads.names("SRANDMEMBER", keys.OWNED, _CHECKED_KEYS), fresh=False)
            if len(owned) == _CHECKED_KEYS:
                return False
            names = [key for key in owned if ids.split_key(key)[1] == "timeline"]
        checks = (each(map(is_all_logged, some)) for some in slices(names, limits.MERGED_TIMELINES))
        return all([all(await self._get(check, fresh=False)) for check in checks])

    def _wanted(self, words: Sequence[str], types: Collection[HitType], options: SearchOptions) -> _Wanted:
        now_ms, since, until = self._engine.views.now_ms(), options.get("since"), options.get("until")
        low = float("-inf") if since is None else times.since_ms(since, now_ms)
        high = float("inf") if until is None else times.until_ms(until, now_ms) + 1
        entities = _entities(options)
        passes = post_filter(self._caller, options.get("kind"), options.get("source"), options.get("tag"), [])

        def matches(entry: Entry) -> bool:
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

        # The index knows no fields, but a filter's value is in the text of whatever passes it.
        implied = [
            options.get("kind"),
            options.get("tag"),
            (options.get("source") or "").removeprefix("agent:"),
        ]
        if len(entities) == 1:
            implied += entities
        if "post" not in types:
            implied.append("memory:")
        return _Wanted(words, [*words, *folded(" ".join(filter(None, implied))).split()], matches)

    async def _memories_of(self, entries: Sequence[Entry]) -> dict[int, records.Record | None]:
        """By position, in one round trip."""
        stores = [entry for entry in entries if entry.type in MEMORY_EVENTS]
        found = await self._get(
            records.read_all([memory_keys.memory_id(each.data["key"]) for each in stores])
        )
        return {entry.position: record for entry, record in zip(stores, found, strict=True)}

    def _hit(self, entry: Entry, words: Sequence[str], record: records.Record | None) -> Hit | None:
        hit: Hit
        if post := posts.post_in(entry):
            event, project = post.event, post.event.get("project")
            hit = {
                "type": "post",
                "id": str(entry.position),
                "excerpt": excerpt([str(event["summary"]), text_of(event.get("payload"))], words),
                "exact": " ".join(words) == folded(str(event["correlationId"])),
                "entity": post.entity,
                "position": entry.position,
                "post": event,
            }
        elif record is None:  # deleted just now
            return None
        else:
            memory = records.as_memory(record, self._engine.views.now_ms())
            project = memory.get("project")
            hit = {
                "type": "memory",
                "id": memory["id"],
                "excerpt": excerpt([memory["content"]], words),
                "exact": " ".join(words) in (folded(memory["id"]), folded(entry.data["key"])),
                "position": entry.position,
                "memory": memory,
            }
        if name := ids.project_in(project):
            hit["project"] = name
        return hit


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
