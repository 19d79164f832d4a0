"""What can be claimed, and when two paths overlap. Where that is in doubt, they do."""

import posixpath
import re
import unicodedata
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import combinations, takewhile

from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.coordination import PATHS_PER_CLAIM
from acmi_bus.schemas.errors import InvalidArgument, quoted

PATH, WORK = "path:", "work:"

_KIND = re.compile(r"(?:acmi:(?=work:))?(path:|work:)", re.IGNORECASE | re.ASCII)
_ESCAPED_BRACKETS = re.compile(r"\\\[([^\\/]*)\\\]")  # as a shell writes app/[id]; no Windows separators
_ABSOLUTE = re.compile(r"/|~/|[A-Za-z]:/|file:/")
# With no kind in front: a relative name with a slash or a file's extension, and no colon or space.
_LOOKS_LIKE_A_PATH = re.compile(
    r"(?![/~\\]|.*\.\.[/\\])(?:[^\s:/\\]+[/\\][^\s:]*|[^\s:/\\]*\.[A-Za-z]\w{0,7})"
)
_CHARACTER = re.compile(r"\[(\]?[^\]]*)\]|(.)")
_WILDCARD = re.compile(r"[*?]")
# Classes and alternatives are read as `*`: shells disagree about them, and `[id]` is also a plain name.
_CHOICE = re.compile(r"(?:[\[{]|[@!+*?]\().*[\]})]")
_CHOICE_OF_PATHS = re.compile(r"(?:\{[^}/]*|[@!+*?]\([^)/]*)/.*|\{[^}/]*\{.*")


def normalised(resource: str) -> str:
    text = unicodedata.normalize("NFC", ids.label(resource, "resource", limits.KEY_CHARACTERS).strip())
    if (kind := _KIND.match(text)) is None:
        return normalised(PATH + text) if _LOOKS_LIKE_A_PATH.fullmatch(text) else text
    if kind[1].lower() == WORK:  # an id stays as it was typed, as in every other call
        return WORK + ids.segment(resource.lstrip()[kind.end() :], "resource (id)")
    path = _ESCAPED_BRACKETS.sub(r"[\1]", text[kind.end() :].strip()).replace("\\", "/")
    if not path:
        raise InvalidArgument(
            "name a file, folder or glob, such as path:src/; path:. is everything", field="resource"
        )
    path = posixpath.normpath("/".join(part.strip() for part in path.split("/")))
    if _ABSOLUTE.match(f"{path}/"):
        raise InvalidArgument(
            f"{quoted(path)} is absolute; give it relative to the repository's root", field="resource"
        )
    if path.partition("/")[0] == "..":
        raise InvalidArgument(
            f"{quoted(path)} leaves the repository; give it relative to the root", field="resource"
        )
    return PATH + path


def distinct_paths(paths: Sequence[str]) -> list[str]:
    """Without those that another of them includes."""
    if isinstance(paths, str) or not 0 < len(paths) <= PATHS_PER_CLAIM:
        raise InvalidArgument(f"give a list of 1 to {PATHS_PER_CLAIM} paths", field="paths")
    labels = [ids.label(path, "paths", limits.KEY_CHARACTERS).strip() for path in paths]
    if item := next(filter(is_work, labels), None):
        raise InvalidArgument(
            f"{quoted(item)} is no path; name one work item, before the paths", field="paths"
        )
    names = (normalised(path if _KIND.match(path) else PATH + path) for path in labels)
    given = list({name.lower(): name for name in names}.values())
    kept = [path for path in given if not any(other != path and includes(other, path) for other in given)]
    for one, other in combinations(kept, 2):
        if overlap(one, other):
            raise InvalidArgument(f"{one} may overlap {other}; give a folder that holds both", field="paths")
    return kept


