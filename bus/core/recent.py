"""The rows that this process appended last, so that it need not read them back."""

from acmi_bus.schemas import limits

_ROWS = 1_000
_BYTES = limits.MIB // 2


class RecentRows:
    """They are an unbroken part of one history: if the log holds the last of them, it holds them all."""

    def __init__(self) -> None:
        self.after = self.last = 0
        self._fields: list[bytes] = []  # at, stamp and stored event of each
        self._size_bytes = 0

    def add(self, first: int, at: int, stamp: str, events: list[bytes]) -> int:
        """Returns their size."""
        if first != self.last + 1:
            self.after, self._fields, self._size_bytes = first - 1, [], 0
        heading = (b"%d" % at, stamp.encode())
        for event in events:
            self._fields += (*heading, event)
        self._size_bytes += (size_bytes := sum(map(len, events)))
        self.last = first + len(events) - 1
        while self.last - self.after > _ROWS or self._size_bytes > _BYTES:
            older = (self.last - self.after + 1) // 2
            self._size_bytes -= sum(map(len, self._fields[2 : older * 3 : 3]))
            del self._fields[: older * 3]
            self.after += older
        return size_bytes

    def following(self, position: int) -> list[bytes]:
        """The fields of the rows after a position; none unless the very next row is here."""
        return self._fields[(position - self.after) * 3 :] if position >= self.after else []
