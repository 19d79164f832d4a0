import subprocess

import pytest

from support.hosts.script import Call, Edit, Shell, Write
from support.processes import run_cli


def post(desk, summary):
    run_cli(desk.env, "post", "thread:agent-coordination", summary, "--source", "peer")


def test_a_host_that_was_set_up_hears_mail_and_shares_memory_between_windows(desk, host):
    desk.set_up(host)
    shop = desk.repository("shop")
    first, second = desk.open(host, shop), desk.open(host, desk.worktree(shop, "shop-fix"))

    turn = first.turn(
        "Start on the cart.",
        [
            Call("memory_store", content="The cart keeps prices in cents"),
            Write("cart.py", "total = 0\n"),
            lambda: post(desk, "the build is green"),
            Edit("cart.py", "total = 0", "total = 1"),
            Shell("echo no $((6 * 7)) tests; exit 3"),
        ],
    )
    assert "the build is green" in turn.shown
    assert "no 42 tests" in turn.results[-1].text
    assert (shop / "cart.py").read_text() == "total = 1\n"

    recall = Call("memory_recall", query="cart prices")
    assert "in cents" in second.turn("What do we know?", [recall]).results[0].text
    second.kill()

    first.close()
    resumed = desk.open(host, shop, resume=first.session_id)
    turn = resumed.turn("Go on.", [recall])
    assert "Start on the cart." in turn.shown
    assert "in cents" in turn.results[0].text

    resumed.compact("The cart is half done.")
    assert "The cart is half done." in resumed.turn("Finish it.").shown
    resumed.close()

    turn, _ = desk.headless(host, shop, "Check it.", [recall])
    assert "in cents" in turn.results[0].text


@pytest.mark.hosts("codex")
def test_an_idle_codex_window_that_shares_its_server_reads_mail_when_nudged(desk):
    desk.set_up("codex")
    shop = desk.repository("shop")
    first = desk.open("codex", shop)
    second = first.open_beside(shop)
    first.turn("Start on the cart.")
    second.turn("Wait for news.")

    def post_and_nudge():
        post(desk, "the build is green")
        command = ["codex", "queue", "--thread", second.session_id, "--message", "You have mail."]
        subprocess.run(command, env=desk.env, check=True, capture_output=True)

    turn = second.woken_by(post_and_nudge)

    assert "the build is green" in turn.news
    assert "Start on the cart." not in turn.shown
