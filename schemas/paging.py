"""Pages of a list, and the opaque cursors between them."""

import base64
import binascii
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Generic, Self, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from acmi_bus.schemas.errors import InvalidArgument

Row = TypeVar("Row")


@dataclass(slots=True)
class Page(Generic[Row]):
    rows: list[Row]
    next_cursor: str | None  # None at the end; a search may return few rows and still have more
    cursor_after: Callable[[int], str] = field(repr=False)  # for a reader that keeps only n >= 1 rows
    total: int | None = None  # of all pages, where that is known without reading them

    @classmethod
    def of(
        cls, rows: list[Row], more: bool, cursor_after: Callable[[int], str], total: int | None = None
    ) -> Self:
        return cls(rows, cursor_after(len(rows)) if more else None, cursor_after, total)

    def where(self, keeps: Callable[[Row], bool]) -> "Page[Row]":
        places = [place for place, row in enumerate(self.rows) if keeps(row)]
        rows = [self.rows[place] for place in places]
        return Page(rows, self.next_cursor, lambda count: self.cursor_after(places[count - 1] + 1))

    def first(self, count: int) -> "Page[Row]":
        return (
            self
            if len(self.rows) <= count
            else Page.of(self.rows[:count], True, self.cursor_after, self.total)
        )


def encode_cursor(state: Any) -> str:
    return base64.urlsafe_b64encode(to_json(state)).rstrip(b"=").decode()


def decode_cursor(cursor: str, shape: Any, field: str = "cursor") -> Any:
    """`shape` is the type that the state must have."""
    try:
        return _adapter(shape).validate_json(base64.urlsafe_b64decode(cursor + "=="), strict=True)
    except (ValidationError, binascii.Error, TypeError, ValueError):
        raise InvalidArgument("pass it back unchanged, to the same call that gave it", field=field) from None


@cache
def _adapter(shape: Any) -> TypeAdapter[Any]:
    return TypeAdapter(shape)
