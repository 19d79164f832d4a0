"""A memory as its view stores it, and as callers see it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, Self, TypedDict
from urllib.parse import quote

from pydantic_core import from_json, to_json

from acmi_bus.bus.core import Entry
from acmi_bus.bus.memory import keys
from acmi_bus.bus.memory.index import activation
from acmi_bus.bus.memory.index.activation import INITIAL_ACTIVATION, Standing
from acmi_bus.bus.memory.spelling import plain_sentence
from acmi_bus.bus.redis import Read, reads
from acmi_bus.bus.state.search.words import folded
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.errors import Conflict, NotFound, quoted
from acmi_bus.schemas.memory import Edge, Memory, MemoryClass
from acmi_bus.schemas.values import digest

ANONYMOUS = "anonymous"
# No memory was stored after this position.
LAST_CHANGE = reads.scored(keys.CHANGES, -1, -1).then(lambda last: int(last[0].score) if last else 0)

_CITATIONS = {"correlation": ("correlationId", "correlation_id"), "work": ("workId", "work_id", "work")}
_CITED_AT_MOST = 16


class Record(TypedDict):
    id: str
    content: str
    memory_class: MemoryClass
    context: str | None
    confidence: float
    provenance: dict[str, Any]
    metadata: dict[str, Any]
    author: str
    created_ms: int
    position: int
    revision: int
    standing: Sequence[Any]  # a Standing
    signs: NotRequired[Sequence[Sequence[str]]]  # its statement's Signs, which the view adds
    project: NotRequired[str]
    masked: NotRequired[int]  # secrets that are hidden here, but are still in its events
    first_context: NotRequired[str | None]  # if its context was changed, since its run stays the same
    restated_ms: NotRequired[int]  # when it was last stored again
    helped_ms: NotRequired[int]  # when work for which it was recalled was last finished
    links: NotRequired[list[str]]  # the targets of its latest edges
    held_back: NotRequired[bool]  # its inhibition comes from a suppression, and not only from feedback
    retired: NotRequired[Sequence[str]]  # why, and by which memory
    supersedes: NotRequired[str]  # the memory that it last replaced


class Link(NamedTuple):
    source: str
    relationship: str
    target: str

    @classmethod
    def parse(cls, member: bytes) -> Self:
        return cls(*from_json(member))

    @property
    def member(self) -> str:
        return to_json(self).decode()

    def other_end(self, memory_id: str) -> str:
        return self.target if self.source == memory_id else self.source

    def edge(self, created_ms: int) -> Edge:
        return {
            "id": "::".join(self),
            "source": self.source,
            "type": self.relationship,
            "target": self.target,
            "createdAt": created_ms / 1000,
        }


def new_record(entry: Entry) -> Record:
    data = entry.data
    levels = data.get("activation", INITIAL_ACTIVATION), data.get("inhibition", 0.0)
    record: Record = {
        "id": keys.memory_id(data["key"]),
        "content": data["content"],
        "memory_class": data["memory_class"],
        "context": data.get("context"),
        "confidence": data["confidence"],
        "provenance": data.get("provenance") or {},
        "metadata": data.get("metadata") or {},
        "author": entry.author or ANONYMOUS,
        "created_ms": data.get("created_ms", entry.at),
        "position": entry.position,
        "revision": data.get("revision", 0),
        "standing": (*levels, data.get("at_ms", entry.at)),
    }
    if project := data.get("project"):
        record["project"] = project
    if data.get("inhibition"):
        record["held_back"] = True
    return record


def fingerprint(fields: Mapping[str, Any]) -> str:
    """Of a record, or of a store's fields. A store that has a current memory's reinforces that one."""
    free_form = [fields["provenance"] or None, fields["metadata"] or None]
    labels = [fields["memory_class"], folded(fields["context"] or ""), fields.get("project")]
    return digest([plain_sentence(fields["content"]), float(fields["confidence"]), *labels, *free_form])


def standing_at(record: Record, now_ms: int) -> Standing:
    return Standing(*record["standing"]).at(now_ms, record["memory_class"])


def shown_activation(standing: Standing) -> float:
    return round(standing.effective, 6)


def token_estimate(content: str) -> int:
    return max(1, -(-len(content) // 4))


def as_memory(record: Record, now_ms: int) -> Memory:
    standing = standing_at(record, now_ms)
    is_held_back = "held_back" in record and standing.inhibition >= activation.FAINT_INHIBITION
    memory: Memory = {
        "id": record["id"],
        "content": record["content"],
        "class": record["memory_class"],
        "context": record["context"],
        "confidence": record["confidence"],
        "provenance": record["provenance"],
        "metadata": record["metadata"],
        "activation": shown_activation(standing),
        "createdAt": record["created_ms"] / 1000,
        "suppressed": "retired" in record or is_held_back,
        "tokenEstimate": token_estimate(record["content"]),
        "revision": record["revision"],
        "author": record["author"],
    }
    if "supersedes" in record:
        memory["provenance"] = {"supersedes": record["supersedes"]} | record["provenance"]
    if "project" in record:
        memory["project"] = record["project"]
    if "masked" in record:
        memory["masked"] = record["masked"]
    if "retired" in record:
        reason, successor = record["retired"]
        if reason == "superseded":
            memory["supersededBy"] = successor
        elif reason == "withdrawn":
            memory["withdrawn"] = True
        else:
            memory["consolidatedInto"] = successor
    return memory


def visible(found: Sequence[Record | None], now_ms: int) -> list[Record]:
    """Those that exist, and are neither retired nor hidden by their inhibition."""
    current = [record for record in found if record and "retired" not in record]
    return [each for each in current if standing_at(each, now_ms).inhibition <= activation.HIDING_INHIBITION]


def topics(record: Record) -> set[str]:
    """Its author, what its provenance cites, and its context if that names an agent or a work item."""
    found = {f"agent:{record['author']}"}
    if record["memory_class"] == "procedural":
        found.add(conventions_of(record.get("project")))
    if record["context"] and record["context"].startswith(("agent:", "work:")):
        found.add(record["context"])
    if record["provenance"]:
        for kind, spellings in _CITATIONS.items():
            cited = [name for field in spellings for name in _names(record["provenance"].get(field))]
            found.update(f"{kind}:{name.removeprefix('work:') if kind == 'work' else name}" for name in cited)
    return found


def imported_from(memory: Mapping[str, Any]) -> str | None:
    """The Markdown file that a record or a memory follows."""
    source = memory["provenance"].get("source")
    is_imported = memory["provenance"].get("imported") is True and memory["id"].startswith("md-")
    return source if is_imported and isinstance(source, str) else None


def source_row(project: str | None, source: str) -> str:
    return f"{project or ''}\t{quote(source)}"


def conventions_of(project: str | None) -> str:
    return f"conventions:{project or ''}"


def responds_to(record: Record | None) -> list[str]:
    return _names(record["provenance"].get("responds_to")) if record else []


def _names(value: Any) -> list[str]:
    listed = value[:_CITED_AT_MOST] if isinstance(value, list) else [value]
    return [name for name in listed if isinstance(name, str) and 0 < len(name) <= limits.LABEL_CHARACTERS]


def checked_id(memory_id: str, field: str = "memory_id") -> str:
    return ids.label(memory_id, field, limits.KEY_CHARACTERS)


def checked_context(context: str | None) -> str | None:
    """An empty context is none."""
    return None if context is None or context == "" else ids.label(context, "context")


def read_all(memory_ids: Sequence[str]) -> Read[list[Record | None]]:
    return reads.fields(keys.RECORDS, memory_ids, from_json)


def exists(memory_id: str) -> Read[bool]:
    return reads.test("HEXISTS", keys.RECORDS, memory_id)


def existing(memory_id: str, field: str = "memory_id") -> Read[Record]:
    """A read that raises NotFound if there is no such memory."""

    def present(record: Record | None) -> Record:
        if record is None:
            raise unknown(memory_id, field)
        return record

    return reads.json_field(keys.RECORDS, checked_id(memory_id, field)).then(present)


def unknown(memory_id: str, field: str) -> NotFound:
    return NotFound(f"no memory has the id {quoted(memory_id)}; a recall shows the ids", field=field)


def at_revision(record: Record, expected: int | None) -> Record:
    if expected is not None and expected != record["revision"]:
        raise Conflict(
            f"the memory is at {record['revision']}, not {expected}; read it again", field="expected_revision"
        )
    return record
