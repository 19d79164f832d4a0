"""The query of a page's address."""

from collections.abc import Mapping

from acmi_bus.bus import InvalidArgument

Query = Mapping[str, str]


def is_number(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) <= 13


def number(query: Query, field: str, what: str = "a position in the log") -> int | None:
    if (text := query.get(field)) is None:
        return None
    if not is_number(text):
        raise InvalidArgument(f"must be {what}, such as 42", field=field)
    return int(text)


def words(query: Query, field: str) -> str | None:
    return query.get(field, "").strip() or None
