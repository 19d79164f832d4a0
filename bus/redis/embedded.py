"""The private Redis that the first process starts in ACMI_HOME, and later ones share."""

import hashlib
import logging
import math
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from acmi_bus.bus.redis import aof, files, programs
from acmi_bus.bus.redis.backups import Backup, BackupFolder
from acmi_bus.schemas.errors import StoreFull, Unavailable

logger = logging.getLogger(__name__)

LONGEST_LOAD_S = 300

_SOCKET_PATH_BYTES = 100  # macOS allows 104, Linux 108
_STOP_TIMEOUT_S = 60
_POLL_S = 0.01
_SOCKET_GRACE_S = 1.0  # a server has no socket for a moment as it starts, and as it stops
_LOG_TAIL_BYTES = 16_384
_CHECKED = b"acmi-bus checked the AOF"  # our line in the server's log
_TRUNCATED = b"Truncating the AOF"  # Redis's line, if something else started it on a torn file
# What every version of Redis and Valkey logs.
_BANNER = " is starting oO0"
_READY = "eady to accept connections"
_WRITE_FAILED = "from AOF write error"
_STOPPED = "ready to exit, bye bye"
_PONG = b"+PONG"


class Restored(NamedTuple):
    backup: Backup
    replaced: str | None  # the backup that now holds what was in the store


