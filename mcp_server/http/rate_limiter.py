"""A limit on each caller's rate of requests, within one server."""

import time

from acmi_bus.mcp_server.http.exchange import Refusal

REQUESTS_PER_SECOND = 2_000
BURST_S = 20  # how long a quiet caller can save up for
_REMEMBERED = 50_000


class RateLimiter:
    """Each request books 1/rate seconds of its caller's time, who may book up to BURST_S ahead."""

    def __init__(self, per_second: float) -> None:
        self._per_second = per_second
        self._booked_until_s: dict[str, float] = {}

    def take(self, caller: str) -> None:
        ahead_s = self._booked_until_s.get(caller, 0) - time.monotonic() - BURST_S
        if ahead_s >= 0:
            reason = f"over the limit of {self._per_second:,g} requests a second; slow down"
            raise Refusal.for_now(429, reason, retry_after_s=int(ahead_s) + 1)
        self.charge(caller, 1)

    def charge(self, caller: str, requests: float) -> None:
        now_s = time.monotonic()
        booked_until_s = max(self._booked_until_s.pop(caller, 0), now_s) + requests / self._per_second
        if len(self._booked_until_s) >= _REMEMBERED:
            del self._booked_until_s[next(iter(self._booked_until_s))]  # the one seen longest ago
        self._booked_until_s[caller] = booked_until_s
