"""Fetches a small document from a URL that a stranger chose, without letting them reach a private address."""

import asyncio
import ipaddress
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import httpx2

FETCH_S = 5.0
_TRIED_ADDRESSES = 4
_CONNECT_S = 2.0
_GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")
_NAT64 = ipaddress.ip_network("64:ff9b::/96")  # an IPv6-only network reaches IPv4 through these
_AZURE_HOST = ipaddress.ip_address("168.63.129.16")  # looks public, but is each virtual machine's own host
# A look-up cannot be cancelled, so slow ones must not take the threads that connecting to Redis needs.
_LOOK_UPS = ThreadPoolExecutor(4, "public-fetch")


class FetchFailed(Exception):
    """Its text is fit to show to whoever chose the URL."""


def is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if address in _NAT64:
        address = ipaddress.IPv4Address(address.packed[-4:])
    if address.version == 6 and address not in _GLOBAL_UNICAST:
        return False
    return address.is_global and not address.is_multicast and address != _AZURE_HOST


async def fetch_public(url: httpx2.URL, max_bytes: int) -> tuple[bytes, httpx2.Headers]:
    try:
        async with asyncio.timeout(FETCH_S):
            addresses = await _public_addresses(url.raw_host.decode())
            # A proxy would look the name up again for itself, so none is used.
            async with httpx2.AsyncClient(
                verify=_trust(), trust_env=False, timeout=httpx2.Timeout(None, connect=_CONNECT_S)
            ) as client:
                for address in addresses[:_TRIED_ADDRESSES]:
                    try:
                        return await _get(client, url, address, max_bytes)
                    except httpx2.ConnectError, httpx2.ConnectTimeout:
                        continue
    except TimeoutError:
        raise FetchFailed(f"it did not arrive within {FETCH_S:g} s") from None
    except httpx2.HTTPError, OSError:
        raise FetchFailed("its host did not give a whole answer") from None
    raise FetchFailed("its host cannot be reached, or has no trusted certificate")


def look_up(host: str) -> list[str]:
    return [str(found[4][0]) for found in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]


async def _public_addresses(host: str) -> list[str]:
    try:
        addresses = await asyncio.get_running_loop().run_in_executor(_LOOK_UPS, look_up, host)
    except OSError, UnicodeError:
        addresses = []
    # One message for both, so that nobody can learn from it which private names exist.
    if not addresses or not all(map(is_public, addresses)):
        raise FetchFailed("its host is unknown, or has a private address")
    return addresses


async def _get(
    client: httpx2.AsyncClient, url: httpx2.URL, address: str, max_bytes: int
) -> tuple[bytes, httpx2.Headers]:
    """Connects to the address that was checked, since a second look-up could give another."""
    headers = {"Host": url.netloc.decode(), "Accept": "application/json", "Accept-Encoding": "identity"}
    certified = {"sni_hostname": url.raw_host.decode()}
    async with client.stream(
        "GET", url.copy_with(host=address), headers=headers, extensions=certified
    ) as reply:
        if reply.status_code != 200:
            unfollowed = ", and redirects are not followed" * reply.is_redirect
            raise FetchFailed(f"its host answered {reply.status_code}{unfollowed}")
        body = b""
        async for chunk in reply.aiter_raw():  # raw, so that nothing can inflate past the limit
            if len(body := body + chunk) > max_bytes:
                raise FetchFailed(f"it is larger than {max_bytes:,} bytes")
        return body, reply.headers


@cache
def _trust() -> ssl.SSLContext:
    return httpx2.create_ssl_context()
