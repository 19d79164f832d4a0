"""Names of entities, agents and ACMI keys, and what makes one valid."""

import re
import unicodedata
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from acmi_bus.schemas import limits
from acmi_bus.schemas.errors import InvalidArgument, quoted

COORDINATION_THREAD = "thread:agent-coordination"

BUS_SOURCE = "system:acmi-bus"  # of what the bus itself posts
PERSON = "user:"  # before the name of a person
ALL_PROJECTS = "*"
# Mail to one of these waits for its first window, even on a bus where none has opened yet.
HOSTS = (
    "claude-code",
    "claude-desktop",
    "codex",
    "cursor",
    "gemini",
    "copilot",
    "vscode",
    "opencode",
    "cline",
    "windsurf",
)

DOCUMENT_SLOTS = ("profile", "signals", "rollup:latest", "rollup:auto")
LISTED_SLOTS = ("profile", "signals", "timeline")  # any of them puts an entity in its namespace's list
SLOTS = (*DOCUMENT_SLOTS, "timeline", "spawns", "sessions", "active_context")
DOCTOR_TENANT = "acmi-bus-doctor"  # holds only the test mail of `doctor`, so backups pass over it

_USUAL_NAMESPACES = ("agent", "thread", "user", "work", "registry")
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_SLOT_KEY = re.compile(rf"acmi:([^:]+:.+):({'|'.join(SLOTS)})")
_TENANT = re.compile(r"[A-Za-z0-9_.-]{1,64}")
# Not part of an address (al@bob.com) or a package (@scope/name); trailing punctuation is left out.
_MENTION = re.compile(
    r"(?<![A-Za-z0-9_+@/])(?<![A-Za-z0-9]-)@(?:agent:)?((?:user:)?\w(?:[\w.-]{0,198}\w)?)(?![.-]*\w|/\w|@)"
)
# Scripts that are written without spaces: Thai, kana, Han, Hangul. It is slow to compile, so `re` does that
# on first use.
_UNSPACED = r"[\u0e00-\u0e7f\u3040-\u9fff\uac00-\ud7af]"
_UNSPACED_END = rf"(@[A-Za-z0-9_.:-]*[A-Za-z0-9])(?:/(?=@)|(?={_UNSPACED}))"  # a name ends there, and at `/@`


def label(value: str, field: str, longest: int = limits.LABEL_CHARACTERS) -> str:
    """One short line of text."""
    if not isinstance(value, str) or not value.strip():
        raise InvalidArgument("must be text, and not empty", field=field)
    if len(value) > longest:
        raise InvalidArgument(f"is {len(value)} characters long; the limit is {longest}", field=field)
    if _UNPRINTABLE.search(value):
        raise InvalidArgument(
            f"remove the control character or lone surrogate in {quoted(value)}", field=field
        )
    return value


def segment(value: str, field: str) -> str:
    """One part of a key: a namespace, an id or an agent's name."""
    label(value, field, limits.SEGMENT_CHARACTERS)
    if value in ("undefined", "null"):
        raise InvalidArgument(f"{value!r} looks like an unset variable; pass a real name", field=field)
    if ":" in value:
        raise InvalidArgument(f"{quoted(value)} holds a colon; pass the bare name", field=field)
    return value


@lru_cache(maxsize=4096)
def entity(value: str, field: str = "entity") -> str:
    """`namespace:id`, with or without `acmi:` in front."""
    label(value, field, limits.KEY_CHARACTERS)
    name = value.removeprefix("acmi:") if value.count(":") > 1 else value
    namespace, colon, entity_id = name.partition(":")
    if not colon:
        raise InvalidArgument(f"write {quoted(value)} as namespace:id, such as thread:releases", field=field)
    return f"{segment(namespace, field)}:{segment(entity_id, field)}"


def agent(value: str, field: str = "agent") -> str:
    return segment(value.removeprefix("agent:") if isinstance(value, str) else value, field)


def person(value: str, field: str = "person") -> str:
    """`user:<name>`, from that or the bare name. Letter case does not matter."""
    return PERSON + segment(label(value, field).lower().removeprefix(PERSON), field)


def is_person(name: str) -> bool:
    return name.startswith(PERSON)


def member(value: str, field: str = "agent") -> str:
    """Whoever can have an inbox: an agent, or `user:<name>`."""
    return person(value, field) if is_person(str(value).lower()) else agent(value, field)


def member_of(source: str) -> str | None:
    """The agent or person behind an event's source."""
    return source.lower() if is_person(source) else agent_of(source)


def speaker_of(post: Mapping[str, Any]) -> str:
    """A post's source as it is shown, so that what was only reported is not taken for a person's word."""
    return f"{post['source']}{' (unverified)' if post.get('unverified') else ''}"


def entity_of_member(name: str) -> str:
    return name if is_person(name) else f"agent:{name}"


