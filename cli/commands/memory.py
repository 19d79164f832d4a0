import argparse
import sys
from pathlib import Path
from typing import Any, get_args

from acmi_bus.bus import Bus, Checkout
from acmi_bus.cli.identity import as_speaker
from acmi_bus.cli.json_input import json_argument
from acmi_bus.cli.memory_files import export, import_
from acmi_bus.cli.memory_views import Outcome, note_masking, saying, show_id, show_items
from acmi_bus.cli.output import add_json_flag, show_json, show_table, show_value
from acmi_bus.cli.projects import connect_here
from acmi_bus.mcp_server.window.repository import repository_of
from acmi_bus.schemas.errors import InvalidArgument
from acmi_bus.schemas.memory import RESPONDS_TO, MemoryClass
from acmi_bus.schemas.paging import all_rows


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)

    def action(function: Any, summary: str, *positionals: str) -> argparse.ArgumentParser:
        added = actions.add_parser(function.__name__.strip("_"), help=summary, description=summary)
        for name in positionals:
            added.add_argument(name)
        added.add_argument("--project", help="default: this repository's; * for all")
        add_json_flag(added)
        added.set_defaults(act=function)
        return added

    store = action(_store, "store a memory; `-` reads it from stdin", "content")
    store.add_argument("--work", metavar="ID", help="the work item that it came from")
    store.add_argument("--correlation-id", metavar="ID", help="the event chain that it came from")
    store.add_argument("--supersedes", metavar="ID", help="an outdated memory that this one replaces")
    recall = action(_recall, "search memories")
    recall.add_argument("query", nargs="?", default="", help="without it, the newest of --since and --until")
    for bound in ("--since", "--until"):
        recall.add_argument(bound, metavar="TIME", help="today, yesterday, 24h, 7d, ISO 8601 or epoch ms")
    recall.add_argument("-c", "--context", help="default: every context")
    recall.add_argument("--neighbors", type=int, default=0, metavar="N", help="also up to N linked memories")
    recall.add_argument("--depth", type=int, default=1, help="how many edges away they may be")
    recall.add_argument("--edge-type", action="append", metavar="TYPE", help="follow only these edges")
    recall.add_argument("--semantic", action="store_true", help="wait for the larger model, if there is one")
    context = action(_context, "list the most active memories")
    context.add_argument("context", nargs="?", help="default: every context")
    for reading in (recall, context):
        reading.add_argument("-n", "--limit", type=int, default=10)
        reading.add_argument("--token-budget", type=int, metavar="TOKENS")
        reading.add_argument("--strict", action="store_true", help="leave out unscoped memories")
    action(_get, "show a memory and its edges", "id")
    action(_citing, "list the memories that cite a correlation id or work:<id>", "source")
    feedback = action(_feedback, "say whether a memory helped", "id")
    feedback.add_argument("verdict", choices=("useful", "useless"))
    suppress = action(_suppress, "hold a memory back for some days", "id")
    suppress.add_argument("--amount", type=float, default=0.5)
    action(_supersede, "retire a memory in favour of a newer one", "new_id", "old_id")
    action(_retire, "retire a memory, with none in its place", "id")
    consolidate = action(_consolidate, "replace memories with their summary", "content")
    consolidate.add_argument("source_ids", nargs="+", metavar="id")
    update = action(_update, "replace a memory's context, confidence, provenance or metadata", "id")
    for writing in (store, consolidate, update):
        writing.add_argument("-c", "--context")
        writing.add_argument("--confidence", type=float, help="from 0 to 1")
    for writing in (store, consolidate):
        writing.add_argument("--class", dest="memory_class", choices=get_args(MemoryClass))
    for writing in (store, update):
        writing.add_argument("--provenance", metavar="JSON")
        writing.add_argument("--metadata", metavar="JSON")
    action(_link, "add an edge", "source", "target").add_argument("--type", default=RESPONDS_TO)
    action(_unlink, "remove edges", "source", "target").add_argument("--type", help="default: every type")
    thread = action(_thread, "show the memories joined to one by RESPONDS_TO", "id")
    thread.add_argument("--depth", type=int, default=10)
    action(_diagnose, "list where provenance.responds_to and the edges disagree")
    delete = action(_delete, "delete a memory and its edges", "id")
    delete.add_argument("--yes", action="store_true", help="or else only preview")
    importing = action(import_, "store each point of Markdown files; a repeat follows their changes")
    importing.add_argument("paths", nargs="+", metavar="PATH", help="a file such as CLAUDE.md, or a folder")
    importing.add_argument("-c", "--context", help="default: none")
    importing.add_argument(
        "--class", dest="memory_class", choices=get_args(MemoryClass), help="default: by each file's name"
    )
    importing.add_argument("--dry-run", action="store_true", help="only count what would change")
    exporting = action(export, "write the memories as Markdown, for a person to review")
    exporting.add_argument("file", nargs="?", help="default: stdout")
    exporting.add_argument("-c", "--context", help="default: every context")
    exporting.add_argument("--all", action="store_true", help="also the retired")
    exporting.add_argument("--force", action="store_true", help="replace the file")
    action(_contexts, "count the memories of each context")
    action(_stats, "show counts, the embedding model and the learned weights")
    action(_embed, "compute the embeddings that are missing")


