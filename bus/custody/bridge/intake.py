"""Compares ACMI's keys with the log, and logs what other programs have done to them.

Any number of processes may do so at once: each write holds only if no other has come first.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Awaitable, Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

from acmi_bus.bus.core import Capability, Change, Condition, Handle, Part, keys
from acmi_bus.bus.core.change import Moved
from acmi_bus.bus.core.chunks import chunks, slices
from acmi_bus.bus.custody import layouts
from acmi_bus.bus.custody.bridge.drift import Drift, Drifts
from acmi_bus.bus.custody.bridge.ledger import Ledger
from acmi_bus.bus.custody.census import MIRROR_STATE
from acmi_bus.bus.legacy.adoption import Adoption, as_text, can_be_logged, member_adopted, subject_of
from acmi_bus.bus.legacy.foreign import Member
from acmi_bus.bus.legacy.key_names import TIMELINE_SLOTS, scan
from acmi_bus.bus.legacy.sharing import SHARING_STATE, Sharing, SharingState
from acmi_bus.bus.redis import OtherType, Script, each, reads, together
from acmi_bus.bus.state.entities import sorted_key
from acmi_bus.bus.state.registry_entries import KEY_PREFIX as REGISTRY_KEYS
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.errors import StoreFull, TooLarge
from acmi_bus.schemas.events import Event, MemberRemoved, Unsubscribed

logger = logging.getLogger(__name__)

_DIFFERING = Script(__file__, "differing.lua")

_DOCUMENTS_PER_READ = 1_000
_SETS_PER_READ = 50
_EVENTS_PER_WRITE = 500


def _slot_of(key: str) -> str | None:
    return layouts.slot_of(key) or ("entry" if key.startswith(REGISTRY_KEYS) and key.isprintable() else None)


def is_bridged(key: str) -> bool:
    return _slot_of(key) is not None and key.startswith("acmi:") and not key.startswith(MIRROR_STATE)


def _text_length(event: Event) -> int:
    return len(vars(event).get("text", ""))


class Intake(Capability):
    """One look at some keys. Its `ledger` may be handed from one look to the next."""

    _adoption = Part(Adoption)
    _sharing = Part(Sharing)
    _drifts = Part(Drifts)

    def __init__(
        self,
        handle: Handle,
        ledger: Ledger,
        *,
        window: int,
        deleting: bool = False,
        accepting_damage: bool = False,
    ) -> None:
        """`window` is as for `Drifts.of`. Unless `deleting`, deletions are only listed.

        With `accepting_damage` they are logged however many keys have vanished.
        """
        super().__init__(handle)
        self.events = 0
        self.sharing = SharingState(False, None, 0)
        self.shrunk: set[str] = set()  # keys that lack something which the log still has
        self.overtaken: set[str] = set()  # keys that changed meanwhile, and need another look
        self.explained: set[str] = set()  # keys that are known to have changed, by the bus or by others
        self._full: StoreFull | None = None
        self._ledger = ledger
        self._window = window
        # None until a deletion is found; then `Sharing` is asked, once.
        self._may_delete = True if accepting_damage else None if deleting else False

    async def run(self, names: Collection[str] | None = None) -> Intake:
        """By default every key that the bridge covers."""
        snapshot = await self._read(SHARING_STATE)
        self.sharing = snapshot.value
        if not self.sharing.is_shared:
            return self
        if self.sharing.vanished and self._may_delete is None:
            self._may_delete = False
        self.explained = await self._ledger.advance(self._engine.log, snapshot.mark)
        by_slot = defaultdict[Any, list[str]](list)
        for key in self._of_this_tenant(await self._all_keys() if names is None else names):
            by_slot[_slot_of(key)].append(key)
        # Subscriptions come before the posts that they may be for, and lists after the keys that fill them.
        await self._subscriptions(by_slot["active_context"])
        await self._documents([key for slot in (*ids.DOCUMENT_SLOTS, "entry") for key in by_slot[slot]])
        await self._timelines([key for slot in TIMELINE_SLOTS for key in by_slot[slot]])
        await self._sessions(by_slot["sessions"])
        await self._lists(by_slot["list"])
        if self._full:  # only now, since deletions are stored even so, and are the way to make room
            raise self._full
        return self

    def _of_this_tenant(self, names: Collection[str]) -> list[str]:
        """acmi-mcp 2.0 and others keep their tenants under `acmi:`."""
        rests = sorted(key.removeprefix("acmi:") for key in names)
        self._ledger.other_tenants |= layouts.tenants_in(rests)
        others = tuple(self._ledger.other_tenants)
        return [f"acmi:{rest}" for rest in rests if not layouts.is_nested(rest, others)]

    async def _all_keys(self) -> set[str]:
        store = self._engine.store
        logged = {*self._ledger.keys(), *await store.fetch(reads.names("HKEYS", keys.DOCUMENTS))}
        logged |= {ids.list_key(key.split(":")[1]) for key in logged if ids.siblings_of(key)}
        if self.sharing.is_followed:  # until the store has been adopted, its other keys are left alone
            logged |= {key async for names in scan(store, store.prefix, "acmi:*") for key in names}
        return set(filter(is_bridged, logged))

    async def _may_log_deletion(self, key: str) -> bool:
        """Asked once a key has been seen to lack something, so that the count of lost keys includes it."""
        if self._may_delete is None:
            self._may_delete = await self._sharing.admits_deletions()
        if not self._may_delete:
            self.shrunk.add(key)
        return self._may_delete

    async def _stays_out(self, key: str) -> bool:
        """Of a key that is new to the log: whether `adopt` would call it kept or waiting."""
        if layouts.slot_of(key) is None:  # a registry entry joins the log only when the bus writes it
            return True
        expires = reads.number("PTTL", key).then(lambda left_ms: left_ms >= 0)
        waits = each(map(reads.kind, layouts.work_documents(key))).then(lambda kinds: "hash" in kinds)
        return any(await self._engine.store.fetch(together(expires, waits)))

    async def _documents(self, names: Sequence[str]) -> None:
        store = self._engine.store
        for some in slices(names, _DOCUMENTS_PER_READ):
            places = [store.prefix + key for key in (keys.DOCUMENTS, *some)]
            for key in map(reads.text, await store.call(*_DIFFERING(places, some))):
                kind, is_logged = await store.fetch(
                    together(reads.kind(key), reads.test("HEXISTS", keys.DOCUMENTS, key))
                )
                if kind == "string" and (is_logged or not await self._stays_out(key)):
                    await self._add_events(key, self._adoption.document(key, deleting=False))
                elif kind != "string" and is_logged and await self._may_log_deletion(key):
                    await self._add_events(key, self._adoption.deletion(key, "string"))

    async def _timelines(self, names: Sequence[str]) -> None:
        ledger, arrivals = self._ledger, []
        for key, drift in (await self._drifts.of(ledger, names, window=self._window)).items():
            if drift.added and (ledger.sorted_sets.get(key) or not await self._stays_out(key)):
                arrivals += [(key, member) for member in drift.added]
            self.explained.add(key)
            await self._log_removals(key, drift)
        # In the order of their times, since an answer may be on another timeline than its request.
        arrivals.sort(key=lambda arrival: float(arrival[1].score or 0))
        for key, run in groupby(arrivals, key=lambda arrival: arrival[0]):
            members, floor = [member for _, member in run], ledger.floors.get(key, 0)
            await self._add_events(
                key, self._adoption.add(key, members, floor, live=self.sharing.is_followed)
            )

    async def _log_removals(self, key: str, drift: Drift) -> None:
        if drift.is_gone:
            if not await self._get(reads.test("SISMEMBER", keys.OWNED, key)):  # all of it has been forgotten
                self._ledger.sorted_sets.pop(key, None)
            elif await self._may_log_deletion(key):
                await self._add_events(key, self._adoption.deletion(key, "zset"))
            return
        deleted = await self._drifts.deleted(self._ledger, key, drift.missing)
        if not deleted or not await self._may_log_deletion(key):
            return
        since = Condition(self._ledger.mark, [subject_of(key)])
        async for events in self._drifts.removals(self._ledger, key, deleted):
            if (following := await self._store(key, events, since)) is None:
                return
            since = following

    async def _subscriptions(self, names: Sequence[str]) -> None:
        ledger = self._ledger
        for some in slices(names, _SETS_PER_READ):
            hashes = each(reads.command(list, "HGETALL", key).or_else([]) for key in some)
            for key, flat in zip(some, await self._get(hashes, fresh=False), strict=True):
                found, held = dict(reads.pairs(flat)), ledger.subscriptions.get(key, {})
                events: list[Event] = [
                    member_adopted(key, Member(value, field=field), self._observed)
                    for field, value in found.items()
                    if not ledger.has_subscription(key, field, value)
                    and can_be_logged(Member(value, field=field))
                ]
                if events and not held and await self._stays_out(key):
                    continue
                left = sorted(held.keys() - set(map(reads.text, found)))
                if left and await self._may_log_deletion(key):
                    events[:0] = [Unsubscribed(key=key, thread=field, observed=True) for field in left]
                await self._store(key, events, Condition(ledger.mark, [key]))

    async def _sessions(self, names: Sequence[str]) -> None:
        for some in slices(names, _SETS_PER_READ):
            sets = each(reads.command(set, "SMEMBERS", key).or_else(set()) for key in some)
            for key, found in zip(some, await self._get(sets, fresh=False), strict=True):
                held = self._ledger.sessions.get(key, set())
                await self._plain_set(key, found, held, Condition(self._ledger.mark, [key]), self._observed)

    async def _lists(self, names: Sequence[str]) -> None:
        for key in names:
            listed = reads.command(set, "SMEMBERS", key).or_other_type()
            snapshot = await self._read(together(listed, reads.names("ZRANGE", sorted_key(key), 0, -1)))
            found, logged = snapshot.value
            if isinstance(found, OtherType):
                continue
            by_name = {reads.text(member): member for member in found}
            held = {by_name.get(name) or name.encode() for name in logged}
            # A write to an entity lists it again.
            removed = sorted(held - found)[:_EVENTS_PER_WRITE]
            entities = [f"{key.split(':')[1]}:{reads.text(member)}" for member in removed]
            subjects = [ids.slot_key(entity, slot) for entity in entities for slot in ids.LISTED_SLOTS]
            # Not as observed, which would keep every other event of a batch from writing to the list.
            await self._plain_set(key, found, held, snapshot.unchanged(key, *subjects), None)

    async def _plain_set(
        self, key: str, found: set[bytes], held: set[bytes], since: Condition, observed: bool | None
    ) -> None:
        added = filter(can_be_logged, map(Member, sorted(found - held)))
        events: list[Event] = [member_adopted(key, member, observed) for member in added]
        if events and not held and await self._stays_out(key):
            return
        if (removed := held - found) and await self._may_log_deletion(key):
            events += [
                MemberRemoved(key=key, observed=observed, **as_text(value)) for value in sorted(removed)
            ]
        await self._store(key, events, since)

    @property
    def _observed(self) -> bool | None:
        return self.sharing.is_followed or None

    async def _store(self, key: str, events: Sequence[Event], since: Condition) -> Condition | None:
        """Returns the condition for a write that follows these; None if another has come between."""
        for some in chunks(events, _text_length, _EVENTS_PER_WRITE, limits.BATCH_BYTES // 8):
            is_removal = all(isinstance(event, MemberRemoved | Unsubscribed) for event in some)
            with self._isolating(key):
                stored = await self._write_now(Change(some, [since], [subject_of(key)], essential=is_removal))
                since = since._replace(since=stored.entries[-1].mark)
                self.events += len(some)
                continue
            return None
        return since

    async def _add_events(self, key: str, adopting: Awaitable[int]) -> None:
        with self._isolating(key):
            self.events += await adopting

    @contextmanager
    def _isolating(self, key: str) -> Iterator[None]:
        """What cannot be done for one key must not hold up the others."""
        try:
            yield
        except Moved:
            self.overtaken.add(key)
        except StoreFull as error:
            self._full = error
        except TooLarge as error:
            logger.warning("%s stays out of the log: %s", key, error)
