"""Brings what other programs wrote under ACMI's keys into the log, before the bus builds on it."""

import base64
import time
from collections.abc import AsyncIterable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import compress
from typing import Any, NamedTuple

from pydantic_core import to_json

from acmi_bus.bus.core import Capability, Change, Draft, Entry, Handle, Part, Projection, Snapshot, keys
from acmi_bus.bus.core.caller import Caller
from acmi_bus.bus.core.registry import AdoptionRule
from acmi_bus.bus.core.trimmed import Trimmed, summary_of
from acmi_bus.bus.core.trimmed_format import tag_of
from acmi_bus.bus.legacy import foreign
from acmi_bus.bus.legacy.conversion import make_sorted_set, oldest_first, write_chunks
from acmi_bus.bus.legacy.foreign import Member
from acmi_bus.bus.legacy.key_names import is_timeline
from acmi_bus.bus.legacy.members import is_ours
from acmi_bus.bus.legacy.overtaken import written_again
from acmi_bus.bus.legacy.sharing import SHARING_STATE, Sharing
from acmi_bus.bus.redis import OtherType, Read, Script, each, reads, together
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.errors import TooLarge, Unavailable
from acmi_bus.schemas.events import (
    DocumentWritten,
    Event,
    KeyDeleted,
    MemberAdopted,
    MemberRemoved,
    ValueAdopted,
)

_SHOWN = Script(__file__, "shown.lua")

# Hash: timeline -> how many of its posts other programs wrote, or -1 once they have removed any member.
BRIDGED = "acmi-bus:bridged"

_LONGEST_NAME = 65_536  # of a set's member or a hash's field, which several views repeat

adopted_members = Projection()


def digests_key(key: str) -> str:
    return f"acmi-bus:adopted:{key}"  # hash: digest of a member -> position, until it is archived


def adopted_bytes(entry: Entry) -> bytes:
    return original_bytes(entry.data)


def original_of(entry: Entry) -> Mapping[str, Any]:
    """Where an event keeps the `text` and `score` of another program's member, if it names one."""
    original: Mapping[str, Any] = entry.data.get("original", entry.data)
    return original


def original_bytes(original: Mapping[str, Any]) -> bytes:
    text: str = original["text"]
    return base64.b64decode(text) if original.get("encoding") else text.encode()


def as_text(raw: bytes) -> dict[str, Any]:
    try:  # `suppress` would cost more than all the rest, for each member adopted
        text = raw.decode()
        # With many quotes to escape, a huge value is smaller in base64.
        if len(raw) < limits.DOCUMENT_BYTES or len(to_json(text)) < len(raw) * 4 // 3:
            return {"text": text}
    except UnicodeDecodeError:
        pass
    return {"text": base64.b64encode(raw).decode(), "encoding": "base64"}


def value_adopted(key: str, value: bytes, observed: bool | None = None) -> ValueAdopted:
    return ValueAdopted(key=key, observed=observed, **as_text(value))


def member_adopted(key: str, member: Member, observed: bool | None = None) -> MemberAdopted:
    if not can_be_logged(member):
        raise TooLarge("it holds a member that is too large for the log", field="key")
    text = as_text(member.value)
    return MemberAdopted(key=key, score=member.score, field=_field(member), observed=observed, **text)


def can_be_logged(member: Member) -> bool:
    if member.score is None and len(member.field or member.value) > _LONGEST_NAME:
        return False
    if len(member.value) < limits.DOCUMENT_BYTES:
        return True
    return len(to_json(as_text(member.value))) + 8 * limits.KEY_CHARACTERS < limits.ADOPTED_BYTES


def subject_of(key: str) -> str:
    """What every adoption of a key's members touches, and so does its deletion."""
    return f"adoption:{key}"


def member_digest(value: bytes, score: str | None, field: str | None = None) -> str:
    return foreign.digest(f"{score and float(score)} {field} ".encode() + value).hex()


def _field(member: Member) -> str | None:
    return None if member.field is None else reads.text(member.field)


def are_adopted(key: str, members: Sequence[Member]) -> Read[list[bool]]:
    digests = [member_digest(member.value, member.score, _field(member)) for member in members]
    return reads.fields(digests_key(key), digests, bool).then(lambda found: list(map(bool, found)))


def _set_member(value: bytes) -> str | bytes:
    """As text if it can be, like other projections. A draft takes b"a" and "a" for two members."""
    with suppress(UnicodeDecodeError):
        return value.decode()
    return value


@adopted_members.on(MemberAdopted)
def _add(view: Draft, entry: Entry) -> None:
    key, value = entry.data["key"], adopted_bytes(entry)
    score, field = entry.data.get("score"), entry.data.get("field")
    view.put(digests_key(key), member_digest(value, score, field), entry.position)
    view.add(keys.OWNED, key)
    if ids.split_key(key)[1] == "active_context":
        return  # the fan-out writes it, beside the subscriptions
    if score is not None:
        view.index(key, value, score)
    elif field is not None:
        view.put(key, field, value)
    else:
        view.add(key, _set_member(value))


