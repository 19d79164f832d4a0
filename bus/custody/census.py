"""What each key of a Redis is, and so whether a backup holds it.

A key under `acmi-bus:` is kept unless it is known to be the log, a view or short-lived. So new state
is in backups without being listed anywhere.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Collection, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from fnmatch import fnmatchcase
from itertools import count

from redis.crc import key_slot

from acmi_bus.bus.access import vault
from acmi_bus.bus.consumers import keys as consumer_keys
from acmi_bus.bus.core import Engine, keys, trimmed
from acmi_bus.bus.legacy.key_names import key_name, scan
from acmi_bus.bus.redis import Store
from acmi_bus.schemas import ids
from acmi_bus.schemas.errors import Unavailable

JOURNAL = "acmi-bus:importing"  # hash: how far an import has got, until it ends
STORE_JOURNAL = vault.key("importing")  # the same, for every tenant
MIRROR_STATE = "acmi:notion-sync:"

_REMADE = {keys.LOG, keys.CHECKPOINTS, keys.HEADS, keys.PARKED, keys.DOCUMENTS, keys.FAMILIES}
_REMADE |= {trimmed.FAMILY, keys.OVERFLOW}
_SHORT_LIVED = {JOURNAL, keys.TURNS, keys.HOLD} | {
    f"acmi-bus:{family}"
    for family in ("lease", "sent", "preview", "jobs", "custody", "scratch", "converting")
}
_SHORT_LIVED.add("acmi-bus:open-windows")  # the leases of an earlier release
_OF_DELIVERIES = {consumer_keys.CONSUMERS, consumer_keys.WEBHOOKS, consumer_keys.NOTIFIERS}
_DELIVERY_FAMILIES = {
    keys.family(key) for key in (consumer_keys.parked(""), consumer_keys.retries(""), keys.idempotency(""))
}
_FLEET_KEY = re.compile(r"acmi:|workspace:[^:]+:issue:")
_TENANTS_KEY = re.compile(r"(?!acmi(?:-bus)?:)([A-Za-z0-9_.-]{1,64}):acmi(?:-bus)?:")
_CLUSTER_KEY = re.compile(r"\{(?!acmi(?:-bus)?\})([A-Za-z0-9_.-]{1,64})\}:acmi(?:-bus)?:")
_ARQ_KEY = re.compile(r"arq:.*acmi-bus:jobs:")
_GROUPS_COUNTED = 100


class Role(Enum):
    REMADE = auto()  # the log, which a backup holds as events, and all that is made from it
    SHORT_LIVED = auto()
    FLEET = auto()  # ACMI's own names, where other programs write too
    DELIVERY = auto()  # says what has been done with the log's events, so it is read after the log
    STATE = auto()  # anything else of ours
    CREDENTIAL = auto()
    UNRELATED = auto()


def role_of(name: str, views: Collection[str] = ()) -> Role:
    """`name` is without the tenant's prefix. `views` is the tenant's `view_families`."""
    if name.startswith(vault.key("")):
        return Role.SHORT_LIVED if name in (STORE_JOURNAL, vault.CHANGES) else Role.CREDENTIAL
    if name.startswith(MIRROR_STATE):
        return Role.DELIVERY if name in consumer_keys.NOTION else Role.STATE
    if _FLEET_KEY.match(name):
        return Role.FLEET
    if not name.startswith("acmi-bus:"):
        return Role.SHORT_LIVED if _ARQ_KEY.match(name) else Role.UNRELATED
    if name == keys.TRIMMED_THROUGH:
        return Role.STATE
    family = keys.family(name)
    if name in _OF_DELIVERIES or family in _DELIVERY_FAMILIES:
        return Role.DELIVERY
    if family is None or family in _REMADE or family in views:
        return Role.REMADE
    return Role.SHORT_LIVED if family in _SHORT_LIVED else Role.STATE


def is_list(name: str) -> bool:
    return name.startswith("acmi:") and ids.is_list_key(name)


def is_shared(name: str) -> bool:
    """Whether the log's views can have a key of this name."""
    return not name.startswith(MIRROR_STATE) and (is_list(name) or ids.split_key(name)[1] is not None)


async def view_families(store: Store) -> set[str]:
    return set(map(key_name, await store.call("SMEMBERS", store.prefix + keys.FAMILIES)))


def split_tenant(name: str, *, is_cluster: bool = False) -> tuple[str | None, str]:
    """A whole key's tenant, and the rest of its name."""
    found = (_CLUSTER_KEY if is_cluster else _TENANTS_KEY).match(name)
    return (found[1], name.partition(":")[2]) if found else (None, name)


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


async def tenant_keys(store: Store) -> AsyncIterator[list[tuple[str, Role]]]:
    """A page at a time. Those of the unnamed tenant include the keys that are nobody's."""
    async for names in _unbroken_scan(store, store.prefix):
        views = await view_families(store)  # after the scan, so that it covers every view in the page
        yield [(name, role_of(name, views)) for name in names if store.prefix or not split_tenant(name)[0]]


@dataclass
class Census:
    tenants: set[str | None] = field(default_factory=set)
    unrelated: Counter[str] = field(default_factory=Counter)  # keys, by the start of their names

    @classmethod
    async def of(cls, engine: Engine, include: Sequence[str] = ()) -> Census:
        """Unrelated keys that match a pattern in `include` count as the unnamed tenant's."""
        census, is_cluster = cls(), engine.store.topology.is_cluster
        async with aclosing(_every_key(engine)) as pages:
            async for names in pages:
                for name in names:
                    tenant, rest = split_tenant(name, is_cluster=is_cluster)
                    role = role_of(rest)
                    if role in (Role.SHORT_LIVED, Role.CREDENTIAL) or tenant == ids.DOCTOR_TENANT:
                        continue
                    is_ours = role is not Role.UNRELATED and (tenant or not is_cluster)
                    if is_ours or matches(name, include):
                        census.tenants.add(tenant)
                    else:
                        census._count_unrelated(name)
        return census

    def _count_unrelated(self, name: str) -> None:
        start, colon, _ = name.partition(":")
        group = f"{start}:*" if colon else name
        self.unrelated[group if group in self.unrelated or len(self.unrelated) < _GROUPS_COUNTED else ""] += 1


async def _unbroken_scan(store: Store, prefix: str) -> AsyncIterator[list[str]]:
    """A cursor means nothing to another server, or to one that has restarted."""
    await store.call("PING")
    failures = store.failures
    async for names in scan(store, prefix):
        yield names
    if store.failures != failures:
        raise Unavailable("the connection to Redis broke while its keys were listed; run it again")


async def _every_key(engine: Engine) -> AsyncGenerator[list[str]]:
    if not engine.store.topology.is_cluster:
        async for names in _unbroken_scan(engine.store, ""):
            yield names
        return
    shards = await _shards(engine.store)
    for slots in shards.values():
        # A store reaches the shard of its tenant, so make up a tenant that would live there.
        tenant = next(name for name in map(str, count()) if key_slot(name.encode()) in slots)
        store = Store(replace(engine.settings, tenant=tenant))
        try:
            async for names in _unbroken_scan(store, ""):
                yield names
        finally:
            await store.close()
    if await _shards(engine.store) != shards:
        raise Unavailable("the cluster's slots moved while its keys were listed; run it again")


async def _shards(store: Store) -> dict[bytes, set[int]]:
    """The slots of each primary, by its id."""
    shards: dict[bytes, set[int]] = {}
    for first, last, primary, *_ in await store.call("CLUSTER", "SLOTS"):
        shards.setdefault(primary[2], set()).update(range(first, last + 1))
    return shards
