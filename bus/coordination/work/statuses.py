"""The words that people use for a work item's status and priority."""

import re
from functools import lru_cache
from typing import Any

OPEN, STARTED, PAUSED, FAILED, DONE, CANCELLED = (
    "open",
    "in_progress",
    "paused",
    "failed",
    "done",
    "cancelled",
)
FINISHED = (DONE, CANCELLED)
PRIORITIES, DEFAULT_PRIORITY = range(5), 2

_STATUSES = {
    OPEN: "open todo pending new ready backlog queued notstarted unstarted reopened assigned retry",
    STARTED: "inprogress doing wip active started working running claimed ongoing",
    PAUSED: "paused onhold hold blocked waiting deferred draft review inreview needsreview readyforreview",
    FAILED: "failed failure error errored",
    DONE: "done completed complete closed finished resolved fixed merged shipped succeeded success",
    CANCELLED: "cancelled canceled wontfix wontdo abandoned dropped rejected duplicate obsolete",
}
_PRIORITY_WORDS = (
    "critical urgent highest blocker hotfix",
    "high",
    "medium normal default",
    "low",
    "lowest trivial someday backlog",
)
_MEANINGS = {word: meaning for meaning, words in _STATUSES.items() for word in words.split()}
_RANKS = {
    word: rank
    for rank, words in enumerate(_PRIORITY_WORDS)
    for word in (str(rank), f"p{rank}", *words.split())
}


@lru_cache(maxsize=256)
def meaning(status: str) -> str | None:
    """None for a status that the queue does not know, which keeps the item out of the queue."""
    return _MEANINGS.get(re.sub(r"[\W_]+", "", status.lower()))


def rank(priority: Any) -> int | None:
    return _RANKS.get(str(priority).strip().lower().removesuffix(".0"))
