"""The threads and work items that an agent follows: ACMI's `active_context`."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Unpack

from acmi_bus.bus.core import Capability, Change, Draft, Entry, Part, Projection, WriteOptions, keys
from acmi_bus.bus.core.log import Quota
from acmi_bus.bus.legacy import foreign
from acmi_bus.bus.mail.fanout import followed_entity
from acmi_bus.bus.mail.feeds import Feeds
from acmi_bus.bus.mail.keys import JOINED, subscriptions_key
from acmi_bus.bus.redis import Read, reads, together
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.errors import TooLarge
from acmi_bus.schemas.events import AgentJoined, Event, Subscribed, Unsubscribed
from acmi_bus.schemas.views import Subscription

_COUNTED_PER_READ = 5_000

subscriptions = Projection()


@subscriptions.on(Subscribed)
def _own(view: Draft, entry: Entry) -> None:
    view.add(keys.OWNED, entry.data["key"])


@dataclass(slots=True)
class Membership:
    thread: str
    position: int
    dropped_unread: int = 0


def _context_key(agent: str) -> str:
    return ids.slot_key(f"agent:{agent}", "active_context")


def _followed(agent: str) -> Read[dict[str, Subscription]]:
    return reads.all_fields(_context_key(agent), foreign.json_or_text).or_else({})


@lru_cache(maxsize=256)
def _membership(agent: str) -> Read[tuple[bool, dict[str, Subscription]]]:
    return together(reads.test("SISMEMBER", JOINED, agent), _followed(agent))


class Subscriptions(Capability):
    """The entities whose events reach an agent's inbox."""

    _feeds = Part(Feeds)

    async def add(
        self, agent: str | None, thread: str, *, role: str = "participant", **options: Unpack[WriteOptions]
    ) -> Membership:
        """From now on, others' events there reach the agent's inbox. Repeating it changes only the role."""
        agent, thread = self._caller.acting_as(agent), ids.thread(thread)
        event = Subscribed(key=_context_key(agent), thread=thread, role=role)

        async def decide() -> Change:
            key, subject = subscriptions_key(agent), f"the subscriptions of {agent}"
            snapshot = await self._read(
                together(reads.number("HLEN", key), reads.test("HEXISTS", key, thread))
            )
            count, following = snapshot.value
            if count >= limits.SUBSCRIPTIONS and not following:
                raise TooLarge(
                    f"an agent follows at most {limits.SUBSCRIPTIONS:,} entities; leave one first",
                    field="thread",
                )
            quota = Quota(subject, snapshot.mark.position, count, int(not following), limits.SUBSCRIPTIONS)
            return Change([event], touches=[subject], adopt=[event.key], author=agent, quotas=[quota])

        return Membership(thread, (await self._write(decide, ("add", vars(event)), options)).position)

    async def remove(self, agent: str | None, thread: str, **options: Unpack[WriteOptions]) -> Membership:
        agent, thread = self._caller.acting_as(agent), ids.thread(thread)
        key, dropped, after = _context_key(agent), 0, 0
        while unread := (
            await self._feeds.unread(agent, _COUNTED_PER_READ, after=after, only=thread)
        ).broadcast:
            dropped, after = dropped + len(unread), unread[-1]
        fields = [field for field in await self.all(agent) if followed_entity(field) == thread] or [thread]
        events = [Unsubscribed(key=key, thread=field) for field in fields]
        # Even on a full Redis, since unread mail is never forgotten.
        change = Change(events, adopt=[key], essential=True, author=agent)
        receipt = await self._write(change, ("remove", key, thread), options)
        return Membership(thread, receipt.position, dropped)

    async def all(self, agent: str | None = None) -> dict[str, Subscription]:
        return await self._get(_followed(self._caller.named(agent)))


class Joining(Capability):
    async def join_fleet(self, agent: str) -> dict[str, Subscription]:
        """Subscribe to the coordination thread if this agent never has been; returns what it follows."""
        joined, followed = await self._get(_membership(agent))
        if joined or self._caller.read_only:
            return followed

        async def decide() -> Change:
            snapshot = await self._read(_membership(agent))
            joined, followed = snapshot.value
            if joined:
                return Change([])
            key = _context_key(agent)
            events: list[Event] = [AgentJoined(agent=agent)]
            if ids.COORDINATION_THREAD not in map(followed_entity, followed):
                events.append(Subscribed(key=key, thread=ids.COORDINATION_THREAD, role="participant"))
            return Change(events, [snapshot.unchanged(key)], [key], adopt=[key], essential=True, author=agent)

        await self._write(decide)
        return await self._get(_followed(agent))
