"""Routes each event once: into its entity's feed, and into the direct feed of each agent it names."""

from acmi_bus.bus.core import Draft, Entry, Projection
from acmi_bus.bus.core.listener import ANYTHING
from acmi_bus.bus.legacy.adoption import adopted_bytes
from acmi_bus.bus.mail.keys import (
    FEED_HEADS,
    JOINED,
    LANES,
    READ_MARKS,
    FeedHead,
    feed_key,
    inbox_name,
    lane,
    subscriptions_key,
)
from acmi_bus.schemas import ids
from acmi_bus.schemas.events import (
    AgentJoined,
    Event,
    InboxAcked,
    KeyDeleted,
    MailForwarded,
    MailRead,
    MemberAdopted,
    Subscribed,
    TimelineAppended,
    Unsubscribed,
)

fanout = Projection()


def _joined_at_key(agent: str) -> str:
    return f"acmi-bus:joined-at:{agent}"  # hash: entity -> time of joining


def _agent_of(key: str) -> str | None:
    entity, slot = ids.split_key(key)
    is_context = entity and slot == "active_context" and entity.startswith("agent:")
    return entity.removeprefix("agent:") if entity and is_context else None


@fanout.on(Event)
def _wake(view: Draft, entry: Entry) -> None:
    view.wake(ANYTHING)
    if (key := entry.data.get("key") or entry.data.get("target")) and (entity := ids.split_key(str(key))[0]):
        view.wake(entity)


@fanout.on(TimelineAppended)
def _route(view: Draft, entry: Entry) -> None:
    key, recipients = entry.data["key"], entry.data.get("recipients", ())
    entity, sender = ids.entity_of(key), ids.agent_of(entry.data["event"]["source"]) or ""
    project, lanes = ids.project_in(entry.data["event"].get("project")), view.get(LANES, entity)
    if project or lanes:
        head_before, projects = lanes or (view.get(FEED_HEADS, entity, FeedHead()), [])
        if project not in projects:
            view.put(LANES, entity, (head_before, [*projects, project]))
    for feed in (entity, lane(entity, project)) if project or lanes else (entity,):
        view.feed(feed_key(feed), entry.position, "\n".join((sender, *recipients)))
        head = FeedHead(*view.get(FEED_HEADS, feed, ()))
        view.put(FEED_HEADS, feed, (entry.position, sender, head.newest_for(sender)))
    for agent in recipients:
        deliver(view, agent, entry.position, key)


@fanout.on(MailForwarded)
def _forward(view: Draft, entry: Entry) -> None:
    deliver(view, entry.data["agent"], entry.position, entry.data["key"])


def deliver(view: Draft, agent: str, position: int, key: str) -> None:
    """Put the event at `position`, which belongs to `key`, in an agent's direct feed."""
    view.feed(feed_key(inbox_name(agent)), position, key)
    view.put(FEED_HEADS, inbox_name(agent), (position, "", 0))
    view.wake(inbox_name(agent))


@fanout.on(AgentJoined)
def _join(view: Draft, entry: Entry) -> None:
    view.add(JOINED, entry.data["agent"])


@fanout.on(Subscribed)
def _subscribe(view: Draft, entry: Entry) -> None:
    key, thread = entry.data["key"], entry.data["thread"]
    joined_at = _follow(view, ids.entity_of(key).removeprefix("agent:"), thread, entry)
    view.put(key, thread, {"role": entry.data["role"], "joined_at": joined_at})


@fanout.on(MemberAdopted)
def _adopt(view: Draft, entry: Entry) -> None:
    key, field = entry.data["key"], entry.data.get("field")
    if ids.split_key(key)[1] == "active_context" and field is not None:
        view.put(key, field, adopted_bytes(entry))
        if agent := _agent_of(key):
            _follow(view, agent, followed_entity(field), entry)


def followed_entity(field: str) -> str:
    """What a field of `active_context` names; other programs wrote it in several forms."""
    name = field.removeprefix("acmi:").removesuffix(":timeline")
    return name if ":" in name else f"thread:{name}"


def _follow(view: Draft, agent: str, entity: str, entry: Entry) -> int:
    joined_at: int | None = view.get(_joined_at_key(agent), entity)
    if joined_at is None:
        joined_at = entry.at
        view.put(_joined_at_key(agent), entity, joined_at)
        view.put(subscriptions_key(agent), entity, entry.data.get("since") or entry.position)
        view.wake(inbox_name(agent))
    return joined_at


@fanout.on(Unsubscribed)
def _unsubscribe(view: Draft, entry: Entry) -> None:
    key, field = entry.data["key"], entry.data["thread"]
    agent = ids.entity_of(key).removeprefix("agent:")
    view.remove(key, field)
    view.remove(subscriptions_key(agent), followed_entity(field))
    view.remove(_joined_at_key(agent), followed_entity(field))


@fanout.on(InboxAcked)
def _ack(view: Draft, entry: Entry) -> None:
    agent = entry.data["agent"]
    direct, broadcast, *later = view.get(READ_MARKS, agent, (0, 0))
    acked = entry.data.get("direct", entry.position), entry.data.get("broadcast", entry.position)
    later = [position for position in later if position > acked[0]]
    view.put(READ_MARKS, agent, (max(direct, acked[0]), max(broadcast, acked[1]), *later))


@fanout.on(MailRead)
def _read(view: Draft, entry: Entry) -> None:
    direct, broadcast, *later = view.get(READ_MARKS, entry.data["agent"], (0, 0))
    later = sorted({*later, *entry.data["positions"]})
    view.put(READ_MARKS, entry.data["agent"], (direct, broadcast, *later))


@fanout.on(KeyDeleted)
def _delete(view: Draft, entry: Entry) -> None:
    key = entry.data["target"]
    entity, slot = ids.split_key(key)
    if entity and slot == "timeline":
        _, projects = view.get(LANES, entity, (None, ()))
        for feed in (entity, *(lane(entity, project) for project in projects)):
            view.drop(feed_key(feed))
            view.remove(FEED_HEADS, feed)
        view.remove(LANES, entity)
    elif slot == "active_context":
        view.drop(key)
        if agent := _agent_of(key):
            view.drop(subscriptions_key(agent))
            view.drop(_joined_at_key(agent))
