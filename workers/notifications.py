"""Words a burst of alerts as one message, and sends it through apprise."""

import importlib.util
import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, get_args

import anyio.to_thread

from acmi_bus.bus import Bus, Caller, InvalidArgument, Notifier, telemetry
from acmi_bus.bus.consumers.delivery import DeliveryFailed
from acmi_bus.bus.consumers.notifiers import Alert, Reason
from acmi_bus.schemas import ids

if TYPE_CHECKING:
    from apprise import NotifyBase

LOCAL_CONSOLE = "http://127.0.0.1:8765"

_TIMEOUT_S = 20
_SHOWN_ALERTS = 10
_SUMMARY_CHARACTERS = 200
_URL_CHARACTERS = 4_096
_NOUNS = {"question": "question", "failure": "failed item", "escalation": "escalation", "mail": "message"}
_HTTP_STATUS = re.compile(r"error=([1-5][0-9]{2})\b")
# The start of a disguised link, or of a call to a whole channel. Chat services such as Mattermost read these
# in what apprise sends as text, unless an invisible character follows.
_CHAT_MARKUP = re.compile(
    r"\](?=[(\[:])|<(?=[!@#]|[a-z]+:)|@(?=(?:all|channel|everyone|here)\b)", re.IGNORECASE
)

# What apprise logs can quote a URL, or a reply that echoes one.
logging.getLogger("apprise").propagate = False


def public_url() -> str | None:
    return os.environ.get("ACMI_PUBLIC_URL", "").strip() or None


def service_at(url: str) -> NotifyBase:
    """Slow the first time, while apprise loads. An error never repeats the URL."""
    if importlib.util.find_spec("apprise") is None:
        raise InvalidArgument(
            "notifications need the `notify` extra: in the clone, run `uv tool install --force '.[notify]'`"
        )
    import apprise

    is_one_url = len(url) <= _URL_CHARACTERS and url.isprintable()
    if not is_one_url or (service := apprise.Apprise.instantiate(url)) is None:
        raise InvalidArgument(
            "apprise cannot send to it on this machine. Write it like ntfys://ntfy.sh/TOPIC, "
            "slack://A/B/C, mailtos://LOGIN:PASSWORD@HOST or jsons://HOST/PATH",
            field="url",
        )
    if service.overflow_mode == apprise.OverflowMode.UPSTREAM:  # a message refused as too long is never sent
        service.overflow_mode = apprise.OverflowMode.TRUNCATE
    return service


def send(service: NotifyBase, title: str, body: str) -> None:
    """As text, which apprise escapes for a service that reads markup."""
    import apprise

    result = apprise.Apprise([service]).notify(
        body, title, body_format=apprise.NotifyFormat.TEXT, timeout=_TIMEOUT_S
    )
    if not result:
        status = _HTTP_STATUS.search(" ".join(entry.message for entry in result.logs()))
        raise DeliveryFailed(
            f"HTTP {status[1]}" if status else "it could not be reached, or refused the message"
        )


async def send_notifications(bus: Bus, console_url: str | None = None) -> None:
    """`console_url` is that of this process's console, if it has one."""

    def tell(notifier: Notifier, alerts: Sequence[Alert]) -> None:
        try:
            service = service_at(notifier.url)
        except InvalidArgument as error:
            raise DeliveryFailed(str(error)) from None
        console = notifier.console_url or console_url or public_url() or LOCAL_CONSOLE
        send(service, _title(alerts), _body(alerts, console.rstrip("/"), service.body_maxlen))

    async def deliver(notifier: Notifier, alerts: Sequence[Alert]) -> None:
        try:
            await anyio.to_thread.run_sync(partial(tell, notifier, alerts), abandon_on_cancel=True)
        except DeliveryFailed:
            telemetry.record("delivery_failure", ("notification",))
            raise

    # ACMI_AGENT_ID may be set for this process, but it is not the agent that sends.
    await bus.as_caller(Caller()).notifiers.run(deliver)


def _title(alerts: Sequence[Alert]) -> str:
    counts = Counter[str](alert.reason for alert in alerts)
    parts = [f"{counts[key]} {noun}{'s' * (counts[key] > 1)}" for key, noun in _NOUNS.items() if counts[key]]
    return f"acmi-bus: {', '.join(parts)}"


def _body(alerts: Sequence[Alert], console: str, max_characters: int) -> str:
    """As many as the service has room for, the most pressing first."""
    ranked = sorted(alerts, key=lambda alert: get_args(Reason).index(alert.reason))
    shown = [_paragraph(alert, console) for alert in ranked[:_SHOWN_ALERTS]]
    while True:
        rest = [f"And {len(alerts) - len(shown)} more: {console}/"] if len(alerts) > len(shown) else []
        if len(body := "\n\n".join(shown + rest)) <= max_characters or len(shown) == 1:
            return body
        shown.pop()


def _paragraph(alert: Alert, console: str) -> str:
    position, event = alert.post.position, alert.post.data["event"]
    project, summary = ids.project_in(event.get("project")), event["summary"]
    cut = "…" if len(summary) > _SUMMARY_CHARACTERS else ""
    speaker = ids.speaker_of(event) + (f" ({project})" if project else "")
    lines = [_as_plain_line(f"{speaker}: {summary[:_SUMMARY_CHARACTERS]}{cut}")]
    if choices := alert.post.data.get("choices"):
        lines.append(_as_plain_line(f"Choices: {' | '.join(choices)}"))
    lines.append(f"{console}/#/post/{position}")
    if alert.reason in ("question", "failure"):
        lines.append(f"acmi-bus answer {position}")
    return "\n".join(lines)


def _as_plain_line(words: str) -> str:
    """On one line, or an agent could write lines that look like ours."""
    line = "".join(character if character.isprintable() else " " for character in words)
    return _CHAT_MARKUP.sub("\\g<0>\N{WORD JOINER}", line)
