"""A backup on disk: writing it whole or not at all, and checking all of it before any is used."""

import asyncio
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import IO, Any

from acmi_bus.bus.core import Mark, keys
from acmi_bus.bus.core.log import BATCH_ENTRIES
from acmi_bus.bus.custody import census
from acmi_bus.bus.custody.backup_format import BackupReader, Contents, Credentials, Tenant
from acmi_bus.bus.custody.census import Role
from acmi_bus.bus.custody.pieces import Piece
from acmi_bus.bus.custody.rows import Row, copy_chunks, fields_of
from acmi_bus.bus.custody.spool import Spool
from acmi_bus.bus.custody.workspace import OnProgress
from acmi_bus.schemas.errors import InvalidArgument, quoted

File = str | os.PathLike[str] | IO[bytes]

_PIECES_PER_REPORT = BATCH_ENTRIES


@contextmanager
def writing(file: File) -> Iterator[IO[bytes]]:
    """A file appears whole or not at all, and only its owner can read it."""
    try:
        if not isinstance(file, str | os.PathLike):
            yield file
            file.flush()
        elif (path := Path(file)).exists() and not path.is_file():  # a pipe or a device
            with path.open("wb") as stream:
                yield stream
        else:
            with _replacing(path.resolve()) as stream:
                yield stream
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InvalidArgument(f"cannot write {_name(file)}: {error.strerror}", field="file") from error


@contextmanager
def _replacing(path: Path) -> Iterator[IO[bytes]]:
    descriptor, partial = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.", suffix=".partial")
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        Path(partial).replace(path)
    finally:
        Path(partial).unlink(missing_ok=True)


def _name(file: File) -> str:
    return os.fspath(file) if isinstance(file, str | os.PathLike) else "the stream"


@dataclass
class Section:
    """In the spool, its rows lie from `start` to `keys_start`, and its pieces from there to `end`."""

    tenant: str | None = None
    start: int = 0
    keys_start: int = 0
    end: int = 0
    last: Mark = field(default=Mark(0, ""))
    keys: int = 0


@dataclass
class Checked:
    contents: Contents
    tenants: list[Section] = field(default_factory=list)
    credentials: Section | None = None
    crc: int = 0


async def check(file: File, spool: Spool | None, report: OnProgress) -> Checked:
    """Read the whole file. Kept in `spool`, a pipe works too, and a file cannot change after its check."""
    try:
        with Path(file).open("rb") if isinstance(file, str | os.PathLike) else nullcontext(file) as stream:
            return await _Checker(BackupReader(stream), spool, report).run()
    except OSError as error:
        raise InvalidArgument(f"cannot read {_name(file)}: {error.strerror}", field="file") from error


class _Checker:
    def __init__(self, reader: BackupReader, spool: Spool | None, report: OnProgress) -> None:
        self._reader = reader
        self._spool = spool
        self._report = report
        self._checked = Checked(reader.contents)
        self._section = Section()

    async def run(self) -> Checked:
        checked = self._checked
        everything: Iterator[Any] = iter(self._reader)
        for kind, records in groupby(everything, type):
            if kind is Row:
                await self._take_rows(records)
            elif kind is Piece:
                await self._take_pieces(records)
            else:
                for record in records:
                    self._begin(record)
        if not checked.tenants and not checked.contents.every_tenant:  # version 1 has no sections
            checked.tenants.append(self._section)
        checked.crc = self._reader.crc
        return checked

    def _begin(self, record: Tenant | Credentials) -> None:
        at = self._section.end
        self._section = Section(None, at, at, at)
        if isinstance(record, Tenant):
            self._section.tenant = record.name
            self._checked.tenants.append(self._section)
        else:
            self._checked.credentials = self._section

    async def _take_rows(self, found: Iterator[Row]) -> None:
        section, events = self._section, self._reader.events
        for rows in copy_chunks(found):
            section.last = rows[-1].mark
            section.keys_start = section.end = self._keep(fields_of(rows))
            self._report("checking the file", section.last.position, events)
            await asyncio.sleep(0)

    async def _take_pieces(self, pieces: Iterator[Piece]) -> None:
        section = self._section
        for number, piece in enumerate(pieces):
            if not self._belongs(piece.key):
                raise self._reader.refusal(f"holds {quoted(piece.key)}, which has no place in this section")
            section.keys += piece.is_first
            section.end = self._keep(tuple(piece))
            if not number % _PIECES_PER_REPORT:
                self._report("checking other keys", section.keys, 0)
                await asyncio.sleep(0)

    def _belongs(self, name: str) -> bool:
        """So that the backup of one tenant can add no token or webhook, and touch no other tenant."""
        role = census.role_of(name)
        if self._section is self._checked.credentials:
            return role is Role.CREDENTIAL
        if not self._checked.contents.every_tenant:
            return role is Role.FLEET or name == keys.TRIMMED_THROUGH
        return role in (Role.FLEET, Role.DELIVERY, Role.STATE, Role.UNRELATED)

    def _keep(self, value: object) -> int:
        if self._spool is None:
            return 0
        self._spool.add(value)
        return self._spool.size_bytes
