"""The browser's half of OAuth: a client's request, the consent form, and the way back with a code.

Nothing is stored until the user allows it. The form carries the request, which is checked at each step.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from urllib.parse import urlencode

from mcp.server.auth.provider import construct_redirect_uri
from mcp.shared.auth import InvalidRedirectUriError, InvalidScopeError
from pydantic import AnyUrl, ValidationError
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from acmi_bus.bus import TooLarge, Unavailable
from acmi_bus.bus.access.verifier import Verifier
from acmi_bus.mcp_server.http import pages
from acmi_bus.mcp_server.http.addresses import is_loopback
from acmi_bus.mcp_server.http.exchange import Refusal
from acmi_bus.mcp_server.http.gate import NOT_FOR_AGENTS
from acmi_bus.mcp_server.http.oauth_clients import WRITE, Client, ClientDirectory
from acmi_bus.mcp_server.http.public_fetch import FetchFailed

_REQUEST_FIELDS = ("client_id", "redirect_uri", "code_challenge", "scope", "state")
_S256_CHALLENGE = re.compile(r"[A-Za-z0-9_-]{43}")
_NAME_CHARACTERS = 100
_OFFLINE = (
    "If this server cannot reach the internet, its operator should start it with --no-client-documents."
)
_UNCACHED = {"Cache-Control": "no-store"}


@dataclass(frozen=True)
class _AuthorizationRequest:
    """A request whose client and redirect are known to belong together."""

    client: Client
    redirect: AnyUrl
    fields: Mapping[str, str]

    @property
    def may_write(self) -> bool:
        return WRITE in (self.fields.get("scope", "").split() or (self.client.scope or "").split())

    def fault(self) -> tuple[str, str] | None:
        """An OAuth error and its description."""
        if not _S256_CHALLENGE.fullmatch(self.fields.get("code_challenge", "")):
            return "invalid_request", "code_challenge: must be a SHA-256 hash in base64url"
        try:
            self.client.validate_scope(self.fields.get("scope"))
        except InvalidScopeError:
            return "invalid_scope", f"scope: this client may ask for {self.client.scope}"
        return None

    def form(self, *, read_only: bool, problem: Refusal | None = None) -> Response:
        name, host = self.client.client_name or "(no name)", self.redirect.host or ""
        applicant = pages.Applicant(
            name if len(name) <= _NAME_CHARACTERS else f"{name[:_NAME_CHARACTERS]}…",
            self.client.publisher,
            f"{self.redirect.scheme}://{host}",
            is_local=is_loopback(host) or self.redirect.scheme != "https",
            may_write=self.may_write,
        )
        return pages.consent(applicant, self.fields, read_only=read_only, problem=problem)


class Consent:
    def __init__(self, verifier: Verifier, clients: ClientDirectory, issuer: str) -> None:
        self._verifier = verifier
        self._clients = clients
        self._issuer = issuer

    async def authorize(self, request: Request) -> Response:
        asked = await _parameters(request)
        if isinstance(checked := await self._checked(asked), Response):
            return checked
        if fault := self._unsupported(asked) or checked.fault():
            return self._go_back(checked, 302, error=fault[0], error_description=fault[1])
        return self._go_to_form(checked.fields, 302)

    async def consent(self, request: Request) -> Response:
        asked, is_answer = await _parameters(request), request.method == "POST"
        read_only = "read_only" in asked
        try:
            checked = await self._checked(asked)
        except Unavailable:
            if not is_answer:
                raise
            # Only the answer to a GET can reload itself when the store is back.
            return self._go_to_form(_request_in(asked) | ({"read_only": "on"} if read_only else {}), 303)
        if isinstance(checked, Response):
            return checked
        if fault := checked.fault():
            return pages.dead_end(fault[1])
        if not is_answer:
            return checked.form(read_only=read_only)
        if "deny" in asked:
            return self._go_back(checked, 303, error="access_denied")
        try:
            return self._go_back(checked, 303, code=await self._code(checked, asked))
        except Refusal as refusal:
            return checked.form(read_only=read_only, problem=refusal)
        except (Unavailable, TooLarge) as error:
            return checked.form(read_only=read_only, problem=Refusal.of(error))

    async def _checked(self, asked: Mapping[str, str]) -> _AuthorizationRequest | Response:
        """A page if it is at fault, since an error must not go to a redirect that may be a stranger's."""
        fields = _request_in(asked)
        try:
            client = await self._clients.current(fields.get("client_id", ""))
        except FetchFailed as failure:
            return pages.dead_end(f"the application's metadata document cannot be used: {failure}", _OFFLINE)
        if client is None:
            return pages.dead_end("this request is incomplete, or its application is not registered")
        try:
            named = AnyUrl(fields["redirect_uri"]) if "redirect_uri" in fields else None
            return _AuthorizationRequest(client, client.validate_redirect_uri(named), fields)
        except ValidationError, InvalidRedirectUriError:
            return pages.dead_end("the application did not register this redirect")

    def _unsupported(self, asked: Mapping[str, str]) -> tuple[str, str] | None:
        if asked.get("response_type") != "code":
            error = "unsupported_response_type" if asked.get("response_type") else "invalid_request"
            return error, "response_type: must be code"
        if asked.get("code_challenge_method", "S256") != "S256":
            return "invalid_request", "code_challenge_method: must be S256"
        if (asked.get("resource") or self._issuer).lower().rstrip("/").removesuffix("/mcp") != self._issuer:
            return "invalid_target", f"this server grants access to {self._issuer}/mcp only"
        return None

    async def _code(self, checked: _AuthorizationRequest, answers: Mapping[str, str]) -> str:
        if (token := await self._verifier.verify("token", answers.get("token", "").strip())) is None:
            raise pages.wrong_token()
        if token.human:
            raise Refusal(403, "forbidden", NOT_FOR_AGENTS)
        await self._clients.approve(checked.client, token.id)
        return await self._verifier.grants.begin(
            token,
            "code",
            read_only=not checked.may_write or "read_only" in answers,
            client_id=checked.client.client_id,
            code_challenge=checked.fields["code_challenge"],
            redirect_uri=str(checked.redirect),
            redirect_uri_provided_explicitly="redirect_uri" in checked.fields,
        )

    def _go_to_form(self, fields: Mapping[str, str], status: int) -> Response:
        return RedirectResponse(f"{self._issuer}/consent?{urlencode(fields)}", status, _UNCACHED)

    def _go_back(self, checked: _AuthorizationRequest, status: int, **outcome: str) -> Response:
        """Every answer names its issuer, an error too (RFC 9207)."""
        state = checked.fields.get("state")
        url = construct_redirect_uri(str(checked.redirect), state=state, iss=self._issuer, **outcome)
        return RedirectResponse(url, status, _UNCACHED)


async def _parameters(request: Request) -> Mapping[str, str]:
    if request.method != "POST":
        return request.query_params
    async with request.form() as form:
        return {name: str(value) for name, value in form.items()}


def _request_in(asked: Mapping[str, str]) -> dict[str, str]:
    return {name: asked[name] for name in _REQUEST_FIELDS if asked.get(name)}
