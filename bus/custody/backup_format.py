"""The backup file, in JSON Lines.

Version 1 is a header, then one line for each entry of the log. Version 2 is a header, then sections, then
an end line. A tenant's section has its entries as in version 1, then pieces of keys; credentials come last.

Each line's `crc` covers its values and the line before, so a changed, missing, repeated or foreign
line is found where it stands. It does not cover spacing, escapes or line ends.
"""

import base64
import codecs
import math
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any, NamedTuple

from pydantic_core import from_json, to_json

from acmi_bus.bus.custody.pieces import MAX_ROW_PARTS, WRITES, Piece
from acmi_bus.bus.custody.rows import Row
from acmi_bus.bus.legacy.key_names import key_bytes, key_name
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.catalog import EVENT_TYPES
from acmi_bus.schemas.errors import InvalidArgument, quoted

FORMAT, VERSION = "acmi-bus-log", 2

_HEADER_BYTES = 4_096
_LINE_BYTES = 128 * limits.MIB  # twice the largest value that any version has adopted
_STAMP = re.compile(r"[!-~]{0,64}")
_ORDERS = (("type", "version", "author", "data"), ("type", "version", "data"))
_HEADER_FIELDS = {"format", "version", "events", "crc"}
_STREAM_ID = re.compile(rb"([0-9]{1,20})-([0-9]{1,20})")
_ROW_WIDTHS = {"string": 1, "list": 1, "set": 1, "hash": 2, "zset": 2}
_WARNING = "This file holds secrets: webhooks' keys, notifiers' URLs and tokens' hashes. Keep it private."


class Contents(NamedTuple):
    every_tenant: bool = False
    needs_tokens: bool = False  # the store has had a token, so a server on it is closed


class Tenant(NamedTuple):
    """Begins its section. The one tenant of a plain export has no name."""

    name: str | None
    events: int


class Credentials:
    """Begins their section."""


def _header_crc(events: int) -> int:
    return zlib.crc32(b"%b 1 %d" % (FORMAT.encode(), events))


def _record_crc(fields: dict[str, Any], previous: int) -> int:
    return zlib.crc32(to_json(dict(sorted(fields.items()))), previous)


def _header_of(contents: Contents) -> dict[str, Any]:
    warning = {"warning": _WARNING} if contents.every_tenant else {}
    return {"format": FORMAT, "version": VERSION, **warning, **contents._asdict()}


def _as_json(raw: bytes) -> str | dict[str, str]:
    if len(raw) <= limits.MIB:  # escapes could make a longer one too long for a line
        with suppress(UnicodeDecodeError):
            return raw.decode()
    return {"base64": base64.b64encode(raw).decode()}


def _as_bytes(value: Any) -> bytes:
    return value.encode() if type(value) is str else base64.b64decode(value["base64"], validate=True)


def _piece(fields: dict[str, Any]) -> Piece:
    """Raises ValueError, KeyError or TypeError unless Redis would take it."""
    kind, expires_at = fields["type"], fields.get("expires_at", 0)
    rows = [tuple(map(_as_bytes, row)) for row in fields["rows"]]
    is_sound: object = kind in WRITES and rows and type(expires_at) is int and 0 <= expires_at < 2**63
    for row in rows:
        if kind == "stream":
            is_sound = (
                is_sound and len(row) in range(3, MAX_ROW_PARTS + 1, 2) and _STREAM_ID.fullmatch(row[0])
            )
        else:
            is_sound = is_sound and len(row) == _ROW_WIDTHS[kind]
            is_sound = is_sound and not (kind == "zset" and math.isnan(float(row[1])))
    if not is_sound:
        raise ValueError
    return Piece(key_name(_as_bytes(fields["key"])), kind, rows, expires_at, not fields.get("continued"))


def _crc(row: Row, previous: int) -> int:
    return zlib.crc32(b"%d %b %b %b" % row, previous)


def _is_event(value: Any) -> bool:
    return (
        type(value) is dict
        and type(value.get("type")) is str
        and type(value.get("version")) is int
        and type(value.get("data")) is dict
        and len(value) == 3 + (type(value.get("author")) is str)
    )


