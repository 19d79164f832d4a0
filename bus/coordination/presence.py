"""When each agent was last seen: at its last write, or its last wait."""

import asyncio
import logging
import time

from acmi_bus.bus.coordination.window_names import open_windows, seats_of
from acmi_bus.bus.core import Capability, Draft, Engine, Entry, Projection
from acmi_bus.bus.mail.rules import InboxRule
from acmi_bus.bus.redis import reads, together
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.coordination import ALIVE_MS, ClaimAcquired, ClaimRenewed, ClaimsRenewed
from acmi_bus.schemas.errors import BusError
from acmi_bus.schemas.events import (
    AgentJoined,
    AgentSpawned,
    Event,
    InboxAcked,
    KeyDeleted,
    RollupWritten,
    SignalsWritten,
    Subscribed,
    TimelineAppended,
    Unsubscribed,
)

logger = logging.getLogger(__name__)

WRITES = "acmi-bus:presence"  # sorted set: agent -> time of its last write
# The same for waits. They change nothing, so they are not events; the next wait refills this cache.
WAITS = "acmi-bus:cache:waits"

_NOTE_EVERY_S = 30
_WAITS_KEPT_MS = 7 * 86_400_000
_REMEMBERED_AGENTS = 20_000
_COUNTED_AGENTS = 100_000

presence = Projection()


@presence.on(Event)
def _author(view: Draft, entry: Entry) -> None:
    if entry.author:
        view.index(WRITES, entry.author, entry.at)


@presence.on(TimelineAppended)
def _source(view: Draft, entry: Entry) -> None:
    source = entry.data["event"]["source"]
    if source != entry.author and (agent := ids.agent_of(source)):
        view.index(WRITES, agent, entry.at)


@presence.on(AgentJoined, InboxAcked, ClaimAcquired, ClaimRenewed, ClaimsRenewed)
def _actor(view: Draft, entry: Entry) -> None:
    view.index(WRITES, entry.data.get("agent") or entry.data["holder"], entry.at)


@presence.on(AgentSpawned, Subscribed, Unsubscribed, RollupWritten, SignalsWritten)
def _owner(view: Draft, entry: Entry) -> None:
    # Signals are an agent's heartbeat, unless we know that another agent wrote them.
    is_its_own = entry.author is None or entry.type != SignalsWritten.event_type
    if is_its_own and (agent := _agent_of(entry.data["key"])):
        view.index(WRITES, agent, entry.at)


@presence.on(KeyDeleted)
def _retire(view: Draft, entry: Entry) -> None:
    if entry.data["last"] and (agent := _agent_of(entry.data["target"])):
        view.unindex(WRITES, agent)


def _agent_of(key: str) -> str | None:
    entity = ids.split_key(key)[0]
    return entity.removeprefix("agent:") if entity and entity.startswith("agent:") else None


def _noted_at_s(engine: Engine) -> dict[str, float]:
    return {}


class Presence(Capability, InboxRule):
    async def alive(self) -> dict[str, str | None]:
        """The open windows, then the other agents that were seen lately; each with its project."""
        span = (self._engine.views.now_ms() - ALIVE_MS, "+inf", "BYSCORE", "LIMIT", 0, _COUNTED_AGENTS)
        lately = together(reads.names("ZRANGE", WRITES, *span), reads.names("ZRANGE", WAITS, *span))
        (writers, waiters), windows = await asyncio.gather(
            self._get(lately, fresh=False), open_windows(self._engine.store)
        )
        alive, seen = {name: seat.project for name, seat in windows.items()}, sorted({*writers, *waiters})
        for start in range(0, len(seen), limits.PAGE_ROWS):
            some = seen[start : start + limits.PAGE_ROWS]
            seats = await self._get(seats_of(some), fresh=False)
            alive |= {name: None for name, seat in zip(some, seats, strict=True) if seat is None}
        return alive

    async def note_wait(self, agent: str) -> None:
        """At most twice a minute for each agent. An onlooker's wait does not count."""
        noted, now_s = self._engine.shared(_noted_at_s), time.monotonic()
        is_onlooker = self._caller.read_only and not self._caller.bound
        if is_onlooker or now_s - noted.get(agent, -_NOTE_EVERY_S) < _NOTE_EVERY_S:
            return
        if len(noted) > _REMEMBERED_AGENTS:
            noted.clear()
        noted[agent] = now_s
        store, now_ms = self._engine.store, self._engine.views.now_ms()
        key = store.prefix + WAITS
        try:
            await store.pipeline(
                [("ZADD", key, "GT", now_ms, agent), ("ZREMRANGEBYSCORE", key, 0, now_ms - _WAITS_KEPT_MS)]
            )
        except BusError as error:  # a full Redis still serves waits
            logger.info("could not note a wait: %s", error)
