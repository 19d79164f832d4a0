"""Commands on a machine whose windows use a shared server, or a Redis that the shell does not name."""

import json
import socket

import pytest

from support.embedded import embedded_home
from support.service import create_token, serving


@pytest.fixture
def shop(laptop):
    return laptop.repository("shop")


@pytest.fixture(autouse=True)
def own_store(laptop, tmp_path):
    with embedded_home(tmp_path / "own") as home:
        laptop.env["ACMI_HOME"] = str(home.settings.home)
        yield home


def check(laptop, folder, *options, **env):
    """The holders in the way of a file."""
    done = laptop.run("claim", "check", "src/a.py", *options, "--json", cwd=folder, check=False, **env)
    assert done.returncode == 3, done.stdout
    return sorted(claim["holder"] for claim in json.loads(done.stdout)["blocked"].values())


def test_claim_check_asks_the_shared_server_and_other_commands_refuse(laptop, shop, env, server, own_store):
    laptop.run("claim", "acquire", "path:src", "--agent", "ada", cwd=shop, ACMI_REDIS_URL=server.url)
    token = create_token(env, "ada")
    with serving(env, "--no-workers") as service:
        laptop.run("setup", "claude-code", "--url", service.url, "--write", ACMI_TOKEN=token)
        assert check(laptop, shop) == ["ada"]  # whoever is at the terminal is not the token's agent
        laptop.run("claim", "check", "src/a.py", "--agent", "ada", cwd=shop)
        laptop.run("claim", "check", "src/a.py", cwd=laptop.repository("blog"))
        for command in (("post", "t", "hello"), ("claim", "list")):
            refusal = laptop.run(*command, cwd=shop, check=False).stderr
            assert service.url in refusal and "ACMI_REDIS_URL=embedded" in refusal
        assert not own_store.server.is_running()

        laptop.run("setup", "codex", "--write")  # now there are windows of both kinds
        laptop.run("claim", "acquire", "path:docs", "--agent", "bob", cwd=shop, CODEX_THREAD_ID="one")
        assert check(laptop, shop, "docs/a.md") == ["ada", "bob"]
        laptop.run("post", "t", "hello", check=False)

    assert check(laptop, shop, "docs/a.md") == ["bob"]
    assert "no answer from" in laptop.run("claim", "check", "src/a.py", cwd=shop, check=False).stderr
    laptop.run("post", "t", "hello", ACMI_REDIS_URL="embedded")
    laptop.run("setup", "claude-code", "--remove")
    laptop.run("post", "t", "hello")


def test_a_repositorys_own_setup_counts_only_there(laptop, shop, server):
    laptop.run("setup", "claude-code", "--write")
    laptop.run("setup", "claude-code", "--project", "--write", cwd=shop, ACMI_REDIS_URL=server.url)
    laptop.run("claim", "acquire", "path:src", "--agent", "ada", cwd=shop, ACMI_REDIS_URL=server.url)

    assert check(laptop, shop) == ["ada"]
    assert "a Redis that this shell" in laptop.run("inbox", cwd=shop, check=False).stderr
    laptop.run("post", "t", "hello")


def test_commands_use_the_embedded_store_that_the_server_itself_serves(laptop):
    with serving(laptop.env, "--no-workers") as service:
        laptop.run("setup", "codex", "--url", service.url, "--write")
        laptop.run("post", "t", "while it runs")
    laptop.run("post", "t", "while it is stopped")
    with socket.create_server(("127.0.0.1", int(service.url.rpartition(":")[2]))):
        laptop.run("post", "t", "when another has its port", check=False)
