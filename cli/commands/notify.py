import argparse
import re
import sys
from typing import Any
from urllib.parse import urlsplit

from acmi_bus.bus import Bus, InvalidArgument, NotFound, Notifier, Unavailable
from acmi_bus.bus.consumers.delivery import DeliveryFailed
from acmi_bus.cli.consumer_actions import add_action, add_actions, has_worker, health
from acmi_bus.cli.identity import as_speaker
from acmi_bus.cli.output import report, show_json, show_table
from acmi_bus.workers import notifications

_WHO_SENDS = (
    "Agents' windows on this machine send notifications while they are in use. "
    "To be told at other times too, keep `acmi-bus serve` running; it also serves the page that they link to."
)


def configure(parser: argparse.ArgumentParser) -> None:
    actions = add_actions(parser, "show each notifier and its state, without its URL")
    add = add_action(actions, "add", "be told of questions, mail, failed work and escalations", named=False)
    add.add_argument("url", help="any of apprise's, such as ntfys://ntfy.sh/TOPIC; - reads it from stdin")
    add.add_argument("--name", help="default: the service's")
    add.add_argument("--for", dest="person", metavar="PERSON", help="leave out what is for other people")
    add.add_argument(
        "--console-url",
        metavar="URL",
        help="where links lead (default: ACMI_PUBLIC_URL, or the local console)",
    )
    test = add_action(actions, "test", "send a test message now", named=False)
    test.add_argument("name", nargs="?", help="default: all")
    add_action(actions, "remove", "stop sending")


async def run(args: argparse.Namespace) -> None:
    async with Bus.connect() as connected:
        bus = await as_speaker(connected)
        if args.action == "add":
            await _add(bus, args)
        elif args.action == "test":
            _test([await _find(bus, args.name)] if args.name else [*await bus.notifiers.list()], args)
        elif args.action == "remove":
            await bus.notifiers.remove(name := (await _find(bus, args.name)).name)
            report(args, {"removed": name}, f"Removed {name}.")
        else:
            await _list(bus, args)


async def _add(bus: Bus, args: argparse.Namespace) -> None:
    url = (sys.stdin.readline() if args.url == "-" else args.url).strip()
    if console_url := args.console_url or notifications.public_url():
        _check_console(console_url)
    service = re.sub(r"[^a-z0-9]+", "-", str(notifications.service_at(url).service_name).lower()).strip("-")
    notifier = await bus.notifiers.add(
        url, service=service, name=args.name, person=args.person, console_url=console_url
    )
    added = f"Added {notifier.name}. To try it: acmi-bus notify test {notifier.name}"
    report(args, _describe(notifier), added)
    if not await has_worker(bus):
        print(_WHO_SENDS, file=sys.stderr)


def _check_console(url: str) -> None:
    try:
        parts = urlsplit(url)
        is_usable = (
            parts.scheme in ("http", "https") and parts.hostname and not (parts.query or parts.fragment)
        )
    except ValueError:
        is_usable = False
    if not is_usable:
        raise InvalidArgument("write it like https://bus.example.com", field="console_url")


async def _find(bus: Bus, name: str) -> Notifier:
    """By its name, or by its URL, which an error must not repeat."""
    if "://" not in name:
        return await bus.notifiers.get(name)
    for notifier in await bus.notifiers.list():
        if notifier.url == name:
            return notifier
    raise NotFound("no notifier has that URL; see `acmi-bus notify list`", field="name")


def _test(notifiers: list[Notifier], args: argparse.Namespace) -> None:
    if not notifiers:
        raise NotFound("there are no notifiers; add one with `acmi-bus notify add URL`")
    failures = []
    for notifier in notifiers:
        try:
            service = notifications.service_at(notifier.url)
            notifications.send(service, "acmi-bus: a test", "Your agents' questions will arrive here.")
        except DeliveryFailed as error:
            failures.append(f"{notifier.name} ({error})")
    if failures:
        raise Unavailable(f"the test message did not reach {', '.join(failures)}")
    names = [notifier.name for notifier in notifiers]
    report(args, {"sent": names}, f"Sent a test message to {', '.join(names)}.")


def _describe(notifier: Notifier) -> dict[str, Any]:
    return {"name": notifier.name, "service": notifier.service, "person": notifier.person}


async def _list(bus: Bus, args: argparse.Namespace) -> None:
    statuses = {status["name"]: status for status in await bus.consumers.list()}
    rows = [
        {**statuses[notifier.consumer], **_describe(notifier)}
        for notifier in await bus.notifiers.list()
        if notifier.consumer in statuses  # else it is being removed
    ]
    if args.json:
        return show_json({"notifiers": rows})
    if not rows:
        return print("No notifiers. To add one: acmi-bus notify add URL")
    cells = [(row["name"], row["service"], row["person"] or "anyone", health(row)[-1]) for row in rows]
    show_table(cells, ("NAME", "SERVICE", "FOR", "STATE"))
    if not all(row["running"] for row in rows):
        print(_WHO_SENDS)
