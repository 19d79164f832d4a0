"""Pages of an index that holds the rows of every project, as the caller's project sees them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from acmi_bus.bus.coordination.handoffs import open_key, read_requests, request_row
from acmi_bus.bus.core import Capability
from acmi_bus.bus.core.chunks import slices
from acmi_bus.bus.core.indexes import IndexRow, page_of, row_after, rows_between
from acmi_bus.bus.redis import Read, reads, together
from acmi_bus.schemas import limits
from acmi_bus.schemas.paging import Page, encode_cursor


class Listed(NamedTuple):
    """A stretch of an index, and how to read what its rows stand for."""

    key: str
    first: str
    end: str | None
    values: Callable[[Sequence[IndexRow]], Read[list[Any]]]

    def rows(self, after: str, count: int) -> Read[list[IndexRow]]:
        return rows_between(self.key, max(after, self.first), self.end, count)

    @property
    def size(self) -> Read[int]:
        return reads.number("ZLEXCOUNT", self.key, f"({self.first}", f"({self.end}" if self.end else "+")


def open_requests(family: str, now_ms: int, due_before: str | None = None) -> Listed:
    def requests(rows: Sequence[IndexRow]) -> Read[list[Any]]:
        return read_requests(rows).then(lambda found: [request_row(request, now_ms) for request in found])

    return Listed(open_key(family), "", due_before, requests)


class Lists(Capability):
    async def page(self, listed: Listed, limit: int, cursor: str | None) -> Page[Any]:
        after = row_after(cursor)
        if self._caller.project is None:
            found, total = await self._get(together(listed.rows(after, limit + 1), listed.size), fresh=False)
            return page_of(found, await self._get(listed.values(found), fresh=False), limit, total)
        # An index holds every project's rows, so one project's are counted by reading them all.
        found = await self._get(listed.rows("", limits.SCANNED_ROWS), fresh=False)
        own = await self._visible(listed, found)
        total = len(own)
        if len(found) == limits.SCANNED_ROWS and after:  # too many to count, but paging still reaches each
            found = await self._get(listed.rows(after, limits.SCANNED_ROWS), fresh=False)
            own = await self._visible(listed, found)
        rest = {row: value for row, value in own.items() if row > after}
        page = page_of(list(rest), list(rest.values()), limit, total)
        if len(found) == limits.SCANNED_ROWS:
            page.next_cursor = page.next_cursor or encode_cursor(found[-1])
        return page

    async def _visible(self, listed: Listed, found: Sequence[IndexRow]) -> dict[IndexRow, Any]:
        values = zip(found, await self.in_chunks(listed.values, found), strict=True)
        return {row: value for row, value in values if value and self._caller.sees(value.get("project"))}

    async def in_chunks[K, V](
        self, read: Callable[[Sequence[K]], Read[list[V]]], keys: Sequence[K]
    ) -> list[V]:
        return [
            value
            for some in slices(keys, limits.PAGE_ROWS)
            for value in await self._get(read(some), fresh=False)
        ]