def includes(resource: str, other: str) -> bool:
    """Whether it is the same, or a folder above it."""
    if not (resource.startswith(PATH) and other.startswith(PATH)):
        return resource == other
    return resource == f"{PATH}." or f"{other.lower()}/".startswith(f"{resource.lower()}/")


def of_file(path: str) -> str:
    """A resource that overlaps every claim that could cover this file."""
    if len(path) > (longest := limits.KEY_CHARACTERS - len(PATH) - 1):
        path = f"{path[:longest]}*"
    return normalised(PATH + re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", "?", path))


def covers(resource: str, path: str) -> bool:
    """Exact where `overlap` is cautious, because this one is known to be a file, and no pattern."""
    names = unicodedata.normalize("NFC", path).lower().split("/")
    reached = {0}  # how many of the file's names the pattern so far can stand for
    written = resource.removeprefix(PATH).lower().split("/")
    for index, segment in enumerate(_segments(resource)):
        if segment == "**":
            reached = set(range(min(reached, default=len(names) + 1), len(names) + 1))
        else:
            reached = {
                n + 1 for n in reached if n < len(names) and _names_file(written[index], segment, names[n])
            }
    return bool(reached)


def _names_file(written: str, pattern: str, name: str) -> bool:
    if re.search(r"[{(]", written):
        return fnmatchcase(name, pattern)
    return name == written or fnmatchcase(name, written)  # `[id].tsx` is itself, or `i.tsx`


def is_work(given: str) -> bool:
    """Of a resource as it was typed."""
    kind = _KIND.match(given.strip())
    return kind is not None and kind[1].lower() == WORK


def work_id(resource: str) -> str | None:
    return resource.removeprefix(WORK) if resource.startswith(WORK) else None


@lru_cache(maxsize=1024)
def _segments(resource: str) -> tuple[str, ...]:
    # In lower case, because many file systems ignore it.
    path = _CHOICE_OF_PATHS.sub("**", resource.removeprefix(PATH).lower())
    parts = [] if path == "." else path.split("/")
    return tuple("**" if "**" in part else _CHOICE.sub("*", part).replace("**", "*") for part in parts)


def fixed_folders(resource: str) -> list[str]:
    """The root, then each deeper prefix up to the first wildcard. All that is covered lies under the last."""
    folders = [""]
    for segment in takewhile(lambda segment: not _WILDCARD.search(segment), _segments(resource)):
        folders.append(f"{folders[-1]}{segment}/")
    return folders


def overlap(one: str, other: str) -> bool:
    """Any name may be a folder, so a path also covers whatever is below the things that it matches."""
    written = (resource.removeprefix(PATH).lower().split("/") for resource in (one, other))
    for first, second, *as_written in zip(_segments(one), _segments(other), *written, strict=False):
        if "**" in (first, second):
            return True
        if not _may_match_alike(first, second) or _differ_as_names(*as_written):
            return False
    return True


def _differ_as_names(first: str, second: str) -> bool:
    """Brackets are a name as it stands, such as `[id].tsx`, or else one character."""
    if first == second or re.search(r"[*?{(]|\[[!^]|\[.-.\]", first + second):
        return False
    if fnmatchcase(first, second) or fnmatchcase(second, first):
        return False
    one, other = (
        [set(choice or single) for choice, single in _CHARACTER.findall(name)] for name in (first, second)
    )
    return len(one) != len(other) or any(map(set.isdisjoint, one, other))


def _may_match_alike(first: str, second: str) -> bool:
    first_parts, second_parts = _WILDCARD.split(first), _WILDCARD.split(second)
    if len(first_parts) == 1 or len(second_parts) == 1:
        name, pattern = (first, second) if len(first_parts) == 1 else (second, first)
        return name == pattern or fnmatchcase(name, pattern)
    short_start, long_start = sorted((first_parts[0], second_parts[0]), key=len)
    short_end, long_end = sorted((first_parts[-1], second_parts[-1]), key=len)
    return long_start.startswith(short_start) and long_end.endswith(short_end)
