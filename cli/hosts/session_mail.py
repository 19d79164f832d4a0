"""Brings an agent its mail at each moment of a session, once, and acknowledges none of it."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from acmi_bus.bus import Settings
from acmi_bus.cli.hosts import notice
from acmi_bus.cli.hosts.catalog import IDLE_S
from acmi_bus.cli.hosts.ledger import Ledger, Session, digest, open_ledger
from acmi_bus.cli.hosts.link import Link, Reply, position
from acmi_bus.schemas import limits
from acmi_bus.schemas.errors import BusError

if TYPE_CHECKING:
    from acmi_bus.bus.overview.glance import Glance

logger = logging.getLogger(__name__)

_PAGE, _PAGE_AT_START = 10, 5
_PAGE_BYTES = 100_000
_BRIEFING_BYTES = 4_500
_DEADLINE_S = 10  # hosts are told to wait 15
# A bus that is down must not slow every tool call, so for a minute after a failure it gets little time.
_IMPATIENT_S, _IMPATIENCE_LASTS_S = 0.25, 60
_RETRY_S = 5
_LONGEST_GAP_S = 60


class SessionMail:
    """Each public method returns the text for the model, or "" when there is nothing to say."""

    def __init__(self, link: Link, settings: Settings, session_id: str) -> None:
        self._link = link
        self._home = settings.home
        self._patient_s = settings.timeout_s
        self._session_id = digest(session_id)

    async def start(self) -> str:
        async with self._visit(patient=True) as (ledger, session, _):
            reply = await self._link.call("acmi_bootstrap", timelineLimit=5, max_bytes=_BRIEFING_BYTES)
            text = notice.briefing(reply, notice.MAX_CHARACTERS * 6 // 10)
            room = notice.MAX_CHARACTERS - notice.length(text)
            mail = await self._new_mail(ledger, session, _PAGE_AT_START, room)
            return f"{text}\n\n{mail}".strip()

    async def busy(self, *, shows_mail: bool, just_claimed: bool) -> str:
        async with self._visit() as (ledger, session, glance):
            if just_claimed:  # the new claim may be shorter than the others
                ledger.renew_at = 0
            await self._renew_claims(ledger, glance)
            if not shows_mail:
                return ""
            session.waiter = ""
            if glance and not glance.may_have_mail(position(session.shown)):
                return ""
            if not (text := await self._new_mail(ledger, session, _PAGE, notice.MAX_CHARACTERS)) and glance:
                # It was not for us; do not look again.
                session.shown = max(session.shown, str(glance.newest), key=position)
            return text

    async def stop(self) -> str:
        async with self._visit() as (ledger, session, glance):
            await self._renew_claims(ledger, glance)
            if glance and not glance.may_have_mail(position(session.direct_cursor), direct_only=True):
                return ""
            return await self._interruption(ledger, session)

    async def idle(self, host_is_gone: Callable[[], bool]) -> str:
        """Wait for direct mail, until the session is busy again or has a newer waiter."""
        name = secrets.token_hex(8)
        async with asyncio.timeout(_DEADLINE_S), open_ledger(self._home, self._link.identity) as ledger:
            ledger.session(self._session_id).waiter = name
        deadline_s, after = time.monotonic() + IDLE_S, "0"
        while time.monotonic() < deadline_s and not host_is_gone():
            try:
                async with self._visit(patient=True) as (ledger, session, _):
                    if session.waiter != name:
                        break
                    if text := await self._interruption(ledger, session):
                        return text
                waiting = Session(shown_direct=max(session.direct_cursor, after, key=position))
                page = await self._page(waiting, _PAGE, direct_only=True, wait=limits.WAIT_SECONDS)
                after = page.get("next_cursor", waiting.direct_cursor)
            except Exception as error:
                logger.info("waiting for mail failed: %r", error)
                await asyncio.sleep(_RETRY_S)
        return ""

    @asynccontextmanager
    async def _visit(
        self, *, patient: bool = False
    ) -> AsyncIterator[tuple[Ledger, Session, "Glance | None"]]:
        async with asyncio.timeout(_DEADLINE_S), open_ledger(self._home, self._link.identity) as ledger:
            session = ledger.session(self._session_id)
            impatient = not patient and 0 <= time.time() - ledger.failed_at < _IMPATIENCE_LASTS_S
            try:
                timeout_s = _IMPATIENT_S if impatient else self._patient_s
                glance = await self._link.glance(session.direct_cursor, timeout_s)
                if glance and not glance.holds_cursor:
                    session.start_over()
                yield ledger, session, glance
            except BaseException:
                if not impatient:
                    ledger.failed_at = time.time()
                raise
            ledger.failed_at = 0

    async def _new_mail(self, ledger: Ledger, session: Session, limit: int, room: int) -> str:
        while (everything := await self._page(session, limit))["messages"]:
            pages, messages = [everything], everything["messages"]
            more = everything["unread"] > len(messages)
            if more or position(session.shown_direct) > position(session.shown):
                # Read second and with the same limits, this page has all the new direct mail of the first.
                direct = await self._page(session, limit, direct_only=True)
                pages.append(direct)
                messages = direct["messages"] + [message for message in messages if not message.get("direct")]
                session.shown_direct = direct.get("next_cursor", session.shown_direct)
            session.shown = everything["next_cursor"]
            if messages:
                ledger.told += [_digest(message) for message in messages if message.get("direct")]
                tokens = [page["ack_token"] for page in pages if page["messages"]]
                return notice.mail(messages, tokens, more=more, room=room)
        return ""

    async def _interruption(self, ledger: Ledger, session: Session) -> str:
        """Only for direct mail that none of the agent's sessions has seen, or two would both act on it."""
        while True:
            page = await self._page(session, _PAGE, direct_only=True)
            messages = page["messages"]
            untold = [name for name in map(_digest, messages) if name not in ledger.told]
            if not untold and len(messages) < _PAGE:
                return ""
            session.shown_direct = page["next_cursor"]
            if untold:
                ledger.told += untold
                more = len(messages) == _PAGE
                return notice.mail(messages, [page["ack_token"]], more=more, room=notice.MAX_CHARACTERS)

    async def _page(self, session: Session, limit: int, *, direct_only: bool = False, wait: int = 0) -> Reply:
        """The mail after what the session was shown, or all of it if the log no longer holds that."""
        cursor = session.direct_cursor if direct_only else session.shown
        options = {"limit": limit, "max_bytes": _PAGE_BYTES, "directOnly": direct_only, "wait": wait}
        page = await self._link.call("acmi_inbox", cursor=cursor, **options)
        if page["messages"] and position(page["next_cursor"]) <= position(cursor):
            session.start_over()
        return page

    async def _renew_claims(self, ledger: Ledger, glance: "Glance | None") -> None:
        if glance:
            due = any(0 < claim.left_s < claim.ttl_s - _renewal_gap_s(claim.ttl_s) for claim in glance.claims)
        else:  # asking a server costs little, and appends nothing while there are no claims
            due = not 0 < ledger.renew_at - time.time() <= _LONGEST_GAP_S
        if not due:
            return
        try:
            claims = (await self._link.call("acmi_claim", action="renew"))["claims"]
            gap_s = min(
                (_renewal_gap_s(claim["expires_at"] / 1000 - time.time()) for claim in claims), default=0
            )
        except BusError as error:  # such as a read-only token, which can still be told of its mail
            logger.info("could not renew claims: %s", error)
            gap_s = _LONGEST_GAP_S
        ledger.renew_at = time.time() + gap_s if gap_s else 0


def _renewal_gap_s(ttl_s: float) -> float:
    """Each renewal is an event, so they are spaced; but a long tool call needs most of the term left."""
    return min(ttl_s / 10, _LONGEST_GAP_S)


def _digest(message: Reply) -> str:
    return digest(
        repr([message.get(name) for name in ("source_key", "ts", "source", "correlationId", "summary")])
    )
