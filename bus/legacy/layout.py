"""Notices acmi-mcp data in a key layout that the bus does not read, which would look like an empty store."""

import logging
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from redis.exceptions import NoPermissionError

from acmi_bus.bus.core import Engine, keys
from acmi_bus.bus.core.log import HEAD
from acmi_bus.bus.redis import Store
from acmi_bus.schemas.errors import Unavailable

logger = logging.getLogger(__name__)

_SCANS, _KEYS_PER_SCAN = 50, 2_000
_LISTS = ("acmi:agent:list", "acmi:thread:list", "acmi:work:list")


def glob_escaped(text: str) -> str:
    return re.sub(r"[][*?\\]", r"\\\g<0>", text)


def is_forbidden(error: Unavailable) -> bool:
    """An ACL may keep this Redis user to its own tenant's keys."""
    return isinstance(error.__cause__, NoPermissionError)


async def has_keys(store: Store, prefix: str) -> bool:
    """Judged from the first 100,000 keys or so."""
    cursor, match = b"0", f"{glob_escaped(prefix)}*"
    for _ in range(_SCANS):
        cursor, found = await store.call("SCAN", cursor, "MATCH", match, "COUNT", _KEYS_PER_SCAN)
        if found or cursor == b"0":
            return bool(found)
    return False


class LayoutCheck:
    """Only a tenant whose log is empty is ever stopped, and only under a configuration made for acmi-mcp."""

    def __init__(self, engine: Engine) -> None:
        store, settings = engine.store, engine.settings
        self._store = store
        inherited = settings.acmi_mcp
        # A tenant that a token names is not the one that the configuration was written for.
        ours = inherited is not None and inherited[0] == settings.tenant
        self.inherited_prefix = f"acmi:{inherited[1]}:" if inherited and ours else None  # acmi-mcp 2.0's
        cannot_be_theirs = settings.redis_url is None or store.topology.is_cluster
        self._passed = cannot_be_theirs or not (ours or settings.tenant)
        self._waivers = 0

    @contextmanager
    def waived(self) -> Iterator[None]:
        self._waivers += 1
        try:
            yield
        finally:
            self._waivers -= 1

    async def check(self) -> None:
        """Before each read and append. It costs nothing once it has passed."""
        if self._passed or self._waivers:
            return
        try:
            prefix = await self._stranded_prefix()
        except Unavailable as error:
            if not is_forbidden(error):
                raise
            prefix = None  # this Redis user may see only its own tenant's keys
        if prefix:
            advice = (
                f"this Redis holds acmi-mcp data under {prefix}*, which acmi-bus does not read from there; "
                f"run `acmi-bus adopt --prefix {shlex.quote(prefix)}` to bring it in"
            )
            if self.inherited_prefix:
                raise Unavailable(f"{advice}, or name the server in ACMI_REDIS_URL to start empty")
            logger.warning("%s, if it belongs to this tenant", advice)
        self._passed = True

    async def _stranded_prefix(self) -> str | None:
        store = self._store
        if await store.fetch(HEAD):
            return None
        if self.inherited_prefix and await has_keys(store, self.inherited_prefix):
            return self.inherited_prefix
        if not store.prefix:
            return None
        # acmi-mcp 1.4 ignores the tenant. Keys beside an unprefixed log belong to that bus.
        listed, logged = await store.pipeline([("EXISTS", *_LISTS), ("EXISTS", keys.LOG)])
        is_stranded = listed and not logged and not await has_keys(store, f"{store.prefix}acmi:")
        return "acmi:" if is_stranded else None
