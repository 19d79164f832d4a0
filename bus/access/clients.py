"""OAuth clients that have registered themselves. A record is opaque here, and grants nothing."""

import time

from acmi_bus.bus.access import vault
from acmi_bus.bus.redis import Script

_REGISTER = Script(__file__, "register.lua")

MAX_UNAPPROVED = 1_000
MAX_PER_TOKEN = 1_000
_APPROVED_S = 365 * 86_400
_UNAPPROVED, _ORDER = vault.key("unapproved-clients"), vault.key("unapproved-order")


def _approved_key(client_id: str) -> str:
    return vault.key(f"client:{client_id}")


class Clients:
    def __init__(self, store: vault.Vault) -> None:
        self._vault = store

    async def register(self, client_id: str, record: str) -> None:
        script = _REGISTER([_UNAPPROVED, _ORDER], [client_id, record, time.time(), MAX_UNAPPROVED])
        await self._vault.store.call(*script)

    async def keep(self, client_id: str, record: str, approved_by: str) -> None:
        """For a year from now, however many others register."""
        await self._vault.reserve(approved_by, "OAuth clients", client_id, _APPROVED_S, MAX_PER_TOKEN)
        await self._vault.store.call("SET", _approved_key(client_id), record, "EX", _APPROVED_S)

    async def find(self, client_id: str) -> bytes | None:
        if not client_id.isascii():
            return None
        record: bytes | None = await self._vault.read("GET", _approved_key(client_id))
        return record or await self._vault.read("HGET", _UNAPPROVED, client_id)
