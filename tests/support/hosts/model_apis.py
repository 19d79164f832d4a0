"""As much of each vendor's API as its host needs."""

import json

from support.hosts.model import ScriptedModel, ToolSearch, texts
from support.hosts.script import HostTool, Say


def _event_stream(*events):
    lines = (
        (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"
        for event in events
    )
    return "text/event-stream", "".join(lines).encode()


def _text_of(content):
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)


class AnthropicModel(ScriptedModel):
    def tools(self, request):
        return [(None, tool["name"]) for tool in request.get("tools", [])]

    def must_search(self, request, tool):
        """Claude Code asks the model before a slow server is ready, and offers a tool that waits for it."""
        names = [name for _, name in self.tools(request)]
        return "WaitForMcpServers" in names and not any(name.endswith(tool) for name in names)

    def result(self, request, call_id):
        contents = (message["content"] for message in request["messages"])
        blocks = (block for content in contents if isinstance(content, list) for block in content)
        [block] = (block for block in blocks if block.get("tool_use_id") == call_id)
        return _text_of(block.get("content", ""))

    def reply(self, path, request, step, call_id):
        if isinstance(step, ToolSearch):
            step = HostTool("WaitForMcpServers", {})
        if isinstance(step, Say):
            block, stop_reason = {"type": "text", "text": ""}, "end_turn"
            delta = {"type": "text_delta", "text": step.text}
        else:
            block = {"type": "tool_use", "id": call_id, "name": step.name, "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(step.arguments)}
            stop_reason = "tool_use"
        usage = {"input_tokens": 10, "output_tokens": 10}
        message = {"id": f"msg_{call_id}", "type": "message", "role": "assistant", "model": request["model"]}
        return _event_stream(
            {"type": "message_start", "message": message | {"content": [], "usage": usage}},
            {"type": "content_block_start", "index": 0, "content_block": block},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": usage},
            {"type": "message_stop"},
        )


class ResponsesModel(ScriptedModel):
    """OpenAI's Responses API."""

    def tools(self, request):
        searches = [item for item in request["input"] if item.get("type") == "tool_search_output"]
        return {
            (tool["name"] if "tools" in tool else None, member.get("name", member["type"]))
            for source in [request, *searches]
            for tool in source.get("tools", [])
            for member in tool.get("tools", [tool])
        }

    def must_search(self, request, tool):
        has_just_searched = request["input"][-1].get("type") == "tool_search_output"
        return not has_just_searched and all(name != tool for _, name in self.tools(request))

    def result(self, request, call_id):
        [item] = (item for item in request["input"] if item.get("call_id") == call_id and "output" in item)
        return _text_of(item["output"])

    def reply(self, path, request, step, call_id):
        if isinstance(step, Say):
            content = [{"type": "output_text", "text": step.text}]
            item = {"type": "message", "id": f"msg_{call_id}", "role": "assistant", "content": content}
        elif isinstance(step, ToolSearch):
            item = {"type": "tool_search_call", "call_id": call_id, "execution": "client"}
            item["arguments"] = {"query": step.query}
        else:
            item = {"call_id": call_id, "name": step.name, "namespace": step.namespace}
            if isinstance(step.arguments, str):
                item |= {"type": "custom_tool_call", "input": step.arguments}
            else:
                item |= {"type": "function_call", "arguments": json.dumps(step.arguments)}
        response = {"id": f"resp_{call_id}"}
        usage = {"input_tokens": 10, "output_tokens": 10, "total_tokens": 20}
        return _event_stream(
            {"type": "response.created", "response": response},
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": response | {"output": [item], "usage": usage}},
        )


class GeminiModel(ScriptedModel):
    def tools(self, request):
        groups = (group.get("functionDeclarations", []) for group in request.get("tools", []))
        return [(None, tool["name"]) for group in groups for tool in group]

    def result(self, request, call_id):
        parts = (part for content in request["contents"] for part in content["parts"])
        responses = [part["functionResponse"] for part in parts if "functionResponse" in part]
        return "\n".join(texts(responses[-1]["response"]))

    def reply(self, path, request, step, call_id):
        if isinstance(step, Say):
            part = {"text": step.text}
        else:
            part = {"functionCall": {"id": call_id, "name": step.name, "args": step.arguments}}
        response = {
            "candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}],
            # Gemini CLI keeps a summary only if it is smaller than the prompt.
            "usageMetadata": {"promptTokenCount": 50_000, "candidatesTokenCount": 10},
        }
        if "streamGenerateContent" in path:
            return _event_stream(response)
        return "application/json", json.dumps(response).encode()
