"""Import, in an order that is safe wherever it is stopped.

First the store is closed, if the backup's was. Then each tenant gets its consumers' positions, its log, its
other keys and lastly its webhooks, so that no worker finds events without knowing that they were sent.
Tokens come after everything, since they let agents in.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import batched, chain
from typing import Self

from pydantic_core import from_json

from acmi_bus.bus.access import vault
from acmi_bus.bus.consumers.destinations import REGISTRY_CHANGED
from acmi_bus.bus.consumers.removals import Removals
from acmi_bus.bus.consumers.upkeep import even_if_full
from acmi_bus.bus.core import Engine, keys
from acmi_bus.bus.core.listener import wake
from acmi_bus.bus.custody import archiving, census
from acmi_bus.bus.custody.backup_file import Checked, File, Section, check
from acmi_bus.bus.custody.census import Role
from acmi_bus.bus.custody.log_copy import LogCopy
from acmi_bus.bus.custody.pieces import WRITES, KeyWriter, Piece, arguments_of
from acmi_bus.bus.custody.replay import catch_up
from acmi_bus.bus.custody.rows import LOST
from acmi_bus.bus.custody.spool import Spool
from acmi_bus.bus.custody.trimming import trimmed_through
from acmi_bus.bus.custody.unlogged import DESTINATIONS
from acmi_bus.bus.custody.workspace import OnProgress, Workspace
from acmi_bus.bus.legacy.key_names import key_bytes, printable, scan
from acmi_bus.bus.legacy.layout import is_forbidden
from acmi_bus.bus.redis import Command, Store, reads
from acmi_bus.schemas.errors import Conflict, Unavailable, quoted

_KEYS_AT_ONCE = 500
_BEGUN, _DONE = 1, 2


class Imported(int):
    """The number of events, with what else was restored."""

    tenants: list[str | None]
    keys: int  # beside the log
    every_tenant: bool  # whether the file came from `export_all`
    needs_tokens: bool  # either store has had a token, so a server now admits nobody without one


class _Journal:
    """Lets a second run of the same backup go on where the first was stopped."""

    def __init__(self, store: Store, key: str, backup: int) -> None:
        self._store = store
        self._key = key
        self._backup = backup
        self.steps: dict[str, int] = {}  # as earlier runs left them
        self.has_notes = False

    async def load(self) -> Self:
        for name, value in reads.pairs(await self._store.call("HGETALL", self._key)):
            backup, _, step = name.decode().partition(" ")
            if backup == str(self._backup):
                self.steps[step], self.has_notes = int(value), True
        return self

    def noting(self, step: str, value: int) -> Command:
        return ("HSET", self._key, f"{self._backup} {step}", value)

    async def note(self, step: str, value: int) -> None:
        await self._store.call(*even_if_full(*self.noting(step, value)))
        self.has_notes = True

    async def remove(self) -> None:
        await self._store.call("DEL", self._key)


async def restore(engine: Engine, file: File, report: OnProgress) -> Imported:
    with Spool.open() as spool:
        backup = await check(file, spool, report)
        revocations = engine.shared(vault.Vault).revocations
        if revocations and revocations.has_had_tokens():  # perhaps in a store that has been moved aside
            backup.contents = backup.contents._replace(needs_tokens=True)
        if backup.contents.every_tenant:
            journal = _Journal(engine.shared(vault.Vault).store, census.STORE_JOURNAL, backup.crc)
        else:
            journal = _Journal(engine.store, engine.store.prefix + census.JOURNAL, backup.crc)
            backup.tenants[0].tenant = engine.settings.tenant
        await _Import(engine, backup, spool, await journal.load(), report).run()
    restored = Imported(sum(section.last.position for section in backup.tenants))
    restored.tenants = [section.tenant for section in backup.tenants]
    restored.keys = sum(section.keys for section in [*backup.tenants, backup.credentials or Section()])
    restored.every_tenant, restored.needs_tokens = backup.contents
    return restored


def _step_of(section: Section) -> str:
    return f"tenant {section.tenant or ''}"


@dataclass
class _Import:
    _engine: Engine
    _backup: Checked
    _spool: Spool
    _journal: _Journal
    _report: OnProgress

    async def run(self) -> None:
        backup, journal = self._backup, self._journal
        unfinished = [section for section in backup.tenants if journal.steps.get(_step_of(section)) != _DONE]
        await self._check_store(unfinished)
        if backup.contents.needs_tokens:
            await journal.note("closed", _BEGUN)
            await self._require_tokens()
        for section in unfinished:
            async with self._engine.of_tenant(section.tenant) as engine:
                await self._restore_tenant(engine, section)
        if backup.credentials:
            await self._restore_credentials(backup.credentials)
        await journal.remove()

    @property
    def _elsewhere(self) -> str:
        if not self._backup.contents.every_tenant:
            return "import into a new ACMI_TENANT_ID, ACMI_HOME or Redis database. Nothing was imported"
        outcome = "Part of the backup is here" if self._journal.has_notes else "Nothing was imported"
        return f"import into a new ACMI_HOME or Redis database. {outcome}"

    async def _check_store(self, unfinished: list[Section]) -> None:
        backup, engine = self._backup, self._engine
        if engine.store.topology.is_cluster and any(section.tenant is None for section in backup.tenants):
            raise Conflict(
                "this backup holds the default tenant, and on Redis Cluster each tenant needs a name; "
                "export the tenants one at a time. Nothing was imported"
            )
        for section in unfinished:
            async with engine.of_tenant(section.tenant) as its_engine:
                await self._check_tenant(its_engine, section)
        if backup.credentials and not self._journal.steps and await engine.shared(vault.Vault).revision():
            raise Conflict(
                f"this store has had tokens, and the backup's could undo a revocation; {self._elsewhere}"
            )

    async def _check_tenant(self, engine: Engine, section: Section) -> None:
        store, last = engine.store, section.last
        who = "this tenant"
        if self._backup.contents.every_tenant:
            who = f"the tenant {section.tenant!r}" if section.tenant else "the default tenant"
        head, is_begun = await engine.log.head(), _step_of(section) in self._journal.steps
        if is_begun and (not head or await engine.log.holds(last)):
            return
        if head and last.position and await engine.log.holds(last):
            raise Conflict(f"{who} already holds every event of this backup. Nothing was imported")
        if head:
            raise Conflict(
                f"{who} has {head:,} events of its own, and logs cannot be mixed; {self._elsewhere}"
            )
        is_used = await store.fetch(reads.any_exist(keys.CHECKPOINTS, keys.FAMILIES))
        async for names in scan(store, store.prefix, "acmi:*"):
            if is_used := is_used or any(not name.startswith(census.MIRROR_STATE) for name in names):
                break
        if is_used:
            raise Conflict(
                f"{who} has no log, but holds ACMI keys that a backup would mix with; {self._elsewhere}"
            )
        if name := await self._first_existing(store, section):
            raise Conflict(
                f"{who} has its own {quoted(printable(name))}, which is in the backup too; "
                f"stop whatever wrote it, and {self._elsewhere}"
            )

    async def _first_existing(self, store: Store, section: Section) -> str | None:
        firsts = (piece.key for piece in self._pieces(section) if piece.is_first)
        for names in batched(firsts, _KEYS_AT_ONCE, strict=False):
            found = await store.pipeline([("EXISTS", key_bytes(store.prefix + name)) for name in names])
            if any(found):
                return names[found.index(1)]
        return None

    async def _require_tokens(self) -> None:
        try:
            await self._engine.shared(vault.Vault).require_tokens()
        except Unavailable as error:
            if not is_forbidden(error):  # a server with this Redis user admits nobody anyway
                raise

    async def _restore_tenant(self, engine: Engine, section: Section) -> None:
        async with Workspace.open(engine, self._report) as space:
            writer, now_ms, written = KeyWriter(space, section.last.position), time.time() * 1000, 0

            def chosen(is_wanted: Callable[[str], bool]) -> Iterator[Piece]:
                nonlocal written
                is_taken = False
                for piece in self._pieces(section):
                    if piece.is_first:
                        is_taken = is_wanted(piece.key) and not 0 < piece.expires_at < now_ms
                        written += is_taken
                    if is_taken:
                        self._report("importing other keys", written, section.keys)
                        yield piece

            needs_log = section.last.position and not await engine.log.head()
            copy = await self._copy_log(space, section) if needs_log else None
            await self._check_tenant(engine, section)
            await self._journal.note(_step_of(section), _BEGUN)
            if copy:
                await space.drop(keys.idempotency(""))  # any that are left name positions of a lost log
            await writer.write(chosen(_comes_before_log))
            if copy and not await copy.swap():
                raise Conflict(
                    f"something wrote to the tenant during the import; stop it, or {self._elsewhere}"
                )
            # The views come first, since replaying a deletion removes what other programs wrote there.
            await catch_up(space, trimming=True)
            await archiving.seal(engine, await trimmed_through(engine.store), self._report)
            views = await census.view_families(engine.store)
            await writer.write(chosen(lambda name: census.role_of(name) in (Role.FLEET, Role.UNRELATED)))
            await writer.write(
                chosen(lambda name: census.role_of(name, views) is Role.STATE and not _comes_before_log(name))
            )
            await _restore_destinations(engine, writer, chosen(DESTINATIONS.__contains__))
            await wake(engine.store, REGISTRY_CHANGED)  # a worker may be waiting already
            if not await engine.log.confirm(section.last):
                raise Unavailable(LOST)
            await self._journal.note(_step_of(section), _DONE)

    async def _copy_log(self, space: Workspace, section: Section) -> LogCopy:
        copy = LogCopy(space)
        for fields in self._spool.read(section.start, section.keys_start):
            await copy.add(fields)
            self._report("importing", copy.last.position, section.last.position)
        return copy

    async def _restore_credentials(self, section: Section) -> None:
        """Grants are worthless until their tokens follow. A second run must not revive what was revoked."""
        credentials, done = self._engine.shared(vault.Vault), self._journal.steps.get("credentials", 0)
        in_order = chain(
            (piece for piece in self._pieces(section) if piece.key != vault.TOKENS),
            (piece for piece in self._pieces(section) if piece.key == vault.TOKENS),
        )
        writes = ((piece.key, write) for piece in in_order for write in _writes_of(piece))
        for number, (key, write) in enumerate(writes, 1):
            if number > done:
                if key == vault.TOKENS and credentials.revocations:
                    write += credentials.revocations.removals()
                noted = self._journal.noting("credentials", number)
                await credentials.store.pipeline([("MULTI",), *write, noted, ("EXEC",)])
                self._report("importing credentials", number, 0)
        await credentials.announce_change()

    def _pieces(self, section: Section) -> Iterator[Piece]:
        return map(Piece._make, self._spool.read(section.keys_start, section.end))


async def _restore_destinations(engine: Engine, writer: KeyWriter, pieces: Iterator[Piece]) -> None:
    """One that was removed here is never written, since a waiting worker would deliver to it at once."""
    noted = [] if engine.settings.redis_url else Removals(engine.settings.home).all()
    removals = [removal for removal in noted if removal.prefix == engine.store.prefix]
    removed = {(removal.registry, removal.name.encode(), removal.id) for removal in removals}
    kept: dict[str, Piece] = {}
    for piece in pieces:
        for row in piece.rows:
            if (piece.key, row[0], from_json(row[1]).get("id", "")) not in removed:
                kept.setdefault(piece.key, Piece(piece.key, piece.kind, [])).rows.append(row)
    await writer.write(kept.values())
    for removal in removals:  # its consumer came before the log
        await engine.store.call(*removal.command())


def _comes_before_log(name: str) -> bool:
    return name == keys.TRIMMED_THROUGH or (
        census.role_of(name) is Role.DELIVERY and name not in DESTINATIONS
    )


def _writes_of(piece: Piece) -> Iterator[list[Command]]:
    key = key_bytes(piece.key)
    command = "SET" if piece.kind == "string" and piece.is_first else WRITES[piece.kind]
    expiry: list[Command] = [("PEXPIREAT", key, piece.expires_at)] if piece.expires_at else []
    return ([(command, key, *arguments), *expiry] for arguments in arguments_of(piece.kind, piece.rows))
