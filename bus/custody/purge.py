"""Erases deleted content: from the log, from all that was derived from it, and from Redis's files."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

from acmi_bus.bus.core import Engine, keys
from acmi_bus.bus.custody import reconciliation, snapshots
from acmi_bus.bus.custody.rewriting import rewrite_log
from acmi_bus.bus.custody.rows import Deletions, read_rows
from acmi_bus.bus.custody.workspace import OnProgress, Workspace
from acmi_bus.bus.legacy import foreign
from acmi_bus.bus.legacy.key_names import key_name
from acmi_bus.bus.redis import Store
from acmi_bus.bus.redis.safety import idle_info
from acmi_bus.bus.redis.topology import Embedded
from acmi_bus.schemas import limits
from acmi_bus.schemas.errors import Unavailable

_ASIDE_FIELD = re.compile(r"(?P<key>.*) \d+@(?P<position>\d+) \w+", re.DOTALL)


@dataclass(slots=True)
class Purge:
    """What a purge has erased, or would."""

    deleted_keys: int = 0  # ever, whether or not an earlier purge has dealt with them
    events: int = 0
    size_bytes: int = 0
    keys: dict[str, int] = field(default_factory=dict)  # events of each; the 1,000 that have most
    set_aside: int = 0
    left_to_do: list[str] = field(default_factory=list)  # where copies remain that we cannot reach
    only_copies: list[str] = field(default_factory=list)  # in a preview: the backups that it would spare


async def preview(engine: Engine, report: OnProgress) -> Purge:
    found = await _survey(engine, await Deletions.of(engine, report), report)
    found.only_copies = [backup.name for backup in await snapshots.not_superseded(engine)]
    return found


async def purge(space: Workspace) -> Purge:
    """Each step runs even if the one before found nothing, so a second run finishes an interrupted one."""
    engine, store = space.engine, space.store
    deletions = await Deletions.of(engine, space.report)
    found = await _survey(engine, deletions, space.report)
    if not deletions.floors:
        return found
    await rewrite_log(space, deletions.erased, max(deletions.floors.values()), deletions.last)
    # Indexes keep ids and names of deleted events; a replay of the placeholders has none.
    await reconciliation.rebuild(space, spare_shared=True)
    await space.sweep()
    aside = await deleted_aside(store, deletions)
    await store.pipeline([space.fenced("HDEL", store.prefix + keys.ASIDE, name) for name in aside])
    await space.drop(keys.CACHE)
    found.left_to_do = await rewrite_files(store, space.report)
    has_erased = bool(found.events or found.set_aside)
    found.left_to_do += await snapshots.replace_after_purge(engine, deletions.floors, has_erased=has_erased)
    return found


async def _survey(engine: Engine, deletions: Deletions, report: OnProgress) -> Purge:
    found, counts = Purge(len(deletions.floors)), Counter[str]()
    through = max(deletions.floors.values(), default=0)
    async for rows in read_rows(engine.log, 0, through):
        for row in rows:
            if entry := deletions.deleted(row):
                counts[entry.data["key"]] += 1
                found.size_bytes += len(row.stored)
        report("finding deleted content", rows[-1].position, through)
    found.events, found.keys = counts.total(), dict(counts.most_common(limits.PAGE_ROWS))
    found.set_aside = len(await deleted_aside(engine.store, deletions))
    return found


async def deleted_aside(store: Store, deletions: Deletions) -> set[bytes]:
    """What was set aside from a key before that key was deleted."""
    names = set()
    async for name, _ in foreign.fields(store, store.prefix + keys.ASIDE):
        if parts := _ASIDE_FIELD.fullmatch(key_name(name)):
            floor = deletions.floors.get(parts["key"].removeprefix(store.prefix), 0)
            if int(parts["position"]) < floor:
                names.add(name)
    return names


async def rewrite_files(store: Store, report: OnProgress) -> list[str]:
    """Returns what the operator must still do."""
    report("rewriting Redis's files", 0, 0)
    left = []
    with suppress(Unavailable):  # a server that forbids this lets nobody read it either
        await store.call("SLOWLOG", "RESET")
    info = await idle_info(store)
    if "upstash_version" in info:
        return ["delete the database's backups in Upstash's console, since they still hold the content"]
    saves = [("BGREWRITEAOF", "aof_last_bgrewrite_status")] * (info.get("aof_enabled") == "1")
    # The embedded store starts from no snapshot, and `snapshots` checks for room before it makes one.
    if not isinstance(store.topology, Embedded) and await _has_snapshot(store, info):
        saves.append(("BGSAVE", "rdb_last_bgsave_status"))
    for command, status in saves:
        try:
            await store.call(command)
            if (await idle_info(store)).get(status, "ok") != "ok":
                left.append(
                    f"{command} failed, so the old file remains; see Redis's log, then run this again"
                )
        except Unavailable as error:
            left.append(f"have {command} run on the server, whose files still hold the content ({error})")
    if int(info.get("connected_slaves", 0)):
        left.append("run BGREWRITEAOF, BGSAVE and SLOWLOG RESET on each replica, which has its own files")
    return left


async def _has_snapshot(store: Store, info: dict[str, str]) -> bool:
    loaded_one = info.get("aof_enabled") != "1" and int(info.get("rdb_last_load_keys_loaded", 0))
    if int(info.get("rdb_saves", 0)) or loaded_one:
        return True
    try:
        return any((await store.call("CONFIG", "GET", "save"))[1:])
    except Unavailable:
        return True
