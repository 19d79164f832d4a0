"""Work items as a person reads them: a table, a tree of dependencies, and one item whole."""

from collections.abc import Sequence

from acmi_bus.bus import BoardRow, WorkGraph, WorkItem
from acmi_bus.cli.output import event_line, local_time, plain, show_table, show_value, tree_lines

_SHOWN_NAMES = 5
_TITLE_CHARACTERS = 70


def show_board(rows: Sequence[BoardRow]) -> None:
    table = [("ID", "STATE", "PRIORITY", "PROJECT", "AGENT", "WAITS FOR", "TITLE")] + [
        (
            row["work_id"],
            _state(row),
            f"P{row['priority']}",
            row.get("project", ""),
            _agent(row),
            _waits_for(row),
            _short_title(row),
        )
        for row in rows
    ]
    filled = [column for column in zip(*table, strict=True) if any(column[1:])]
    show_table(zip(*filled, strict=True))


def item_line(row: BoardRow) -> str:
    until = f"until {local_time(row['not_before'])}" if "not_before" in row else ""
    facts = ", ".join(filter(None, (_state(row), f"P{row['priority']}", _agent(row), until)))
    return plain(f"{row['work_id']} [{facts}]  {row.get('title', '')}".rstrip())


def show_tree(graph: WorkGraph, work_ids: Sequence[str]) -> None:
    needed = {name for names in graph.depends_on.values() for name in names}
    goals = [work_id for work_id in work_ids if work_id not in needed]
    for branch, _, work_id, is_repeat in tree_lines(goals, graph.depends_on):
        if row := graph.items.get(work_id):
            again = "  (what it depends on is above)" if is_repeat and graph.depends_on[work_id] else ""
            print(branch + item_line(row) + again)
        else:
            why = "nobody has created it" if work_id in graph.missing else "`work show` goes on from here"
            print(branch + plain(f"{work_id} ({why})"))


def show_item(item: WorkItem, graph: WorkGraph, dependents: Sequence[str]) -> None:
    print(item_line(row) if (row := graph.items.get(item.work_id)) else plain(item.work_id))
    fields = {
        name: value
        for document in (item.profile, item.signals)
        for name, value in (document if isinstance(document, dict) else {"value": document}).items()
        if value is not None and name not in ("title", "priority")
    }
    if item.claim:
        fields["claim"] = f"{item.claim['holder']} holds it until {local_time(item.claim['expires_at'])}"
    if row and "project" in row:
        fields["project"] = row["project"]
    if dependents:
        fields["needed by"] = _first_few(dependents, 100)
    for name, value in fields.items():
        if isinstance(value, str):
            print(f"  {plain(name)}: " + "\n    ".join(map(plain, value.split("\n"))))
        else:
            print(f"  {plain(name)}:")
            show_value(value, "    ")
    if item.depends_on:
        print("\nDependencies:")
        show_tree(graph, [item.work_id])
    if item.timeline:
        print("\nLatest events:")
        print("\n".join(f"  {event_line(event)}" for event in reversed(item.timeline)))


def _state(row: BoardRow) -> str:
    """An item is `held` by its own status, such as review, which says more."""
    state = row["status"] if row["state"] == "held" else row["state"]
    failures = row.get("failed_attempts") if row["state"] not in ("done", "cancelled") else 0
    return f"{state} ({failures} failed)" if failures and state != "failed" else state


def _short_title(row: BoardRow) -> str:
    title = row.get("title", "")
    return title if len(title) <= _TITLE_CHARACTERS else f"{title[:_TITLE_CHARACTERS]}…"


def _agent(row: BoardRow) -> str:
    return row.get("holder") or (f"for {row['owner']}" if "owner" in row else "")


def _waits_for(row: BoardRow) -> str:
    lost = ("missing", "failed", "cancelled")  # these will not finish by themselves
    names = [
        f"{name} ({state})" if state in lost else name for name, state in row.get("waits_for", {}).items()
    ]
    return _first_few(names + ([local_time(row["not_before"])] if "not_before" in row else []), _SHOWN_NAMES)


def _first_few(names: Sequence[str], limit: int) -> str:
    return ", ".join(names[:limit]) + (", …" if len(names) > limit else "")
