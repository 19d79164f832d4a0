"""When each type of event may go, and what its placeholder keeps.

Each answer holds whether or not other events have gone yet, so the work may stop anywhere.
"""

from bisect import bisect_right
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pydantic_core import to_json

from acmi_bus.bus.coordination.claims import resources
from acmi_bus.bus.coordination.claims.holdings import fence_of, name_of
from acmi_bus.bus.coordination.work.items import KEY_PREFIX
from acmi_bus.bus.core import Entry
from acmi_bus.bus.core.outlines import NO_WORDS, outlined
from acmi_bus.bus.custody.forgetting.needs import Deliveries, Needs
from acmi_bus.bus.custody.forgetting.survey import WRITE_TYPES, WRITES, Survey, renewals_in, value_of
from acmi_bus.bus.legacy import foreign
from acmi_bus.bus.legacy.adoption import adopted_bytes, member_digest, original_bytes, original_of
from acmi_bus.bus.legacy.key_names import is_timeline
from acmi_bus.bus.state.sorted_sets import member_of
from acmi_bus.schemas import coordination, events, ids, limits, memory
from acmi_bus.schemas.events import Event, Forgotten

_POST_NAMES = ("source", "kind", "correlationId", "parentCorrelationId")
# An item's attempts, its place in the queue and the news of it follow from how these changed.
_QUEUE_FIELDS = {"status", "owner", "not_before", "notBefore"}


class Kept(NamedTuple):
    """An event that would go, if nobody waited for it."""

    reason: str


type Fate = Forgotten | Kept | None


def adopted_digest(entry: Entry) -> str | None:
    """Of the member that an event names, if another program wrote that."""
    original = original_of(entry)
    return member_digest(original_bytes(original), original["score"]) if "text" in original else None


def _pick(fields: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: fields[name] for name in names if name in fields}


class Fates:
    """Ask about events in the log's order. It may be asked again from any position that it has passed."""

    def __init__(self, survey: Survey, needs: Needs, deliveries: Deliveries) -> None:
        self.staying: set[str] = set()  # the sorted sets that keep a member which is old enough to go
        self._survey = survey
        self._needs = needs
        self._deliveries = deliveries
        self._first_kept: dict[bytes, int] = {}  # by member

    def of(self, entry: Entry) -> Fate:
        rule = RULES.get(entry.type)
        if rule is None or entry.position > self._survey.through or entry.position in self._needs.unapplied:
            return None
        if (fate := rule(self, entry)) is None:
            return None
        if consumer := self._deliveries.parked.get(entry.position):
            fate = Kept(f"parked by consumer {consumer}")
        if isinstance(fate, Kept) and (member := member_of(entry)):
            self._first_kept.setdefault(self._identity(entry, member.member), entry.position)
            if entry.position > self._survey.floors.get(entry.data["key"], 0):
                self.staying.add(entry.data["key"])
        return fate

    def of_post(self, post: Entry) -> Fate:
        if post.position > self._survey.floors.get(post.data["key"], 0) and (need := self._need_of(post)):
            return need
        event = _pick(post.data["event"], *_POST_NAMES, "ts")
        if project := ids.project_in(post.data["event"].get("project")):
            event["project"] = project
        return self._member(post, {"event": event} | _pick(post.data, "recipients", "answers", "keeps_open"))

    def _need_of(self, post: Entry) -> Kept | None:
        if post.position in self._needs.open_requests:
            return Kept("open requests")
        forwards = self._survey.forwards.get(post.position, ())
        unread = (agent for agent, position in forwards if not self._needs.has_read(agent, position))
        reader = self._needs.reader_of(post) or next(unread, None)
        return Kept(f"unread by {reader}") if reader else None

    def of_spawn(self, spawn: Entry) -> Fate:
        return self._member(spawn, {})

    def of_foreign_member(self, entry: Entry) -> Fate:
        """Of a timeline or of spawns. Any other collection is current state."""
        if "score" not in entry.data or not is_timeline(entry.data["key"]):
            return None
        if entry.type == events.MemberRemoved.event_type:
            return self._member(entry, None)
        event: dict[str, Any] = {**foreign.as_event(adopted_bytes(entry), 0.0)}
        event["parentCorrelationId"] = event.get("parentCorrelationId") or event.get("parent_correlation_id")
        names = {
            name: value
            for name, value in _pick(event, *_POST_NAMES).items()
            if isinstance(value, str) and len(value) <= limits.LABEL_CHARACTERS
        }
        text = to_json(names | NO_WORDS).decode()
        return self._member(entry, {"text": text} | _pick(entry.data, "score", "observed"))

    def _member(self, entry: Entry, outline: dict[str, Any] | None) -> Fate:
        if digest := adopted_digest(entry):
            # Another program may move or remove a member. That must stay while what it undoes does.
            member = original_bytes(original_of(entry))
            if self._first_kept.get(self._identity(entry, member), entry.position) < entry.position:
                return Kept("changes to a post that is kept")
        return Forgotten(was=entry.type, key=entry.data["key"], outline=outline, member=digest)

    def _identity(self, entry: Entry, member: bytes) -> bytes:
        return foreign.digest(to_json(entry.data["key"]) + member)

    def of_write(self, entry: Entry) -> Fate:
        """A write loses the values that were replaced. Its fields' names stay, as they order the document."""
        if (write := outlined(entry)).type not in WRITE_TYPES:
            return None
        key, value, unset = write.data["key"], value_of(write), write.data.get("unset", [])
        document, queue_fields = (
            self._survey.documents[key],
            _QUEUE_FIELDS if key.startswith(KEY_PREFIX) else set(),
        )
        kept: Any
        if (later := bisect_right(document.replaced_at, write.position)) < len(document.replaced_at):
            until, unset = document.replaced_at[later], [name for name in unset if name in queue_fields]
            kept = (
                {name: value[name] for name in value if name in queue_fields}
                if isinstance(value, dict)
                else None
            )
            is_unreadable = entry.type == events.ValueAdopted.event_type and value is None
            if kept == value and unset == write.data.get("unset", []) and not is_unreadable:
                return None
        else:
            fields = value if isinstance(value, dict) else {}
            replaced = {
                name: max(document.set_at.get(name, 0), write.position)
                for name in fields.keys() - queue_fields
                if fields[name] is not None
                and (document.set_at.get(name, 0) > write.position or name in unset)
            }
            if not replaced:
                return None
            until, kept = max(replaced.values()), fields | dict.fromkeys(replaced)
        outline = _pick(write.data, "mode", "project", "announce", "observed")
        digest = entry.data.get("digest")
        if write.type == events.ValueAdopted.event_type:
            outline["text"] = to_json(kept).decode()
            digest = digest or foreign.digest(adopted_bytes(write)).hex()
        else:
            outline |= {"value": kept} | ({"unset": unset} if unset else {})
        until = max(until, entry.data.get("until", 0))
        return Forgotten(was=write.type, key=key, outline=outline, until=until, digest=digest)

    def of_ack(self, ack: Entry) -> Fate:
        """Once later ones have gone as far."""
        acks = self._survey.acks[ack.data["agent"]]
        may_cover_a_read = acks.direct[1] < min(ack.position, acks.last_read)
        is_needed = may_cover_a_read or ack.position in (acks.direct[1], acks.broadcast[1], acks.last)
        return None if is_needed else Forgotten(was=ack.type)

    def of_read(self, read: Entry) -> Fate:
        """Once a later ack has passed all of its mail."""
        mark, acked_at = self._survey.acks[read.data["agent"]].direct
        is_passed = acked_at > read.position and mark >= max(read.data["positions"], default=0)
        return Forgotten(was=read.type) if is_passed else None

    def of_grant(self, grant: Entry) -> Fate:
        """Once it has ended. That of a work item, or of its paths, is part of the item's history."""
        resource = grant.data["resource"]
        claim = self._survey.claims.get(name_of(resource, grant.data.get("project")))
        if (
            resource.startswith(resources.WORK)
            or "work" in grant.data
            or grant.position in self._survey.freed
        ):
            return None
        return None if claim and claim.fence == fence_of(grant) else self._by_its_holder(grant)

    def of_renewal(self, renewal: Entry) -> Fate:
        """Once each of its claims has ended or been renewed again; an item's paths need its every renewal."""
        for named in renewals_in(renewal):
            claim = self._survey.claims.get(name_of(named["resource"], named.get("project")))
            if (
                claim
                and claim.fence == named["fence"]
                and (claim.work or claim.renewed_at <= renewal.position)
            ):
                return None
        return self._by_its_holder(renewal)

    def _by_its_holder(self, entry: Entry) -> Fate:
        """A placeholder keeps its author, so only then does it still say when the holder was last seen."""
        return Forgotten(was=entry.type) if entry.author == entry.data["holder"] else None


