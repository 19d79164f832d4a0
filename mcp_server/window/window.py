"""One window, for as long as it is open: its name, its claims' renewal, and whether it has news."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from acmi_bus.bus import BusError, Conflict, Forbidden, outlast_outages, renewing
from acmi_bus.mcp_server.window import naming
from acmi_bus.mcp_server.window.link import Link, Reply, Who, ask, project_name
from acmi_bus.mcp_server.window.missing_files import checkout_of
from acmi_bus.mcp_server.window.repository import Repository
from acmi_bus.schemas import limits
from acmi_bus.schemas.coordination import WINDOW_KEEP_S, WINDOW_LEASE_S

logger = logging.getLogger(__name__)

_BUSY_S = 3_600  # a turn that the user interrupts ends with no hook, so it counts as over after this long
_LOOK_FOR_CLAIMS_S = 60  # for those taken in its name by another process
_ON = ("", "on", "1", "true", "yes")  # a misspelt "off" must not store a conversation


def is_on(setting: str) -> bool:
    return os.environ.get(setting, "").strip().lower() in _ON


@dataclass(frozen=True)
class Launch:
    """How the host started us."""

    home: Path
    host: str | None = None  # None: a config that names no host, and so has neither windows nor a project
    group: str | None = None  # None: the agent of the token
    is_leased: bool = False  # False: it takes no window name, and acts as the link's own agent
    repository: Repository | None = None
    project: str | None = None  # ACMI_PROJECT
    keeps_last_words: bool = False
    recalls_unasked: bool = field(default_factory=partial(is_on, "ACMI_UNASKED_RECALL"))
    is_brief: bool = False  # ACMI_REPLIES


class Window:
    def __init__(self, link: Link, launch: Launch, session: str | None) -> None:
        self.launch = launch
        self.link = link
        self.session = session
        self.who = Who()
        self.lease = ""
        self.news = 0  # goes up whenever mail arrives, or may have
        self.direct_news = 0
        self.last_message = ""
        self._summary = ""
        self._rollup_counts_after = 0
        self.has_ended = False  # for good, unlike a window that closes to change its name
        self._is_open = False
        self._is_busy = False
        self._kept_at_s = self._active_at_s = 0.0
        self._projects: dict[Repository, str] = {}
        self._mail_came, self._active, self._claimed = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._tasks: dict[str, asyncio.Task[None]] = {}

    async def ask(self, tool: str, **arguments: Any) -> Reply:
        return await ask(self.link, self.who, tool, **arguments)

    async def ready(self) -> Who:
        """Open it if need be. After the machine has slept, make sure that the name is still ours."""
        if not self._is_open or (self.lease and time.time() - self._kept_at_s > WINDOW_LEASE_S * 0.8):
            await asyncio.shield(self.open_soon())
        return self.who

    def open_soon(self) -> asyncio.Task[None]:
        return self._in_background("opening", self._open)

    async def _open(self) -> None:
        if self.has_ended:
            raise Conflict("this window has closed")
        if self._is_open and await self._keep():
            return
        launch, own = self.launch, self.launch.repository
        who = Who(project=await self.project_of(own, register=True) if own else launch.project)
        with suppress(Forbidden):  # a read-only token leases no name, and looks on as its own agent
            if launch.host:
                opened = await ask(
                    self.link,
                    who,
                    "window_open",
                    group=launch.group,
                    session=self.session,
                    leased=launch.is_leased,
                )
                who = who._replace(window=opened.get("name"))
                self.lease, self._rollup_counts_after = opened.get("lease", ""), opened["position"]
        self.who, self._is_open, self._kept_at_s = who, True, time.time()
        if self._tasks.get("watching"):  # under a name that is no longer ours
            self._stop("watching")
            self.watch_mail()
        self._note_mail(is_direct=True)
        if self.lease:
            self._in_background("keeping", self._keep_name)

    async def project_of(self, repository: Repository, *, register: bool = False) -> str:
        if self.launch.project:
            return self.launch.project
        if repository not in self._projects:
            name = partial(project_name, self.link, self.who)
            self._projects[repository] = await naming.project_of(repository, name, register=register)
        return self._projects[repository]

    async def mark_missing_files(self, memories: list[Reply]) -> None:
        if memories and (own := self.launch.repository):
            await asyncio.to_thread(checkout_of(own.root).mark, memories, self.who.project)

    async def _keep(self) -> bool:
        self._is_open = bool((await self.ask("window_keep", lease=self.lease))["kept"])
        self._kept_at_s = time.time()
        return self._is_open

    async def _keep_name(self) -> None:
        async def keep() -> bool:
            await asyncio.shield(self.open_soon())
            return True

        async with renewing("the window's name", keep, WINDOW_KEEP_S):
            await asyncio.Future()

    async def adopt_session(self, session: str, *, may_rename: bool) -> None:
        """A host may say only now which session this is. If it is a resumed one, it wants its old name."""
        self.session, self._summary = session, ""
        if not self.lease:
            return
        kept = await self.ask("window_keep", lease=self.lease, session=session, moving=may_rename)
        if kept.get("former"):
            await self.close()
            await self.ready()

    def note_activity(self, *, is_busy: bool | None = None) -> None:
        """Claims are renewed while the agent works, and lapse once it has been idle for their time."""
        self._active_at_s = time.monotonic()
        if is_busy is not None:
            self._is_busy = is_busy
        self._active.set()
        if self._is_open:
            self._in_background("renewing", self._renew_claims)

    def note_claim(self) -> None:
        self._claimed.set()  # it may be shorter than the others

    @property
    def is_busy(self) -> bool:
        return self._is_busy and time.monotonic() - self._active_at_s < _BUSY_S

    async def _renew_claims(self) -> None:
        with suppress(Forbidden):
            while self.is_busy or await self._active.wait():
                self._active.clear()
                self._claimed.clear()
                due_in_s = (await outlast_outages("renewal", lambda: self.ask("window_renew")))["due_in_s"]
                with suppress(TimeoutError):
                    await asyncio.wait_for(
                        self._claimed.wait(), min(due_in_s or math.inf, _LOOK_FOR_CLAIMS_S)
                    )

    def watch_mail(self) -> None:
        self._in_background("watching", self._watch)

    async def _watch(self) -> None:
        """So that a hook can tell that there is no news without asking."""
        cursor = None
        while True:
            wait = partial(self.ask, "window_watch", cursor=cursor, wait=limits.WAIT_SECONDS)
            try:
                page = await outlast_outages("the watch for mail", wait)
            except BusError:
                self.news += 1  # so the next hook asks for itself, and starts the watch again
                raise
            if page:
                cursor = page["cursor"]
                self._note_mail(is_direct=page.get("direct", False))

    def _note_mail(self, *, is_direct: bool) -> None:
        self.news += 1
        self.direct_news += is_direct
        self._mail_came.set()
        self._mail_came = asyncio.Event()

    async def until_direct_news(self, after: int) -> None:
        while self.direct_news == after:
            await self._mail_came.wait()

    async def leave_last_words(self, summary: str = "") -> None:
        self._summary = summary or self._summary
        if self.launch.keeps_last_words and (self._summary or self.last_message):
            words = {"summary": self._summary, "last_message": self.last_message}
            left = await self.ask("window_last_words", **words, since=self._rollup_counts_after)
            self._rollup_counts_after, self.last_message = left["position"], ""

    async def close(self, *, is_exit: bool = False) -> None:
        """Hosts allow half a second for this."""
        if opening := self._tasks.get("opening"):
            await asyncio.wait([opening])
        self._stop(*self._tasks)
        was_open, self._is_open = self._is_open, False
        closing: list[Awaitable[object]] = []
        if was_open and self.last_message:
            closing.append(self.leave_last_words())
        if was_open and self.lease:
            closing.append(self.ask("window_close", lease=self.lease))
        for outcome in await asyncio.gather(*closing, return_exceptions=True):
            if isinstance(outcome, Exception):
                logger.info("could not close the window: %s", outcome)
        if was_open and not self.lease and is_exit:  # last, or its last words would show it as alive
            with suppress(BusError):
                await self.ask("window_exit")

    def _in_background(self, name: str, work: Callable[[], Coroutine[Any, Any, None]]) -> asyncio.Task[None]:
        if name not in self._tasks or self._tasks[name].done():
            self._tasks[name] = asyncio.create_task(work(), name=name)
            self._tasks[name].add_done_callback(_log_failure)
        return self._tasks[name]

    def _stop(self, *names: str) -> None:
        for name in names:
            if task := self._tasks.pop(name, None):
                task.cancel()


def _log_failure(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        level = logging.INFO if isinstance(error, BusError) else logging.ERROR
        logger.log(level, "a window's %s failed: %r", task.get_name(), error)
