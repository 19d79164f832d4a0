"""Export: one tenant, or the whole store, streamed to a file."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from acmi_bus.bus.access import vault
from acmi_bus.bus.consumers import keys as consumer_keys
from acmi_bus.bus.core import Engine, Handle, keys
from acmi_bus.bus.core.caller import Caller
from acmi_bus.bus.custody import census
from acmi_bus.bus.custody.backup_file import File, check, writing
from acmi_bus.bus.custody.backup_format import BackupWriter, Contents, Tenant
from acmi_bus.bus.custody.bridge.bridge import Bridge
from acmi_bus.bus.custody.census import Census, Role
from acmi_bus.bus.custody.pieces import KeyReader, Piece
from acmi_bus.bus.custody.rows import Deletions, read_rows
from acmi_bus.bus.custody.spool import Spool
from acmi_bus.bus.custody.unlogged import Unlogged
from acmi_bus.bus.custody.workspace import OnProgress
from acmi_bus.bus.legacy.key_names import printable, scan
from acmi_bus.bus.legacy.layout import is_forbidden
from acmi_bus.bus.legacy.sharing import BRIDGE
from acmi_bus.schemas.errors import Conflict, InvalidArgument, Unavailable

_NAMED = 10
_MAX_PROBLEMS = 100
_STATE_IN_WORDS: dict[str | None, str] = {
    consumer_keys.WEBHOOKS: "webhooks",
    consumer_keys.NOTIFIERS: "notifiers",
    consumer_keys.CONSUMERS: "consumers' positions",
    keys.family(consumer_keys.parked("")): "parked events",
    keys.family(consumer_keys.retries("")): "parked events",
    keys.family(keys.idempotency("")): "idempotency keys",
    BRIDGE: "the bridge's switch",
    keys.SHARED: "the bridge's switch",
    keys.UNSHOWN: "the bridge's switch",
    keys.ASIDE: "set-aside values",
    census.MIRROR_STATE: "the Notion mirror's state",
}


@dataclass(slots=True)
class Exported:
    events: int = 0
    erased: int = 0  # deleted since they were written, so the file has placeholders for them
    foreign_keys: int = 0  # of unrelated applications, which `export_all` found and left out
    keys: int = 0  # that the file holds beside the log, whole or in part
    tenants: list[str | None] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # in words
    holds_secrets: bool = False


async def export(engine: Engine, file: File, report: OnProgress, *, overwrite: bool) -> Exported:
    if not overwrite:
        await _check_replaceable(engine, file, report, every_tenant=False)
    others = (await Census.of(engine)).tenants - {engine.settings.tenant}
    with writing(file) as stream, Spool.open() as spool:
        job = _Export(stream, report)
        unlogged = Unlogged(engine, spool, report, job.leave_out)
        await unlogged.read_ahead(with_state=False)
        deletions = await Deletions.of(engine, report)
        contents, events = Contents(needs_tokens=await _has_had_tokens(engine)), deletions.last.position
        # Version 1 holds a bare log, and older releases can open it.
        is_bare = not spool.size_bytes and not contents.needs_tokens
        writer = BackupWriter(events if is_bare else contents)
        stream.write(writer.header if is_bare else writer.header + writer.tenant(Tenant(None, events)))
        await job.write_tenant(engine, writer, deletions, unlogged)
        if not is_bare:
            stream.write(writer.end())
    state = {_STATE_IN_WORDS.get(family, f"the state in {family}") for family in unlogged.passed_over}
    job.exported.left_out[:0] = [
        *([_tenants_in_words(others)] if others else []),
        *(["tokens"] if contents.needs_tokens else []),
        *sorted(map(printable, state)),
    ]
    return job.exported


async def export_all(
    engine: Engine, file: File, report: OnProgress, *, include: Sequence[str], overwrite: bool
) -> Exported:
    if isinstance(include, str):
        raise InvalidArgument('give a list of patterns, such as ["myapp:*"]', field="include")
    if include and engine.store.topology.is_cluster:
        raise InvalidArgument("on Redis Cluster, only the keys of tenants can be backed up", field="include")
    if not overwrite:
        await _check_replaceable(engine, file, report, every_tenant=True)
    if engine.settings.redis_url is None:  # the embedded store is nobody else's
        include = ["*"]
    credentials = engine.shared(vault.Vault)
    found = await Census.of(engine, include)
    contents = Contents(every_tenant=True, needs_tokens=await credentials.revision() is not None)
    with writing(file) as stream:
        job, writer = _Export(stream, report), BackupWriter(contents)
        stream.write(writer.header)
        for tenant in sorted(found.tenants, key=lambda name: name or ""):
            async with engine.of_tenant(tenant) as its_engine:
                await job.write_whole_tenant(its_engine, writer, include)
        if contents.needs_tokens:  # last, so that what is revoked meanwhile stays revoked
            stream.write(writer.credentials())
            reader = KeyReader(credentials.store, "", job.leave_out)
            async for names in scan(credentials.store, "", vault.key("*")):
                wanted = [name for name in names if census.role_of(name) is Role.CREDENTIAL]
                async for piece in reader.read([name for name in wanted if name != vault.REVISION]):
                    job.write_pieces(writer, [piece])
        elif await credentials.revision() is not None:
            raise Unavailable("the store's first token was made during the export; run it again")
        stream.write(writer.end())
    exported = job.exported
    exported.holds_secrets, exported.foreign_keys = True, found.unrelated.total()
    if found.unrelated:
        groups = [group for group, _ in found.unrelated.most_common() if group]
        exported.left_out.append(f"{exported.foreign_keys:,} of other applications' keys ({_some(groups)})")
    return exported


class _Export:
    def __init__(self, stream: IO[bytes], report: OnProgress) -> None:
        self.exported = Exported()
        self._stream = stream
        self._report = report

    def leave_out(self, what: str) -> None:
        left_out = self.exported.left_out
        if len(left_out) <= _MAX_PROBLEMS:
            left_out.append(printable(what) if len(left_out) < _MAX_PROBLEMS else "more of the like")

    async def write_whole_tenant(self, engine: Engine, writer: BackupWriter, include: Sequence[str]) -> None:
        tenant = engine.settings.tenant
        await Bridge(Handle(engine, Caller())).try_to_catch_up()
        with Spool.open() as spool:
            unlogged = Unlogged(engine, spool, self._report, self.leave_out)
            await unlogged.read_ahead(with_state=True, include=() if tenant else include)
            deletions = await Deletions.of(engine, self._report)
            self._stream.write(writer.tenant(Tenant(tenant, deletions.last.position)))
            await self.write_tenant(engine, writer, deletions, unlogged)
        async for piece in unlogged.read_deliveries(deletions):
            self.write_pieces(writer, [piece])
        await deletions.check_log_unchanged(engine.log)

    async def write_tenant(
        self, engine: Engine, writer: BackupWriter, deletions: Deletions, unlogged: Unlogged
    ) -> None:
        exported, events = self.exported, deletions.last.position
        async for rows in read_rows(engine.log, 0, events):
            kept = list(map(deletions.erased, rows))
            exported.erased += sum(new is not old for new, old in zip(kept, rows, strict=True))
            if rows[-1].position == events:  # a file that mixes two histories must not look whole
                await deletions.check_log_unchanged(engine.log)
            unlogged.follow(rows)
            self._stream.write(b"".join(map(writer.line, kept)))
            self._report("exporting", rows[-1].position, events)
        exported.events += events
        exported.tenants.append(engine.settings.tenant)
        self.write_pieces(writer, unlogged.read_earlier())

    def write_pieces(self, writer: BackupWriter, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            self._stream.write(writer.piece(piece))
            self.exported.keys += piece.is_first
            self._report("exporting other keys", self.exported.keys, 0)


async def _has_had_tokens(engine: Engine) -> bool:
    try:
        return await engine.shared(vault.Vault).revision() is not None
    except Unavailable as error:
        if not is_forbidden(error):
            raise
        return True  # the safe guess


async def _check_replaceable(engine: Engine, file: File, report: OnProgress, *, every_tenant: bool) -> None:
    """An export from the wrong store, or from one that has lost its log, must not destroy a good backup."""
    if (
        not isinstance(file, str | os.PathLike)
        or not (path := Path(file)).is_file()
        or not path.stat().st_size
    ):
        return
    try:
        earlier = await check(path, None, report)
    except InvalidArgument:
        is_earlier = False
    else:
        was_whole = earlier.contents.every_tenant
        is_earlier = every_tenant or not was_whole
        if earlier.credentials and not await _has_had_tokens(engine):
            is_earlier = False
        for section in earlier.tenants:
            tenant = section.tenant if was_whole else engine.settings.tenant
            if is_earlier := is_earlier and (tenant is not None or not engine.store.topology.is_cluster):
                async with engine.of_tenant(tenant) as its_engine:
                    is_earlier = await its_engine.log.holds(section.last)
    if not is_earlier:
        of = "store" if every_tenant else "log alone"
        raise Conflict(
            f"{path} exists, and is not an earlier backup of this {of}; choose another name, or give this",
            field="overwrite",
        )


def _tenants_in_words(tenants: set[str | None]) -> str:
    names = sorted(tenant or "(default)" for tenant in tenants)
    return f"the tenant{'s' * (len(names) > 1)} {_some(names)}"


def _some(names: Sequence[str]) -> str:
    more = ", and more" * (len(names) > _NAMED)
    return printable(", ".join(name[:80] for name in names[:_NAMED])) + more
