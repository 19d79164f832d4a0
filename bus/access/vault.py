"""Where credentials are kept: outside the log, and in one place for all tenants."""

import asyncio
import hashlib
import math
import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from acmi_bus.bus.access.revocations import Revocations
from acmi_bus.bus.core import Engine
from acmi_bus.bus.core.coalescer import Coalescer
from acmi_bus.bus.redis import Argument, Command, Script, Store
from acmi_bus.bus.redis.safety import Safety
from acmi_bus.schemas import limits
from acmi_bus.schemas.errors import TooLarge, Unavailable

_REVOKE = Script(__file__, "revoke.lua")

_HASH_TAG = "access"  # on Cluster, these keys are on the shard that a tenant of this name would have
_READS_PER_ROUND_TRIP = 1_000


def key(name: str) -> str:
    return f"acmi-bus:{{{_HASH_TAG}}}:{name}"


TOKENS = key("tokens")  # hash: id -> token
REVISION = key("revision")  # changes when a token is made or anything is revoked; absent until the first
CHANGES = key("changes")  # stream of one entry, on which servers block so that they need not poll
ANNOUNCE: Command = ("XADD", CHANGES, "MAXLEN", 1, "*", "changed", "")


def new_secret(prefix: str) -> str:
    return prefix + secrets.token_hex(32)


def digest(secret: str) -> str:
    """Secrets are 256 random bits, so a fast hash with no salt gives nothing away."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def after_restore(home: Path) -> list[Command]:
    """What a backup of the embedded store must be told, before it answers anyone."""
    revocations = Revocations(home)
    closing: list[Command] = [("SET", REVISION, secrets.token_hex(8))] * revocations.has_had_tokens()
    # Servers wait for an entry after the last that they saw. Redis replays this, so it names its own id.
    announcement = ("XADD", CHANGES, f"{int(time.time() * 1000)}-0", "changed", "")
    return [*revocations.removals(), *closing, ("DEL", CHANGES), announcement]


class Vault:
    def __init__(self, engine: Engine) -> None:
        self.store = Store(replace(engine.settings, tenant=_HASH_TAG))
        self._reads: Coalescer[Command, Any] = Coalescer(self.store.pipeline, _READS_PER_ROUND_TRIP)
        self._safety = Safety(self.store, expect_durable=False)
        self.revocations = None if engine.settings.redis_url else Revocations(engine.settings.home)
        self._revision: bytes | None = None
        self._asked_at_s = -math.inf
        engine.closing.push_async_callback(self.store.close)

    async def read(self, *command: Argument) -> Any:
        return await self._reads.submit(command, 1)

    async def revision(self, max_age_s: float = 0) -> bytes | None:
        if (now_s := time.monotonic()) - self._asked_at_s >= max_age_s:
            self._revision, self._asked_at_s = await self.read("GET", REVISION), now_s
        return self._revision

    async def follow(self, changed: Callable[[], object]) -> NoReturn:
        """Call `changed` whenever the revision or a watchlist may have; also after a long silence."""
        last = b"0"
        while True:
            try:
                block = ("XREAD", "BLOCK", limits.BLOCK_SECONDS * 1000, "STREAMS", CHANGES, last)
                if found := await self.store.call(*block, blocks_s=limits.BLOCK_SECONDS):
                    last = found[0][1][-1][0]
            except Unavailable:  # so the callers poll, where they cannot be told
                await asyncio.sleep(1)
            changed()

    async def reserve(self, token_id: str, what: str, name: str, lifetime_s: int, limit: int) -> None:
        """Count something that a token has stored here, so that even a read-only one cannot fill Redis."""
        ledger, now_s = key(f"ledger:{token_id}:{digest(what)[:8]}"), time.time()
        *_, held = await self.store.pipeline(
            [
                ("ZREMRANGEBYSCORE", ledger, "-inf", now_s),
                ("ZADD", ledger, now_s + lifetime_s, member := digest(name)[:16]),
                ("EXPIRE", ledger, lifetime_s, "NX"),
                ("EXPIRE", ledger, lifetime_s, "GT"),
                ("ZCARD", ledger),
            ]
        )
        if held > limit:
            await self.store.call("ZREM", ledger, member)
            raise TooLarge(f"this token already has {limit:,} {what}; ask the operator for another token")

    async def require_tokens(self) -> None:
        """From now on, and for good, a server admits nobody without one."""
        if self.revocations:
            await asyncio.to_thread(self.revocations.note_tokens)
        if await self._safety.replicate(("SET", REVISION, secrets.token_hex(8), "NX")):
            await self.store.call(*ANNOUNCE)  # a running server ends the requests that it let in without one

    async def announce_change(self) -> None:
        await self._safety.replicate(("SET", REVISION, secrets.token_hex(8)))
        await self.store.call(*ANNOUNCE)

    async def add_token(self, token_id: str, record: bytes) -> None:
        await self.require_tokens()  # first, so that a token never exists on a store that still looks open
        await self._safety.replicate(("HSET", TOKENS, token_id, record))
        await self.announce_change()

    async def revoke(self, holder: str, *field: str) -> None:
        try:
            if self.revocations:
                await asyncio.to_thread(self.revocations.add, holder, *field)
        finally:  # a note that cannot be written must not keep a credential alive
            await self._safety.replicate(_REVOKE([REVISION, holder, CHANGES], [secrets.token_hex(8), *field]))
        await self.revision()
