import json

from support.host_files import SECRET_URL, entry, load


def tenant_in(laptop, folder):
    return laptop.git(folder, "config", "acmi-bus.tenant").strip()


def test_a_project_and_its_worktrees_share_a_tenant_that_a_namesake_does_not(laptop):
    shop, namesake = laptop.repository("a/my shop"), laptop.repository("b/my shop")
    laptop.git(shop, "worktree", "add", "../early")
    (shop / "src").mkdir()

    laptop.run("setup", "claude-code", "--project", "--write", cwd=shop / "src", ACMI_TENANT_ID="shell")
    laptop.run("setup", "claude-code", "--project", "--write", cwd=namesake)

    laptop.git(shop, "worktree", "add", "../late")
    assert tenant_in(laptop, shop) == tenant_in(laptop, laptop.home / "a/late") != tenant_in(laptop, namesake)
    assert tenant_in(laptop, shop).startswith("my-shop-")
    assert entry(shop / ".mcp.json") == entry(laptop.home / "a/early/.mcp.json")
    assert "ACMI_TENANT_ID" not in (shop / ".mcp.json").read_text()
    assert laptop.git(shop, "status", "--porcelain") == ""
    assert not (laptop.home / ".claude.json").exists()


def test_a_project_keeps_its_tenant_when_its_folder_moves(laptop):
    shop = laptop.repository("shop")
    laptop.run("setup", "claude-code", "--project", "--write", cwd=shop)
    tenant = tenant_in(laptop, shop)

    moved = shop.rename(laptop.home / "store")
    laptop.run("setup", "claude-code", "--project", "--write", cwd=moved)

    assert tenant_in(laptop, moved) == tenant


def test_removal_leaves_the_repository_as_it_was_once_the_last_host_goes(laptop):
    shop = laptop.repository("shop")
    before = laptop.files()
    for host in ("claude-code", "codex"):
        laptop.run("setup", host, "--project", "--write", cwd=shop)
    tenant = tenant_in(laptop, shop)

    laptop.run("setup", "codex", "--project", "--remove", cwd=shop)
    assert tenant_in(laptop, shop) == tenant

    assert tenant in laptop.run("setup", "claude-code", "--project", "--remove", cwd=shop).stdout
    assert laptop.files() == before


def test_claude_code_gets_its_entry_in_the_users_file_if_git_tracks_the_projects(laptop):
    shop = laptop.repository("shop")
    laptop.write("shop/.mcp.json", '{"mcpServers": {"db": {"command": "x"}}}')
    laptop.git(shop, "add", ".mcp.json")
    laptop.git(shop, "commit", "-m", "Share a server")
    before = laptop.files()

    laptop.run("setup", "claude-code", "--project", "--write", cwd=shop, ACMI_REDIS_URL=SECRET_URL)

    assert laptop.git(shop, "status", "--porcelain") == ""
    own = load(laptop.home / ".claude.json")
    assert own["projects"][str(shop)]["mcpServers"]["acmi-bus"]["command"] == str(laptop.program)
    assert "mcpServers" not in own

    laptop.run("setup", "claude-code", "--project", "--remove", cwd=shop)
    assert laptop.files() == before


def test_another_hosts_tracked_file_is_left_alone_and_the_way_round_is_named(laptop):
    shop = laptop.repository("shop")
    file = laptop.write("shop/.codex/config.toml", "# the team's\n")
    laptop.git(shop, "add", ".codex")

    error = laptop.run("setup", "codex", "--project", "--write", cwd=shop, check=False).stderr

    assert "git tracks" in error and "acmi-bus setup codex --write" in error
    assert list(file.parent.iterdir()) == [file]
    assert file.read_text() == "# the team's\n"


def test_a_tenant_that_an_entry_names_moves_to_gits_config(laptop):
    shop = laptop.repository("shop")
    old = {"command": "acmi-bus", "args": ["mcp"], "env": {"ACMI_TENANT_ID": "with-data"}}
    file = laptop.write("shop/.mcp.json", json.dumps({"mcpServers": {"acmi-bus": old}}))
    laptop.git(shop, "config", "acmi-bus.tenant", "other")
    error = laptop.run("setup", "claude-code", "--project", "--write", cwd=shop, check=False).stderr
    assert "with-data" in error and "other" in error

    laptop.git(shop, "config", "--unset", "acmi-bus.tenant")
    laptop.run("setup", "claude-code", "--project", "--write", cwd=shop)

    assert tenant_in(laptop, shop) == "with-data"
    assert "ACMI_TENANT_ID" not in file.read_text()


def test_a_host_with_no_project_config_refuses_project(laptop):
    result = laptop.run("setup", "windsurf", "--project", cwd=laptop.repository("shop"), check=False)

    assert "no config per project" in result.stderr
