"""Names files as claims do: from the repository's root, with links followed, so that each has one name."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

from acmi_bus.mcp_server.window.repository import Repository, repository_of

_PATH = "path:"
_BARE_PATH = re.compile(r"[^:]*[./][^:]*")


def by_repository(files: Sequence[Path], own: Repository | None) -> dict[Repository, list[str]]:
    """A file in a submodule or a nested worktree can be claimed from there, and also from our own root."""
    paths = defaultdict(list)
    for file in dict.fromkeys(Path(os.path.realpath(file)) for file in files):
        for repository in dict.fromkeys([repository_of(file), own]):
            if repository and file.is_relative_to(repository.root):
                paths[repository].append(file.relative_to(repository.root).as_posix() + "/" * file.is_dir())
    return paths


def as_claimed(resource: Any, own: Repository | None, folder: Path, *, is_path: bool = False) -> Any:
    """A resource that a caller in `folder` gave, or a list of paths, under the names that edits will have."""
    if isinstance(resource, list):
        return [
            as_claimed(each, own, folder, is_path=True) if isinstance(each, str) else each
            for each in resource
        ]
    if own is None or not isinstance(resource, str):
        return resource
    name = resource.removeprefix(_PATH)
    if name and (is_path or name != resource or _BARE_PATH.fullmatch(name)):
        with suppress(ValueError, RuntimeError):  # it is elsewhere, and the bus will say so
            path = Path(name).expanduser() if name.startswith("~/") else Path(name)
            # Paths count from the root, but one that exists only below the caller's folder means that file.
            start = max(own.root, folder, key=lambda start: _existing_names(start, path))
            file = Path(os.path.realpath(start / path))
            nearest = repository_of(file)
            # A file in another worktree of this repository counts from that worktree's root.
            root = nearest.root if nearest and nearest.folder == own.folder else own.root
            if (from_root := file.relative_to(root)) != path:
                return _PATH + from_root.as_posix()
    return resource


def _existing_names(start: Path, path: Path) -> int:
    return sum(map(os.path.lexists, accumulate(path.parts, Path.joinpath, initial=start)))
