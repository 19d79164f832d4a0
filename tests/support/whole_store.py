"""The embedded stores in tests/custody/fixtures: Redis's own files, with the views and all else in them.

A committed one never changes. At a release, add another:

    cd tests && python -m support.whole_store custody/fixtures/NAME
"""

import asyncio
import json
import shutil
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import redis

from acmi_bus.bus import Bus, Settings
from support.loopback import Endpoint
from support.notion_server import TOKEN, NotionServer
from support.processes import environment, eventually, run_cli, running
from support.stored_data import THREAD, visible_state, without_the_clock, write_everything

TENANT = "acme"


def client_of(home):
    return redis.Redis(unix_socket_path=str(home / "store" / "redis.sock"))


async def _consume(bus):
    def refuse_rollups(entry):
        if entry.type == "rollup.written":
            raise ValueError

    await bus.consumers.run("audit", refuse_rollups, attempts=1, follow=False)


async def _work_until_killed(bus, env):
    """Leaves a webhook with one event delivered and one being retried, and rows in the Notion mirror."""
    with Endpoint() as endpoint, NotionServer(requests_per_minute=60_000) as notion:
        endpoint.reply = lambda summary: (200 if summary == "delivered" else 503, {}, {})
        await bus.as_operator().webhooks.add("ci", endpoint.url, thread="thread:builds")
        mirror = {"TOKEN": TOKEN, "PARENT_PAGE": notion.parent, "API_URL": notion.url}
        env = env | {f"ACMI_NOTION_{name}": value for name, value in mirror.items()} | {"no_proxy": "*"}

        async def is_settled():
            rows = {row["name"]: row for row in await bus.consumers.list()}
            return rows["webhook:ci"]["error"] and rows.get("notion-sync", {}).get("lag") == 0

        with running(env, "worker"):
            for summary in ("delivered", "owed"):
                await bus.timeline.append("thread:builds", source="coder", summary=summary)
            await eventually(is_settled, 120)


async def whole_state(bus, settings):
    async with Bus.connect(settings=replace(settings, tenant=TENANT)) as other:
        of_the_tenant = await other.entities.get("agent:coder")
    state = {
        "tenant": of_the_tenant,
        "tokens": list(map(asdict, await bus.tokens.list())),
        "webhooks": [(hook.name, hook.thread, hook.secret) for hook in await bus.webhooks.list()],
        "consumers": {row["name"]: (row["position"], row["parked"]) for row in await bus.consumers.list()},
        "parked": await bus.consumers.parked("audit"),
        "registry": (await bus.keys.get("acmi:registry:models:profile")).value,
        "of_another_program": (await bus.keys.get("acmi:notes:plain")).value,
    }
    return await visible_state(bus) | without_the_clock(state)


async def main(stem):
    with tempfile.TemporaryDirectory() as folder:
        env = environment(ACMI_HOME=folder)
        settings = Settings.from_env(env)
        async with Bus.connect(settings=settings) as bus:
            await write_everything(bus)
            with client_of(settings.home) as client:
                client.set("acmi:notes:plain", "not ours")
                # So that the files have both parts: a snapshot, and the commands since.
                client.bgrewriteaof()
                await eventually(lambda: not client.info()["aof_rewrite_in_progress"])
            await bus.as_operator().profile.set("registry:models", {"default": "small"})
            await bus.timeline.append(THREAD, source="coder", kind="hitl-required", summary="Ship it?")
            await bus.tokens.create("coder", tenant=TENANT, read_only=True)
            async with Bus.connect(settings=replace(settings, tenant=TENANT)) as other:
                await other.signals.update("agent:coder", {"focus": "another tenant's"})
            await _work_until_killed(bus, env)
            await _consume(bus)
            state = await whole_state(bus, settings)
        run_cli(env, "down")
        shutil.copytree(settings.home / "store" / "appendonlydir", Path(stem, "appendonlydir"))
    Path(f"{stem}.views.json").write_text(json.dumps(state, indent=1) + "\n")


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
