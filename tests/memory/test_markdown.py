import asyncio

import pytest

from acmi_bus.bus import Bus, InvalidArgument, NotFound
from acmi_bus.bus.core import Change
from acmi_bus.bus.memory.markdown_points import PARSER, points_in
from acmi_bus.schemas.memory import MemoryStored
from support.processes import cli_json, run_cli

TOKEN = f"ghp_{'a1' * 18}"
GUIDE = """---
name: guide
---
# Shop

A web shop, written
in Python. <!-- ask about this -->

@AGENTS.md

## Testing

Run the suite with:

```sh
# not a heading
make test
```

Never:
* mock Redis
* sleep in a test
  - poll instead

Staging
-------

### Database

1. The port is 5433

| Name | Owner |
|---|---|
| cart | Dana |

> Back up first.

<!-- - a point that is switched off -->
"""


def test_each_point_makes_sense_alone():
    points = points_in(GUIDE)
    assert [point.content for point in points] == [
        "Shop: A web shop, written in Python.",
        "Testing: Run the suite with:\n```sh\n# not a heading\nmake test\n```",
        "Testing: Never: mock Redis",
        "Testing: Never: sleep in a test\n- poll instead",
        "Staging / Database: The port is 5433",
        "Staging / Database: Name: cart; Owner: Dana",
        "Staging / Database: Back up first.",
    ]
    assert points[-1].headings == ("Shop", "Staging", "Database")


def test_spacing_makes_no_difference():
    for spaced in (
        GUIDE.replace("\n", " \n"),
        GUIDE.replace("in Python", "in\xa0 Python"),
        GUIDE.replace("- ", "-\xa0"),
    ):
        assert points_in(spaced) == points_in(GUIDE)


def test_with_no_title_every_heading_counts():
    points = points_in("## Staging\n### Port\n5433\n## Production\n### Port\n5432")
    assert [point.content for point in points] == ["Staging / Port: 5433", "Production / Port: 5432"]


@pytest.fixture
def shop(bus):
    return bus.in_project("shop").memory


async def current(memory):
    return {item["content"]: item for item in (await memory.context(limit=100)).items}


def counts(report):
    return {name: count for name, count in report.items() if count and name != "files"}


async def test_a_repeat_follows_the_changes_from_any_worktree(shop, bus, tmp_path):
    async def imported(*points, root=tmp_path, **options):
        root.mkdir(exist_ok=True)
        (root / "CLAUDE.md").write_text("# Rules\n" + "".join(f"- {point}\n" for point in points))
        return counts(await shop.import_markdown(root / "CLAUDE.md", root=root, **options))

    uv, port, key = "Install with uv", "The staging port is 5433", f"CI pushes with {TOKEN}"
    assert await imported(uv, port, key, uv, dry_run=True) == {"added": 3, "masked": 1}
    assert await bus.log.head() == 0
    await imported(uv, port, key)
    before, head = await current(shop), await bus.log.head()
    assert before[f"Rules: {uv}"]["provenance"] == {
        "source": "CLAUDE.md",
        "heading": "Rules",
        "imported": True,
    }
    assert before["Rules: CI pushes with [secret]"]["class"] == "procedural"
    assert await imported(key, port, uv, root=tmp_path / "worktree") == {"unchanged": 3}
    assert await bus.log.head() == head

    moved = port.replace("33", "34")
    assert await imported(uv, moved, "Be brief") == {"added": 1, "changed": 1, "removed": 1, "unchanged": 1}
    after = await current(shop)
    assert after.keys() == {f"Rules: {point}" for point in (uv, moved, "Be brief")}
    assert (await shop.get(before[f"Rules: {port}"]["id"]))["supersededBy"] == after[f"Rules: {moved}"]["id"]

    await shop.delete(after["Rules: Be brief"]["id"])
    await shop.store("Install with pixi", supersedes=after[f"Rules: {uv}"]["id"])
    assert await imported(uv, port, "Be brief") == {"changed": 1, "skipped": 2}
    assert (await current(shop)).keys() == {"Install with pixi", f"Rules: {port}"}
    await bus.custody.purge()
    assert (await bus.custody.verify()).differences == []


