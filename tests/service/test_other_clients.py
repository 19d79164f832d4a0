"""Clients that we did not write: the official TypeScript SDK, and the protocol's conformance suite."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from support.processes import ACMI_BUS
from support.programs import installed, required

SDK = "@modelcontextprotocol/client@2.6.0"
CONFORMANCE = "@modelcontextprotocol/conformance@0.1.16"
OLDEST, NEWEST = "2024-11-05", "2026-07-28"
# The others call the suite's own fixture tools, or need prompts, logging or completions.
SCENARIOS = [
    "server-initialize",
    "ping",
    "tools-list",
    "resources-list",
    "server-sse-multiple-streams",
    "dns-rebinding-protection",
]


def node(*arguments, **options):
    done = subprocess.run(
        [required("node"), *arguments], capture_output=True, text=True, timeout=120, **options
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


@pytest.mark.parametrize("revision", [OLDEST, NEWEST])
@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_the_typescript_sdk_calls_reads_and_subscribes(
    service, token_for, env, tmp_path, transport, revision
):
    (tmp_path / "node_modules").symlink_to(installed(SDK) / "node_modules")
    script = shutil.copy(Path(__file__).with_name("typescript_client.mjs"), tmp_path)
    where = (
        {"command": ACMI_BUS}
        if transport == "stdio"
        else {"url": service.mcp_url, "token": await token_for("coder")}
    )
    seen = json.loads(node(script, json.dumps({"revision": revision, **where}), env=env))
    assert (seen["revision"], seen["errors"]) == (revision, [])
    assert "acmi_bootstrap" in seen["instructions"]
    assert {"acmi_event", "acmi_inbox", "memory_recall"} <= set(seen["tools"])
    assert "acmi://inbox/{agent}" in seen["templates"]
    assert (seen["bootstrap"]["agent_id"], seen["posted"]["event"]["source"]) == ("coder", "coder")
    assert (seen["refused"]["isError"], seen["refused"]["code"]) == (True, "invalid_argument")
    assert seen["updated"] == "acmi://entity/thread/news"
    assert seen["entity"]["timeline_recent"][0]["summary"] == "登录 🙂"


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_conformance_scenario_passes(open_service, tmp_path, scenario):
    suite = installed(CONFORMANCE) / "node_modules" / ".bin" / "conformance"
    node(suite, "server", "--url", open_service.mcp_url, "--scenario", scenario, "-o", tmp_path, cwd=tmp_path)
    (results,) = tmp_path.rglob("checks.json")
    statuses = {check["status"] for check in json.loads(results.read_text())}
    assert statuses - {"INFO"} == {"SUCCESS"}