def note_bridged(view: Draft, entry: Entry) -> None:
    """For the projection that stores a post which has an `original`."""
    key, original = entry.data["key"], entry.data["original"]
    view.put(digests_key(key), member_digest(original_bytes(original), original["score"]), entry.position)
    if (count := view.get(BRIDGED, key, 0)) >= 0:
        view.put(BRIDGED, key, count + 1)


@adopted_members.on(MemberRemoved)
def _remove(view: Draft, entry: Entry) -> None:
    key, value, score = entry.data["key"], adopted_bytes(entry), entry.data.get("score")
    view.remove(digests_key(key), member_digest(value, score))
    if score is None:
        view.discard(key, _set_member(value))
    else:
        view.unindex(key, value)
        view.put(BRIDGED, key, -1)


@adopted_members.on(KeyDeleted)
def _forget(view: Draft, entry: Entry) -> None:
    view.drop(digests_key(entry.data["target"]))
    view.remove(BRIDGED, entry.data["target"])


class ArrivalRule:
    """How a member that another program has just added becomes more than history."""

    async def arrival(self, key: str, member: Member) -> Event | None:
        """None if it cannot."""
        raise NotImplementedError

    def has_rules(self, post: Event) -> bool:
        raise NotImplementedError

    async def with_rules(self, post: Event) -> Change:
        """Asked within the write's decision."""
        raise NotImplementedError


class DocumentState(NamedTuple):
    visible: bytes | OtherType | None  # under its ACMI key
    logged: bytes | None  # as the log has it
    version: int

    @property
    def is_foreign(self) -> bool:
        return self.visible not in (None, self.logged)


def visible_document(key: str) -> Read[bytes | OtherType | None]:
    return reads.string(key).or_other_type()


@lru_cache(256)  # so that concurrent writers of a document fetch it once
def document_state(key: str) -> Read[DocumentState]:
    """For `Views.read`. The value comes once if both are the same, since a host limits a reply's size."""

    def state(found: tuple[Any, Any, int]) -> DocumentState:
        visible, logged, version = found
        return DocumentState(visible, visible if logged == 1 else logged, version)

    logged = reads.command(lambda stored: stored, "UNLESS_SAME", keys.DOCUMENTS, key)
    return together(visible_document(key), logged, reads.position(keys.VERSIONS, key)).then(state)


