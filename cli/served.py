"""The addresses at which `serve` offers the embedded store, so that commands know a URL for their own store.

Each is an empty file in ACMI_HOME/served, which the server keeps locked while it runs.
"""

import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import quote, urlsplit

from acmi_bus.bus import Settings
from acmi_bus.mcp_server.window.ledger import try_lock

_PROBE_S = 1


@contextmanager
def noted_as_served(settings: Settings, url: str, public_url: str | None) -> Iterator[None]:
    with ExitStack() as stack:
        if not settings.redis_url and sys.platform != "win32":
            import fcntl

            folder = settings.home / "served"
            with suppress(OSError):  # the store itself reports a folder that cannot be used
                settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
                folder.mkdir(mode=0o700, exist_ok=True)
                for note in folder.iterdir():
                    if not _is_locked(note):
                        note.unlink(missing_ok=True)
                for name in filter(None, (str(_port(url)), public_url and _public_name(public_url))):
                    fcntl.flock(stack.enter_context((folder / name).open("a")), fcntl.LOCK_SH)
        yield


def is_served_here(url: str, home: Path) -> bool:
    """Also while that server is stopped, unless another has taken its port."""
    if _is_locked(home / "served" / _public_name(url)):
        return True
    note, host = home / "served" / str(port := _port(url)), urlsplit(url).hostname or ""
    return note.exists() and _is_this_machine(host) and (_is_locked(note) or not _answers(host, port))


def _port(url: str) -> int:
    return urlsplit(url).port or (443 if url.startswith("https:") else 80)


def _public_name(url: str) -> str:
    return quote(f"{urlsplit(url).hostname}:{_port(url)}", safe="")


def _is_locked(note: Path) -> bool:
    with suppress(OSError), note.open() as file:
        return not try_lock(file.fileno())
    return False


def _is_this_machine(host: str) -> bool:
    """Only an address of its own can be bound."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with suppress(OSError), socket.socket(family) as probe:
        probe.bind((host, 0))
        return True
    return False


def _answers(host: str, port: int) -> bool:
    with suppress(OSError), socket.create_connection((host, port), _PROBE_S):
        return True
    return False
