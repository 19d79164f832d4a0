"""The rule that refuses a write whose claim has been lost."""

from acmi_bus.bus.coordination.claims.holdings import holding_by_fence
from acmi_bus.bus.core import Capability, Condition, telemetry
from acmi_bus.bus.core.registry import FenceRule
from acmi_bus.schemas.errors import Fenced, Forbidden
from acmi_bus.schemas.times import iso


class Fences(Capability, FenceRule):
    async def guard(self, fence: str) -> Condition:
        snapshot = await self._read(holding_by_fence(fence))
        claim = snapshot.value
        if claim is None or claim.expires_at <= snapshot.now_ms:
            cause = f"on {claim.resource} lapsed at {iso(claim.expires_at)}" if claim else "is no longer held"
            telemetry.record("claim", ("fenced",))
            raise Fenced(
                f"the claim {cause}, so nothing was written; acquire it again, then read afresh",
                field="fence",
            )
        if self._caller.bound and claim.holder != self._caller.agent:
            raise Forbidden(f"belongs to a claim of {claim.holder!r}; acquire your own", field="fence")
        return claim.still_held(snapshot)
