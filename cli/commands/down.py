import argparse

from acmi_bus.bus import EmbeddedServer, InvalidArgument, Settings


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Its data stays. It starts again when a client next needs it."


def run(args: argparse.Namespace) -> None:
    settings = Settings.from_env()
    if settings.redis_url:
        raise InvalidArgument(
            "a Redis URL is set, and `down` only stops the embedded store; nothing was stopped"
        )
    stopped = EmbeddedServer(settings.home).stop()
    print("Stopped the embedded store." if stopped else "The embedded store is not running.")
