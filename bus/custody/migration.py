"""Turns a whole acmi-mcp store into events: in place, from another key layout, or from another Redis."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic_core import to_json

from acmi_bus.bus.core import Change, Handle, keys
from acmi_bus.bus.core.chunks import slices
from acmi_bus.bus.custody import layouts, opaque, pieces
from acmi_bus.bus.custody.bridge.bridge import Bridge
from acmi_bus.bus.custody.bridge.ledger import role_in
from acmi_bus.bus.custody.census import MIRROR_STATE
from acmi_bus.bus.custody.layouts import slot_of
from acmi_bus.bus.custody.provenance import Provenance
from acmi_bus.bus.custody.replay import catch_up
from acmi_bus.bus.custody.workspace import OnProgress, Workspace
from acmi_bus.bus.legacy import foreign
from acmi_bus.bus.legacy.adoption import Adoption, document_state, value_adopted
from acmi_bus.bus.legacy.foreign import Member, digest
from acmi_bus.bus.legacy.key_names import TIMELINE_SLOTS, key_bytes, printable, scan
from acmi_bus.bus.legacy.layout import LayoutCheck, has_keys
from acmi_bus.bus.legacy.members import is_ours
from acmi_bus.bus.legacy.sharing import DUE, Sharing
from acmi_bus.bus.redis import Store, reads, together
from acmi_bus.bus.redis.settings import Settings
from acmi_bus.bus.state.entities import sorted_key
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.errors import InvalidArgument, TooLarge

_KEYS_AT_ONCE = 16
_SOURCE_TIMEOUT_S = 30
_DAY_MS = 86_400_000
_LARGEST_MB = limits.ADOPTED_BYTES / 1_000_000
# The types of each slot that we can read. The first is the one that the bus keeps.
_TYPES = {
    **dict.fromkeys(ids.DOCUMENT_SLOTS, ("string", "hash")),
    **dict.fromkeys(TIMELINE_SLOTS, ("zset", "list", "stream")),
    "sessions": ("set",),
    "list": ("set",),
    "active_context": ("hash",),
}


class Note(NamedTuple):
    key: str
    outcome: str  # "kept" as it is, "converted", "waiting" for `convert`, in "conflict", or "skipped"
    reason: str


@dataclass(slots=True)
class Migration:
    prefix: str  # of the keys that were read
    dry_run: bool
    in_place: bool = False  # they are this tenant's own keys, and not copied
    keys: int = 0
    events: int = 0
    notes: list[Note] = field(default_factory=list)
    other_prefixes: list[str] = field(default_factory=list)  # hold other tenants' keys, which were left alone


class AdoptOptions(NamedTuple):
    url: str | None
    prefix: str | None
    dry_run: bool
    prefer_source: bool
    convert: bool


async def adopt(handle: Handle, options: AdoptOptions, report: OnProgress) -> Migration:
    engine, url, prefix = handle.engine, options.url, options.prefix
    target = source = engine.store
    async with AsyncExitStack() as stack:
        stack.enter_context(engine.shared(LayoutCheck).waived())
        if url is not None:
            source = _source_at(url)
            stack.push_async_callback(source.close)
            if await _are_same(source, target):
                source = target
        if prefix is None:
            prefix = await layouts.default_prefix(source, engine, elsewhere=url is not None)
        prefix = ids.label(prefix, "prefix").rstrip("*").removesuffix(":") + ":"
        if "acmi-bus" in prefix.split(":"):
            raise InvalidArgument("those are the bus's own keys; use export and import", field="prefix")
        # A dry run takes no lock, so that it writes nothing at all.
        space = Workspace(engine, report)
        if not options.dry_run:
            space = await stack.enter_async_context(Workspace.open(engine, report))
        migration = Migration(prefix, options.dry_run)
        await _Migrator(
            handle, space, source, migration, await Provenance.of(engine.log, report), options
        ).run()
        if not migration.keys and prefix != "acmi:" and await has_keys(source, "acmi:"):
            nested = await layouts.nested_tenants(source, "acmi:")
            migration.other_prefixes += [f"acmi:{tenant}" for tenant in nested] or ["acmi:"]
        return migration


def _source_at(url: str) -> Store:
    try:
        url = ids.label(url, "url", limits.KEY_CHARACTERS)
        return Store(Settings(redis_url=url, timeout_s=_SOURCE_TIMEOUT_S))
    except InvalidArgument:
        raise InvalidArgument(
            "give the URL of one Redis, as redis://host:6379/0, unix:///path or, "
            "for Upstash, rediss://default:TOKEN@name.upstash.io:6379",
            field="url",
        ) from None


async def _are_same(one: Store, other: Store) -> bool:
    async def identity(store: Store) -> tuple[object, int]:
        return (await store.info()).get("run_id", store.topology.label), store.topology.database

    return await identity(one) == await identity(other)


@dataclass
class _Migrator:
    _handle: Handle
    _space: Workspace
    _source: Store
    _migration: Migration
    _provenance: Provenance
    _options: AdoptOptions

    def __post_init__(self) -> None:
        source = self._source
        self._adoption, self._views = self._handle.part(Adoption), self._handle.engine.views
        self._in_place = source is self._space.store and self._migration.prefix == f"{source.prefix}acmi:"
        self._may_convert = self._options.convert or not self._in_place  # else its writer gets WRONGTYPE
        self._listed: set[str] = set()  # in a dry run: the entities that the real one would have listed
        self._news_ms = range(0)  # the times of the posts that are left for the bridge to deliver

    async def run(self) -> None:
        migration = self._migration
        migration.in_place = self._in_place
        bridge, switch = self._handle.part(Bridge), (await self._handle.part(Sharing).state()).switch
        bridges = self._in_place and not migration.dry_run
        if not migration.dry_run:
            await catch_up(self._space)
        if bridges and switch == "on":  # what is new is then news, and not history
            migration.events += await bridge.catch_up()
        if switches_on := bridges and switch in (None, DUE):
            # What is posted while this runs is news. So is the last day, which an earlier release missed.
            now_ms = (await self._views.current()).now_ms
            self._news_ms = range(now_ms + 1 - _DAY_MS * (switch == DUE), now_ms + _DAY_MS)
        nested = await layouts.nested_tenants(self._source, migration.prefix)
        migration.other_prefixes = sorted(migration.prefix + tenant for tenant in nested)
        lists = set()
        async for names in scan(self._source, migration.prefix):
            own = [f"acmi:{name}" for name in names if not layouts.is_nested(name, nested)]
            found = [key for key in own if not key.startswith(MIRROR_STATE)]
            lists |= {key for key in found if slot_of(key) == "list"}
            await self._move_all([key for key in found if key not in lists])
        await self._move_all(sorted(lists))  # last, when only the ids that have no keys are left to adopt
        migration.notes.sort()
        if switches_on:
            await bridge.switch_on()
            migration.events += await bridge.catch_up()
        if not migration.dry_run:
            await catch_up(self._space)

    async def _move_all(self, found: Sequence[str]) -> None:
        facts = await self._source.pipeline(
            [(command, key_bytes(self._origin(key))) for key in found for command in ("TYPE", "PTTL")]
        )
        waiting = zip(found, facts[0::2], facts[1::2], strict=True)

        async def work() -> None:
            for key, kind, left_ms in waiting:
                if kind != b"none":
                    await self._move(key, kind.decode(), expires=left_ms >= 0)
                    self._migration.keys += 1
                    self._space.report("adopting keys", self._migration.keys, 0)

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(_KEYS_AT_ONCE):
                    group.create_task(work())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _move(self, key: str, kind: str, *, expires: bool) -> None:
        slot = slot_of(key)
        if slot is None:
            if kind == "set" and slot_of(context := key.removesuffix(":active_threads") + ":active_context"):
                await self._active_threads(key, context)
            return await self._keep_outside_log(key, kind, f"a {kind} that is none of ACMI's keys")
        if kind not in _TYPES[slot]:
            return await self._keep_outside_log(key, kind, f"a {kind}, where ACMI has a {_TYPES[slot][0]}")
        if expires:
            return await self._keep_outside_log(key, kind, "it expires, and what is in the log does not")
        if not self._may_convert and (reason := await self._needs_converting(key, kind, slot)):
            return self._note(key, "waiting", reason)
        try:
            is_document = slot in ids.DOCUMENT_SLOTS
            events = await (self._document(key, kind) if is_document else self._members(key, slot))
        except TooLarge:
            return await self._keep_outside_log(
                key, kind, f"it holds a value too large for the log, which takes {_LARGEST_MB} MB"
            )
        self._migration.events += events
        if events and kind != _TYPES[slot][0]:
            self._note(key, "converted", f"from a {kind} to a {_TYPES[slot][0]}")
        if self._migration.dry_run and slot in ids.LISTED_SLOTS:
            self._listed.add(ids.entity_of(key))

    async def _needs_converting(self, key: str, kind: str, slot: str) -> str | None:
        if kind != _TYPES[slot][0]:
            return f"a {kind}, where ACMI has a {_TYPES[slot][0]}"
        both = [("TYPE", self._origin(each)) for each in layouts.work_documents(key)]
        if both and b"hash" in await self._source.pipeline(both):
            return "its work item's other document is a hash"
        return None

    async def _document(self, key: str, kind: str) -> int:
        if self._in_place and not self._migration.dry_run:
            return await self._adoption.document(key)
        source, origin = self._source, self._origin(key)
        value = await (source.call("GET", origin) if kind == "string" else foreign.document(source, origin))
        last = self._provenance.values.get(key)
        if value is None or (not self._in_place and last and last.digest == digest(value)):
            return 0

        async def decide() -> Change[tuple[str, str]]:
            snapshot = await self._views.read(document_state(key))
            (visible, logged, version), refusal = snapshot.value, None
            if value == logged and not (self._in_place and kind == "hash"):
                return Change([])
            changed_here = visible not in (None, logged, value) or version != (last.position if last else 0)
            if not self._in_place:
                if key in self._provenance.deleted_at and (logged is None or not self._options.prefer_source):
                    refusal = ("skipped", "it was deleted here")
                elif changed_here and not self._options.prefer_source:
                    refusal = ("conflict", "it has been written here too")
            # What a script has put here goes into the log before the source's value displaces it.
            displaces = not self._in_place and visible not in (logged, value)
            values = [visible, value] if displaces and isinstance(visible, bytes) else [value]
            events = [] if refusal else [value_adopted(key, each) for each in values]
            return Change(events, [snapshot.unchanged(key)], result=refusal)

        outcome = await (decide() if self._migration.dry_run else self._handle.writer.write_now(decide))
        if outcome.result:
            self._note(key, *outcome.result)
        return len(outcome.events if isinstance(outcome, Change) else outcome.entries)

    async def _members(self, key: str, slot: str) -> int:
        dry_run = self._migration.dry_run
        if slot in TIMELINE_SLOTS and self._in_place and not dry_run:
            return await self._adoption.collection(key, except_scores=self._news_ms)
        if slot in TIMELINE_SLOTS and not dry_run and await self._holds_only_foreign(key):
            events = await self._adoption.collection(key)  # first, as before any append
            self._migration.events += events
        read = foreign.timeline if slot in TIMELINE_SLOTS else foreign.members
        found = self._new_members(key, slot, read(self._source, self._origin(key)))
        found = self._unlisted(key, found) if slot == "list" else found
        return await self._adoption.members(key, found, dry_run=dry_run)

    async def _holds_only_foreign(self, key: str) -> bool:
        is_owned = reads.test("SISMEMBER", keys.OWNED, key)
        exists, owned = await self._views.get(together(reads.test("EXISTS", key), is_owned))
        return exists and not owned

    async def _new_members(
        self, key: str, slot: str, members: AsyncIterator[Member]
    ) -> AsyncIterator[Member]:
        """Without what the bus wrote itself, and without what it has deleted."""
        deleted_at = None if self._in_place else self._provenance.deleted_at.get(key)
        own, skipped = self._provenance.own.get(key, {}), 0
        async for member in members:
            if deleted_at is not None and not (member.score and float(member.score) > deleted_at):
                skipped += 1
            elif slot in TIMELINE_SLOTS:
                if not self._in_place or not is_ours(member.value):
                    yield member
            elif (name := reads.text(member.field or member.value)) not in own or (
                self._in_place and own[name] != role_in(member.value)
            ):
                yield member
        if skipped:
            self._note(key, "skipped", f"it was deleted here, so {skipped:,} earlier members were left out")

    async def _unlisted(self, key: str, members: AsyncIterator[Member]) -> AsyncIterator[Member]:
        """The ids of a list that no key of theirs accounts for, living or deleted."""
        deleted_at = self._provenance.deleted_at
        for some in slices([member async for member in members], limits.PAGE_ROWS):
            names = [reads.text(member.value) for member in some]
            scores = await self._views.get(reads.are_scored(sorted_key(key), names))
            for member, name, listed in zip(some, names, scores, strict=True):
                entity = f"{key.split(':')[1]}:{name}"
                deleted = any(ids.slot_key(entity, slot) in deleted_at for slot in ids.LISTED_SLOTS)
                if not (listed or deleted or entity in self._listed):
                    yield member

    async def _active_threads(self, key: str, context: str) -> None:
        """acmi-mcp 2.0 keeps subscriptions as a set of `thread:role:time`."""
        latest: dict[str, tuple[int, str]] = {}
        async for member in foreign.members(self._source, self._origin(key)):
            thread, role, joined_at = ["", "", *reads.text(member.value).rsplit(":", 2)][-3:]
            if thread and joined_at.isascii() and joined_at.isdigit() and len(joined_at) < 20:
                latest[thread] = max(latest.get(thread, (0, "")), (int(joined_at), role))

        async def subscriptions() -> AsyncIterator[Member]:
            for thread, (joined_at, role) in latest.items():
                name = thread if ":" in thread else f"thread:{thread}"
                yield Member(to_json({"role": role, "joined_at": joined_at}), field=name.encode())

        wanted = self._new_members(context, "active_context", subscriptions())
        events = await self._adoption.members(context, wanted, dry_run=self._migration.dry_run)
        self._migration.events += events

    async def _keep_outside_log(self, key: str, kind: str, reason: str) -> None:
        if self._in_place:
            return self._note(key, "kept", reason)
        if kind not in pieces.WRITES:
            return self._note(key, "skipped", f"a {kind}, which only its Redis module can copy")
        if key in self._provenance.deleted_at:
            return self._note(key, "skipped", "it was deleted here")
        store, origin, place = self._space.store, key_bytes(self._origin(key)), self._place(key)
        if kind == "stream":  # a copy is made of its entries alone
            if not await self._source.call("XLEN", origin):
                return self._note(
                    key, "skipped", "an empty stream, which is not copied, nor are its consumer groups"
                )
            if await self._source.call("XINFO", "GROUPS", origin):
                reason += "; its consumer groups are not copied"
        kind_here = (await store.call("TYPE", place)).decode()
        if kind_here == kind and (
            await opaque.fingerprint(store, place, kind)
            == await opaque.fingerprint(self._source, origin, kind)
        ):
            return self._note(key, "kept", reason)
        may_replace = self._options.prefer_source and not slot_of(key)  # a view is never replaced
        if kind_here != "none" and not may_replace:
            return self._note(key, "conflict", "the key here holds something else")
        if not self._migration.dry_run:
            await opaque.copy(self._space, self._source, origin, kind, place)
        self._note(key, "kept", reason)

    def _origin(self, key: str) -> str:
        return self._migration.prefix + key.removeprefix("acmi:")

    def _place(self, key: str) -> bytes:
        return key_bytes(self._space.store.prefix + key)

    def _note(self, key: str, outcome: str, reason: str) -> None:
        self._migration.notes.append(Note(printable(key), outcome, reason))
