import argparse
import sys

from acmi_bus.bus import Bus, Tenants
from acmi_bus.workers.runner import run_workers


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--metrics-port",
        "--port",
        type=int,
        metavar="PORT",
        help="serve /metrics, /healthz and /readyz there; 0 picks a free one",
    )
    parser.add_argument(
        "--metrics-host",
        "--host",
        default="127.0.0.1",
        metavar="HOST",
        help="default: %(default)s; off loopback, tokens only",
    )
    parser.set_defaults(service_process=True)


async def run(args: argparse.Namespace) -> None:
    async with Bus.connect() as bus:
        if args.metrics_port is not None:
            return await _work_with_metrics(bus, args.metrics_host, args.metrics_port)
        async with Tenants(bus) as tenants:
            await tenants.follow(run_workers)


async def _work_with_metrics(bus: Bus, host: str, port: int) -> None:
    from acmi_bus.mcp_server.http.addresses import Addresses, listening
    from acmi_bus.mcp_server.http.service import serve_http
    from acmi_bus.workers import metrics

    with listening(host, port) as sockets:
        addresses = Addresses(sockets)
        await serve_http(
            bus,
            addresses,
            routes=metrics.routes(bus),
            work=run_workers,
            with_mcp=False,
            on_ready=lambda: print(f"acmi-bus: serving {addresses.url}/metrics", file=sys.stderr, flush=True),
        )
