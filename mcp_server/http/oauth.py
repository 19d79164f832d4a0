"""OAuth 2.1 on the SDK's handlers, which check PKCE, redirects and clients. Storage and consent are ours."""

import re
import time
from collections.abc import Mapping
from urllib.parse import urlencode

from mcp.server.auth.provider import (
    AccessToken,
    AuthorizationCode,
    AuthorizationParams,
    AuthorizeError,
    OAuthAuthorizationServerProvider,
    RefreshToken,
    RegistrationError,
    TokenError,
    construct_redirect_uri,
)
from mcp.server.auth.routes import create_auth_routes, create_protected_resource_routes
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions, RevocationOptions
from mcp.shared.auth import InvalidRedirectUriError, InvalidScopeError, OAuthClientInformationFull, OAuthToken
from pydantic import AnyHttpUrl, AnyUrl, ValidationError
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from acmi_bus.bus.access.grants import LIFETIME_S, Kind, Voucher
from acmi_bus.bus.access.verifier import Verifier
from acmi_bus.mcp_server.http import pages
from acmi_bus.mcp_server.http.addresses import is_loopback

Client = OAuthClientInformationFull

_READ, _WRITE = "read", "write"
_RESOURCE_METADATA = "/.well-known/oauth-protected-resource"
_REQUEST_FIELDS = ("client_id", "redirect_uri", "code_challenge", "scope", "state")
_S256_CHALLENGE = re.compile(r"[A-Za-z0-9_-]{43}")
_UNSAFE_SCHEMES = ("javascript", "data", "vbscript", "file", "blob", "about", "ftp", "ws", "wss")
_CLIENT_BYTES = 8_192
_NAME_CHARACTERS = 100

_METADATA_PATHS = {"/.well-known/oauth-authorization-server", _RESOURCE_METADATA, f"{_RESOURCE_METADATA}/mcp"}
# Pages of other sites may call these; none of them acts on a cookie.
CROSS_ORIGIN_PATHS = _METADATA_PATHS | {"/authorize", "/register", "/token", "/revoke"}
PATHS = CROSS_ORIGIN_PATHS | {"/consent"}


def oauth_routes(verifier: Verifier, issuer: str) -> list[Route]:
    provider, scopes = _Provider(verifier, issuer), [_READ, _WRITE]
    # Parsed by the SDK's model, the URL gains no trailing slash, which clients would compare.
    issuer_url = AuthSettings.model_validate({"issuer_url": issuer, "resource_server_url": None}).issuer_url
    registration = ClientRegistrationOptions(enabled=True, valid_scopes=scopes, default_scopes=scopes)
    resource_url = AnyHttpUrl(f"{issuer}/mcp")
    (metadata,) = create_protected_resource_routes(resource_url, [issuer_url], scopes, "acmi-bus")
    return [
        *create_auth_routes(provider, issuer_url, None, registration, RevocationOptions(enabled=True)),
        metadata,
        Route(_RESOURCE_METADATA, metadata.endpoint, methods=["GET", "OPTIONS"]),
        Route("/consent", provider.consent, methods=["GET", "POST"]),
    ]


def _scopes(read_only: bool) -> list[str]:
    return [_READ] if read_only else [_READ, _WRITE]


def _is_safe_redirect(uri: AnyUrl) -> bool:
    """HTTPS, this machine, or an application's own scheme."""
    is_plain = uri.scheme == "http" and not is_loopback(uri.host or "")
    return not (is_plain or uri.scheme in _UNSAFE_SCHEMES or uri.fragment is not None or uri.username)


