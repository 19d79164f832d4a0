"""The view behind an entity's history: where each key changed, and copies of often merged documents."""

from pydantic_core import to_json

from acmi_bus.bus.coordination.claims import resources
from acmi_bus.bus.core import Draft, Entry, Projection, keys
from acmi_bus.bus.core.feeds import FeedRow, FeedSet, Span
from acmi_bus.bus.core.outlines import UNTIL
from acmi_bus.bus.redis import Read
from acmi_bus.schemas import coordination, events, ids, limits
from acmi_bus.schemas.events import DocumentWritten, KeyDeleted, ValueAdopted

# A feed for each key but a timeline, which has its own. A value is twice the time, plus 1 for a merge.
CHANGES = FeedSet("acmi-bus:history:changes")
_MERGES = "acmi-bus:history:merges"  # hash: document key -> merges since it was last replaced
_MERGES_PER_COPY = 100
_COPIED_BYTES_PER_MERGE = 50  # so a large document is copied less often

changes = Projection()


def copies_key(key: str) -> str:
    return f"acmi-bus:history:copies:{key}"  # sorted set: "position value" -> position


def _note(view: Draft, key: str, entry: Entry, is_merge: bool = False) -> None:
    CHANGES.add(view, key, entry.position, [entry.at * 2 + is_merge])


def changed_between(key: str, first: int, last: int) -> Read[bool]:
    """Whether an event at one of these positions changed a document."""
    return CHANGES.read(Span(key, 1, first, last)).then(bool)


def time_of(change: FeedRow) -> int:
    return change.values[0] // 2


def was_merge(change: FeedRow) -> bool:
    return change.values[0] % 2 == 1


@changes.on(DocumentWritten, ValueAdopted)
def _written(view: Draft, entry: Entry) -> None:
    key, is_merge = entry.data["key"], entry.data.get("mode") == "merge"
    if ids.split_key(key)[1] not in ids.DOCUMENT_SLOTS:
        return
    _note(view, key, entry, is_merge)
    # While a replay's document lacks forgotten values, the count has beside it the position where that ends.
    noted = view.get(_MERGES, key, 0) if is_merge else 0
    merges, until = noted if isinstance(noted, list) else (noted, 0)
    merges, until = merges + is_merge, max(until, entry.data.get(UNTIL, 0))
    if until > entry.position:
        return view.put(_MERGES, key, [merges, until])
    if merges and merges % _MERGES_PER_COPY == 0:
        # Whether to copy must not depend on earlier values, which may be forgotten later.
        value, rounds = to_json(view.get(keys.DOCUMENTS, key)), merges // _MERGES_PER_COPY
        spacing = (rounds & -rounds) * _MERGES_PER_COPY  # doubles in every second round, and so on
        if len(value) <= min(spacing * _COPIED_BYTES_PER_MERGE, 2 * limits.DOCUMENT_BYTES):
            view.index(copies_key(key), b"%d %b" % (entry.position, value), entry.position)
    if merges:
        view.put(_MERGES, key, merges)
    else:
        view.remove(_MERGES, key)


@changes.on(events.AgentSpawned, events.Subscribed, events.Unsubscribed, events.WorkSessionAdded)
def _listed(view: Draft, entry: Entry) -> None:
    _note(view, entry.data["key"], entry)


@changes.on(coordination.ClaimAcquired, coordination.ClaimReleased, coordination.ClaimLapsed)
def _claimed(view: Draft, entry: Entry) -> None:
    if resources.work_id(entry.data["resource"]):
        _note(view, ids.slot_key(entry.data["resource"], "claims"), entry)


@changes.on(events.WorkCreated, coordination.DependenciesSet)
def _depends(view: Draft, entry: Entry) -> None:
    if "depends_on" in entry.data:
        _note(view, ids.slot_key(resources.WORK + entry.data["id"], "dependencies"), entry)


@changes.on(KeyDeleted)
def _deleted(view: Draft, entry: Entry) -> None:
    key = entry.data["target"]
    entity, slot = ids.split_key(key)
    if entity:
        CHANGES.drop(view, key)
        view.drop(copies_key(key))
        view.remove(_MERGES, key)
        if slot == "profile":
            CHANGES.drop(view, ids.slot_key(entity, "dependencies"))
        _note(view, ids.slot_key(entity, "deletions"), entry)
