"""Which stretches of the log may hold some words."""

from collections.abc import Sequence

from acmi_bus.bus.core import Capability

BLOCK = 64


class SearchIndex(Capability):
    async def blocks(self, words: Sequence[str], head: int) -> int:
        """A bit for each block of the log up to `head` that may hold all the words."""
        return (1 << -(-head // BLOCK)) - 1
