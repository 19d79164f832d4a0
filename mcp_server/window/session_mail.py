"""Shows one session its mail, each message once, and acknowledges none of it."""

from acmi_bus.mcp_server.window import notice
from acmi_bus.mcp_server.window.ledger import Ledger, Session, digest, position
from acmi_bus.mcp_server.window.link import Reply
from acmi_bus.mcp_server.window.window import Window
from acmi_bus.schemas.coordination import EDIT_OVERLAP

_PAGE, _PAGE_AT_START = 10, 5
_PAGE_BYTES = 100_000
_BRIEFING_BYTES = 5_000
_NOT_URGENT = (EDIT_OVERLAP, "claim-lapsed")  # they matter only once the agent works again


class SessionMail:
    """Each public method returns the text for the model, or "" when there is nothing to say."""

    def __init__(self, window: Window, ledger: Ledger, session: Session, length: notice.Length) -> None:
        self._window = window
        self._ledger = ledger
        self._session = session
        self._length = length
        self.has_more = False

    async def briefing(self, *, with_last_words: bool) -> str:
        """For a session that knows nothing: a new one, or one whose context has been compacted."""
        reply = await self._window.ask("acmi_bootstrap", timelineLimit=5, max_bytes=_BRIEFING_BYTES)
        if not with_last_words:
            reply.pop("last_words", None)
        memories = [memory for memory in reply.get("memories") or () if "id" in memory]
        await self._window.mark_missing_files(memories)
        text = notice.briefing(reply, notice.ROOM * 6 // 10, self._length)
        self._session.start_over()
        self._session.touched = []
        self._session.reminded = [memory["id"] for memory in memories if memory["id"] in text]
        mail = await self.news(_PAGE_AT_START, notice.ROOM - self._length(text))
        self._session.briefed_as = self._window.lease
        return f"{text}\n\n{mail}".strip()

    async def news(self, limit: int = _PAGE, room: int = notice.ROOM) -> str:
        session = self._session
        while (everything := await self._page(limit))["messages"]:
            pages, messages = [everything], everything["messages"]
            self.has_more = everything["unread"] > len(messages)
            if self.has_more or position(session.shown_direct) > position(session.shown):
                # Read second and with the same limits, this page has all the new direct mail of the first.
                direct = await self._page(limit, direct_only=True)
                pages.append(direct)
                messages = direct["messages"] + [message for message in messages if not message.get("direct")]
                session.shown_direct = direct.get("next_cursor", session.shown_direct)
            session.shown = everything["next_cursor"]
            if messages:
                self._ledger.told += [_digest(message) for message in messages if message.get("direct")]
                tokens = [page["ack_token"] for page in pages if page["messages"]]
                return notice.mail(messages, tokens, more=self.has_more, room=room, length=self._length)
        return ""

    async def interruption(self, *, shows: bool = True) -> str:
        """Only for direct mail that none of the agent's sessions has seen, or two would both act on it.

        Unless it `shows`, the session is left to be shown that mail by its next hook.
        """
        cursor = self._session.direct_cursor
        while messages := (page := await self._page(_PAGE, direct_only=True, cursor=cursor))["messages"]:
            urgent = [_digest(message) for message in messages if message.get("kind") not in _NOT_URGENT]
            if untold := [name for name in urgent if name not in self._ledger.told]:
                self._ledger.told += untold
                if cursor != self._session.direct_cursor:  # the token would confirm the pages passed over
                    page = await self._page(_PAGE, direct_only=True)
                if shows:
                    self._session.shown_direct = page["next_cursor"]
                more = page["unread"] > len(page["messages"])
                return notice.mail(
                    page["messages"], [page["ack_token"]], more=more, room=notice.ROOM, length=self._length
                )
            cursor = page["next_cursor"] if len(messages) == _PAGE else ""
            if not cursor:
                break
        return ""

    async def _page(self, limit: int, *, direct_only: bool = False, cursor: str = "") -> Reply:
        """The mail after what the session was shown, or all of it if the log no longer holds that."""
        cursor = cursor or (self._session.direct_cursor if direct_only else self._session.shown)
        options = {"limit": limit, "max_bytes": _PAGE_BYTES, "directOnly": direct_only}
        page = await self._window.ask("acmi_inbox", cursor=cursor, **options)
        if page["messages"] and position(page["next_cursor"]) <= position(cursor):
            self._session.start_over()
        return page


def _digest(message: Reply) -> str:
    return digest(
        repr([message.get(name) for name in ("source_key", "ts", "source", "correlationId", "summary")])
    )
