"""A git repository and its worktrees, which share one tenant."""

import hashlib
import os
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from acmi_bus.cli.hosts.catalog import HOSTS, SERVER_NAME, SKILL_FILE, Files, Host
from acmi_bus.mcp_server.window.repository import TENANT_KEY, git
from acmi_bus.schemas.errors import InvalidArgument

_EXCLUDE_HEADING = "# acmi-bus setup"


@dataclass(frozen=True)
class Project:
    root: Path  # of the worktree that we are in
    git_folder: Path  # the one that all worktrees share

    @classmethod
    def around(cls, folder: Path) -> Project:
        if shutil.which("git") is None:
            raise InvalidArgument("--project needs git on PATH")
        found = git(folder, "rev-parse", "--show-toplevel", "--git-common-dir").splitlines()
        if len(found) != 2:
            raise InvalidArgument(f"--project: {folder} is not inside a git work tree")
        return cls(Path(found[0]), (folder / found[1]).resolve())

    def worktrees(self) -> list[Path]:
        records = git(self.root, "worktree", "list", "--porcelain").split("\n\n")
        roots = [
            Path(record.splitlines()[0].removeprefix("worktree ")) for record in records if record.strip()
        ]
        return list(dict.fromkeys([self.root, *(root for root in roots if (root / ".git").exists())]))

    def places(self, host: Host) -> list[Files]:
        """The host's files in each worktree, of which git tracks none."""
        if not host.project_files:
            raise InvalidArgument(f"{host.title} has no config per project; leave out --project")
        places = []
        for root in self.worktrees():
            files = host.project_files.under(root)
            if host.name == "claude-code" and is_tracked(files.servers):
                files = replace(files, servers=host.user_files().servers, scope=("projects", str(root)))
            if files.skills and is_tracked(files.skills / SKILL_FILE):
                files = replace(files, skills=None)
            places.append(files)
        return places

    def stored_tenant(self) -> str | None:
        return git(self.root, "config", "--local", TENANT_KEY).strip() or None

    def new_tenant(self) -> str:
        folder = self.git_folder.parent if self.git_folder.name.startswith(".") else self.git_folder
        name = re.sub(r"[^A-Za-z0-9_.-]+", "-", folder.name.removesuffix(".git")).strip("-")[:48]
        return f"{name or 'project'}-{hashlib.sha256(os.fsencode(self.git_folder)).hexdigest()[:8]}"

    def remember(self, tenant: str) -> None:
        """Every process started in the repository finds the tenant there, also after the folder moves."""
        git(self.root, "config", "--local", TENANT_KEY, tenant)
        if self.stored_tenant() != tenant:
            raise InvalidArgument(f"git cannot write {self.git_folder / 'config'}; nothing was written")

    def exclude(self, host: Host) -> None:
        """Keep files that name local paths out of commits in every worktree."""
        file = self.git_folder / "info/exclude"
        file.parent.mkdir(exist_ok=True)
        with file.open("a+", encoding="utf-8", errors="surrogateescape") as stream:
            stream.seek(0)
            present = stream.read().splitlines()
            if missing := [pattern for pattern in _patterns(host) if pattern not in present]:
                stream.write("\n".join(["", _EXCLUDE_HEADING, *missing, ""]))

    def forget(self) -> None:
        """Undo `remember` and `exclude`."""
        git(self.root, "config", "--local", "--unset-all", TENANT_KEY)
        if (file := self.git_folder / "info/exclude").exists():
            ours = "|".join(re.escape(pattern) for host in HOSTS.values() for pattern in _patterns(host))
            file.write_bytes(re.sub(f"\n{_EXCLUDE_HEADING}\n(({ours})\n)*".encode(), b"", file.read_bytes()))


def is_tracked(path: Path) -> bool:
    folder = next(parent for parent in path.parents if parent.is_dir())
    return bool(git(folder, "ls-files", "--", str(path.relative_to(folder))))


def is_committed_with_us(path: Path) -> bool:
    """Then the entry is the team's, or a stranger's, and setup neither changes it nor learns from it."""
    return path.exists() and SERVER_NAME in git(path.parent, "show", f"HEAD:./{path.name}")


def _patterns(host: Host) -> list[str]:
    files = host.project_files
    paths = (files.servers, files.hooks, files.skills and files.skills / SKILL_FILE) if files else ()
    return list(dict.fromkeys(f"/{path.as_posix()}" for path in paths if path))