async def test_a_folder_is_followed_and_nothing_beside_it(shop, bus, tmp_path, settings):
    root = tmp_path / "shop"
    names = ["notes/a.md", "notes/deep/b c.MD", "notes/node_modules/d.md", "notes/e.txt", "notes-2/f.md"]
    for name in [*names, "../outside.md"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(f"\ufeff{name}\r\n".encode())
    await shop.import_markdown([root / "notes/e.txt", root / "notes-2", tmp_path / "outside.md"], root=root)
    async with Bus.connect(settings=settings) as other:
        both = (shop, other.in_project("shop").memory)
        await asyncio.gather(*(each.import_markdown(root / "notes", root=root) for each in both))
    await bus.in_project("blog").memory.import_markdown(root / "notes/a.md", root=root)
    assert (await bus.memory.stats())["memories"] == 6

    for name in ("notes/a.md", "notes-2/f.md", "../outside.md"):
        (root / name).unlink()
    for folder in (root / "notes", root):
        assert counts(await shop.import_markdown(folder, root=root)) == {"removed": 1, "unchanged": 1}
    assert (await current(shop)).keys() == {"notes/deep/b c.MD", "notes/e.txt", "../outside.md"}
    assert (await current(bus.in_project("blog").memory)).keys() == {"notes/a.md"}


async def test_a_bad_file_is_named_and_nothing_is_imported(shop, bus, tmp_path):
    (tmp_path / "a.md").write_text("Good")
    for encoding in ("utf-16", "utf-16-le", "cp1252"):
        (tmp_path / "b.md").write_text("Café", encoding=encoding)
        with pytest.raises(InvalidArgument, match=r"b\.md is not UTF-8"):
            await shop.import_markdown(tmp_path)
    with pytest.raises(NotFound, match=r"c\.md"):
        await shop.import_markdown([tmp_path / "a.md", tmp_path / "c.md"])
    assert await bus.log.head() == 0


async def test_an_export_shows_every_memory_as_text_with_what_a_reviewer_should_know(shop, bus):
    old = await shop.store("The lead is Dana", context="Ops")
    new = await shop.store("The lead is now `Robin`", context="ops")
    await shop.retire((await shop.store("Withdrawn"))["id"])
    tricks = ["# Title", "<!-- hidden", "![](https://example.com/a.png)", "[a]: hidden", "```\n\x1b[2J", "--"]
    await shop.store_many([{"content": trick, "context": "<b>"} for trick in tricks])
    await bus._handle.writer.write(Change([MemoryStored(key="memory:early", content=TOKEN)]))

    text = await shop.export_markdown()
    assert f"### Ops\n\n- The lead is Dana\n\n  <sub>id {old['id']} · semantic · anonymous · 2" in text
    assert f"seems outdated by {new['id']}" in text and "- The lead is now `Robin`" in text
    assert TOKEN not in text and "holds a secret" in text and "\x1b" not in text
    page = PARSER.render(text)
    assert (page.count("<li>"), page.count("<h1>"), page.count("hidden")) == (9, 1, 2)
    assert "<img" not in page and "<b>" not in page and "<!--" not in page
    assert "Withdrawn" not in text and "withdrawn" in await shop.export_markdown(retired=True)
    assert points_in(await shop.export_markdown("ops"))[0].text == "The lead is Dana"


def test_the_commands(env, tmp_path):
    (tmp_path / "AGENTS.md").write_text(f"- The lead is Dana\n- Push with {TOKEN}\n")
    said = run_cli(env, "memory", "import", str(tmp_path / "AGENTS.md"), "--project", "shop").stdout
    assert said == "Read 1 file for the project shop: 2 added.\nMasked 1 secret.\n"
    stored = run_cli(env, "memory", "store", "The lead is now Robin", "--project", "shop")
    assert "Seems to correct md-" in stored.stderr and len(stored.stdout.split()) == 1
    assert "Seems outdated" in run_cli(env, "memory", "recall", "--since", "1h", "--project", "shop").stdout
    assert "- Push with [secret]" in run_cli(env, "memory", "export", "--project", "shop").stdout
    assert "--force" in cli_json(env, "memory", "export", str(tmp_path / "AGENTS.md"), status=2)["error"]
