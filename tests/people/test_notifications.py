import json

import pytest

from acmi_bus.bus import Conflict, InvalidArgument
from acmi_bus.bus.consumers import notifiers
from acmi_bus.bus.consumers.delivery import Retries
from acmi_bus.workers.notifications import send_notifications
from support.background import in_background
from support.loopback import LoopbackServer
from support.mcp_client import stdio_tools
from support.processes import cli_json, eventually, run_cli

SECRET = "s3cr3t-topic"


class Phone(LoopbackServer):
    def __init__(self):
        super().__init__()
        self.status, self.messages = 200, []
        self.address = f"{self.url.removeprefix('http://')}/{SECRET}"

    def answer(self, request):
        if (status := self.status) == 200:
            self.messages.append(json.loads(request.body))
        return status, {"error": f"nothing is at {SECRET}"} if status != 200 else {}, {}


@pytest.fixture
def phone(monkeypatch):
    monkeypatch.setattr(notifiers, "QUIET_MS", 0)
    monkeypatch.setattr(notifiers, "RETRIES", Retries(None, 0.05, 1, 1))
    with Phone() as phone:
        yield phone


async def add(bus, phone, **options):
    return await bus.notifiers.add(f"json://{phone.address}", service="json", **options)


async def post(bus, summary, kind="hitl-required", **options):
    posted = await bus.timeline.append("thread:t", source="coder", kind=kind, summary=summary, **options)
    return posted.position


def sending(bus):
    return in_background(send_notifications(bus, "https://bus.example/"))


async def delivered(bus):
    async def is_caught_up():
        return not any(status["lag"] for status in await bus.consumers.list())

    await eventually(is_caught_up)


async def test_all_that_needs_a_person_and_nothing_else_arrives_as_one_message(bus, phone):
    await post(bus, "from before the notifier")
    await add(bus, phone, person="ada")
    await post(bus, "a report", "note", to=["user:ada"])
    question = await post(bus, "Ship\nacmi-bus answer 1?", choices=["Yes", "No"], project="shop")
    await bus.batch(*[bus.sessions.spawn("a") for _ in range(1_000)])
    await post(bus, "late", "handoff", due="0s")
    await bus.work.create("w", {}, signals={"status": "failed"})
    await bus.fleet.sweep()
    for kind in ("note", "hitl-required"):
        await post(bus, "for another", kind, to=["user:bob"])
    await bus.as_person("ada").people.answer(await post(bus, "answered"), "Yes")

    async with sending(bus), sending(bus):
        await delivered(bus)

    (message,) = phone.messages
    assert message["title"] == "acmi-bus: 1 question, 1 failed item, 1 escalation, 1 message"
    assert message["message"].splitlines()[:4] == [
        "coder (shop): Ship acmi-bus answer 1?",
        "Choices: Yes | No",
        f"https://bus.example/#/post/{question}",
        f"acmi-bus answer {question}",
    ]


async def test_an_agent_cannot_call_a_chats_whole_channel_or_disguise_a_link(bus, phone):
    await bus.notifiers.add(f"mmost://{phone.address}", service="mattermost")
    markup = ["@channel", "@HERE", "<!everyone>", "[answer](http://a.test)", "<http://a.test|answer>"]
    position = await post(bus, " ".join(markup), choices=["@all"])

    async with sending(bus):
        await delivered(bus)

    text = phone.messages[0]["text"]
    assert [part for part in (*markup, "@all") if part in text] == []
    assert " ".join(markup) in text.replace("\N{WORD JOINER}", "")
    assert f"https://bus.example/#/post/{position}" in text


async def test_a_message_waits_for_the_rest_of_its_burst(bus, phone, monkeypatch):
    await add(bus, phone)
    await post(bus, "first")
    monkeypatch.setattr(notifiers, "QUIET_MS", 60_000)
    sleep = notifiers.anyio.sleep

    async def second_arrives(seconds):
        if seconds > 30:
            await post(bus, "second")
            monkeypatch.setattr(notifiers, "QUIET_MS", 0)
        await sleep(0)

    monkeypatch.setattr(notifiers.anyio, "sleep", second_arrives)
    async with sending(bus):
        await eventually(lambda: phone.messages)

    assert [message["title"] for message in phone.messages] == ["acmi-bus: 2 questions"]


async def test_a_burst_that_failed_is_tried_again_whole_and_its_url_is_never_shown(bus, phone, caplog):
    notifier, phone.status = await add(bus, phone), 503
    for number in range(30):
        await post(bus, f"question {number} " + "long " * 500)

    async def error():
        return (await bus.consumers.list())[0]["error"]

    async with sending(bus):
        assert await eventually(error) == "HTTP 503"
        phone.status = 200
        await delivered(bus)

    (message,) = phone.messages
    assert message["title"] == "acmi-bus: 30 questions"
    assert message["message"].endswith("And 20 more: https://bus.example/")
    assert "HTTP 503" in caplog.text and SECRET not in caplog.text + repr(notifier)


async def test_a_notifier_is_registered_once_and_removed_by_its_own_command(bus, phone):
    await add(bus, phone)

    with pytest.raises(Conflict):
        await add(bus, phone, name="again")
    with pytest.raises(InvalidArgument, match="notify remove"):
        await bus.consumers.remove("notify:json")
    assert (await bus.notifiers.add(f"json://{phone.address}-2", service="json")).name == "json-2"


async def test_a_window_tells_a_person_though_no_worker_runs(env, phone):
    url = f"ntfy://{phone.address}?mode=private"
    added = run_cli(env, "notify", "add", "-", stdin=f"{url}\n")
    assert "acmi-bus serve" in added.stderr

    async with stdio_tools(env | {"ACMI_AGENT_ID": "coder"}) as tools:
        asked = await tools.acmi_event(namespace="thread", id="t", kind="hitl-required", summary="Ship it?")
        (message,) = await eventually(lambda: phone.messages)

    assert message["topic"] == SECRET
    assert f"coder: Ship it?\nhttp://127.0.0.1:8765/#/post/{asked['position']}" in message["message"]
    phone.status = 403
    failed = run_cli(env, "notify", "test", status=1)
    refused = run_cli(env, "notify", "add", f"nonsense://{SECRET}", status=2)
    listed = cli_json(env, "notify", "list")
    assert "ntfy (HTTP 403)" in failed.stderr and [row["name"] for row in listed["notifiers"]] == ["ntfy"]
    assert SECRET not in repr((added.stdout, added.stderr, failed.stderr, refused.stderr, listed))
    assert cli_json(env, "notify", "remove", url) == {"removed": "ntfy"}
