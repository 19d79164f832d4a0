"""The stretch of time that a recall is about: from `since` and `until`, or from the words of its query."""

import re
from datetime import datetime, timedelta
from typing import NamedTuple, Self

from acmi_bus.schemas.errors import InvalidArgument
from acmi_bus.schemas.times import LATEST_MS, Moment, check_milliseconds, iso, moment_ms, until_ms

_COUNTS = {"couple of": 2, "few": 3} | {
    word: count
    for count, word in enumerate("two three four five six seven eight nine ten".split(), 2)  # noqa: SIM905
}
_PHRASE = re.compile(
    r"\b(?P<since>since )?(?:(?P<today>today|tonight|this (?:morning|afternoon|evening))"
    r"|(?P<yesterday>yesterday|last night)|(?P<which>this|(?<!the )last) (?P<calendar>week|month)"
    rf"|(?:last|past) (?P<count>(?:[0-9]{{1,4}}|{'|'.join(_COUNTS)}) )?"
    r"(?P<unit>minute|hour|day|week|month)s?"
    r"|(?P<lately>recently|lately))\b(?:['’]s)?",
    re.IGNORECASE,
)
_UNIT_MINUTES = {"minute": 1, "hour": 60, "day": 1_440, "week": 10_080, "month": 43_200}
# The words of "what did we get done" and "any news", which name no subject.
_SUBJECTLESS = frozenset(
    """a about accomplish accomplished achieve achieved activity add added all an and any anyone anything are
    at been change changed changes decide decided decisions did discover discovered do doing done during
    earlier else everyone everything far find finish finished fleet for found from get give go going got had
    happen happened happening has have i in is it know learn learned learnt list made make me memories memory
    my new news note noted notes of on our out over progress recap recent record recorded remember s save
    saved show since so store stored summarise summarize summary team tell that the there things to up update
    updates us ve was we went were what which within work worked working you""".split()  # noqa: SIM905
)


class Period(NamedTuple):
    since_ms: int = 0
    until_ms: int = LATEST_MS  # inclusive

    @classmethod
    def between(cls, since: Moment | None, until: Moment | None, now_ms: int) -> Self | None:
        if since is None and until is None:
            return None
        period = cls(
            0 if since is None else _bounds(since, "since", now_ms).since_ms,
            LATEST_MS if until is None else _bounds(until, "until", now_ms).until_ms,
        )
        if period.since_ms > period.until_ms:
            raise InvalidArgument(f"is after until, {iso(period.until_ms)}; swap them", field="since")
        return period

    def described(self) -> dict[str, str]:
        ends = {"since": self.since_ms, "until": self.until_ms}
        return {name: iso(at_ms) for name, at_ms in ends.items() if 0 < at_ms < LATEST_MS}


def named_in(query: str, now_ms: int) -> Period | None:
    """Days, weeks and months are those of this machine's time zone."""
    if not (phrase := _PHRASE.search(query)):
        return None
    now = datetime.fromtimestamp(now_ms / 1000)
    midnight, end = now.replace(hour=0, minute=0, second=0, microsecond=0), None
    if phrase["today"]:
        start = midnight
    elif phrase["yesterday"]:
        start, end = midnight - timedelta(days=1), midnight
    elif phrase["calendar"]:
        start = _start_of(phrase["calendar"], midnight)
        if phrase["which"].lower() == "last":
            start, end = _start_of(phrase["calendar"], start - timedelta(days=1)), start
    else:
        count = (phrase["count"] or "1").strip().lower()
        minutes = _UNIT_MINUTES.get((phrase["unit"] or "week").lower(), 1)
        return Period(
            max(0, now_ms - 60_000 * minutes * (int(count) if count.isdigit() else _COUNTS.get(count, 1)))
        )
    last_ms = int(end.timestamp() * 1000) - 1 if end and not phrase["since"] else LATEST_MS
    return Period(int(start.timestamp() * 1000), last_ms)


def has_subject(query: str) -> bool:
    """False if it asks only what happened."""
    return not _SUBJECTLESS.issuperset(re.findall(r"\w+", _PHRASE.sub("", query).lower()))


def _start_of(unit: str, day: datetime) -> datetime:
    return day - timedelta(days=day.weekday()) if unit.lower() == "week" else day.replace(day=1)


def _bounds(moment: Moment, field: str, now_ms: int) -> Period:
    if isinstance(moment, str) and _PHRASE.fullmatch(moment) and (named := named_in(moment, now_ms)):
        return named
    at_ms = moment_ms(moment, field, now_ms, words="today, yesterday, last week")
    check_milliseconds(at_ms, field)  # a memory's own `createdAt` is in seconds
    return Period(at_ms, until_ms(moment, now_ms))
