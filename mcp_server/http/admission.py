"""The requests that are being served, and the limits on each token's rate, number and size of them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from acmi_bus.mcp_server.http.exchange import HttpExchange, Refusal
from acmi_bus.mcp_server.http.rate_limiter import RateLimiter
from acmi_bus.schemas import limits

MAX_OPEN_PER_TOKEN = 2_000
MAX_HELD_BYTES_PER_TOKEN = 8 * limits.REQUEST_BYTES
_MAX_OPEN = 20_000
_BYTES_PER_REQUEST = 16_384  # a larger one counts as several


class Admission:
    def __init__(self, requests_per_second: int) -> None:
        self.exchanges: set[HttpExchange] = set()
        self._rate_limiter = RateLimiter(requests_per_second)
        self._open: Counter[str] = Counter()
        self._held_bytes: Counter[str] = Counter()

    @contextmanager
    def admitted(self, exchange: HttpExchange) -> Iterator[None]:
        account = exchange.account
        if exchange.token:
            self._rate_limiter.take(account)
        if len(self.exchanges) >= _MAX_OPEN or (exchange.token and self._open[account] >= MAX_OPEN_PER_TOKEN):
            raise Refusal.for_now(429, "too many requests are open at once")
        self.exchanges.add(exchange)
        self._open[account] += 1
        exchange.on_received = partial(self._hold, account)
        try:
            with exchange.cancel_scope:
                yield
        finally:
            self.exchanges.remove(exchange)
            self._open[account] -= 1
            self._held_bytes[account] -= exchange.received_bytes
            exchange.on_received = lambda size: None  # a refusal may yet read the body, to name the call
            if not self._open[account]:
                del self._open[account], self._held_bytes[account]
            extra = exchange.received_bytes // _BYTES_PER_REQUEST + exchange.extra_requests
            if exchange.token and extra:
                self._rate_limiter.charge(account, extra)
        if exchange.interruption is not None and not exchange.has_ended:
            raise exchange.interruption

    def _hold(self, account: str, size: int) -> None:
        """The rate is charged only when a request ends, so it does not bound those that are open together."""
        self._held_bytes[account] += size
        if self._held_bytes[account] > MAX_HELD_BYTES_PER_TOKEN:
            raise Refusal.for_now(429, "too many large requests are open at once")
