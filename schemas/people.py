"""What a person sees on looking back. Times are epoch milliseconds."""

from typing import NotRequired, TypedDict

from acmi_bus.schemas.coordination import BoardRow, RequestRow


class DigestRow(TypedDict):
    """Something that happened: a work item's new state, or a post of that `kind`. Long text is cut."""

    kind: str
    at: int
    position: int
    entity: str
    summary: str  # of a work item: its title
    by: NotRequired[str]
    question: NotRequired[str]  # of an answer: what it answers


class DigestCounts(TypedDict):
    """Totals, however few rows were asked for."""

    finished: int
    decided: int
    failed: int
    waiting: int
    unfinished: int


class ProjectDigest(TypedDict):
    """What happened is newest first. What waits and what is unfinished are as of now, whenever they began."""

    project: str | None
    counts: DigestCounts
    finished: list[DigestRow]  # work that is done or cancelled, and completed handoffs
    decided: list[DigestRow]  # decisions, and answers to questions
    failed: list[DigestRow]  # work that failed, and has not been tried again
    waiting: list[RequestRow]  # open questions, then open handoffs
    unfinished: list[BoardRow]


class Digest(TypedDict):
    """If there was too much to read, it is not `complete`, and `since` may be later than was asked."""

    since: int
    until: int
    complete: bool
    projects: list[ProjectDigest]  # by name, then what has no project
