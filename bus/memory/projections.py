"""The views of memory.

Once a deleted memory's events are erased, a replay meets later events that name it and finds no record.
So no handler lets another memory, an edge or the weights depend on whether a record is there.
"""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from math import log2
from typing import Any, cast

from pydantic_core import to_json

from acmi_bus.bus.core import Draft, Entry, Projection
from acmi_bus.bus.memory import keys, records
from acmi_bus.bus.memory.index.activation import HALF_LIFE_MS, INITIAL_ACTIVATION, Standing
from acmi_bus.bus.memory.records import Link, Record
from acmi_bus.schemas import memory as events
from acmi_bus.schemas.events import KeyDeleted
from acmi_bus.schemas.masking import Masking

_REMEMBERED_LINKS = 16
_FREE_FORM = ("content", "context", "provenance", "metadata")
_LISTED_BY = ("position", "revision", "retired")  # unless one of these changes, its `_rows` do not


# The tokenizer takes a moment to import, so only a process that meets a memory's event loads it.
@cache
def _load_analysis() -> None:
    for module in ("index.entry", "signatures"):
        import_module(f"acmi_bus.bus.memory.{module}")


memories = Projection(load=_load_analysis)
deletions = Projection()


@memories.on(events.MemoryStored)
def _store(view: Draft, entry: Entry) -> None:
    from acmi_bus.bus.memory.signatures import signature_of

    record = _without_secrets(records.new_record(entry))
    record["signs"] = signature_of(record["content"]).signs
    _replace(view, entry, None, record)


@memories.on(events.MemoryRepeated)
def _repeat(view: Draft, entry: Entry) -> None:
    _adapt(view, entry, keys.memory_id(entry.data["key"]), Standing.reinforced, restated_ms=entry.at)


@memories.on(events.MemoriesHelped)
def _help(view: Draft, entry: Entry) -> None:
    for memory_id in entry.data["memories"]:
        _adapt(view, entry, memory_id, Standing.helped, helped_ms=entry.at)


@memories.on(events.MemoryJudged)
def _judge(view: Draft, entry: Entry) -> None:
    if weights := entry.data.get("weights"):
        view.put(keys.RANKING, "weights", weights)
    change = Standing.reinforced if entry.data["useful"] else Standing.doubted
    _adapt(view, entry, entry.data["memory"], change)


@memories.on(events.MemorySuppressed)
def _suppress(view: Draft, entry: Entry) -> None:
    memory_id, amount = keys.memory_id(entry.data["key"]), entry.data["amount"]
    _adapt(view, entry, memory_id, lambda standing: standing.suppressed(amount), held_back=True)


@memories.on(events.MemoryUpdated)
def _update(view: Draft, entry: Entry) -> None:
    if old := view.get(keys.RECORDS, keys.memory_id(entry.data["key"])):
        new = {"first_context": old["context"]} | old | entry.data["patch"]
        _replace(view, entry, old, _without_secrets(new | {"revision": old["revision"] + 1}))


@memories.on(events.MemoryRetired, events.MemoryWithdrawn)
def _retire(view: Draft, entry: Entry) -> None:
    if old := view.get(keys.RECORDS, entry.data["memory"]):
        retired = [entry.data.get("reason", "withdrawn"), entry.data.get("by", "")]
        _replace(view, entry, old, old | {"retired": retired})
    if entry.data.get("reason") == "superseded" and (new := view.get(keys.RECORDS, entry.data["by"])):
        view.put(keys.RECORDS, new["id"], new | {"supersedes": entry.data["memory"]})


@deletions.on(KeyDeleted)
def _delete(view: Draft, entry: Entry) -> None:
    if not entry.data["target"].startswith(keys.SUBJECT_PREFIX):
        return
    memory_id = keys.memory_id(entry.data["target"])
    if old := view.get(keys.RECORDS, memory_id):
        _relist(view, memory_id, old, None)
    for key in (keys.RECORDS, keys.ENTRIES):
        view.remove(key, memory_id)
    view.index(keys.CHANGES, memory_id, entry.position)
    view.wake(keys.CHANGED)