_MAY_GO: dict[type[Event], Callable[[Fates, Entry], Fate]] = {
    events.TimelineAppended: Fates.of_post,
    events.AgentSpawned: Fates.of_spawn,
    events.MemberAdopted: Fates.of_foreign_member,
    events.MemberRemoved: Fates.of_foreign_member,
    **dict.fromkeys((*WRITES, Forgotten), Fates.of_write),
    events.InboxAcked: Fates.of_ack,
    events.MailRead: Fates.of_read,
    coordination.ClaimAcquired: Fates.of_grant,
    coordination.ClaimRenewed: Fates.of_renewal,
    coordination.ClaimsRenewed: Fates.of_renewal,
}
RULES = {event.event_type: rule for event, rule in _MAY_GO.items()}

# Why each of the others stays. A test fails for a type that is in neither table.
STAYING: dict[str, tuple[type[Event], ...]] = {
    "it is who an agent is, or what it hears": (
        events.AgentJoined,
        events.Subscribed,
        events.Unsubscribed,
        events.MailForwarded,
        coordination.ProjectNamed,
        coordination.WindowOpened,
    ),
    "a work item's state follows from all of them": (
        events.WorkCreated,
        events.WorkSessionAdded,
        coordination.DependenciesSet,
        coordination.WorkFellDue,
        coordination.WorkAnnounced,
        coordination.WorkEscalated,
    ),
    "it ends something, which an export or a mended segment may hold whole": (
        coordination.ClaimReleased,
        coordination.ClaimLapsed,
        coordination.RequestAnswered,
        coordination.RequestEscalated,
        events.KeyDeleted,
    ),
    "memories stay, with their edges and what has been learned": (
        memory.MemoryStored,
        memory.MemoryImported,
        memory.MemoryRepeated,
        memory.MemoryUpdated,
        memory.MemorySuppressed,
        memory.MemoryJudged,
        memory.MemoriesHelped,
        memory.MemoryRetired,
        memory.MemoryWithdrawn,
        memory.MemoriesLinked,
        memory.MemoriesUnlinked,
    ),
    "it holds no content": (events.Erased, events.HistoryForgotten),
}
