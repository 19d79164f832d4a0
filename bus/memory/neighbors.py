"""Adds to a recall's matches the memories that are linked to them."""

from collections import deque
from collections.abc import Iterable

from acmi_bus.bus.core import Capability, Part
from acmi_bus.bus.memory.graph import Edges
from acmi_bus.bus.memory.index.index import Index
from acmi_bus.bus.memory.results import Pick
from acmi_bus.bus.memory.scope import NeighborOptions, Scope
from acmi_bus.schemas import memory as schema
from acmi_bus.schemas.memory import NEIGHBOR_DEPTH

_FRONTIER = 200
_HISTORY_EDGES = {schema.SUPERSEDES, schema.SUPERSEDED_BY, schema.CONSOLIDATED_FROM}


class Neighbors(Capability):
    _edges = Part(Edges)

    async def added_to(
        self, index: Index, scope: Scope, following: NeighborOptions, ranked: list[Pick]
    ) -> tuple[list[Pick], bool]:
        """The picks, with neighbours in the places of the weakest, and whether any neighbour was left out."""
        primaries: dict[str, Pick] = {}
        neighbors: dict[str, Pick] = {}
        left_out: set[str] = set()
        tokens_left, all_seen = scope.token_budget or float("inf"), True
        waiting = deque(ranked)
        # Places that the best matches' neighbours do not need go to further matches, and to theirs.
        while waiting and (free := scope.limit - len(primaries) - len(neighbors)):
            places = max(1, free - following.neighbor_limit + len(neighbors), free // 2 if primaries else 0)
            added: list[str] = []
            while waiting and len(added) < places:
                if (pick := waiting.popleft()).tokens <= tokens_left and pick.memory_id not in neighbors:
                    primaries[pick.memory_id] = pick
                    added.append(pick.memory_id)
                    tokens_left -= pick.tokens
            reached, whole = await self._walk(index, scope, following, added, primaries)
            all_seen = all_seen and whole
            room = min(following.neighbor_limit, scope.limit - len(primaries))
            for pick in reached:
                if pick.memory_id in neighbors:
                    continue
                if len(neighbors) < room and pick.tokens <= tokens_left:
                    neighbors[pick.memory_id] = pick
                    tokens_left -= pick.tokens
                else:
                    left_out.add(pick.memory_id)
        more = bool(left_out - primaries.keys() - neighbors.keys()) or not all_seen
        return [*primaries.values(), *neighbors.values()], more

    async def _walk(
        self,
        index: Index,
        scope: Scope,
        following: NeighborOptions,
        frontier: list[str],
        primaries: Iterable[str],
    ) -> tuple[list[Pick], bool]:
        """The memories within reach of the frontier, nearest first, and whether every edge was looked at."""
        found: list[Pick] = []
        visited, all_seen = dict.fromkeys(primaries), True
        for distance in range(1, min(following.depth, NEIGHBOR_DEPTH) + 1):
            if not frontier:
                break
            steps, whole = await self._edges.hop(frontier[:_FRONTIER], following.edge_types, visited)
            all_seen, frontier = all_seen and whole and len(frontier) <= _FRONTIER, []
            admitted, inside = index.admitted(*scope.bounds), index.inside(*scope.bounds)
            for link, created_ms, reached in steps:
                if (row := index.rows.get(reached)) is None:
                    continue
                # A retired memory comes only to a caller who asked for history by naming its kind of edge.
                wants_history = following.edge_types is not None and link.relationship in _HISTORY_EDGES
                if not (admitted[row] or (wants_history and inside[row] and not index["live"][row])):
                    continue
                visited[reached] = None
                frontier.append(reached)
                direction = "outgoing" if link.target == reached else "incoming"
                relationship = {"edge": link.edge(created_ms), "direction": direction}
                fields = {"retrievalRole": "neighbor", "distance": distance, "relationship": relationship}
                found.append(Pick(reached, int(index["tokens"][row]), fields))
        return found, all_seen
