"""The two forms that take a token: signing a browser in, and consenting to an OAuth client."""

import base64
import hashlib
from collections.abc import Mapping
from html import escape

from starlette.responses import HTMLResponse

_STYLE = """
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }
main { max-width: 28rem; margin: 12vh auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.4rem }
label { display: block; margin: 1rem 0 }
input[type=password] { box-sizing: border-box; width: 100%; padding: .5rem; font: inherit }
button { padding: .5rem 1.25rem; margin-right: .5rem; font: inherit }
[role=alert] { border-left: 4px solid #d33; padding-left: .75rem }
"""
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()
_POLICY = f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; base-uri 'none'; frame-ancestors 'none'"
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_TOKEN_FIELD = (
    '<label>Token <input type="password" name="token" autocomplete="off" required autofocus></label>'
)

WRONG_TOKEN = "That token is unknown, expired or revoked."


def _page(title: str, problem: str, content: str, status: int) -> HTMLResponse:
    alert = f'<p role="alert">{escape(problem)}</p>' if problem else ""
    return HTMLResponse(
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{title}</title><style>{_STYLE}</style><main><h1>{title}</h1>{alert}{content}</main></html>",
        status,
        _HEADERS,
    )


def sign_in(problem: str = "") -> HTMLResponse:
    content = (
        "<p>Paste a token from <code>acmi-bus token create</code>. This browser will only read.</p>"
        f'<form method="post" action="/sign-in">{_TOKEN_FIELD}<button>Sign in</button></form>'
    )
    return _page("Sign in to acmi-bus", problem, content, 401)


def consent(
    client_name: str, destination: str, fields: Mapping[str, str], *, may_write: bool, problem: str = ""
) -> HTMLResponse:
    escaped = [(escape(name), escape(value)) for name, value in fields.items()]
    hidden = "".join(f'<input type="hidden" name="{name}" value="{value}">' for name, value in escaped)
    narrower = '<label><input type="checkbox" name="read_only"> Let it only read</label>' if may_write else ""
    content = (
        f"<p>An application that calls itself <b><bdi>{escape(client_name)}</bdi></b> asks to "
        f"{'read and write' if may_write else 'read'} as the agent of your token.</p>"
        f"<p>Access will go to <b>{escape(destination)}</b>. Allow it only if you started this there.</p>"
        f'<form method="post" action="/consent">{hidden}{_TOKEN_FIELD}{narrower}'
        '<button>Allow</button><button name="deny" value="yes" formnovalidate>Deny</button></form>'
    )
    return _page("Connect to acmi-bus", problem, content, 401 if problem else 200)


def dead_end(problem: str) -> HTMLResponse:
    return _page("Cannot connect", problem, "<p>Start again from the application.</p>", 400)
