"""What lets one wait for mail follow another without asking Redis again in between."""

import asyncio
import time

from acmi_bus.bus.core import Engine
from acmi_bus.bus.core.listener import DEADLINES, posted_by
from acmi_bus.schemas import limits

_KEPT_S = 10  # between two waits


class MailWatch:
    """Open it before reading the inbox."""

    def __init__(self, engine: Engine, agent: str) -> None:
        self._feeds: list[str] = []
        self._mail, self._deadlines = engine.listener.watch(), engine.listener.watch()
        self._mail.ignored_poster = posted_by(agent)
        engine.listener.register(self._deadlines, {DEADLINES})
        self._trusted_until_s = 0.0

    @property
    def is_stale(self) -> bool:
        """A new deadline may mean mail that nobody else will send, but it does not end a wait."""
        return time.monotonic() >= self._trusted_until_s or self._deadlines.woken.is_set()

    def found_all(self, feeds: list[str], due_in_s: float) -> None:
        self._feeds = feeds
        self._trusted_until_s = time.monotonic() + min(
            due_in_s or limits.WAIT_SECONDS, limits.LOOK_AGAIN_SECONDS
        )

    def renew(self) -> None:
        self._deadlines.woken.clear()

    async def wait(self, timeout_s: float) -> bool:
        """Whether the inbox should be read again now."""
        trusted_s = self._trusted_until_s - time.monotonic()
        return await self._mail.wait(self._feeds, min(timeout_s, trusted_s)) or trusted_s <= timeout_s

    def close(self) -> None:
        self._mail.close()
        self._deadlines.close()


class MailWatches:
    """Keeps a reader's watch open between two of its waits, so that it misses no wake-up."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._kept: dict[object, tuple[MailWatch, asyncio.TimerHandle]] = {}

    def take(self, reader: object, agent: str) -> MailWatch:
        if (kept := self._kept.pop(reader, None)) is None:
            return MailWatch(self._engine, agent)
        kept[1].cancel()
        return kept[0]

    def keep(self, reader: object, watch: MailWatch) -> None:
        if reader in self._kept:
            return watch.close()
        self._kept[reader] = (
            watch,
            asyncio.get_running_loop().call_later(_KEPT_S, lambda: self._kept.pop(reader)[0].close()),
        )
