"""What must leave the views together with some events, for them to equal a replay of the placeholders."""

import secrets
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from acmi_bus.bus.core import Engine, Entry, keys
from acmi_bus.bus.core.trimmed import Decoded, Index, index_key, summary_of
from acmi_bus.bus.core.trimmed_format import DIRECTORY, SUMMARY, IndexRow, Summary, pack_chunk, pack_directory
from acmi_bus.bus.custody.forgetting.fates import adopted_digest
from acmi_bus.bus.custody.forgetting.survey import Survey
from acmi_bus.bus.legacy.adoption import digests_key
from acmi_bus.bus.overview.changes import copies_key
from acmi_bus.bus.redis import each, reads, together
from acmi_bus.bus.redis.reads import Scored
from acmi_bus.bus.state.search.coverage import FORGOTTEN
from acmi_bus.bus.state.search.index import INDEX
from acmi_bus.bus.state.sorted_sets import member_of
from acmi_bus.bus.state.timelines import dated_key
from acmi_bus.schemas.events import Forgotten


class _Leaving(NamedTuple):
    entry: Entry
    member: Scored


class Edits:
    """In the form that `step.lua` takes."""

    def __init__(self, engine: Engine, survey: Survey) -> None:
        self.keys: dict[str, int] = {}
        self.floors: dict[str, int] = {}
        self.plan: list[list[Any]] = []
        self.bytes = bytearray()
        self._engine = engine
        self._survey = survey

    async def prepare(self, gone: Sequence[tuple[Entry, Forgotten]], staying: Collection[str]) -> None:
        """`staying` names the sorted sets that keep an earlier member."""
        survey, sets = self._survey, defaultdict[str, list[_Leaving]](list)
        copied: dict[str, list[list[int]]] = defaultdict(list)
        for entry, placeholder in gone:
            if placeholder.until:
                spans = copied[entry.data["key"]]
                if spans and entry.position <= spans[-1][1]:
                    spans[-1][1] = max(spans[-1][1], placeholder.until)
                else:
                    spans.append([entry.position, placeholder.until])
            elif member := member_of(entry):
                sets[entry.data["key"]].append(_Leaving(entry, member))
        self._add("UNLINK", INDEX)
        self._add("SADD", keys.FAMILIES, FORGOTTEN)
        for key, spans in copied.items():
            for first, until in spans:
                self._add("ZREMRANGEBYSCORE", copies_key(key), str(first), f"({until}")
        sizes = each(together(reads.number("ZCARD", key).or_else(0), summary_of(key)) for key in sets)
        found = await self._engine.store.fetch(sizes) if sets else []
        await survey.read(only_keys=True)  # only now, so that it covers every member that was counted
        for (key, members), (size, summary) in zip(sets.items(), found, strict=True):
            self.floors[key] = survey.floors.get(key, 0)
            if members := [one for one in members if one.entry.position > self.floors[key]]:
                if survey.last_member[key] == members[-1].entry.position and key not in staying:
                    owned, checkpoints = map(self._index_of, (keys.OWNED, keys.CHECKPOINTS))
                    self._add("DISOWN", key, size, owned, key, checkpoints, secrets.token_hex(8))
                self._add("HINCRBY", FORGOTTEN, key, str(len(members)))
                await self._remove(key, members, size, summary)

    async def _remove(self, key: str, members: list[_Leaving], size: int, summary: Summary | None) -> None:
        archived = await self._unlist(key, members, size, summary) if summary else ()
        for entry, (member, score) in members:
            digest, position = adopted_digest(entry), str(entry.position)
            if entry.position in archived:
                if digest:
                    self._add("HSET", digests_key(key), digest, position)
            elif digest:
                digests = self._index_of(digests_key(key))
                self._add("UNADOPT", key, member, repr(score), digests, digest, position)
            else:
                self._add("ZREM", key, member)
            if "digest" in entry.data:
                self._add("HDEL", dated_key(key), entry.data["digest"])

    async def _unlist(self, key: str, members: list[_Leaving], size: int, summary: Summary) -> set[int]:
        """Take those that have been archived out of the set's index, and return their positions."""
        index = await Index.open(self._engine.store, key, summary, Decoded())
        positions, archived = {one.entry.position for one in members}, set[int]()
        changed: dict[int, list[IndexRow]] = {}
        for number, chunk in enumerate(index.chunks):
            if any(chunk.lowest <= one.member.score <= chunk.highest for one in members):
                rows = (await index.columns(number)).rows()
                if leaving := positions.intersection(row.position for row in rows):
                    changed[number] = [row for row in rows if row.position not in leaving]
                    archived |= leaving
        left = [number for number in range(len(index.chunks)) if changed.get(number, True)]
        # A set that is gone counts as deleted, with its archive, so one that would be empty gets a row back.
        if left and size <= len(positions - archived):
            rows = changed.get(left[-1]) or (await index.columns(left[-1])).rows()
            await self._put_back(key, rows.pop().position)
            changed[left[-1]] = rows
        self._rewrite_index(index, changed)
        return archived

    async def _put_back(self, key: str, position: int) -> None:
        (entry,) = await self._engine.log.entries_from(position, 1)
        if member := member_of(entry):
            self._add("ZADD", key, repr(member.score), member.member)
            for place, digest in (
                (digests_key, adopted_digest(entry)),
                (dated_key, entry.data.get("digest")),
            ):
                if digest:
                    self._add("HSET", place(key), digest, str(position))

    def _rewrite_index(self, index: Index, changed: dict[int, list[IndexRow]]) -> None:
        place, chunks = index_key(index.key), []
        for number, chunk in enumerate(index.chunks):
            if number not in changed:
                chunks.append(chunk)
                continue
            self._add("HDEL", place, chunk.name)
            if changed[number]:
                smaller, stored = pack_chunk(changed[number])
                chunks.append(smaller)
                self._add("HSET", place, smaller.name, stored)
        if chunks:
            self._add("HSET", place, DIRECTORY, pack_directory(chunks), SUMMARY, bytes(Summary.of(chunks)))
        else:
            self._add("UNLINK", place)

    def _index_of(self, key: str) -> int:
        return self.keys.setdefault(key, len(self.keys))

    def _add(self, command: str, key: str, *arguments: str | int | bytes) -> None:
        edit: list[Any] = [command, self._index_of(key)]
        for argument in arguments:
            if isinstance(argument, bytes):
                edit.append((len(self.bytes), len(self.bytes) + len(argument)))
                self.bytes += argument
            else:
                edit.append(argument)
        self.plan.append(edit)
