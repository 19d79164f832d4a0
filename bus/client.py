"""The public SDK."""

from __future__ import annotations

import getpass
import pkgutil
import secrets
import tempfile
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

import anyio.to_thread

from acmi_bus.bus.coordination.people import People
from acmi_bus.bus.coordination.projects import Projects
from acmi_bus.bus.coordination.runs.runs import Runs
from acmi_bus.bus.coordination.windows import Windows
from acmi_bus.bus.coordination.work.claims import Claims
from acmi_bus.bus.coordination.work.work import Work
from acmi_bus.bus.core import Engine, Handle, Part, WriteOptions
from acmi_bus.bus.core.caller import Caller
from acmi_bus.bus.mail.inbox import Inbox
from acmi_bus.bus.mail.subscriptions import Subscriptions
from acmi_bus.bus.memory.memories import Memories
from acmi_bus.bus.overview.digest import Digests
from acmi_bus.bus.overview.fleet import Fleet
from acmi_bus.bus.overview.history import History
from acmi_bus.bus.overview.log_reader import LogReader
from acmi_bus.bus.overview.measures import Measures
from acmi_bus.bus.overview.search import Found, Search, SearchOptions
from acmi_bus.bus.overview.sessions import Sessions
from acmi_bus.bus.redis.embedded import EmbeddedServer
from acmi_bus.bus.redis.settings import Settings
from acmi_bus.bus.registry import REGISTRY
from acmi_bus.bus.state.chains import Chains
from acmi_bus.bus.state.documents import Profiles, Rollups, Signals
from acmi_bus.bus.state.entities import Entities
from acmi_bus.bus.state.keyspace import Keyspace
from acmi_bus.bus.state.registry_entries import RegistryEntries
from acmi_bus.bus.state.timelines import Timelines
from acmi_bus.schemas import ids
from acmi_bus.schemas.errors import InvalidArgument, NotFound, quoted

if TYPE_CHECKING:
    from acmi_bus.bus.access.tokens import Tokens
    from acmi_bus.bus.access.verifier import Verifier
    from acmi_bus.bus.consumers.consumers import Consumers
    from acmi_bus.bus.consumers.notifiers import Notifiers
    from acmi_bus.bus.consumers.webhooks import Webhooks
    from acmi_bus.bus.custody.bridge.bridge import Bridge
    from acmi_bus.bus.custody.custody import Custody
    from acmi_bus.bus.custody.retention import Retention


class _LazyPart(Part[Any]):
    """Its module is imported on first use, so that a process which never needs it starts sooner."""

    def __init__(self, path: str) -> None:
        self._path = path

    @cached_property
    def build(self) -> Any:  # type: ignore[override]
        return pkgutil.resolve_name(self._path)

    @property
    def __doc__(self) -> Any:  # type: ignore[override]
        return self.build.__doc__


def _login() -> str:
    try:
        return getpass.getuser()
    except OSError:  # as in a container that runs under a bare number
        raise InvalidArgument("this process has no login name; set LOGNAME to yours") from None


