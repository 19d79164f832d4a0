"""Lets a reader of a timeline that projects share pass over the posts of the others."""

from collections.abc import Sequence

from acmi_bus.bus.core import Capability
from acmi_bus.bus.core.feeds import Span
from acmi_bus.bus.mail.keys import FEEDS, OUT_OF_ORDER, Turns, lane
from acmi_bus.bus.redis import each
from acmi_bus.bus.state.rules import LaneRule
from acmi_bus.schemas import limits


class Lanes(Capability, LaneRule):
    async def positions(
        self, entities: Sequence[str], after: int, count: int, *, reverse: bool
    ) -> list[int] | None:
        first, last = (1, after - 1) if reverse else (after + 1, limits.POSITIONS)
        spans = []
        for entity, head in zip(entities, await self._get(each(map(FEEDS.read_head, entities))), strict=True):
            if (turns := Turns(*head.notes)).latest_ts == OUT_OF_ORDER:
                return None
            # One bound for an entity's feeds, so that a post which arrives meanwhile is in none of them.
            ends = {
                lane(entity, project): head.last for project in turns.projects if self._caller.sees(project)
            }
            ends[entity] = turns.unlaned[0] if turns.unlaned else head.last
            spans += [Span(feed, count, first, min(end, last)) for feed, end in ends.items()]
        wanted = [span for span in spans if span.first <= span.last]
        found = await self._get(FEEDS.read_each(wanted, reverse=reverse), fresh=False) if wanted else []
        return sorted((row.position for rows in found for row in rows), reverse=reverse)[:count]
