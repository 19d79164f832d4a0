"""The views as a projection sees them: state to read, and the mutations it has asked for so far."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain
from typing import Any, Self

from pydantic_core import to_json

from acmi_bus.bus.core import keys
from acmi_bus.schemas.values import parse_stored

Known = dict[tuple[str, str], bytes | None]  # (hash, field) -> what is stored there
Present = dict[str, set[str | bytes]]  # set or index -> some members that it is known to have
Mutation = tuple[str, str, list[Any]]  # command, key, arguments

_REMOVED: Any = object()
_NOTED_KEYS, _NOTED_MEMBERS = 500, 50


class Packed:
    """A field's value that has a stored form of its own, in place of JSON."""

    __slots__ = ()

    @classmethod
    @abstractmethod
    def parse(cls, stored: bytes) -> Self: ...

    @abstractmethod
    def __bytes__(self) -> bytes: ...


class Draft:
    """Only hashes can be read. A field that has not been fetched reads as absent and is noted in
    `missing`; the projector then fetches it and runs the batch again. So handlers must be pure."""

    def __init__(self, known: Known) -> None:
        self.missing: set[tuple[str, str]] = set()
        self.woken: set[str] = set()
        self.dropped: set[str] = set()
        self._known = known
        self._decoded: dict[tuple[str, str], Any] = {}
        self._hashes: dict[str, dict[str, Any]] = defaultdict(dict)
        self._sorted_sets: dict[str, dict[str | bytes, Any]] = defaultdict(dict)
        self._sets: dict[str, dict[str | bytes, Any]] = defaultdict(dict)
        self._appended: dict[str, dict[int, bytes]] = defaultdict(dict)
        self._adopted: dict[str, list[bytes]] = {}

    def get(self, key: str, field: str, default: Any = None) -> Any:
        """A JSON value. After changing it in place, `put` it back."""
        return self._get(key, field, default, _decode)

    def unpacked[T: Packed](self, key: str, field: str, kind: type[T]) -> T | None:
        """Like `get`, for a packed value."""
        value: T | None = self._get(key, field, None, kind.parse)
        return value

    def _get(self, key: str, field: str, default: Any, decode: Callable[[bytes], Any]) -> Any:
        written = self._hashes.get(key)
        if written is not None and field in written:
            value = written[field]
            return default if value is _REMOVED else decode(value) if isinstance(value, bytes) else value
        if key in self.dropped:
            return default
        place = (key, field)
        if place not in self._decoded:
            if place not in self._known:
                self.missing.add(place)
            if (stored := self._known.get(place)) is None:
                return default
            self._decoded[place] = decode(stored)
        return self._decoded[place]

    def put(self, key: str, field: str, value: Any) -> None:
        """Set a hash field to a JSON value, a packed one, or bytes as they are."""
        self._hashes[key][field] = value

    def remove(self, key: str, field: str) -> None:
        self.put(key, field, _REMOVED)

    def index(self, key: str, member: str | bytes, score: float | str = 0) -> None:
        self._sorted_sets[key][member] = score

    def unindex(self, key: str, member: str | bytes) -> None:
        self._sorted_sets[key][member] = _REMOVED

    def add(self, key: str, member: str | bytes) -> None:
        self._sets[key][member] = True

    def discard(self, key: str, member: str | bytes) -> None:
        self._sets[key][member] = _REMOVED

    def append(self, key: str, bucket: int, records: bytes) -> None:
        """Add to a bucket of a hash, which need not be fetched for it. See graph.py."""
        buckets = self._appended[key]
        buckets[bucket] = buckets.get(bucket, b"") + records

    def drop(self, key: str) -> None:
        for pending in (self._hashes, self._sorted_sets, self._sets, self._appended):
            pending.pop(key, None)
        self.dropped.add(key)

    def adopt(self, key: str, value: bytes) -> None:
        """Set a document to what another program wrote, which then need not be set aside."""
        self.put(keys.DOCUMENTS, key, value)
        self._adopted.setdefault(key, []).append(value)

    def wake(self, name: str) -> None:
        self.woken.add(name)

    @cached_property
    def families(self) -> set[str]:
        """Of the keys written. Ask only once the draft is complete."""
        written = chain(self._hashes, self._sorted_sets, self._sets, self._appended)
        return set(filter(None, map(keys.family, written)))

    def omit_present(self, present: Present) -> None:
        """Do not add members again to the bus's own keys. `present` becomes true of the views after this."""
        if len(present) > _NOTED_KEYS:
            present.clear()
        for key in self.dropped:
            present.pop(key, None)
        for pending, plain in ((self._sets, True), (self._sorted_sets, 0)):
            for key, members in pending.items():
                if len(members) > _NOTED_MEMBERS or {*members.values()} != {plain} or not keys.family(key):
                    present.pop(key, None)
                    continue
                had = present.get(key, set())
                present[key] = had.union(members) if len(had) < _NOTED_MEMBERS else set(members)
                for member in had.intersection(members):
                    del members[member]

    def mutations(self) -> Iterator[Mutation]:
        """Each field of DOCUMENTS is also published as the string key that it names."""
        for fields in self._hashes.values():
            for field, value in fields.items():
                if isinstance(value, Packed):
                    fields[field] = bytes(value)
                elif value is not _REMOVED and not isinstance(value, bytes):
                    fields[field] = to_json(value)
        for key in self.dropped:
            yield "UNLINK", key, []
        for key, value in self._hashes.get(keys.DOCUMENTS, {}).items():
            if value is _REMOVED:
                yield "HDEL", keys.DOCUMENTS, [key]
            else:
                adopted = self._adopted.get(key, [])
                is_adopted = adopted[-1:] == [value]  # then it is sent once, since it may be huge
                yield "DOCUMENT", key, [key, value, int(is_adopted), *adopted[: len(adopted) - is_adopted]]
        for key, fields in self._hashes.items():
            if key != keys.DOCUMENTS:
                yield from _in_two("HDEL", "HSET", key, fields, _field_first)
        for key, scores in self._sorted_sets.items():
            yield from _in_two("ZREM", "ZADD", key, scores, _score_first)
        for key, members in self._sets.items():
            yield from _in_two("SREM", "SADD", key, members, list)
        for key, buckets in self._appended.items():
            yield "APPEND", key, [*buckets, *buckets.values()]

    def known_after_commit(self) -> Known:
        """What the next batch may read without asking Redis. Call after `mutations`."""
        known = self._known
        if self.dropped:
            known = {place: value for place, value in known.items() if place[0] not in self.dropped}
        for key, fields in self._hashes.items():
            for field, value in fields.items():
                if (key, field) in known:
                    known[key, field] = None if value is _REMOVED else value
        return known


def _in_two(
    remove: str, add: str, key: str, changes: dict[Any, Any], words: Callable[[dict[Any, Any]], list[Any]]
) -> Iterator[Mutation]:
    """A command for what is removed and one for the rest, each only if it has something to do."""
    if _REMOVED in changes.values():
        yield remove, key, [name for name, value in changes.items() if value is _REMOVED]
        changes = {name: value for name, value in changes.items() if value is not _REMOVED}
    if changes:
        yield add, key, words(changes)


def _field_first(fields: dict[str, Any]) -> list[Any]:
    return [*chain.from_iterable(fields.items())]


def _score_first(scores: dict[Any, Any]) -> list[Any]:
    return [*chain.from_iterable(zip(scores.values(), scores, strict=True))]


def _decode(stored: bytes) -> Any:
    try:
        return parse_stored(stored)
    except ValueError:
        return None  # an adopted document may be any bytes
