"""The kinds of rule that a higher layer can put on documents and posts."""

from collections.abc import Mapping, Sequence

from acmi_bus.bus.core import Change, Condition
from acmi_bus.schemas.coordination import PostNotes
from acmi_bus.schemas.events import DocumentWritten, TimelineAppended
from acmi_bus.schemas.views import TimelineEvent


class DocumentRule:
    """Asked within a write's decision. It may refuse the write, by raising."""

    key_prefix: str

    async def on_write(self, write: DocumentWritten, fence: str | None) -> Change:
        """What must hold, and what else must be stored, with this write, to which it may add a `warning`."""
        raise NotImplementedError

    async def on_delete(self, key: str, fence: str | None) -> Sequence[Condition]:
        raise NotImplementedError


class PostRule:
    def applies_to(self, post: TimelineAppended, /) -> bool:
        raise NotImplementedError

    def decides(self, post: TimelineAppended, /) -> bool:
        """Whether `before` sets conditions, so that the rules must be asked within the write's decision."""
        return False

    async def before(self, post: TimelineAppended, /) -> Change[PostNotes]:
        """What else must be stored with the post, whose missing fields it may also fill in."""
        return Change([])

    async def after(self, stored: TimelineEvent) -> PostNotes:
        """What its writer should be told."""
        return {}


class LaneRule:
    async def positions(self, starts: Mapping[str, int], count: int, *, reverse: bool) -> list[int] | None:
        """Of the first `count` posts on each entity that the caller's project sees, from its start on.

        None if a timeline's order is not that of its positions.
        """
        raise NotImplementedError