def _stored(event: dict[str, Any]) -> bytes:
    """In the log's own order of fields, which a search for one type of event relies on."""
    if tuple(event) not in _ORDERS:
        event = {name: event[name] for name in _ORDERS[0] if name in event}
    return to_json(event)


class BackupWriter:
    """Each method returns the next line. Given a number of events, it writes version 1."""

    def __init__(self, contents: Contents | int) -> None:
        if isinstance(contents, Contents):
            self._crc = 0
            self.header = self._record(_header_of(contents))
        else:
            self._crc = _header_crc(contents)
            header = {"format": FORMAT, "version": 1, "events": contents, "crc": self._crc}
            self.header = to_json(header) + b"\n"

    def tenant(self, tenant: Tenant) -> bytes:
        return self._record({"section": "tenant", **tenant._asdict()})

    def credentials(self) -> bytes:
        return self._record({"section": "credentials"})

    def end(self) -> bytes:
        return self._record({"section": "end"})

    def piece(self, piece: Piece) -> bytes:
        fields = {"key": _as_json(key_bytes(piece.key)), "type": piece.kind}
        optional = {"expires_at": piece.expires_at, "continued": not piece.is_first}
        rows = [list(map(_as_json, row)) for row in piece.rows]
        return self._record(
            fields | {name: value for name, value in optional.items() if value} | {"rows": rows}
        )

    def _record(self, fields: dict[str, Any]) -> bytes:
        self._crc = _record_crc(fields, self._crc)
        return to_json(fields | {"crc": self._crc}) + b"\n"

    def line(self, row: Row) -> bytes:
        try:
            event = from_json(row.stored, allow_inf_nan=False)
        except ValueError:
            event = None
        at = int(row.at) if row.at.isdigit() else 0
        stamp = row.stamp if _STAMP.fullmatch(row.stamp.decode("latin-1")) else b""
        if _is_event(event):
            stored = fields = _stored(event)
        else:  # something other than the bus added it to the stream; it is parked, and stays so
            stored, fields = row.stored, to_json({"unreadable": base64.b64encode(row.stored).decode()})
        self._crc = _crc(Row(row.position, b"%d" % at, stamp, stored), self._crc)
        values = (row.position, at, to_json(stamp.decode()), fields[1:-1], self._crc)
        return b'{"position":%d,"at":%d,"stamp":%b,%b,"crc":%d}\n' % values


