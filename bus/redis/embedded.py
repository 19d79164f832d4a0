"""The private Redis that the first process starts in ACMI_HOME, and later ones share."""

import hashlib
import logging
import os
import platform
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from acmi_bus.bus.redis import aof
from acmi_bus.schemas.errors import Unavailable

logger = logging.getLogger(__name__)

_SOCKET_PATH_BYTES = 100  # macOS allows 104, Linux 108
_STOP_TIMEOUT_S = 60
_POLL_S = 0.01
_CHECKED = b"acmi-bus checked the AOF"  # our line in the server's log
_TRUNCATED = b"Truncating the AOF"  # Redis's line, if something else started it on a torn file
# Desktop hosts start us without the shell's PATH.
_HOMEBREW = ["/opt/homebrew/bin", "/usr/local/bin"] if sys.platform == "darwin" else []
_ALSO_SEARCHED = [str(Path(sys.prefix, "bin")), *_HOMEBREW]
_INSTALL_COMMANDS = {
    "debian": "sudo apt-get install redis-server",
    "fedora": "sudo dnf install valkey",
    "arch": "sudo pacman -S valkey",
    "alpine": "sudo apk add valkey",
    "suse": "sudo zypper install valkey",
}


class EmbeddedServer:
    """The server inherits a lock on `server.lock`, so two can never write the same files."""

    def __init__(self, home: Path, *, durable: bool = True, program: str | None = None) -> None:
        if sys.platform == "win32":
            raise Unavailable("Windows has no embedded store: run acmi-bus in WSL, or set ACMI_REDIS_URL")
        self.folder = home / "store"
        self.socket_path = self.folder / "redis.sock"
        if len(os.fsencode(self.socket_path)) > _SOCKET_PATH_BYTES:
            name = hashlib.sha256(os.fsencode(home)).hexdigest()[:24]
            self.socket_path = Path(f"/tmp/acmi-bus-{os.getuid()}", f"{name}.sock")
            _make_private(self.socket_path.parent)
        self._durable = durable
        self._program = program

    def start(self, timeout_s: float) -> None:
        """Return once a server answers, whoever started it."""
        _make_private(self.folder)
        deadline = time.monotonic() + timeout_s
        launched = False
        while not self._send(b"PING"):
            lock = self._take_lock()
            if lock is not None:
                try:
                    repaired = self._repair()
                    if launched and not repaired:
                        raise Unavailable(f"the embedded store stopped as it started: {self._end_of_log()}")
                    self._launch(lock)
                    launched = True
                finally:
                    os.close(lock)
            if time.monotonic() > deadline:
                raise Unavailable(f"the embedded store does not answer; see {self.folder / 'redis.log'}")
            time.sleep(_POLL_S)

    def stop(self) -> bool:
        """Stop the server once its files are written. False if none was running."""
        if not self._send(b"SHUTDOWN"):
            return False
        deadline = time.monotonic() + _STOP_TIMEOUT_S
        while (lock := self._take_lock()) is None:
            if time.monotonic() > deadline:
                raise Unavailable(f"the embedded store is still running; see {self.folder / 'redis.log'}")
            if self._send(b"PING"):  # a client that is still running has started the next one
                return True
            time.sleep(_POLL_S)
        os.close(lock)
        return True

    def _send(self, command: bytes) -> bool:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(2)
            try:
                connection.connect(str(self.socket_path))
                connection.sendall(command + b"\r\n")
                return bool(connection.recv(64)) or command == b"SHUTDOWN"
            except OSError:
                return False

    def _take_lock(self) -> int | None:
        import fcntl  # absent on Windows, where a Redis URL still works

        lock = os.open(self.folder / "server.lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
            return None
        return lock

    def _repair(self) -> bool:
        """Whether anything was torn. Call it with the lock held, so that no server has the files open."""
        log = self.folder / "redis.log"
        files = sorted(self.folder.glob("appendonlydir/appendonly.aof.*.incr.aof"))
        try:
            history = log.read_bytes() if log.exists() else b""
            # Redis removes its pid file only in a clean stop, so not when it has refused a torn file.
            stopped_cleanly = not (self.folder / "redis.pid").exists()
            checked = history.rfind(_CHECKED) > history.rfind(_TRUNCATED)
            if stopped_cleanly and checked and not any(map(aof.ends_mid_line, files)):
                return False
            repaired = [path.name for path in files if aof.repair(path)]
            if repaired or not checked:
                outcome = f"removed torn writes from {', '.join(repaired)}" if repaired else "nothing is torn"
                with os.fdopen(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600), "ab") as file:
                    file.write(_CHECKED + f": {outcome}\n".encode())
        except OSError as error:
            raise Unavailable(f"cannot check the embedded store's AOF in {self.folder}: {error}") from error
        except ValueError as error:
            raise Unavailable(
                f"the embedded store's AOF is damaged: {error}. Copy {self.folder}, then restore an export, "
                "or drop everything from that byte on with `redis-check-aof --fix`"
            ) from error
        if repaired:
            logger.warning("removed a write that a crash had torn in %s; run `acmi-bus verify`", self.folder)
        return bool(repaired)

    def _launch(self, lock: int) -> None:
        # A server killed during a rewrite leaves a copy of everything, which no purge would reach.
        for leftover in self.folder.rglob("temp-*"):
            leftover.unlink(missing_ok=True)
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
            "slowlog-max-len": "0",  # it would keep copies of deleted content
        }
        arguments = [word for name, value in options.items() for word in (f"--{name}", value)]
        launch = subprocess.run(
            [_server_program(self._program), *arguments],
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            pass_fds=[lock],
            umask=0o077,
            env={"LC_ALL": "C"},  # Redis 7 exits on a locale that is not installed
            start_new_session=True,
        )
        if launch.returncode:
            raise Unavailable(f"the embedded store did not start: {(launch.stderr + launch.stdout).strip()}")

    def _end_of_log(self) -> str:
        lines = (self.folder / "redis.log").read_text(encoding="utf-8", errors="replace").splitlines()
        return " | ".join(lines[-2:])


def _make_private(folder: Path) -> None:
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():
            raise Unavailable(f"{folder} belongs to another user; set ACMI_HOME to a folder of your own")
        folder.chmod(0o700)
    except OSError as error:
        raise Unavailable(f"cannot use {folder}: {error.strerror}", field="ACMI_HOME") from error


def _server_program(preferred: str | None) -> str:
    if preferred and (program := shutil.which(preferred)):  # it may have been uninstalled since setup
        return str(Path(program).absolute())
    for folder in (*os.get_exec_path(), *_ALSO_SEARCHED):
        for name in ("redis-server", "valkey-server"):
            if program := shutil.which(name, path=folder):
                return str(Path(program).absolute())
    raise Unavailable(
        f"the embedded store needs redis-server or valkey-server on PATH: run `{_install_command()}`, "
        "or set ACMI_REDIS_URL to a Redis that you already have"
    )


def _install_command() -> str:
    if sys.platform == "darwin":
        return "brew install redis"
    with suppress(OSError):
        release = platform.freedesktop_os_release()
        for family in f"{release['ID']} {release.get('ID_LIKE', '')}".split():
            if family in _INSTALL_COMMANDS:
                return _INSTALL_COMMANDS[family]
    return "micromamba install -c conda-forge redis-server"
