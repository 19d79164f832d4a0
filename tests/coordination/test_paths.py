import itertools
from fnmatch import fnmatchcase

import pytest

from acmi_bus.bus import InvalidArgument
from acmi_bus.bus.coordination.claims.resources import fixed_folders, normalised, overlap


@pytest.mark.parametrize(
    ("typed", "stored"),
    [
        ("path:./src//auth/", "path:src/auth"),
        (" path: src\\auth\\a.py ", "path:src/auth/a.py"),
        ("path:src/x/../a.py", "path:src/a.py"),
        ("path:./", "path:."),
        ("path:cafe\u0301", "path:caf\u00e9"),
        ("acmi:work:login", "work:login"),
        (" Work:Login", "work:Login"),
        ("PATH:src", "path:src"),
        (r"path:app/\[id\]/page.tsx", "path:app/[id]/page.tsx"),
        (r"path:app\[id]\page.tsx", "path:app/[id]/page.tsx"),
        ("db:migrations", "db:migrations"),
    ],
)
def test_spellings_of_a_resource_become_one(typed, stored):
    assert normalised(typed) == stored


@pytest.mark.parametrize(
    "typed",
    [
        "path:/srv/a",
        "path:C:\\a",
        "path:\\\\host\\a",
        "path:~/a",
        "path:a/../../b",
        "path:",
        "work:",
        "work:a:b",
        "a\nb",
    ],
)
def test_a_resource_that_names_nothing_in_the_repository_is_refused(typed):
    with pytest.raises(InvalidArgument, match=r"^resource"):
        normalised(typed)


@pytest.mark.parametrize(
    ("one", "other", "conflict"),
    [
        ("src", "src/auth/a.py", True),
        (".", "docs/a.md", True),
        ("src/*.py", "src/a.py", True),
        ("src/*.py", "src/test_*", True),
        ("src/*", "src/auth/a.py", True),
        ("**/*.py", "src/auth", True),
        ("src/**/*.py", "src/a/b/c.py", True),
        ("README.md", "readme.md", True),
        ("src/*.{ts,tsx}", "src/a.tsx", True),
        ("{src/a,lib}/x.py", "lib/x.py", True),
        ("app/[id]/page.tsx", "app/[id]", True),
        ("src/[ab].py", "src/a.py", True),
        ("src/@(a|b).py", "src/b.py", True),
        ("a[b", "a[b/c", True),
        ("src", "src2/a.py", False),
        ("src/a.py", "src/a.pyi", False),
        ("src/*.py", "src/a.md", False),
        ("src/*.py", "src/*.md", False),
        ("src/*.py", "src/auth/a.py", False),
        ("src/**", "docs/**", False),
        ("app/(shop)/a", "app/(admin)/a", False),
        ("app/[id]/page.tsx", "app/[id]/layout.tsx", False),
    ],
)
async def test_paths_conflict_when_they_may_cover_the_same_file(bus, one, other, conflict):
    for project, (first, second) in enumerate([(one, other), (other, one)]):
        assert await bus.claims.acquire(f"path:{first}", agent="a", project=f"p{project}")
        assert (
            await bus.claims.acquire(f"path:{second}", agent="b", project=f"p{project}")
        ).granted != conflict


def test_no_two_patterns_that_cover_one_file_are_taken_for_disjoint():
    def covers(pattern, path):
        if not pattern:
            return True
        if pattern[0] == "**":
            return any(covers(pattern[1:], path[skipped:]) for skipped in range(len(path) + 1))
        return bool(path) and fnmatchcase(path[0], pattern[0]) and covers(pattern[1:], path[1:])

    segments = ["a", "ab", "*", "a*", "*b", "?", "?b", "[ab]", "[!a]b", "**"]
    files = list(itertools.product(["a", "b", "ab", "bb"], repeat=3))
    covered = {
        f"path:{'/'.join(pattern)}": {path for path in files if covers(pattern, path)}
        for depth in (1, 2)
        for pattern in itertools.product(segments, repeat=depth)
    }
    for one, other in itertools.combinations(covered, 2):
        if covered[one] & covered[other]:
            shorter, longer = sorted((fixed_folders(one)[-1], fixed_folders(other)[-1]), key=len)
            assert overlap(one, other) and longer.startswith(shorter), (one, other)


async def test_projects_do_not_conflict_and_need_not_be_repeated(bus):
    assert await bus.claims.acquire("path:src", agent="a", project="web")
    assert await bus.claims.acquire("path:src", agent="b", project="api")
    assert not await bus.claims.acquire("path:src", agent="c")

    assert (await bus.claims.renew("path:src/", agent="a")).project == "web"
    assert (await bus.claims.release("path:src", agent="a")).released
    assert [row["holder"] for row in (await bus.claims.list()).rows] == ["b"]


async def test_a_takeover_names_the_overlapping_claims_that_it_ended(bus):
    await bus.claims.acquire("path:src/a.py", agent="a")
    await bus.claims.acquire("path:src/b.py", agent="a")
    await bus.claims.acquire("path:docs/a.md", agent="b")

    assert not await bus.claims.acquire("path:src", agent="a")
    assert (await bus.claims.acquire("path:.", agent="a", takeover=True)).holder == "b"
    wider = await bus.claims.acquire("path:src", agent="a", takeover=True)

    assert wider.replaced == ["path:src/a.py", "path:src/b.py"]
    assert [row["resource"] for row in (await bus.claims.list(resource="path:src/c.py")).rows] == ["path:src"]
