"""Work items: entities of the `work` namespace, with their dependencies and sessions."""

import asyncio
import re
from collections.abc import Coroutine, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Unpack

from acmi_bus.bus.coordination.claims.holdings import live_row, read_holding
from acmi_bus.bus.coordination.work.board import STATES, Board, Boards
from acmi_bus.bus.coordination.work.dependencies import (
    Dependencies,
    checked_dependencies,
    in_dependency_order,
)
from acmi_bus.bus.coordination.work.graph import Graphs, WorkGraph
from acmi_bus.bus.coordination.work.hints import Hints
from acmi_bus.bus.coordination.work.items import LISTED, Item, document_keys, facts_in, read_item, read_items
from acmi_bus.bus.coordination.work.news import WorkNews
from acmi_bus.bus.coordination.work.plans import PlanItem, checked_plan, in_item
from acmi_bus.bus.coordination.work.queue import WorkQueue
from acmi_bus.bus.coordination.work.statuses import PAUSED, meaning, rank
from acmi_bus.bus.core import Capability, Change, Draft, Entries, Entry, Part, Projection, WriteOptions
from acmi_bus.bus.core.indexes import page_of, row_after, rows_between
from acmi_bus.bus.legacy import foreign
from acmi_bus.bus.legacy.adoption import visible_document
from acmi_bus.bus.redis import reads, together
from acmi_bus.bus.state.document_writes import DocumentWrites, checked_write
from acmi_bus.bus.state.documents import Profiles, Signals, Written
from acmi_bus.bus.state.entities import Entities
from acmi_bus.bus.state.keyspace import Keyspace
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.coordination import ClaimRow, DependenciesSet, WorkState
from acmi_bus.schemas.errors import Conflict, InvalidArgument, NotFound, quoted
from acmi_bus.schemas.events import ProfileWritten, SignalsWritten, WorkCreated, WorkSessionAdded
from acmi_bus.schemas.paging import Page
from acmi_bus.schemas.times import Moment, iso, moment_ms
from acmi_bus.schemas.values import check_count, digest
from acmi_bus.schemas.views import TimelineEvent

_ID_CHARACTERS = 40
_EVENTS_PER_CREATION = 5  # profile, signals, the end of a claim with its mail, and WorkCreated

work_sessions = Projection()


@work_sessions.on(WorkSessionAdded)
def _add_session(view: Draft, entry: Entry) -> None:
    view.add(entry.data["key"], entry.data["session_id"])


@dataclass(slots=True)
class WorkItem:
    work_id: str
    profile: Any
    signals: Any
    timeline: list[TimelineEvent]  # newest first
    sessions: Page[str] | None
    depends_on: list[str]
    blocked_by: list[str]  # the dependencies that are not done
    claim: ClaimRow | None
    state: WorkState | None  # None if only another program has written it
    failed_attempts: int


@dataclass(frozen=True, slots=True)
class Planned(Written):
    unknown_dependencies: list[str]  # they block the item until they have been created and done


