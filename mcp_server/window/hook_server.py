"""The socket on which a window's server answers hooks that are commands. `hook_socket.py` is their end."""

import asyncio
import json
import logging
import os
import socket
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from acmi_bus.bus import BusError
from acmi_bus.mcp_server.window import hook_socket
from acmi_bus.mcp_server.window.hooks import HookAnswer

logger = logging.getLogger(__name__)

# It is given the host, the kind of request, the hook's environment and the event's fields.
type Answerer = Callable[[str, str, dict[str, str], Any], Coroutine[Any, Any, HookAnswer]]


@asynccontextmanager
async def serving_hooks(host: str, answer: Answerer) -> AsyncIterator[None]:
    path, server = Path(hook_socket.socket_folder(), hook_socket.socket_name(host)), None
    try:
        server = await asyncio.start_unix_server(partial(_serve, answer), sock=_bound(path))
    except (OSError, AttributeError) as error:  # Windows has no such sockets
        logger.info("hooks that are commands will not find this server: %s", error)
    try:
        yield
    finally:
        if server:
            server.close()
            path.unlink(missing_ok=True)


async def _serve(answer: Answerer, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        heading, event = [await reader.readexactly(int(size)) for size in (await reader.readline()).split()]
        host, request, *variables = os.fsdecode(heading).split("\0")
        fields = dict(json.loads(event.decode("utf-8-sig", errors="replace")))
        environment = dict(variable.split("=", 1) for variable in variables)
        answering = asyncio.create_task(answer(host, request, environment, fields))
        # Mail must not count as shown by a hook that the host has ended.
        hung_up = asyncio.create_task(reader.read())
        hung_up.add_done_callback(lambda _: answering.cancel())
        await asyncio.wait([answering])
        if not answering.cancelled():
            text, status = answering.result()
            writer.write(bytes([status]) + text.encode(errors="backslashreplace"))
    except (ValueError, TypeError, EOFError, OSError, BusError) as error:
        logger.info("could not answer a hook: %r", error)
    finally:
        writer.close()


def _bound(path: Path) -> socket.socket:
    listening = socket.socket(socket.AF_UNIX)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.parent.chmod(0o700)
    for other in path.parent.iterdir():
        with suppress(ValueError, PermissionError):
            try:
                os.kill(int(other.suffix[1:]), 0)  # only asks whether it exists
            except ProcessLookupError:
                other.unlink(missing_ok=True)
    path.unlink(missing_ok=True)
    hook_socket.at_socket_folder(listening.bind, path.name)
    listening.listen()
    return listening
