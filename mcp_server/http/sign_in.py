"""A browser trades a token for a cookie, which is good only for the read-only pages."""

from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route

from acmi_bus.bus.access.grants import LIFETIME_S
from acmi_bus.mcp_server.http import pages
from acmi_bus.mcp_server.http.gate import COOKIE, Gate


def sign_in_routes(gate: Gate) -> list[Route]:
    grants = gate.verifier.grants

    async def sign_in(request: Request) -> Response:
        if request.method != "POST":
            return pages.sign_in()
        async with request.form() as form:
            token = await gate.verifier.verify("token", str(form.get("token", "")).strip())
        if token is None:
            return pages.sign_in(pages.WRONG_TOKEN)
        response = RedirectResponse("/", 303)
        response.set_cookie(
            COOKIE,
            await grants.begin(token, "cookie", read_only=True),
            max_age=LIFETIME_S["cookie"],
            secure=request.headers.get("origin", "").startswith("https:"),
            httponly=True,
            samesite="lax",
        )
        return response

    async def sign_out(request: Request) -> Response:
        await grants.revoke_by("cookie", request.cookies.get(COOKIE, ""))
        response = RedirectResponse("/", 303)
        response.delete_cookie(COOKIE)
        return response

    return [
        Route("/sign-in", sign_in, methods=["GET", "POST"]),
        Route("/sign-out", sign_out, methods=["POST"]),
    ]
