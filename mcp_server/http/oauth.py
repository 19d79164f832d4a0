"""OAuth 2.1: routes, metadata, and the storage behind the SDK's handlers, which check PKCE and secrets."""

import time

from mcp.server.auth.handlers.metadata import MetadataHandler
from mcp.server.auth.provider import (
    AccessToken,
    AuthorizationCode,
    AuthorizationParams,
    OAuthAuthorizationServerProvider,
    RefreshToken,
    RegistrationError,
    TokenError,
)
from mcp.server.auth.routes import (
    build_metadata,
    cors_middleware,
    create_auth_routes,
    create_protected_resource_routes,
)
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions, RevocationOptions
from mcp.shared.auth import OAuthClientInformationFull, OAuthToken
from pydantic import AnyHttpUrl
from starlette.routing import Route

from acmi_bus.bus.access.grants import LIFETIME_S, Grants, Kind, Voucher
from acmi_bus.bus.access.verifier import Verifier
from acmi_bus.mcp_server.http.consent import Consent
from acmi_bus.mcp_server.http.oauth_clients import (
    CLIENT_BYTES,
    READ,
    SAFE_REDIRECTS,
    WRITE,
    ClientDirectory,
    is_safe_redirect,
)

_SERVER_METADATA = "/.well-known/oauth-authorization-server"
_RESOURCE_METADATA = "/.well-known/oauth-protected-resource"
_SDK_PATHS = {"/register", "/token", "/revoke"}
_METADATA_PATHS = {_SERVER_METADATA, _RESOURCE_METADATA, f"{_RESOURCE_METADATA}/mcp"}
# Pages of other sites may call these; none of them acts on a cookie.
CROSS_ORIGIN_PATHS = _METADATA_PATHS | _SDK_PATHS | {"/authorize"}
PATHS = CROSS_ORIGIN_PATHS | {"/consent"}


def oauth_routes(verifier: Verifier, clients: ClientDirectory, issuer: str) -> list[Route]:
    scopes, read_methods = [READ, WRITE], ["GET", "OPTIONS"]
    # Parsed by the SDK's model, the URL gains no trailing slash, which clients would compare.
    issuer_url = AuthSettings.model_validate({"issuer_url": issuer, "resource_server_url": None}).issuer_url
    registration = ClientRegistrationOptions(enabled=True, valid_scopes=scopes, default_scopes=scopes)
    options = (issuer_url, None, registration, RevocationOptions(enabled=True))
    server = build_metadata(*options)
    server.authorization_response_iss_parameter_supported = True
    server.client_id_metadata_document_supported = clients.fetches_documents
    resource_url = AnyHttpUrl(f"{issuer}/mcp")
    (resource,) = create_protected_resource_routes(resource_url, [issuer_url], scopes, "acmi-bus")
    sdk_routes = create_auth_routes(_Provider(verifier.grants, clients), *options)
    consent = Consent(verifier, clients, issuer)
    return [
        *(route for route in sdk_routes if route.path in _SDK_PATHS),
        resource,
        Route(_RESOURCE_METADATA, resource.endpoint, methods=read_methods),
        Route(
            _SERVER_METADATA,
            cors_middleware(MetadataHandler(server).handle, read_methods),
            methods=read_methods,
        ),
        Route("/authorize", consent.authorize, methods=["GET", "POST"]),
        Route("/consent", consent.consent, methods=["GET", "POST"]),
    ]


def _scopes(read_only: bool) -> list[str]:
    return [READ] if read_only else [READ, WRITE]


class _Provider(OAuthAuthorizationServerProvider[AuthorizationCode, RefreshToken, AccessToken]):
    def __init__(self, grants: Grants, clients: ClientDirectory) -> None:
        self._grants = grants
        self._clients = clients

    async def get_client(self, client_id: str) -> OAuthClientInformationFull | None:
        return await self._clients.stored(client_id)

    async def register_client(self, client_info: OAuthClientInformationFull) -> None:
        if not all(map(is_safe_redirect, client_info.redirect_uris or ())):
            raise RegistrationError("invalid_redirect_uri", SAFE_REDIRECTS)
        record = client_info.model_dump_json(exclude_none=True)
        if len(record.encode()) > CLIENT_BYTES:
            raise RegistrationError("invalid_client_metadata", f"is limited to {CLIENT_BYTES:,} bytes")
        await self._clients.register(client_info.client_id, record)

    async def authorize(self, client: OAuthClientInformationFull, params: AuthorizationParams) -> str:
        """The SDK's handler leaves `iss` out of its errors, so `Consent` serves /authorize instead."""
        raise NotImplementedError

    async def load_authorization_code(
        self, client: OAuthClientInformationFull, authorization_code: str
    ) -> AuthorizationCode | None:
        found = await self._load("code", authorization_code)
        return AuthorizationCode.model_validate({"code": authorization_code, **found}) if found else None

    async def load_refresh_token(
        self, client: OAuthClientInformationFull, refresh_token: str
    ) -> RefreshToken | None:
        found = await self._load("refresh", refresh_token)
        return RefreshToken.model_validate({"token": refresh_token, **found}) if found else None

    async def load_access_token(self, token: str) -> AccessToken | None:
        found = await self._load("access", token)
        return AccessToken.model_validate({"token": token, **found}) if found else None

    async def exchange_authorization_code(
        self, client: OAuthClientInformationFull, authorization_code: AuthorizationCode
    ) -> OAuthToken:
        voucher = await self._grants.spend("code", authorization_code.code)
        return await self._issue(client, voucher, authorization_code.scopes)

    async def exchange_refresh_token(
        self, client: OAuthClientInformationFull, refresh_token: RefreshToken, scopes: list[str]
    ) -> OAuthToken:
        return await self._issue(client, await self._grants.spend("refresh", refresh_token.token), scopes)

    async def revoke_token(self, token: AccessToken | RefreshToken) -> None:
        await self._grants.revoke_by("access" if isinstance(token, AccessToken) else "refresh", token.token)

    async def _load(self, kind: Kind, secret: str) -> dict[str, object] | None:
        if (voucher := await self._grants.find(kind, secret)) is None:
            return None
        expires_at = -(-(voucher.token.expires_at or 0) // 1000)
        return {"scopes": _scopes(voucher.token.read_only), "expires_at": expires_at, **voucher.details}

    async def _issue(
        self, client: OAuthClientInformationFull, voucher: Voucher | None, scopes: list[str]
    ) -> OAuthToken:
        if voucher is None:
            raise TokenError("invalid_grant", "this was already used, so its grant is revoked; connect again")
        await self._clients.approve(client, voucher.token.id)
        read_only = voucher.token.read_only or WRITE not in scopes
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
