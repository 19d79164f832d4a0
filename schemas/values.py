"""Field types, and which values survive a trip through JSON unchanged."""

import hashlib
import math
import re
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, TypeVar, get_args

from pydantic import AfterValidator, StringConstraints, TypeAdapter, ValidationInfo
from pydantic_core import PydanticSerializationError, to_json

from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.errors import InvalidArgument, TooLarge, quoted

T = TypeVar("T")

TOO_DEEP = f"is nested past the depth limit of {limits.JSON_DEPTH}; flatten it"
_SURROGATE = re.compile(r"[\ud800-\udfff]")

adapter_for: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)  # building one is slow


def check_json(value: T, field: str, depth: int = 1) -> T:
    if isinstance(value, str):
        if not value.isascii() and _SURROGATE.search(value):
            raise InvalidArgument("holds a lone surrogate, which is not Unicode; remove it", field=field)
    elif isinstance(value, dict | list | tuple):
        if depth > limits.JSON_DEPTH:
            raise TooLarge(TOO_DEEP, field=field)
        if isinstance(value, dict):
            for name in value:
                if not isinstance(check_json(name, field), str):
                    raise InvalidArgument(f"object keys must be text, not {type(name).__name__}", field=field)
        for member in value.values() if isinstance(value, dict) else value:
            check_json(member, field, depth + 1)
    elif isinstance(value, int):
        if value.bit_length() > limits.INTEGER_BITS:
            raise TooLarge(f"holds an integer of over {limits.INTEGER_BITS} bits; use text", field=field)
    elif isinstance(value, float):
        if not math.isfinite(value):
            raise InvalidArgument("holds NaN or Infinity, which JSON lacks; use null or text", field=field)
    elif value is not None:
        raise InvalidArgument(f"holds a {type(value).__name__}, which is not a JSON value", field=field)
    return value


def check_size(
    size_bytes: int, field: str | None, limit_bytes: int = limits.DOCUMENT_BYTES, what: str = ""
) -> None:
    if size_bytes > limit_bytes:
        raise TooLarge(
            f"{what}comes to {size_bytes:,} bytes, over the limit of {limit_bytes // limits.MIB} MiB; "
            "split it, or store it elsewhere and link to it",
            field=field,
        )


def check_count(count: int, field: str, most: int = limits.PAGE_ROWS) -> int:
    """A requested number of rows. More than a page is served as a page, with a cursor for the rest."""
    if not isinstance(count, int) or count < 1:
        raise InvalidArgument("must be a whole number, at least 1", field=field)
    return min(count, most)


def check_position(position: int, field: str) -> int:
    if not isinstance(position, int) or not 0 <= position < limits.POSITIONS:
        raise InvalidArgument(f"{quoted(position)} is not a position: a whole number, 0 or more", field=field)
    return position


def check_wait(wait_s: float) -> float:
    if not isinstance(wait_s, int | float) or not wait_s >= 0:
        raise InvalidArgument("must be 0 or more seconds", field="wait_s")
    return wait_s


def check_choice(value: T, choices: Any, field: str) -> T:
    """`choices` is a Literal."""
    if value not in get_args(choices):
        raise InvalidArgument(f"{quoted(value)} is not one of {', '.join(get_args(choices))}", field=field)
    return value


def digest(value: Any) -> str:
    """Of a JSON value, whatever the order of its objects' keys."""
    try:
        return hashlib.blake2b(to_json(_in_key_order(value)), digest_size=12).hexdigest()
    except (PydanticSerializationError, RecursionError, TypeError):
        raise InvalidArgument("an argument holds a lone surrogate, or a value that is not JSON") from None


def _in_key_order(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _in_key_order(value[name]) for name in sorted(value)}
    return list(map(_in_key_order, value)) if isinstance(value, list | tuple) else value


def _checked(value: T, info: ValidationInfo) -> T:
    return check_json(value, info.field_name or "value")


Json = Annotated[Any, AfterValidator(_checked)]
JsonObject = Annotated[dict[str, Any], AfterValidator(_checked)]


def _checked_segment(value: str, info: ValidationInfo) -> str:
    return ids.segment(value, info.field_name or "id")


Segment = Annotated[str, AfterValidator(_checked_segment)]
Label = Annotated[
    str, StringConstraints(min_length=1, max_length=limits.LABEL_CHARACTERS, pattern=r"^[^\x00-\x1f\x7f]+$")
]