async def run(args: argparse.Namespace) -> None:
    async with connect_here(args.project, writes=args.act in (_store, import_)) as bus:
        if args.act in (_store, _consolidate, import_):  # a new memory names its author
            bus = (await as_speaker(bus)).in_project(args.project)
        result, show = await args.act(bus, args)
        if args.act in (_recall, _context, _get, _citing, _thread) and (here := repository_of(Path.cwd())):
            Checkout(here.root).mark(result.get("items", [result]), bus.caller.project)
    (show_json if args.json else show)(result)


async def _store(bus: Bus, args: argparse.Namespace) -> Outcome:
    cites = {"work_id": args.work, "correlation_id": args.correlation_id}
    stored = await bus.memory.store(_content(args), **_fields(args), **cites, supersedes=args.supersedes)
    return stored, show_id


async def _recall(bus: Bus, args: argparse.Namespace) -> Outcome:
    if args.semantic:
        await bus.memory.embed()
    found = await bus.memory.recall(
        args.query,
        since=args.since,
        until=args.until,
        context=args.context,
        limit=args.limit,
        strict_context=args.strict,
        token_budget=args.token_budget,
        include_neighbors=args.neighbors != 0,
        edge_types=args.edge_type,
        depth=args.depth,
        neighbor_limit=args.neighbors,
        semantic=args.semantic or "static",
    )
    return {"items": found.items, "metadata": found.metadata}, show_items


async def _context(bus: Bus, args: argparse.Namespace) -> Outcome:
    found = await bus.memory.context(
        args.context, limit=args.limit, token_budget=args.token_budget, strict_context=args.strict
    )
    return {"items": found.items, "metadata": found.metadata}, show_items


async def _get(bus: Bus, args: argparse.Namespace) -> Outcome:
    memory = await bus.memory.get(args.id)
    edges = await all_rows(bus.memory.graph.edges, args.id)
    return {**memory, "edges": edges}, show_value


async def _citing(bus: Bus, args: argparse.Namespace) -> Outcome:
    return {"items": await all_rows(bus.memory.citing, args.source)}, show_items


async def _feedback(bus: Bus, args: argparse.Namespace) -> Outcome:
    judged = await bus.memory.feedback(args.id, args.verdict == "useful")
    before, after = judged["activation_before"], judged["activation_after"]
    return judged, saying(f"Activation went from {before:.2f} to {after:.2f}.")


async def _suppress(bus: Bus, args: argparse.Namespace) -> Outcome:
    held = await bus.memory.suppress(args.id, args.amount)
    return {"id": args.id, "activation": held.activation, "position": held.position}, saying("Suppressed.")


