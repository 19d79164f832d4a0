"""The HTTP client of the workers that call out."""

from http.cookiejar import CookieJar, DefaultCookiePolicy

import httpx

from acmi_bus.schemas.errors import InvalidArgument


def http_client() -> httpx.AsyncClient:
    try:
        return httpx.AsyncClient(
            timeout=None,  # each caller limits its whole request
            limits=httpx.Limits(max_connections=None),  # endpoints that hang must not use them up
            cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),  # kept cookies would pile up
        )
    except OSError as error:
        raise InvalidArgument(
            f"cannot load certificates from it: {error.strerror}", field="SSL_CERT_FILE"
        ) from None
    except ValueError, ImportError, httpx.InvalidURL:  # its text may hold the proxy's password
        raise InvalidArgument(
            "HTTPS_PROXY, HTTP_PROXY, ALL_PROXY: write a proxy as http://host:port, "
            "or for socks5:// install 'httpx[socks]'"
        ) from None
