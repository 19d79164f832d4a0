"""Stands in for the part of Notion's API that the mirror uses, with its documented limits and errors."""

import json
import math
import re
import threading
import time
from itertools import count
from urllib.parse import parse_qs, quote, urlsplit
from uuid import uuid4

from .loopback import LoopbackServer  # noqa: TID252 (tests and benchmarks know this package by two names)

TOKEN = "ntn_loopback"

CODES = {
    400: "validation_error",
    401: "unauthorized",
    403: "restricted_resource",
    404: "object_not_found",
    409: "conflict_error",
    429: "rate_limited",
    500: "internal_server_error",
    503: "service_unavailable",
    504: "gateway_timeout",
    529: "service_overload",
}


class Refusal(Exception):
    def __init__(self, status, message="", **headers):
        self.reply = (
            status,
            {"object": "error", "status": status, "code": CODES[status], "message": message},
        )
        self.reply += ({name.replace("_", "-"): value for name, value in headers.items()},)


def require(condition, message, status=400):
    if not condition:
        raise Refusal(status, message)


def checked_text(items):
    require(len(items) <= 100, "a rich text array holds at most 100 items")
    for item in items:
        require(item.keys() <= {"type", "text"} and item["text"].keys() == {"content"}, "not plain text")
        require(
            len(item["text"]["content"].encode("utf-16-le")) <= 4_000, "text.content.length must be ≤ 2000"
        )
    return "".join(item["text"]["content"] for item in items)


