"""Paging through memories as a person does: by age, and whatever their standing."""

from typing import Annotated

import numpy as np
from pydantic import Field

from acmi_bus.bus.core import Capability
from acmi_bus.bus.memory import records
from acmi_bus.bus.memory.index_updater import IndexUpdater
from acmi_bus.schemas import limits
from acmi_bus.schemas.memory import Memory
from acmi_bus.schemas.paging import Page, decode_cursor, encode_cursor
from acmi_bus.schemas.values import check_count

_Position = Annotated[int, Field(ge=0, le=limits.POSITIONS)]


class Browsing(Capability):
    async def page(self, context: str | None, limit: int, cursor: str | None) -> Page[Memory]:
        limit = check_count(limit, "limit")
        before = decode_cursor(cursor, _Position) if cursor else limits.POSITIONS
        index, _ = await self._engine.shared(IndexUpdater).current()
        rows = np.fromiter(index.rows.values(), np.int64, len(index.rows))
        rows = rows[index.inside(context, context is not None, self._caller.project)[rows]]
        older = np.sort(rows[index["position"][rows] < before])[::-1]  # rows are in the order of the log
        shown = older[:limit]
        following = encode_cursor(int(index["position"][shown[-1]])) if len(older) > limit else None
        snapshot = await self._read(records.read_all([index.ids[row] for row in shown]))
        found = list(filter(None, snapshot.value))
        return Page(
            [records.as_memory(record, snapshot.now_ms) for record in found],
            following,
            lambda count: encode_cursor(found[count - 1]["position"]),
            len(rows),
        )
