"""How a timeline's sorted set differs from the log, found with as few commands as will tell."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field

from acmi_bus.bus.core import Capability, Entries, Part
from acmi_bus.bus.core.chunks import slices
from acmi_bus.bus.core.trimmed import Trimmed
from acmi_bus.bus.custody.bridge.ledger import Identity, Ledger, Logged
from acmi_bus.bus.legacy import foreign
from acmi_bus.bus.legacy.adoption import as_text, can_be_logged
from acmi_bus.bus.legacy.foreign import Member
from acmi_bus.bus.legacy.members import position_in
from acmi_bus.bus.redis import OtherType, Read, each, reads
from acmi_bus.bus.state.sorted_sets import member_of
from acmi_bus.schemas import limits
from acmi_bus.schemas.events import MemberRemoved

WINDOW = 100  # the newest members, among which a post falls even if its writer's clock is slow
_KEYS_PER_READ = 50


@dataclass(slots=True)
class Drift:
    added: list[Member] = field(default_factory=list)
    missing: list[Identity] = field(default_factory=list)
    is_gone: bool = False  # the key is absent, or is no longer a sorted set


def _newest(key: str, size: int, window: int) -> Read[list[Member] | OtherType]:
    """By rank, so that the one reply also tells whether the set is as large as the log says."""

    def decode(flat: list[bytes]) -> list[Member]:
        return [Member(value, reads.text(score)) for value, score in reads.pairs(flat)]

    ranks = (max(size - window, 0), size + WINDOW)
    return reads.command(decode, "ZRANGE", key, *ranks, "WITHSCORES").or_other_type()


class Drifts(Capability):
    _entries = Part(Entries)
    _trimmed = Part(Trimmed)

    async def of(self, ledger: Ledger, names: Sequence[str], *, window: int) -> dict[str, Drift]:
        """Of those that differ. A set is read whole only if its newest members do not explain its size.

        If `window` is 0, every set is read whole, which alone finds that an old member has been replaced.
        """
        found: dict[str, Drift] = {}
        unsure = list(names)
        for size in sorted({window, WINDOW}) if window else ():
            waiting, unsure = unsure, []
            for some in slices(waiting, _KEYS_PER_READ):
                newest = each(_newest(key, len(ledger.sorted_sets.get(key, ())), size) for key in some)
                for key, rows in zip(some, await self._get(newest, fresh=False), strict=True):
                    if (drift := self._from_newest(ledger, key, rows, size)) is None:
                        unsure.append(key)
                    else:
                        found[key] = drift
        for key in unsure:
            found[key] = await self._from_whole(ledger, key)
        return {key: drift for key, drift in found.items() if drift != Drift()}

    def _from_newest(
        self, ledger: Ledger, key: str, rows: list[Member] | OtherType, window: int
    ) -> Drift | None:
        size = len(ledger.sorted_sets.get(key, ()))
        if isinstance(rows, OtherType):
            return Drift(is_gone=size > 0)
        expected = min(size, window)
        if (
            len(rows) > expected + WINDOW
            or sum(self._is_logged(ledger, key, row) for row in rows) != expected
        ):
            return None
        return Drift([row for row in rows if self._is_new(ledger, key, row)])

    async def _from_whole(self, ledger: Ledger, key: str) -> Drift:
        store, unseen = self._engine.store, dict(ledger.sorted_sets.get(key, {}))
        if await store.fetch(reads.kind(key)) != "zset":
            return Drift(is_gone=bool(unseen))
        added = {}
        async for rows in foreign.stored_rows(store, store.prefix + key, "zset"):
            for value, score in rows:
                if (logged := unseen.pop(foreign.digest(value), None)) and logged.score == float(score):
                    continue
                if self._is_new(ledger, key, member := Member(value, reads.text(score))):
                    added[value] = member
        return Drift(list(added.values()), list(unseen))

    def _is_logged(self, ledger: Ledger, key: str, member: Member) -> bool:
        logged = ledger.sorted_sets.get(key, {}).get(foreign.digest(member.value))
        # Another program posts the same text again by giving its member a new score.
        return logged is not None and logged.score == float(member.score or 0)

    def _is_new(self, ledger: Ledger, key: str, member: Member) -> bool:
        if self._is_logged(ledger, key, member):
            return False
        if (position_in(member.value) or 0) > ledger.mark.position:  # the bus has written it since
            return False
        if can_be_logged(member):
            return True
        ledger.sorted_sets[key][foreign.digest(member.value)] = Logged(float(member.score or 0), 0)
        return False

    async def deleted(self, ledger: Ledger, key: str, missing: Sequence[Identity]) -> list[Identity]:
        """Those of these members that left the set by no act of the bus."""
        held = ledger.sorted_sets[key]
        archived = await self._trimmed.holds(key, [held[identity] for identity in missing]) if missing else ()
        for identity, is_archived in zip(missing, archived, strict=True):
            if is_archived or not held[identity].position:
                del held[identity]
        return [identity for identity in missing if identity in held]

    async def removals(
        self, ledger: Ledger, key: str, deleted: Sequence[Identity]
    ) -> AsyncIterator[list[MemberRemoved]]:
        held = ledger.sorted_sets[key]
        by_position = {held[identity].position: identity for identity in deleted}
        positions = sorted(by_position)
        while positions:
            entries, events = await self._entries.at(positions[: limits.PAGE_ROWS]), []
            del positions[: len(entries)]
            for entry in entries:
                if member := member_of(entry):
                    events.append(
                        MemberRemoved(
                            key=key, observed=True, score=repr(member.score), **as_text(member.member)
                        )
                    )
                else:  # erased since, so nothing could bring it back
                    del held[by_position[entry.position]]
            yield events
