"""The usual request, a plainly valid tool call, which both transports answer without the SDK's dispatcher.

The dispatcher takes longer than storing an event does. The SDK's own checks decide what is valid, and
whatever fails them goes to the dispatcher after all.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from mcp_types import CallToolRequestParams
from mcp_types.methods import validate_client_request
from pydantic import ValidationError

from acmi_bus.mcp_server.toolbox import Answer

_PARAMETERS = frozenset({"name", "arguments", "_meta"})


class ToolCall(NamedTuple):
    id: int | str
    name: str
    arguments: Mapping[str, Any]
    meta: Mapping[str, Any] | None


def plain_call(message: Any, revision: str) -> ToolCall | None:
    match message:
        case {
            "jsonrpc": "2.0",
            "id": int() | str() as request_id,
            "method": "tools/call",
            "params": {"name": str(name), "arguments": dict(arguments)} as params,
        } if params.keys() <= _PARAMETERS and not isinstance(request_id, bool):
            return (
                ToolCall(request_id, name, arguments, params.get("_meta"))
                if _are_valid(params, revision)
                else None
            )
    return None


def _are_valid(params: Mapping[str, Any], revision: str) -> bool:
    """The dispatcher makes both checks; each refuses something that the other lets by."""
    try:
        validate_client_request("tools/call", revision, params)
        CallToolRequestParams.model_validate(params, by_name=False)
    except ValidationError:
        return False
    return True


def tool_result(answer: Answer) -> dict[str, Any]:
    return {"content": [{"type": "text", "text": answer.text}], "isError": answer.failed}
