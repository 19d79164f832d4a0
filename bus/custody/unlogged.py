"""Reads what a tenant holds outside its log, so that it agrees with the part of the log that is exported.

Most of it is read before the log's last event is chosen, so it never refers to a later one. What says how
far deliveries have got is read last and taken back to that event, so that none is made twice.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence

from acmi_bus.bus.consumers import keys as consumer_keys
from acmi_bus.bus.consumers.progress import Progress, taken_back
from acmi_bus.bus.core import Engine, keys
from acmi_bus.bus.core.chunks import chunks, slices
from acmi_bus.bus.core.entry import decode
from acmi_bus.bus.custody import census
from acmi_bus.bus.custody import rows as log_rows
from acmi_bus.bus.custody.census import Role
from acmi_bus.bus.custody.pieces import KeyReader, Piece
from acmi_bus.bus.custody.provenance import Provenance
from acmi_bus.bus.custody.purge import deleted_aside
from acmi_bus.bus.custody.replay import live_checkpoints
from acmi_bus.bus.custody.spool import Spool
from acmi_bus.bus.custody.workspace import OnProgress, Workspace
from acmi_bus.bus.legacy.adoption import are_adopted
from acmi_bus.bus.legacy.foreign import Row, member_in
from acmi_bus.bus.legacy.key_names import is_timeline, key_bytes, scan
from acmi_bus.bus.redis import Script, reads
from acmi_bus.bus.state.entities import sorted_key
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.events import KeyDeleted, Unsubscribed

_HASHES = Script(__file__, "hashes.lua")

DESTINATIONS = (consumer_keys.WEBHOOKS, consumer_keys.NOTIFIERS)

# In this order, a row that the mirror writes meanwhile is either still marked as stale, or known.
_MIRROR = (
    consumer_keys.NOTION_CHANGES,
    *(key for key in consumer_keys.NOTION if key != consumer_keys.NOTION_CHANGES),
)
_ASKED_AT_ONCE = 500
_SETTLING_S, _POLL_S = 2.0, 0.2  # a consumer saves its position about once a second


class Unlogged:
    def __init__(
        self, engine: Engine, spool: Spool, report: OnProgress, left_out: Callable[[str], None]
    ) -> None:
        self.passed_over: set[str] = set()  # the families of state that `read_ahead` did not read
        self._engine = engine
        self._store = engine.store
        self._spool = spool
        self._report = report
        self._reader = KeyReader(engine.store, engine.store.prefix, left_out)
        self._provenance: Provenance | None = None
        self._views_at = 0
        self._settled_at_s = 0.0
        self._outdated: set[str | tuple[str, bytes]] = set()  # keys, and single fields of keys

    async def read_ahead(self, *, with_state: bool, include: Sequence[str] = ()) -> None:
        checkpoints = await live_checkpoints(Workspace(self._engine, None))
        self._views_at, looked_at = min(checkpoint.position for checkpoint in checkpoints), 0
        async for page in census.tenant_keys(self._store):
            wanted = []
            for name, role in page:
                is_state = role in (Role.STATE, Role.DELIVERY)
                if is_state and not with_state and name != keys.TRIMMED_THROUGH:
                    self.passed_over.add(keys.family(name) or census.MIRROR_STATE)
                elif (
                    role is Role.FLEET
                    or (role is Role.STATE and name != keys.ASIDE)
                    or (role is Role.UNRELATED and census.matches(self._store.prefix + name, include))
                ):
                    wanted.append(name)
            async for piece in self._reader.read(wanted, self._not_in_log):
                self._spool.add(tuple(piece))
                self._report("reading other keys", looked_at, 0)
            self._report("reading other keys", looked_at := looked_at + len(page), 0)
        self._settled_at_s = time.monotonic() + _SETTLING_S

    def follow(self, rows: Sequence[log_rows.Row]) -> None:
        """Call it with each page of the log, whose later events may delete or replace what was read."""
        if not self._spool.size_bytes or rows[-1].position <= self._views_at:
            return
        for entry in (decode(*row) for row in rows if row.position > self._views_at):
            key = str(entry.data.get("key"))
            if entry.type == KeyDeleted.event_type:
                self._outdated.add(entry.data["target"])
            elif entry.type == Unsubscribed.event_type:
                self._outdated.add((key, entry.data["thread"].encode()))
            elif ids.split_key(key)[1] in ids.DOCUMENT_SLOTS:
                self._outdated.add(key)

    def read_earlier(self) -> Iterator[Piece]:
        """What `read_ahead` found, once `follow` has seen the log."""
        is_begun = False
        for piece in map(Piece._make, self._spool.read()):
            is_begun = is_begun and not piece.is_first
            rows = [row for row in piece.rows if (piece.key, row[0]) not in self._outdated]
            if rows and piece.key not in self._outdated:
                # An import refuses a key that has no first piece, so the first that remains becomes it.
                yield piece._replace(rows=rows, is_first=not is_begun)
                is_begun = True

    async def read_deliveries(self, deletions: log_rows.Deletions) -> AsyncIterator[Piece]:
        store, last = self._store, deletions.last
        await self._let_consumers_save(last.position)
        # At one instant, since a webhook that has no position is never run. Their sizes are limited.
        together = (consumer_keys.CONSUMERS, *DESTINATIONS)
        positions, *registered = await store.call(*_HASHES([store.prefix + name for name in together]))
        consumers: list[Row] = [(name, taken_back(stored, last)) for name, stored in reads.pairs(positions)]
        for name, rows in zip(together, [consumers, *map(reads.pairs, registered)], strict=True):
            for index, some in enumerate(chunks(rows, lambda row: len(row[1]), _ASKED_AT_ONCE, limits.MIB)):
                yield Piece(name, "hash", list(some), is_first=not index)

        erased = await deleted_aside(store, deletions)

        async def within_log(name: str, kind: str, rows: list[Row]) -> list[Row]:
            if name == keys.ASIDE:
                return [row for row in rows if row[0] not in erased]
            if name in _MIRROR and name != consumer_keys.NOTION_DIRTY:
                return rows
            # A sorted set has the position as its score. A parked event, or a marker, begins with it.
            return [row for row in rows if float(row[kind == "zset"].partition(b" ")[0]) <= last.position]

        kinds = (consumer_keys.parked, consumer_keys.retries)
        names = [key(name.decode()) for name, _ in consumers for key in kinds]
        async for piece in self._reader.read([*names, *_MIRROR, keys.ASIDE], within_log):
            yield piece
        markers = keys.idempotency("")
        async for digests in scan(store, store.prefix + markers):
            async for piece in self._reader.read([markers + digest for digest in digests], within_log):
                yield piece

    async def _let_consumers_save(self, position: int) -> None:
        """One that is running may have delivered events that its stored position does not show yet."""
        for name in await self._store.fetch(reads.names("HKEYS", consumer_keys.CONSUMERS)):
            progress = Progress(self._engine, name)
            while time.monotonic() < self._settled_at_s and await progress.is_running():
                if (state := await progress.load()) is None or state.position >= position:
                    break
                await asyncio.sleep(_POLL_S)

    async def _not_in_log(self, name: str, kind: str, rows: list[Row]) -> list[Row]:
        """`page.lua` has left out documents and posts. Our other members look like anyone's."""
        if not census.is_shared(name) or kind not in ("zset", "set", "hash"):
            return rows
        if kind != "zset" and not census.is_list(name):
            self._provenance = self._provenance or await Provenance.of(self._engine.log, self._report)
            own = self._provenance.own.get(name, {})
            rows = [row for row in rows if reads.text(row[0]) not in own]
        kept: list[Row] = []
        for some in slices(rows, _ASKED_AT_ONCE):
            if census.is_list(name) and kind == "set":
                known = reads.are_scored(sorted_key(name), [reads.text(row[0]) for row in some])
            else:
                known = are_adopted(name, [member_in(kind, row) for row in some])
            found = await self._store.fetch(known)
            unknown = [row for row, is_known in zip(some, found, strict=True) if not is_known]
            if unknown and kind == "zset" and is_timeline(name):
                # An adopted member that has just been archived has left the set, and its digest too.
                place = key_bytes(self._store.prefix + name)
                scores = await self._store.call("ZMSCORE", place, *(row[0] for row in unknown))
                unknown = [row for row, score in zip(unknown, scores, strict=True) if score is not None]
            kept += unknown
        return kept
