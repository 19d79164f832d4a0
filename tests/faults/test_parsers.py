"""Properties of our own parsers. The examples are drawn from a fixed seed, so a failure repeats."""

import base64
import json
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone
from urllib.parse import quote

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from acmi_bus.bus.coordination.claims import resources
from acmi_bus.bus.redis.url import parse_url
from acmi_bus.schemas import ids
from acmi_bus.schemas.errors import BusError, InvalidArgument
from acmi_bus.schemas.paging import decode_cursor, encode_cursor
from acmi_bus.schemas.times import LATEST_MS, iso, moment_ms, since_ms, until_ms

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck)
)

NOW_MS = 1_800_000_000_000
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def joined(*pieces):
    """Text that is nearly right finds more than noise does."""
    noise = st.text(st.characters(exclude_categories=()), max_size=2)
    return st.lists(st.sampled_from(pieces) | st.sampled_from(pieces) | noise, max_size=8).map("".join)


times = joined(
    "2026", "0001", "9999", "-12", "-31", "T", "23:59", ":60", "Z", "+23:59", "-05:00", ".", "7d", " "
)
key_texts = joined(
    "acmi:", "agent:", "thread:", "x", ":", "timeline", ":timeline", ":profile", "null", " ", "\n"
)
names = st.from_regex(r"[a-zé中][a-z0-9._-]{0,8}[a-z0-9]", fullmatch=True).filter(lambda name: name != "null")
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5) | st.sampled_from(["0", "inf", "1e+999"]),
    lambda inner: st.lists(inner, max_size=4),
    max_leaves=6,
)


@seeded
@given(times | st.integers() | st.floats() | st.datetimes(), st.booleans())
@example("9999-12-31T23:59-23:59", False)
@example("0001-01-01", False)
def test_a_time_is_within_range_or_refused_by_name(value, forward):
    try:
        assert 0 <= moment_ms(value, "since", NOW_MS, forward=forward) <= LATEST_MS
    except InvalidArgument as error:
        assert str(error).startswith("since: ") and str(error).isprintable()


@seeded
@given(st.integers(86_400_000, LATEST_MS - 86_400_000), st.integers(-1439, 1439))
def test_every_spelling_of_a_moment_means_that_moment(epoch_ms, offset_minutes):
    moment = (EPOCH + timedelta(milliseconds=epoch_ms)).astimezone(
        timezone(timedelta(minutes=offset_minutes))
    )
    for spelling in (epoch_ms, float(epoch_ms), f" {epoch_ms}\n", iso(epoch_ms), moment, moment.isoformat()):
        assert moment_ms(spelling, "since", NOW_MS) == epoch_ms


@seeded
@given(st.integers(0, 99_999), st.sampled_from([("s", 1), ("m", 60), ("h", 3600), ("d", 86400)]))
@example(29, ("h", 3600))
def test_a_span_is_that_far_back_or_forward(hundredths, unit):
    span, span_ms = f"{hundredths // 100}.{hundredths % 100:02d}{unit[0]}", hundredths * unit[1] * 10
    assert moment_ms(span, "since", NOW_MS) == NOW_MS - span_ms
    assert moment_ms(span, "due", NOW_MS, forward=True) == NOW_MS + span_ms


@pytest.mark.parametrize("parse", [ids.entity, ids.thread, ids.timeline_key, ids.agent, ids.acmi_key])
@seeded
@given(key_texts)
def test_a_name_is_refused_or_has_one_settled_form(parse, text):
    try:
        settled = parse(text, "field")
    except InvalidArgument as error:
        assert str(error).startswith("field") and str(error).isprintable()
    else:
        assert parse(settled, "field") == settled
        assert not re.search(r"[\x00-\x1f]", settled.encode().decode())


@seeded
@given(
    *[names | st.sampled_from(["acmi", "list", "rollup", "timeline", "latest"])] * 2,
    st.sampled_from(ids.SLOTS),
)
def test_a_key_splits_into_the_entity_and_slot_that_made_it(namespace, entity_id, slot):
    with suppress(InvalidArgument):
        entity = ids.entity(f"{namespace}:{entity_id}")
        assert ids.split_key(ids.slot_key(entity, slot)) == (entity, slot)
        assert ids.entity(f"acmi:{entity}") == entity
        for spelling in (entity, f"acmi:{entity}:timeline"):
            assert ids.timeline_key(spelling) == f"acmi:{entity}:timeline"


@seeded
@given(
    st.lists(
        st.tuples(st.sampled_from(["", "(", "**", "\n", '"']), names, st.sampled_from([*",.!?:)", "'s", ""]))
    )
)
def test_mentions_are_found_whatever_punctuation_surrounds_them(mentions):
    summary = " and ".join(f"{before}@{name}{after}" for before, name, after in mentions)
    assert ids.mentions(summary) == list(dict.fromkeys(name for _, name, _ in mentions))


@seeded
@given(names, names)
def test_addresses_and_packages_mention_nobody(first, second):
    assert (
        ids.mentions(f"{first}@{second}.com @{first}/{second} https://x.org/@{first} @{first}@{second}") == []
    )


@seeded
@given(joined("@", "@", "agent:", "bob", ".", "-", "_", " ", "/", "x" * 199))
def test_a_mention_is_a_whole_word_of_the_summary_and_fits_a_name(summary):
    for name in ids.mentions(summary):
        assert re.search(rf"@(agent:)?{re.escape(name)}(?!\w)", summary)
        assert ids.agent(name) == name


