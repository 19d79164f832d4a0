"""What the commands of a runner leave in the current folder, and on the bus."""

from pathlib import Path

import psutil

from support.processes import eventually

UNTIL_GO = "until [ -e go ]; do sleep 0.05; done"


def lines(name):
    return Path(name).read_text().splitlines() if Path(name).exists() else []


async def written(name, count=1):
    await eventually(lambda: len(lines(name)) >= count)
    return lines(name)


def living(pids):
    """Those that still run."""

    def is_alive(pid):
        try:
            return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(is_alive, pids))


async def endings(bus, entity):
    """The summaries of the runner's posts, oldest first."""
    events = (await bus.entities.get(entity, events=100))["timeline_recent"]
    return [event["summary"] for event in reversed(events) if event["kind"].startswith("run-")]


async def standing(bus, work_id):
    item = await bus.work.get(work_id)
    return item.state, item.failed_attempts
