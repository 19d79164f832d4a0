import subprocess

from support.processes import ACMI_BUS


def test_the_demo_shows_windows_at_work_wherever_it_is_run_and_leaves_the_real_store_alone(
    env, server, tmp_path
):
    (tmp_path / ".gitconfig").write_text("[acmi-bus]\nproject = global\n")
    for words in ("init", "config acmi-bus.project mine", "config acmi-bus.tenant mine"):
        subprocess.run(["git", *words.split()], cwd=tmp_path, check=True, capture_output=True)
    own = {"ACMI_AGENT_ID": "me", "ACMI_PROJECT": "mine", "HOME": str(tmp_path), "COLUMNS": "400"}

    ran = subprocess.run([ACMI_BUS, "demo"], cwd=tmp_path, env=env | own, capture_output=True, text=True)

    assert (ran.returncode, ran.stderr) == (0, "")
    lines = [" ".join(line.split()) for line in ran.stdout.splitlines()]
    assert lines.count("claude-code-shop-2 opens in the project shop") == 2
    assert [line for line in lines if " hears " in line or " edits src" in line] == [
        "claude-code-shop-2 hears a broadcast from claude-code-shop-1",
        "claude-code-shop-2 hears direct mail from claude-code-shop-1",
        "codex-blog-1 hears nothing",
        "claude-code-shop-2 edits src/auth/session.py: allowed",
        "codex-blog-1 edits src/auth/session.py: allowed",
        "claude-code-shop-1 edits src/auth/session.py: refused",
        "claude-code-shop-1 edits src/auth/session.py: allowed",
    ]
    assert "└─ claude-code-shop-2 handoff-complete: Fixed, with a test" in lines
    bootstrap = ran.stdout.partition("  rollup  ")[2].partition("peers")[0]
    assert all(part in bootstrap for part in ("regression test", "is it tested", "work:login", "SESSION_TTL"))
    assert server.client.dbsize() == 0
