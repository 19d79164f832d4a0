"""Routes each event once: into the feeds of its entity, of its author, and of each agent it names."""

from acmi_bus.bus.core import Draft, Entry, Projection
from acmi_bus.bus.core.feeds import Head
from acmi_bus.bus.core.listener import ANYTHING, posted_by
from acmi_bus.bus.legacy.adoption import adopted_bytes
from acmi_bus.bus.mail.keys import (
    FEEDS,
    JOINED,
    LAST_NUMBER,
    OUT_OF_ORDER,
    READ_MARKS,
    Turns,
    authored_name,
    deleted_field,
    inbox_name,
    lane,
    number_field,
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

_MONOLOGUE_POSTS = 100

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
    if entry.type != TimelineAppended.event_type:
        view.wake(posted_by(None))
    if (key := entry.data.get("key") or entry.data.get("target")) and (entity := ids.split_key(str(key))[0]):
        view.wake(entity)


@fanout.on(TimelineAppended)
def _route(view: Draft, entry: Entry) -> None:
    post, recipients = entry.data["event"], entry.data.get("recipients", ())
    entity, sender = ids.entity_of(entry.data["key"]), ids.agent_of(post["source"]) or ""
    project = ids.project_in(post["project"]) if "project" in post else None
    view.wake(posted_by(None if recipients else sender))
    names = [_number(view, sender)]
    for agent in recipients:
        names.append(_number(view, agent))
    head = _post(view, entity, entry.position, names, project, post.get("ts", entry.at))
    if Turns(*head.notes).projects:
        _post(view, lane(entity, project), entry.position, names)
    if sender and entity != f"agent:{sender}":
        FEEDS.add(view, authored_name(sender), entry.position)
    for agent in recipients:
        _deliver(view, agent, entry.position, head)


def _number(view: Draft, name: str) -> int:
    number: int | None = view.get(FEEDS.key, number_field(name))
    if number is None:
        number = view.get(FEEDS.key, LAST_NUMBER, 0) + 1
        view.put(FEEDS.key, LAST_NUMBER, number)
        view.put(FEEDS.key, number_field(name), number)
    return number


def _post(
    view: Draft, feed: str, position: int, names: list[int], project: str | None = None, ts: object = 0
) -> Head:
    """`names` are the numbers of the sender, then of the recipients."""
    previous = (head := FEEDS.head(view, feed)).last
    FEEDS.add_to(view, feed, head, position, names)
    if position > previous:
        sender, last_of_others, in_a_row, monologue, unlaned, projects, latest_ts = Turns(*head.notes)
        latest_ts = ts if isinstance(ts, int | float) and ts >= latest_ts >= 0 else OUT_OF_ORDER
        if (project or projects) and project not in projects:
            unlaned, projects = unlaned or (previous, sender, last_of_others), [*projects, project]
        if sender != names[0]:
            if in_a_row >= _MONOLOGUE_POSTS:
                monologue = (sender, last_of_others, previous)
            sender, last_of_others, in_a_row = names[0], previous, 0
        head.notes = (sender, last_of_others, in_a_row + 1, monologue, unlaned, projects, latest_ts)
    return head


@fanout.on(MailForwarded)
def _forward(view: Draft, entry: Entry) -> None:
    _deliver(view, entry.data["agent"], entry.position, FEEDS.head(view, ids.entity_of(entry.data["key"])))


def _deliver(view: Draft, agent: str, position: int, timeline: Head) -> None:
    FEEDS.add(view, inbox_name(agent), position, [timeline.first])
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
        head = FEEDS.head(view, entity)
        for feed in (entity, *(lane(entity, project) for project in Turns(*head.notes).projects)):
            FEEDS.drop(view, feed)
        if head.size:
            view.put(FEEDS.key, deleted_field(head.first), 1)
    elif slot == "active_context":
        view.drop(key)
        if agent := _agent_of(key):
            view.drop(subscriptions_key(agent))
            view.drop(_joined_at_key(agent))
