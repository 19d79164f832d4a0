import argparse
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from acmi_bus.bus import Bus, NotFound
from acmi_bus.cli.output import add_json_flag, event_line, plain, show_json, tree_lines
from acmi_bus.schemas import limits


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("correlation_id", help="of any event in the chain")
    add_json_flag(parser)


async def run(args: argparse.Namespace) -> None:
    events: list[Any] = []
    cursor = None
    async with Bus.connect() as bus:
        while True:
            chain = await bus.chains.get(args.correlation_id, limit=limits.PAGE_ROWS, cursor=cursor)
            events += chain.rows
            if (cursor := chain.next_cursor) is None:
                break
    if args.json:
        return show_json({"root": chain.root, "events": events})
    if not events:
        raise NotFound(f"no event has the correlation id {args.correlation_id!r}")
    for branch, event in tree(events):
        to = event.get("to")  # those who are mentioned show in the summary
        addressed = f"  → {plain(', '.join(map(str, to)))}" if to and isinstance(to, list) else ""
        print(branch + event_line(event) + addressed)


def tree(events: Sequence[Mapping[str, Any]]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Each event under its parent, with the lines that lead to it."""
    by_id: dict[str, list[Mapping[str, Any]]] = {}
    for event in events:
        by_id.setdefault(event["correlationId"], []).append(event)
    children: dict[str, list[str]] = {}
    for name, own in by_id.items():
        parents = (str(event.get("parentCorrelationId")) for event in own)
        above = (one for one in parents if one in by_id and by_id[one][0]["depth"] == own[0]["depth"] - 1)
        children.setdefault(next(above, ""), []).append(name)

    for branch, indent, name, _ in tree_lines(children.get("", []), children):
        for index, event in enumerate(by_id[name]):
            yield (indent if index else branch), event
