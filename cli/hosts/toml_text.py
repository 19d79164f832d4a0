"""Edits TOML text only where the data changes.

tomlkit counts the comments after a table as part of it, and deletes them with it. So whole statements are
removed, changed and added here, and tomlkit gets the document only if its tables have no headers.
"""

import re
import tomllib
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import suppress
from functools import reduce
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

loads = tomllib.loads


def edit(text: str, wanted: Mapping[str, Any]) -> str:
    """`text`, changed so that it holds `wanted`. Raises ValueError if its layout does not allow that."""
    newline = "\r\n" if "\r\n" in text else "\n"
    text = _sections_updated(_without_unwanted(text, wanted), wanted)
    for attempt in (_appended, _updated):
        with suppress(tomllib.TOMLDecodeError, TOMLKitError):
            edited = attempt(text, wanted)
            edited = re.sub(r"\r?\n", newline, edited) if newline != "\n" else edited
            if loads(edited) == wanted:
                return edited
    raise ValueError("setup cannot edit servers that are written this way; give each a [table] of its own")


def _without_unwanted(text: str, wanted: Mapping[str, Any]) -> str:
    kept: list[str] = []
    table: tuple[str, ...] = ()
    for statement, data in _statements(text):
        if is_header := statement.lstrip().startswith("["):
            table = _path(data)
        if not data or _holds(wanted, table if is_header else table + tuple(data)):
            kept.append(statement)
        elif is_header and kept and not kept[-1].strip():
            kept.pop()
    return "".join(kept)


def _sections_updated(text: str, wanted: Mapping[str, Any]) -> str:
    """Each table with a header gets its new values, before the comments that lead into the next."""
    found = loads(text)
    lines: list[str] = []
    ends: dict[tuple[str, ...], int] = {}  # where each table's last statement is in `lines`
    table: tuple[str, ...] = ()
    for statement, data in _statements(text):
        lines.append(statement)
        if statement.lstrip().startswith("["):
            table = _path(data)
        elif data and (values := _at(wanted, table)):
            [(key, value)] = data.items()
            if not isinstance(value, Mapping) and values[key] != value:
                lines[-1] = _updated(statement, {key: values[key]})
        if data and table:
            ends[table] = len(lines) - 1
    for table, end in ends.items():
        new = {key: value for key, value in _at(wanted, table).items() if key not in _at(found, table)}
        tables = {key: new.pop(key) for key in list(new) if isinstance(new[key], Mapping)}
        nested = reduce(lambda inner, key: {key: inner}, reversed(table), tables)
        if added := tomlkit.dumps(new) + (f"\n{tomlkit.dumps(nested)}" if tables else ""):
            lines[end] = lines[end].removesuffix("\n") + f"\n{added}"
    return "".join(lines)


def _at(data: Any, path: tuple[str, ...]) -> Mapping[str, Any]:
    """The table at `path`; an empty one for a path into an array of tables."""
    for key in path:
        data = data.get(key) if isinstance(data, Mapping) else None
    return data if isinstance(data, Mapping) else {}


def _statements(text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each header, assignment, comment or blank line, with what it means by itself."""
    statement = ""
    for line in re.findall(r"[^\n]*\n|[^\n]+", text):
        statement += line
        with suppress(tomllib.TOMLDecodeError):  # a value that goes on in the next line
            yield statement, loads(statement)
            statement = ""


def _path(header: Any) -> tuple[str, ...]:
    return next(((key, *_path(inner)) for key, inner in header.items()), ()) if type(header) is dict else ()


def _holds(data: Any, path: tuple[str, ...]) -> bool:
    return not path or not isinstance(data, Mapping) or (path[0] in data and _holds(data[path[0]], path[1:]))


def _appended(text: str, wanted: Mapping[str, Any]) -> str:
    if not (added := tomlkit.dumps(_missing(loads(text), wanted))):
        return text
    return text + ("" if not text else "\n" if text.endswith("\n") else "\n\n") + added


def _missing(found: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
    missing = {}
    for key, value in wanted.items():
        if key not in found:
            missing[key] = value
        elif isinstance(value, Mapping) and isinstance(found[key], Mapping) and found[key] != value:
            missing[key] = _missing(found[key], value)
    return missing


def _updated(text: str, wanted: Mapping[str, Any]) -> str:
    document = tomlkit.parse(text)
    _update(document, loads(text), wanted)
    return tomlkit.dumps(document)


def _update(table: MutableMapping[str, Any], found: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    for key in found.keys() - wanted.keys():
        del table[key]
    for key, value in wanted.items():
        if found.get(key) == value:
            continue
        if isinstance(value, Mapping) and isinstance(found.get(key), Mapping):
            _update(table[key], found[key], value)
        else:
            table[key] = value
