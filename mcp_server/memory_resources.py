"""The resources that polypack-mcp's users know, under the same addresses."""

from functools import partial
from typing import Any

from acmi_bus.bus import Bus
from acmi_bus.mcp_server.resource import Resource
from acmi_bus.mcp_server.tools.memory import graph_query, memory_context

_ACTIVE_MEMORIES = 20

_WORKFLOW = """\
# Working with memory

Every agent of this fleet reads what you store, so write each memory to make sense alone. Store no secrets.

| When | Call |
|---|---|
| You start on a topic or a component | `memory_context`, with its name as `context` |
| You are about to research something | `memory_recall`; a question, an identifier or a path will do |
| A recalled memory helped, or misled you | `memory_feedback` |
| You learned something that will matter again | `memory_store`, citing its `work_id` or `correlation_id` |
| Your memory answers, reviews or fixes another | `memory_link`, whose default relationship is RESPONDS_TO |
| You want a memory's replies too | `memory_recall` with `include_neighbors`, `depth` and `neighbor_limit` |
| A fact has changed | `memory_store` the new one, with the old one's id as `supersedes` |
| Several notes say one thing | `memory_consolidate` |
| A memory is in the way for now | `memory_suppress` |
| A memory should never have been stored | `memory_delete`, once to preview and once to confirm |

Pick the class by how long the memory should stay prominent: `episodic` (what happened) halves in 12 hours,
`semantic` (facts) and `procedural` (conventions, preferences) in 7 days, `entity` (people, systems) in 30.
A faded memory is still found by a query that it answers.

A context brings its own memories, then unscoped ones; `strict_context` leaves those out. If a recall is
empty, try other words, or no context, which searches all of them.

Relationships are edges. `provenance.responds_to` alone makes none; `graph_query` with
`relationship_diagnostics` lists where the two disagree.
"""


async def _stats(bus: Bus) -> dict[str, Any]:
    return dict(await bus.memory.stats())


async def _workflow(bus: Bus) -> str:
    return _WORKFLOW


def _resource(path: str, name: str, text: str, read: Any, mime_type: str = "application/json") -> Resource:
    return Resource(f"polypack://{path}", f"memory-{name}", text, read, mime_type)


_active = partial(memory_context, context="", limit=_ACTIVE_MEMORIES)
_schema = partial(graph_query, operation="schema")

RESOURCES = [
    _resource("memory/context/{context}", "context", "A context's most active memories", memory_context),
    _resource("memory/active", "active", "The most active memories of all contexts", _active),
    _resource("graph/schema", "schema", "The kinds of node and edge in use", _schema),
    _resource("stats", "stats", "Counts, the embedding model and the learned weights", _stats),
    _resource("help/workflow", "workflow", "When to call each memory tool", _workflow, "text/markdown"),
]
