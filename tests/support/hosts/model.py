"""A model on loopback that follows a script. A subclass speaks one vendor's API."""

import json
import threading
import time
import uuid
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.hosts.script import Call, HostTool, Say, Step, ToolResult, Turn


@dataclass
class ToolSearch:
    """Asks the host for a tool that is not in its list yet."""

    query: str


def texts(value):
    """Every string in a JSON value."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts(item)


class ScriptedModel:
    """`as_host_tool` turns a step into a `HostTool`, given the request's tool list."""

    def __init__(self, as_host_tool):
        self._as_host_tool = as_host_tool
        self._lock = threading.Lock()
        self._seen = Counter()
        self._open_call = None
        self.begin([])
        model = self

        class Handler(BaseHTTPRequestHandler):
            disable_nagle_algorithm = True

            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                content_type, content = model.respond(self.path, json.loads(body))
                with suppress(ConnectionError):  # a test may have killed the host
                    self.send_response(200)
                    self.send_header("content-type", content_type)
                    self.send_header("content-length", str(len(content)))
                    self.end_headers()
                    self.wfile.write(content)

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def begin(self, steps, last_words="Done."):
        """`last_words` answers every request that no step does, such as one for a summary."""
        self.turn, self._last_words, self._error = Turn(steps_left=list(steps)), last_words, None

    def has_spoken(self):
        """Whether its latest reply in this turn was words, not a tool call."""
        with self._lock:
            return bool(self.turn.requests) and not self._open_call

    def finish(self):
        """The turn so far. Raises what a step raised."""
        with self._lock:
            turn, error = self.turn, self._error
            self.begin([])
        if error:
            raise error
        return turn

    def respond(self, path, request):
        arrived_s = time.perf_counter()
        if "count" in path.lower():
            return "application/json", b'{"input_tokens": 10, "totalTokens": 10}'
        step = Say(self._last_words)
        call_id = f"call_{uuid.uuid4().hex}"
        if tools := self.tools(request):  # a request for a title or the like has none
            with self._lock:
                try:
                    self._record(request, arrived_s)
                    step = self._next_step(request, tools)
                except BaseException as error:  # pytest.fail raises no Exception
                    self._error, self.turn.steps_left = error, []
                self._open_call = (call_id, time.perf_counter()) if isinstance(step, HostTool) else None
        return self.reply(path, request, step, call_id)

    def _record(self, request, arrived_s):
        turn = self.turn
        turn.requests.append(request)
        shown = Counter(texts({key: value for key, value in request.items() if key != "tools"}))
        turn.shown += "".join(f"{text}\n" for text in shown if text not in turn.shown)
        turn.news += "".join(f"{text}\n" for text in (shown - self._seen).elements())
        self._seen = shown
        if self._open_call:
            call_id, sent_s = self._open_call
            turn.results.append(ToolResult(self.result(request, call_id), arrived_s - sent_s))

    def _next_step(self, request, tools):
        while self.turn.steps_left:
            step = self.turn.steps_left.pop(0)
            if callable(step) and not isinstance(step := step(), Step):
                continue
            if isinstance(step, Call) and self.must_search(request, step.tool):
                self.turn.steps_left.insert(0, step)
                return ToolSearch(step.tool)
            return step if isinstance(step, Say | HostTool) else self._as_host_tool(step, tools)
        return Say(self._last_words)

    def must_search(self, request, tool):
        return False

    def tools(self, request):
        """The (namespace, name) of each tool on offer."""
        raise NotImplementedError

    def result(self, request, call_id):
        raise NotImplementedError

    def reply(self, path, request, step, call_id):
        """The content type and body that say a text or call a tool."""
        raise NotImplementedError
