"""Routes each request. Whatever is not named here as public is behind the gate."""

from collections.abc import Sequence
from functools import lru_cache

from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.routing import BaseRoute, Router
from starlette.types import Receive, Scope, Send

from acmi_bus.bus import Bus, BusError
from acmi_bus.mcp_server.http import oauth, pages
from acmi_bus.mcp_server.http.admission import Admission
from acmi_bus.mcp_server.http.endpoint import Endpoint, refuse
from acmi_bus.mcp_server.http.exchange import HttpExchange, Refusal
from acmi_bus.mcp_server.http.gate import Gate
from acmi_bus.mcp_server.http.oauth_clients import ClientDirectory
from acmi_bus.mcp_server.http.rate_limiter import RateLimiter
from acmi_bus.mcp_server.http.sign_in import sign_in_routes
from acmi_bus.schemas import limits

MCP_PATHS = ("/mcp", "/mcp/")
_FORM_BYTES = 65_536
_PUBLIC_REQUESTS_PER_SECOND = 50
_PAGE_WRITE_BYTES = 2 * limits.DOCUMENT_BYTES  # the largest document, with room for JSON's escapes
_FORM_PATHS = ("/sign-in", "/sign-out", "/consent")


def _stopping() -> Refusal:
    return Refusal.for_now(503, "the server is stopping; call again")


class App:
    def __init__(
        self,
        home: Bus,
        gate: Gate,
        admission: Admission,
        endpoint: Endpoint | None,
        routes: Sequence[BaseRoute],
        clients: ClientDirectory,
    ) -> None:
        self._is_stopping = False
        self._home = home
        self._gate = gate
        self._admission = admission
        self._endpoint = endpoint
        self._pages = Router(routes)
        self._sign_in = Router(sign_in_routes(gate))
        self._oauth = lru_cache(16)(lambda issuer: Router(oauth.oauth_routes(gate.verifier, clients, issuer)))
        self._public_rate_limiter = RateLimiter(_PUBLIC_REQUESTS_PER_SECOND)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = HttpExchange(scope, receive, send)
        try:
            await self._route(exchange, scope["path"])
        except Refusal as refusal:
            await self._refuse(exchange, refusal)
        except HTTPException as error:
            await self._refuse(exchange, Refusal(error.status_code, "invalid_argument", error.detail))
        except BusError as error:
            await self._refuse(exchange, Refusal.of(error))

    def end_waits(self) -> None:
        """The server is stopping. Requests that have work to finish go on."""
        self._is_stopping = True
        for exchange in self._admission.exchanges:
            if exchange.is_waiting:
                exchange.interrupt(_stopping())

    async def _route(self, exchange: HttpExchange, path: str) -> None:
        if path in ("/healthz", "/readyz"):
            return await self._report_health(exchange, path)
        self._gate.check_host(exchange)
        if path not in oauth.CROSS_ORIGIN_PATHS:
            self._gate.check_origin(exchange, own_only=path in _FORM_PATHS)
        if path in oauth.PATHS and self._endpoint:
            return await self._serve_public(exchange, await self._oauth_router(exchange))
        if path in ("/sign-in", "/sign-out"):
            return await self._serve_public(exchange, self._sign_in)
        endpoint = self._endpoint if path in MCP_PATHS else None
        await self._gate.identify(exchange, for_page=endpoint is None)
        with self._admission.admitted(exchange):
            await (endpoint.serve(exchange) if endpoint else self._serve_page(exchange))

    async def _report_health(self, exchange: HttpExchange, path: str) -> None:
        if path == "/readyz":
            if self._is_stopping:
                raise _stopping()
            await self._home.log.head()
        await exchange.reply_json(200, b'{"ok":true}')

    async def _oauth_router(self, exchange: HttpExchange) -> Router:
        if await self._gate.is_open_to(exchange):
            raise Refusal(404, "not_found", "this server is open, so it has no OAuth")
        if (issuer := self._gate.addresses.issuer(exchange.host)) is None:
            raise Refusal(404, "not_found", "OAuth needs this server to be started with --public-url")
        return self._oauth(issuer)

    async def _serve_public(self, exchange: HttpExchange, router: Router) -> None:
        self._public_rate_limiter.take((exchange.scope["client"] or [""])[0])
        await exchange.read_body(_FORM_BYTES)
        await router(exchange.scope, exchange.receive, exchange.send)

    async def _serve_page(self, exchange: HttpExchange) -> None:
        if exchange.method == "POST":
            await self._gate.allow_write(exchange)
            await exchange.read_body(_PAGE_WRITE_BYTES)
        elif exchange.method not in ("GET", "HEAD"):
            raise Refusal(405, "invalid_argument", "pages take GET and POST", {"Allow": "GET, HEAD, POST"})
        exchange.scope["state"] = {
            "bus": exchange.bus,
            "person": exchange.bus.caller.person,
            "may_write": exchange.may_write,
            "signed_in": exchange.has_session,
            "exchange": exchange,
        }
        await self._pages(exchange.scope, exchange.receive, exchange.send)

    async def _refuse(self, exchange: HttpExchange, refusal: Refusal) -> None:
        if exchange.has_replied:
            if not exchange.has_ended:
                await exchange.send({"type": "http.response.body"})
        elif exchange.scope["path"] in MCP_PATHS:
            await refuse(exchange, refusal)
        elif "text/html" in exchange.headers.get("accept", ""):
            if refusal.status == 401:
                page = pages.sign_in(refusal if exchange.credential else None)
            else:
                page = pages.refused(refusal, can_reload=exchange.method == "GET")
            page.headers.update(refusal.headers)
            await page(exchange.scope, exchange.receive, exchange.send)
        else:
            body = to_json({"ok": False, "error": refusal.reason, "code": refusal.code})
            await exchange.reply_json(refusal.status, body, refusal.headers)
