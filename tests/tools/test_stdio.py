"""The process itself, spoken to in raw bytes."""

import json
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from support.processes import ACMI_BUS, environment, eventually
from support.redis_server import RedisServer

POST = {"namespace": "thread", "id": "t", "source": "a", "summary": "x"}
HELLO = {"protocolVersion": "2024-11-05", "capabilities": {}, "clientInfo": {"name": "raw", "version": "1"}}
NOISY_SERVER = """
from acmi_bus.bus.state.timelines import Timelines
from acmi_bus.cli.main import main
append = Timelines.append
Timelines.append = lambda *arguments, **options: print("stray", flush=True) or append(*arguments, **options)
main(["mcp"])
"""


class Host:
    def __init__(self, process):
        self.process = process

    def send(self, line):
        self.process.stdin.write(line + b"\n")
        self.process.stdin.flush()

    def start(self, method, params):
        self.send(json.dumps({"method": method, "params": params, "jsonrpc": "2.0", "id": 7}).encode())

    def receive(self):
        return json.loads(self.process.stdout.readline())

    def call(self, tool, **arguments):
        self.start("tools/call", {"name": tool, "arguments": arguments})
        return json.loads(self.receive()["result"]["content"][0]["text"])


@contextmanager
def host(env, command=(ACMI_BUS, "mcp")):
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as process:
        try:
            connected = Host(process)
            connected.start("initialize", HELLO)
            assert "acmi_bootstrap" in connected.receive()["result"]["instructions"]
            connected.send(b'{"jsonrpc":"2.0","method":"notifications/initialized"}')
            yield connected
        finally:
            process.kill()


def test_odd_text_and_odd_lines_get_clear_answers_under_any_locale(env):
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "ACMI_LOG_LEVEL": "debug"}
    with host(env | ascii_only, [sys.executable, "-c", NOISY_SERVER]) as server:
        assert server.call("acmi_event", **POST | {"summary": "你好 🦀"})["ok"]
        assert server.call("acmi_cat", keys=["thread:t"])["events"][0]["summary"] == "你好 🦀"
        for field, value, cause in [
            ("summary", "\ud83d", "surrogate"),
            ("payload", {"\ud83d": 1}, "surrogate"),
            ("tags", ["\ud83d"], "unicode"),
            ("payload", {"x": float("nan")}, "NaN"),
            ("payload", json.loads("[" * 300 + "]" * 300), "depth"),
        ]:
            error = server.call("acmi_event", **POST | {field: value})["error"]
            assert field in error
            assert cause in error

        server.send(b"\n\xff not json")
        assert server.receive()["id"] is None
        server.start("tools/call", {"name": "acmi_event", "arguments": POST | {"summary": "x" * 20_000_000}})
        refusal = server.receive()
        assert (refusal["id"], "16 MiB" in refusal["error"]["message"]) == (7, True)
        assert server.call("acmi_event", **POST)["position"] == 2


def test_later_calls_are_answered_as_the_first_one_that_the_sdk_serves(env):
    with host(env) as server:
        replies = []
        for params in (
            {"name": "acmi_list", "arguments": {}},
            {"name": "acmi_list", "arguments": {}, "_meta": {"progressToken": []}},
        ) * 2:
            server.start("tools/call", params)
            replies.append(server.receive())
        assert replies[:2] == replies[2:]
        assert (replies[0]["result"]["isError"], "error" in replies[1]) == (True, True)


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_tools_answer_while_redis_is_down_and_work_once_it_is_back(fault):
    with (
        RedisServer("--appendonly", "yes", "--appendfsync", "always") as redis,
        host(environment(ACMI_REDIS_URL=redis.url, ACMI_TIMEOUT_MS=2000, ACMI_AGENT_ID="a")) as server,
    ):
        assert server.call("acmi_event", **POST)["ok"]
        redis.kill() if fault == "killed" else redis.process.send_signal(signal.SIGSTOP)
        assert server.call("acmi_cat", keys=["thread:t"])["code"] == "unavailable"
        redis.start() if fault == "killed" else redis.process.send_signal(signal.SIGCONT)
        assert server.call("acmi_cat", keys=["thread:t"])["count"] == 1


async def test_the_server_exits_when_its_host_goes_away_mid_call(env, server):
    with host(env) as connected:
        connected.start("tools/call", {"name": "acmi_inbox", "arguments": {"agentId": "a", "wait": 50}})
        await eventually(server.client.pubsub_channels)
        connected.process.stdout.close()
        connected.process.stdin.close()
        assert connected.process.wait(30) == 0


def test_it_also_answers_where_stdin_is_a_file(env, tmp_path):
    requests = tmp_path / "requests"
    requests.write_text(
        json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": HELLO}) + "\n"
    )
    with requests.open() as stdin:
        done = subprocess.run([ACMI_BUS, "mcp"], env=env, stdin=stdin, capture_output=True, check=True)
    assert json.loads(done.stdout)["result"]["serverInfo"]["name"] == "acmi-bus"
