"""Trims a replay as it goes, so that it needs no more room than the views that it stands for.

Which members a live set still has depends on when it was archived, and the log does not say. So a replay
moves those that the live index lists. Where that index is lost or damaged, it also moves the old members that
the live set lacks, and a rebuild then puts them back as archived.
"""

import hashlib
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from acmi_bus.bus.core.entry import decode
from acmi_bus.bus.core.trimmed import FAMILY, Decoded, Index, IndexDamaged, IndexMoved, index_key, summary_of
from acmi_bus.bus.core.trimmed_format import IndexRow, Summary
from acmi_bus.bus.custody.rows import heading, read_rows
from acmi_bus.bus.custody.trimming import Candidate, Trimmer
from acmi_bus.bus.custody.workspace import Workspace
from acmi_bus.bus.legacy import foreign, members
from acmi_bus.bus.legacy.adoption import original_bytes, original_of
from acmi_bus.bus.legacy.key_names import key_bytes, scan
from acmi_bus.bus.redis import reads
from acmi_bus.schemas.events import MemberAdopted, MemberRemoved


class _Undoing(NamedTuple):
    position: int
    key: str


class ImportTrimmer(Trimmer):
    """For views that have yet to see the rest of the log, where an event may take a member back."""

    _taken_back: dict[int, _Undoing] | None = None

    async def choose(self, key: str, candidates: Sequence[Candidate]) -> list[Candidate]:
        return await self._lasting(await super().choose(key, candidates))

    async def trim_all(self) -> None:
        if self.through:
            async for key in self.sets():
                await self.trim(key)

    async def _lasting(self, candidates: list[Candidate]) -> list[Candidate]:
        undone = await self._undone() if candidates else ()
        return [one for one in candidates if one.position not in undone]

    async def _undone(self) -> dict[int, _Undoing]:
        if self._taken_back is None:
            self._taken_back = await _taken_back(self._space)
        return self._taken_back


class ReplayTrimmer(ImportTrimmer):
    def __init__(self, space: Workspace, through: int, under: str, *, sparing: bool) -> None:
        """If `sparing`, a member that another program has removed from a set does not come back."""
        super().__init__(space, through, under)
        self._sparing = sparing
        self._listed = bytearray()  # a bit for each position
        self._indexed: set[str] = set()
        self._damaged: set[str] = set()
        self._has_adopted = False

    async def read_live_indexes(self) -> None:
        self._listed = bytearray(await self._space.engine.log.head() // 8 + 1)
        async for names in scan(self._store, self._store.prefix, f"{FAMILY}:*"):
            for key in (name.removeprefix(f"{FAMILY}:") for name in names):
                self._indexed.add(key)
                try:
                    async for row in self._rows(key, ""):
                        self._has_adopted |= row.is_adopted
                        if row.position >> 3 < len(self._listed):
                            self._listed[row.position >> 3] |= 1 << (row.position & 7)
                except (IndexDamaged, IndexMoved):
                    self._damaged.add(key)

    async def choose(self, key: str, candidates: Sequence[Candidate]) -> list[Candidate]:
        chosen = {one for one in candidates if self._is_listed(one.position)}
        if key in self._damaged or not self._sparing:
            old = [one for one in candidates if 0 < one.position <= self.through and not one.is_recent]
            chosen.update(
                await self._lasting(await self._not_live(key, [one for one in old if one not in chosen]))
            )
        return [one for one in candidates if one in chosen]

    async def stops(self) -> list[_Undoing]:
        """Where another program added an archived member again. Its set must be trimmed just before."""
        undone = await self._undone() if self._has_adopted else {}
        return sorted(later for position, later in undone.items() if self._is_listed(position))

    async def trim_all(self) -> None:
        if self.through or self._indexed:
            async for key in self.sets():
                if key in self._indexed or not self._sparing:
                    await self.trim(key)

    async def trim_whole(self, key: str) -> None:
        """From its first member to its last: the live set may have had others' members among its newest."""
        self.start_again(key)
        kept, self._kept = self._kept, 0
        await self.trim(key)
        self._kept = kept
        self.start_again(key)

    async def finish(self) -> None:
        for key in self._indexed:
            await self.trim_whole(key)
        self.start_again()
        if self.through and not self._sparing:
            async for key in self.sets():
                if key not in self._indexed:
                    await self.trim(key)

    async def drop_sets(self) -> None:
        """For a replay whose sorted sets will not be used, but to make their indexes."""
        async for key in self.sets(small_too=True):
            if key not in self._indexed:
                await self._store.call(*self._space.fenced("UNLINK", self._prefix + key))

    async def equal_indexes(self) -> set[str]:
        """Those that have the same rows on both sides, wherever their chunks begin and end."""
        equal = set()
        for key in self._indexed - self._damaged:
            try:
                if await self._fingerprint(key, "") == await self._fingerprint(key, self._under) != b"":
                    equal.add(index_key(key))
            except (IndexDamaged, IndexMoved):
                continue
        return equal

    def _is_listed(self, position: int) -> bool:
        return position >> 3 < len(self._listed) and bool(self._listed[position >> 3] >> (position & 7) & 1)

    async def _not_live(self, key: str, candidates: list[Candidate]) -> list[Candidate]:
        if not candidates or await self._store.fetch(reads.kind(key)) != "zset":
            return candidates
        scores = await self._store.call(
            "ZMSCORE", self._store.prefix + key, *(one.member for one in candidates)
        )
        return [one for one, score in zip(candidates, scores, strict=True) if score is None]

    async def _fingerprint(self, key: str, under: str) -> bytes:
        """Empty if there is no row."""
        digest, is_empty = hashlib.blake2b(), True
        async for row in self._rows(key, under):
            digest.update(b"%a %d %d\n" % row)
            is_empty = False
        return b"" if is_empty else digest.digest()

    async def _rows(self, key: str, under: str) -> AsyncIterator[IndexRow]:
        """Read afresh. Raises unless the hash holds all that it should, and nothing else."""
        place = key_bytes(self._store.prefix + under + index_key(key))
        if (kind := await self._store.call("TYPE", place)) == b"none":
            return
        if kind != b"hash" or not (summary := await self._store.fetch(summary_of(key, under))):
            raise IndexDamaged(key)
        index = await Index.open(self._store, key, summary, Decoded(), under)
        async for rows in index.runs(range(index.starts[-1])):
            for row in rows:
                yield row
        if (
            summary != Summary.of(index.chunks)
            or await self._store.call("HLEN", place) != len(index.chunks) + 2
        ):
            raise IndexDamaged(key)


async def _taken_back(space: Workspace) -> dict[int, _Undoing]:
    """The positions whose member a later event moves or removes, which it can do only in the set itself."""
    log, headings = space.engine.log, (heading(MemberAdopted), heading(MemberRemoved))
    latest: dict[bytes, int] = {}
    taken_back = {}
    async for rows in read_rows(log, 0, await log.head()):
        theirs = (row for row in rows if row.stored.startswith(headings) or b'"original":{' in row.stored)
        for entry in (decode(*row) for row in theirs):
            if "text" not in (original := original_of(entry)):
                continue
            member = original_bytes(original)
            name = foreign.digest(key_bytes(entry.data["key"]) + b"\n" + member)
            if earlier := latest.get(name) or members.position_in(member):
                taken_back[earlier] = _Undoing(entry.position, entry.data["key"])
            latest[name] = entry.position
    return taken_back
