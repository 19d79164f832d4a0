"""Who an OAuth client is: one that registered itself, or one whose id is the URL of its description."""

import re
import time
from typing import Any
from urllib.parse import unquote, urlsplit

import httpx2
from mcp.shared.auth import OAuthClientInformationFull
from pydantic import AnyUrl, BaseModel, Field, ValidationError

from acmi_bus.bus.access.clients import Clients
from acmi_bus.mcp_server.http.addresses import is_loopback
from acmi_bus.mcp_server.http.public_fetch import FetchFailed, fetch_public
from acmi_bus.mcp_server.http.rate_limiter import RateLimiter
from acmi_bus.schemas.errors import InvalidArgument

READ, WRITE = "read", "write"
CLIENT_BYTES = 8_192
SAFE_REDIRECTS = "use https, http on loopback, or the application's own scheme"

_UNSAFE_SCHEMES = ("javascript", "data", "vbscript", "file", "blob", "about", "ftp", "ws", "wss")
_DOCUMENT_URL = re.compile(r"https://[A-Za-z0-9.:\[\]-]+/[A-Za-z0-9._~%!$&'()*+,;=:@/?-]{1,2000}")
_MAX_AGE = re.compile(r"\bmax-age=(\d{1,10})\b")
_SHORTEST_CACHE_S, _LONGEST_CACHE_S = 60, 3_600  # one sign-in needs the document three times
_CACHED_DOCUMENTS = 1_000
_FETCHES_PER_SECOND = 2


class Client(OAuthClientInformationFull):
    @property
    def publisher(self) -> str | None:
        """The host of its metadata document, which is all that is proven about it."""
        return urlsplit(self.client_id).hostname

    def validate_redirect_uri(self, redirect_uri: AnyUrl | None) -> AnyUrl:
        """A program on the user's machine listens on whichever port is free (RFC 8252, section 7.3)."""
        is_local = (
            redirect_uri is not None and redirect_uri.scheme == "http" and is_safe_redirect(redirect_uri)
        )
        if redirect_uri and is_local and _portless(redirect_uri) in map(_portless, self.redirect_uris or ()):
            return redirect_uri
        return super().validate_redirect_uri(redirect_uri)


def _portless(uri: AnyUrl) -> tuple[str | None, ...]:
    return uri.scheme, uri.host, uri.path, uri.query


def is_safe_redirect(uri: AnyUrl) -> bool:
    is_plain = uri.scheme == "http" and not is_loopback(uri.host or "")
    has_login = uri.username or uri.password
    return not (is_plain or uri.scheme in _UNSAFE_SCHEMES or uri.fragment is not None or has_login)


class _Document(BaseModel):
    """The part of a client ID metadata document that is used."""

    client_id: str
    client_name: str
    redirect_uris: list[AnyUrl] = Field(min_length=1)
    grant_types: list[str] = ["authorization_code", "refresh_token"]
    token_endpoint_auth_method: str = "none"
    token_endpoint_auth_methods_supported: list[str] = []
    client_secret: Any = None


def _document_url(client_id: str) -> httpx2.URL:
    try:
        if _DOCUMENT_URL.fullmatch(client_id):
            parts = urlsplit(client_id)
            has_dot_segment = {".", ".."} & set(unquote(parts.path).split("/"))
            if parts.port != 0 and parts.path != "/" and not has_dot_segment:
                return httpx2.URL(client_id)
    except ValueError, httpx2.InvalidURL:
        pass
    raise FetchFailed("its URL must be https with a path, and no login, fragment, `.` or `..`")


def _client_in(body: bytes, client_id: str) -> Client:
    try:
        document = _Document.model_validate_json(body)
    except ValidationError as error:
        raise FetchFailed(str(InvalidArgument.from_validation(error))) from None
    methods = document.token_endpoint_auth_methods_supported or [document.token_endpoint_auth_method]
    if document.client_id != client_id:
        raise FetchFailed("its client_id is not its own URL")
    if document.client_secret is not None or "none" not in methods:
        raise FetchFailed("it must have no secret, and offer the token_endpoint_auth_method `none`")
    if "authorization_code" not in document.grant_types:
        raise FetchFailed("its grant_types lack authorization_code")
    if not all(map(is_safe_redirect, document.redirect_uris)):
        raise FetchFailed(f"its redirect_uris must {SAFE_REDIRECTS}")
    described = document.model_dump(include={"client_id", "client_name", "redirect_uris", "grant_types"})
    return Client(**described, scope=f"{READ} {WRITE}", token_endpoint_auth_method="none")


class ClientDirectory:
    def __init__(self, store: Clients, *, fetches_documents: bool) -> None:
        self.fetches_documents = fetches_documents
        self._store = store
        self._documents: dict[str, tuple[Client, float]] = {}  # with the time at which each goes stale
        self._rate_limiter = RateLimiter(_FETCHES_PER_SECOND)

    async def register(self, client_id: str, record: str) -> None:
        await self._store.register(client_id, record)

    async def approve(self, client: OAuthClientInformationFull, token_id: str) -> None:
        await self._store.keep(client.client_id, client.model_dump_json(exclude_none=True), token_id)

    async def stored(self, client_id: str) -> Client | None:
        """As it was registered or last approved, so a refresh does not depend on the client's own host."""
        record = await self._store.find(client_id)
        return None if record is None else Client.model_validate_json(record)

    async def current(self, client_id: str) -> Client | None:
        """Raises `FetchFailed` for a document that cannot be had or used."""
        if not client_id.startswith("https:"):
            return await self.stored(client_id)
        if not self.fetches_documents:
            return None
        if (cached := self._documents.get(client_id)) and time.monotonic() < cached[1]:
            return cached[0]
        url = _document_url(client_id)
        self._rate_limiter.take("")  # for everyone together, since anyone can ask
        body, headers = await fetch_public(url, CLIENT_BYTES)
        client = _client_in(body, client_id)
        max_age = _MAX_AGE.search(headers.get("cache-control", "").lower())
        fresh_s = min(max(int(max_age[1]) if max_age else 0, _SHORTEST_CACHE_S), _LONGEST_CACHE_S)
        self._documents[client_id] = client, time.monotonic() + fresh_s
        if len(self._documents) > _CACHED_DOCUMENTS:
            del self._documents[next(iter(self._documents))]
        return client
