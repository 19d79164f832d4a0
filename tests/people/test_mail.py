"""A person's mail: paged, narrowed to a project, and marked as read one message at a time."""

import pytest

from acmi_bus.bus import Conflict, InvalidArgument
from acmi_bus.schemas import limits
from acmi_bus.schemas.paging import all_rows


@pytest.fixture
def ada(bus):
    return bus.as_person("ada")


async def write(bus, summary, **options):
    say = bus.as_agent("coder").timeline.append
    return (await say("thread:t", summary=summary, to=["user:ada"], **options)).position


async def unread(person):
    return [each.event["summary"] for each in (await person.inbox().read()).messages]


async def test_marking_one_projects_mail_leaves_the_rest_unread_also_after_a_rebuild(bus, ada):
    for number in range(7):
        await write(bus, str(number), project="blog" if number % 2 else "shop")
    await write(bus, "May I?", kind="hitl-required", project="shop")
    shop = ada.in_project("shop")
    first = await shop.people.mail(limit=3)
    last = await shop.people.mail(limit=3, cursor=first.next_cursor)
    assert [each.event["summary"] for each in first.rows + last.rows] == ["0", "2", "4", "6"]
    assert (first.total, last.total, last.next_cursor) == (4, 4, None)

    await shop.inbox().mark_read([each.cursor for each in first.rows])
    await bus.as_operator().custody.rebuild()
    assert await unread(ada) == ["1", "3", "5", "6", "May I?"]
    await (await ada.inbox().read()).messages[1].ack()
    assert await unread(ada) == ["5", "6", "May I?"]


async def test_a_closed_request_is_no_longer_unread_mail_whoever_closed_it(bus, ada):
    await write(bus, "A letter")
    answered, withdrawn, _ = [await write(bus, name, kind="hitl-required") for name in "abc"]
    handoff = await write(bus, "Yours", kind="handoff")
    await ada.people.answer(answered, "Yes")
    await bus.as_agent("coder").people.answer(withdrawn, "Never mind")
    await bus.as_person("bob").people.answer(handoff, "Done")
    assert await unread(ada) == ["A letter", "c"]


async def test_mail_that_is_too_much_to_count_has_no_total_and_is_all_reached(bus, ada, monkeypatch):
    for number in range(8):
        await write(bus, str(number), project="blog" if number < 4 else "shop")
    monkeypatch.setattr(limits, "PAGE_ROWS", 3)
    shop = ada.in_project("shop")
    assert (await shop.people.mail(limit=2)).total is None
    rows = await all_rows(shop.people.mail)
    await ada.inbox().mark_read([rows[1].cursor])
    assert [each.event["summary"] for each in await all_rows(shop.people.mail)] == ["4", "6", "7"]


async def test_a_cursor_that_the_log_does_not_hold_marks_nothing(bus, ada):
    position = await write(bus, "A letter")
    with pytest.raises(Conflict):
        await ada.inbox().mark_read([f"d{position}-other"])
    with pytest.raises(InvalidArgument):
        await ada.inbox().mark_read(["soon"])
    assert await unread(ada) == ["A letter"]
