"""Shows that a resource is free without waiting for the views to catch up.

A grant needs no fresh read, because its append is refused if the subject has moved since the mark that it
names. So it may rest on older views, together with what this process has itself just granted or released.
"""

import time
from collections.abc import Sequence
from typing import NamedTuple

from acmi_bus.bus.coordination.claims import resources
from acmi_bus.bus.coordination.claims.holdings import name_of, subjects_of
from acmi_bus.bus.coordination.claims.search import ClaimSearch
from acmi_bus.bus.core import Capability, Engine, Entry, Mark, Part

# The log forgets old subjects from time to time, and a guess from before then would only be refused.
_TRUSTED_S = 1.0
_GRANTS_AHEAD = 100


class KnownFree(NamedTuple):
    """A resource was free in the views at position `seen`, and still was at `mark`.

    In between, only this process's own `grants` (position, resource) can have moved its subject.
    """

    seen: int
    mark: Mark
    grants: tuple[tuple[int, str], ...] = ()
    subjects: Sequence[str] = ()  # what must not move after `mark`, if that is more than the rival claims


class _Recent:
    def __init__(self, engine: Engine) -> None:
        self.since_s = -_TRUSTED_S
        self.since = 0  # the position of a fresh read at that time
        self.granted: dict[str, KnownFree] = {}  # by subject
        self.released: dict[str, Mark] = {}  # by name

    @property
    def is_trusted(self) -> bool:
        return time.monotonic() - self.since_s < _TRUSTED_S


class FreeClaimCache(Capability):
    _search = Part(ClaimSearch)

    async def find(self, resource: str, project: str | None) -> KnownFree | None:
        """None unless it seems free; only a fresh read may refuse a claim."""
        recent = self._engine.shared(_Recent)
        if not recent.is_trusted:
            return None
        if mark := recent.released.pop(name_of(resource, project), None):
            return KnownFree(mark.position, mark)
        ours = recent.granted.get(subjects_of(resource, project)[-1])
        snapshot = await self._search.rivals(resource, project, fresh=False)
        seen = snapshot.mark.position
        if snapshot.value or seen < recent.since:
            return None
        if ours is None or seen >= ours.mark.position:
            return KnownFree(seen, snapshot.mark)
        ahead = tuple(grant for grant in ours.grants if grant[0] > seen)
        if seen < ours.seen or len(ahead) > _GRANTS_AHEAD or not resource.startswith(resources.PATH):
            return None
        if any(resources.overlap(resource, other) for _, other in ahead):
            return None
        return KnownFree(seen, ours.mark, ahead)

    def note_fresh_read(self, mark: Mark) -> KnownFree:
        recent = self._engine.shared(_Recent)
        if not recent.is_trusted and mark.position:
            recent.since_s, recent.since = time.monotonic(), mark.position
            recent.granted, recent.released = {}, {}
        return KnownFree(mark.position, mark)

    def note_grant(self, entry: Entry, basis: KnownFree) -> None:
        resource = entry.data["resource"]
        if (recent := self._engine.shared(_Recent)).is_trusted:
            grants = (*basis.grants, (entry.position, resource))
            subject = subjects_of(resource, entry.data.get("project"))[-1]
            recent.granted[subject] = KnownFree(basis.seen, entry.mark, grants)

    def note_release(self, entry: Entry) -> None:
        """Nothing overlapped the claim while it stood, so nothing does at the mark of its end."""
        if (recent := self._engine.shared(_Recent)).is_trusted:
            recent.released[name_of(entry.data["resource"], entry.data.get("project"))] = entry.mark
