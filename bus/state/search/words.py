"""What it means to hold a word: it is part of some value, whatever the case of its letters."""

import re
import unicodedata
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from pydantic_core import to_json

from acmi_bus.bus.core import Entry
from acmi_bus.bus.core.caller import Caller
from acmi_bus.bus.legacy import foreign
from acmi_bus.bus.legacy.adoption import adopted_bytes
from acmi_bus.bus.state import posts
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.errors import TooLarge
from acmi_bus.schemas.events import ProfileWritten, SignalsWritten, ValueAdopted
from acmi_bus.schemas.memory import MemoryImported, MemoryStored
from acmi_bus.schemas.views import TimelineEvent

MEMORY_EVENTS = (MemoryStored.event_type, MemoryImported.event_type)

_OURS = ("ts", "speaker_type", "correlationId")  # the bus fills these in, and a search does not see them
_LETTERS = re.compile(r"\w+")  # JSON may escape what lies between them
_PART_OF_NUMBER = re.compile(r"[-+.0-9e]+|-?i?n?f?")  # JSON may spell a number otherwise than `str` does
_EXCERPT_CHARACTERS, _EXCERPT_LEAD = 200, 60


def folded(text: str) -> str:
    """As text is compared. An accent may be a character of its own, as in file names from macOS."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", text.casefold())


def words_of(query: str) -> list[str]:
    words = list(dict.fromkeys(folded(query[: limits.QUERY_CHARACTERS]).split()))
    if len(query) > limits.QUERY_CHARACTERS or len(words) > limits.QUERY_WORDS:
        raise TooLarge(
            f"takes at most {limits.QUERY_WORDS} words and {limits.QUERY_CHARACTERS:,} characters; "
            "keep the rarest",
            field="query",
        )
    return words


def holds(text: str, words: Sequence[str]) -> bool:
    compared = folded(text)
    return all(word in compared for word in words)


def sieve(words: Sequence[str]) -> Callable[[bytes], bool]:
    """A quick test of an event's JSON, which is false only if the event's text lacks one of the words."""
    pieces = [
        piece
        for word in words
        if not (_PART_OF_NUMBER.fullmatch(word) or posts.generated_position(word))
        for piece in _LETTERS.findall(word)
    ]

    def may_hold(stored: bytes) -> bool:
        text = folded(stored.decode(errors="backslashreplace"))
        # An escape can hide a letter, and what another program wrote may be kept in base64.
        return all(map(text.__contains__, pieces)) or "\\u" in text or '.adopted"' in text

    return may_hold


def text_of(value: Any) -> str:
    """Every value in some JSON, a line each, but not its times or the names of its fields."""
    texts, values = [], [value]
    for one in values:  # it grows; recursion would pass each text up through every level
        if isinstance(one, str):
            texts.append(one)
        elif isinstance(one, dict):
            values += [
                member for name, member in one.items() if name not in _OURS or not _is_ours(name, member)
            ]
        elif isinstance(one, list):
            values += one
        elif one is not None:
            texts.append(str(one))
    return "\n".join(texts)


def _is_ours(name: str, value: Any) -> bool:
    return name != "correlationId" or bool(posts.generated_position(str(value)))


def text_in(entry: Entry) -> str:
    """All that a search can find an entry by, or the entity that it is about."""
    if post := posts.post_in(entry):
        return _text_of_post(post)
    if entry.type in MEMORY_EVENTS:
        return text_of([entry.data.get(name) for name in ("content", "key", "context")])
    entity, _ = ids.split_key(str(entry.data.get("key")))
    if entry.type in (ProfileWritten.event_type, SignalsWritten.event_type):
        return text_of([entity, entry.data.get("value")])
    if entry.type == ValueAdopted.event_type:
        return text_of([entity, foreign.json_or_text(adopted_bytes(entry))])
    return ""


def project_word(project: object) -> str:
    """What the index files a project's posts and memories under, or those of none. No search matches it."""
    return f"\0{zlib.crc32((ids.project_in(project) or '').encode()) % 4096:03x}"


def indexed_text(entry: Entry) -> str:
    if post := posts.post_in(entry):
        return f"{_text_of_post(post)}\n{project_word(post.event.get('project'))}"
    is_memory = entry.type in MEMORY_EVENTS
    return f"{text_in(entry)}\n{project_word(entry.data.get('project')) if is_memory else ''}"


def _text_of_post(post: posts.StoredPost) -> str:
    return f"{post.entity}\n{text_of(post.event)}"


def excerpt(texts: Sequence[str], words: Sequence[str]) -> str:
    """One line from the first text that has any of the words, or else from the first of all."""
    text = next((text for text in texts if any(holds(text, [word]) for word in words)), texts[0])
    text = " ".join(text.split())
    compared = folded(text)
    found = min((at for word in words if (at := compared.find(word)) >= 0), default=0)
    # Folding can lengthen a text, as it does with ß.
    found -= len(folded(text[:found])) - len(text[:found])
    start = max(min(found - _EXCERPT_LEAD, len(text) - _EXCERPT_CHARACTERS), 0)
    end = start + _EXCERPT_CHARACTERS
    return "…" * (start > 0) + text[start:end] + "…" * (end < len(text))


def post_filter(
    caller: Caller, kind: str | None, source: str | None, tag: str | None, words: Sequence[str]
) -> Callable[[TimelineEvent], bool] | None:
    """None if every post passes."""
    speaker = source and source.removeprefix("agent:")
    if kind is None and source is None and tag is None and not words and caller.project is None:
        return None
    may_hold = sieve(words)

    def matches(event: TimelineEvent) -> bool:
        if not caller.sees(event.get("project")) or (kind is not None and event["kind"] != kind):
            return False
        if source is not None and str(event["source"]).removeprefix("agent:") != speaker:
            return False
        if tag is not None and not (isinstance(event.get("tags"), list) and tag in event["tags"]):
            return False
        return not words or (may_hold(to_json(event)) and holds(text_of(event), words))

    return matches
