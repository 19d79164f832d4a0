"""Work items with all that they depend on, for drawing."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from acmi_bus.bus.coordination.work.board import Boards
from acmi_bus.bus.coordination.work.items import DEPENDENTS, read_items
from acmi_bus.bus.core import Capability, Part
from acmi_bus.schemas import limits
from acmi_bus.schemas.coordination import BoardRow


@dataclass(slots=True)
class WorkGraph:
    items: dict[str, BoardRow] = field(default_factory=dict)
    depends_on: dict[str, list[str]] = field(default_factory=dict)  # for each of `items`
    missing: list[str] = field(default_factory=list)  # named, but nobody has created them
    left_out: list[str] = field(default_factory=list)  # named, but past the limit


class Graphs(Capability):
    _boards = Part(Boards)

    async def under(self, work_ids: Sequence[str], limit: int) -> WorkGraph:
        """Nearest first, so that the limit cuts off only what is far away."""
        graph, seen = WorkGraph(), set(work_ids)
        graph.left_out = list(dict.fromkeys(work_ids))
        while graph.left_out and (room := min(limit - len(graph.items), limits.PAGE_ROWS)) > 0:
            some, graph.left_out = graph.left_out[:room], graph.left_out[room:]
            found = dict(zip(some, await self._get(read_items(some)), strict=True))
            graph.missing += [name for name, item in found.items() if not item.exists]
            for row in await self._boards.rows([name for name, item in found.items() if item.exists]):
                needed = graph.depends_on[row["work_id"]] = found[row["work_id"]].depends_on
                graph.items[row["work_id"]] = row
                graph.left_out += [name for name in needed if name not in seen]
                seen.update(needed)
        return graph

    async def dependents(self, work_id: str) -> list[str]:
        return sorted(await DEPENDENTS.read(self._engine.views, work_id))