class NotionServer(LoopbackServer):
    """`faults[operation]` is a list of functions, each used once, given a function that does the request."""

    ROUTES = (
        ("GET", r"blocks/([^/]+)/children", "list_children"),
        ("POST", r"databases", "create_database"),
        ("GET", r"databases/([^/]+)", "get_database"),
        ("GET", r"data_sources/([^/]+)", "get_source"),
        ("PATCH", r"data_sources/([^/]+)", "update_source"),
        ("POST", r"data_sources/([^/]+)/query", "query"),
        ("POST", r"pages", "create_page"),
        ("GET", r"pages/([^/]+)", "get_page"),
        ("PATCH", r"pages/([^/]+)", "update_page"),
    )

    def __init__(self, requests_per_minute=180, latency_s=0):
        super().__init__()
        self.requests_per_minute, self.latency_s = requests_per_minute, latency_s
        self.pages, self.databases, self.sources = {}, {}, {}
        self.parent = self.new_parent()
        self.requests = []  # (operation, status)
        self.faults = {}
        self.outage = None  # a Refusal for every request
        self.blocks_left = math.inf
        self.other_blocks = 0  # on the parent page, before the databases
        self.lock = threading.RLock()
        self._window = (0, 0)
        self._column_numbers = count()

    def new_parent(self):
        page = {"id": str(uuid4()), "source": None, "values": {}, "in_trash": False}
        self.pages[page["id"]] = page
        return page["id"]

    def live_databases(self, title):
        with self.lock:
            return [
                each for each in self.databases.values() if each["title"] == title and not each["in_trash"]
            ]

    def rows(self, title="acmi-bus work items"):
        """Those outside the trash, by the names of their columns, each with its page."""
        with self.lock:
            sources = {each["source"] for each in self.live_databases(title)}
            return [
                {"page": page}
                | {
                    name: page["values"].get(column["id"], "")
                    for name, column in self.sources[page["source"]]["properties"].items()
                }
                for page in self.pages.values()
                if page["source"] in sources and not page["in_trash"]
            ]

    def count(self, operation):
        return sum(name == operation for name, _ in self.requests)

    def answer(self, request):
        url, operation = urlsplit(request.path), "unknown"
        self.closing.wait(self.latency_s)
        try:
            routes = [(re.fullmatch(f"/v1/{path}", url.path), name) for method, path, name in self.ROUTES
                      if method == request.method]  # fmt: skip
            found, operation = next((route for route in routes if route[0]), (None, operation))
            require(found, "Invalid request URL")
            self._admit(request)
            fields = parse_qs(url.query) | json.loads(request.body or "{}")

            def perform():
                with self.lock:
                    return getattr(self, f"_{operation}")(*found.groups(), **fields)

            faults = self.faults.get(operation)
            value = faults.pop(0)(perform) if faults else perform()
            reply = value and (200, value, {})
        except Refusal as refusal:
            reply = refusal.reply
        self.requests.append((operation, reply and reply[0]))
        return reply

    def _admit(self, request):
        if self.outage:
            raise self.outage
        require(request.headers.get("authorization") == f"Bearer {TOKEN}", "API token is invalid.", 401)
        require(request.headers.get("notion-version") == "2026-03-11", "unexpected Notion-Version")
        require(len(request.body) <= 500_000, "the payload is too large")
        with self.lock:
            now_s, (opened_s, used) = time.monotonic(), self._window
            self._window = opened_s, used = (opened_s, used + 1) if now_s < opened_s + 60 else (now_s, 1)
        if used > self.requests_per_minute:
            raise Refusal(429, retry_after=math.ceil(opened_s + 60 - now_s))

    def _lookup(self, table, object_id):
        require(object_id in table, f"Could not find {object_id}.", 404)
        return table[object_id]

    def _editable_source(self, source_id):
        source = self._lookup(self.sources, source_id)
        database = self.databases[source["database"]]
        parent = self._lookup(self.pages, database["parent"])
        require(not database["in_trash"] and not parent["in_trash"], "an ancestor is archived")
        return source

    def _spend_block(self):
        require(self.blocks_left > 0, "The workspace has reached its block limit.", 403)
        self.blocks_left -= 1

    def _list_children(self, page_id, start_cursor=("0",)):
        self._lookup(self.pages, page_id)
        blocks = [{"id": str(uuid4()), "type": "paragraph", "paragraph": {}}] * self.other_blocks + [
            {"id": each["id"], "type": "child_database", "child_database": {"title": each["title"]}}
            for each in self.databases.values()
            if each["parent"] == page_id and not each["in_trash"]
        ]
        end = int(start_cursor[0]) + 100
        more = end < len(blocks)
        return {
            "results": blocks[end - 100 : end],
            "has_more": more,
            "next_cursor": str(end) if more else None,
        }

    def _create_database(self, parent, title, initial_data_source, description=()):
        require(not self._lookup(self.pages, parent["page_id"])["in_trash"], "an ancestor is archived")
        checked_text(description)
        self._spend_block()
        database_id, source_id = str(uuid4()), str(uuid4())
        self.databases[database_id] = {
            "id": database_id,
            "title": checked_text(title),
            "parent": parent["page_id"],
            "source": source_id,
            "in_trash": False,
        }
        self.sources[source_id] = {"id": source_id, "database": database_id, "properties": {}}
        self._update_source(source_id, initial_data_source["properties"])
        return self._get_database(database_id)

    def _get_database(self, database_id):
        database = self._lookup(self.databases, database_id)
        return {
            "id": database_id,
            "in_trash": database["in_trash"],
            "data_sources": [{"id": database["source"]}],
        }

    def _get_source(self, source_id):
        return {
            "id": source_id,
            "in_trash": False,
            "properties": self._lookup(self.sources, source_id)["properties"],
        }

    def _update_source(self, source_id, properties):
        columns = self._editable_source(source_id)["properties"]
        for name, configuration in properties.items():
            (kind,) = configuration
            column_id = "title" if kind == "title" else quote(f":c{next(self._column_numbers)}@")
            columns[name] = {"id": column_id, "name": name, "type": kind}
        require([column["type"] for column in columns.values()].count("title") == 1, "one title is required")
        return self._get_source(source_id)

    def _column(self, source, name_or_id):
        columns = source["properties"]
        by_id = {column["id"]: column for column in columns.values()}
        column = columns.get(name_or_id) or by_id.get(name_or_id)
        require(column, f"{name_or_id} is not a property that exists.")
        return column

    def _query(self, source_id, filter, filter_properties, sorts=()):
        source = self._editable_source(source_id)
        column = self._column(source, filter["property"])
        require(column["type"] in filter, "the filter does not match the property's type")
        shown = [self._column(source, quote(column_id))["id"] for column_id in filter_properties]
        wanted = filter["rich_text"]["equals"].casefold()  # the docs do not promise that case counts
        return {
            "results": [
                {
                    "id": page["id"],
                    "properties": {
                        name: {"id": each["id"], "rich_text": [{"plain_text": page["values"][each["id"]]}]}
                        for name, each in source["properties"].items()
                        if each["id"] in shown
                    },
                }
                for page in self.pages.values()
                if page["source"] == source_id
                and not page["in_trash"]
                and page["values"].get(column["id"], "").casefold() == wanted
            ][:100]
        }

    def _values(self, source_id, properties):
        source, values = self._editable_source(source_id), {}
        for name, value in properties.items():
            column = self._column(source, name)
            kind = column["type"]
            require(value.keys() == {kind}, f"{name} is expected to be {kind}.")
            values[column["id"]] = (
                (value[kind] or {}).get("start", "") if kind == "date" else checked_text(value[kind])
            )
        return values

    def _create_page(self, parent, properties):
        source_id = parent["data_source_id"]
        page = {"id": str(uuid4()), "source": source_id, "values": self._values(source_id, properties)}
        self._spend_block()
        self.pages[page["id"]] = page | {"in_trash": False}
        return self._get_page(page["id"])

    def _get_page(self, page_id):
        return {"id": page_id, "in_trash": self._lookup(self.pages, page_id)["in_trash"]}

    def _update_page(self, page_id, properties, in_trash=False):
        page = self._lookup(self.pages, page_id)
        require(not page["in_trash"], "Can't edit block that is archived.")
        page["values"] |= self._values(page["source"], properties)
        page["in_trash"] = in_trash
        return self._get_page(page_id)
