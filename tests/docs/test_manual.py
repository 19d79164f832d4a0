import argparse
import importlib
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from acmi_bus.cli.dispatch import COMMANDS

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
EXAMPLES = {
    f"{page.relative_to(ROOT)} {number}": code
    for page in PAGES
    for number, code in enumerate(
        re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S), 1
    )
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name, env, tmp_path):
    (tmp_path / "example.py").write_text(EXAMPLES[name], encoding="utf-8")
    done = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr


def test_the_tool_reference_is_current():
    generator = runpy.run_path(str(ROOT / "docs" / "generate_tools.py"))
    assert generator["PAGE"].read_text("utf-8") == generator["page"](), "run: python docs/generate_tools.py"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_index_lists_every_page():
    index = ROOT / "docs" / "README.md"
    pages = {
        page.relative_to(index.parent).as_posix() for page in index.parent.rglob("*.md") if page != index
    }
    assert pages - set(re.findall(r"\]\(([^)#]*)", index.read_text("utf-8"))) == set()


def test_every_command_and_setting_is_listed():
    listed = (ROOT / "docs" / "reference" / "cli.md").read_text("utf-8")
    sources = [
        path.read_text("utf-8")
        for folder in ("bus", "cli", "workers", "mcp_server")
        for path in (ROOT / folder).rglob("*.py")
    ]
    settings = {name for source in sources for name in re.findall(r'"(ACMI_[A-Z_]*[A-Z])"', source)}
    assert [name for name in [*COMMANDS, *settings] if f"`{name}`" not in listed] == []


def options_of(parser):
    for action in parser._actions:
        yield from action.option_strings
        for inner in action.choices.values() if isinstance(action.choices, dict) else ():
            if isinstance(inner, argparse.ArgumentParser):
                yield from options_of(inner)


def test_every_option_that_a_page_gives_a_command_exists():
    unknown = []
    for name in COMMANDS:
        parser = argparse.ArgumentParser()
        module = "import_" if name == "import" else name
        importlib.import_module(f"acmi_bus.cli.commands.{module}").configure(parser)
        known = set(options_of(parser))
        for page in PAGES:
            for words in re.findall(rf"(?:acmi-bus |`){name} ([^`|#\n]*)", page.read_text("utf-8")):
                given = re.findall(r"(?<!\S)--[\w-]+", words.partition(" -- ")[0])
                unknown += [(page.name, name, option) for option in given if option not in known]
    assert unknown == []
