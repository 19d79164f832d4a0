"""Which agents and people exist, so that mail to a misspelt name is caught."""

import asyncio
import difflib
from collections.abc import Sequence
from itertools import chain, compress
from typing import NoReturn

from pydantic_core import from_json

from acmi_bus.bus.core import Capability, Draft, Engine, Entry, Projection
from acmi_bus.bus.redis import each, reads, together
from acmi_bus.schemas import ids
from acmi_bus.schemas.coordination import WindowOpened
from acmi_bus.schemas.errors import InvalidArgument
from acmi_bus.schemas.events import (
    Adopted,
    AgentJoined,
    AgentSpawned,
    DocumentWritten,
    Event,
    Subscribed,
    TimelineAppended,
)

AGENTS = "acmi-bus:agents"  # set: every agent that has written, subscribed, bootstrapped or has a profile
PEOPLE = "acmi-bus:people"  # set: everyone who has acted as `user:<name>`, or been written to

_CAPITALISED = "acmi-bus:agents:capitalised"  # hash: a name in lower case -> the agent, if that has capitals

_REMEMBERED_NAMES = 50_000
_NAMES_READ = 50
_NAMES_COMPARED = 10_000

known_agents = Projection()


def _know(view: Draft, agent: str) -> None:
    view.add(PEOPLE if ids.is_person(agent) else AGENTS, agent)
    if not agent.islower() and agent != agent.lower():
        view.put(_CAPITALISED, agent.lower(), agent)


@known_agents.on(Event)
def _author(view: Draft, entry: Entry) -> None:
    if entry.author:
        _know(view, entry.author)


@known_agents.on(TimelineAppended)
def _source(view: Draft, entry: Entry) -> None:
    if (agent := ids.agent_of(entry.data["event"]["source"])) and agent != entry.author:
        _know(view, agent)
    for person in filter(ids.is_person, entry.data.get("recipients", ())):
        _know(view, person)


@known_agents.on(WindowOpened)
def _group(view: Draft, entry: Entry) -> None:
    _know(view, entry.data["group"])


@known_agents.on(AgentJoined)
def _joined(view: Draft, entry: Entry) -> None:
    _know(view, entry.data["agent"])


@known_agents.on(DocumentWritten, Subscribed, AgentSpawned, Adopted)
def _owner(view: Draft, entry: Entry) -> None:
    entity, _ = ids.split_key(entry.data["key"])
    if entity and entity.startswith("agent:"):
        _know(view, entity.removeprefix("agent:"))


def _remembered(engine: Engine) -> set[str]:
    return set()  # an agent never becomes unknown again


class Directory(Capability):
    async def meant_by(self, names: Sequence[str], *, as_mentions: bool) -> dict[str, str]:
        """The known agent, or else person, that each of these unknown names means, where one does."""
        readings = {
            name: ids.readings(name) if as_mentions else [name.lower()] for name in names[:_NAMES_READ]
        }
        candidates = list(dict.fromkeys(chain(*readings.values())))
        if not candidates:
            return {}
        people = [ids.PERSON + name for name in candidates]
        capitalised, are_people = await self._get(
            together(reads.fields(_CAPITALISED, candidates, from_json), reads.are_members(PEOPLE, people))
        )
        agents = dict(compress(zip(candidates, people, strict=True), are_people))
        agents |= {name: agent for name, agent in zip(candidates, capitalised, strict=True) if agent}
        agents |= {name: name for name in set(candidates).difference(await self.unknown(candidates))}
        meant = {name: next(filter(None, map(agents.get, own)), None) for name, own in readings.items()}
        return {name: agent for name, agent in meant.items() if agent}

    async def unknown(self, names: Sequence[str]) -> list[str]:
        """A person need not have appeared: theirs is the one name that nobody else can take."""
        known = self._engine.shared(_remembered)
        if len(known) > _REMEMBERED_NAMES:
            known.clear()
        unsure = [name for name in names if name not in known and not ids.is_person(name)]
        if not unsure:
            return []
        # An agent that only acmi-mcp has met is in the list, or has a profile.
        found = await self._get(
            each(
                [
                    reads.are_members(AGENTS, unsure),
                    reads.are_members(ids.list_key("agent"), unsure).or_else([False] * len(unsure)),
                    each(reads.test("EXISTS", ids.slot_key(f"agent:{name}", "profile")) for name in unsure),
                ]
            )
        )
        missing = [name for name, *places in zip(unsure, *found, strict=True) if not any(places)]
        known.update(set(unsure).difference(missing))
        return missing

    async def refuse(self, name: str, field: str) -> NoReturn:
        samples = [
            reads.names("SRANDMEMBER", key, _NAMES_COMPARED) for key in (AGENTS, ids.list_key("agent"))
        ]
        names = sorted(
            {name for found in await self._get(each(s.or_else([]) for s in samples)) for name in found}
        )
        # In a thread, since comparing thousands of long names would hold up every other call.
        nearest = await asyncio.to_thread(difflib.get_close_matches, name, names, 3, 0.5) or names[:5]
        hint = f"the nearest known names are {', '.join(nearest)}" if nearest else "none has appeared yet"
        raise InvalidArgument(
            f"no agent is called {name!r}; {hint}. To leave mail for one that has not started yet, "
            "@mention it in the summary",
            field=field,
        )
