"""A browser trades a token for a session, which is good only for the pages."""

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from acmi_bus.bus import TooLarge, Unavailable
from acmi_bus.bus.access.grants import LIFETIME_S
from acmi_bus.mcp_server.http import pages
from acmi_bus.mcp_server.http.exchange import Refusal
from acmi_bus.mcp_server.http.gate import Gate


def sign_in_routes(gate: Gate) -> list[Route]:
    sessions = gate.sessions

    async def sign_in(request: Request) -> Response:
        if request.method != "POST":
            return pages.sign_in()
        async with request.form() as form:
            secret, key = str(form.get("token", "")).strip(), str(form.get("key", ""))
        try:
            if (token := await gate.verifier.verify("token", secret)) is None:
                return pages.sign_in(pages.wrong_token())
            cookie = await sessions.begin(token, key)
        except (Unavailable, TooLarge) as error:
            return pages.sign_in(Refusal.of(error))
        response = RedirectResponse("/", 303)  # the browser carries the address's #fragment over
        response.set_cookie(
            sessions.cookie_name(request.headers.get("host", "")),
            cookie,
            max_age=LIFETIME_S["cookie"],
            secure=request.headers.get("origin", "").startswith("https:"),
            httponly=True,
            samesite="lax",
        )
        return response

    async def sign_out(request: Request) -> Response:
        host = request.headers.get("host", "")
        if secret := sessions.secret_in(request.headers.get("cookie", ""), host):
            await sessions.end(secret)
        response = RedirectResponse("/", 303)
        response.delete_cookie(sessions.cookie_name(host))
        return response

    return [
        Route("/sign-in", sign_in, methods=["GET", "POST"]),
        Route("/sign-out", sign_out, methods=["POST"]),
    ]