class EmbeddedServer:
    """The server inherits a lock on `server.lock`, so two can never write the same files.

    Whoever prepares those files for the next server holds `start.lock`.
    """

    def __init__(self, home: Path, *, durable: bool = True, program: str | None = None) -> None:
        if sys.platform == "win32":
            raise Unavailable("Windows has no embedded store: run acmi-bus in WSL, or set ACMI_REDIS_URL")
        self.folder = home / "store"
        self.backups = BackupFolder(home)
        self.snapshot = self.folder / "dump.rdb"  # where BGSAVE writes; no start reads it
        self.socket_path = self.folder / "redis.sock"
        if len(os.fsencode(self.socket_path)) > _SOCKET_PATH_BYTES:
            name = hashlib.sha256(os.fsencode(home)).hexdigest()[:24]
            self.socket_path = Path(f"/tmp/acmi-bus-{os.getuid()}", f"{name}.sock")
            files.make_private(self.socket_path.parent)
        self._durable = durable
        self._program = program
        self._data = self.folder / "appendonlydir"
        self._restored = self.folder / "appendonlydir.restored"
        self._draft = self.folder / "appendonlydir.draft"
        self._log = self.folder / "redis.log"
        self._server_lock = self.folder / "server.lock"
        self._start_lock = self.folder / "start.lock"
        self._revived_at_s = -math.inf

    def start(self, timeout_s: float) -> None:
        """Return once a server answers, whoever started it. The time that it takes to load does not count."""
        for folder in (self.folder, self.socket_path.parent):
            files.make_private(folder)
        began_s = busy_at_s = time.monotonic()
        launched = failed_to_write = False
        with files.explained(self.folder):
            while not (reply := self._send(b"PING")).startswith(_PONG):
                if reply or self.is_starting():
                    busy_at_s = time.monotonic()
                if (now_s := time.monotonic()) > min(busy_at_s + timeout_s, began_s + LONGEST_LOAD_S):
                    raise Unavailable(f"the embedded store does not answer; see {self._log}")
                if not reply:
                    with self._vacancy() as lock:
                        if lock is not None:
                            run = self._last_run()
                            failed_to_write = _WRITE_FAILED in run
                            if failed_to_write and (launched or now_s < self._revived_at_s + timeout_s):
                                raise self._write_failure()
                            self._prepare_and_launch(lock, is_second_try=launched and _STOPPED not in run)
                            launched, busy_at_s = True, time.monotonic()
                time.sleep(_POLL_S if now_s - began_s < 1 else 10 * _POLL_S)
        if failed_to_write:
            self._try_a_write()

    def is_starting(self) -> bool:
        """Whether its files are being checked or loaded, during which a server may be silent for long."""
        return files.is_locked(self._start_lock) or (
            self._is_loading() and files.is_locked(self._server_lock)
        )

    def is_running(self) -> bool:
        return files.is_locked(self._server_lock) or bool(self._send(b"PING"))

    def stop(self) -> bool:
        """Stop the server once its files are written. False if none was running."""
        if not self.is_running():
            return False
        with files.explained(self.folder), self._stopped():
            return True

    def restore(self, name: str | None, then: Callable[[Backup], Iterable[tuple[Any, ...]]]) -> Restored:
        """The files' part of `restore_backup`. Once the store has stopped, `then` gives commands to add."""
        files.make_private(self.folder)
        with files.explained(self.folder), files.try_lock(self.backups.lock) as lock:
            if lock is None:
                raise Unavailable("a backup is being made or restored; try again when that has ended")
            backup = self.backups.find(name)
            programs.choose(self._program, programs.writers(self.backups.path / backup.name))  # or it raises
            try:
                self.sweep()
                self.backups.copy(backup, self._draft)
                with self._stopped():
                    aof.add_increment(self._draft, then(backup))
                    shutil.rmtree(self._restored, ignore_errors=True)
                    self._draft.rename(self._restored)  # if we are killed after this, the next start finishes
                    return Restored(backup, self._finish_restore())
            finally:
                self.sweep()

    def start_from(self, backups: BackupFolder, backup: Backup, timeout_s: float) -> None:
        """For a server in an empty home: start it with a copy of another's backup."""
        files.make_private(self.folder)
        with files.explained(self.folder):
            backups.copy(backup, self._data)
        self.start(timeout_s)

    def sweep(self) -> None:
        """Removes the copies that an interrupted backup or restore leaves. Hold the backups' lock."""
        shutil.rmtree(self._draft, ignore_errors=True)
        self.snapshot.unlink(missing_ok=True)
        self.backups.sweep()

    def writer(self) -> programs.Program | None:
        """The server that is running, or that last did."""
        return next(iter(programs.writers(self._data)), None)

    def check_room(self) -> None:
        """Raises StoreFull if the disk would refuse the server's next write."""
        sizes = [0]
        with suppress(FileNotFoundError):  # a rewrite has just ended
            sizes += [path.stat().st_size for path in self._increments()]
        files.check_room(self.folder, max(sizes))

    def _send(self, command: bytes, timeout_s: float = 2) -> bytes:
        """The start of the reply; empty if there is none."""
        with socket.socket(socket.AF_UNIX) as connection, suppress(OSError):
            connection.settimeout(timeout_s)
            connection.connect(str(self.socket_path))
            connection.sendall(command + b"\r\n")
            return connection.recv(64)
        return b""

    @contextmanager
    def _vacancy(self) -> Iterator[int | None]:
        """The server's lock, if no server has it and nobody else is about to start one."""
        if files.is_locked(self._server_lock) and not self._has_lost_socket():
            yield None
            return
        with files.try_lock(self._start_lock) as turn:
            if turn is None:
                yield None
                return
            self._end_if_unreachable()
            with files.try_lock(self._server_lock) as lock:
                yield lock

    @contextmanager
    def _stopped(self) -> Iterator[None]:
        """Stops the server, and meanwhile keeps running clients from starting the next."""
        deadline_s = time.monotonic() + _STOP_TIMEOUT_S
        while True:
            with files.try_lock(self._start_lock) as turn:
                while turn is not None and time.monotonic() < deadline_s:
                    self._send(b"SHUTDOWN")
                    self._end_if_unreachable()
                    with files.try_lock(self._server_lock) as lock:
                        if lock is not None:
                            yield
                            return
                    time.sleep(_POLL_S)
            if time.monotonic() > deadline_s:
                raise Unavailable(f"the embedded store is still running; see {self._log}")
            time.sleep(_POLL_S)

    def _has_lost_socket(self) -> bool:
        return (
            not self.socket_path.is_socket() and files.is_locked(self._server_lock) and not self._is_loading()
        )

    def _is_loading(self) -> bool:
        run = self._last_run()
        return _BANNER in run and _READY not in run

    def _end_if_unreachable(self) -> None:
        """Redis cannot make its socket again, but on SIGTERM it stops as cleanly as when it is asked to."""
        deadline_s = time.monotonic() + _SOCKET_GRACE_S
        while self._has_lost_socket():
            if time.monotonic() > deadline_s:
                return _terminate_holder(self._server_lock)
            time.sleep(_POLL_S)

    def _prepare_and_launch(self, lock: int, *, is_second_try: bool) -> None:
        self._finish_restore()
        # A server killed during a rewrite leaves a copy of everything, which no purge would reach.
        for leftover in self.folder.rglob("temp-*"):
            leftover.unlink(missing_ok=True)
        program = programs.choose(self._program, programs.writers(self._data))
        repaired = self._repair()
        self.check_room()
        if is_second_try and not repaired:
            said = " | ".join(self._last_run().splitlines()[-3:])
            raise Unavailable(f"the embedded store stopped as it started: {said}. {self._way_back()}")
        if self._durable:
            programs.record_writer(self._data, program)
        self._launch(program, lock)

    def _finish_restore(self) -> str | None:
        if not self._restored.exists():
            return None
        replaced = self.backups.keep_replaced(self._data) if self._data.exists() else None
        self._restored.rename(self._data)
        files.sync(self.folder)
        return replaced

    def _try_a_write(self) -> None:
        """The last server died of a write. It may be under a limit that only a write of its own can meet."""
        self._revived_at_s = time.monotonic()
        words = (b"PSETEX", b"acmi-bus:cache:probe", b"1", b"." * files.PROBE_BYTES)
        command = b"*4" + b"".join(b"\r\n$%d\r\n%b" % (len(word), word) for word in words)
        if not self._send(command, _STOP_TIMEOUT_S):
            raise self._write_failure()

    def _write_failure(self) -> StoreFull:
        self._revived_at_s = -math.inf  # the next call tries again
        causes = (line.partition(" # ")[2] for line in self._last_run().splitlines() if "AOF file" in line)
        return files.disk_full(self.folder, next(filter(None, causes), "Redis could not write its AOF"))

    def _way_back(self) -> str:
        if (backup := self.backups.newest()) is None:
            return (
                f"It has no backup of its own yet. To use an export, move {self.folder} aside and import it"
            )
        return f"To go back to the last backup, run `acmi-bus backups restore {backup.name}`"

    def _increments(self) -> list[Path]:
        return sorted(self._data.glob("appendonly.aof.*.incr.aof"))

    def _last_run(self) -> str:
        """The end of what the latest server has logged."""
        with suppress(OSError), self._log.open("rb") as log:
            log.seek(max(log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES, 0))
            text = log.read().decode(errors="replace")
            return text[max(text.rfind(_BANNER), 0) :]
        return ""

    def _repair(self) -> bool:
        """Whether anything was torn. Call it with the lock held, so that no server has the files open."""
        log, increments = self._log, self._increments()
        try:
            history = log.read_bytes() if log.exists() else b""
            # Redis removes its pid file only in a clean stop, so not when it has refused a torn file.
            stopped_cleanly = not (self.folder / "redis.pid").exists()
            checked = history.rfind(_CHECKED) > history.rfind(_TRUNCATED)
            if stopped_cleanly and checked and not any(map(aof.ends_mid_line, increments)):
                return False
            repaired = [path.name for path in increments if aof.repair(path)]
            if repaired or not checked:
                outcome = f"removed torn writes from {', '.join(repaired)}" if repaired else "nothing is torn"
                with os.fdopen(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab") as file:
                    file.write(_CHECKED + f": {outcome}\n".encode())
        except ValueError as error:
            raise Unavailable(
                f"the embedded store's AOF is damaged: {error}. {self._way_back()}; or copy {self.folder}, "
                "then drop everything from that byte on with `redis-check-aof --fix`"
            ) from error
        if repaired:
            logger.warning("removed a write that a crash had torn in %s; run `acmi-bus verify`", self.folder)
        return bool(repaired)

    def _launch(self, program: programs.Program, lock: int) -> None:
        options = {
            "port": "0",
            "unixsocket": str(self.socket_path),
            "unixsocketperm": "600",
            "daemonize": "yes",
            "pidfile": "redis.pid",
            "logfile": "redis.log",
            "save": "",
            "appendonly": "yes" if self._durable else "no",
            "appendfsync": "always",
            "aof-load-truncated": "no",  # Redis's own repair loses later writes
            "maxmemory-policy": "noeviction",
            "zset-max-listpack-value": "1024",  # a short timeline then takes 800 bytes less
            "slowlog-max-len": "0",  # it would keep copies of deleted content
        }
        arguments = [word for name, value in options.items() for word in (f"--{name}", value)]
        launch = subprocess.run(
            [program.path, *arguments],
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            pass_fds=[lock],
            umask=0o077,
            env={"LC_ALL": "C"},  # Redis 7 exits on a locale that is not installed
            start_new_session=True,
            restore_signals=False,  # so that at a limit on file size it logs the cause, and is not killed
        )
        if launch.returncode:
            raise Unavailable(f"the embedded store did not start: {(launch.stderr + launch.stdout).strip()}")


def _terminate_holder(lock: Path) -> None:
    """By the file that it has open, since a pid file may be gone, or name another's process by now."""
    import psutil

    for process in psutil.process_iter():
        with suppress(psutil.Error):
            is_server = process.name().startswith(("redis", "valkey"))
            if is_server and any(file.path == str(lock.resolve()) for file in process.open_files()):
                logger.warning("the embedded store's socket has been removed, so its server is being stopped")
                process.terminate()
