"""`acmi-bus run` as a real process, and four of them together."""

import random
import signal
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack

import anyio.to_thread
import pytest

from acmi_bus.bus.coordination.work import projection
from acmi_bus.cli.main import main
from support.processes import eventually, running
from support.traces import endings, lines, living, standing, written

pytestmark = pytest.mark.anyio

# A child, and a grandchild that has a session and an environment of its own, as a host's tools have.
FAMILY = """echo $$ >> pids; sleep 600 & echo $! >> pids
env -i perl -MPOSIX -e 'setsid; $| = 1; print qq($$\n); sleep 600' >> pids"""

# The command as it is installed, but for the back-off, whose 25 seconds would be most of the proof's time.
QUICK_BACKOFF_MS = (500, 1_000)
WITH_QUICK_BACKOFF = f"""
import sys
from acmi_bus.schemas import coordination
coordination.BACKOFF_MS = {QUICK_BACKOFF_MS}
from acmi_bus.cli.main import main
sys.exit(main(sys.argv[1:]))
"""

PROOF = """
first_time() { mkdir "tried-$ACMI_WORK_ID" 2> /dev/null; }
hang() { echo $$ >> pids; exec sleep 600; }
if [ -n "$DOOMED" ]; then
    echo "$ACMI_WORK_ID" >> doomed
    if [ "$(wc -l < doomed)" -eq 5 ]; then echo $$ >> pids; kill -KILL $PPID; hang; fi
fi
case $ACMI_WORK_ID in
    bad-*0) kill -KILL $$ ;;
    bad-*) echo "no good"; exit 1 ;;
    crash-*) first_time && exit 70 ;;
    killed-*) first_time && kill -KILL $$ ;;
    hang-*) first_time && hang ;;
esac
echo "$ACMI_WORK_ID" >> finished
"""


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--agent", "a", "--", "no-such-program"], "there is no program 'no-such-program'"),
        (["--agent", "a"], "give a command"),
        (["--project", "*", "--", "true"], "--agent"),
        (["--jobs", "0", "--", "true"], "from 1 to 100"),
        (["--timeout", "soon", "--", "true"], "a span such as"),
    ],
)
def test_bad_arguments_are_named(arguments, complaint, capsys):
    try:
        status = main(["run", *arguments])
    except SystemExit as stop:
        status = stop.code
    assert status == 2 and complaint in capsys.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_a_signal_leaves_no_process_no_claim_and_no_failure(bus, env, number):
    await bus.work.plan([{"id": "a"}, {"id": "b"}])
    with running(env, "run", "--agent", "coder", "-j", 2, "--", "sh", "-c", FAMILY) as runner:
        pids = await written("pids", 6)
        runner.send_signal(number)
        runner.send_signal(number)
        assert await anyio.to_thread.run_sync(runner.wait) == 128 + number
    assert not living(pids) and (await bus.claims.list()).rows == []
    assert [await standing(bus, name) for name in "ab"] == [("ready", 0)] * 2
    [ending] = await endings(bus, "work:a")  # sh may have had time to say that its child was terminated
    assert ending.startswith("The command was stopped with its runner; the item is ready.")


def _plan():
    """Five layers of 100. The bad items come first, so that their backing off overlaps the rest."""
    chance, layers = random.Random(13), []
    troubles = [{"bad": 11, "hang": 3, "crash": 6}, {"killed": 6}, {}, {"crash": 6}, {}]
    for depth, counts in enumerate(troubles):
        kinds = [kind for kind, count in counts.items() for _ in range(count)]
        below = [item["id"] for layer in layers[-2:] for item in layer if not item["id"].startswith("bad")]
        layers.append(
            [
                {"id": f"{kind}-{depth}{number:02}", "depends_on": chance.sample(below, 3) if below else []}
                for number, kind in enumerate(kinds + ["good"] * (100 - len(kinds)))
            ]
        )
    layers[-1][-1] = {"id": "behind-a-bad-one", "depends_on": ["bad-001"]}
    return layers


@pytest.mark.timeout(300)
async def test_four_runners_finish_500_dependent_items_through_every_trouble(bus, env, monkeypatch):
    monkeypatch.setattr(projection, "BACKOFF_MS", QUICK_BACKOFF_MS)
    needs = {}
    for layer in _plan():
        await bus.as_agent("planner").work.plan(layer)
        needs |= {item["id"]: item["depends_on"] for item in layer}
    bad = {name for name in needs if name.startswith("bad")}
    good = needs.keys() - bad - {"behind-a-bad-one"}
    assert len(needs) == 500

    options = ["--drain", "--done-on-success", "--timeout", 4, "--ttl", 10, "--", "sh", "-c", PROOF]
    fleet = [("ant", 1, {"DOOMED": "yes"}), ("bee", 3, {}), ("bee", 2, {}), ("cat", 2, {})]
    quickly = {"program": [sys.executable, "-c", WITH_QUICK_BACKOFF], "stdout": subprocess.DEVNULL}
    with ExitStack() as stack:
        runners = [
            stack.enter_context(running(env | more, "run", "--agent", agent, "-j", jobs, *options, **quickly))
            for agent, jobs, more in fleet
        ]
        await eventually(lambda: all(runner.poll() is not None for runner in runners), 280)
    assert [runner.returncode for runner in runners] == [-signal.SIGKILL, 0, 0, 0]

    # By what the commands did.
    finished = lines("finished")
    assert Counter(finished) == Counter(good)
    place = {name: number for number, name in enumerate(finished)}
    assert all(place[needed] < place[name] for name in good for needed in needs[name])
    assert len(lines("pids")) >= 4 and not living(lines("pids"))

    # And by what the bus says.
    assert (await bus.work.board()).counts == {"done": len(good), "failed": len(bad), "blocked": 1}
    assert {row["correlationId"] for row in (await bus.fleet.get()).needs_human.rows} == {
        f"failed-{name}" for name in bad
    }
    assert [await standing(bus, name) for name in bad] == [("failed", 3)] * len(bad)
    assert (await standing(bus, lines("doomed")[-1]))[1] >= 1
    assert "The command timed out after 4 s." in await endings(bus, "work:hang-011")
    assert (await bus.claims.list()).rows == []
