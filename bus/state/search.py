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
    if kind is None and source is None and tag is None and not words and caller.project is None:
        return None

    def matches(event: TimelineEvent) -> bool:
        if not caller.sees(event.get("project")) or (kind is not None and event["kind"] != kind):
            return False
        if source is not None and str(event["source"]).removeprefix("agent:") != source.removeprefix(
            "agent:"
        ):
            return False
        if tag is not None and not (isinstance(event.get("tags"), list) and tag in event["tags"]):
            return False
        text = "\n".join(_texts(event)).casefold() if words else ""
        return all(word in text for word in words)

    return matches


def _texts(value: Any) -> Iterator[str]:
    """Every value in an event, but not its time or the names of its fields."""
    if isinstance(value, dict):
        for name, member in value.items():
            if name not in ("ts", "speaker_type", "project") and not (
                name == "correlationId" and posts.generated_position(str(member))
            ):
                yield from _texts(member)
    elif isinstance(value, list):
        for member in value:
            yield from _texts(member)
    elif value is not None:
        yield str(value)
