"""How a hook that is a command finds its window's server, and hands the event over.

It runs between an agent's tool calls, so it imports only what Python has loaded anyway.
"""

import _socket
import os
from collections.abc import Callable, Iterator
from zlib import crc32

HOOK_TOOL = "acmi_hook"  # what a hook of the type `mcp_tool` calls instead
IDLE_S = 12 * 3600  # how long after its last turn an agent can still be woken
WAKE = 2  # the exit status at which Claude Code shows the model our stderr
NOT_MINE = 255  # in place of a status: the event is another window's
ANY_HOST = "any"  # for a server whose config names no host

_PASSED_ON = ("CLAUDE_CODE_", "CLAUDE_PROJECT_DIR", "COPILOT_PROJECT_DIR")
_ANSWER_S = 12
_EDITORS = ("cursor", "vscode")  # these may run hooks and servers from different processes


def socket_folder() -> str:
    """Under the home folder, because that is all that every host tells both its hooks and its servers."""
    return os.path.expanduser("~/.cache/acmi-bus/windows")


def socket_name(host: str) -> str:
    return f"{host}.{os.getppid()}.{_here()}.{os.getpid()}"


def _here() -> str:
    return str(crc32(os.getcwdb()))


def ancestors() -> Iterator[str]:
    pid = str(os.getppid())
    while int(pid or 0) > 1:
        yield pid
        try:
            with open(f"/proc/{pid}/stat", "rb") as stat:
                pid = stat.read().rpartition(b")")[2].split()[1].decode()
        except FileNotFoundError:  # as on macOS
            pid = os.popen(f"ps -o ppid= -p {pid}").read().strip()


def servers(host: str | None, generations: int) -> Iterator[str]:
    """The sockets of servers that our ancestors started: nearest first, and those in this folder first."""
    try:
        names = [name.split(".") for name in os.listdir(socket_folder())]
    except OSError:
        return
    names = [name for name in names if len(name) == 4 and (host is None or name[0] in (host, ANY_HOST))]
    names.sort(key=lambda name: (name[2] != _here(), -int(name[3])))
    if host == "claude-code":
        yield from (".".join(name) for name in names if name[1] == os.environ.get("CLAUDE_PID"))
    for _, pid in zip(range(generations if names else 0), ancestors(), strict=False):
        yield from (".".join(name) for name in names if name[1] == pid)
    own = [name for name in names if name[0] == host and host in _EDITORS]
    yield from (".".join(name) for name in own if name[2] == _here() or len(own) == 1)


def hand_over(host: str | None, request: str, event: bytes, generations: int = 2) -> tuple[int, bytes] | None:
    """The server's status and text, or None if none took the event. A shell may stand before the host."""
    environment = [f"{name}={value}" for name, value in os.environ.items() if name.startswith(_PASSED_ON)]
    heading = os.fsencode("\0".join([host or ANY_HOST, request, *environment]))
    for name in list(servers(host, generations)):
        connection = _socket.socket(_socket.AF_UNIX)
        try:
            connection.settimeout(None if request == "idle" else _ANSWER_S)
            at_socket_folder(connection.connect, name)
            connection.sendall(b"%d %d\n%b%b" % (len(heading), len(event), heading, event))
            answer = b"".join(iter(lambda: connection.recv(65_536), b"")) or b"\0"  # noqa: B023
        except ConnectionRefusedError, FileNotFoundError:  # its server was killed
            continue
        except OSError:
            return 0, b""
        finally:
            connection.close()
        if answer[0] != NOT_MINE:
            return answer[0], answer[1:]
    return None


def at_socket_folder(use: Callable[[str], object], name: str) -> None:
    """By a relative name, since a socket's whole path may have only about 100 bytes."""
    before = os.open(".", os.O_RDONLY)
    try:
        os.chdir(socket_folder())
        use(name)
    finally:
        os.fchdir(before)
        os.close(before)
