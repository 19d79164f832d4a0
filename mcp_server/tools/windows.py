"""What a window's server asks of the bus. No list of tools shows these, since they are not for a model."""

from typing import Any

from acmi_bus.bus import Bus
from acmi_bus.mcp_server.tool import Reply, Tools
from acmi_bus.mcp_server.tools.memory_replies import shortened
from acmi_bus.schemas import ids

tools = Tools(camel_case=False)


@tools.that("adds")
async def window_project(
    bus: Bus,
    name: str,
    folder: str,
    register: bool,
    remote: str | None = None,
    formerly: list[str] | None = None,
) -> Reply:
    project = await bus.projects.name(
        name, folder=folder, remote=remote, formerly=formerly, register=register
    )
    return {"project": project}


@tools.that("adds")
async def window_open(bus: Bus, leased: bool, group: str | None = None, session: str | None = None) -> Reply:
    if not leased:
        return {"position": await bus.log.head()}
    window = await bus.windows.open(group, session=session)
    return {"name": window.name, "lease": window.lease, "position": window.position}


@tools.that("adds")
async def window_keep(bus: Bus, lease: str, session: str | None = None, moving: bool = False) -> Reply:
    """With `moving`, `former` is the name that the session had before, if that is free."""
    former = await bus.windows.name_of(session) if session and moving else None
    if former and former not in await bus.windows.list():
        return {"former": former}
    return {"kept": await bus.windows.keep(lease, session=session)}


@tools.that("overwrites")
async def window_close(bus: Bus, lease: str) -> Reply:
    await bus.windows.close(lease)
    return {}


@tools.that("overwrites")
async def window_exit(bus: Bus) -> Reply:
    await bus.fleet.note_exit()
    return {}


@tools.that("reads")
async def window_who(bus: Bus) -> Reply:
    return {"agent_id": bus.caller.named(None)}


@tools.that("adds")
async def window_renew(bus: Bus) -> Reply:
    """Renews all of the agent's claims, once one of them needs it."""
    if (due_in_s := await bus.claims.until_renewal_s()) == 0:
        await bus.claims.renew_all()
        due_in_s = await bus.claims.until_renewal_s()
    return {"due_in_s": due_in_s}


@tools.that("reads")
async def window_watch(bus: Bus, wait: float, cursor: str | None = None) -> Reply:
    """Whether mail has come since the cursor."""
    if not (messages := await bus.inbox().watch(cursor, wait_s=wait)):
        return {}
    return {"cursor": messages[-1].cursor, "direct": any(message.event["direct"] for message in messages)}


@tools.that("adds")
async def window_edit(bus: Bus, paths: list[str]) -> Reply:
    blocked = await bus.claims.blocking(paths)
    noted = bus.caller.group and not blocked
    return {"blocked": blocked, "overlaps": await bus.windows.note_edit(paths) if noted else []}


@tools.that("reads")
async def window_blocking(
    bus: Bus, paths: list[str], own: str | None = None, job: str | None = None
) -> Reply:
    """For `claim check`, which borrows a host's token but is not that token's agent."""
    return {"blocked": await bus.claims.blocking_for(paths, own and ids.agent(own), job)}


@tools.that("reads")
async def window_recall(bus: Bus, prompt: str, paths: list[str], shown: list[str]) -> Reply:
    found = await bus.memory.remind(prompt, paths=paths, shown=set(shown))
    return {"items": list(map(shortened, found.items)), "passed_over": found.passed_over}


@tools.that("overwrites")
async def window_last_words(bus: Bus, since: int, summary: str = "", last_message: str = "") -> Reply:
    return {
        "position": await bus.sessions.leave_last_words(
            summary=summary, last_message=last_message, since=since
        )
    }


@tools.that("reads")
async def acmi_hook(bus: Bus, extra: dict[str, Any] | None = None) -> Reply:
    """A window's own server answers this. If it reaches another, the user must not be shown an error."""
    return {}
