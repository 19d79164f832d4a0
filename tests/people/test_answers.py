"""Who may close a request, and which one closes."""

import asyncio

import pytest

from acmi_bus.bus import Conflict, Forbidden, InvalidArgument, NotFound
from acmi_bus.bus.core import Change
from acmi_bus.schemas.events import TimelineAppended


async def ask(bus, summary="May I?", *, by="asker", on="thread:t", kind="hitl-required", **options):
    return (await bus.as_agent(by).timeline.append(on, kind=kind, summary=summary, **options)).position


async def waiting(bus):
    return [row["position"] for row in (await bus.people.questions()).rows]


async def direct(bus, name):
    return [message.event for message in (await bus.inbox(name).read(order="direct_only")).messages]


async def test_an_answer_by_position_closes_that_question_alone_and_wakes_its_asker(bus):
    first = await ask(bus, by="one", correlation_id="q")
    second = await ask(bus.in_project("shop"), by="two", correlation_id="q")
    woken = asyncio.create_task(bus.inbox("two").read(wait_s=30))

    await bus.as_person("Ada").in_project("blog").people.answer(second, "Yes")

    (message,) = (await woken).messages
    assert message.event.items() >= {"source": "user:ada", "speaker_type": "human", "project": "shop"}.items()
    assert (message.event["requestPosition"], message.event["parentCorrelationId"]) == (second, "q")
    assert (await waiting(bus), await direct(bus, "one")) == ([first], [])
    assert (await bus.history.changes("thread:t")).rows[0]["author"] == "user:ada"
    assert {row["agent_id"] for row in (await bus.fleet.get()).agents.rows} == {"one", "two"}


async def test_questions_with_one_id_close_one_at_a_time(bus):
    oldest, here, newest = [await ask(bus, on=f"thread:{on}", correlation_id="q") for on in "aba"]
    reply = {"kind": "hitl-resolved", "summary": "Yes", "parent_correlation_id": "q"}

    posted = await bus.as_person("ada").timeline.append("thread:b", **reply)

    assert posted.event["requestPosition"] == here
    assert [row["position"] for row in posted.notes["still_open"]] == await waiting(bus) == [oldest, newest]
    await bus.as_agent("asker").timeline.append("thread:a", **reply)
    assert await waiting(bus) == [newest]


async def test_of_people_who_answer_at_once_one_is_heard(bus):
    position = await ask(bus)

    answers = [bus.as_person(name).people.answer(position, name) for name in ("a", "b", "c", "d")]
    outcomes = await asyncio.gather(*answers, return_exceptions=True)

    assert sum(isinstance(outcome, Conflict) for outcome in outcomes) == 3
    assert len(await direct(bus, "asker")) == 1


async def test_a_repeated_answer_does_not_close_the_next_question(bus):
    _, second = [await ask(bus, correlation_id="q") for _ in range(2)]
    ada = bus.as_person("ada")
    reply = {"kind": "hitl-resolved", "summary": "Yes", "correlation_id": "q", "idempotency_key": "k"}

    assert len({(await ada.timeline.append("thread:t", **reply)).position for _ in range(2)}) == 1
    assert await waiting(bus) == [second]
    assert len({(await ada.people.answer(second, "No", idempotency_key="j")).position for _ in range(2)}) == 1


async def test_a_question_may_offer_choices(bus):
    first, second = [await ask(bus, "Which?" * 100, choices=["Postgres", "SQLite"]) for _ in range(2)]
    people = bus.as_person("ada").people

    assert (await bus.fleet.get()).needs_human.rows[0]["choices"] == ["Postgres", "SQLite"]
    assert (await people.request(first))["summary"] == "Which?" * 100
    with pytest.raises(InvalidArgument, match="offers 'Postgres', 'SQLite'"):
        await people.answer(first, choice="Oracle")
    await people.answer(first, "sqlite")
    await people.answer(second, "for now", choice="Postgres")

    told = [(event["choice"], event["summary"]) for event in await direct(bus, "asker")]
    assert told == [("SQLite", "SQLite"), ("Postgres", "Postgres: for now")]
    assert await people.request(first) is None


@pytest.mark.parametrize("choices", ["yes", ["a", "A"], [""], [1], ["a\nb"], list("abcdefghijk")])
async def test_choices_that_nobody_could_pick_from_are_refused(bus, choices):
    with pytest.raises(InvalidArgument, match="choices"):
        await ask(bus, choices=choices)


async def test_only_a_request_can_be_answered_and_only_with_words(bus):
    note, question = await ask(bus, kind="note"), await ask(bus)
    people = bus.as_person("ada").people

    for position in (0, note, 10**9):
        with pytest.raises(NotFound):
            await people.answer(position, "Yes")
    with pytest.raises(InvalidArgument, match="text"):
        await people.answer(question, " ")


async def test_an_ordinary_reply_reaches_the_asker_and_is_told_that_the_question_is_open(bus):
    position = await ask(bus, correlation_id="q")

    posted = await bus.as_person("ada").timeline.append("thread:t", summary="Why?", parent_correlation_id="q")

    assert [row["position"] for row in posted.notes["still_open"]] == await waiting(bus) == [position]
    assert [event["summary"] for event in await direct(bus, "asker")] == ["Why?"]