class Bus:
    """One caller's handle on one tenant. Use it as `async with Bus.connect() as bus`."""

    profile = Part(Profiles)
    signals = Part(Signals)
    timeline = Part(Timelines)
    entities = Part(Entities)
    keys = Part(Keyspace)
    registry = Part(RegistryEntries)
    chains = Part(Chains)
    work = Part(Work)
    sessions = Part(Sessions)
    rollups = Part(Rollups)
    subscriptions = Part(Subscriptions)
    claims = Part(Claims)
    projects = Part(Projects)
    windows = Part(Windows)
    runs = Part(Runs)
    fleet = Part(Fleet)
    people = Part(People)
    digest = Part(Digests)
    history = Part(History)
    memory = Part(Memories)
    log = Part(LogReader)
    consumers = cast("Part[Consumers]", _LazyPart("acmi_bus.bus.consumers.consumers:Consumers"))
    webhooks = cast("Part[Webhooks]", _LazyPart("acmi_bus.bus.consumers.webhooks:Webhooks"))
    notifiers = cast("Part[Notifiers]", _LazyPart("acmi_bus.bus.consumers.notifiers:Notifiers"))
    tokens = cast("Part[Tokens]", _LazyPart("acmi_bus.bus.access.tokens:Tokens"))
    verifier = cast("Part[Verifier]", _LazyPart("acmi_bus.bus.access.verifier:Verifier"))
    measures = Part(Measures)
    custody = cast("Part[Custody]", _LazyPart("acmi_bus.bus.custody.custody:Custody"))
    retention = cast("Part[Retention]", _LazyPart("acmi_bus.bus.custody.retention:Retention"))
    bridge = cast("Part[Bridge]", _LazyPart("acmi_bus.bus.custody.bridge.bridge:Bridge"))
    _search = Part(Search)

    def __init__(self, handle: Handle, *, is_owner: bool) -> None:
        """Use `connect` or `temporary`."""
        self._handle = handle
        self._is_owner = is_owner
        self.caller = handle.caller
        self.settings = handle.engine.settings

    @classmethod
    def connect(
        cls,
        url: str | None = None,
        *,
        tenant: str | None = None,
        agent: str | None = None,
        project: str | None = None,
        settings: Settings | None = None,
    ) -> Self:
        """Settings come from the environment, unless given. Redis is reached on first use."""
        base = settings or Settings.from_env()
        chosen = replace(
            base, redis_url=url or base.redis_url, tenant=tenant or base.tenant, agent=agent or base.agent
        )
        project = project or chosen.project
        job = chosen.job if chosen.agent == base.agent else None
        caller = Caller(chosen.agent, secrets.token_hex(8), project=project and ids.project(project), job=job)
        return cls(Handle(Engine(chosen, REGISTRY), caller), is_owner=True)

    @classmethod
    @asynccontextmanager
    async def temporary(cls, *, agent: str | None = None) -> AsyncIterator[Self]:
        """An empty bus on a Redis of its own, for tests. It ignores the environment and leaves nothing."""
        with tempfile.TemporaryDirectory(prefix="acmi-bus-") as home:
            settings = Settings(home=Path(home), agent=agent, durable=False)
            try:
                async with cls.connect(settings=settings) as bus:
                    await bus.log.head()  # started now, so that other processes given this home share it
                    yield bus
            finally:
                with anyio.CancelScope(shield=True):
                    await anyio.to_thread.run_sync(EmbeddedServer(settings.home).stop)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Closes the connections, unless this handle only borrows them, as one from `as_agent` does."""
        if self._is_owner:
            await self._handle.engine.close()

    def as_caller(self, caller: Caller) -> Bus:
        """Another handle on the same connections."""
        return Bus(Handle(self._handle.engine, caller), is_owner=False)

    def as_agent(self, agent: str) -> Bus:
        """A handle whose writes have this author, and whose calls default to this agent."""
        name = self.caller.acting_as(ids.agent(agent))
        return self.as_caller(
            replace(self.caller, agent=name, group=None, person=None, job=self.caller.job_of(name))
        )

    def as_person(self, name: str | None = None) -> Bus:
        """A handle that acts as `user:<name>`, by default this process's login. An agent's handle cannot."""
        person = ids.person(name or self.caller.person or _login(), "name")
        self.caller.check_person(person, f"act as {person}")
        return self.as_caller(replace(self.caller, person=person))

    async def as_window(self, name: str) -> Bus:
        """A handle that acts as this window, in its project. A token may be only its own agent's windows."""
        if (window := await self.windows.find(name)) is None:
            raise NotFound(f"no window has been called {quoted(name)}", field="name")
        self.caller.acting_as(window.group)
        caller = replace(
            self.caller, agent=name, group=window.group, project=window.project, person=None, job=None
        )
        return self.as_caller(caller)

    def in_project(self, project: str | None) -> Bus:
        """A handle whose writes belong to this project, and which sees only it and what has no project.

        With "*" it has no project, and sees all. With None it is this handle.
        """
        return self if project is None else self.as_caller(replace(self.caller, project=ids.project(project)))

    def as_operator(self) -> Bus:
        """A handle that may also write `acmi:registry:*`."""
        self.caller.check_operator()
        return self.as_caller(replace(self.caller, writes_registry=True))

    def inbox(self, agent: str | None = None) -> Inbox:
        """An agent's or a person's mail; by default this handle's own."""
        return Inbox(self._handle, agent)

    async def search(
        self, words: str, *, project: str | None = None, **options: Unpack[SearchOptions]
    ) -> Found:
        """Agents, work, threads and claims that hold every word; then memories and posts, newest first.

        A call does a bounded amount of work, so follow `next_cursor` even after an empty page.
        """
        return await self.in_project(project)._search.find(words, **options)  # noqa: SLF001

    def now_ms(self) -> int:
        """Redis's clock, which is the one that times and expiries go by."""
        return self._handle.engine.views.now_ms()

    async def batch(self, *calls: Coroutine[Any, Any, Any], **options: Unpack[WriteOptions]) -> list[Any]:
        """Store all of these writes or none, and return their results. Pass the calls unawaited."""
        return await self._handle.writer.batch(calls, options)
