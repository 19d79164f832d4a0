"""Decides who a request is from, and ends it if that stops being true."""

import asyncio
import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any
from urllib.parse import unquote_to_bytes

import anyio

from acmi_bus.bus import Bus, BusError, Caller, Tenants
from acmi_bus.bus.access.grants import prefix_of
from acmi_bus.bus.access.verifier import Kind
from acmi_bus.mcp_server.http.addresses import Addresses
from acmi_bus.mcp_server.http.browser_sessions import KEY_HEADER, BrowserSessions
from acmi_bus.mcp_server.http.exchange import HttpExchange, Refusal
from acmi_bus.schemas import ids

logger = logging.getLogger(__name__)

_RECHECK_S = 1.0
_REMEMBERED_CALLERS = 2_048
_PROXY_HEADERS = frozenset({"forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip"})
_AGENT_HEADERS = frozenset({"x-acmi-agent", "x-acmi-window"})
_BAD_HOST = "Host: not a name of this server; behind a proxy, set --public-url"
_BAD_ORIGIN = "Origin: another site may not call this server; see --allow-origin"
_NO_TOKEN = "send a token as `Authorization: Bearer <token>`; `acmi-bus token create` makes one"
_BAD_TOKEN = "this token is unknown, expired or revoked; ask the operator for a new one"
_ENDED_SESSION = "your session has ended; sign in again"
_NOT_OWN_ORIGIN = "Origin: only this server's own pages may send this"
_NO_PERSON = "only a person can act here; sign in with a token from `acmi-bus token create --human`"
_READ_ONLY = "this token is read-only; ask the operator for one that can write"
NOT_FOR_AGENTS = (
    "that is a person's token, and an application must not pass as a person; "
    "give it an agent's token from `acmi-bus token create --agent NAME`"
)
_NO_KEY = f"{KEY_HEADER}: is not the key that this session began with; sign out, then sign in again"


