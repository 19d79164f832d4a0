"""Logs the claims that have expired, which tells their holders. Whoever notices first does it."""

from collections.abc import Sequence
from dataclasses import replace

from acmi_bus.bus.coordination.claims.holdings import EXPIRIES, held_key, read_holdings
from acmi_bus.bus.core import Capability, Change, Part
from acmi_bus.bus.core.indexes import padded, rows_between
from acmi_bus.bus.mail.notices import Notices
from acmi_bus.bus.mail.rules import InboxRule
from acmi_bus.bus.redis import Read, reads
from acmi_bus.schemas.coordination import ClaimLapsed

_LAPSES_PER_WRITE = 200


class Lapses(Capability, InboxRule):
    _notices = Part(Notices)

    async def log_all(self) -> int:
        """Returns how many this call logged."""
        logged = 0
        while True:
            due = await self._engine.views.read_now(
                lambda now_ms: rows_between(EXPIRIES, "", padded(now_ms + 2), _LAPSES_PER_WRITE)
            )
            count = await self._log([row.after_number for row in due.value]) if due.value else 0
            logged += count
            if not count or len(due.value) < _LAPSES_PER_WRITE:
                return logged

    def next_due(self, agent: str) -> Read[int | None]:
        return reads.scored(held_key(agent), 0, 0).then(
            lambda soonest: int(soonest[0].score) if soonest else None
        )

    async def send_due(self, agent: str) -> None:
        await self._log(await self._get(reads.names("ZRANGE", held_key(agent), 0, _LAPSES_PER_WRITE - 1)))

    async def _log(self, names: Sequence[str]) -> int:
        async def decide() -> Change:
            snapshot = await self._read(read_holdings(names))
            endings = [
                claim.ending(snapshot) for claim in snapshot.value if claim.expires_at <= snapshot.now_ms
            ]
            return replace(Change.join(endings), essential=True)

        return sum(entry.type == ClaimLapsed.event_type for entry in await self._notices.write(decide))