class Adoption(Capability, AdoptionRule):
    _sharing = Part(Sharing)
    _trimmed = Part(Trimmed)

    @cached_property
    def _anonymous(self) -> Handle:
        """What another program wrote is not the work of whichever agent comes upon it."""
        self._caller.check_writer()
        return Handle(self._engine, Caller())

    async def document(self, key: str, *, deleting: bool = True) -> int:
        """Make the log agree with the key of a profile, signals or rollup. Returns the events written."""
        store, unshown = self._engine.store, reads.field(keys.UNSHOWN, key, bytes)

        async def decide() -> Change[Sequence[Event]]:
            snapshot = await self._read(together(document_state(key), unshown, SHARING_STATE))
            (value, logged, _), before, sharing = snapshot.value
            if value == logged:
                return Change([])
            if value is None:
                may_delete = deleting and sharing.is_shared and await self._sharing.admits_deletions()
                return await self._deletion(key, snapshot) if may_delete else Change([])
            if isinstance(value, OtherType):
                adopted = value_adopted(key, await foreign.document(store, store.prefix + key))
                return Change([adopted], [snapshot.unchanged(key)])
            adopted = value_adopted(key, value, sharing.is_followed or None)
            ours = written_again(key, before, logged, value) if before is not None and logged else []
            if len(value) > limits.DOCUMENT_BYTES:  # too much for one write
                return Change([adopted], [snapshot.unchanged(key)], result=ours)
            return Change([adopted, *ours], [snapshot.unchanged(key)])

        receipt = await self._anonymous.writer.write_now(decide)
        if receipt.result:
            await self._anonymous.writer.write_now(Change(receipt.result))
        return await self._note_sharing(len(receipt.entries))

    async def deletion(self, key: str, kind: str) -> int:
        """Log that another program has deleted a key, unless it is there again with the type `kind`."""

        async def decide() -> Change:
            traces = [reads.test("HEXISTS", keys.DOCUMENTS, key), reads.test("SISMEMBER", keys.OWNED, key)]
            snapshot = await self._read(together(reads.kind(key), each(traces).then(any)))
            found, is_logged = snapshot.value
            return await self._deletion(key, snapshot) if is_logged and found != kind else Change([])

        return len((await self._anonymous.writer.write_now(decide)).entries)

    async def _deletion(self, key: str, snapshot: Snapshot[Any]) -> Change:
        siblings = ids.siblings_of(key)
        last = bool(siblings) and not await self._get(reads.any_exist(key, *siblings))
        deleted = KeyDeleted(target=key, last=last, observed=True)
        unchanged = snapshot.unchanged(key, *(siblings if last else ()))
        return Change([deleted], [unchanged], [key, subject_of(key)], essential=True)

    async def show(self, stored: Sequence[Event]) -> None:
        written = list({event.key for event in stored if isinstance(event, DocumentWritten)})
        if not stored:  # a repeat, whose first call may have been another process's
            await self._engine.views.current()
        elif not written:
            await self._engine.views.show_own_writes()
        elif not isinstance(stored[0], ValueAdopted):  # an adoption is the loop's own write
            deadline_s, store = time.monotonic() + self._engine.store.timeout_s, self._engine.store
            are_unshown = reads.fields(keys.UNSHOWN, written, lambda _: True)
            while unshown := list(compress(written, await self._get(are_unshown))):
                if time.monotonic() > deadline_s:
                    raise Unavailable(f"another program keeps overwriting {unshown[0]}")
                for key in unshown:
                    if not await self.document(key):
                        places = [store.prefix + name for name in (key, keys.DOCUMENTS, keys.UNSHOWN)]
                        await store.call(*_SHOWN(places, [key]))

    async def collection(self, key: str, *, except_scores: range = range(0)) -> int:
        """Adopt the members that the log lacks, but not those of these scores. Returns the events written."""

        def is_wanted(member: Member) -> bool:
            is_left = except_scores.start <= float(member.score or 0) < except_scores.stop
            return not is_left and not is_ours(member.value) and can_be_logged(member)

        store = self._engine.store
        is_converted = is_timeline(key) and await make_sorted_set(self._engine, store.prefix + key)
        found = (foreign.timeline if is_timeline(key) else foreign.members)(store, store.prefix + key)
        theirs = (member async for member in found if is_wanted(member))
        live = not is_converted and await self._sharing.is_followed()
        return await self._note_sharing(await self.members(key, theirs, live=live))

    async def _note_sharing(self, events: int) -> int:
        if events and not self._engine.log.is_shared:
            await self._sharing.notice()
        return events

    async def members(
        self, key: str, members: AsyncIterable[Member], *, dry_run: bool = False, live: bool = False
    ) -> int:
        """Adopt those that the log lacks. Their posts are delivered only if `live`."""
        count, floor = 0, await self._get(reads.position(keys.FLOORS, key))
        async for chunk in oldest_first(members):
            if dry_run:
                count += len((await self._unknown(key, chunk, floor)).value)
            else:
                count += await self.add(key, chunk, floor, live=live)
        return count

    async def add(self, key: str, members: Sequence[Member], floor: int, *, live: bool) -> int:
        """Each once, in this order. `floor` is where the key had last been deleted when they were read."""
        count = 0
        for chunk in write_chunks(members):
            events: dict[Member, Event] = {}
            may_be_known = live and len(chunk) > 1  # the write checks again, so this only saves work
            for member in (await self._unknown(key, chunk, floor)).value if may_be_known else chunk:
                post = await self._arrivals.arrival(key, member) if live else None
                events[member] = post or member_adopted(key, member, live or None)
                # Its rules must see what came before it, such as the request that it answers.
                if post and self._arrivals.has_rules(post):
                    del events[member]
                    count += await self._write_members(key, events, floor)
                    count += await self._write_members(key, {member: post}, floor, has_rules=True)
                    events = {}
            count += await self._write_members(key, events, floor)
        return count

    @property
    def _arrivals(self) -> ArrivalRule:
        return self._anonymous.rules(ArrivalRule)[0]

    async def _unknown(self, key: str, members: Iterable[Member], floor: int) -> Snapshot[list[Member]]:
        distinct = list(dict.fromkeys(members))
        floor_now = reads.position(keys.FLOORS, key)
        snapshot = await self._read(together(are_adopted(key, distinct), floor_now, summary_of(key)))
        known, now_floor, index = snapshot.value
        unknown = [member for member, is_known in zip(distinct, known, strict=True) if not is_known]
        if unknown and index and index.adopted:
            archived = await self._archived(key, unknown)
            unknown = [member for member in unknown if member not in archived]
        # If the floor has moved, the key has been deleted since these members were read.
        return Snapshot(unknown if now_floor == floor else [], snapshot.mark, snapshot.now_ms)

    async def _write_members(
        self, key: str, events: dict[Member, Event], floor: int, *, has_rules: bool = False
    ) -> int:
        async def decide() -> Change:
            snapshot = await self._unknown(key, events, floor)
            change = Change([events[member] for member in snapshot.value])
            if has_rules and change.events:
                change = await self._arrivals.with_rules(change.events[0])
            once = Change([], [snapshot.unchanged(subject_of(key))], [subject_of(key)])
            return replace(Change.join([change, once]), adopt=())

        return len((await self._anonymous.writer.write_now(decide)).entries) if events else 0

    async def _archived(self, key: str, members: Sequence[Member]) -> set[Member]:
        by_digest = {member_digest(member.value, member.score): member for member in members}
        wanted = {
            (float(member.score or 0), tag_of(name, adopted=True)) for name, member in by_digest.items()
        }
        found = [original_of(entry) async for entry in self._trimmed.tagged(key, wanted)]
        digests = {member_digest(original_bytes(one), one.get("score")) for one in found if "text" in one}
        return {by_digest[name] for name in digests & by_digest.keys()}
