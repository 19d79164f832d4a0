"""When several processes project the same events, all but one waste their work.

So they take turns after a collision, and on a long backlog, where readers and a worker would meet.
"""

import time
from collections.abc import Sequence

from acmi_bus.bus.core import keys
from acmi_bus.bus.core.log import LOG_FUNCTIONS
from acmi_bus.bus.redis import Command, Script, Store

_TURN = Script(__file__, "turn.lua", LOG_FUNCTIONS)

_TURN_MS = 100  # the longest that a stalled process holds the others up
_CONTENDED_S = 0.5


class Turns:
    def __init__(self, store: Store, prefix: str, groups: Sequence[str]) -> None:
        self._store = store
        self._groups = groups
        self._keys = [prefix + keys.TURNS, prefix + keys.CHECKPOINTS]
        self._contended_until_s = 0.0

    @property
    def contended(self) -> bool:
        return time.monotonic() < self._contended_until_s

    def expect_rivals(self) -> None:
        self._contended_until_s = time.monotonic() + _CONTENDED_S

    async def wait(self, target: int) -> int | None:
        """None once it is our turn; or the position reached, if others get to `target` first."""
        ask = _TURN(self._keys, (target, _TURN_MS, *self._groups))
        answer = await self._store.call(*ask)
        while isinstance(answer, bytes) and answer != b"yours":
            self.expect_rivals()
            block = ("XREAD", "BLOCK", _TURN_MS, "STREAMS", self._keys[0], answer)
            _, answer = await self._store.pipeline([block, ask], blocks_s=_TURN_MS / 1000)
        return answer if isinstance(answer, int) else None

    def end(self) -> Command:
        return _TURN(self._keys)
