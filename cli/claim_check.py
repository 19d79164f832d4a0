"""Checks files against the claims of every bus that the windows here use."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from acmi_bus.bus import Bus, BusError, ClaimRow, Settings
from acmi_bus.cli.hosts.buses import HostBus, buses_here
from acmi_bus.cli.identity import window_around
from acmi_bus.cli.output import warn
from acmi_bus.cli.projects import in_project_of
from acmi_bus.mcp_server.window.naming import project_of
from acmi_bus.mcp_server.window.paths import by_repository
from acmi_bus.mcp_server.window.repository import Repository, repository_of

Files = Mapping[Repository, list[str]]


async def claims_on(paths: Sequence[Path], agent: str | None, project: str | None) -> dict[str, ClaimRow]:
    """A bus that cannot be asked is an error, unless another has a claim to report."""
    here, settings = Path.cwd(), Settings.from_env()
    files = by_repository(paths, repository_of(here) or Repository(here, here.name, str(here)))
    agent = agent or settings.agent or window_around()
    blocked, failures = dict[str, ClaimRow](), list[BusError]()
    for bus in dict.fromkeys(buses_here()):
        try:
            blocked |= await (_ask_server if bus.url else _ask_store)(bus, settings, files, agent, project)
        except BusError as error:
            failures.append(error)
    if failures and not blocked:
        raise failures[0]
    for failure in failures:
        warn(f"there may be more claims: {failure}")
    return blocked


async def _ask_store(
    where: HostBus, settings: Settings, files: Files, agent: str | None, project: str | None
) -> dict[str, ClaimRow]:
    if where.redis_url:
        settings = replace(settings, redis_url=where.redis_url, tenant=where.tenant or settings.tenant)
    blocked = dict[str, ClaimRow]()
    async with Bus.connect(settings=settings) as connected:
        for repository, paths in files.items():
            bus = await in_project_of(connected, repository, writes=False)
            blocked |= await bus.in_project(project).claims.blocking(paths, agent=agent)
    return blocked


async def _ask_server(
    where: HostBus, settings: Settings, files: Files, agent: str | None, project: str | None
) -> dict[str, ClaimRow]:
    from acmi_bus.mcp_server.window.link import ServerLink, Who, ask, project_name  # slow to import

    link = ServerLink(str(where.url), where.token, None, settings.timeout_s)
    name, blocked = partial(project_name, link, Who()), dict[str, ClaimRow]()
    job = settings.job if agent == settings.agent else None
    async with link.client:
        for repository, paths in files.items():
            who = Who(
                project=project or settings.project or await project_of(repository, name, register=False)
            )
            blocked |= (await ask(link, who, "window_blocking", paths=paths, own=agent, job=job))["blocked"]
    return blocked
