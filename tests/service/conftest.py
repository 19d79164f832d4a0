import secrets
import ssl
from dataclasses import dataclass, replace

import pytest
import trustme

from acmi_bus.bus import Bus, Settings
from support.http_client import plain_http
from support.processes import environment
from support.redis_server import RedisServer
from support.service import Service, create_token, serving

EVERY_TOOLSET = "acmi coordination memory memory-extra"


@dataclass
class Deployment:
    redis: RedisServer
    env: dict
    replicas: list[Service]


def _environment(redis, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    return environment(
        ACMI_REDIS_URL=redis.url, ACMI_HOME=home, ACMI_TOOLSETS=EVERY_TOOLSET, ACMI_LOG_LEVEL="debug"
    )


@pytest.fixture(scope="session")
def deployment(tmp_path_factory):
    """Two replicas that need tokens. Tests share them, each in a tenant of its own."""
    with RedisServer("--appendonly", "yes", "--appendfsync", "no") as redis:
        env = _environment(redis, tmp_path_factory)
        create_token(env, "first")
        with serving(env, "--no-workers") as one, serving(env, "--no-workers") as two:
            yield Deployment(redis, env, [one, two])
            for log in (one.log, two.log):
                assert "Traceback" not in log
                assert "acmi_access_" not in log


@pytest.fixture(scope="session")
def open_service(tmp_path_factory):
    """On loopback, with no token ever created."""
    with RedisServer() as redis, serving(_environment(redis, tmp_path_factory)) as service:
        yield service


@pytest.fixture
def service(deployment):
    return deployment.replicas[0]


@pytest.fixture
def replica(deployment):
    return deployment.replicas[1]


@pytest.fixture
async def operator(deployment):
    """The SDK, on this test's tenant."""
    settings = replace(Settings.from_env(deployment.env), tenant=f"t{secrets.token_hex(4)}")
    async with Bus.connect(settings=settings) as bus:
        yield bus


@pytest.fixture
def token_for(operator):
    async def create(agent, **options):
        return (await operator.tokens.create(agent, **options)).secret

    return create


@pytest.fixture
async def http():
    async with plain_http() as client:
        yield client


@pytest.fixture(scope="session")
def authority():
    """A certificate authority that only these tests trust."""
    return trustme.CA()


@pytest.fixture(scope="session")
def trust(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(context)
    return context