class Gate:
    def __init__(self, home: Bus, tenants: Tenants, addresses: Addresses) -> None:
        self.verifier = home.verifier
        self.addresses = addresses
        self.sessions = BrowserSessions(self.verifier.grants, addresses)
        self._home = home
        self._local_person = _local_person(home)
        self._tenants = tenants
        # A handle builds its capabilities and rules on first use, which is too slow to do for every request.
        self._handle = lru_cache(_REMEMBERED_CALLERS)(_handle)

    def check_host(self, exchange: HttpExchange) -> None:
        if not self.addresses.allows_host(exchange.host):
            raise Refusal(421, "forbidden", _BAD_HOST)

    def check_origin(self, exchange: HttpExchange, *, own_only: bool) -> None:
        if (origin := exchange.headers.get("origin")) is None:
            return
        if not self.addresses.allows_origin(origin, exchange.host):
            raise Refusal(403, "forbidden", _BAD_ORIGIN)
        if own_only and not self.addresses.is_own_origin(origin, exchange.host):
            raise Refusal(403, "forbidden", _NOT_OWN_ORIGIN)

    async def is_open_to(self, exchange: HttpExchange) -> bool:
        """A request that a proxy passed on is not from this machine, though its connection is."""
        return (
            self.addresses.is_private
            and _PROXY_HEADERS.isdisjoint(exchange.headers)
            and not await self.verifier.has_had_tokens()
        )

    async def identify(self, exchange: HttpExchange, *, for_page: bool) -> None:
        """Gives the exchange its bus. A cookie is good only for pages, and an OAuth grant only for MCP."""
        exchange.credential = self._credential(exchange, for_page)
        if exchange.credential is not None:
            exchange.token = await self.verifier.verify(*exchange.credential)
        is_agent = not _AGENT_HEADERS.isdisjoint(exchange.headers)
        if token := exchange.token:
            if token.human and is_agent:
                raise Refusal(403, "forbidden", NOT_FOR_AGENTS)
            bus, caller = self._tenants.bus(token.tenant), token.caller()
        else:
            # A cookie can be left over from another store that was once served at this address.
            if (exchange.credential and not exchange.has_session) or not await self.is_open_to(exchange):
                raise self._challenge(exchange)
            exchange.credential = None
            agent = _header(exchange, "X-Acmi-Agent", ids.agent)
            person = self._local_person if for_page and not is_agent else None
            bus, caller = self._home, Caller(agent, exchange.headers.get("mcp-session-id", ""), person=person)
        exchange.may_write = caller.person is not None and not caller.read_only
        exchange.bus = self._handle(bus, caller, read_only=caller.read_only or for_page, is_client=True)
        if window := _header(exchange, "X-Acmi-Window", ids.agent):
            exchange.bus = self._handle(bus, (await exchange.bus.as_window(window)).caller)
        if project := _header(exchange, "X-Acmi-Project", ids.label):
            exchange.bus = self._handle(bus, exchange.bus.caller, project=ids.project(project))

    async def allow_write(self, exchange: HttpExchange) -> None:
        """Lets a page's bus write, for a person on the server's own page."""
        if not self.addresses.is_own_origin(exchange.headers.get("origin", ""), exchange.host):
            raise Refusal(403, "forbidden", _NOT_OWN_ORIGIN)
        if not exchange.may_write:
            raise Refusal(403, "forbidden", _READ_ONLY if exchange.bus.caller.person else _NO_PERSON)
        if exchange.credential is not None and exchange.has_session:
            key = exchange.headers.get(KEY_HEADER.lower(), "")
            if not await self.sessions.has_key(exchange.credential[1], key):
                raise Refusal(403, "forbidden", _NO_KEY)
        exchange.bus = exchange.bus.as_caller(replace(exchange.bus.caller, read_only=False))

    async def recheck(self, open_requests: Collection[HttpExchange]) -> None:
        """Until cancelled. It asks Redis only after a change to the credentials."""
        checks_left = 0

        def note_change() -> None:
            nonlocal checks_left
            checks_left = 2  # the second is for requests that were being admitted during the first

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self.verifier.follow, note_change)
            while True:
                await asyncio.sleep(_RECHECK_S)
                exchanges = set(open_requests)
                for exchange in exchanges:
                    if exchange.token and exchange.token.expired:
                        exchange.interrupt(self._challenge(exchange))
                is_due, checks_left = checks_left > 0, max(checks_left - 1, 0)
                try:
                    if is_due and exchanges:
                        await self.verifier.revision()
                        await asyncio.gather(*map(self._recheck_one, exchanges))
                    await self.sessions.finish_ending()
                except BusError as error:
                    logger.info("could not look for revoked tokens: %s", error)
                    note_change()

    async def _recheck_one(self, exchange: HttpExchange) -> None:
        credential = exchange.credential
        if not await (self.verifier.verify(*credential) if credential else self.is_open_to(exchange)):
            exchange.interrupt(self._challenge(exchange))

    def _challenge(self, exchange: HttpExchange) -> Refusal:
        fields = ['realm="acmi-bus"']
        if exchange.credential:
            fields.append('error="invalid_token"')
        if issuer := self.addresses.issuer(exchange.host):
            fields.append(f'resource_metadata="{issuer}/.well-known/oauth-protected-resource/mcp"')
        reason = _ENDED_SESSION if exchange.has_session else _BAD_TOKEN if exchange.credential else _NO_TOKEN
        return Refusal(401, "forbidden", reason, {"WWW-Authenticate": f"Bearer {', '.join(fields)}"})

    def _credential(self, exchange: HttpExchange, for_page: bool) -> tuple[Kind, str] | None:
        scheme, _, secret = exchange.headers.get("authorization", "").strip().partition(" ")
        if scheme.lower() == "bearer" and (secret := secret.strip()):
            return "access" if secret.startswith(prefix_of("access")) and not for_page else "token", secret
        if for_page and (
            cookie := self.sessions.secret_in(exchange.headers.get("cookie", ""), exchange.host)
        ):
            return "cookie", cookie
        return None


def _handle(bus: Bus, caller: Caller, **changes: Any) -> Bus:
    return bus.as_caller(replace(caller, **changes))


def _local_person(home: Bus) -> str | None:
    with suppress(OSError, BusError):  # a container's user may have no name
        return home.as_caller(Caller()).as_person().caller.person
    return None


def _header(exchange: HttpExchange, name: str, check: Callable[[str, str], str]) -> str | None:
    if not (value := exchange.headers.get(name.lower())):
        return None
    return check(unquote_to_bytes(value.encode("latin-1")).decode(errors="surrogateescape"), name)
