"""Who is calling, and what they may change."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property, lru_cache

from acmi_bus.schemas import ids
from acmi_bus.schemas.errors import Forbidden, InvalidArgument, Protected, quoted

_GUARDED = ("acmi:notion-sync:", "acmi:registry:", "acmi:agent:")
_LOOKALIKES = str.maketrans("аαеѕѵυսгрρоοһмпη", "aaesuuurppoohmnn")  # Cyrillic, Greek, Armenian
_HUMAN = re.compile(r"(agent:)*(user|human|person):")


@lru_cache(maxsize=4096)
def _reads_as_person(source: str) -> bool:
    """Whatever its letter case, spacing, accents, look-alike letters or invisible characters."""
    letters = unicodedata.normalize("NFKD", source).casefold().translate(_LOOKALIKES)
    return bool(_HUMAN.match(re.sub(r"[^a-z0-9:]", "", letters)))


@dataclass(frozen=True)
class Caller:
    agent: str | None = None
    session: str = ""  # tells one caller's delete previews from another's
    bound: bool = False  # the agent is proven, as by a token, and may act only as itself
    read_only: bool = False
    writes_registry: bool = False  # asked for with `as_operator`, which no tool calls
    project: str | None = None  # what it writes belongs to it; None sees every project
    group: str | None = None  # of a window: the base of its name
    person: str | None = None  # `user:<name>`; such a caller has no agent
    job: str | None = None  # one of several that run as this agent, each with claims of its own
    is_client: bool = False  # of an MCP server, so having no name does not make it the operator

    @cached_property
    def name(self) -> str | None:
        """The author of what it writes."""
        return self.agent or self.person

    @cached_property
    def is_nobody(self) -> bool:
        return self.is_client and self.name is None

    def job_of(self, agent: str | None) -> str | None:
        return self.job if agent == self.agent else None

    def sees(self, project: object) -> bool:
        """Whether something stored with this `project` field is in the caller's default view."""
        return self.project is None or ids.project_in(project) in (None, self.project)

    def acting_as(self, agent: str | None) -> str:
        """The agent that a call names, or else the caller's own; refused if the caller may not be it."""
        name = self.named(agent)
        if self.bound and name != self.agent:
            raise self._forbidden(f"act as {quoted(name)}", field="agent")
        return name

    def reading_as(self, member: str | None) -> str:
        """Like `acting_as`, for an inbox, which a person has too."""
        name = self.person if member is None else ids.member(member)
        if name is None or not ids.is_person(name):
            return self.acting_as(member)
        self.check_person(name, f"read the mail of {name}", "agent")
        return name

    def check_person(self, name: str | None, action: str, field: str | None = None) -> None:
        """An agent is never a person, and a token is at most its own. With no `name`, any person will do."""
        if self.agent is not None:
            raise Forbidden(f"{self.agent!r} is an agent, and only a person can {action}", field=field)
        if self.is_nobody:
            raise Forbidden(f"this client has no person's token, and only a person can {action}", field=field)
        if self.bound and name not in (None, self.person):
            raise self._forbidden(action, field)

    def named(self, agent: str | None) -> str:
        # A model in a window may well call itself by the host's name.
        if agent is not None and (name := ids.agent(agent)) != self.group:
            return name
        return self._own_agent("agent")

    def _own_agent(self, field: str) -> str:
        if self.agent is None:
            raise InvalidArgument("is required, unless ACMI_AGENT_ID is set or you have bootstrapped", field)
        return self.agent

    def source(self, source: str | None) -> str:
        if source is None or (self.group and ids.agent_of(source) == self.group):
            source = self.person or self._own_agent("source")
        elif self.bound and ids.member_of(source) != self.name:
            raise self._forbidden(f"post as {quoted(source)}", field="source")
        if self.agent and isinstance(source, str) and _reads_as_person(source):
            self.check_person(None, f"post as {quoted(source)}; quote them in the summary instead", "source")
        if source == ids.BUS_SOURCE and (self.agent or self.is_client):
            # A person's answer to the bus's question changes a work item.
            raise Forbidden(f"only the bus itself can post as {quoted(source)}", field="source")
        return source

    def vouches_for(self, source: object, speaker_type: object) -> bool:
        """False if a client with no name reports a person's words, as ACMI's do. An agent is refused."""
        speaks_as_person = isinstance(speaker_type, str) and _reads_as_person(f"{speaker_type}:")
        if self.is_nobody:
            return not (speaks_as_person or (isinstance(source, str) and _reads_as_person(source)))
        if speaks_as_person:
            self.check_person(None, f"speak as {quoted(str(speaker_type))}", "speaker_type")
        return True

    def check_writer(self) -> None:
        if self.read_only:
            raise Forbidden("this token is read-only; ask the operator for one that can write")

    def check_operator(self) -> None:
        """The operator is whoever writes with the store's own credentials, rather than with a token."""
        if self.bound or self.read_only:
            raise Forbidden("only the operator can do this, with the store's own credentials; a token cannot")

    def check_key(self, key: str, *, deleting: bool = False) -> None:
        self.check_writer()
        if not key.startswith(_GUARDED):
            return
        if key.startswith("acmi:notion-sync:"):
            raise Protected(
                f"{quoted(key)} is protected: only the Notion mirror writes acmi:notion-sync:*", field="key"
            )
        if key.startswith("acmi:registry:") and not self.writes_registry:
            raise Protected(
                f"{quoted(key)} is protected: an operator changes it with `acmi-bus registry`", field="key"
            )
        is_anothers = key.startswith("acmi:agent:") and not key.startswith(f"acmi:agent:{self.agent}:")
        # Anyone may leave an event on an agent's timeline; the rest is the agent's own.
        if self.bound and is_anothers and (deleting or ids.split_key(key)[1] != "timeline"):
            raise self._forbidden(f"change {quoted(key)}", field="key")

    def _forbidden(self, action: str, field: str | None) -> Forbidden:
        return Forbidden(f"this token belongs to {self.name!r} and cannot {action}", field=field)
