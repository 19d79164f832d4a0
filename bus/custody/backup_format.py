"""The backup file: a header line, then one line for each entry of the log.

Each line's `crc` covers its values and the line before, so a changed, missing, repeated or foreign
line is found where it stands. It does not cover spacing, escapes or line ends.
"""

import base64
import codecs
import re
import zlib
from collections.abc import Iterator
from typing import IO, Any

from pydantic_core import from_json, to_json

from acmi_bus.bus.custody.rows import Row
from acmi_bus.schemas import limits
from acmi_bus.schemas.catalog import EVENT_TYPES
from acmi_bus.schemas.errors import InvalidArgument, quoted

FORMAT, VERSION = "acmi-bus-log", 1

_HEADER_BYTES = 4_096
_LINE_BYTES = 2 * limits.ADOPTED_BYTES
_STAMP = re.compile(r"[!-~]{0,64}")
_ORDERS = (("type", "version", "author", "data"), ("type", "version", "data"))
_HEADER_FIELDS = {"format", "version", "events", "crc"}


def _header_crc(events: int) -> int:
    return zlib.crc32(b"%b %d %d" % (FORMAT.encode(), VERSION, events))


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
    def __init__(self, events: int) -> None:
        self._crc = _header_crc(events)
        header = {"format": FORMAT, "version": VERSION, "events": events, "crc": self._crc}
        self.header = to_json(header) + b"\n"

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
        self.events = self._read_header()
        self._crc = _header_crc(self.events)

    def __iter__(self) -> Iterator[Row]:
        for position in range(1, self.events + 1):
            line = self._next_line(_LINE_BYTES)
            if not line:
                raise self._refusal(
                    f"the file is cut off: it ends after {position - 1:,} of its {self.events:,} events"
                )
            yield self._row(line, position)
        if self._next_line(_HEADER_BYTES):
            raise self._refusal("comes after the last event; two backups cannot be joined")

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
            raise self._refusal("the file is empty")
        try:
            header = from_json(line)
        except ValueError:
            header = None
        if not isinstance(header, dict) or header.get("format") != FORMAT:
            raise self._refusal(
                "is not the header that `acmi-bus export` writes; "
                "a backup is uncompressed UTF-8, with one JSON object on each line"
            )
        version, events = header.get("version"), header.get("events")
        if type(version) is int and version > VERSION:
            raise self._refusal(
                f"a newer acmi-bus wrote this backup (format {quoted(version)}); upgrade this one"
            )
        is_whole = version == VERSION and type(events) is int and header.keys() == _HEADER_FIELDS
        if not is_whole or header["crc"] != _header_crc(header["events"]):
            raise self._refusal("the header has been changed or damaged")
        return int(header["events"])

    def _row(self, line: bytes, position: int) -> Row:
        try:
            fields = from_json(line, allow_inf_nan=False)
        except ValueError as error:
            if not line.endswith(b"\n") and len(line) < _LINE_BYTES:
                raise self._refusal("the file is cut off in the middle of this line") from None
            raise self._refusal(f"is not valid JSON ({str(error).replace(' line 1 ', ' ')})") from None
        try:
            found, at, stamp, crc = map(fields.pop, ("position", "at", "stamp", "crc"))
            is_event, is_placed = _is_event(fields), type(at) is int and at >= 0 and _STAMP.fullmatch(stamp)
            if not is_placed or not (is_event or len(fields) == 1):
                raise ValueError
            stored = _stored(fields) if is_event else base64.b64decode(fields["unreadable"], validate=True)
        except AttributeError, KeyError, TypeError, ValueError:
            raise self._refusal("is not an event of a backup: a field is missing, extra or wrong") from None
        if found != position:
            raise self._refusal(
                f"holds position {quoted(found)} where {position} belongs; a line is missing or misplaced"
            )
        row = Row(position, b"%d" % at, stamp.encode(), stored)
        self._crc = _crc(row, self._crc)
        if crc != self._crc:
            raise self._refusal(
                "does not match its checksum: it is damaged, edited, re-sorted or from another backup"
            )
        if is_event:
            known = EVENT_TYPES.get(fields["type"])
            if known is None or fields["version"] > known.event_version:
                raise self._refusal(
                    f"holds {quoted(fields['type'])} version {quoted(fields['version'])}, "
                    "from a newer acmi-bus; upgrade this one"
                )
        return row

    def _refusal(self, reason: str) -> InvalidArgument:
        return InvalidArgument(f"line {self._number}: {reason}. Nothing was imported")
