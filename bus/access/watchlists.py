"""The resources that HTTP clients of the older protocol revisions have subscribed to.

Such a client subscribes in one request and listens in another, which may reach another replica.
"""

import secrets

from acmi_bus.bus.access import vault
from acmi_bus.bus.redis import reads

KEPT_S = 86_400  # since the client last subscribed or listened
MAX_PER_TOKEN = 20_000
_CHANGED = vault.key("watchlists-changed")


def _key(owner: str) -> str:
    return vault.key(f"watchlist:{vault.digest(owner)}")  # hash: URI -> its state when subscribed


class Watchlists:
    def __init__(self, store: vault.Vault) -> None:
        self._vault = store

    async def add(self, token_id: str, owner: str, uri: str, state: str) -> None:
        await self._vault.reserve(
            token_id, "resource subscriptions today", f"{owner} {uri}", KEPT_S, MAX_PER_TOKEN
        )
        await self._vault.store.pipeline(
            [
                ("HSETNX", _key(owner), uri, state),
                ("EXPIRE", _key(owner), KEPT_S),
                ("SET", _CHANGED, secrets.token_hex(8)),
            ]
        )

    async def remove(self, owner: str, uri: str) -> None:
        if await self._vault.read("HEXISTS", _key(owner), uri):
            await self._vault.store.pipeline(
                [("HDEL", _key(owner), uri), ("SET", _CHANGED, secrets.token_hex(8))]
            )

    async def read(self, owner: str) -> dict[str, str]:
        """Reading a list also renews it."""
        if stored := await self._vault.read("HGETALL", _key(owner)):
            await self._vault.read("EXPIRE", _key(owner), KEPT_S)
        return {uri.decode(): state.decode() for uri, state in reads.pairs(stored)}

    async def revision(self) -> bytes | None:
        """Changes when any list does."""
        revision: bytes | None = await self._vault.read("GET", _CHANGED)
        return revision
