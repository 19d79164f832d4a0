"""`acmi-bus serve` on a free port: as a real process, or inside the test's own."""

import re
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import anyio

from acmi_bus.bus import Bus
from acmi_bus.mcp_server.http.addresses import Addresses, listening
from acmi_bus.mcp_server.http.service import serve_http

from .background import in_background  # noqa: TID252
from .processes import run_cli, running  # noqa: TID252 (benchmarks import this as `tests.support`)


@dataclass
class Service:
    url: str
    process: subprocess.Popen
    log_path: Path

    @property
    def mcp_url(self):
        return f"{self.url}/mcp"

    @property
    def log(self):
        return self.log_path.read_text()


@contextmanager
def serving(env, *options):
    """It is killed on leaving. To test a graceful stop, call `service.process.terminate()`."""
    with (
        tempfile.NamedTemporaryFile(prefix="serve-", suffix=".log") as log,
        running(env, "serve", "--port", 0, *options, stderr=log) as process,
    ):
        log_path, deadline_s = Path(log.name), time.monotonic() + 120
        while not (started := re.search(r"serving (http://\S+)/mcp", log_path.read_text())):
            assert process.poll() is None and time.monotonic() < deadline_s, log_path.read_text()
            time.sleep(0.02)
        try:
            yield Service(started[1].replace("0.0.0.0", "127.0.0.1"), process, log_path)
        finally:
            sys.stderr.write(log_path.read_text().replace(f"acmi-bus: {started[0]}\n", ""))


@asynccontextmanager
async def serving_here(settings, routes=(), *, public_url=None, origins=(), **options):
    """The URL of a server with no workers, inside the test's process and on connections of its own."""
    with listening("127.0.0.1", 0) as sockets:
        addresses, ready = Addresses(sockets, public_url, origins), anyio.Event()
        async with (
            Bus.connect(settings=settings) as home,
            in_background(serve_http(home, addresses, routes=routes, on_ready=ready.set, **options)),
        ):
            await ready.wait()
            yield addresses.url


def create_token(env, agent, *options):
    """From then on, every server on that Redis needs a token."""
    return run_cli(env, "token", "create", "--agent", agent, *options).stdout.strip()
