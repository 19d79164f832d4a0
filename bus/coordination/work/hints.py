"""What to tell whoever writes a field of a work item that the queue cannot use.

Such a field is stored as given, since other programs use these documents too.
"""

import re
from typing import Any

from acmi_bus.bus.coordination.work.items import facts_in
from acmi_bus.bus.coordination.work.statuses import meaning, rank
from acmi_bus.bus.core import Capability, Part
from acmi_bus.bus.state.directory import Directory
from acmi_bus.schemas.errors import InvalidArgument, quoted
from acmi_bus.schemas.times import moment_ms

_LIKE_DEPENDENCIES = re.compile(r"depends([ _-]?on)?|dependencies|deps|blocked[ _-]?by", re.IGNORECASE)


class Hints(Capability):
    _directory = Part(Directory)

    async def about(self, document: Any) -> list[str]:
        """Of a profile or of signals."""
        facts, found = facts_in(document), []
        if "status" in facts and meaning(facts["status"]) is None:
            found.append(
                f"the status {quoted(facts['status'])} is not one that the queue knows, so the item is "
                "not handed out and does not count as done; it knows open, in_progress, review, done, "
                "cancelled and failed"
            )
        if "priority" in facts and rank(facts["priority"]) is None:
            found.append(
                f"the priority {quoted(facts['priority'])} counts as 2; "
                "use 0 (first) to 4, P0 to P4, high or low"
            )
        try:
            moment_ms(facts.get("not_before", "0s"), "not_before", 0, forward=True)
        except InvalidArgument as error:
            found.append(f"the item does not wait, because {error}")
        if "owner" in facts:
            found += await self._about_owner(facts["owner"])
        return found + [
            f"the field {quoted(name)} makes the item wait for nothing; give dependencies as its dependsOn"
            for name, value in (document.items() if isinstance(document, dict) else ())
            if value and _LIKE_DEPENDENCIES.fullmatch(name)
        ]

    async def _about_owner(self, owner: str) -> list[str]:
        if owner == self._caller.agent or not await self._directory.unknown([owner]):
            return []
        bare = owner.lstrip("@")
        meant = (await self._directory.meant_by([bare], as_mentions=False)).get(bare)
        return [
            f"no agent called {quoted(owner)} has appeared yet, and no other is given the item"
            + (f"; did you mean {meant!r}?" if meant else "")
        ]
