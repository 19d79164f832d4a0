"""Memories, and what was done to them, as a person reads them."""

import sys
from collections.abc import Callable
from typing import Any

from acmi_bus.cli.output import counted, local_time, plain

# What to print with --json, and how to show it otherwise.
Outcome = tuple[Any, Callable[[Any], None]]


def saying(text: str) -> Callable[[Any], None]:
    return lambda _: print(plain(text))


def show_id(memory: Any) -> None:
    """Only the id goes to stdout, for a script to keep."""
    print(plain(memory["id"]))
    note_masking(memory)
    for other in memory.get("similar", ()):
        how = "Seems to correct" if other.get("rival") else "Similar to"
        print(plain(f"{how} {other['id']}: {other['content']}"), file=sys.stderr)
    if "similar" in memory:
        print(f"To retire one: acmi-bus memory supersede {plain(memory['id'])} OLD_ID", file=sys.stderr)


def note_masking(written: Any) -> None:
    if count := written.get("masked"):
        print(f"Masked {counted(count, 'secret')}.", file=sys.stderr)


def show_items(result: Any) -> None:
    for item in result["items"]:
        if "relationship" in item:
            why = f"{item['relationship']['edge']['type']}, distance {item['distance']}"
        elif "match" in item and "score" not in item:
            why = local_time(item["createdAt"] * 1000)
        else:
            why = f"score {item['score']:.2f}" if "score" in item else f"activation {item['activation']:.2f}"
        why += ", weak match" * (item.get("match") == "weak")
        context = item["context"] or "(unscoped)"
        project = [f"project {item['project']}"] if "project" in item else []
        print(plain("  ".join([item["id"], context, item["class"], item["author"], why, *project])))
        for line in item["content"].splitlines():
            print(f"    {plain(line)}")
        if "outdatedBy" in item:
            print(plain(f"  ! Seems outdated by {item['outdatedBy']}"))
        if "missingFiles" in item:
            print(plain(f"  ! Gone from this checkout: {', '.join(item['missingFiles'])}"))
    if not result["items"]:
        print("No memories.")