@pytest.mark.parametrize("options", [{}, {"correlation_id": "q"}, {"to": ["helper"]}])
async def test_a_reply_to_any_post_reaches_its_writer_who_follows_no_thread(bus, options):
    await bus.sessions.bootstrap("helper")
    asked = await bus.as_agent("asker").timeline.append("thread:t", summary="Which port?", **options)
    helper, parent = bus.as_agent("helper").timeline, asked.event["correlationId"]

    await helper.append("thread:other", summary="8080", parent_correlation_id=parent)
    await helper.append("thread:t", summary="A note", parent_correlation_id=parent, to=["helper"])
    await bus.as_agent("asker").timeline.append("thread:t", summary="Step 2", parent_correlation_id=parent)

    assert [event["summary"] for event in await direct(bus, "asker")] == ["8080"]


async def test_under_a_shared_id_a_reply_is_for_whoever_last_wrote_to_its_writer(bus):
    await ask(bus, "The task", by="planner", kind="event", correlation_id="task")
    await ask(bus, "@coder which file?", by="reviewer", kind="event", correlation_id="task")

    await ask(bus, "cart.py", by="coder", kind="event", parent_correlation_id="task")
    for unknown in ("nothing", "evt-999-0123456789"):
        await ask(bus, "To nobody", by="coder", kind="event", parent_correlation_id=unknown)

    assert [event["summary"] for event in await direct(bus, "reviewer")] == ["cart.py"]
    assert await direct(bus, "planner") == []


async def test_no_other_agent_closes_a_question_not_even_one_that_it_is_for(bus):
    await bus.sessions.bootstrap("other")
    position, other = await ask(bus, correlation_id="q", to=["other"]), bus.as_agent("other")
    reply = {"kind": "hitl-resolved", "summary": "Yes", "correlation_id": "q"}

    for attempt in (
        other.people.answer(position, "Yes"),
        other.timeline.append("thread:t", **reply),
        other.timeline.append("thread:t", source="asker", **reply),
        other.batch(other.timeline.append("thread:t", ts=1.8e12, **reply)),
        bus.timeline.append("thread:t", source="cron:nightly", **reply),
    ):
        with pytest.raises(Forbidden, match="only a person, or asker who asked it"):
            await attempt
    assert await waiting(bus) == [position]


@pytest.mark.parametrize("kind", ["handoff-ack", "handoff-complete"])
async def test_a_handoff_is_answered_by_its_parties_alone(bus, kind):
    for name in "bc":
        await ask(bus, f"@{name} yours", kind="handoff", correlation_id="h")
    reply = {"kind": kind, "summary": "Mine", "correlation_id": "h"}

    with pytest.raises(Forbidden, match="is for b"):
        await bus.as_agent("other").timeline.append("thread:t", **reply)
    await bus.as_agent("c").timeline.append("thread:t", **reply)

    assert [row["to"] for row in (await bus.fleet.get()).handoffs.rows if "accepted_by" not in row] == [["b"]]


async def test_a_handoff_for_anyone_is_its_accepters_and_a_person_can_close_it(bus):
    position = await ask(bus, kind="handoff", correlation_id="h")
    await bus.as_agent("b").timeline.append(
        "thread:t", kind="handoff-ack", summary="Mine", correlation_id="h"
    )

    with pytest.raises(Forbidden, match="is for b"):
        await bus.as_agent("c").people.answer(position, "Done")
    await bus.as_person("ada").people.answer(position, "Not needed")

    assert (await bus.fleet.get()).handoffs.rows == []


async def test_a_window_that_opens_later_answers_its_groups_handoff(bus):
    position = await ask(bus, kind="handoff", to=["codex"])
    window = await bus.as_window((await bus.windows.open("codex")).name)

    await window.people.answer(position, "Done")

    assert (await bus.fleet.get()).handoffs.rows == []


@pytest.mark.parametrize(("text", "state"), [("retry", "ready"), ("Cancel", "cancelled"), ("Seen", "failed")])
async def test_an_answer_about_a_failed_item_acts_on_it(bus, text, state):
    planner = bus.as_agent("planner")
    await planner.work.create("w", {}, signals={"status": "failed"})
    (position,) = await waiting(bus)

    with pytest.raises(Forbidden):
        await planner.people.answer(position, text)
    assert (await bus.work.get("w")).state == "failed"
    await bus.as_person("ada").people.answer(position, text)

    assert ((await bus.work.get("w")).state, await waiting(bus)) == (state, [])
    assert (await direct(bus, "planner"))[-1]["source"] == "user:ada"


async def test_an_answer_that_an_earlier_version_stored_still_closes_all_under_its_id(bus):
    def stored(source, kind, name, **fields):
        post = {"source": source, "kind": kind, "summary": "s", "correlationId": name, **fields}
        return TimelineAppended(key="acmi:thread:t:timeline", event=post)

    asked = [stored("a", "hitl-required", name, choices={"any": "JSON"}) for name in ("q", "q", "open")]
    await bus._handle.writer.write(Change([*asked, stored("other", "hitl-resolved", "q")]))

    (row,) = (await bus.people.questions()).rows
    assert row["correlationId"] == "open" and "choices" not in row
