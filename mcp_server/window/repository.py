"""What git says about a folder: which repository it is, and how that is configured for the bus."""

import os
import re
import subprocess
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

TENANT_KEY = "acmi-bus.tenant"  # in git's config

_URL = re.compile(
    r"(?:[a-z+]+://(?:[^/]*@)?([^/:]+)(?::\d*)?/|(?:[^/@]*@)?([^/:]{2,}):(?!//))/?(.*)", re.IGNORECASE
)
# What code hosts put into only some of a repository's URLs: GitHub and GitLab, Bitbucket, Azure DevOps.
_HOST_PREFIX = re.compile(r"^(?:www|ssh|altssh)\.(?=.+\.)")
_PATH_FILLER = re.compile(r"^(?:scm|v3)/(?=.+/)|(?<=/)_git/")
_LOCAL_CLONES = 5  # how many are followed back to the original


class Repository(NamedTuple):
    root: Path  # of the worktree
    name: str
    folder: str  # the one that all its worktrees share
    remote: str | None = None  # the same however its URL is written, and with no password
    project: str | None = None  # from git's config
    tenant: str | None = None
    git_folder: Path | None = None  # the one that all its worktrees share


def repository_of(path: Path) -> Repository | None:
    """None outside git. Dotfiles kept in git do not make the whole home folder one repository."""
    roots = (folder for folder in (path, *path.parents) if os.path.lexists(folder / ".git"))
    root = next(roots, None)
    return None if root is None or _is_home_or_root(root) else _read(root)


def plain_folder(folder: Path) -> Repository | None:
    return None if _is_home_or_root(folder) else Repository(folder, folder.name, str(folder))


def _is_home_or_root(folder: Path) -> bool:
    return folder in (Path.home().resolve(), folder.parent)


@lru_cache(maxsize=256)
def _read(root: Path, hops: int = _LOCAL_CLONES) -> Repository:
    common = git(root, "rev-parse", "--git-common-dir").removesuffix("\n")
    shared = (root / common).resolve()
    main = shared.parent if shared.name in (".git", ".bare") else shared
    found = git(root, "config", "--null", "--get-regexp", r"^(acmi-bus\.|remote\..*\.url$)").split("\0")
    config = {key: value.strip() for key, _, value in (line.partition("\n") for line in found)}
    own = Repository(root, main.name.removesuffix(".git"), str(main), git_folder=shared if common else None)
    url = config.get("remote.origin.url") or next(
        (url for key, url in config.items() if key.endswith(".url")), ""
    )
    if re.match(r"[\w-]+:(?!//)", url):  # perhaps a shorthand from git's `insteadOf`; this contacts nobody
        url = git(root, "ls-remote", "--get-url", "--", url).strip() or url
    if address := _URL.fullmatch(url):
        host = _HOST_PREFIX.sub("", (address[1] or address[2]).lower())
        path = _PATH_FILLER.sub("", address[3].rstrip("/").removesuffix(".git").rstrip("/"))
        own = own._replace(name=path.rpartition("/")[2], remote=f"{host}/{path.lower()}")
    elif url and hops:
        original = _read((main / url.removeprefix("file://")).resolve(), hops - 1)
        own = own._replace(name=original.name, remote=original.remote or original.folder)
    return own._replace(project=config.get("acmi-bus.project") or None, tenant=config.get(TENANT_KEY) or None)


def git(folder: Path, *arguments: str) -> str:
    """Empty if git is not installed, or the folder is gone."""
    # Inside a git hook, these would make every folder the hook's own repository.
    env = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_WORK_TREE")}
    with suppress(OSError):
        ran = subprocess.run(
            ["git", *arguments], cwd=folder, env=env, stdin=subprocess.DEVNULL, capture_output=True
        )
        return os.fsdecode(ran.stdout)
    return ""
