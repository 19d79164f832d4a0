"""What recalls, imports and counts return. Importing it does not load numpy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from acmi_bus.schemas.memory import Memory, RecalledMemory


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
    outdated: list[str]  # ids that matched too, and are left out because a newer memory seems to correct them


class ImportReport(TypedDict):
    memories: int
    edges: int
    memories_skipped: int  # already here, or deleted here since an earlier import
    edges_skipped: int
    notes: list[str]


class MemoryStats(TypedDict):
    memories: int
    edges: int
    embedded: int
    embeddingModel: str | None
    weights: dict[str, float]
