import argparse
import gc
import os
import sys
from functools import partial

from acmi_bus.bus import Bus
from acmi_bus.cli.imports import without_collection
from acmi_bus.cli.served import noted_as_served
from acmi_bus.mcp_server.http.rate_limiter import REQUESTS_PER_SECOND


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s; off loopback, tokens only")
    parser.add_argument("--port", type=int, default=8765, help="default: %(default)s; 0 picks a free one")
    parser.add_argument("--no-workers", action="store_true", help="leave them to `acmi-bus worker`")
    parser.add_argument(
        "--public-url",
        metavar="URL",
        default=os.environ.get("ACMI_PUBLIC_URL", "").strip() or None,
        help="where clients reach a proxy in front of this server; default: ACMI_PUBLIC_URL",
    )
    parser.add_argument(
        "--allow-origin", metavar="URL", action="append", default=[], help="accept this Origin header too"
    )
    parser.add_argument(
        "--no-client-documents",
        action="store_true",
        help="have OAuth clients register; for a server that cannot reach the internet",
    )
    parser.add_argument(
        "--rate-limit",
        metavar="N",
        type=int,
        default=REQUESTS_PER_SECOND,
        help="requests a second for each token; default: %(default)s",
    )
    parser.set_defaults(service_process=True)


async def run(args: argparse.Namespace) -> None:
    # These take a second to import; `--help` need not wait.
    with without_collection():
        from acmi_bus.console.routes import routes as console_routes
        from acmi_bus.mcp_server.http.addresses import Addresses, listening
        from acmi_bus.mcp_server.http.service import serve_http
        from acmi_bus.workers.metrics import routes as metrics_routes
        from acmi_bus.workers.runner import run_workers

    gc.set_threshold(50_000)  # or a broadcast to a thousand waiting requests walks them many times
    with listening(args.host, args.port) as sockets:
        addresses = Addresses(sockets, args.public_url, args.allow_origin)
        work = partial(run_workers, console_url=addresses.public_url or addresses.url)
        async with Bus.connect() as bus:
            with noted_as_served(bus.settings, addresses.url, addresses.public_url):
                await serve_http(
                    bus,
                    addresses,
                    routes=[*metrics_routes(bus), *console_routes()],
                    work=None if args.no_workers else work,
                    with_client_documents=not args.no_client_documents,
                    requests_per_second=args.rate_limit,
                    on_ready=lambda: print(
                        f"acmi-bus: serving {addresses.url}/mcp", file=sys.stderr, flush=True
                    ),
                )
