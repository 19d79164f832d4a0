"""What whoever takes an item needs to know about it, so that it need not ask."""

import asyncio
import math
from collections.abc import Sequence
from typing import Any, cast

from acmi_bus.bus.coordination.claims import resources
from acmi_bus.bus.coordination.work.items import Item, document_keys, read_items
from acmi_bus.bus.core import Capability
from acmi_bus.bus.legacy import foreign, members
from acmi_bus.bus.legacy.adoption import visible_document
from acmi_bus.bus.redis import Read, each, reads, together
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.coordination import CitingMemory, DependencyResult, NextItem, Remark
from acmi_bus.schemas.values import without_middle

_DEPENDENCIES, _REMARKS = 20, 5
_REMARK_CHARACTERS = 2_000


class BriefRule:
    async def citing(self, work_ids: Sequence[str]) -> list[CitingMemory]:
        """What has been learned about these items."""
        raise NotImplementedError


def _remarks(work_id: str, count: int) -> Read[list[Remark]]:
    key = ids.slot_key(resources.WORK + work_id, "timeline")
    latest = reads.scored_page(
        key, math.inf, -math.inf, reverse=True, skip=0, count=count, max_bytes=limits.MIB
    )
    return latest.or_else(([], False)).then(
        lambda page: [_remark(members.event_in(*row)) for row in reversed(page[0])]
    )


def _remark(event: Any) -> Remark:
    shown = without_middle(str(event["summary"]), _REMARK_CHARACTERS)
    return {"source": ids.speaker_of(event), "kind": event["kind"], "summary": shown}


class Briefs(Capability):
    async def of(self, work_id: str, item: Item) -> NextItem:
        needed = item.depends_on[:_DEPENDENCIES]
        own = together(each(map(visible_document, document_keys(work_id))), _remarks(work_id, _REMARKS))
        outcomes = each(
            together(reads.string(document_keys(name)[1]).or_else(None), _remarks(name, 1)) for name in needed
        )
        ((documents, earlier), results, needed_items), memories = await asyncio.gather(
            self._get(together(own, outcomes, read_items(needed)), fresh=False),
            self._memories([work_id, *needed]),
        )
        profile, signals = [
            await foreign.value_of(self._engine.store, key, visible)
            for key, visible in zip(document_keys(work_id), documents, strict=True)
        ]
        optional = {
            "results": [
                _result(name, each, *found)
                for name, each, found in zip(needed, needed_items, results, strict=True)
            ],
            "failed_attempts": item.failures,
            "earlier": earlier,
            "memories": memories,
        }
        brief = {"work_id": work_id, "profile": profile, "signals": signals, "depends_on": item.depends_on}
        return cast(NextItem, brief | {name: value for name, value in optional.items() if value})

    async def _memories(self, work_ids: Sequence[str]) -> list[CitingMemory]:
        return [memory for rule in self._handle.rules(BriefRule) for memory in await rule.citing(work_ids)]


def _result(
    work_id: str, item: Item, stored_signals: bytes | None, remarks: list[Remark]
) -> DependencyResult:
    signals = foreign.json_or_text(stored_signals)
    result = signals.get("result") if isinstance(signals, dict) else None
    optional = {
        "title": item.facts.get("title"),
        "result": remarks[0]["summary"] if result is None and remarks else result,
    }
    return cast(
        DependencyResult,
        {"work_id": work_id} | {name: value for name, value in optional.items() if value is not None},
    )
