"""What the hook has shown to each of an agent's sessions. It is a cache: losing it repeats mail, no more."""

import asyncio
import hashlib
import json
import os
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

OUTAGE_MEMORY_S = 60  # after a failure, hooks give the bus little time for this long

_SESSIONS, _MESSAGES = 50, 500
_LOCK_POLL_S = 0.01


def position(cursor: str) -> int:
    """Of a cursor of `acmi_inbox`."""
    return int(re.findall(r"\d+", cursor)[0])


@dataclass
class Session:
    shown: str = "0"  # all mail up to this cursor
    shown_direct: str = "0"  # direct mail jumps the queue, so this may be further on
    briefed_as: str | None = None  # the lease of the window whose bootstrap it has; empty for a fixed agent
    was_interrupted: bool = False  # at the end of this turn
    waiter: str = ""  # the one hook that may wake this session
    reminded: list[str] = field(default_factory=list)  # the ids of the memories that it has been shown
    touched: list[str] = field(default_factory=list)  # digests of the files that it has read or edited

    @property
    def direct_cursor(self) -> str:
        return max(self.shown, self.shown_direct, key=position)

    def start_over(self) -> None:
        """The store was emptied or restored, or a failover lost the mail that the cursors name."""
        self.shown = self.shown_direct = "0"


@dataclass
class Ledger:
    sessions: dict[str, Session] = field(default_factory=dict)  # the most recently used last
    told: list[str] = field(default_factory=list)  # digests of direct mail that any session has seen
    failed_at: float = 0

    @property
    def has_failed_lately(self) -> bool:
        return 0 <= time.time() - self.failed_at < OUTAGE_MEMORY_S

    def session(self, name: str) -> Session:
        self.sessions[name] = self.sessions.pop(name, Session())
        return self.sessions[name]


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:20]


@asynccontextmanager
async def open_ledger(home: Path, identity: str) -> AsyncIterator[Ledger]:
    """One process at a time: hosts run hooks side by side, and each message is for one of them to show."""
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    (home / "hooks").mkdir(mode=0o700, exist_ok=True)
    descriptor = os.open(home / "hooks" / f"{digest(identity)}.json", os.O_RDWR | os.O_CREAT, 0o600)
    with os.fdopen(descriptor, "r+b") as file:
        while not try_lock(descriptor):
            await asyncio.sleep(_LOCK_POLL_S)
        ledger = _parse(found := file.read())
        yield ledger  # if the block fails, nothing was shown, so nothing is saved
        ledger.sessions = dict(list(ledger.sessions.items())[-_SESSIONS:])
        del ledger.told[:-_MESSAGES]
        if (content := json.dumps(asdict(ledger)).encode()) != found:
            file.seek(0)
            file.write(content)
            file.truncate()


def try_lock(descriptor: int) -> bool:
    import fcntl  # Windows has none, and no hooks

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _parse(content: bytes) -> Ledger:
    try:
        fields = json.loads(content)
        sessions = {name: Session(**session) for name, session in fields.pop("sessions").items()}
        return Ledger(sessions, fields["told"], fields["failed_at"])
    except ValueError, TypeError, KeyError:  # new, or cut short by a kill
        return Ledger()
