"""The board: work items by state, most urgent first, and what each waits for."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, cast, get_args

from pydantic import Field

from acmi_bus.bus.coordination.work.items import BOARD, SHOWN_BLOCKERS, Item, lanes_of, read_items
from acmi_bus.bus.core import Capability
from acmi_bus.bus.core.chunks import slices
from acmi_bus.bus.core.indexes import rows_under
from acmi_bus.bus.redis import each, reads
from acmi_bus.schemas import limits
from acmi_bus.schemas.coordination import BoardRow, WorkState
from acmi_bus.schemas.paging import Page, decode_cursor, encode_cursor
from acmi_bus.schemas.times import iso

STATES: tuple[WorkState, ...] = get_args(WorkState)

_Cursor = tuple[Annotated[int, Field(ge=0, lt=len(STATES))], str]


@dataclass(slots=True)
class Board(Page[BoardRow]):
    counts: dict[WorkState, int] = field(default_factory=dict)  # of all pages; a state with none is left out


class Boards(Capability):
    async def page(self, states: Sequence[WorkState], limit: int, cursor: str | None = None) -> Board:
        lanes = lanes_of(self._caller.project)
        first, after = decode_cursor(cursor, _Cursor) if cursor else (0, "")
        sizes = each(
            each(
                reads.number("ZLEXCOUNT", BOARD, f"({lane}\t{state}\t", f"({lane}\t{state}\n")
                for lane in lanes
            ).then(sum)
            for state in states
        )
        counts = {state: size for state, size in zip(states, await self._get(sizes), strict=True) if size}
        places: list[tuple[int, str]] = []
        for index, state in enumerate(STATES):
            if state in counts and index >= first and (room := limit + 1 - len(places)) > 0:
                start = after if index == first else ""
                found = await self._get(
                    each(rows_under(BOARD, f"{lane}\t{state}", room, start) for lane in lanes), fresh=False
                )
                places += sorted((index, row.split("\t", 2)[2]) for rows in found for row in rows)[:room]
        rows = await self.rows([place.partition("\t")[2] for _, place in places[:limit]])

        def cursor_after(count: int) -> str:
            return encode_cursor(places[count - 1])

        following = cursor_after(limit) if len(places) > limit else None
        return Board(rows, following, cursor_after, sum(counts.values()), counts)

    async def rows(self, work_ids: Sequence[str]) -> list[BoardRow]:
        found = await self._get(read_items(work_ids), fresh=False)
        blockers = list({name for item in found for name in item.blocked_by[:SHOWN_BLOCKERS]})
        states: dict[str, str] = {}
        for some in slices(blockers, limits.PAGE_ROWS):
            for name, item in zip(some, await self._get(read_items(some), fresh=False), strict=True):
                states[name] = item.state if item.exists else "missing"
        return [_row(work_id, item, states) for work_id, item in zip(work_ids, found, strict=True)]


def _row(work_id: str, item: Item, states: dict[str, str]) -> BoardRow:
    row: dict[str, Any] = {
        "work_id": work_id,
        "state": item.state,
        "status": item.status,
        "priority": item.priority,
    }
    optional = {
        "title": item.facts.get("title"),
        "holder": item.holder,
        "owner": item.facts.get("owner"),
        "project": item.project,
        "waits_for": item.is_unfinished and {name: states[name] for name in item.blocked_by[:SHOWN_BLOCKERS]},
        "not_before": item.is_unfinished and item.waits_until,
        "failed_attempts": item.failures,
    }
    return cast(BoardRow, row | {name: value for name, value in optional.items() if value})


def explained(row: BoardRow) -> str:
    """Why an item cannot be taken now."""
    if row["state"] == "blocked":
        why = "waits for " + ", ".join(
            f"{name} ({state})" for name, state in list(row["waits_for"].items())[:3]
        )
    elif row["state"] == "waiting":
        why = f"waits until {iso(row['not_before'])}"
    elif row["state"] == "claimed":
        why = f"is claimed by {row['holder']}"
    elif row["state"] == "ready":
        why = f"is for {row['owner']}" if "owner" in row else "is not among those asked for"
    else:
        why = f"has the status {row['status']!r}" if row["state"] == "held" else f"is {row['state']}"
    return f"{row['work_id']} {why}"
