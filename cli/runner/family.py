"""All the processes of one job, however they have scattered."""

import os
import signal
import time
from contextlib import suppress

import psutil

VARIABLE = "ACMI_JOB"

_LOOK_EVERY_S = 0.02
_KILL_ROUNDS = 100


class Family:
    """Hosts start their tools in sessions of their own, and daemons leave their parents.

    So a member is in the command's session, has the job in its environment, or descends from a member.
    """

    def __init__(self, job: str, session: int | None = None) -> None:
        self.job = job
        self.session = session
        self._older: set[int] = set()
        self._known: set[psutil.Process] = set()  # an orphan may have lost every other mark

    @classmethod
    def to_come(cls, job: str) -> Family:
        """Of a command that is about to start. The environments of older processes need not be read."""
        family = cls(job)
        family._older = set(psutil.pids())
        return family

    def members(self) -> list[psutil.Process]:
        self._known |= {process for pid in psutil.pids() if (process := self._if_marked(pid))}
        if living := list(filter(_is_alive, self._known)):
            for process in living:
                with suppress(psutil.Error):
                    self._known.update(process.children(recursive=True))
        return list(filter(_is_alive, self._known))

    def _if_marked(self, pid: int) -> psutil.Process | None:
        with suppress(psutil.Error, OSError):
            if os.getsid(pid) == self.session:
                return psutil.Process(pid)
            if (
                pid not in self._older
                and (process := psutil.Process(pid)).environ().get(VARIABLE) == self.job
            ):
                return process
        return None

    def stop(self, grace_s: float) -> None:
        """SIGTERM, then SIGKILL for whatever is left after `grace_s`. Blocks until they are gone."""
        if not (members := self.members()):
            return
        _send(members, signal.SIGTERM)
        deadline_s = time.monotonic() + grace_s
        while any(map(_is_alive, members)) and time.monotonic() < deadline_s:
            time.sleep(_LOOK_EVERY_S)
        for _ in range(_KILL_ROUNDS):  # one may fork as it is killed, or be beyond our rights
            if not (members := self.members()):
                return
            _send(members, signal.SIGKILL)
            time.sleep(_LOOK_EVERY_S)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _send(members: list[psutil.Process], number: int) -> None:
    for process in members:
        with suppress(psutil.Error):  # psutil refuses a pid that another process has taken since
            process.send_signal(number)
