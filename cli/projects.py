"""A command run in a repository belongs to that repository's project."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from acmi_bus.bus import Bus
from acmi_bus.mcp_server.window.naming import project_of
from acmi_bus.mcp_server.window.repository import Repository, repository_of


async def in_project_of(bus: Bus, repository: Repository | None, *, writes: bool) -> Bus:
    if bus.settings.project or repository is None:
        return bus
    return bus.in_project(await project_of(repository, bus.projects.name, register=writes))


@asynccontextmanager
async def connect_here(project: str | None = None, *, writes: bool) -> AsyncIterator[Bus]:
    """`project` is what `--project` says, if anything."""
    async with Bus.connect() as bus:
        yield (
            bus.in_project(project)
            if project
            else await in_project_of(bus, repository_of(Path.cwd()), writes=writes)
        )
