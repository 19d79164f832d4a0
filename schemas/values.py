"""Field types, and which values survive a trip through JSON unchanged."""

import hashlib
import math
import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, StringConstraints, TypeAdapter, ValidationInfo
from pydantic_core import PydanticSerializationError, from_json, to_json

from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.errors import InvalidArgument, TooLarge, quoted

TOO_DEEP = f"is nested past the depth limit of {limits.JSON_DEPTH}; flatten it"
_CONTAINERS = (dict, list, tuple)
_SURROGATE = re.compile(r"[\ud800-\udfff]")
# The group matches the escapes that are to stay: of a backslash, or of a whole pair.
_ESCAPES = re.compile(rb"(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f][0-9a-f]{2}", re.IGNORECASE)

adapter_for: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)  # building one is slow


def parse_stored(stored: bytes) -> Any:
    """Raises ValueError unless it is JSON. Half a surrogate pair reads as U+FFFD.

    JavaScript writes one wherever a script has cut a text within an emoji.
    """
    try:
        return from_json(stored, allow_inf_nan=False)
    except ValueError:
        return from_json(_ESCAPES.sub(lambda found: found[1] or rb"\ufffd", stored), allow_inf_nan=False)


def check_json[T](value: T, field: str) -> T:
    """Goes level by level, so that a value with too many parts is refused before they are looked at."""
    if isinstance(value, str) and value.isascii():
        return value
    level: list[Any] = [value]
    depth, room = 1, limits.JSON_VALUES
    while level:
        below: list[Any] = []
        for part in level:
            if isinstance(part, str):
                if not part.isascii() and _SURROGATE.search(part):
                    raise InvalidArgument("holds a lone surrogate, which is not Unicode; remove it", field)
            elif isinstance(part, int):
                if part.bit_length() > limits.INTEGER_BITS:
                    raise TooLarge(f"holds an integer of over {limits.INTEGER_BITS} bits; use text", field)
            elif isinstance(part, _CONTAINERS):
                if depth > limits.JSON_DEPTH:
                    raise TooLarge(TOO_DEEP, field)
                if (room := room - len(part)) < 0:
                    raise TooLarge(f"holds over {limits.JSON_VALUES:,} values; split it", field)
                below += _names_and_values(part, field) if isinstance(part, dict) else part
            elif isinstance(part, float):
                if not math.isfinite(part):
                    raise InvalidArgument("holds NaN or Infinity, which JSON lacks; use null or text", field)
            elif part is not None:
                raise InvalidArgument(f"holds a {type(part).__name__}, which is not a JSON value", field)
        level, depth = below, depth + 1
    return value


def _names_and_values(members: dict[Any, Any], field: str) -> list[Any]:
    for name in members:
        if not isinstance(name, str):
            raise InvalidArgument(f"object keys must be text, not {type(name).__name__}", field)
    return [*members, *members.values()]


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
    if type(position) is not int or not 0 <= position < limits.POSITIONS:
        raise InvalidArgument(f"{quoted(position)} is not a position: a whole number, 0 or more", field=field)
    return position


def check_wait(wait_s: float) -> float:
    if not isinstance(wait_s, int | float) or not wait_s >= 0:
        raise InvalidArgument("must be 0 or more seconds", field="wait_s")
    return wait_s


def check_choice[T](value: T, choices: Any, field: str) -> T:
    """`choices` is a Literal."""
    if value not in choices.__args__:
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
    if isinstance(value, _CONTAINERS):
        return [_in_key_order(item) if isinstance(item, _CONTAINERS) else item for item in value]
    return value


def _checked[T](value: T, info: ValidationInfo) -> T:
    return check_json(value, info.field_name or "value")


Json = Annotated[Any, AfterValidator(_checked)]
JsonObject = Annotated[dict[str, Any], AfterValidator(_checked)]


_known_segment = lru_cache(maxsize=4096)(ids.segment)


def _checked_segment(value: str, info: ValidationInfo) -> str:
    return _known_segment(value, info.field_name or "id")


Segment = Annotated[str, AfterValidator(_checked_segment)]
Label = Annotated[
    str, StringConstraints(min_length=1, max_length=limits.LABEL_CHARACTERS, pattern=r"^[^\x00-\x1f\x7f]+$")
]


def without_middle(text: str, characters: int) -> str:
    """The start and the end of a text that is longer than this."""
    half = characters // 2
    return text if len(text) <= characters else f"{text[:half]} […] {text[-half:]}"
