"""OAuth clients: one that goes step by step, and the MCP SDK's."""

import base64
import hashlib
from dataclasses import dataclass
from urllib.parse import parse_qsl, urlsplit

from mcp.client.auth import OAuthClientProvider
from mcp.shared.auth import AuthorizationCodeResult, OAuthClientMetadata

from support.http_client import rpc, tool_call, tool_reply

REDIRECT = "https://client.example/callback"  # nothing ever follows a redirect to it
VERIFIER = "v" * 50
CHALLENGE = base64.urlsafe_b64encode(hashlib.sha256(VERIFIER.encode()).digest()).decode().rstrip("=")
EVENT = {"namespace": "thread", "id": "x", "summary": "hello"}


def query_of(response):
    return dict(parse_qsl(urlsplit(response.headers["location"]).query))


class Storage:
    tokens = client = None

    async def get_tokens(self):
        return self.tokens

    async def set_tokens(self, tokens):
        self.tokens = tokens

    async def get_client_info(self):
        return self.client

    async def set_client_info(self, client):
        self.client = client


@dataclass
class Application:
    """An OAuth client, step by step. Each step goes to the next replica."""

    http: object
    servers: list  # of URLs
    client_id: str = ""

    @property
    def url(self):
        self.servers.reverse()
        return self.servers[0]

    async def register(self, **metadata):
        defaults = {"redirect_uris": [REDIRECT], "token_endpoint_auth_method": "none"}
        response = await self.http.post(f"{self.url}/register", json=defaults | metadata)
        self.client_id = response.json().get("client_id", self.client_id)
        return response

    async def authorize(self, **changes):
        asked = {"client_id": self.client_id, "redirect_uri": REDIRECT, "code_challenge": CHALLENGE}
        asked |= {"response_type": "code", "state": "s&t=1"} | changes
        return await self.http.get(f"{self.url}/authorize", params={k: v for k, v in asked.items() if v})

    async def consent(self, token, asked=None, **answers):
        fields = query_of(await self.authorize(**asked or {}))
        return await self.http.post(f"{self.url}/consent", data=fields | {"token": token} | answers)

    async def exchange(self, code, **changes):
        form = {"grant_type": "authorization_code", "code": code, "code_verifier": VERIFIER}
        form |= {"client_id": self.client_id, "redirect_uri": REDIRECT}
        return (await self.http.post(f"{self.url}/token", data=form | changes)).json()

    async def connect(self, token, asked=None, **answers):
        return await self.exchange(query_of(await self.consent(token, asked, **answers))["code"])

    async def refresh(self, grant, **changes):
        form = {
            "grant_type": "refresh_token",
            "refresh_token": grant["refresh_token"],
            "client_id": self.client_id,
        }
        return (await self.http.post(f"{self.url}/token", data=form | changes)).json()

    async def post_event(self, grant):
        return tool_reply(
            await self.http.post(
                f"{self.url}/mcp", **tool_call("acmi_event", EVENT, token=grant["access_token"])
            )
        )

    async def is_locked_out(self, grant):
        ping = rpc("ping", token=grant["access_token"])
        return {(await self.http.post(f"{url}/mcp", **ping)).status_code for url in self.servers} == {401}


def sdk_client(http, url, token, *, described_at=None, **metadata):
    """The MCP SDK's OAuth client, whose user pastes `token`. Also gives the consent pages that they saw."""
    seen, answers = [], []

    async def open_browser(address):
        seen.append(page := await http.get(address, follow_redirects=True))
        form = {**page.url.params, "token": token}
        answers.append(query_of(await http.post(f"{url}/consent", data=form, headers={"Origin": url})))

    async def callback():
        return AuthorizationCodeResult(**answers[-1])

    described = OAuthClientMetadata(**{"client_name": "Notes app", "redirect_uris": [REDIRECT]} | metadata)
    client = OAuthClientProvider(
        f"{url}/mcp", described, Storage(), open_browser, callback, client_metadata_url=described_at
    )
    return client, seen
