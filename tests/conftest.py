import gc
import os

import pytest

from acmi_bus.bus import Bus, Settings
from support import processes
from support.forked import Forked
from support.hosted import HostedRedis
from support.mcp_client import in_process_tools
from support.processes import environment
from support.redis_server import RedisServer

processes.Process = Forked


def pytest_addoption(parser):
    parser.addoption(
        "--topology", choices=("sentinel", "cluster"), help="where the model test runs, with failovers"
    )

    parser.addoption("--hosted", action="store_true", help="reach the shared Redis through support/hosted.py")


def pytest_runtest_setup(item):
    if item.config.getoption("--hosted") and (mark := item.get_closest_marker("direct")):
        pytest.skip(*mark.args)


@pytest.fixture(autouse=True)
def isolated_settings(monkeypatch, tmp_path):
    """No test can reach the store of whoever runs the suite."""
    for name in os.environ.keys() - environment().keys():
        monkeypatch.delenv(name)
    monkeypatch.setenv("ACMI_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("ACMI_EMBEDDING_MODEL", "static")


@pytest.fixture(autouse=True)
def thawed():
    """A command that runs in this process freezes its objects, and Hypothesis then cannot find its own."""
    yield
    gc.unfreeze()


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def shared_redis(request):
    kind = HostedRedis if request.config.getoption("--hosted") else RedisServer
    with kind("--appendonly", "yes", "--appendfsync", "no") as server:
        yield server


@pytest.fixture
def server(shared_redis):
    """An empty Redis. `server.client` is a plain redis-py client."""
    shared_redis.client.flushall()
    return shared_redis


@pytest.fixture
def env(server, tmp_path):
    """The environment of a process that uses `server`."""
    return environment(ACMI_REDIS_URL=server.url, ACMI_HOME=tmp_path / "home")


@pytest.fixture
def settings(env):
    return Settings.from_env(env)


@pytest.fixture
async def bus(settings):
    async with Bus.connect(settings=settings) as bus:
        yield bus


@pytest.fixture
async def tools(bus):
    async with in_process_tools(bus) as tools:
        yield tools
