"""Making, rotating and restoring the embedded store's own backups.

They are Redis's snapshots and not exports: a forked child writes every tenant at one instant, with tokens and
other programs' keys, while the server goes on answering, and a restore replays nothing.
"""

from __future__ import annotations

import asyncio
import hashlib
import json
import shutil
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

import anyio.to_thread

from acmi_bus.bus.access import vault
from acmi_bus.bus.consumers.removals import Removals
from acmi_bus.bus.core import Engine, Mark, keys
from acmi_bus.bus.custody import archiving
from acmi_bus.bus.custody.workspace import Workspace
from acmi_bus.bus.legacy.key_names import scan
from acmi_bus.bus.redis import Store, files
from acmi_bus.bus.redis.backups import Backup, BackupFolder
from acmi_bus.bus.redis.embedded import EmbeddedServer, Restored
from acmi_bus.bus.redis.safety import idle_info, server_facts
from acmi_bus.bus.redis.settings import Settings
from acmi_bus.bus.redis.topology import Embedded
from acmi_bus.schemas.errors import BusError, InvalidArgument, StoreFull, Unavailable
from acmi_bus.schemas.ids import DOCTOR_TENANT
from acmi_bus.schemas.limits import MIB

CHORE = "backup"
KEPT = 3

_PURGE = "purged"
_SPARE_BYTES = 1024 * MIB  # or a tenth of a small disk
_POLL_S = 0.05
_POLLS = 72_000  # an hour


async def back_up(engine: Engine) -> Backup | None:
    """None if no tenant has an event, since such a store has nothing to lose."""
    if not isinstance(topology := engine.store.topology, Embedded):
        raise InvalidArgument("a Redis URL is set, and only the embedded store keeps backups of its own")
    await engine.log.head()  # starts the store, which makes its folder
    async with _folder_lock(topology.server):
        made = await _add(engine, topology.server)
        topology.schedule.note(CHORE, None)
        return made


def restore_backup(settings: Settings, name: str | None = None) -> Restored:
    """Take the embedded store back to a backup, by default the newest. What is replaced becomes a backup.

    Revoked tokens, and removed webhooks and notifiers, stay so. It blocks, and works on a store that
    cannot start.
    """
    server = EmbeddedServer(settings.home, program=settings.store_program)
    home = settings.home
    return server.restore(
        name, lambda backup: [*Removals(home).after_restore(backup), *vault.after_restore(home)]
    )


async def replace_after_purge(engine: Engine, floors: Mapping[str, int], *, has_erased: bool) -> list[str]:
    """Returns what is left to do.

    A purge that is only repeated replaces none, but one that finishes an interrupted purge does.
    """
    if not has_erased and are_replaced(engine, floors, _PURGE):
        return await _spared(engine)
    return (await replace_superseded(engine, floors, _PURGE))[1]


async def replace_superseded(
    engine: Engine, floors: Mapping[str, int], job: str
) -> tuple[list[Backup], list[str]]:
    """A snapshot cannot be edited, so a new one replaces these. Returns them, and what is left to do."""
    if not isinstance(topology := engine.store.topology, Embedded):
        return [], []
    async with _folder_lock(server := topology.server):
        replaced, left = await superseded(engine), await _spared(engine)
        return replaced, left + await _replace(engine, server, replaced, floors, job)


async def _spared(engine: Engine) -> list[str]:
    folder = BackupFolder(engine.settings.home).path
    return [
        f"delete {folder / backup.name} once you no longer need it; "
        "it was spared because it may hold events that the store has lost"
        for backup in await not_superseded(engine)
    ]


async def superseded(engine: Engine) -> list[Backup]:
    """The backups whose every event the store still has."""
    if isinstance(topology := engine.store.topology, Embedded) and (backups := topology.server.backups.all()):
        return (await _survey(engine, backups))[1]
    return []


async def not_superseded(engine: Engine) -> list[Backup]:
    """The backups that may be the only copy of events which the store has lost."""
    if not isinstance(topology := engine.store.topology, Embedded):
        return []
    covered = await superseded(engine)
    return [backup for backup in topology.server.backups.all() if backup not in covered]


def are_replaced(engine: Engine, floors: Mapping[str, int], job: str) -> bool:
    """Whether a job that erased up to these positions has already reached the backups, or there are none."""
    if not isinstance(topology := engine.store.topology, Embedded):
        return True
    done = _done_file(engine, topology.server, job)
    return done.exists() and done.read_text() == _digest(floors)


async def _replace(
    engine: Engine, server: EmbeddedServer, earlier: list[Backup], floors: Mapping[str, int], job: str
) -> list[str]:
    done, left, made = _done_file(engine, server, job), [], None
    done.unlink(missing_ok=True)
    if earlier:
        with suppress(Unavailable):  # it may fit once the others are gone
            made = await _add(engine, server)
        for backup in filter(earlier.__contains__, server.backups.all()):
            server.backups.remove(backup)
        try:
            if not made:
                await _add(engine, server)
        except Unavailable as error:
            left.append(f"run `acmi-bus backups make`, since the store now has no backup ({error})")
    done.touch(0o600)
    done.write_text(_digest(floors))
    return left


def _done_file(engine: Engine, server: EmbeddedServer, job: str) -> Path:
    return server.backups.path / f".{job}-{engine.settings.tenant or ''}"


