"""Export and import: the whole log, streamed to or from a file."""

import asyncio
import marshal
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from acmi_bus.bus.core import Engine, Mark, keys
from acmi_bus.bus.core.chunks import chunks
from acmi_bus.bus.core.log import BATCH_ENTRIES
from acmi_bus.bus.custody.backup_format import BackupReader, BackupWriter
from acmi_bus.bus.custody.replay import catch_up
from acmi_bus.bus.custody.rows import Deletions, LogCopy, fields_of, read_rows
from acmi_bus.bus.custody.workspace import OnProgress, Workspace, key_bytes, scan, unreported
from acmi_bus.bus.redis import reads
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.errors import Conflict, InvalidArgument, Unavailable

File = str | os.PathLike[str] | IO[bytes]

_BATCH_BYTES = 2 * limits.MIB
_LENGTH_BYTES = 4
_SHARED_SLOTS = ("sessions", "active_context")
_MIRROR_STATE = "acmi:notion-sync:"
_ELSEWHERE = "import into a new ACMI_TENANT_ID, ACMI_HOME or Redis database. Nothing was imported"


@dataclass(slots=True)
class Exported:
    events: int
    erased: int = 0  # deleted since they were written, so the file has placeholders for them
    foreign_keys: int = 0  # that the log knows nothing of, so the file lacks them


async def export(engine: Engine, file: File, report: OnProgress, *, overwrite: bool) -> Exported:
    try:
        if not isinstance(file, str | os.PathLike):
            return await _write(engine, file, report)
        path = Path(file)
        if path.exists() and not path.is_file():  # a pipe or a device
            with path.open("wb") as stream:
                return await _write(engine, stream, report)
        if not overwrite:
            await _check_replaceable(engine, path)
        with _replacing(path.resolve()) as stream:
            return await _write(engine, stream, report)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InvalidArgument(f"cannot write {_name(file)}: {error.strerror}", field="file") from error


def _name(file: File) -> str:
    return os.fspath(file) if isinstance(file, str | os.PathLike) else "the stream"


async def _write(engine: Engine, file: IO[bytes], report: OnProgress) -> Exported:
    deletions = await Deletions.of(engine, report)
    exported = Exported(deletions.last.position)
    writer = BackupWriter(exported.events)
    file.write(writer.header)
    async for rows in read_rows(engine.log, 0, exported.events):
        kept = list(map(deletions.erased, rows))
        exported.erased += sum(new is not old for new, old in zip(kept, rows, strict=True))
        if rows[-1].position == exported.events:  # a file that mixes two histories must not look whole
            await deletions.check_log_unchanged(engine.log)
        file.write(b"".join(map(writer.line, kept)))
        report("exporting", rows[-1].position, exported.events)
    file.flush()
    exported.foreign_keys = await _count_foreign_keys(engine)
    return exported


async def _check_replaceable(engine: Engine, path: Path) -> None:
    """An export from the wrong store, or from one that has lost its log, must not destroy a good backup."""
    if not path.exists() or not path.stat().st_size:
        return
    try:
        is_earlier = await engine.log.holds(await _check(path, None, unreported))
    except InvalidArgument:
        is_earlier = False
    if not is_earlier:
        raise Conflict(
            f"{path} exists, and is not an earlier backup of this log; choose another name, or give this",
            field="overwrite",
        )


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    """The file appears whole or not at all, and only its owner can read it."""
    descriptor, partial = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.", suffix=".partial")
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            os.fsync(descriptor)
        Path(partial).replace(path)
    finally:
        Path(partial).unlink(missing_ok=True)


async def _count_foreign_keys(engine: Engine) -> int:
    store, count = engine.store, 0
    async for names in scan(store, store.prefix, "acmi:*"):
        # The log gives lists and sessions their members without taking over the key.
        names = [name for name in names if not (name.startswith(_MIRROR_STATE) or name.endswith(":list"))]
        asked = [key_bytes(name) for name in names if ids.split_key(name)[1] not in _SHARED_SLOTS]
        documents, owned = store.prefix + keys.DOCUMENTS, store.prefix + keys.OWNED
        are_documents = await store.pipeline([("HEXISTS", documents, name) for name in asked])
        are_owned = await store.pipeline([("SISMEMBER", owned, name) for name in asked])
        count += len(asked) - sum(map(max, are_documents, are_owned, strict=True))
    return count


async def restore(engine: Engine, file: File, report: OnProgress) -> int:
    # What was checked is kept aside, so a pipe works too and a file cannot change between check and use.
    with tempfile.TemporaryFile() as checked:
        last = await _check(file, checked, report)
        await _check_empty(engine, last)
        if not last.position:
            return 0
        async with Workspace.open(engine, report) as space:
            checked.seek(0)
            copy = LogCopy(space)
            while copy.last != last:
                await copy.add(marshal.loads(checked.read(int.from_bytes(checked.read(_LENGTH_BYTES)))))
                report("importing", copy.last.position, last.position)
            await _check_empty(engine, last)
            await space.drop(keys.idempotency(""))  # any that are left name positions of a lost log
            if not await copy.swap(replacing=False):
                raise Conflict(f"something wrote to this tenant during the import; stop it, or {_ELSEWHERE}")
            await catch_up(space)
    return last.position


async def _check(file: File, checked: IO[bytes] | None, report: OnProgress) -> Mark:
    """Read the whole file. Returns the place of its last event."""
    last = Mark(0, "")
    try:
        with Path(file).open("rb") if isinstance(file, str | os.PathLike) else nullcontext(file) as stream:
            reader = BackupReader(stream)
            for rows in chunks(reader, lambda row: len(row.stored), BATCH_ENTRIES, _BATCH_BYTES):
                last = rows[-1].mark
                if checked:
                    _keep(checked, marshal.dumps(fields_of(rows)))
                report("checking the file", last.position, reader.events)
                await asyncio.sleep(0)
    except OSError as error:
        raise InvalidArgument(f"cannot read {_name(file)}: {error.strerror}", field="file") from error
    return last


def _keep(checked: IO[bytes], batch: bytes) -> None:
    try:
        checked.write(len(batch).to_bytes(_LENGTH_BYTES) + batch)
        checked.flush()
    except OSError as error:
        raise Unavailable(f"an import needs room in TMPDIR to copy the file: {error.strerror}") from error


async def _check_empty(engine: Engine, last: Mark) -> None:
    store = engine.store
    if head := await engine.log.head():
        if last.position and await engine.log.holds(last):
            raise Conflict("this tenant already holds every event of this backup. Nothing was imported")
        raise Conflict(f"this tenant has {head:,} events of its own, and logs cannot be mixed; {_ELSEWHERE}")
    is_used = await store.fetch(reads.any_exist(keys.CHECKPOINTS, keys.FAMILIES))
    async for names in scan(store, store.prefix, "acmi:*"):
        if is_used := is_used or any(not name.startswith(_MIRROR_STATE) for name in names):
            break
    if is_used:
        raise Conflict(
            f"this tenant has no log, but holds ACMI keys that a backup would mix with; {_ELSEWHERE}"
        )