@seeded
@given(joined("src", "/", "/", "\\", ".", "..", "*", "**", "{a,b}", "[", " ", "~", "C:", "e\u0301"))
@example("./~")
@example("./C:/src")
@example("./ src /")
def test_a_path_is_refused_or_has_one_settled_form_inside_the_repository(text):
    try:
        settled = resources.normalised(f"path:{text}")
    except InvalidArgument as error:
        assert str(error).startswith("resource: ") and str(error).isprintable()
    else:
        assert resources.normalised(settled) == settled  # it is what the holder is told to release
        assert not {"", ".."}.intersection(settled.removeprefix("path:").split("/"))
        assert resources.overlap(settled, settled) and resources.overlap(settled, "path:.")


@st.composite
def covering(draw, folders):
    """A path or glob that covers the file with these segments."""
    parts = []
    for name in folders[: draw(st.integers(1, len(folders)))]:
        cut = draw(st.integers(0, len(name) - 1))
        head, letter, tail = name[:cut], name[cut], name[cut + 1 :]
        globs = ["*", "**", f"{head}*", f"*{tail}", f"{head}?{tail}", f"{head}[{letter}z]{tail}"]
        choices = [f"{{{name},z}}", f"{{z/y,{name}}}", f"{head}{{z,{letter}}}{tail}", f"@({name}|z)"]
        parts.append(draw(st.sampled_from([name, name, name.upper(), f"z/../{name}", *globs, *choices])))
    return resources.normalised("path:" + draw(st.sampled_from(["/", "//", "\\", "/./"])).join(parts))


plain_paths = st.lists(st.sampled_from(["a", "ab", "b.py", "a.b", "é"]), min_size=1, max_size=4)


@seeded
@given(plain_paths.flatmap(lambda path: st.tuples(covering(path), covering(path))))
def test_two_claims_that_cover_one_file_overlap_and_the_index_brings_them_together(pair):
    one, other = pair
    assert resources.overlap(one, other) and resources.overlap(other, one)
    shorter, longer = sorted((resources.fixed_folders(one), resources.fixed_folders(other)), key=len)
    assert longer[: len(shorter)] == shorter


@seeded
@given(plain_paths, plain_paths)
def test_plain_paths_overlap_only_if_one_holds_the_other(one, other):
    shared = min(len(one), len(other))
    claims = [resources.normalised("path:" + "/".join(path)) for path in (one, other)]
    assert resources.overlap(*claims) == (one[:shared] == other[:shared])


@seeded
@given(st.tuples(st.integers(), st.text()), st.text(st.characters(exclude_categories=())))
def test_a_cursor_comes_back_as_it_went_and_other_text_is_refused(state, text):
    assert decode_cursor(encode_cursor(state), tuple[int, str]) == state
    with pytest.raises(InvalidArgument, match="pass it back unchanged"):
        decode_cursor(text, tuple[int, str])


@seeded
@given(json_values | st.tuples(st.sampled_from(["0", "(1-0", "9" * 20]), st.integers(0)))
@example([["1e+999", 0, ""]])
@example(["9" * 20, 2**70])
async def test_a_forged_cursor_gives_a_page_or_a_refusal(bus, server, state):
    if not server.client.exists("acmi:x:y:set"):
        await bus.timeline.append("thread:t", source="a", summary="s", correlation_id="c")
        server.client.sadd("acmi:x:y:set", "a")
        server.client.rpush("acmi:x:y:list", "a")
        server.client.xadd("acmi:x:y:stream", {"a": "b"})
    cursor = base64.urlsafe_b64encode(json.dumps(state).encode()).decode()
    for call in (
        lambda: bus.timeline.search(["thread:t"], cursor=cursor),
        lambda: bus.entities.list("thread", cursor=cursor),
        lambda: bus.chains.get("c", cursor=cursor),
        lambda: bus.inbox("a").ack(cursor),
        lambda: bus.claims.list(cursor=cursor),
        lambda: bus.history.changes("thread:t", cursor=cursor),
        lambda: bus.memory.citing("c", cursor=cursor),
        *(
            lambda kind=kind: bus.keys.get(f"acmi:x:y:{kind}", cursor=cursor)
            for kind in ("set", "list", "stream")
        ),
    ):
        try:
            await call()
        except BusError as error:
            assert error.code == "invalid_argument"


@seeded
@given(st.text(min_size=1), st.sampled_from(["redis", "rediss", "redis+sentinel", "rediss+cluster"]))
def test_any_password_survives_a_url_once_encoded_and_is_never_shown_if_not(password, scheme):
    path = "/fleet" * scheme.endswith("sentinel")
    assert parse_url(f"{scheme}://:{quote(password, safe='')}@host{path}").login == {"password": password}
    try:
        shown = parse_url(f"{scheme}://:1{password}secret@host{path}").label
    except InvalidArgument as error:
        shown = str(error)
    assert "secret" not in shown


def test_today_and_yesterday_bound_a_range_by_local_days():
    def local_ms(day, hour=0):
        return int(datetime(2027, 1, day, hour).timestamp() * 1000)

    now_ms = local_ms(15, 9)
    assert [since_ms(word, now_ms) for word in ("Today", "yesterday")] == [local_ms(15), local_ms(14)]
    assert [until_ms(word, now_ms) + 1 for word in ("today", "yesterday")] == [local_ms(16), local_ms(15)]
    assert since_ms("2h", now_ms) == until_ms("2h", now_ms) == local_ms(15, 7)


def test_until_a_date_includes_that_day():
    assert iso(since_ms("2027-01-07", NOW_MS)) == "2027-01-07T00:00:00.000Z"
    assert iso(until_ms("2027-01-07", NOW_MS)) == "2027-01-07T23:59:59.999Z"
    assert iso(until_ms("2027-01-07T00:00", NOW_MS)) == "2027-01-07T00:00:00.000Z"
