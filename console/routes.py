"""The page's files, and the calls behind it.

The server decides who is calling, and puts it in `request.state`: `bus`, `person` (`user:<name>`, or None for
an agent's token), `may_write` and `signed_in`. A GET's bus only reads. A POST gets here only from this
server's own origin and from a person who may write, and its bus writes as that person. The page must send
the header `X-Acmi-Key: localStorage.getItem("acmi-bus-key") ?? ""` with it; the sign-in form sets that.
"""

import hashlib
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from acmi_bus.bus import Bus, BusError, NotFound
from acmi_bus.console import actions
from acmi_bus.console.pages import READS
from acmi_bus.console.person import pulse
from acmi_bus.console.query import number, words
from acmi_bus.console.rows import Row
from acmi_bus.schemas import ids

_STATIC = Path(__file__).with_name("static")
# Not from `mimetypes`, which takes them from the machine and is wrong about scripts on some.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_WAIT_S = 5.0  # windows close and workers stop without any event, so the page looks again this often
# In a long silence, since a hosted Redis bills each look. The page waits 30 s for a reply.
_QUIET_WAIT_S = 25.0
_STATUSES = {"forbidden": 403, "not_found": 404, "conflict": 409, "internal": 500, "unavailable": 503}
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
    files = [_file(_url(path), path) for path in _STATIC.rglob("*") if path.suffix in _MEDIA_TYPES]
    return [
        *files,
        Route("/console/api/actions/{action}", _act, methods=["POST"]),
        Route("/console/api/pulse", _pulse),
        Route("/console/api/{page}", _read),
    ]


def _url(path: Path) -> str:
    return "/" if path.name == "index.html" else f"/console/{path.relative_to(_STATIC).as_posix()}"


def _file(url: str, path: Path) -> Route:
    content = path.read_bytes()
    tag = f'"{hashlib.blake2b(content, digest_size=12).hexdigest()}"'
    headers = _HEADERS | {"ETag": tag, "Cache-Control": "private, no-cache"}

    async def serve(request: Request) -> Response:
        if request.headers.get("if-none-match") == tag:
            return Response(status_code=304, headers=headers)
        return Response(content, headers=headers, media_type=_MEDIA_TYPES[path.suffix])

    return Route(url, serve)


def _endpoint(answer: Callable[[Request, Bus], Awaitable[Row]]) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        try:
            # The server's own ACMI_PROJECT must not hide anything from a person.
            return _json(await answer(request, request.state.bus.in_project(ids.ALL_PROJECTS)))
        except BusError as error:
            return _json({"error": str(error)}, _STATUSES.get(error.code, 400))

    return endpoint


@_endpoint
async def _pulse(request: Request, bus: Bus) -> Row:
    if (after := number(request.query_params, "after")) is not None:
        request.state.exchange.is_waiting = True
        await bus.log.wait(after, _QUIET_WAIT_S if request.query_params.get("quiet") else _WAIT_S)
    viewer = {name: getattr(request.state, name) for name in ("signed_in", "person", "may_write")}
    return await pulse(bus) | viewer


@_endpoint
async def _read(request: Request, bus: Bus) -> Row:
    if (read := READS.get(request.path_params["page"])) is None:
        raise NotFound("Not found: the console has no such page.")
    return await read(bus.in_project(words(request.query_params, "project")), request.query_params)


@_endpoint
async def _act(request: Request, bus: Bus) -> Row:
    return {"said": await actions.perform(bus, request.path_params["action"], await request.body())}


def _json(body: Mapping[str, Any], status: int = 200) -> Response:
    headers = _HEADERS | {"Cache-Control": "no-store"}
    return Response(to_json(body, inf_nan_mode="null"), status, headers, "application/json")
