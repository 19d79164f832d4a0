"""Brings a session the memories that bear on its prompt, or on a file that it touches for the first time."""

import asyncio
import logging
import re
import time
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path

from acmi_bus.bus import BusError, files_named_in
from acmi_bus.mcp_server.window import notice
from acmi_bus.mcp_server.window.dialects import DIALECTS
from acmi_bus.mcp_server.window.hook_event import HookEvent
from acmi_bus.mcp_server.window.ledger import OUTAGE_MEMORY_S, Ledger, Session, digest
from acmi_bus.mcp_server.window.link import Reply
from acmi_bus.mcp_server.window.window import Window

logger = logging.getLogger(__name__)

type OpenSession = Callable[[HookEvent], AbstractAsyncContextManager[tuple[Ledger, Session]]]

_PATIENCE_S = 2  # the first search loads the index; a later answer comes with the next hook
_PROMPT_CHARACTERS = 2_000
_FILES, _SEARCHES, _REMEMBERED = 20, 8, 500
# A prompt that only keeps the agent going, whose subject is an earlier one's ("fix it"), or that is our own.
_NO_SUBJECT = re.compile(
    r"(?:\W*\b(?:[a-z]+ (?:it|this|that|them)|yes|no|ok|okay|sure|please|thanks|thank you|go|on|ahead"
    r"|continue|proceed|do|it|that|next|done|good|great|stop|try|again|and|now)\b)*+\W*\Z|.{0,500}?\[acmi-bus\]",
    re.IGNORECASE | re.DOTALL,
)


class UnaskedRecall:
    def __init__(self, window: Window, open_session: OpenSession) -> None:
        self._window = window
        self._open_session = open_session
        self._searches: dict[asyncio.Task[Reply], str] = {}  # each with its session
        self._skips_wait_until_s = 0.0  # set when a search has been slow

    async def search(self, event: HookEvent) -> None:
        """Call it before anything is marked as shown, since the host may end a hook that waits."""
        prompt, paths = event.text("prompt")[:_PROMPT_CHARACTERS], self._paths(event)
        prompt = "" if _NO_SUBJECT.match(prompt) else prompt
        if not self._window.launch.recalls_unasked or not (prompt or paths):
            return
        async with self._open_session(event) as (ledger, session):
            paths = [path for path in paths if digest(path) not in session.touched]
            session.touched = [*session.touched, *map(digest, paths)][-_REMEMBERED:]
        if prompt or paths:
            # Searches pile up if their session has ended, or if the bus hangs.
            for oldest in list(self._searches)[:-_SEARCHES]:
                oldest.cancel()
                del self._searches[oldest]
            search = asyncio.create_task(self._search(prompt, paths, session.reminded))
            self._searches[search] = event.session
            if not ledger.has_failed_lately and time.monotonic() >= self._skips_wait_until_s:
                await asyncio.wait([search], timeout=_PATIENCE_S)
                if not search.done():
                    self._skips_wait_until_s = time.monotonic() + OUTAGE_MEMORY_S

    async def text(self, event: HookEvent, beside: str) -> str:
        """What to add to the rest of a hook's answer. With no room beside that, it waits for the next."""
        has_room = notice.ROOM - DIALECTS[event.host].length(beside) > notice.MEMORIES_BYTES
        ended = [search for search, name in self._searches.items() if search.done() and name == event.session]
        return await self._shown(event, ended) if ended and has_room else ""

    def close(self) -> None:
        for search in self._searches:
            search.cancel()

    def _paths(self, event: HookEvent) -> list[str]:
        """From the repository's root: the files that a tool was given, or that its command names."""
        given = event.fields.get("tool_input")
        if not given or not (own := self._window.launch.repository):
            return []
        command = str(given.get("command") or "")[:_PROMPT_CHARACTERS] if isinstance(given, dict) else ""
        named = (Path(event.text("cwd"), word) for word in files_named_in(command))
        try:
            files = [file.resolve() for file in [*event.named_files(), *named] if file.is_file()]
        except ValueError:  # no file has such a name
            return []
        inside = (file.relative_to(own.root).as_posix() for file in files if file.is_relative_to(own.root))
        return list(dict.fromkeys(inside))[:_FILES]

    async def _search(self, prompt: str, paths: list[str], shown: list[str]) -> Reply:
        window = self._window
        try:
            await window.ready()
            reply = await window.ask("window_recall", prompt=prompt, paths=paths, shown=shown)
        except BusError as error:
            logger.info("could not recall: %s", error)
            return {"items": [], "passed_over": []}
        self._skips_wait_until_s = 0.0
        await window.mark_missing_files(reply["items"])
        return reply

    async def _shown(self, event: HookEvent, ended: list[asyncio.Task[Reply]]) -> str:
        for search in ended:
            del self._searches[search]
        replies = [search.result() for search in reversed(ended)]
        found = {item["id"]: item for reply in replies for item in reply["items"]}
        passed_over = [memory_id for reply in replies for memory_id in reply["passed_over"]]
        if not (found or passed_over):
            return ""
        async with self._open_session(event) as (_, session):  # another hook may have shown some meanwhile
            due = [item for item in found.values() if item["id"] not in session.reminded][: notice.MEMORIES]
            known = dict.fromkeys([*session.reminded, *passed_over, *(item["id"] for item in due)])
            session.reminded = list(known)[-_REMEMBERED:]
        return notice.memories(due) if due else ""
