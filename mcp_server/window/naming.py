"""Asks which project a repository is, and lets it stay that project when its remote or its folder changes.

What it was known by is kept in its git folder, which moves with it and which its worktrees share. A new
repository at the same path therefore inherits nothing.
"""

import json
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from acmi_bus.mcp_server.window.repository import Repository
from acmi_bus.schemas.coordination import FORMER_IDENTITIES

_FILE = "acmi-bus-identities.json"


async def project_of(repository: Repository, name: Callable[..., Awaitable[str]], *, register: bool) -> str:
    """`name` is `bus.projects.name`, or the same through a link."""
    if repository.project:
        return repository.project
    file = repository.git_folder and repository.git_folder / _FILE
    formerly = _read(file) if file else None
    folder, remote = repository.folder, repository.remote
    project = await name(repository.name, folder=folder, remote=remote, formerly=formerly, register=register)
    # Until it is registered, its folder may still stand for another repository that has left it.
    if file and formerly is not None and (register or remote):
        identities = list(dict.fromkeys([remote or folder, *formerly]))[:FORMER_IDENTITIES]
        if identities != formerly:
            _write(file, identities)
    return project


def _read(file: Path) -> list[str]:
    with suppress(OSError, ValueError):
        if isinstance(found := json.loads(file.read_bytes()), list):
            return [each for each in found if isinstance(each, str)][:FORMER_IDENTITIES]
    return []


def _write(file: Path, identities: list[str]) -> None:
    draft = file.with_suffix(f".{os.getpid()}")
    with suppress(OSError):  # a sandbox may forbid it; the next process outside one will write it
        draft.write_text(json.dumps(identities))
        draft.replace(file)
