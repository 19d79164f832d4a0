"""The part of a search that looks at what there is now: agents, work items, threads and claims."""

from collections.abc import Collection, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple

from acmi_bus.bus.coordination.claims import resources
from acmi_bus.bus.coordination.claims.holdings import EXPIRIES, read_holdings
from acmi_bus.bus.coordination.window_names import seats_of
from acmi_bus.bus.coordination.work.board import Boards
from acmi_bus.bus.core import Capability, Part, keys
from acmi_bus.bus.core.chunks import slices
from acmi_bus.bus.core.indexes import padded, rows_between
from acmi_bus.bus.legacy import foreign
from acmi_bus.bus.redis import reads
from acmi_bus.bus.state.directory import AGENTS
from acmi_bus.bus.state.entities import sorted_key
from acmi_bus.bus.state.search.lookup import Lookup
from acmi_bus.bus.state.search.words import excerpt, folded, holds, sieve, text_in, text_of
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.events import TimelineAppended
from acmi_bus.schemas.search import Hit, HitType

TYPES: tuple[HitType, ...] = ("agent", "work", "thread", "claim")

_MOST_OF_A_TYPE = 50_000
_ENTITIES_PER_READ = 100
_WORDS_TRIED, _RARE_BLOCKS = 3, 16


class Things(NamedTuple):
    hits: list[Hit]
    unsearched: list[str]


def rank(hit: Hit) -> tuple[bool, int, str, str]:
    return not hit["exact"], TYPES.index(hit["type"]), hit["id"], hit.get("project", "")


class ThingSearch(Capability):
    _boards = Part(Boards)

    async def find(self, words: Sequence[str], types: Collection[HitType], lookup: Lookup) -> Things:
        """In order of `rank`."""
        found = Things([], [])
        # Work items and threads pile up with the years. Agents and live claims do not, so all are read.
        among = await self._mentioned(words, lookup) if "work" in types or "thread" in types else None
        for kind in TYPES:
            if kind in types:
                names = await self._names(kind, among)
                if len(names) > _MOST_OF_A_TYPE:
                    found.unsearched.append(
                        f"each {kind} past the first {_MOST_OF_A_TYPE:,}; use a rarer word"
                    )
                for some in slices(names[:_MOST_OF_A_TYPE], _ENTITIES_PER_READ):
                    hits = await (
                        self._claims(some, words) if kind == "claim" else self._entities(kind, some, words)
                    )
                    found.hits.extend(hit for hit in hits if self._caller.sees(hit.get("project")))
        found.hits.sort(key=rank)
        return found

    async def _mentioned(self, words: Sequence[str], lookup: Lookup) -> set[str] | None:
        """The entities whose events hold one of the words that is rare; None if none is.

        One word is all that can be asked of an event, since separate writes may have brought the others.
        """
        for word in sorted(words, key=len, reverse=True)[:_WORDS_TRIED]:
            blocks: list[int] = []
            async with aclosing(lookup.blocks([word])) as candidates:
                while len(blocks) <= _RARE_BLOCKS and (block := await anext(candidates, None)) is not None:
                    blocks.append(block)
            if len(blocks) <= _RARE_BLOCKS:
                found: set[str] = set()
                for block in blocks:
                    for entry in await lookup.entries(block, [word]):
                        entity, _ = ids.split_key(str(entry.data.get("key")))
                        is_post = entry.type == TimelineAppended.event_type
                        if entity and holds(entity if is_post else text_in(entry), [word]):
                            found.add(entity)
                return found
        return None

    async def _names(self, kind: HitType, among: Collection[str] | None) -> list[str]:
        if kind == "agent":
            return await self._get(reads.names("SRANDMEMBER", AGENTS, _MOST_OF_A_TYPE + 1), fresh=False)
        if kind == "claim":
            live = await self._rows(EXPIRIES, padded(self._engine.views.now_ms() + 1))
            return list(dict.fromkeys(row.partition("\t")[2] for row in live))
        listed = sorted_key(ids.list_key(kind))
        if among is None:
            return await self._rows(listed, "")
        names = [entity.partition(":")[2] for entity in among if entity.startswith(f"{kind}:")]
        exist = await self._get(reads.are_scored(listed, names), fresh=False) if names else []
        return [name for name, exists in zip(names, exist, strict=True) if exists]

    async def _rows(self, key: str, after: str) -> list[str]:
        rows: list[str] = []
        while len(rows) <= _MOST_OF_A_TYPE:
            page = await self._get(rows_between(key, after, None, limits.PAGE_ROWS), fresh=False)
            rows += map(str, page)
            if len(page) < limits.PAGE_ROWS:
                break
            after = page[-1]
        return rows

    async def _entities(self, kind: HitType, names: Sequence[str], words: Sequence[str]) -> list[Hit]:
        slots = [ids.slot_key(f"{kind}:{name}", slot) for name in names for slot in ("profile", "signals")]
        documents = await self._get(reads.fields(keys.DOCUMENTS, slots, bytes), fresh=False)
        hits, may_hold = list[Hit](), sieve(words)
        for name, both in zip(names, reads.pairs(documents), strict=True):
            spellings = [name, f"{kind}:{name}", *[f"@{name}"] * (kind == "agent")]
            stored = b"\n".join([" ".join(spellings).encode(), *filter(None, both)])
            if not may_hold(stored):
                continue
            text = text_of([_without_type(foreign.json_or_text(document)) for document in both])
            if holds("\n".join([*spellings, text]), words):
                hits.append(
                    {
                        "type": kind,
                        "id": name,
                        "excerpt": excerpt([text.replace("\n", " · ")], words),
                        "exact": " ".join(words) in map(folded, spellings),
                        "entity": f"{kind}:{name}",
                    }
                )
        matched = [hit["id"] for hit in hits]
        if kind == "work":
            for hit, row in zip(hits, await self._boards.rows(matched), strict=True):
                hit["work"] = row
                if "project" in row:
                    hit["project"] = row["project"]
        elif kind == "agent":
            for hit, seat in zip(hits, await self._get(seats_of(matched), fresh=False), strict=True):
                if seat and seat.project:
                    hit["project"] = seat.project
        return hits

    async def _claims(self, names: Sequence[str], words: Sequence[str]) -> list[Hit]:
        hits: list[Hit] = []
        for claim in await self._get(read_holdings(names), fresh=False):
            text = f"{claim.resource}\n{claim.holder}\n{claim.work or ''}"
            if all(holds(text, [word]) or _covers(claim.resource, word) for word in words):
                hit: Hit = {
                    "type": "claim",
                    "id": claim.resource,
                    "excerpt": f"held by {claim.holder}",
                    "exact": " ".join(words) == folded(claim.resource),
                    "claim": claim.row(),
                }
                if claim.project:
                    hit["project"] = claim.project
                hits.append(hit)
        return hits


def _without_type(document: Any) -> Any:
    """Or `agent` and `human` would be words of every profile."""
    return document | {"actor_type": None} if isinstance(document, dict) else document


def _covers(resource: str, word: str) -> bool:
    """Someone who names a path also means the claim on a folder above it, or on a glob that takes it in."""
    is_path = word.startswith(resources.PATH) or "/" in word
    path = word.removeprefix(resources.PATH).removeprefix("./").rstrip("/")
    return is_path and resource.startswith(resources.PATH) and resources.covers(resource, path)
