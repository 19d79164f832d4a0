"""The log as a reader sees it."""

from collections import deque
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from acmi_bus.bus.core import Entries, Entry, Mark, Part
from acmi_bus.bus.core.listener import ANYTHING, Watch
from acmi_bus.bus.core.log import BATCH_ENTRIES
from acmi_bus.bus.core.projecting import keep_projected
from acmi_bus.bus.overview.health import Health
from acmi_bus.bus.state.search.index import SearchIndex
from acmi_bus.schemas import times
from acmi_bus.schemas.times import Moment
from acmi_bus.schemas.values import check_count, check_position

_REMEMBERED_SLICES = 1_000


class LogSlice(NamedTuple):
    entries: Sequence[Entry]  # without deleted content
    position: int  # where to read on from
    head: int


class LogReader(Health):
    """Every event of the tenant, in order."""

    _entries = Part(Entries)

    async def head(self) -> int:
        return await self._engine.log.head()

    @property
    def last_seen_head(self) -> int:
        """As of this process's latest write, or read of the views. It asks nothing of Redis."""
        return self._engine.views.head_seen.position

    async def read(self, after: int = 0, limit: int = BATCH_ENTRIES) -> LogSlice:
        tail = await self._engine.log.tail(check_position(after, "after"), check_count(limit, "limit"))
        entries = tail.entries()
        return LogSlice(await self._entries.undeleted(entries), after + len(entries), tail.head)

    async def position_before(self, moment: Moment) -> int:
        """The last position that is older than a time, or than a span such as "24h"; 0 if none is."""
        now = await self._engine.views.current()
        return await self._engine.log.last_before(times.since_ms(moment, now.now_ms) - 1)

    async def follow(self, after: int | None = None) -> AsyncIterator[Entry]:
        """Every entry past `after`, or from now, for ever."""
        position = start = await self.head() if after is None else after
        seen = deque[Mark](maxlen=_REMEMBERED_SLICES)
        with self._engine.listener.watch() as watch:
            while True:
                entries, position, head = await self.read(position)
                if seen and not await self._engine.log.holds(seen[-1]):
                    seen.pop()  # a failover lost it, so go back to what remains
                    position = seen[-1].position if seen else start
                    continue
                seen.extend(entry.mark for entry in entries[-1:])
                for entry in entries:
                    yield entry
                if position >= head:
                    position = head  # lower only if a failover lost the tail
                    await watch.wait([ANYTHING])

    async def wait(self, head: int, timeout_s: float) -> None:
        """Return when the log may no longer end at `head`, or after `timeout_s`."""
        with self.watch() as watch:
            if await self.head() == head:
                await watch.wait([ANYTHING], timeout_s)

    def watch(self) -> Watch:
        """For waiting on several things at once, such as entities and an inbox's `feeds`."""
        return self._engine.listener.watch()

    async def project(self) -> None:
        """Keep the views and the feeds at the head of the log, until cancelled, as a worker does."""
        await keep_projected(self._engine)

    async def index(self) -> None:
        """Keep the search index near the head of the log, until cancelled, as a worker does."""
        await self._engine.shared(SearchIndex).keep_current()
