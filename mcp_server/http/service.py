"""Runs the HTTP server and what works beside it, and stops them in order."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import anyio
import uvicorn
from starlette.routing import BaseRoute

from acmi_bus.bus import Bus, InvalidArgument, Tenants
from acmi_bus.mcp_server.http.addresses import BACKLOG, Addresses
from acmi_bus.mcp_server.http.admission import Admission
from acmi_bus.mcp_server.http.app import App
from acmi_bus.mcp_server.http.connection import BoundedConnection
from acmi_bus.mcp_server.http.endpoint import Endpoint
from acmi_bus.mcp_server.http.gate import Gate
from acmi_bus.mcp_server.http.oauth_clients import ClientDirectory
from acmi_bus.mcp_server.http.rate_limiter import REQUESTS_PER_SECOND
from acmi_bus.mcp_server.http.streams import Streams
from acmi_bus.mcp_server.toolbox import Toolbox
from acmi_bus.mcp_server.toolsets import configured_tools

_FINISH_S = 8  # within the 10 s that a container gets
_KEEP_ALIVE_S = 75  # over a load balancer's 60, so that it never reuses a connection that we closed
_OPEN_FILES = 65_536


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The process has its own handlers, which cancel `serve_http`."""
        yield


async def serve_http(
    bus: Bus,
    addresses: Addresses,
    *,
    routes: Sequence[BaseRoute],
    work: Callable[[Bus], Awaitable[None]] | None = None,
    with_mcp: bool = True,
    with_client_documents: bool = True,
    requests_per_second: int = REQUESTS_PER_SECOND,
    on_ready: Callable[[], None] = lambda: None,
) -> None:
    """Until cancelled. `routes` are served behind the gate, and `work` runs for each tenant."""
    if requests_per_second < 1:
        raise InvalidArgument("must be 1 or more", field="--rate-limit")
    _allow_many_connections()
    async with Tenants(bus) as tenants:
        gate, admission = Gate(bus, tenants, addresses), Admission(requests_per_second)
        streams = Streams(gate.verifier.watchlists)
        endpoint = Endpoint(Toolbox(configured_tools()), streams)
        clients = ClientDirectory(gate.verifier.clients, fetches_documents=with_client_documents)
        app = App(bus, gate, admission, endpoint if with_mcp else None, routes, clients)
        async with endpoint.modern.run(), anyio.create_task_group() as tasks:
            tasks.start_soon(tenants.follow, work)
            tasks.start_soon(gate.recheck, admission.exchanges)
            tasks.start_soon(streams.follow_watchlists)
            on_ready()  # the sockets already queue connections
            await _serve(app, addresses)


async def _serve(app: App, addresses: Addresses) -> None:
    config = uvicorn.Config(
        app,
        interface="asgi3",
        http=BoundedConnection,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=_FINISH_S,
    )
    server = _Server(config)
    serving = asyncio.create_task(server.serve(addresses.sockets))
    try:
        await asyncio.shield(serving)
    finally:
        server.should_exit = True
        with anyio.CancelScope(shield=True):
            while not serving.done():
                app.end_waits()
                await asyncio.wait([serving], timeout=0.1)


def _allow_many_connections() -> None:
    """Each waiting agent holds one, and the usual soft limit is 1,024 files or fewer."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
        if 0 <= soft < wanted:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
