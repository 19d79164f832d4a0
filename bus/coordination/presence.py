"""When each agent was last seen: at its last write, or its last wait."""

import logging
import math
import time
from collections.abc import Sequence

from acmi_bus.bus.coordination.window_names import (
    WINDOW_LEASES,
    Seat,
    open_windows,
    seats_of,
    windows_in,
    without_windows,
)
from acmi_bus.bus.core import Capability, Draft, Engine, Entry, Projection
from acmi_bus.bus.core.chunks import slices
from acmi_bus.bus.mail.rules import InboxRule
from acmi_bus.bus.redis import Command, Read, each, reads, together
from acmi_bus.bus.state.directory import AGENTS
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.coordination import ALIVE_MS, ClaimAcquired, ClaimRenewed, ClaimsRenewed
from acmi_bus.schemas.errors import BusError
from acmi_bus.schemas.events import (
    Adopted,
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
_EXITS = "acmi-bus:cache:exits"  # the same, for when an agent's process ended

_OWN_SLOTS = ("signals", "rollup:latest", "spawns", "active_context")
_READS_FOR_MS = 120_000  # a wait lasts up to 50 s, and only every second one of an idle reader is noted
_NOTE_EVERY_S = 30
_IDLE_READER_EVERY_S, _IDLE_SEEN_EVERY_S = 60, 600
_TIDY_EVERY_S = 3_600
_WAITS_KEPT_MS = 7 * 86_400_000
_REMEMBERED_AGENTS = 20_000
_COUNTED_AGENTS = 100_000

presence = Projection()


def _seen(view: Draft, name: str, entry: Entry) -> None:
    if not ids.is_person(name):
        view.index(WRITES, name, entry.at)


@presence.on(Event)
def _author(view: Draft, entry: Entry) -> None:
    if entry.author:
        _seen(view, entry.author, entry)


@presence.on(TimelineAppended)
def _source(view: Draft, entry: Entry) -> None:
    source = entry.data["event"]["source"]
    if source != entry.author and (agent := ids.agent_of(source)):
        view.index(WRITES, agent, entry.at)


@presence.on(AgentJoined, InboxAcked, ClaimAcquired, ClaimRenewed, ClaimsRenewed)
def _actor(view: Draft, entry: Entry) -> None:
    _seen(view, entry.data.get("agent") or entry.data["holder"], entry)


@presence.on(AgentSpawned, Subscribed, Unsubscribed, RollupWritten, SignalsWritten)
def _owner(view: Draft, entry: Entry) -> None:
    # Signals are an agent's heartbeat, unless we know that another agent wrote them.
    is_its_own = entry.author is None or entry.type != SignalsWritten.event_type
    if is_its_own and (agent := _agent_of(entry.data["key"])):
        view.index(WRITES, agent, entry.at)


@presence.on(Adopted)
def _bridged(view: Draft, entry: Entry) -> None:
    is_its_own = ids.split_key(entry.data["key"])[1] in _OWN_SLOTS
    if "observed" in entry.data and is_its_own and (agent := _agent_of(entry.data["key"])):
        view.index(WRITES, agent, entry.at)


@presence.on(KeyDeleted)
def _retire(view: Draft, entry: Entry) -> None:
    if entry.data["last"] and (agent := _agent_of(entry.data["target"])):
        view.unindex(WRITES, agent)


def _agent_of(key: str) -> str | None:
    entity = ids.split_key(key)[0]
    return entity.removeprefix("agent:") if entity and entity.startswith("agent:") else None


def _last_seen(names: Sequence[str]) -> Read[list[float]]:
    """0 for an agent that has exited since."""
    times = each(reads.scores(key, names) for key in (WRITES, WAITS, _EXITS))
    return times.then(
        lambda found: [
            max(wrote, waited) if max(wrote, waited) > left else 0
            for wrote, waited, left in zip(*found, strict=True)
        ]
    )


def _readers_key(agent: str) -> str:
    return f"acmi-bus:cache:readers:{agent}"  # sorted set: job, or "" -> when it last waited for mail


def _noted_at_s(engine: Engine) -> dict[object, float]:
    return {}


class Presence(Capability, InboxRule):
    async def alive(self, *, fresh: bool = False) -> dict[str, str | None]:
        """The open windows, then the other agents that were seen lately; each with its project."""
        span = (self._engine.views.now_ms() - ALIVE_MS, "+inf", "BYSCORE", "LIMIT", 0, _COUNTED_AGENTS)
        lately = each(without_windows(key, *span) for key in (WRITES, WAITS))
        exits = reads.names("ZRANGE", _EXITS, *span)
        snapshot = await self._read(together(lately, exits, WINDOW_LEASES), fresh=fresh)
        (wrote, waited), exited, leases = snapshot.value
        seen = {*wrote, *waited}
        # Times are slow to read, and matter only for the few that have exited.
        for some in slices(list(seen.intersection(exited)), limits.PAGE_ROWS):
            times = await self._get(_last_seen(some), fresh=False)
            seen.difference_update(name for name, at in zip(some, times, strict=True) if not at)
        alive = {name: seat.project for name, seat in windows_in(leases, snapshot.now_ms).items()}
        return alive | dict.fromkeys(sorted(seen))

    async def absent(self, names: Sequence[str]) -> list[str]:
        """Those of these known agents that are not alive."""
        return await self.still_absent((await self.windows_and_absent(names))[1]) if names else []

    async def still_absent(self, seem_absent: Sequence[str]) -> list[str]:
        """Views that trail the log can only make an agent seem absent, so only that needs a fresh read."""
        return (await self.windows_and_absent(seem_absent, fresh=True))[1] if seem_absent else []

    async def windows_and_absent(
        self, names: Sequence[str], *, fresh: bool = False
    ) -> tuple[dict[str, Seat], list[str]]:
        """All open windows, and those of these known agents that seem not to be alive."""
        seen = together(seats_of(names), _last_seen(names), reads.are_members(AGENTS, names))
        snapshot = await self._read(together(seen, WINDOW_LEASES), fresh=fresh)
        found, windows = snapshot.value[0], windows_in(snapshot.value[1], snapshot.now_ms)
        return windows, [
            name
            for name, seat, at, is_known in zip(names, *found, strict=True)
            if is_known and not (name in windows if seat else snapshot.now_ms - at <= ALIVE_MS)
        ]

    async def note_exit(self, agent: str) -> None:
        """It counts as gone until it is next seen, unless only one of its jobs has ended."""
        store, noted, job = self._engine.store, self._engine.shared(_noted_at_s), self._caller.job_of(agent)
        noted.pop((agent, job), None)
        noted.pop((agent, job, "expiry"), None)
        await store.call("ZREM", store.prefix + _readers_key(agent), job or "")
        if job:
            return
        now_ms = await store.fetch(reads.CLOCK_MS)
        noted.pop(agent, None)
        key = store.prefix + _EXITS
        await store.pipeline([("ZADD", key, now_ms, agent), ("ZREMRANGEBYSCORE", key, 0, now_ms - ALIVE_MS)])

    async def is_reading(self, agent: str) -> bool:
        """Whether a window, or any other process, is there to see the agent's mail as it comes."""
        since_ms, store = self._engine.views.now_ms() - _READS_FOR_MS, self._engine.store
        waiting = reads.number("ZCOUNT", _readers_key(agent), since_ms, "+inf")
        return bool(await store.fetch(waiting)) or agent in await open_windows(store)

    async def note_wait(self, agent: str, *, is_idle: bool = False) -> None:
        # A window's lease says already that it reads.
        await self.note_seen(agent, is_reading=not self._caller.group, is_idle=is_idle)

    async def note_seen(self, agent: str, *, is_reading: bool = False, is_idle: bool = False) -> None:
        """At most twice a minute for each agent; less if it is idle. An onlooker's wait does not count."""
        if ids.is_person(agent) or (self._caller.read_only and not self._caller.bound):
            return
        store, now_ms, job = self._engine.store, self._engine.views.now_ms(), self._caller.job_of(agent)
        key, readers = store.prefix + WAITS, store.prefix + _readers_key(agent)
        commands: list[Command] = []
        if self._is_due(agent, _IDLE_SEEN_EVERY_S if is_idle else _NOTE_EVERY_S):
            commands.append(("ZADD", key, "GT", now_ms, agent))
        if is_reading and self._is_due((agent, job), _IDLE_READER_EVERY_S if is_idle else _NOTE_EVERY_S):
            commands.append(("ZADD", readers, now_ms, job or ""))
            if self._is_due((agent, job, "expiry"), _TIDY_EVERY_S):
                commands.append(("ZREMRANGEBYSCORE", readers, 0, now_ms - _READS_FOR_MS))
                commands.append(("EXPIRE", readers, 2 * _TIDY_EVERY_S))
        if self._is_due(WAITS, _TIDY_EVERY_S):
            commands.append(("ZREMRANGEBYSCORE", key, 0, now_ms - _WAITS_KEPT_MS))
        try:
            if commands:
                await store.pipeline(commands)
        except BusError as error:  # a full Redis still serves waits
            logger.info("could not note a wait: %s", error)

    def _is_due(self, note: object, every_s: float) -> bool:
        noted, now_s = self._engine.shared(_noted_at_s), time.monotonic()
        if is_due := now_s - noted.get(note, -math.inf) >= every_s:
            if len(noted) > _REMEMBERED_AGENTS:
                noted.clear()
            noted[note] = now_s
        return is_due
