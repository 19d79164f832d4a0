"""What recalls, imports and counts return. Importing it does not load numpy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict

from acmi_bus.schemas.memory import Memory, RecalledMemory


class Pick(NamedTuple):
    """A memory that a recall has chosen, and what its reply adds to the record."""

    memory_id: str
    tokens: int
    fields: dict[str, Any]


@dataclass(slots=True)
class Recollection:
    items: list[RecalledMemory]
    metadata: dict[str, Any]

    def metadata_for(self, items: Sequence[RecalledMemory]) -> dict[str, Any]:
        """The metadata of a reply that holds just these of the items."""
        used, budget = sum(item["tokenEstimate"] for item in items), self.metadata["budgetRequested"]
        counted = {"budgetUsed": used, "remainingBudget": None if budget is None else budget - used}
        if "selectionCount" in self.metadata:
            return self.metadata | counted | {"selectionCount": len(items)}
        return self.metadata | counted | {"neighborCount": sum("distance" in item for item in items)}


@dataclass(slots=True)
class Reminders:
    items: list[Memory]
    passed_over: list[str]  # ids that matched too, but repeat another memory or seem outdated by one


class ImportReport(TypedDict):
    memories: int
    edges: int
    memories_skipped: int  # already here, or deleted here since an earlier import
    edges_skipped: int
    notes: list[str]


class MarkdownReport(TypedDict):
    files: int
    added: int
    changed: int  # each replaced the memory of its point's earlier wording
    removed: int  # retired, since their point or their file is gone
    unchanged: int
    skipped: int  # still in their file, but deleted or replaced here since an earlier import
    masked: int


class MemoryStats(TypedDict):
    memories: int
    edges: int
    embedded: int
    embeddingModel: str | None
    weights: dict[str, float]