class Work(Capability):
    """Work items, and what each depends on."""

    _boards = Part(Boards)
    _dependencies = Part(Dependencies)
    _graphs = Part(Graphs)
    _hints = Part(Hints)
    _news = Part(WorkNews)
    _profiles = Part(Profiles)
    _entities = Part(Entities)
    _entries = Part(Entries)
    _keys = Part(Keyspace)
    _queue = Part(WorkQueue)
    _signals = Part(Signals)
    _writes = Part(DocumentWrites)

    async def create(
        self,
        work_id: str,
        profile: dict[str, Any],
        *,
        signals: dict[str, Any] | None = None,
        depends_on: Sequence[str] = (),
        **options: Unpack[WriteOptions],
    ) -> Planned:
        """For an id that exists, a call that would change the item is refused, unless it is the original."""
        entity = f"work:{ids.segment(work_id, 'work_id')}"
        profile_key, signals_key = document_keys(work_id)
        self._caller.check_key(profile_key)
        profile_event = checked_write(ProfileWritten, profile_key, profile, "profile", "replace")
        profile_event.project, profile_event.announce = self._caller.project, True
        signals_event = (
            None
            if signals is None
            else checked_write(SignalsWritten, signals_key, signals, "signals", "merge")
        )
        needed = checked_dependencies(depends_on)
        created = WorkCreated(id=work_id, depends_on=needed or None)

        async def decide() -> Change:
            snapshot = await self._read(together(visible_document(profile_key), read_item(work_id)))
            visible, item = snapshot.value
            existing = await foreign.value_of(self._engine.store, profile_key, visible)
            if existing is not None:
                if not self._caller.sees(item.project) and "project" not in profile:
                    raise Conflict(
                        f"the project {item.project!r} has a work item {work_id!r}; choose another id",
                        field="work_id",
                    )
                present = await self._signals.all(entity) if signals else {}
                now = [existing, present, item.depends_on]
                if digest(now) == digest([profile, present | (signals or {}), needed or item.depends_on]):
                    return Change([])
                if digest(await self._as_created(work_id, item)) == digest([profile, signals or {}, needed]):
                    return Change([])
                raise Conflict(
                    f"work item {work_id!r} exists, and differs; choose another id, or change its "
                    "profile, signals or dependencies",
                    field="work_id",
                )
            changes = [Change([profile_event], [snapshot.unchanged(profile_event.key)])]
            if signals_event is not None:
                changes.append(await self._writes.decide(signals_event, "signals", options.get("fence")))
            changes.append(await self._dependencies.without_cycle(work_id, needed))
            return Change.join([*changes, Change([created])])

        receipt = await self._write(decide, (vars(created), profile, signals), options)
        hinted = [*await self._hints.about(profile), *await self._hints.about(signals)]
        return await self._planned(profile_key, receipt.position, needed, hinted)

    async def unused_id(self, title: str) -> str:
        """An id from a title's first words. A title may well be used again, so a taken id gets a number."""
        stem = "-".join(re.findall(r"\w+", title.lower()))[:_ID_CHARACTERS].rstrip("-") or "item"
        for number in count(1):
            work_id = stem if number == 1 else f"{stem}-{number}"
            if await self._profiles.get(f"work:{work_id}") is None:
                break
        return work_id

    async def plan(
        self, items: Sequence[Mapping[str, Any]], **options: Unpack[WriteOptions]
    ) -> Sequence[Planned]:
        """Create all of these items or none.

        Each has an `id`, perhaps `depends_on` and `signals`, and its profile's fields.
        They are queued in the order given, except that each comes after those it depends on.
        """
        planned = checked_plan(items)

        async def create(item: PlanItem) -> Planned:
            with in_item(item.number):
                return await self.create(item.id, item.profile, signals=item.signals, depends_on=item.needed)

        order = in_dependency_order({name: item.needed for name, item in planned.items()})
        calls = [create(planned[name]) for name in order]
        created = dict(zip(order, await self._handle.writer.batch(calls, options), strict=True))
        return [created[name] for name in planned]

    async def _planned(
        self, key: str, position: int, needed: Sequence[str], hinted: Sequence[str]
    ) -> Planned:
        unknown, warnings = await self._queue.unknown(needed), [*hinted]
        for name, item in zip(needed, await self._get(read_items(needed), fresh=False), strict=True):
            if item.exists and item.state in ("cancelled", "failed"):
                warnings.append(f"it is blocked by {name}, which is {item.state}")
        if unknown:
            warnings.append(f"it is blocked by {', '.join(unknown[:5])}, which nobody has created")
        return Planned(key, position, unknown, warning="; ".join(warnings[:5]) or None)

    async def _as_created(self, work_id: str, item: Item) -> Sequence[Any] | None:
        """The profile, signals and dependencies of the call that created an item, if one did."""
        if not item.opened:
            return None
        positions = list(range(item.opened, item.opened + _EVENTS_PER_CREATION))
        entries = await self._entries.undeleted_at(positions, limits.BATCH_BYTES)
        profile_key, signals_key = document_keys(work_id)
        values: dict[tuple[str, str | None], Any] = {}
        for entry in entries:
            if entry.type == WorkCreated.event_type and entry.data["id"] == work_id:
                return [
                    values.get((ProfileWritten.event_type, profile_key)),
                    values.get((SignalsWritten.event_type, signals_key), {}),
                    entry.data.get("depends_on", []),
                ]
            values[entry.type, entry.data.get("key")] = entry.data.get("value")
        return None

    async def depend(
        self, work_id: str, depends_on: Sequence[str], **options: Unpack[WriteOptions]
    ) -> Planned:
        """Replace an item's dependencies."""
        event = DependenciesSet(
            id=ids.segment(work_id, "work_id"), depends_on=checked_dependencies(depends_on)
        )
        key = document_keys(work_id)[0]
        self._caller.check_key(key)
        await self._queue.unknown([work_id])  # adopts it, if acmi-mcp wrote it

        async def decide() -> Change:
            snapshot = await self._read(read_item(work_id))
            if snapshot.value.profile is None:
                raise NotFound(f"there is no work item {work_id!r}; create it first", field="work_id")
            checked = await self._dependencies.without_cycle(work_id, event.depends_on)
            return Change.join([Change([event], [snapshot.unchanged(key)]), checked])

        receipt = await self._write(decide, vars(event), options)
        return await self._planned(key, receipt.position, event.depends_on, [])

    async def update(
        self,
        work_id: str,
        *,
        status: str | None = None,
        result: str | None = None,
        priority: int | str | None = None,
        owner: str | None = None,
        not_before: Moment | None = None,
        title: str | None = None,
        description: str | None = None,
        tags: Sequence[str] | None = None,
        depends_on: Sequence[str] | None = None,
        **options: Unpack[WriteOptions],
    ) -> Written:
        """Change an item that exists, all at once. An empty `owner` or `not_before` takes it away.

        The status `open` gives a failed item its attempts back.
        """
        entity = f"work:{ids.segment(work_id, 'work_id')}"
        if await self._queue.unknown([work_id]):
            raise NotFound(await self._queue.misspelt(work_id), field="work_id")
        if priority is not None and rank(priority) is None:
            raise InvalidArgument(
                f"{quoted(priority)} is not one; use 0 (first) to 4, P0 to P4, high or low", field="priority"
            )
        if isinstance(tags, str):
            raise InvalidArgument("must be a list", field="tags")
        if not_before:
            not_before = iso(moment_ms(not_before, "not_before", self._engine.views.now_ms(), forward=True))
        optional = {"owner": owner, "not_before": not_before}
        unset = [name for name, value in optional.items() if value == ""]
        state = _given({"status": status, "result": result, "priority": priority, "tags": tags and [*tags]})
        state |= {name: value for name, value in optional.items() if value}
        facts = _given({"title": title, "description": description})
        calls: list[Coroutine[Any, Any, Written]] = (
            [] if depends_on is None else [self.depend(work_id, depends_on)]
        )
        calls += [  # the signals last, since a status may end the claim whose fence both carry
            documents.write(entity, value, mode="merge", unset=unset, fence=options.get("fence"))
            for documents, value in ((self._profiles, facts), (self._signals, state))
            if value or unset
        ]
        if not calls:
            raise InvalidArgument("give something to change, such as its status, priority or owner")
        written: Sequence[Written] = await self._handle.writer.batch(calls, options)
        warning = "; ".join(each.warning for each in written if each.warning)
        return replace(written[-1], warning=warning or None)

    async def get(
        self, work_id: str, *, events: int = 50, max_bytes: int = limits.MAX_REPLY_BYTES
    ) -> WorkItem:
        entity = f"work:{ids.segment(work_id, 'work_id')}"
        await self._queue.settle()
        await self._news.announce()  # or a failed item's status could still be the old one
        view, sessions, snapshot = await asyncio.gather(
            self._entities.get(entity, events=events, max_bytes=max_bytes),
            self._keys.get(ids.slot_key(entity, "sessions"), limit=limits.PAGE_ROWS),
            self._read(together(read_item(work_id), read_holding(entity))),
        )
        item, claim = snapshot.value
        return WorkItem(
            work_id,
            view["profile"],
            view["signals"],
            view["timeline_recent"],
            sessions.page,
            item.depends_on,
            item.blocked_by,
            live_row(claim, snapshot.now_ms),
            item.state if item.exists else None,
            item.failures,
        )

    async def list(
        self,
        *,
        status: str | None = None,
        owner: str | None = None,
        limit: int = limits.PAGE_ROWS,
        cursor: str | None = None,
    ) -> Page[str]:
        """Ids, sorted. `status` is a word as written or as meant, or a state such as `ready`."""
        if status is not None:
            await self._queue.settle()
        page = await self._listed(status, owner, limit, cursor)
        if self._caller.project is None:
            return page
        found = dict(zip(page.rows, await self._get(read_items(page.rows)), strict=True))
        seen = page.where(lambda work_id: self._caller.sees(found[work_id].project))
        return seen if cursor or page.next_cursor else replace(seen, total=len(seen.rows))

    async def board(
        self,
        *,
        status: str | None = None,
        owner: str | None = None,
        states: Sequence[WorkState] = STATES,
        limit: int = 50,
        cursor: str | None = None,
    ) -> Board:
        """The items in `states`, by state and then by priority; or those that `list` finds, in its order."""
        if unknown := set(states) - set(STATES):
            raise InvalidArgument(
                f"{quoted(unknown.pop())} is not one of {', '.join(STATES)}", field="states"
            )
        await self._queue.settle()
        if owner is None and (status is None or str(status).lower() == "ready"):
            return await self._boards.page(
                ["ready"] if status else states, check_count(limit, "limit"), cursor
            )
        page = await self.list(status=status, owner=owner, limit=limit, cursor=cursor)
        return Board(await self._boards.rows(page.rows), page.next_cursor, page.cursor_after, page.total)

    async def graph(self, work_ids: Sequence[str], *, limit: int = limits.PAGE_ROWS) -> WorkGraph:
        """These items and all that they depend on, near or far: `limit` items at most."""
        await self._queue.settle()
        named = [ids.segment(work_id, "work_ids") for work_id in work_ids]
        return await self._graphs.under(named, check_count(limit, "limit"))

    async def dependents(self, work_id: str) -> Sequence[str]:
        """The items that depend directly on this one."""
        return await self._graphs.dependents(ids.segment(work_id, "work_id"))

    async def _listed(
        self, status: str | None, owner: str | None, limit: int, cursor: str | None
    ) -> Page[str]:
        if status is None and owner is None:
            return await self._entities.list("work", limit=limit, cursor=cursor)
        given = {name: value for name, value in (("status", status), ("owner", owner)) if value is not None}
        wanted = facts_in({name: ids.label(value, name) for name, value in given.items()})
        word = wanted.get("status", "")
        if word not in STATES and meaning(word) != PAUSED:  # `review` and `draft` are not one thing
            wanted["status"] = meaning(word) or word
        prefix, limit = f"{wanted.get('status', '')}\t{wanted.get('owner', '')}", check_count(limit, "limit")
        first, end = f"{prefix}\t", f"{prefix}\n"
        listed = rows_between(LISTED, max(row_after(cursor), first), end, limit + 1)
        found, total = await self._get(
            together(listed, reads.number("ZLEXCOUNT", LISTED, f"({first}", f"({end}"))
        )
        return page_of(found, [row.last for row in found], limit, total)


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
