"""Says in a reply which of its memories' files are gone. A shared server has no files, and cannot."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from acmi_bus.bus import Checkout
from acmi_bus.mcp_server.toolbox import Answer
from acmi_bus.schemas.limits import MIN_REPLY_BYTES, REPLY_BYTES

# The field in which each tool's reply lists memories; None if the reply is itself a memory.
MEMORIES_IN = {
    "memory_recall": "items",
    "memory_context": "items",
    "memory_thread": "items",
    "memory_get": None,
    "acmi_bootstrap": "memories",
}

checkout_of = lru_cache(maxsize=1)(Checkout)


async def with_missing_files(
    call: Callable[[Mapping[str, Any]], Awaitable[Answer]],
    tool: str,
    arguments: Mapping[str, Any],
    root: Path,
    project: str | None,
) -> Answer:
    """The answer of `call`, marked, and still within its `max_bytes`."""

    async def plain_and_marked(given: Mapping[str, Any]) -> tuple[Answer, Answer]:
        answer = await call(given)
        reply = from_json(answer.text)
        memories = reply.get(field) if (field := MEMORIES_IN[tool]) else [reply]
        checkout = checkout_of(root)
        if answer.failed or not checkout.may_lack(memories or ()):
            return answer, answer
        await asyncio.to_thread(checkout.mark, memories, project)
        return answer, Answer(to_json(reply).decode(), False)

    plain, answer = await plain_and_marked(arguments)
    if answer is plain:
        return answer
    name = "maxBytes" if "maxBytes" in arguments else "max_bytes"
    max_bytes, size_bytes = int(arguments.get(name) or REPLY_BYTES), len(answer.text.encode())
    if (added := size_bytes - len(plain.text.encode())) > 0 and size_bytes > max_bytes:
        plain, answer = await plain_and_marked({**arguments, name: max(MIN_REPLY_BYTES, max_bytes - added)})
        return answer if len(answer.text.encode()) <= max_bytes else plain
    return answer
