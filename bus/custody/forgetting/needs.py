"""What somebody still waits for: unread mail, open requests, and events that a consumer has not had."""

from dataclasses import dataclass, field
from typing import Self

from pydantic_core import from_json

from acmi_bus.bus.consumers import keys as consumer_keys
from acmi_bus.bus.consumers.progress import Progress
from acmi_bus.bus.consumers.webhooks import WebhookFeed, Webhooks
from acmi_bus.bus.coordination.handoffs import REQUESTS
from acmi_bus.bus.coordination.window_names import COLLECTED
from acmi_bus.bus.core import Engine, Entry, Handle, keys
from acmi_bus.bus.core.caller import Caller
from acmi_bus.bus.legacy import foreign
from acmi_bus.bus.legacy.key_names import scan
from acmi_bus.bus.mail.keys import READ_MARKS, subscriptions_key
from acmi_bus.bus.redis import Store, reads
from acmi_bus.schemas import ids


async def _fields(store: Store, key: str) -> dict[str, bytes]:
    return {reads.text(name): value async for name, value in foreign.fields(store, store.prefix + key)}


@dataclass(slots=True)
class Deliveries:
    """Of consumers, which include webhooks, notifiers and the Notion mirror."""

    positions: dict[str, int] = field(default_factory=dict)
    parked: dict[int, str] = field(default_factory=dict)  # each with a consumer that parked it

    @classmethod
    async def of(cls, engine: Engine, through: int) -> Self:
        """Exact as far as `through`, which the log must have reached."""
        found, handle = cls(), Handle(engine, Caller())
        for name in await _fields(engine.store, consumer_keys.CONSUMERS):
            progress = Progress(engine, name)
            if state := await progress.load():
                found.positions[name] = state.position
                for note in await progress.parked() if state.parked else ():
                    found.parked[note["position"]] = name
        for webhook in await handle.part(Webhooks).list() if found.behind(through) else ():
            if (checkpoint := found.positions.get(webhook.consumer, through)) < through:
                reached = await handle.part(WebhookFeed).reached(webhook, checkpoint, through)
                found.positions[webhook.consumer] = reached
        return found

    def behind(self, position: int) -> list[str]:
        return sorted(name for name, reached in self.positions.items() if reached < position)


@dataclass(slots=True)
class Needs:
    """Read marks only advance and a closed request never opens again, so a reading stays on the safe side."""

    unapplied: set[int]  # events that a projection has parked
    open_requests: set[int]
    _collected: dict[str, int]
    _marks: dict[str, list[int]]
    _followers: dict[str, list[tuple[int, str]]]  # of each entity: how far each has read, least first

    @classmethod
    async def of(cls, engine: Engine) -> Self:
        store = engine.store
        collected = {name: int(at) for name, at in (await _fields(store, COLLECTED)).items()}
        marks = {name: from_json(stored) for name, stored in (await _fields(store, READ_MARKS)).items()}
        followers: dict[str, list[tuple[int, str]]] = {}
        agents = {name async for page in scan(store, store.prefix + subscriptions_key("")) for name in page}
        for agent in agents - collected.keys():  # a group's windows have taken its subscriptions over
            for entity, joined in (await _fields(store, subscriptions_key(agent))).items():
                followers.setdefault(entity, []).append(
                    (max(int(joined), marks.get(agent, (0, 0))[1]), agent)
                )
        return cls(
            {int(name.partition(" ")[0]) for name in await _fields(store, keys.PARKED)},
            set(map(int, await _fields(store, REQUESTS))),
            collected,
            marks,
            {entity: sorted(readers) for entity, readers in followers.items()},
        )

    def has_read(self, agent: str, position: int) -> bool:
        """Of direct mail."""
        marks = self._marks.get(agent, (0, 0))
        return position <= marks[0] or position in marks[2:]

    def reader_of(self, post: Entry) -> str | None:
        """Somebody in whose inbox a post is unread."""
        event, recipients = post.data["event"], post.data.get("recipients", ())
        for agent in recipients:
            if not self.has_read(agent, post.position) and not self._reached_a_window(agent, post):
                return str(agent)
        for read_to, agent in self._followers.get(ids.entity_of(post.data["key"]), ()):
            if read_to >= post.position:
                break
            if agent not in recipients and agent != ids.agent_of(event["source"]):
                return agent
        return None

    def _reached_a_window(self, group: str, post: Entry) -> bool:
        project = ids.project_in(post.data["event"].get("project"))
        collected = self._collected.get(f"{group}\t{project}" if project else group, 0)
        return group in post.data.get("groups_reached", ()) or post.position <= collected
