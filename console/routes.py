"""The page's files, and the calls behind it.

The server decides who is calling, and puts it in `request.state`: `bus`, `person` (`user:<name>`, or None for
an agent's token), `may_write` and `signed_in`. A GET's bus only reads. A POST gets here only from this
server's own origin and from a person who may write, and its bus writes as that person. The page must send
the header `X-Acmi-Key: localStorage.getItem("acmi-bus-key") ?? ""` with it; the sign-in form sets that.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from acmi_bus.bus import BusError, Unavailable
from acmi_bus.console import pages
from acmi_bus.schemas import ids

_STATIC = Path(__file__).with_name("static")
# Not from `mimetypes`, which takes them from the machine and is wrong about scripts on some.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_WAIT_S = 5.0  # claims expire and handoffs fall due without any event, so the page looks again this often
_HEADERS = {
    # A second guard behind dom.js: the browser refuses inline code, markup from strings and other hosts.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}


def routes() -> list[BaseRoute]:
    files = [_file("/" if path.name == "index.html" else f"/console/{path.name}", path) for path in _files()]
    return [*files, Route("/console/api/{page}", _read)]


def _files() -> list[Path]:
    return [path for path in _STATIC.iterdir() if path.suffix in _MEDIA_TYPES]


def _file(url: str, path: Path) -> Route:
    content = path.read_bytes()
    tag = f'"{hashlib.blake2b(content, digest_size=12).hexdigest()}"'
    headers = _HEADERS | {"ETag": tag, "Cache-Control": "private, no-cache"}

    async def serve(request: Request) -> Response:
        if request.headers.get("if-none-match") == tag:
            return Response(status_code=304, headers=headers)
        return Response(content, headers=headers, media_type=_MEDIA_TYPES[path.suffix])

    return Route(url, serve)


async def _read(request: Request) -> Response:
    bus, name, query = request.state.bus, request.path_params["page"], request.query_params
    try:
        if name == "pulse":
            if (after := pages.position(query, "after")) is not None:
                request.state.exchange.is_waiting = True
                await bus.log.wait(after, _WAIT_S)
            viewer = {name: getattr(request.state, name) for name in ("signed_in", "person", "may_write")}
            return _json(await pages.pulse(bus) | viewer)
        if name not in pages.PAGES:
            return _json({"error": "the console has no such page"}, 404)
        # The server's own ACMI_PROJECT must not hide anything from a person.
        bus = bus.in_project(query.get("project", "").strip() or ids.ALL_PROJECTS)
        return _json(await pages.PAGES[name](bus, query))
    except BusError as error:
        return _json({"error": str(error)}, 503 if isinstance(error, Unavailable) else 400)


def _json(body: Mapping[str, Any], status: int = 200) -> Response:
    headers = _HEADERS | {"Cache-Control": "no-store"}
    return Response(to_json(body, inf_nan_mode="null"), status, headers, "application/json")
