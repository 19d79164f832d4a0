"""The server's own pages: signing a browser in, consenting to an OAuth client, and saying what is wrong."""

import base64
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from html import escape

from starlette.responses import HTMLResponse

from acmi_bus.mcp_server.http.exchange import Refusal

_STYLE = """
:root { color-scheme: light dark; background: Canvas; color: CanvasText }
body { font: 100%/1.5 system-ui, sans-serif }
main { max-width: 28rem; margin: 12vh auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.4rem }
label { display: block; margin: 1rem 0 }
input[type=password] { box-sizing: border-box; width: 100%; padding: .5rem; font: inherit }
input[type=checkbox] { width: 1.5rem; height: 1.5rem; margin: 0 .5rem 0 0; vertical-align: bottom }
button { min-height: 2.75rem; padding: .5rem 1.25rem; margin-right: .5rem; font: inherit }
[role=alert] { border-left: 4px solid #d33; padding-left: .75rem }
"""
# A server never sees an address's #fragment, so the form keeps it. browser_sessions.py explains the key.
_SIGN_IN_SCRIPT = """
const form = document.forms[0];
form.addEventListener("submit", () => {
  form.action = "/sign-in" + location.hash;
  const key = localStorage.getItem("acmi-bus-key") ?? crypto.getRandomValues(new Uint32Array(8)).join("-");
  localStorage.setItem("acmi-bus-key", key);
  form.elements.key.value = key;
});
"""
_RETRY_SCRIPT = """
(async () => {
  let status = 503;
  while ([429, 502, 503, 504].includes(status)) {
    await new Promise((resolve) => setTimeout(resolve, 1000));
    status = await fetch(location.href, { method: "HEAD", redirect: "manual", cache: "no-store" })
      .then((reply) => reply.status, () => 503);
  }
  location.reload();
})();
"""


def _allowed(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; style-src {_allowed(_STYLE)}; "
        f"script-src {_allowed(_SIGN_IN_SCRIPT)} {_allowed(_RETRY_SCRIPT)}; "
        "connect-src 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


@dataclass(frozen=True)
class Applicant:
    """What the consent page says about the client."""

    name: str
    publisher: str | None  # the host of its metadata document
    destination: str
    is_local: bool  # the destination is on the user's own machine
    may_write: bool


def wrong_token() -> Refusal:
    return Refusal(401, "forbidden", "that token is unknown, expired or revoked")


def _page(title: str, problem: Refusal | None, content: str, status: int = 200) -> HTMLResponse:
    if problem is not None:
        sentence = problem.reason[:1].upper() + problem.reason[1:]
        content = f'<p role="alert" id="problem">{escape(sentence)}.</p>{content}'
    return HTMLResponse(
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{title}</title><style>{_STYLE}</style><main><h1>{title}</h1>{content}</main></html>",
        problem.status if problem else status,
        {**_HEADERS, **(problem.headers if problem else {})},
    )


def _token_field(described_by: str) -> str:
    """It takes the focus, so a screen reader would otherwise skip what stands above it."""
    return (
        '<label>Token <input type="password" name="token" autocomplete="off" required autofocus '
        f'aria-describedby="{described_by}"></label>'
    )


def sign_in(problem: Refusal | None = None) -> HTMLResponse:
    content = (
        '<p id="about">Paste a token from <code>acmi-bus token create --human</code>. '
        "With an agent's token, this browser can only read.</p>"
        '<form method="post" action="/sign-in"><input type="hidden" name="key">'
        f"{_token_field('problem about' if problem else 'about')}<button>Sign in</button></form>"
        f"<script>{_SIGN_IN_SCRIPT}</script>"
    )
    return _page("Sign in to acmi-bus", problem, content, 401)


def consent(
    client: Applicant, fields: Mapping[str, str], *, read_only: bool, problem: Refusal | None
) -> HTMLResponse:
    escaped = [(escape(name), escape(value)) for name, value in fields.items()]
    hidden = "".join(f'<input type="hidden" name="{name}" value="{value}">' for name, value in escaped)
    tick = f'<label><input type="checkbox" name="read_only"{" checked" * read_only}>Let it only read</label>'
    publisher = f", described at <b>{escape(client.publisher)}</b>," if client.publisher else ""
    warning = "That is on your own device, where any program could use this name. " * client.is_local
    content = (
        f'<div id="about"><p>An application that calls itself <b><bdi>{escape(client.name)}</bdi></b>'
        f"{publisher} asks to {'read and write' if client.may_write else 'read'} as the agent of your token."
        f"</p><p>Access will go to <b>{escape(client.destination)}</b>. {warning}"
        "Allow it only if you started this there.</p></div>"
        f'<form method="post" action="/consent">{hidden}'
        f"{_token_field('problem about' if problem else 'about')}{tick * client.may_write}"
        '<button>Allow</button><button name="deny" value="yes" formnovalidate>Deny</button></form>'
    )
    return _page("Connect to acmi-bus", problem, content)


def dead_end(reason: str, advice: str = "") -> HTMLResponse:
    problem = Refusal(400, "invalid_argument", reason)
    return _page("Cannot connect", problem, f"<p>Start again from the application. {escape(advice)}</p>")


def refused(problem: Refusal, *, can_reload: bool) -> HTMLResponse:
    if problem.code != "unavailable":
        return _page("acmi-bus refused this", problem, '<p><a href="/">Open the console</a></p>')
    advice = f"<p>This page will load by itself when it can.</p><script>{_RETRY_SCRIPT}</script>"
    return _page("acmi-bus is unavailable", problem, advice if can_reload else "<p>Go back to try again.</p>")