@memories.on(events.EdgeEvent)
def _link_or_unlink(view: Draft, entry: Entry) -> None:
    link = Link(entry.data["source"], entry.data["relationship"], entry.data["target"])
    adding, member = entry.type == events.MemoriesLinked.event_type, link.member
    source: Record | None = view.get(keys.RECORDS, link.source)
    _count(view, keys.EDGE_TYPES, link.relationship, 1 if adding else -1)
    if adding:
        created_ms = entry.data.get("created_ms", entry.at)
        view.put(keys.EDGES, member, created_ms)
        for end in (link.source, link.target):
            view.index(keys.edges_of(end), member, created_ms)
    else:
        view.remove(keys.EDGES, member)
        for end in (link.source, link.target):
            view.unindex(keys.edges_of(end), member)
    if link.relationship == events.RESPONDS_TO:
        _diagnose(view, link.source, link.target, source)
    if source and link.source != link.target:
        targets = list(source.get("links", ()))
        if adding:
            targets.append(link.target)
        elif link.target in targets:
            targets.remove(link.target)
        _replace(view, entry, source, source | {"links": targets[-_REMEMBERED_LINKS:]})


def _without_secrets(record: Record) -> Record:
    """An earlier version logged secrets as they came. Every reader of a memory reads this view."""
    masking = Masking()
    fields: Any = {name: masking.json(value) for name in _FREE_FORM if (value := record.get(name))}
    if not masking.count:
        return record
    return cast(Record, {**record, **fields, "masked": record.get("masked", 0) + masking.count})


def _adapt(
    view: Draft, entry: Entry, memory_id: str, change: Callable[[Standing], Standing], **fields: Any
) -> None:
    if old := view.get(keys.RECORDS, memory_id):
        standing = change(records.standing_at(old, entry.at)).rounded()
        _replace(view, entry, old, old | {"standing": standing} | fields)


def _replace(view: Draft, entry: Entry, old: Record | None, new: Record) -> None:
    _relist(view, new["id"], old, new)
    view.put(keys.RECORDS, new["id"], new)
    view.index(keys.CHANGES, new["id"], entry.position)
    view.wake(keys.CHANGED)
    if not view.missing:  # otherwise this pass is thrown away, and packing is most of its cost
        view.put(keys.ENTRIES, new["id"], _packed(new))


def _relist(view: Draft, memory_id: str, old: Record | None, new: Record | None) -> None:
    """Move a memory in every view that finds it by something other than its id."""
    was, now = (record if record is not None else cast(Record, {}) for record in (old, new))
    if was.get("context", False) != now.get("context", False):
        for record, step in ((old, -1), (new, 1)):
            if record:
                _count(view, keys.CONTEXTS, record["context"] or "", step)
    if not view.missing and any(was.get(name) != now.get(name) for name in _LISTED_BY):
        stale, fresh = _rows(old), _rows(new)
        for key, row in stale - fresh:
            view.unindex(key, row)
        for key, row in fresh - stale:
            view.index(key, row)
    for name in records.topics(old) if old else ():
        view.unindex(keys.topic(name), memory_id)
    if new and "retired" not in new:
        for name in records.topics(new):
            view.index(keys.topic(name), memory_id, _like_new_at_ms(new))
    for target in {*records.responds_to(old)} ^ {*records.responds_to(new)}:
        _diagnose(view, memory_id, target, new)


def _rows(record: Record | None) -> set[tuple[str, str]]:
    """By which a later store or import finds the memory."""
    from acmi_bus.bus.memory.signatures import likeness_rows

    if record is None or "retired" in record:
        return set()
    rows = {(keys.LIKENESS, row) for row in likeness_rows(record).values()}
    if source := records.imported_from(record):
        rows.add((keys.SOURCES, f"{records.source_row(record.get('project'), source)}\t{record['id']}"))
    return rows | {(keys.FINGERPRINTS, f"{records.fingerprint(record)}\t{record['id']}")}


def _like_new_at_ms(record: Record) -> int:
    """When the memory is as active as a new one: an order by activation that time does not upset."""
    standing = Standing(*record["standing"])
    half_lives = log2(max(standing.effective, 1e-9) / INITIAL_ACTIVATION)
    return standing.at_ms + round(half_lives * HALF_LIFE_MS[record["memory_class"]])


def _diagnose(view: Draft, source: str, target: str, record: Record | None) -> None:
    linked = view.get(keys.EDGES, Link(source, events.RESPONDS_TO, target).member) is not None
    claimed = target in records.responds_to(record)
    pair = to_json((source, target))
    (view.index if claimed and not linked else view.unindex)(keys.PROVENANCE_ONLY, pair)
    (view.index if linked and not claimed else view.unindex)(keys.EDGE_ONLY, pair)


def _count(view: Draft, key: str, field: str, step: int) -> None:
    if count := view.get(key, field, 0) + step:
        view.put(key, field, count)
    else:
        view.remove(key, field)


def _packed(record: Record) -> bytes:
    from acmi_bus.bus.memory.index.entry import pack

    return pack(record, records.token_estimate(record["content"]))