@lru_cache(maxsize=4096)
def agent_of(source: str) -> str | None:
    """The agent behind an event's source; none for `user:ada` or `cron:nightly`."""
    name = source.removeprefix("agent:")
    return name if name and ":" not in name else None


def actor_type(name: str) -> str | None:
    return "agent" if name.startswith("agent:") else "human" if name.startswith("user:") else None


def tenant(value: str, field: str = "ACMI_TENANT_ID") -> str:
    if not _TENANT.fullmatch(value) or value in ("acmi", "acmi-bus"):
        raise InvalidArgument("use 1 to 64 of A-Z a-z 0-9 _ . - but not 'acmi' or 'acmi-bus'", field=field)
    return value


def project(value: str, field: str = "project") -> str | None:
    """As projects are compared; None for `*`."""
    return project_in(label(value, field))


def project_in(value: object) -> str | None:
    """The project that a stored field names, if it names one."""
    is_name = (
        isinstance(value, str) and len(value) <= limits.LABEL_CHARACTERS and not _UNPRINTABLE.search(value)
    )
    name = unicodedata.normalize("NFC", str(value).strip().lower()) if is_name else ""
    return name if name not in ("", ALL_PROJECTS) else None


def acmi_key(value: str, field: str = "key") -> str:
    if not label(value, field, limits.KEY_CHARACTERS).startswith("acmi:") or value == "acmi:":
        raise InvalidArgument("must start with 'acmi:', such as acmi:agent:coder:profile", field=field)
    return value


def slot_key(entity_name: str, slot: str) -> str:
    return f"acmi:{entity_name}:{slot}"


def is_list_key(key: str) -> bool:
    return key.count(":") == 2 and key.endswith(":list")


def list_key(namespace: str) -> str:
    return f"acmi:{namespace}:list"


@lru_cache(maxsize=4096)
def split_key(key: str) -> tuple[str, str] | tuple[None, None]:
    """A key's entity and slot. The id of a key that others wrote may hold colons."""
    match = _SLOT_KEY.fullmatch(key)
    return (match[1], match[2]) if match else (None, None)


def siblings_of(key: str) -> list[str]:
    """The other keys that keep a key's entity in its namespace's list, if this one does."""
    name, slot = split_key(key)
    if name is None or slot not in LISTED_SLOTS:
        return []
    return [slot_key(name, other) for other in LISTED_SLOTS if other != slot]


def entity_of(key: str) -> str:
    """The entity of a key that is known to have one."""
    entity_name, _ = split_key(key)
    if entity_name is None:
        raise InvalidArgument(f"{quoted(key)} belongs to no entity", field="key")
    return entity_name


def timeline_key(value: str, field: str = "entities") -> str:
    """From `thread:x`, `acmi:thread:x` or the full key. Scripts nest entities, as `workspace:w:issue:i`."""
    label(value, field, limits.KEY_CHARACTERS)
    key = value if value.startswith("acmi:") else f"acmi:{value}"
    _, slot = split_key(key)
    if slot == "timeline":
        return key
    if key.count(":") <= 2:
        return slot_key(entity(value, field), "timeline")
    if slot not in (None, "spawns"):
        raise InvalidArgument(
            f"{quoted(value)} holds no events; name its entity, or get it by key", field=field
        )
    for part in key.split(":"):
        segment(part, field)
    return label(f"{key}:timeline", field, limits.KEY_CHARACTERS)


def event_keys(value: str, field: str = "entities") -> list[str]:
    """Where a name's events may be: its timeline, and the key itself if that could be a queue.

    Scripts keep events in sorted sets such as `acmi:user:ada:hitl-queue` and `acmi:bus:events`.
    """
    timeline = timeline_key(value, field)
    own = timeline.removesuffix(":timeline")
    if split_key(own)[1] == "spawns":
        return [own]
    is_entity = own.count(":") == 2 and (own != value or own.split(":")[1] in _USUAL_NAMESPACES)
    return [timeline] if is_entity or own not in (value, f"acmi:{value}") else [timeline, own]


def thread(value: str, field: str = "thread") -> str:
    """An entity to subscribe to; a bare name means a thread."""
    if ":" not in label(value, field, limits.KEY_CHARACTERS):
        return f"thread:{segment(value, field)}"
    name = entity_of(timeline_key(value, field))
    for part in name.split(":"):
        segment(part, field)
    return name


def readings(mention: str) -> list[str]:
    """The names it may mean, likeliest first. In a script with no spaces, it runs on into the sentence."""
    ends = range(min(len(mention), 17) - 1, 1, -1) if re.search(_UNSPACED, mention) else ()
    return list(dict.fromkeys([mention, mention.lower(), *(mention[:end].lower() for end in ends)]))


def mentions(summary: str) -> list[str]:
    if "@" not in (summary := summary.replace("＠", "@")):
        return []
    found = _MENTION.findall(re.sub(_UNSPACED_END, r"\1 ", summary))
    return list(dict.fromkeys(name.lower() if is_person(name) else name for name in found))
