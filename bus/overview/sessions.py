"""An agent's sessions: recording each start, and the briefing that it starts from."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Unpack

from acmi_bus.bus.core import Capability, Change, Draft, Entries, Entry, Part, Projection, WriteOptions, keys
from acmi_bus.bus.legacy import foreign, members
from acmi_bus.bus.legacy.adoption import visible_document
from acmi_bus.bus.mail.feeds import authored
from acmi_bus.bus.mail.inbox import Inbox, Mail
from acmi_bus.bus.mail.subscriptions import Joining
from acmi_bus.bus.memory.briefing import Topics
from acmi_bus.bus.overview.duties import AgentDuties, Duties
from acmi_bus.bus.overview.peers import Peers
from acmi_bus.bus.redis import Read, Scored, reads, together
from acmi_bus.bus.state import posts
from acmi_bus.bus.state.document_writes import checked_write
from acmi_bus.bus.state.entities import Entities
from acmi_bus.bus.state.sorted_sets import spawn_member
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.coordination import ClaimRow, LastWords, PeerRow, RequestRow, WorkRow
from acmi_bus.schemas.events import AgentSpawned, RollupWritten
from acmi_bus.schemas.masking import masked
from acmi_bus.schemas.memory import Memory
from acmi_bus.schemas.values import check_count, without_middle
from acmi_bus.schemas.views import Spawn, Subscription, TimelineEvent

_RECENT_SPAWNS = 5
_SPAWN_NAMES = {"ts": "ts", "session_id": "sessionId", "model_id": "modelId"}  # ours, and acmi-mcp 2.0's
_BRIEFED_MESSAGES = 10
_LAST_WORDS_CHARACTERS = 6_000

spawns = Projection()


@spawns.on(AgentSpawned)
def _spawn(view: Draft, entry: Entry) -> None:
    view.index(entry.data["key"], spawn_member(entry), entry.at)
    view.add(keys.OWNED, entry.data["key"])


@dataclass(slots=True)
class Briefing:
    """What an agent needs to resume work."""

    agent_id: str
    bootstrapped_at: int
    project: str | None
    peers: list[PeerRow]  # only for a window, or a caller with a project
    profile: Any
    signals: Any
    active_context: dict[str, Subscription]
    rollup_latest: Any
    last_words: LastWords | None  # if they are newer than the rollup
    timeline_recent: list[TimelineEvent]  # newest first; a post made elsewhere has a `source_key`
    recent_spawns: list[Spawn]
    inbox: Mail  # direct mail first
    active_work: list[WorkRow]
    claims: list[ClaimRow]
    handoffs: list[RequestRow]
    memories: list[Memory]


def _rollup_key(agent: str) -> str:
    return ids.slot_key(f"agent:{agent}", "rollup:latest")


def _last_words_key(agent: str) -> str:
    return ids.slot_key(f"agent:{agent}", "rollup:auto")


def _versions(agent: str) -> Read[list[int]]:
    """Of its rollup, and of its last words."""
    versions = reads.fields(keys.VERSIONS, (_rollup_key(agent), _last_words_key(agent)), int)
    return versions.then(lambda found: [version or 0 for version in found])


@lru_cache(maxsize=256)
def _read_past(agent: str, count: int) -> Read[tuple[Any, list[int], Any, Sequence[Scored], list[int]]]:
    return together(
        visible_document(_rollup_key(agent)),
        _versions(agent),
        reads.json_field(keys.DOCUMENTS, _last_words_key(agent)),
        reads.scored(ids.slot_key(f"agent:{agent}", "spawns"), 0, _RECENT_SPAWNS - 1, "REV").or_else(()),
        authored(agent, count),
    )


def _with_spawns_in(timeline: list[TimelineEvent], listed: list[Spawn]) -> list[Spawn]:
    """acmi-mcp 2.0 puts its spawns on the timeline, where every event that the bus posts has an id."""
    found: list[Spawn] = [
        {"ts": event["ts"], "data": {new: event.get(old) for new, old in _SPAWN_NAMES.items()}}
        for event in timeline
        if event["kind"] == "spawn" and not event["correlationId"]
    ]
    merged = sorted(listed + found, key=_time_of, reverse=True)
    return merged[:_RECENT_SPAWNS]


def _time_of(row: Spawn | TimelineEvent) -> float:
    return row["ts"] if isinstance(row["ts"], int | float) else 0


class Sessions(Capability):
    """The start of an agent's session."""

    _duties = Part(Duties)
    _entities = Part(Entities)
    _entries = Part(Entries)
    _joining = Part(Joining)
    _peers = Part(Peers)
    _topics = Part(Topics)

    async def spawn(
        self,
        agent: str | None = None,
        *,
        session_id: str | None = None,
        model_id: str | None = None,
        **options: Unpack[WriteOptions],
    ) -> int:
        """Record the start of a session. Returns the position of the write."""
        agent = self._caller.acting_as(agent)
        event = AgentSpawned(
            key=ids.slot_key(f"agent:{agent}", "spawns"), session_id=session_id, model_id=model_id
        )
        return (
            await self._write(Change([event], adopt=[event.key], author=agent), vars(event), options)
        ).position

    async def leave_last_words(
        self, *, summary: str | None = None, last_message: str | None = None, since: int = 0
    ) -> int:
        """Keep these for the caller's next bootstrap, with secrets masked, beside any rollup.

        Nothing is kept if the agent wrote a rollup after position `since`. Returns the position reached.
        """
        agent = self._caller.named(None)
        texts = {"summary": summary, "last_message": last_message}
        # A summary ends with what is next, so its middle goes. Masking comes first, or a cut could split
        # a secret so that it is not recognised.
        words = {
            name: without_middle(masked(text), _LAST_WORDS_CHARACTERS)
            for name, text in texts.items()
            if text and text.strip()
        }

        async def decide() -> Change:
            snapshot = await self._read(_versions(agent))
            if not words or snapshot.value[0] > since:
                return Change([])
            value = {"automatic": True, "at": snapshot.now_ms, **words}
            event = checked_write(RollupWritten, _last_words_key(agent), value, "summary", "replace")
            return Change([event], [snapshot.unchanged(_rollup_key(agent))])

        return (await self._write(decide)).position

    async def bootstrap(
        self, agent: str | None = None, *, timeline_limit: int = 20, max_bytes: int = limits.MAX_REPLY_BYTES
    ) -> Briefing:
        """An agent's first bootstrap subscribes it to `thread:agent-coordination`."""
        agent, count = self._caller.acting_as(agent), check_count(timeline_limit, "timeline_limit")
        taken_on = asyncio.ensure_future(self._duties.taken_on(agent))

        async def duties() -> AgentDuties:
            return await self._duties.of(await taken_on)

        async def topics() -> list[str]:
            return (await taken_on).topics()

        has_peers = self._caller.project or self._caller.group
        # Run together, the parts share two round trips.
        parts: list[Any] = await asyncio.gather(
            self._joining.join_fleet(agent),
            self._entities.get(f"agent:{agent}", events=count, max_bytes=max_bytes),
            self._past(agent, count, max_bytes),
            Inbox(self._handle, agent).read(
                limit=_BRIEFED_MESSAGES, order="direct_first", max_bytes=max_bytes
            ),
            duties(),
            self._topics.brief(agent, topics),
            *([self._peers.of(agent)] if has_peers else []),
        )
        context, own, past, mail, own_duties, memories, *peers = parts
        rollup, last_words, recent_spawns, elsewhere = past
        recent = own["timeline_recent"] + elsewhere
        recent.sort(key=_time_of, reverse=True)
        return Briefing(
            agent_id=agent,
            bootstrapped_at=self._engine.views.now_ms(),
            project=self._caller.project,
            peers=peers[0] if peers else [],
            last_words=last_words,
            profile=own["profile"],
            signals=own["signals"],
            active_context=context,
            rollup_latest=rollup,
            timeline_recent=recent[:count],
            recent_spawns=_with_spawns_in(own["timeline_recent"], recent_spawns),
            inbox=mail,
            memories=memories,
            **own_duties._asdict(),
        )

    async def _past(self, agent: str, count: int, max_bytes: int) -> tuple[Any, Any, list[Spawn], list[Any]]:
        """Its rollup and last words, its latest spawns, and its latest posts on other entities."""
        rollup, versions, words, spawned, positions = await self._get(_read_past(agent, count))
        entries = await self._entries.undeleted_at(positions, max_bytes)
        return (
            await foreign.value_of(self._engine.store, _rollup_key(agent), rollup),
            words if versions[1] > versions[0] else None,
            [{"ts": members.score_of(row), "data": members.value_in(row.member)} for row in spawned],
            [{**posts.event_of(entry), "source_key": entry.data["key"]} for entry in entries],
        )