class _Provider(OAuthAuthorizationServerProvider[AuthorizationCode, RefreshToken, AccessToken]):
    def __init__(self, verifier: Verifier, issuer: str) -> None:
        self._verifier = verifier
        self._grants = verifier.grants
        self._clients = verifier.clients
        self._issuer = issuer

    async def get_client(self, client_id: str) -> Client | None:
        record = await self._clients.find(client_id)
        return None if record is None else Client.model_validate_json(record)

    async def register_client(self, client_info: Client) -> None:
        if not all(map(_is_safe_redirect, client_info.redirect_uris or ())):
            raise RegistrationError(
                "invalid_redirect_uri", "use https, http on loopback, or the application's own scheme"
            )
        record = client_info.model_dump_json(exclude_none=True)
        if len(record.encode()) > _CLIENT_BYTES:
            raise RegistrationError("invalid_client_metadata", f"is limited to {_CLIENT_BYTES:,} bytes")
        await self._clients.register(client_info.client_id, record)

    async def authorize(self, client: Client, params: AuthorizationParams) -> str:
        """Nothing is stored yet: the consent form carries the request, and it is checked again."""
        if params.resource and params.resource.lower().rstrip("/").removesuffix("/mcp") != self._issuer:
            raise AuthorizeError("invalid_target", f"this server grants access to {self._issuer}/mcp only")
        if not _S256_CHALLENGE.fullmatch(params.code_challenge):
            raise AuthorizeError("invalid_request", "code_challenge: must be a SHA-256 hash in base64url")
        fields = {
            "client_id": client.client_id,
            "redirect_uri": params.redirect_uri if params.redirect_uri_provided_explicitly else None,
            "code_challenge": params.code_challenge,
            "scope": " ".join(params.scopes or ()),
            "state": params.state,
        }
        return f"{self._issuer}/consent?{urlencode({name: value for name, value in fields.items() if value})}"

    async def consent(self, request: Request) -> Response:
        if request.method != "POST":
            return await self._consent(request.query_params, None)
        async with request.form() as form:
            answers = {name: str(value) for name, value in form.items()}
        return await self._consent(answers, answers)

    async def _consent(self, asked: Mapping[str, str], answers: Mapping[str, str] | None) -> Response:
        fields, state = {name: asked[name] for name in _REQUEST_FIELDS if name in asked}, asked.get("state")
        client = await self.get_client(fields.get("client_id", ""))
        if client is None or not _S256_CHALLENGE.fullmatch(fields.get("code_challenge", "")):
            return pages.dead_end("this request is incomplete, or its application is not registered")
        try:
            is_explicit = "redirect_uri" in fields
            redirect = client.validate_redirect_uri(AnyUrl(fields["redirect_uri"]) if is_explicit else None)
            may_write = _WRITE in (client.validate_scope(fields.get("scope")) or (client.scope or "").split())
        except ValidationError, InvalidRedirectUriError, InvalidScopeError:
            return pages.dead_end("the application did not register this redirect or scope")

        def go_back(**outcome: str) -> Response:
            url = construct_redirect_uri(str(redirect), state=state, iss=self._issuer, **outcome)
            return RedirectResponse(url, 303, {"Cache-Control": "no-store"})

        if answers and "deny" in answers:
            return go_back(error="access_denied")
        token = await self._verifier.verify("token", answers.get("token", "").strip()) if answers else None
        if answers is None or token is None:
            name = (client.client_name or "(no name)")[:_NAME_CHARACTERS]
            destination = f"{redirect.scheme}://{redirect.host or ''}"
            applicant = pages.Applicant(name, None, destination, is_loopback(redirect.host or ""), may_write)
            problem = pages.WRONG_TOKEN if answers else None
            return pages.consent(applicant, fields, read_only="read_only" in asked, problem=problem)
        await self._keep(client, token.id)
        code = await self._grants.begin(
            token,
            "code",
            read_only=not may_write or "read_only" in answers,
            client_id=client.client_id,
            code_challenge=fields["code_challenge"],
            redirect_uri=str(redirect),
            redirect_uri_provided_explicitly=is_explicit,
        )
        return go_back(code=code)

    async def load_authorization_code(
        self, client: Client, authorization_code: str
    ) -> AuthorizationCode | None:
        found = await self._load("code", authorization_code)
        return AuthorizationCode.model_validate({"code": authorization_code, **found}) if found else None

    async def load_refresh_token(self, client: Client, refresh_token: str) -> RefreshToken | None:
        found = await self._load("refresh", refresh_token)
        return RefreshToken.model_validate({"token": refresh_token, **found}) if found else None

    async def load_access_token(self, token: str) -> AccessToken | None:
        found = await self._load("access", token)
        return AccessToken.model_validate({"token": token, **found}) if found else None

    async def exchange_authorization_code(
        self, client: Client, authorization_code: AuthorizationCode
    ) -> OAuthToken:
        voucher = await self._grants.spend("code", authorization_code.code)
        return await self._issue(client, voucher, authorization_code.scopes)

    async def exchange_refresh_token(
        self, client: Client, refresh_token: RefreshToken, scopes: list[str]
    ) -> OAuthToken:
        return await self._issue(client, await self._grants.spend("refresh", refresh_token.token), scopes)

    async def revoke_token(self, token: AccessToken | RefreshToken) -> None:
        await self._grants.revoke_by("access" if isinstance(token, AccessToken) else "refresh", token.token)

    async def _keep(self, client: Client, token_id: str) -> None:
        await self._clients.keep(client.client_id, client.model_dump_json(exclude_none=True), token_id)

    async def _load(self, kind: Kind, secret: str) -> dict[str, object] | None:
        if (voucher := await self._grants.find(kind, secret)) is None:
            return None
        expires_at = -(-(voucher.token.expires_at or 0) // 1000)
        return {"scopes": _scopes(voucher.token.read_only), "expires_at": expires_at, **voucher.details}

    async def _issue(self, client: Client, voucher: Voucher | None, scopes: list[str]) -> OAuthToken:
        if voucher is None:
            raise TokenError("invalid_grant", "this was already used, so its grant is revoked; connect again")
        await self._keep(client, voucher.token.id)
        read_only = voucher.token.read_only or _WRITE not in scopes
        refresh = None
        if "refresh_token" in client.grant_types:
            refresh = await self._grants.issue(
                voucher, "refresh", read_only=voucher.token.read_only, client_id=client.client_id
            )
        access = await self._grants.issue(voucher, "access", read_only=read_only, client_id=client.client_id)
        left_s = LIFETIME_S["access"]
        if issued := await self._grants.find("access", access):  # its token may expire sooner
            left_s = round((issued.token.expires_at or 0) / 1000 - time.time())
        return OAuthToken(
            access_token=access, expires_in=left_s, scope=" ".join(_scopes(read_only)), refresh_token=refresh
        )
