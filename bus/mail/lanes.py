"""Lets a reader of a timeline that projects share pass over the posts of the others."""

from collections.abc import Mapping

from acmi_bus.bus.core import Capability
from acmi_bus.bus.core.feeds import Span
from acmi_bus.bus.mail.keys import FEEDS, OUT_OF_ORDER, Turns, lane
from acmi_bus.bus.redis import each
from acmi_bus.bus.state.rules import LaneRule
from acmi_bus.schemas import limits


class Lanes(Capability, LaneRule):
    async def positions(self, starts: Mapping[str, int], count: int, *, reverse: bool) -> list[int] | None:
        heads = await self._get(each(map(FEEDS.read_head, starts)))
        wanted = []
        for (entity, start), head in zip(starts.items(), heads, strict=True):
            if (turns := Turns(*head.notes)).latest_ts == OUT_OF_ORDER:
                return None
            first, last = (1, start) if reverse else (start, limits.POSITIONS)
            # One bound for an entity's feeds, so that a post which arrives meanwhile is in none of them.
            ends = {
                lane(entity, project): head.last for project in turns.projects if self._caller.sees(project)
            }
            ends[entity] = turns.unlaned[0] if turns.unlaned else head.last
            spans = [Span(feed, count, first, min(end, last)) for feed, end in ends.items()]
            wanted += [(entity, span) for span in spans if span.first <= span.last]
        read = FEEDS.read_each([span for _, span in wanted], reverse=reverse)
        found: dict[str, list[int]] = {entity: [] for entity in starts}
        for (entity, _), rows in zip(
            wanted, await self._get(read, fresh=False) if wanted else [], strict=True
        ):
            found[entity] += [row.position for row in rows]
        return [position for some in found.values() for position in sorted(some, reverse=reverse)[:count]]
