"""Where the versions of acmi-mcp, and the scripts around it, put their keys."""

import re

from acmi_bus.bus.core import Engine
from acmi_bus.bus.custody.workspace import scan
from acmi_bus.bus.legacy.layout import LayoutCheck, has_keys
from acmi_bus.bus.redis import Store
from acmi_bus.schemas import ids

_USUAL = "agent|thread|work"
_SLOT = "|".join((*ids.SLOTS, "active_threads"))
_PLAIN = re.compile(rf"[^:]+:[^:]+:(?:{_SLOT})")
# What follows a prefix is `namespace:id:slot`. These have a tenant in front of that, and are not an odd id.
_NESTED = (
    re.compile(rf"((?:tenant|workspace):[^:]+:)[^:]+:.+:(?:{_SLOT})"),
    re.compile(rf"(?!(?:{_USUAL}|user|registry|notion-sync):)(.+?:)(?:{_USUAL}):.+:(?:{_SLOT})"),
)


async def default_prefix(source: Store, engine: Engine, *, elsewhere: bool) -> str:
    if elsewhere:
        tenant = engine.settings.tenant
        own = f"{tenant}:acmi:"
        return own if tenant and await has_keys(source, own) else "acmi:"
    inherited = engine.shared(LayoutCheck).inherited_prefix
    return inherited if inherited and await has_keys(source, inherited) else f"{engine.store.prefix}acmi:"


async def nested_tenants(source: Store, prefix: str) -> tuple[str, ...]:
    """What follows `prefix` in the keys of each other tenant that lives under it."""
    found = set()
    async for names in scan(source, prefix):
        for name in names:
            if name.count(":") > 2 and (match := _NESTED[0].fullmatch(name) or _NESTED[1].fullmatch(name)):
                found.add(match[1])
    return tuple(sorted(tenant for tenant in found if not tenant.endswith(":notion-sync:")))


def is_nested(name: str, tenants: tuple[str, ...]) -> bool:
    """`client:ada:profile` is an entity's key even where there is a tenant called `client:ada`."""
    return name.startswith(tenants) and not _PLAIN.fullmatch(name)
