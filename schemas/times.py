"""The forms in which callers write a moment."""

import re
from datetime import UTC, datetime, timedelta

from acmi_bus.schemas.errors import InvalidArgument, quoted

Moment = str | int | float | datetime

LATEST_MS = 253_402_300_799_999  # the end of the year 9999
DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")

_EPOCH_START = datetime(1970, 1, 1, tzinfo=UTC)
_MS = timedelta(milliseconds=1)
_UNIT_MS = {"s": 1_000, "m": 60_000, "h": 3_600_000, "d": 86_400_000, "w": 604_800_000}
_DAYS_AGO = {"today": 0, "yesterday": 1}
_SPAN = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,6})?) ?([smhdw])")
# 20260514 is a date, though as epoch milliseconds it would be five hours into 1970.
_BASIC_DATE = re.compile(r"20[0-9]{2}(0[1-9]|1[0-2])(0[1-9]|[12][0-9]|3[01])")
_EPOCH = re.compile(r"[0-9]{1,19}(?:\.[0-9]*)?")


def span_ms(text: str) -> int | None:
    """Of a span such as 30m; None for any other text."""
    span = _SPAN.fullmatch(text)
    return round(float(span[1]) * _UNIT_MS[span[2]]) if span else None


def moment_ms(value: Moment, field: str, now_ms: int, *, forward: bool = False, words: str = "") -> int:
    """Epoch milliseconds. A span counts back from now, or forward.

    Text with no zone is UTC; a naive `datetime` is local time, as it is everywhere in Python.
    `words` names what else the caller takes, for the error.
    """
    if isinstance(value, datetime) and 1970 < value.year < 9999:  # at the extremes, converting overflows
        value = value.astimezone(UTC)
    text = value.isoformat() if isinstance(value, datetime) else str(value).strip()
    if (span := span_ms(text)) is not None:
        return min(now_ms + span, LATEST_MS) if forward else max(now_ms - span, 0)
    if _EPOCH.fullmatch(text) and not _BASIC_DATE.fullmatch(text):
        if forward or float(text) > LATEST_MS:
            check_milliseconds(float(text), field, least=0)
        return int(float(text))
    try:
        parsed = datetime.fromisoformat(text)
    except ValueError:
        raise InvalidArgument(
            f"{quoted(value)} is not a time; use {words and f'{words}, '}a span (30s, 30m, 24h, 7d, 1w), "
            "ISO 8601 (2026-05-14T16:30:00Z) or epoch milliseconds",
            field=field,
        ) from None
    return min(max((parsed.replace(tzinfo=parsed.tzinfo or UTC) - _EPOCH_START) // _MS, 0), LATEST_MS)


def since_ms(value: Moment, now_ms: int) -> int:
    """The start of a range, which may also be `today` or `yesterday`."""
    return _day_ms(value, now_ms, 0) or moment_ms(value, "since", now_ms, words=", ".join(_DAYS_AGO))


def until_ms(value: Moment, now_ms: int) -> int:
    """The last millisecond of a range. `today`, `yesterday` and a date alone include the whole day."""
    if next_day := _day_ms(value, now_ms, 1):
        return next_day - 1
    at_ms = moment_ms(value, "until", now_ms, words=", ".join(_DAYS_AGO))
    return min(at_ms + _UNIT_MS["d"] - 1, LATEST_MS) if DATE.fullmatch(str(value).strip()) else at_ms


def _day_ms(value: Moment, now_ms: int, days_later: int) -> int | None:
    """The midnight, in this machine's time zone, that begins a day which is named by a word."""
    if (ago := _DAYS_AGO.get(str(value).strip().lower())) is None:
        return None
    day = datetime.fromtimestamp(now_ms / 1000) + timedelta(days=days_later - ago)
    return int(day.replace(hour=0, minute=0, second=0, microsecond=0).timestamp() * 1000)


def check_milliseconds(number: float, field: str, least: float = 1e9) -> None:
    """Refuses what can only be a time in another unit: in 1970 to 1973, or thousands of years away."""
    if number >= 1e14:
        raise InvalidArgument(
            f"{number:.0f} looks like microseconds or less; give epoch milliseconds", field=field
        )
    if least <= number < 1e11:
        instead = (
            "epoch milliseconds" if number >= 1e9 else f"a span such as {number:.0f}s, or epoch milliseconds"
        )
        raise InvalidArgument(f"{number:.0f} looks like seconds; give {instead}", field=field)


def iso(epoch_ms: float) -> str:
    moment = _EPOCH_START + int(min(max(epoch_ms, 0), LATEST_MS)) * _MS
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
