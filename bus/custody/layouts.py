"""Where the versions of acmi-mcp, and the scripts around it, put their keys."""

import re
from collections.abc import Iterable, Sequence

from acmi_bus.bus.coordination.work.items import KEY_PREFIX as WORK_KEYS
from acmi_bus.bus.coordination.work.items import document_keys
from acmi_bus.bus.core import Engine
from acmi_bus.bus.legacy.key_names import scan
from acmi_bus.bus.legacy.layout import LayoutCheck, has_keys
from acmi_bus.bus.redis import Store
from acmi_bus.schemas import ids, limits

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
    return tuple(sorted({tenant async for names in scan(source, prefix) for tenant in tenants_in(names)}))


def tenants_in(names: Iterable[str]) -> set[str]:
    matches = (
        _NESTED[0].fullmatch(name) or _NESTED[1].fullmatch(name) for name in names if name.count(":") > 2
    )
    return {match[1] for match in matches if match and not match[1].endswith(":notion-sync:")}


def is_nested(name: str, tenants: tuple[str, ...]) -> bool:
    """`client:ada:profile` is an entity's key even where there is a tenant called `client:ada`."""
    return name.startswith(tenants) and not _PLAIN.fullmatch(name)


def slot_of(key: str) -> str | None:
    """Also "list". None for a key that the log cannot hold."""
    if not key.isprintable() or len(key) > limits.KEY_CHARACTERS:
        return None
    return "list" if ids.is_list_key(key) else ids.split_key(key)[1]


def work_documents(key: str) -> Sequence[str]:
    """A work item's profile and signals, if the key is either.

    They join the log together, since with only one there, a finished item could be handed out.
    """
    slot = slot_of(key)
    if not key.startswith(WORK_KEYS) or slot not in ("profile", "signals"):
        return ()
    return document_keys(key.removeprefix(WORK_KEYS).removesuffix(f":{slot}"))
