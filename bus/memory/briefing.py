"""Memories by what they belong to: an agent, a work item or a correlation id. No index is needed."""

from collections.abc import Awaitable, Callable, Sequence
from itertools import chain

from acmi_bus.bus.coordination.work.briefs import BriefRule
from acmi_bus.bus.core import Capability
from acmi_bus.bus.memory import keys, records
from acmi_bus.bus.redis import Read, each, reads, together
from acmi_bus.schemas import ids
from acmi_bus.schemas.coordination import CitingMemory
from acmi_bus.schemas.memory import Memory
from acmi_bus.schemas.paging import Page, encode_cursor, offset_and_limit

_BRIEFED = 8
_BRIEFED_TOKENS = 1_500
_CONSIDERED = 24
_DUTIES = 20


def _most_active(topic: str, start: int, count: int) -> Read[list[str]]:
    return reads.names("ZRANGE", keys.topic(topic), start, start + count - 1, "REV")


def _prominence(memory: Memory) -> tuple[float, float]:
    return memory["activation"] * (1 + memory["confidence"]), memory["createdAt"]


class Citations(Capability, BriefRule):
    async def citing(self, work_ids: Sequence[str]) -> list[CitingMemory]:
        cited = await self._get(
            each(_most_active(f"work:{name}", 0, _BRIEFED) for name in work_ids), fresh=False
        )
        found = await self._get(
            records.read_all(list(dict.fromkeys(chain(*cited)))[:_CONSIDERED]), fresh=False
        )
        seen = [
            record
            for record in records.visible(found, self._engine.views.now_ms())
            if self._caller.sees(record.get("project"))
        ]
        return [{"id": record["id"], "content": record["content"]} for record in seen[:_BRIEFED]]


class Topics(Capability):
    async def brief(self, agent: str, duties: Callable[[], Awaitable[list[str]]]) -> list[Memory]:
        """First what anyone has learned about the agent's work and handoffs, then its own most active."""
        subscriptions = reads.names("HKEYS", ids.slot_key(f"agent:{agent}", "active_context")).or_else(())
        stored, authored = reads.test("EXISTS", keys.RECORDS), _most_active(f"agent:{agent}", 0, _CONSIDERED)
        any_stored, own, followed = await self._get(together(stored, authored, subscriptions))
        if not any_stored:
            return []
        named = dict.fromkeys([*await duties(), *sorted(followed)])
        topics = [name for name in named if name.startswith(("work:", "correlation:"))][:_DUTIES]
        share = max(2, _CONSIDERED // max(1, len(topics)))
        by_topic = await self._get(each(_most_active(name, 0, share) for name in topics))
        about_duties = set[str]().union(*by_topic)
        found = await self._fetch(list(dict.fromkeys([*sorted(about_duties), *own])))
        found.sort(key=lambda memory: (memory["id"] in about_duties, *_prominence(memory)), reverse=True)
        briefed, room = list[Memory](), _BRIEFED_TOKENS
        for memory in found:
            if len(briefed) < _BRIEFED and memory["tokenEstimate"] <= room:
                briefed.append(memory)
                room -= memory["tokenEstimate"]
        return briefed

    async def citing(self, source: str, limit: int, cursor: str | None) -> Page[Memory]:
        start, limit = offset_and_limit(cursor, limit)
        name = source if ids.label(source, "source").startswith("work:") else f"correlation:{source}"
        members = await self._get(_most_active(name, start, limit + 1))
        rows = await self._fetch(members[:limit])
        following = encode_cursor(start + limit) if len(members) > limit else None
        return Page(rows, following, lambda count: encode_cursor(start + count))

    async def _fetch(self, memory_ids: Sequence[str]) -> list[Memory]:
        if not memory_ids:
            return []
        snapshot = await self._read(records.read_all(memory_ids))
        found = records.visible(snapshot.value, snapshot.now_ms)
        return [
            records.as_memory(record, snapshot.now_ms)
            for record in found
            if self._caller.sees(record.get("project"))
        ]
