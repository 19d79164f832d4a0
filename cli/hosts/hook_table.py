"""Finds and replaces our hooks among the user's, whatever their events and types."""

import re
from collections.abc import Iterator
from typing import Any

from acmi_bus.cli.hosts.catalog import SERVER_NAME
from acmi_bus.cli.hosts.config_file import ConfigFile
from acmi_bus.cli.hosts.hook_entries import Entries

_OUR_COMMAND = re.compile(r"""acmi-bus(\.exe)?['"]? hook\b""")


def set_hooks(file: ConfigFile, ours: Entries) -> None:
    """Make `ours` the only hooks of ours in the file."""
    for event in dict.fromkeys([*(event for event, _, _ in our_hooks(file)), *ours]):
        found = file.items("hooks", event)
        # Ours keep their place, because Codex ties its trust in a hook to the hook's position.
        place = next(
            (index for index, item in enumerate(found) if _without_ours([item]) != [item]), len(found)
        )
        found[:] = found[:place] + ours.get(event, []) + _without_ours(found[place:])
        file.prune(("hooks", event))


def our_hooks(file: ConfigFile) -> Iterator[tuple[str, int, int]]:
    """The event of each, with its position in the event's list and in its group."""
    events = file.data.get("hooks")
    for event, items in events.items() if isinstance(events, dict) else ():
        for position, item in enumerate(items if isinstance(items, list) else ()):
            for inner, handler in enumerate(_group(item) or [item]):
                if _is_ours(handler):
                    yield event, position, inner


def _group(item: Any) -> list[Any]:
    """An item is a handler, or a group of handlers that may mix ours with the user's."""
    return item["hooks"] if isinstance(item, dict) and isinstance(item.get("hooks"), list) else []


def _is_ours(handler: Any) -> bool:
    if not isinstance(handler, dict):
        return False
    if handler.get("type") == "mcp_tool":
        return handler.get("server") == SERVER_NAME
    return bool(_OUR_COMMAND.search(str(handler.get("command") or handler.get("bash"))))


def _without_ours(items: list[Any]) -> list[Any]:
    kept = []
    for item in items:
        if handlers := _without_ours(_group(item)):
            kept.append(item | {"hooks": handlers})
        elif not _group(item) and not _is_ours(item):
            kept.append(item)
    return kept
