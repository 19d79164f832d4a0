"""Which of a timeline's events a search wants."""

from collections.abc import Callable, Iterator
from typing import Any

from acmi_bus.bus.core.caller import Caller
from acmi_bus.bus.state import posts
from acmi_bus.schemas import limits
from acmi_bus.schemas.errors import TooLarge
from acmi_bus.schemas.views import TimelineEvent


def _words(query: str) -> list[str]:
    words = list(dict.fromkeys(query[: limits.QUERY_CHARACTERS].casefold().split()))
    if len(query) > limits.QUERY_CHARACTERS or len(words) > limits.QUERY_WORDS:
        raise TooLarge(
            f"takes at most {limits.QUERY_WORDS} words and {limits.QUERY_CHARACTERS:,} characters; "
            "keep the rarest",
            field="query",
        )
    return words


def post_filter(
    caller: Caller, kind: str | None, source: str | None, tag: str | None, query: str | None
) -> Callable[[TimelineEvent], bool] | None:
    words = _words(query) if query else []
    speaker = source and source.removeprefix("agent:")
    if kind is None and source is None and tag is None and not words and caller.project is None:
        return None

    def matches(event: TimelineEvent) -> bool:
        if not caller.sees(event.get("project")) or (kind is not None and event["kind"] != kind):
            return False
        if source is not None and str(event["source"]).removeprefix("agent:") != speaker:
            return False
        if tag is not None and not (isinstance(event.get("tags"), list) and tag in event["tags"]):
            return False
        text = "\n".join(_texts(event)).casefold() if words else ""
        return all(word in text for word in words)

    return matches


def _texts(event: TimelineEvent) -> Iterator[str]:
    """Every value in an event, in no order, but not its time or the names of its fields."""
    values: list[Any] = [event]
    for value in values:  # it grows; recursion would pass each text up through every level
        if isinstance(value, dict):
            values += [member for name, member in value.items() if not _is_ours(name, member)]
        elif isinstance(value, list):
            values += value
        elif value is not None:
            yield str(value)


def _is_ours(name: str, value: Any) -> bool:
    is_generated_id = name == "correlationId" and posts.generated_position(str(value))
    return bool(is_generated_id) or name in ("ts", "speaker_type")