class BackupReader:
    """Refuses a file that is not exactly a whole backup, naming the line."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._number = 0
        self.crc = -1  # of all that has been read
        self.contents = Contents()
        self.events = 0  # of the tenant that is being read
        self._version = self._read_header()

    def __iter__(self) -> Iterator[Row | Tenant | Credentials | Piece]:
        """A file of version 1 gives only rows."""
        yield from self._rows() if self._version == 1 else self._sections()
        if self._next_line(_HEADER_BYTES):
            raise self.refusal("comes after the backup's last line; two backups cannot be joined")

    def _rows(self) -> Iterator[Row]:
        for position in range(1, self.events + 1):
            line = self._next_line(_LINE_BYTES)
            if not line:
                raise self.refusal(
                    f"the file is cut off: it ends after {position - 1:,} of its {self.events:,} events"
                )
            yield self._row(line, position)

    def _sections(self) -> Iterator[Row | Tenant | Credentials | Piece]:
        before: Tenant | Credentials | Piece | None = None
        names: set[str | None] = set()
        has_credentials, every_tenant = False, self.contents.every_tenant
        while (record := self._record()) is not None:
            if isinstance(record, Piece):
                follows = isinstance(before, Piece) and before[:2] == record[:2]
                is_in_place = before is not None and (record.is_first or follows)
            elif isinstance(record, Tenant):
                is_in_place = not has_credentials and record.name not in names and (every_tenant or not names)
                names.add(record.name)
            else:
                is_in_place = every_tenant and self.contents.needs_tokens and not has_credentials
                has_credentials = True
            if not is_in_place:
                raise self.refusal("is out of place in this backup")
            yield (before := record)
            if isinstance(record, Tenant):
                self.events = record.events
                yield from self._rows()

    def _record(self) -> Tenant | Credentials | Piece | None:
        """None for the end line."""
        if not (line := self._next_line(_LINE_BYTES)):
            raise self.refusal("the file is cut off: it has no end line")
        fields = self._json(line)
        self._check_crc(fields.pop("crc", None) if type(fields) is dict else None, fields)
        with suppress(InvalidArgument, KeyError, TypeError, ValueError):
            match fields:
                case {"section": "tenant", "name": str() | None as name, "events": int(events)} if (
                    events >= 0
                ):
                    return Tenant(None if name is None else ids.tenant(name), events)
                case {"section": "credentials"}:
                    return Credentials()
                case {"section": "end"}:
                    return None
            return _piece(fields)
        raise self.refusal("is not a line of a backup: a field is missing or wrong")

    def _check_crc(self, found: object, content: Row | dict[str, Any]) -> None:
        if found is not None:
            self.crc = _crc(content, self.crc) if isinstance(content, Row) else _record_crc(content, self.crc)
        if found != self.crc:
            raise self.refusal(
                "does not match its checksum: it is damaged, edited, re-sorted or from another backup"
            )

    def _json(self, line: bytes) -> Any:
        try:
            return from_json(line, allow_inf_nan=False)
        except ValueError as error:
            if not line.endswith(b"\n") and len(line) < _LINE_BYTES:
                raise self.refusal("the file is cut off in the middle of this line") from None
            raise self.refusal(f"is not valid JSON ({str(error).replace(' line 1 ', ' ')})") from None

    def _next_line(self, max_bytes: int) -> bytes:
        """The next one that is not blank, or nothing at the end. One that is too long comes cut."""
        while True:
            line = self._file.readline(max_bytes)
            self._number += 1
            if self._number == 1:
                line = line.removeprefix(codecs.BOM_UTF8)
            if not line.isspace():
                return line

    def _read_header(self) -> int:
        line = self._next_line(_HEADER_BYTES)
        if not line:
            raise self.refusal("the file is empty")
        try:
            header = from_json(line)
        except ValueError:
            header = None
        if not isinstance(header, dict) or header.get("format") != FORMAT:
            raise self.refusal(
                "is not the header that `acmi-bus export` writes; "
                "a backup is uncompressed UTF-8, with one JSON object on each line"
            )
        version, events = header.get("version"), header.get("events")
        if type(version) is int and version > VERSION:
            raise self.refusal(
                f"a newer acmi-bus wrote this backup (format {quoted(version)}); upgrade this one"
            )
        if version == 1 and type(events) is int and header.keys() == _HEADER_FIELDS:
            self.events, self.crc = events, _header_crc(events)
        elif version == VERSION:
            self.contents = Contents(*(header.get(name) is True for name in Contents._fields))
            self.crc = _record_crc({name: value for name, value in header.items() if name != "crc"}, 0)
        if self.crc < 0 or header.get("crc") != self.crc:
            raise self.refusal("the header has been changed or damaged")
        return int(header["version"])

    def _row(self, line: bytes, position: int) -> Row:
        fields = self._json(line)
        try:
            found, at, stamp, crc = map(fields.pop, ("position", "at", "stamp", "crc"))
            is_event, is_placed = _is_event(fields), type(at) is int and at >= 0 and _STAMP.fullmatch(stamp)
            if not is_placed or not (is_event or len(fields) == 1):
                raise ValueError
            stored = _stored(fields) if is_event else base64.b64decode(fields["unreadable"], validate=True)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise self.refusal("is not an event of a backup: a field is missing, extra or wrong") from None
        if found != position:
            raise self.refusal(
                f"holds position {quoted(found)} where {position} belongs; a line is missing or misplaced"
            )
        row = Row(position, b"%d" % at, stamp.encode(), stored)
        self._check_crc(crc, row)
        if is_event:
            known = EVENT_TYPES.get(fields["type"])
            if known is None or fields["version"] > known.event_version:
                raise self.refusal(
                    f"holds {quoted(fields['type'])} version {quoted(fields['version'])}, "
                    "from a newer acmi-bus; upgrade this one"
                )
        return row

    def refusal(self, reason: str) -> InvalidArgument:
        return InvalidArgument(f"line {self._number}: {reason}. Nothing was imported")