async def _supersede(bus: Bus, args: argparse.Namespace) -> Outcome:
    position = await bus.memory.supersede(args.new_id, args.old_id)
    return {"superseded": args.old_id, "by": args.new_id, "position": position}, saying("Superseded.")


async def _retire(bus: Bus, args: argparse.Namespace) -> Outcome:
    return {"retired": args.id, "position": await bus.memory.retire(args.id)}, saying("Retired.")


async def _consolidate(bus: Bus, args: argparse.Namespace) -> Outcome:
    return await bus.memory.consolidate(args.source_ids, _content(args), **_fields(args)), show_id


async def _update(bus: Bus, args: argparse.Namespace) -> Outcome:
    memory = await bus.memory.update(args.id, _fields(args))
    note_masking(memory)
    return memory, saying(f"Now at revision {memory['revision']}.")


async def _link(bus: Bus, args: argparse.Namespace) -> Outcome:
    position = await bus.memory.graph.link(args.source, args.target, args.type)
    edge = {"source": args.source, "type": args.type, "target": args.target}
    return edge | {"position": position}, saying("Linked.")


async def _unlink(bus: Bus, args: argparse.Namespace) -> Outcome:
    edges = (await bus.memory.graph.unlink(args.source, args.target, args.type)).edges
    return {"removed": len(edges), "edges": edges}, saying(f"Edges removed: {len(edges)}.")


async def _thread(bus: Bus, args: argparse.Namespace) -> Outcome:
    thread = await bus.memory.graph.thread(args.id, args.depth)
    if not thread.complete:
        print("The thread goes on; raise --depth, or start from a memory at its end.", file=sys.stderr)
    return {"items": thread.items, "complete": thread.complete}, show_items


async def _diagnose(bus: Bus, args: argparse.Namespace) -> Outcome:
    rows = await all_rows(bus.memory.graph.diagnostics)
    found = {kind: [pair for its, pair in rows if its == kind] for kind in ("provenanceOnly", "edgeOnly")}
    return found | {"consistent": not rows}, show_value


async def _delete(bus: Bus, args: argparse.Namespace) -> Outcome:
    if not args.yes:
        memory, edges = await bus.memory.preview_delete(args.id)
        preview = f"This would delete “{memory['content'][:200]}” (edges: {edges}). To do it, add --yes."
        return {"dry_run": True, "memory": memory, "edges": edges}, saying(preview)
    gone = await bus.memory.delete(args.id)
    result = {"deleted": args.id, "removedEdges": gone.removed_edges, "position": gone.position}
    return result, saying("Deleted. `acmi-bus purge` erases it from the log.")


async def _contexts(bus: Bus, args: argparse.Namespace) -> Outcome:
    counts = await bus.memory.contexts()
    rows = [(name or "(unscoped)", count) for name, count in counts.items()]
    unscoped = counts.pop(None, 0)
    result = {"contexts": list(counts), "counts": counts, "unscopedCount": unscoped}
    return result, lambda _: show_table(rows, ("context", "memories"))


async def _stats(bus: Bus, args: argparse.Namespace) -> Outcome:
    return await bus.memory.stats(), show_value


async def _embed(bus: Bus, args: argparse.Namespace) -> Outcome:
    count, model = await bus.memory.embed(), (await bus.memory.stats())["embeddingModel"]
    return {"embedded": count, "model": model}, saying(f"Memories embedded with {model}: {count:,}.")


def _content(args: argparse.Namespace) -> str:
    if args.content != "-":
        return str(args.content)
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").strip()
    except UnicodeDecodeError:
        raise InvalidArgument("stdin is not UTF-8", field="content") from None


def _fields(args: argparse.Namespace) -> Any:
    names = ("memory_class", "context", "confidence", "provenance", "metadata")
    return {
        name: json_argument(value, name) if name in ("provenance", "metadata") else value
        for name in names
        if (value := getattr(args, name, None)) is not None
    }
