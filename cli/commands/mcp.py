import argparse
import gc
import os

from acmi_bus.bus import Bus
from acmi_bus.cli.hosts.catalog import HOSTS
from acmi_bus.cli.hosts.server_entry import checked_url


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", choices=HOSTS, help="the host that starts this server")
    parser.add_argument("--agent", metavar="BASE", help="the base of window names (default: the host's name)")
    parser.add_argument("--url", help="pass every call to this shared server, with the token in ACMI_TOKEN")
    parser.set_defaults(service_process=True)


async def run(args: argparse.Namespace) -> None:
    if args.url:
        from acmi_bus.cli.hosts.relay import relay

        await relay(checked_url(args.url), os.environ.get("ACMI_TOKEN", "").strip())
        return

    from acmi_bus.mcp_server.stdio import serve_stdio  # a second to import; `--help` need not wait

    gc.freeze()  # the collector need never walk the imported modules again
    async with Bus.connect() as bus:
        await serve_stdio(bus)
