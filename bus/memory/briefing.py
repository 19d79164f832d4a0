"""Memories by what they belong to: an agent, a work item or a correlation id. No index is needed."""

from collections.abc import Awaitable, Callable, Sequence
from itertools import chain
from typing import cast

from pydantic_core import from_json

from acmi_bus.bus.coordination.work.briefs import BriefRule
from acmi_bus.bus.core import Capability
from acmi_bus.bus.core.caller import Caller
from acmi_bus.bus.memory import keys, records
from acmi_bus.bus.memory.records import Record
from acmi_bus.bus.redis import Read, each, reads, together
from acmi_bus.schemas import ids
from acmi_bus.schemas.coordination import CitingMemory
from acmi_bus.schemas.memory import Memory
from acmi_bus.schemas.paging import Page, encode_cursor, offset_and_limit

_BRIEFED, _CONVENTIONS = 8, 6
_BRIEFED_TOKENS = 1_500
_CONSIDERED = 24
_DUTIES = 20


def _most_active(topic: str, start: int, count: int) -> Read[list[str]]:
    return reads.names("ZRANGE", keys.topic(topic), start, start + count - 1, "REV")


def _seen(found: Sequence[Record | None], caller: Caller, now_ms: int) -> dict[str, Record]:
    return {each["id"]: each for each in records.visible(found, now_ms) if caller.sees(each.get("project"))}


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
        seen = list(_seen(found, self._caller, self._engine.views.now_ms()).values())
        return [{"id": record["id"], "content": record["content"]} for record in seen[:_BRIEFED]]


class Topics(Capability):
    async def brief(self, agent: str, duties: Callable[[], Awaitable[list[str]]]) -> list[Memory]:
        """What is known of the agent's work and handoffs, then its project's conventions, then its own."""
        subscriptions = reads.names("HKEYS", ids.slot_key(f"agent:{agent}", "active_context")).or_else(())
        stored, authored = reads.test("EXISTS", keys.RECORDS), _most_active(f"agent:{agent}", 0, _CONSIDERED)
        projects = dict.fromkeys([self._caller.project, None])
        procedural = each(_most_active(records.conventions_of(name), 0, _CONSIDERED) for name in projects)
        any_stored, own, followed, by_project = await self._get(
            together(stored, authored, subscriptions, procedural)
        )
        if not any_stored:
            return []
        from acmi_bus.bus.memory.rivals import newer_first  # and with it the tokenizer

        named = dict.fromkeys([*await duties(), *sorted(followed)])
        topics = [name for name in named if name.startswith(("work:", "correlation:"))][:_DUTIES]
        share = max(2, _CONSIDERED // max(1, len(topics)))
        conventions = set[str]().union(*by_project)
        unrelated = sorted({*conventions, *own})
        cited = each(
            reads.looked_up(_most_active(name, 0, share), keys.RECORDS, from_json) for name in topics
        )
        by_topic, others = await self._get(together(cited, records.read_all(unrelated)))
        stored_by_id: dict[str, Record | None] = dict(zip(unrelated, others, strict=True))
        about_duties = set[str]()
        for memory_ids, their_records in by_topic:
            about_duties.update(memory_ids)
            stored_by_id |= their_records
        now_ms = self._engine.views.now_ms()
        known = _seen([stored_by_id[memory_id] for memory_id in sorted(stored_by_id)], self._caller, now_ms)
        found = {memory_id: records.as_memory(record, now_ms) for memory_id, record in known.items()}
        # Of those stored together, as a file's points are, the first comes first.
        ranked = sorted(
            found, key=lambda one: (*_prominence(found[one]), -known[one]["position"]), reverse=True
        )
        # The project's own conventions come before those of all projects, and leave the agent some places.
        first = sorted(filter(conventions.__contains__, ranked), key=lambda one: "project" not in found[one])
        ranked.sort(
            key=lambda one: (one not in about_duties, one not in first[:_CONVENTIONS], one not in own)
        )
        briefed, room = list[Memory](), _BRIEFED_TOKENS
        considered = {one: known[one] for one in ranked[:_CONSIDERED]}
        for memory_id, mark in newer_first(list(considered), considered).items():
            memory = cast(Memory, {**found[memory_id], **mark})
            is_copy = any(other["content"] == memory["content"] for other in briefed)  # from two files, say
            if not is_copy and len(briefed) < _BRIEFED and memory["tokenEstimate"] <= room:
                briefed.append(memory)
                room -= memory["tokenEstimate"]
        return briefed

    async def citing(self, source: str, limit: int, cursor: str | None) -> Page[Memory]:
        start, limit = offset_and_limit(cursor, limit)
        name = source if ids.label(source, "source").startswith("work:") else f"correlation:{source}"
        members = await self._get(_most_active(name, start, limit + 1))
        now_ms = self._engine.views.now_ms()
        known = _seen(await self._get(records.read_all(members[:limit])), self._caller, now_ms)
        rows = [records.as_memory(record, now_ms) for record in known.values()]
        following = encode_cursor(start + limit) if len(members) > limit else None
        # Rows that the caller does not see have places in the topic too.
        return Page(
            rows, following, lambda count: encode_cursor(start + members.index(rows[count - 1]["id"]) + 1)
        )
