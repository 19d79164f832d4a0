"""Claims, the fleet and history."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Annotated, Any, Literal, Unpack, get_args

from pydantic import WithJsonSchema

from acmi_bus.bus import Bus, Claim, FleetSection, Slot, WriteOptions
from acmi_bus.mcp_server.arguments import MaxBytes, Project, When, doc
from acmi_bus.mcp_server.budget import Section, call, fit_page, fit_sections
from acmi_bus.mcp_server.tool import Reply, Tools
from acmi_bus.schemas import limits
from acmi_bus.schemas.coordination import CLAIM_SECONDS, STALLED_AFTER
from acmi_bus.schemas.errors import InvalidArgument
from acmi_bus.schemas.limits import REPLY_BYTES
from acmi_bus.schemas.values import Segment

tools = Tools()

# Advertised as text; a list is taken for `paths`.
Resource = Annotated[
    str | list[str],
    WithJsonSchema({"type": "string", "description": "work:<id>, path:<file, folder or glob>, or any name"}),
]
Action = Literal["acquire", "renew", "release", "next", "list"]

# Arguments that would change what an action means, and the actions that take them.
_TAKEN_BY = {
    "resource": ("acquire", "renew", "release", "list"),
    "paths": ("acquire",),
    "failed": ("release",),
    "note": ("release",),
    "tag": ("next",),
    "takeover": ("acquire",),
    "wait": ("acquire", "next"),
    "holder": ("list",),
    "cursor": ("list",),
}


@tools.that("adds")
async def acmi_claim(
    bus: Bus,
    action: Action,
    agent_id: Segment | None = None,
    resource: Resource | None = None,
    paths: Annotated[list[str], doc("All or none; they end with your work item")] | None = None,
    failed: Annotated[bool, doc("With release: the attempt failed")] = False,
    note: Annotated[str, doc("With release: for the next holder")] | None = None,
    project: Project | None = None,
    tag: str | None = None,
    ttl: Annotated[float, doc("Seconds, 900 by default")] | None = None,
    takeover: Annotated[bool, doc("Replace your own claim")] = False,
    wait: Annotated[float, doc("Seconds, at most 50")] = 0,
    holder: str | None = None,
    limit: int | None = None,
    cursor: str | None = None,
    max_bytes: MaxBytes = REPLY_BYTES,
    **options: Unpack[WriteOptions],
) -> Reply:
    """Claim shared work or files before you start; proceed only if granted. next takes the most urgent
    ready work item. With no resource, renew and release mean all yours."""
    if isinstance(resource, list):
        paths = [*resource, *(paths or ())]
        resource = None
    given = {
        "resource": resource,
        "paths": paths,
        "failed": failed,
        "note": note,
        "tag": tag,
        "takeover": takeover,
        "wait": wait,
        "holder": holder,
        "cursor": cursor,
    }
    for name, actions in _TAKEN_BY.items():
        if given[name] and action not in actions:
            raise InvalidArgument(f"goes with action {' or '.join(actions)}, not {action}", field=name)
    claims, wait_s = bus.claims, min(wait, limits.WAIT_SECONDS)
    ttl_s = CLAIM_SECONDS if ttl is None else ttl
    if action == "list":
        page = await claims.list(
            holder=holder,
            project=project,
            resource=resource,
            limit=100 if limit is None else limit,
            cursor=cursor,
        )
        larger = call(
            "acmi_claim", action=action, resource=resource, project=project, holder=holder, cursor=cursor
        )
        return fit_page(page, lambda rows: {"claims": rows, "count": len(rows)}, lambda _: larger, max_bytes)
    if action == "release":
        if resource is None and options.get("fence") is None:
            if failed or note:
                raise InvalidArgument("is required with failed or note, such as work:login", field="resource")
            ended = await claims.release_all(agent_id, project=project, **options)
            fixed = {"released": bool(ended), "count": len(ended)} | (
                {"position": ended[-1].position} if ended else {}
            )
            names = Section("resources", [each.resource for each in ended], call("acmi_claim", action="list"))
            return fit_sections(fixed, [names], max_bytes)
        return vars(
            await claims.release(
                resource, agent=agent_id, project=project, failed=failed, note=note, **options
            )
        )
    if action == "renew":
        if resource is None and options.get("fence") is None:
            return _renewed_reply(
                await claims.renew_all(agent_id, project=project, ttl_s=ttl, **options), max_bytes
            )
        return (await claims.renew(resource, agent=agent_id, project=project, ttl_s=ttl, **options)).summary()
    if action == "next":
        claim = await claims.next(
            agent=agent_id, project=project, tag=tag, ttl_s=ttl_s, wait_s=wait_s, **options
        )
        return _next_reply(claim, max_bytes)
    acquire: Callable[..., Awaitable[Claim]]
    if paths:
        acquire = partial(claims.acquire_paths, [resource, *paths] if resource else paths)
    elif resource is not None:
        acquire = partial(claims.acquire, resource)
    else:
        raise InvalidArgument(
            "is required to acquire; action 'next' picks a work item for you", field="resource"
        )
    claim = await acquire(
        agent=agent_id, project=project, ttl_s=ttl_s, takeover=takeover, wait_s=wait_s, **options
    )
    return claim.summary()


def _next_reply(claim: Claim, max_bytes: int) -> Reply:
    if claim.item is None:
        fixed = claim.summary()
        waiting = Section("waiting", fixed.pop("waiting", []), call("acmi_work_list"))
        return fit_sections(fixed, [waiting] if claim.waiting else [], max(max_bytes, 6_000))
    item = Section("item", claim.item, call("acmi_work_get", id=claim.item["work_id"]))
    # The claim has been made, so its fence must arrive however small the budget.
    return fit_sections(claim.summary() | {"work_id": claim.item["work_id"]}, [item], max(max_bytes, 6_000))


def _renewed_reply(renewed: Sequence[Claim], max_bytes: int) -> Reply:
    rows = [{"resource": claim.resource, "expires_at": claim.expires_at} for claim in renewed]
    fixed = {"count": len(rows)} | ({"position": renewed[-1].position} if renewed else {})
    return fit_sections(fixed, [Section("claims", rows, call("acmi_claim", action="list"))], max_bytes)


@tools.that("reads")
async def acmi_fleet(
    bus: Bus,
    section: FleetSection | None = None,
    project: Project | None = None,
    stalled_after: Annotated[str, doc("48h by default")] | None = None,
    limit: int = 50,
    cursor: str | None = None,
    max_bytes: MaxBytes = REPLY_BYTES,
) -> Reply:
    """Who is alive, who holds what, open handoffs and questions, stalled work."""
    fleet, silence = bus.in_project(project or None).fleet, stalled_after or STALLED_AFTER

    def fetch(name: str, cursor: str | None = None) -> dict[str, Any]:
        return call("acmi_fleet", section=name, project=project, stalledAfter=stalled_after, cursor=cursor)

    if section is not None:
        return fit_page(
            await fleet.section(section, limit=limit, cursor=cursor, stalled_after=silence),
            lambda rows: {"now": bus.now_ms(), section: rows},
            lambda _: fetch(section, cursor),
            max_bytes,
        )
    overview = await fleet.get(limit=limit, cursor=cursor, stalled_after=silence)
    pages = {name: getattr(overview, name) for name in get_args(FleetSection)}
    sections = [Section(name, page.rows, fetch(name), bool(page.next_cursor)) for name, page in pages.items()]
    return fit_sections({"now": overview.now, "counts": overview.counts}, sections, max_bytes)


@tools.that("reads")
async def acmi_history(
    bus: Bus,
    namespace: Segment,
    id: Segment,
    as_of: When | None = None,
    position: int | None = None,
    slot: Slot | None = None,
    limit: int = 50,
    cursor: str | None = None,
    max_bytes: MaxBytes = REPLY_BYTES,
) -> Reply:
    """Who changed an entity and how, newest first. With asOf or position: its state then."""
    entity = f"{namespace}:{id}"
    again = {"namespace": namespace, "id": id, "slot": slot, "max_bytes": limits.MAX_REPLY_BYTES}
    if as_of is None and position is None:
        page = await bus.history.changes(entity, slot=slot, limit=limit, cursor=cursor, max_bytes=max_bytes)
        larger = call("acmi_history", **again, limit=1, cursor=cursor)
        return fit_page(page, lambda rows: {"changes": rows}, lambda _: larger, max_bytes)
    state = await bus.history.state(entity, as_of=as_of, position=position)
    if cursor is not None or slot not in (None, *state):
        raise InvalidArgument(
            "goes with the changes; drop asOf and position", field="cursor" if cursor else "slot"
        )
    larger = call("acmi_history", **again, asOf=as_of, position=position)
    sections = [Section(name, value, larger) for name, value in state.items() if slot in (None, name)]
    return fit_sections({}, sections, max_bytes)
