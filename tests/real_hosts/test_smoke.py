from support.hosts.script import Call, Edit, Shell, Write
from support.processes import run_cli


def test_a_host_that_was_set_up_uses_our_tools_and_hears_mail_in_every_window(desk, host):
    def post(summary):
        run_cli(desk.env, "post", "thread:agent-coordination", summary, "--source", "peer")

    desk.set_up(host)
    shop = desk.repository("shop")
    first, second = desk.open(host, shop), desk.open(host, desk.worktree(shop, "shop-fix"))

    turn = first.turn(
        "Start on the cart.",
        [
            Call("memory_store", content="The cart keeps prices in cents"),
            Write("cart.py", "total = 0\n"),
            lambda: post("the build is green"),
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
