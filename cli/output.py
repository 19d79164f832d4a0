"""Printing. Whatever an agent wrote goes through `plain`, so that it cannot steer the terminal."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

from acmi_bus.schemas import ids
from acmi_bus.schemas.errors import BusError

# Control characters, and the ones that reorder the text around them.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_DEEPEST_INDENT = 60


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def plain(value: object) -> str:
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), str(value))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(count: float) -> str:
    """A number of bytes."""
    for unit in ("KiB", "MiB", "GiB"):
        if (count := count / 1024) < 1024:
            return f"{count:,.1f} {unit}"
    return f"{count / 1024:,.1f} TiB"


def backups_line(upkeep: Mapping[str, Any]) -> str:
    if upkeep["last_backup_at"] is None:
        return "none yet; one is made each day that the store is used"
    kept = f"{upkeep['backups']:,} kept, {size(upkeep['backup_bytes'])}"
    return f"last made {local_time(upkeep['last_backup_at'])}; {kept}"


def show_json(value: Any) -> None:
    print(json.dumps(value, separators=(",", ":")), flush=True)


def report(args: argparse.Namespace, fields: Mapping[str, Any], sentence: str) -> None:
    """The fields with --json, and otherwise the sentence."""
    if args.json:
        show_json(fields)
    else:
        print(plain(sentence))


def show_value(value: Any, indent: str = "") -> None:
    for line in json.dumps(value, indent=2, ensure_ascii=False).split("\n"):
        print(indent + plain(line))


def show_table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
    lines = [list(map(plain, row)) for row in ([header] if header else []) + list(rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def tree_lines(
    roots: Sequence[str], children: Mapping[str, Sequence[str]]
) -> Iterator[tuple[str, str, str, bool]]:
    """Each name with the branch that leads to it, the indent below it, and whether it has come before.

    Only its first place shows its children.
    """
    seen: set[str] = set()
    stack = [(name, "", "") for name in reversed(roots)]  # not recursion: a tree can be thousands deep
    while stack:
        name, branch, indent = stack.pop()
        yield branch, indent, name, name in seen
        indent = indent[-_DEEPEST_INDENT:]
        for index, child in enumerate(reversed(() if name in seen else children.get(name, ()))):
            stack.append((child, indent + ("├─ " if index else "└─ "), indent + ("│  " if index else "   ")))
        seen.add(name)


def warn(warning: str | None) -> None:
    if warning:
        print(f"Note: {plain(warning)}.", file=sys.stderr)


def show_error(error: BusError, spell: Callable[[str], str], *, as_json: bool) -> None:
    if as_json:
        show_json({"ok": False, "error": error.message(spell), "code": error.code})
    print(f"acmi-bus: {plain(error.message(spell))}", file=sys.stderr)


def local_time(epoch_ms: Any) -> str:
    try:
        return f"{datetime.fromtimestamp(epoch_ms / 1000):%Y-%m-%d %H:%M:%S}"
    except TypeError, ValueError, OverflowError, OSError:  # another program's event may hold anything
        return plain(epoch_ms)


def event_line(event: Mapping[str, Any]) -> str:
    place = str(event.get("source_key", "")).removeprefix("acmi:").removesuffix(":timeline")
    if project := ids.project_in(event.get("project")):
        place = f"{place} ({project})".lstrip()
    parts = (local_time(event["ts"]), place, f"{ids.speaker_of(event)} [{event['kind']}]", event["summary"])
    return "  ".join(plain(part) for part in parts if part)
