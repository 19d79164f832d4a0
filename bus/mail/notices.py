"""Posts by the bus itself. They hold ids and names, which outlive a deletion, but quote no content."""

from collections.abc import Iterable
from typing import Any

from acmi_bus.bus.core import Capability, Change, Entry, Handle
from acmi_bus.bus.core.caller import Caller
from acmi_bus.bus.core.change import Decision
from acmi_bus.schemas import ids
from acmi_bus.schemas.events import TimelineAppended

SOURCE = ids.BUS_SOURCE

_RECIPIENTS = 100


def notice(entity: str, to: Iterable[str | None], project: str | None = None, **post: Any) -> Change:
    key = ids.slot_key(entity, "timeline")
    recipients = list(dict.fromkeys(filter(None, to)))[:_RECIPIENTS]
    optional = {"to": recipients, "project": project}
    event: Any = {"source": SOURCE, **post} | {name: value for name, value in optional.items() if value}
    posted = TimelineAppended(
        key=key, event=event, recipients=recipients or None, choices=post.get("choices")
    )
    return Change([posted], adopt=[key])


class Notices(Capability):
    async def write(self, decide: Decision) -> list[Entry]:
        """At once, even during a batch, and with no agent as its author."""
        self._caller.check_writer()
        return (await Handle(self._engine, Caller()).writer.write_now(decide)).entries
