"""Where the server listens, and the names under which it may be reached."""

import errno
import ipaddress
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from urllib.parse import urlsplit

from pydantic import AnyHttpUrl, ValidationError

from acmi_bus.schemas.errors import InvalidArgument, Unavailable, quoted

BACKLOG = 4_096
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "[::1]")
_NO_SUCH_INTERFACE = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)


@contextmanager
def listening(host: str, port: int) -> Iterator[list[socket.socket]]:
    """A socket on each address of `host`."""
    if not 0 <= port <= 65_535:
        raise InvalidArgument("must be from 0 to 65535", field="--port")
    with ExitStack() as stack:
        sockets: list[socket.socket] = []
        try:
            found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        except OSError, UnicodeError:
            raise InvalidArgument(f"{quoted(host)} is no address or known name", field="--host") from None
        refusal = None
        for family, *_, (ip, _, *ipv6_scope) in dict.fromkeys(found):
            try:
                opened = socket.create_server((ip, port, *ipv6_scope), family=family, backlog=BACKLOG)
            except OSError as error:
                refusal = refusal or error
                if error.errno in _NO_SUCH_INTERFACE:  # as for `localhost` on a machine without IPv6
                    continue
                sockets.clear()
                break
            sockets.append(stack.enter_context(opened))
            port = opened.getsockname()[1]
        if not sockets:
            raise Unavailable(f"cannot listen on {host}:{port} ({refusal}); choose another --host or --port")
        yield sockets


@lru_cache(maxsize=256)
def is_loopback(authority: str) -> bool:
    """Of `host` or `host:port`, as a Host header has it."""
    name, colon, port = authority.rpartition(":")
    name = (name if colon and port.isdecimal() else authority).lower()
    try:
        return name == "localhost" or ipaddress.ip_address(name.strip("[]")).is_loopback
    except ValueError:
        return False


def _origin(url: str, option: str) -> str:
    try:
        parts = urlsplit(str(AnyHttpUrl(url)))
    except ValidationError:
        parts = None
    if parts is None or parts.path.rstrip("/") not in ("", "/mcp") or parts.query or "@" in parts.netloc:
        raise InvalidArgument("write it as https://bus.example.com, with no path", field=option)
    return f"{parts.scheme}://{parts.netloc}"


class Addresses:
    def __init__(
        self, sockets: Sequence[socket.socket], public_url: str | None = None, origins: Sequence[str] = ()
    ) -> None:
        self.sockets = list(sockets)
        host, port = sockets[0].getsockname()[:2]
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        self.public_url = _origin(public_url, "--public-url") if public_url else None
        self._public_host = urlsplit(self.public_url or "").netloc
        if self.public_url and not self.public_url.startswith("https:") and not _is_local(self._public_host):
            raise InvalidArgument("must be https, or tokens would travel in the clear", field="--public-url")
        self._origins = {_origin(origin, "--allow-origin") for origin in origins} | {self.public_url}
        self._on_loopback = all(ipaddress.ip_address(each.getsockname()[0]).is_loopback for each in sockets)
        self.is_private = self._on_loopback and self.public_url is None

    def allows_host(self, host: str) -> bool:
        """Off loopback a token is always needed, so a rebound DNS name gains nothing there."""
        return not self._on_loopback or is_loopback(host) or self._is_public(host)

    def allows_origin(self, origin: str, host: str) -> bool:
        scheme, _, authority = origin.lower().partition("://")
        is_ours = authority == host.lower() or (is_loopback(authority) and is_loopback(host))
        return origin.lower() in self._origins or (is_ours and scheme in ("http", "https"))

    def is_own_origin(self, origin: str, host: str) -> bool:
        """Of a page that this server sent: not another port's, nor one from --allow-origin."""
        if origin == self.public_url or self._is_public(host):
            return origin == self.public_url
        return origin.lower() in (f"http://{host.lower()}", f"https://{host.lower()}")

    def issuer(self, host: str) -> str | None:
        """This server's URL for OAuth, if it has one that can be trusted."""
        return self.public_url or (f"http://{host.lower()}" if _is_local(host) else None)

    def _is_public(self, host: str) -> bool:
        return bool(self._public_host) and host.lower().removesuffix(":443") == self._public_host


def _is_local(host: str) -> bool:
    name, _, port = host.lower().rpartition(":")
    has_port = port.isascii() and port.isdecimal() and len(port) <= 5 and int(port) <= 65_535
    return (name if has_port else host.lower()) in _LOOPBACK_NAMES
