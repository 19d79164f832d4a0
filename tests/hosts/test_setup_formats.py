"""Files as people and hosts save them keep their text through `--write` and `--remove`."""

import json
import os
import sys
import tomllib

import pytest

from acmi_bus.cli.dispatch import dispatch
from acmi_bus.cli.hosts import json_text
from support.host_files import SERVER_FILES, load

TOML = {
    "empty": "",
    "only a comment": "# mine",
    "no other server": 'model = "o9"  # fast\n',
    "tables": '# mine\n[mcp_servers.other]\ncommand = "x"\n\n# the screen\n[tui]\nbell = true\n',
    "split tables": '[mcp_servers.a]\ncommand = "x"\n[tui]\nbell = true\n[mcp_servers.b]\ncommand = "x"',
    "empty table": "[mcp_servers]\n",
    "inline": '# mine\nmcp_servers = { other = { command = "x" } }\n',
    "dotted": 'mcp_servers.other.command = "x"\nmodel = "o9"\n',
    "header in a string": 'notes = """\n[mcp_servers.acmi-bus]\n"""\n',
    "arrays of tables": '[[hooks.Stop]]\n[[hooks.Stop.hooks]]\ncommand = "a"\n[[hooks.Stop]]\nlimit = 1\n',
    "windows": '\ufeff# mine\r\nmodel = "o9"\r\n',
}
JSON = {
    "empty": "",
    "blank": "\n",
    "only a comment": "// mine",
    "one line": '{"a":1,"mcpServers":{}}',
    "comments": '// mine\n{\n  /* two\n lines */\n  "url": "http://x/*y*/", // why\n  "b": 2 // last\n}\n',
    "trailing commas": '{\n\t"mcpServers": {\n\t\t"other": {"args": ["x",],},\n\t},\n}\n',
    "commented out": '{\n  "mcpServers": {\n    // "other": {}\n  },\n  "hooks": {"AfterTool": []}\n}',
    "windows": '\ufeff{\r\n    "a": 1 // mine\r\n}\r\n',
    "odd values": r'{"a": "\ud83d", "n": 12345678901234567890, "f": 1.50, "u": "\u00e9"}',
}
SAVED = [pytest.param("codex", text, id=f"toml {name}") for name, text in TOML.items()]
SAVED += [pytest.param("gemini", text, id=f"json {name}") for name, text in JSON.items()]


@pytest.fixture
def setup(laptop, monkeypatch, caplog):
    """The command in this process, since a new one for each file would cost a second."""
    monkeypatch.setattr(os, "environ", dict(laptop.env))
    monkeypatch.setattr(sys, "argv", [str(laptop.program)])
    monkeypatch.chdir(laptop.home)
    caplog.set_level("WARNING", "acmi_bus")  # the command sets it, and this puts it back afterwards

    def setup(*arguments):
        assert dispatch(["setup", *arguments]) == 0

    return setup


def parse(file):
    return (tomllib if file.suffix == ".toml" else json_text).loads(file.read_bytes().decode("utf-8-sig"))


@pytest.mark.parametrize(("host", "text"), SAVED)
def test_setup_only_adds_to_a_file_and_removal_gives_back_every_byte(laptop, setup, host, text):
    file = laptop.write(SERVER_FILES[host], text)
    key, before = "mcp_servers" if host == "codex" else "mcpServers", parse(file)

    setup(host, "--write")
    setup(host, "--write", "--agent", "coder")

    after, written = parse(file), file.read_bytes().decode()
    assert after[key].pop("acmi-bus")["args"] == ["mcp", "--host", host, "--agent", "coder"]
    assert after | {"hooks": None} == {key: {}} | before | {"hooks": None}
    remaining = iter(written)
    assert all(character in remaining for character in text)
    assert written.count("\r\n") == (written.count("\n") if "\r\n" in text else 0)

    setup(host, "--remove")
    assert laptop.files() == {file: text.encode()}


def test_what_follows_our_toml_table_outlasts_an_update_and_removal(laptop):
    file = laptop.write(SERVER_FILES["codex"], 'model = "o9"\n')
    laptop.run("setup", "codex", "--write")
    later = "\n# about the screen\n[tui]\nbell = true\n# the end\n"
    file.write_text(file.read_text() + later)

    laptop.run("setup", "codex", "--write", "--agent", "coder", ACMI_TIMEOUT_MS="900")
    assert later in file.read_text()

    laptop.run("setup", "codex", "--remove")
    assert file.read_text() == 'model = "o9"\n' + later


def test_what_the_user_adds_to_a_json_file_of_ours_outlasts_removal(laptop):
    laptop.run("setup", "gemini", "--write")
    file = laptop.home / SERVER_FILES["gemini"]
    file.write_text(file.read_text().replace("{", '{\n  // dark is easier\n  "theme": "dark",', 1))

    laptop.run("setup", "gemini", "--remove")

    assert file.read_text() == '{\n  // dark is easier\n  "theme": "dark"\n}\n'


def test_what_a_host_saved_since_setup_outlasts_removal(laptop):
    file = laptop.write(".claude.json", '{"starts": 1}')
    laptop.run("setup", "claude-code", "--write")
    file.write_text(json.dumps(load(file) | {"starts": 2}, indent=2))

    laptop.run("setup", "claude-code", "--remove")

    assert file.read_text() == '{\n  "starts": 2\n}'


def test_opencode_gets_the_entry_in_the_jsonc_file_that_it_already_has(laptop):
    file = laptop.write(".config/opencode/opencode.jsonc", "{} // mine\n")

    laptop.run("setup", "opencode", "--write", ACMI_TIMEOUT_MS="900")

    server = parse(file)["mcp"]["acmi-bus"]
    assert (server["type"], server["environment"]["ACMI_TIMEOUT_MS"]) == ("local", "900")
    assert list(file.parent.iterdir()) == [file]
