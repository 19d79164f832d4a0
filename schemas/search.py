"""What a search finds."""

from typing import Literal, NotRequired, TypedDict

from acmi_bus.schemas.coordination import BoardRow, ClaimRow
from acmi_bus.schemas.memory import Memory
from acmi_bus.schemas.views import TimelineEvent

HitType = Literal["agent", "work", "thread", "claim", "memory", "post"]


class Hit(TypedDict):
    """One thing that holds every word. The field that `type` names has the thing itself, where there is one.

    `id` is a claim's resource, a post's position, and otherwise the thing's own id.
    """

    type: HitType
    id: str
    excerpt: str  # one line, from around the first word
    exact: bool  # the query is its id, or a post's correlation id
    project: NotRequired[str]
    entity: NotRequired[str]  # that it is, or that a post is on
    position: NotRequired[int]  # of a post or a memory
    post: NotRequired[TimelineEvent]
    work: NotRequired[BoardRow]
    claim: NotRequired[ClaimRow]
    memory: NotRequired[Memory]
