"""The memory tools that most agents can do without."""

from typing import Annotated, Any, Unpack, cast

from pydantic.alias_generators import to_snake

from acmi_bus.bus import Bus, WriteOptions
from acmi_bus.mcp_server.arguments import MaxBytes, doc
from acmi_bus.mcp_server.budget import call, fit_page
from acmi_bus.mcp_server.tool import Reply, Tools
from acmi_bus.mcp_server.tools.memory import Object, edge_reply
from acmi_bus.mcp_server.tools.memory_replies import fit_memories, page_of_names, shortened
from acmi_bus.schemas.errors import InvalidArgument, quoted
from acmi_bus.schemas.limits import PAGE_ROWS, REPLY_BYTES
from acmi_bus.schemas.memory import RESPONDS_TO, MemoryClass, MemoryPatch

_LINK_FIELDS = ("source_memory_id", "target_memory_id", "relationship")

tools = Tools(camel_case=False)


@tools.that("overwrites")
async def memory_update(
    bus: Bus,
    memory_id: str,
    patch: Annotated[Object, doc("Any of context, confidence, provenance, metadata")],
    expected_revision: int | None = None,
    **options: Unpack[WriteOptions],
) -> Reply:
    """Replace fields of a memory. To change its content, supersede it."""
    changes = cast(MemoryPatch, patch)
    memory = await bus.memory.update(memory_id, changes, expected_revision=expected_revision, **options)
    return shortened(memory)


@tools.that("reads")
async def memory_list_contexts(
    bus: Bus, limit: int = PAGE_ROWS, cursor: str | None = None, max_bytes: MaxBytes = REPLY_BYTES
) -> Reply:
    """The contexts in use, and how many memories each holds."""
    counts = await bus.memory.contexts()

    def build(rows: list[Any]) -> Object:
        shown = {name: counts[name] for name in rows if name in counts}
        return {"contexts": rows, "counts": shown, "unscopedCount": counts.get(None, 0)}

    page = page_of_names(filter(None, counts), limit, cursor)
    return fit_page(page, build, lambda _: call("memory_list_contexts", cursor=cursor), max_bytes)


@tools.that("reads")
async def memory_thread(
    bus: Bus, start_id: str, max_depth: int = 10, max_bytes: MaxBytes = REPLY_BYTES
) -> Reply:
    """The memories joined to this one by RESPONDS_TO edges, oldest first."""
    thread = await bus.memory.graph.thread(start_id, max_depth)
    hint = "the thread goes on; raise max_depth, or start from a memory at its end"
    further = {} if thread.complete else {"truncated": {"hint": hint}}
    return fit_memories(thread.items, lambda _: further, max_bytes)


@tools.that("adds")
async def memory_store_with_link(
    bus: Bus,
    content: str,
    target_memory_id: str,
    relationship: str = RESPONDS_TO,
    memory_class: MemoryClass = "semantic",
    context: str | None = None,
    confidence: float = 1.0,
    provenance: Object | None = None,
    metadata: Object | None = None,
    reverse: Annotated[bool, doc("Point the edge at the new memory")] = False,
    **options: Unpack[WriteOptions],
) -> Reply:
    """Store a memory together with an edge from it to an earlier one."""
    given = {
        "content": content,
        "memory_class": memory_class,
        "context": context,
        "confidence": confidence,
        "provenance": provenance,
        "metadata": metadata,
    }
    memory = await bus.memory.store_linked(given, target_memory_id, relationship, reverse=reverse, **options)
    source, target = (target_memory_id, memory["id"]) if reverse else (memory["id"], target_memory_id)
    link = edge_reply(source, target, relationship)
    return {"memory": shortened(memory), "link": link, "position": memory["position"]}


@tools.that("overwrites")
async def memory_unlink(
    bus: Bus,
    source_memory_id: str,
    target_memory_id: str,
    relationship: str | None = None,
    **options: Unpack[WriteOptions],
) -> Reply:
    """Remove the edge of one type from source to target, or with no relationship, those of every type."""
    unlinked = await bus.memory.graph.unlink(source_memory_id, target_memory_id, relationship, **options)
    return {
        "source": source_memory_id,
        "target": target_memory_id,
        "relationship": relationship,
        "removed": len(unlinked.edges),
        "edges": unlinked.edges,
        "position": unlinked.position,
    }


@tools.that("adds")
async def memory_store_batch(
    bus: Bus,
    memories: Annotated[list[Object], doc("Each holds the arguments of memory_store")],
    **options: Unpack[WriteOptions],
) -> Reply:
    """Store up to 1,000 memories: all of them, or none."""
    stored = await bus.memory.store_many(memories, **options)
    return {"items": list(map(shortened, stored)), "position": stored[-1]["position"]}


@tools.that("adds")
async def memory_link_batch(
    bus: Bus,
    links: Annotated[list[Object], doc("Each holds the arguments of memory_link")],
    **options: Unpack[WriteOptions],
) -> Reply:
    """Add up to 1,000 edges: all of them, or none."""
    wanted = [_link(number, item) for number, item in enumerate(links)]
    position = await bus.memory.graph.link_many(wanted, **options)
    return {"items": [edge_reply(*link) for link in wanted], "position": position}


def _link(number: int, item: Object) -> tuple[str, str, str]:
    given = {to_snake(name): value for name, value in item.items() if value is not None}
    given.setdefault("relationship", RESPONDS_TO)
    if unknown := given.keys() - _LINK_FIELDS:
        raise InvalidArgument(
            f"{quoted(unknown.pop())} is not one of {', '.join(_LINK_FIELDS)}", field=f"links.{number}"
        )
    for field in _LINK_FIELDS:
        if not isinstance(given.get(field), str):
            raise InvalidArgument("is required, as text", field=f"links.{number}.{field}")
    return given["source_memory_id"], given["target_memory_id"], given["relationship"]