def _digest(floors: Mapping[str, int]) -> str:
    return hashlib.sha256(json.dumps(sorted(floors.items())).encode()).hexdigest()


async def reaching(engine: Engine, position: int) -> list[Backup]:
    """Newest first, the backups that had this very log whole as far as a position."""
    if not isinstance(topology := engine.store.topology, Embedded):
        return []
    tenant = engine.settings.tenant or ""
    ends = [(backup, Mark(*backup.heads.get(tenant, (0, "")))) for backup in topology.server.backups.all()]
    return [backup for backup, end in ends if end.position >= position and await engine.log.holds(end)]


@asynccontextmanager
async def opened(engine: Engine, backup: Backup) -> AsyncIterator[Engine]:
    """An engine on a copy of a backup, which a second server holds during the block."""
    settings = engine.settings
    own = EmbeddedServer(settings.home)
    async with _folder_lock(own):
        home = own.backups.path / ".old-opened"  # so that it is swept away, even if we are killed
        server = EmbeddedServer(home, program=settings.store_program)
        other = Engine(replace(settings, home=home, starts_store=False), engine.registry)
        try:
            await anyio.to_thread.run_sync(server.start_from, own.backups, backup, settings.timeout_s)
            yield other
        finally:
            with anyio.CancelScope(shield=True):
                await other.close()
                await anyio.to_thread.run_sync(server.stop)
            own.sweep()


async def tenants_of(store: Store) -> set[str]:
    """Those that have a log; "" for no tenant. That of `doctor` does not count."""
    names = [name async for page in scan(store, "", f"*{keys.LOG}") for name in page]
    return {tenant for name in names if (tenant := keys.tenant_of_log(name)) is not None} - {DOCTOR_TENANT}


@asynccontextmanager
async def _folder_lock(server: EmbeddedServer) -> AsyncIterator[None]:
    files.make_private(server.backups.path)
    with files.explained(server.backups.path):
        for _ in range(_POLLS):
            with files.try_lock(server.backups.lock) as lock:
                if lock is not None:
                    server.sweep()
                    yield
                    return
            await asyncio.sleep(_POLL_S)
    raise Unavailable(f"another process has held {server.backups.lock} for an hour")


async def _add(engine: Engine, server: EmbeddedServer) -> Backup | None:
    heads, covered = await _survey(engine, server.backups.all())
    if heads is None:
        return None
    try:
        await _check_room(engine.store, server)
    except StoreFull:
        for backup in covered[1:]:  # the store itself needs the room more
            server.backups.remove(backup)
        await _check_room(engine.store, server)
    Removals(engine.settings.home).begin()
    snapshot = await _save(engine.store, server)
    made = await anyio.to_thread.run_sync(server.backups.add, snapshot, server.writer(), heads)
    for backup in covered[KEPT - 1 :]:
        server.backups.remove(backup)
    return made


async def _survey(
    engine: Engine, backups: list[Backup]
) -> tuple[dict[str, tuple[int, str]] | None, list[Backup]]:
    """The end of each log that is whole, and the backups whose every event the store still has.

    Only those may be rotated away. The others are what is left of a store that was emptied or damaged.
    """
    tenants = await tenants_of(engine.store)
    heads: dict[str, tuple[int, str]] = {}
    held = {backup.name: 0 for backup in backups}
    for tenant in tenants:
        async with engine.of_tenant(tenant) as other:
            if (last := await _end_if_whole(other)) is None:
                continue  # it is saved all the same, and must not cost the others their backup
            heads[tenant] = (last.position, last.stamp)
            for backup in backups:
                if tenant in backup.heads:
                    held[backup.name] += await other.log.holds(Mark(*backup.heads[tenant]))
    covered = [each for each in backups if each.sha256 and held[each.name] == len(each.heads)]
    return (heads if tenants else None), covered


async def _end_if_whole(engine: Engine) -> Mark | None:
    with suppress(BusError, ValueError):
        _, head = await engine.log.extent()
        if not await archiving.damage(Workspace(engine, None)):  # it only reads, so it needs no lock
            (last,) = (await engine.log.tail(head - 1, 1)).entries()
            return last.mark
    return None


async def _check_room(store: Store, server: EmbeddedServer) -> None:
    """A snapshot is smaller than the memory that it copies. As much again must remain, for an AOF rewrite."""
    size_bytes = (await server_facts(store)).used_memory_bytes
    for folder in (server.folder, server.backups.path):  # the second may be a link to another disk
        disk = shutil.disk_usage(folder)
        if disk.free < (needed := size_bytes + max(size_bytes, min(_SPARE_BYTES, disk.total // 10))):
            raise StoreFull(
                f"a backup needs {needed / MIB:,.1f} MiB free on the disk of {folder}, "
                f"which has {disk.free / MIB:,.1f} MiB"
            )


async def _save(store: Store, server: EmbeddedServer) -> Path:
    """A snapshot that somebody else began earlier may hold what has been purged since, so it will not do."""
    snapshot = server.snapshot
    await idle_info(store)
    snapshot.unlink(missing_ok=True)
    await store.call("BGSAVE")
    if (await idle_info(store)).get("rdb_last_bgsave_status") != "ok" or not snapshot.exists():
        raise Unavailable(f"Redis could not write a snapshot; see {server.folder / 'redis.log'}")
    return snapshot
