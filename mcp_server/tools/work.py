"""Work items."""

from typing import Annotated, Any, Unpack

from acmi_bus.bus import Bus, Mode, Planned, WriteOptions
from acmi_bus.mcp_server.arguments import MaxBytes, Project, doc
from acmi_bus.mcp_server.budget import Section, call, fit_page, fit_sections
from acmi_bus.mcp_server.tool import Reply, Tools
from acmi_bus.mcp_server.tools.entities import document_section, timeline_section, write_signals
from acmi_bus.mcp_server.tools.timelines import EventOptions, posted_reply
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.errors import InvalidArgument
from acmi_bus.schemas.limits import REPLY_BYTES
from acmi_bus.schemas.values import Segment

tools = Tools()


def _planned_reply(planned: Planned) -> dict[str, Any]:
    unknown = planned.unknown_dependencies[:50]
    return {"position": planned.position} | ({"unknown_dependencies": unknown} if unknown else {})


@tools.that("adds")
async def acmi_work_create(
    bus: Bus,
    id: Segment,
    profile: dict[str, Any] | None = None,
    title: Annotated[str, doc("Short for profile.title")] | None = None,
    signals: dict[str, Any] | None = None,
    depends_on: Annotated[list[str], doc("Ids of items that must be done first")] | None = None,
    project: Project | None = None,
    **options: Unpack[WriteOptions],
) -> Reply:
    """Open a work item: a task, ticket, deal or project."""
    if profile is None and title is None:
        raise InvalidArgument("is required; a title alone will do", field="profile")
    if title is not None:
        profile = (profile or {}) | {"title": title}
    created = await bus.in_project(project or None).work.create(
        id, profile or {}, signals=signals, depends_on=depends_on or (), **options
    )
    return {"work_id": id} | _planned_reply(created)


@tools.that("adds")
async def acmi_work_event(
    bus: Bus, id: Segment, summary: str, session_id: str | None = None, **options: Unpack[EventOptions]
) -> Reply:
    """Record progress on a work item."""
    posted = await bus.timeline.append(f"work:{id}", summary=summary, session_id=session_id, **options)
    return posted_reply({"work_id": id}, posted)


@tools.that("overwrites")
async def acmi_work_signal(
    bus: Bus,
    id: Segment,
    signals: dict[str, Any] | None = None,
    mode: Mode = "merge",
    unset: list[str] | None = None,
    expected_version: int | None = None,
    depends_on: list[str] | None = None,
    **options: Unpack[WriteOptions],
) -> Reply:
    """Update a work item's state: `status` (open, done, cancelled or your own), `owner`, blockers."""
    entity = f"work:{id}"
    if depends_on is None:
        return {"work_id": id} | await write_signals(
            bus, entity, signals, mode, unset, expected_version, options
        )
    if signals is None and not unset and mode == "merge" and expected_version is None:
        return {"work_id": id} | _planned_reply(await bus.work.depend(id, depends_on, **options))
    fenced: WriteOptions = {"fence": options.get("fence")}
    planned, written = await bus.batch(
        bus.work.depend(id, depends_on),
        write_signals(bus, entity, signals, mode, unset, expected_version, fenced),
        idempotency_key=options.get("idempotency_key"),
    )
    return {"work_id": id, **_planned_reply(planned), **written}


@tools.that("reads")
async def acmi_work_get(bus: Bus, id: Segment, limit: int = 50, max_bytes: MaxBytes = REPLY_BYTES) -> Reply:
    """Read a work item whole: profile, signals, latest events and sessions."""
    item, entity = await bus.work.get(id, events=limit, max_bytes=2 * max_bytes), f"work:{id}"
    sessions = Section(
        "sessions",
        item.sessions.rows if item.sessions else [],
        call("acmi_get", key=ids.slot_key(entity, "sessions")),
        incomplete=bool(item.sessions and item.sessions.next_cursor),
    )
    sections = [
        document_section(entity, "profile", item.profile),
        document_section(entity, "signals", item.signals),
        timeline_section(entity, "timeline", item.timeline),
        sessions,
    ]
    larger = call("acmi_work_get", id=id, limit=1, max_bytes=limits.MAX_REPLY_BYTES)
    coordination = {"dependsOn": item.depends_on, "blocked_by": item.blocked_by, "claim": item.claim}
    sections += [Section(name, value, larger) for name, value in coordination.items() if value]
    return fit_sections({"work_id": id}, sections, max_bytes)


@tools.that("reads")
async def acmi_work_list(
    bus: Bus,
    status: str | None = None,
    owner: str | None = None,
    project: Project | None = None,
    limit: int = limits.PAGE_ROWS,
    cursor: str | None = None,
    max_bytes: MaxBytes = REPLY_BYTES,
) -> Reply:
    """List work item ids: all, or those of a status or an owner."""
    listing = await bus.in_project(project or None).work.list(
        status=status, owner=owner, limit=limit, cursor=cursor
    )
    larger = call("acmi_work_list", status=status, owner=owner, project=project, cursor=cursor)
    return fit_page(
        listing,
        lambda rows: {"ids": rows, "count": len(rows) if listing.total is None else listing.total},
        lambda _: larger,
        max_bytes,
    )
