"""Lets a search of named timelines use the indexes, so that it need not read each of their events."""

from collections.abc import Sequence
from contextlib import aclosing
from typing import cast

from acmi_bus.bus.core import Capability, Entries, Entry, Part
from acmi_bus.bus.legacy import members
from acmi_bus.bus.redis import Scored, each, together
from acmi_bus.bus.state import posts
from acmi_bus.bus.state.rules import LaneRule
from acmi_bus.bus.state.scan import Row
from acmi_bus.bus.state.search.coverage import is_all_logged, is_all_posted
from acmi_bus.bus.state.search.lookup import Lookup
from acmi_bus.bus.state.search.segment import BLOCK
from acmi_bus.bus.state.search.words import folded, holds, text_of
from acmi_bus.bus.state.sorted_sets import member_of, size_of
from acmi_bus.schemas import ids, limits

FEW_ROWS = 1_000  # these are quicker to read than to look up


class DistantPosts(Capability):
    _entries = Part(Entries)

    async def rows(self, timelines: Sequence[str], words: Sequence[str]) -> list[Row] | None:
        """Every row of these timelines that holds the words, less some that the caller does not see.

        None if there may be many, or if the timelines are short or have events that the log lacks.
        """
        checks = together(each(map(is_all_logged, timelines)), each(map(size_of, timelines)))
        snapshot = await self._read(checks, fresh=False)
        logged, sizes = snapshot.value
        if not all(logged) or sum(size for size in sizes if isinstance(size, int)) < FEW_ROWS:
            return None
        lookup = await Lookup.begin(self._engine, snapshot.mark.position)
        named = folded(ids.entity_of(timelines[0])).split() if len(timelines) == 1 else []
        blocks: list[int] = []
        async with aclosing(lookup.blocks([*words, *named], project=self._caller.project)) as candidates:
            async for block in candidates:
                blocks.append(block)
                if len(blocks) * BLOCK > limits.SCANNED_ROWS:
                    return None
        rows: list[Row] = []
        for block in blocks:
            holding = [
                entry
                for entry in await lookup.entries(block, words)
                if entry.data.get("key") in timelines
                and (post := posts.post_in(entry))
                and holds(text_of(post.event), words)
            ]
            rows += [_row(entry, timelines) for entry in await self._entries.undeleted(holding)]
            if lookup.is_out_of_time or sum(len(row.member) for row in rows) > limits.MAX_REPLY_BYTES:
                return None
        return rows

    async def in_project(
        self, timelines: Sequence[str], edges: Sequence[Row], count: int, *, reverse: bool
    ) -> list[Row] | None:
        """From each edge on, over `count` rows that the caller's project sees, or all that there are.

        Each timeline has an edge of its own, since writers may give times, and positions then say nothing
        of the order between timelines. None if only reading each row can tell.
        """
        starts = {ids.entity_of(timelines[row.source]): members.position_in(row.member) or 0 for row in edges}
        (lanes,) = self._handle.rules(LaneRule)
        if not (
            all(starts.values()) and all(await self._get(each(map(is_all_posted, timelines)), fresh=False))
        ):
            return None
        wanted = await lanes.positions(starts, count + 1, reverse=reverse)
        if wanted is None or len(wanted) > limits.SCANNED_ROWS:
            return None
        entries = await self._entries.undeleted_at(wanted)
        # Some are missing if they are forgotten or very large.
        return [_row(entry, timelines) for entry in entries] if len(entries) == len(wanted) else None


def _row(entry: Entry, timelines: Sequence[str]) -> Row:
    member, score = cast(Scored, member_of(entry))
    return Row(score, member, timelines.index(entry.data["key"]), 0)
