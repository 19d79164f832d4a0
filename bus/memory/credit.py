"""When a work item gets done, the memories that were recalled for it gain a little."""

from collections.abc import Sequence

from acmi_bus.bus.coordination.claims import resources
from acmi_bus.bus.coordination.claims.holdings import read_holding
from acmi_bus.bus.coordination.work.items import KEY_PREFIX, facts_in, place_of, read_item
from acmi_bus.bus.coordination.work.statuses import DONE, meaning
from acmi_bus.bus.core import Capability, Change, Condition
from acmi_bus.bus.memory import records
from acmi_bus.bus.memory.index.activation import HOUR_MS
from acmi_bus.bus.memory.learning import Impressions
from acmi_bus.bus.redis import together
from acmi_bus.bus.state.rules import DocumentRule
from acmi_bus.schemas.events import DocumentWritten
from acmi_bus.schemas.memory import MemoriesHelped

_UNCLAIMED_MS = 2 * HOUR_MS


class Credit(Capability, DocumentRule):
    """Credits what the item's holder recalled under the claim, or else what its finisher lately did."""

    key_prefix = KEY_PREFIX

    async def on_delete(self, key: str, fence: str | None) -> Sequence[Condition]:
        return ()

    async def on_write(self, write: DocumentWritten, fence: str | None) -> Change:
        if not (place := place_of(write.key)) or meaning(facts_in(write.value).get("status", "")) != DONE:
            return Change([])
        snapshot = await self._read(together(read_holding(resources.WORK + place[0]), read_item(place[0])))
        claim, item = snapshot.value
        if not item.is_unfinished or not (agent := claim.holder if claim else self._caller.agent):
            return Change([])
        _, written_ms = item.activity.get("profile", (0, 0))
        since_ms = claim.acquired_at if claim else max(written_ms, snapshot.now_ms - _UNCLAIMED_MS)
        recalled = await self._engine.shared(Impressions).recalled(agent, since_ms)
        found = records.visible(
            await self._get(records.read_all(list(recalled)), fresh=False), snapshot.now_ms
        )
        # One recall earns one gain, however many items are then closed.
        helped = [record["id"] for record in found if record.get("helped_ms", 0) < recalled[record["id"]]]
        return Change([MemoriesHelped(memories=helped)] if helped else [])
