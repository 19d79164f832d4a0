"""The files that open windows edited lately. It is a cache: an edit changes nothing on the bus."""

from collections.abc import Sequence

from acmi_bus.bus.coordination.claims import resources
from acmi_bus.bus.coordination.claims.holdings import live_in
from acmi_bus.bus.coordination.claims.search import ClaimSearch
from acmi_bus.bus.coordination.window_names import open_windows
from acmi_bus.bus.core import Capability, Change, Part, keys
from acmi_bus.bus.mail.notices import Notices, notice
from acmi_bus.bus.redis import Read, each, reads
from acmi_bus.schemas.coordination import EDIT_OVERLAP, EditRow
from acmi_bus.schemas.values import digest

_LATELY_S = 1_800
_KEPT = 200


def edits_key(agent: str) -> str:
    return f"{keys.CACHE}edits:{agent}"  # sorted set: path -> time


def latest_edits(agent: str, now_ms: int, count: int = _KEPT) -> Read[dict[str, int]]:
    span = ("+inf", now_ms - _LATELY_S * 1000, "BYSCORE", "REV", "LIMIT", 0, count)
    return reads.scored(edits_key(agent), *span).then(
        lambda rows: {reads.text(path): int(at) for path, at in rows}
    )


class RecentEdits(Capability):
    _claims = Part(ClaimSearch)
    _notices = Part(Notices)

    async def note(self, paths: Sequence[str]) -> list[EditRow]:
        store, now_ms, agent = self._engine.store, self._engine.views.now_ms(), self._caller.named(None)
        key, paths = store.prefix + edits_key(agent), paths[:_KEPT]
        scored = [part for path in paths for part in (now_ms, path)]
        # Noted first, so that of two edits at the same moment, at least one sees the other.
        await store.pipeline(
            [("ZADD", key, *scored), ("ZREMRANGEBYRANK", key, 0, -_KEPT - 1), ("EXPIRE", key, _LATELY_S)]
        )
        windows = await open_windows(store)
        peers = [
            name for name, seat in windows.items() if name != agent and seat.project == self._caller.project
        ]
        theirs = await store.fetch(each(latest_edits(peer, now_ms) for peer in peers))
        overlaps = [
            EditRow(path=path, agent_id=peer, edited_at=edits[path])
            for peer, edits in zip(peers, theirs, strict=True)
            for path in paths
            if path in edits
        ]
        # A claim already keeps the others out, and they hear of this edit if they come back to the file.
        unclaimed = [overlap for overlap in overlaps if not await self._is_claimed(overlap["path"])]
        return [overlap for overlap in unclaimed if await self._tell_once(agent, overlap)]

    async def _is_claimed(self, path: str) -> bool:
        claims = await self._claims.rivals(resources.of_file(path), self._caller.project)
        return any(resources.covers(claim.resource, path) for claim in live_in(claims))

    async def _tell_once(self, agent: str, overlap: EditRow) -> bool:
        store, peer, path = self._engine.store, overlap["agent_id"], overlap["path"]
        told = f"{store.prefix}{keys.CACHE}edits-told:{digest([path, *sorted([agent, peer])])}"
        if await store.call("SET", told, 1, "GET", "EX", _LATELY_S):
            return False
        summary = (
            f"{agent} is editing {path}, which you edited lately. Nothing is blocked; read it again first."
        )

        async def decide() -> Change:
            payload = {"path": path, "agent_id": agent}
            return notice(
                f"agent:{peer}",
                [peer],
                self._caller.project,
                kind=EDIT_OVERLAP,
                summary=summary,
                payload=payload,
            )

        await self._notices.write(decide)
        return True
