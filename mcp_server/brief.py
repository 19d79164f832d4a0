"""Brief replies, for a model that pays for each token.

One rule makes them of full replies: leave out a field that is empty, has its default, repeats the call, or
serves only diagnosis. It looks only into the fields named here, so users' own data passes unchanged.
It is applied last, next to the host; hooks and a window's own calls read full replies.
"""

import os
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from pydantic_core import from_json, to_json

from acmi_bus.mcp_server import short_ids
from acmi_bus.mcp_server.toolbox import Answer
from acmi_bus.schemas import ids
from acmi_bus.schemas.errors import InvalidArgument, quoted

Row = dict[str, Any]

SETTING = "ACMI_REPLIES"
HEADER = "X-Acmi-Replies"

# The fields that hold rows of ours, and those that hold events, where any field may be the author's own.
_ROWS = frozenset(
    {"inbox", "items", "item", "memories", "memory", "things", "waiting", "active_work", "stalled_work"}
    | {"claims", "claim", "handoffs", "open_handoffs", "needs_human"}
)
_EVENTS = frozenset({"messages", "events", "timeline", "timeline_recent"})

_EMPTY: tuple[Any, ...] = ("", [], {})
# An empty answer is still the answer, and an empty document is not a missing one.
_SHOWN_EMPTY = frozenset({"messages", "events", "items", "ids", "profile", "signals", "rollup_latest"})
_DEFAULTS: Row = {
    "confidence": 1,
    "revision": 0,
    "match": "strong",
    "retrievalRole": "primary",
    "status": "open",
    "priority": 2,
    "unread": 0,
    "dropped_unread": 0,
} | dict.fromkeys(("suppressed", "overdue", "escalated", "dry_run"), False)
_DIAGNOSIS = frozenset(
    {"position", "tenant", "bootstrapped_at", "recent_spawns", "acquired_at", "searched_context"}
    | {"class", "author", "createdAt", "tokenEstimate", "score", "scoreComponents", "activation"}
    | {"activation_before", "activation_after", "weights_changed"}
)
_RETRIEVAL_NEWS = ("moreNeighborsAvailable", "limitApplied")  # of a recall's metadata
# What a write's reply says back to its writer, though perhaps spelt otherwise.
_WRITTEN = frozenset(
    {
        "key",
        "kept",
        "work_ids",
        "agent_id",
        "action",
        "threadKey",
        "holder",
        "expires_at",
        "paths",
        "type",
        "useful",
    }
    | {"content", "context", "confidence", "provenance", "metadata"}
)
_SHARED = ("source", "source_key", "kind", "direct", "to", "project", "context", "match")
_SHARED_BY = 3  # rows, before it pays to give a value once for a list
_RECENT_S = 3_600


def is_brief(choice: str | None = None, field: str = SETTING) -> bool:
    """Of this choice, or else of the environment's."""
    if choice is None:
        choice, field = os.environ.get(SETTING, ""), SETTING
    if (word := choice.strip().lower()) not in ("", "brief", "full"):
        raise InvalidArgument(f"{quoted(choice)} is not one of brief, full", field=field)
    return word == "brief"


def briefly(answer: Answer, tool: str, arguments: Mapping[str, Any], project: str | None) -> Answer:
    """`project` is the caller's. Errors stay whole, and so do the reads that exist to show everything."""
    if (
        answer.failed
        or tool in ("memory_get", "acmi_history")
        or (tool == "acmi_get" and arguments.get("key"))
    ):
        return answer
    reply = from_json(answer.text)
    if "items" in reply and (diagnosis := reply.get("metadata")):
        reply["metadata"] = {name: diagnosis[name] for name in _RETRIEVAL_NEWS if diagnosis.get(name)}
    if "position" in reply and reply.get("granted") is not False:
        reply = _news_of_write(reply, {value for value in arguments.values() if isinstance(value, str)})
    kept = _row(reply, _DEFAULTS | {"project": project})
    if tool == "acmi_bootstrap" and project:  # this is where an agent learns what the default is
        kept["project"] = project
    return Answer(to_json(kept).decode(), False)


def _news_of_write(reply: Row, said: set[str]) -> Row:
    news = {
        name: value
        for name, value in reply.items()
        if name not in _WRITTEN and not (isinstance(value, str) and value in said)
    }
    if "paths" in reply or str(news.get("resource")).startswith("path:"):
        news.pop("resource", None)
    if (cut := news.pop("truncated", None)) and "content" not in reply:  # a memory's is about its content
        news["truncated"] = {name: fetch for name, fetch in cut.items() if name not in ("kept", "event")}
    if event := news.pop("event", None):
        named = {} if event.get("correlationId") in said else short_ids.shortened(event)
        filled_in = {"correlationId": named.get("correlationId"), "unverified": event.get("unverified")}
        news["event"] = {name: value for name, value in filled_in.items() if value}
    if "memory" in news:
        news["memory"] = _news_of_write(news["memory"], said)
    if "items" in news:
        news["items"] = [_news_of_write(item, said) for item in news["items"]]
    return news


def _row(row: Any, defaults: Row, shared: Mapping[str, Any] = {}) -> Any:
    if not isinstance(row, dict):
        return row
    kept: Row = {}
    for name, value in row.items():
        if name in shared:
            if value != shared[name]:
                kept[name] = value
        elif value is None or name in _DIAGNOSIS or (name in defaults and value == defaults[name]):
            continue
        elif value in _EMPTY:
            if name in _SHOWN_EMPTY:
                kept[name] = value
        elif isinstance(value, list) and (name in _ROWS or name in _EVENTS):
            kept |= _listed(name, value, defaults)
        elif name == "active_context":
            kept[name] = {thread: _membership(each) for thread, each in value.items()}
        else:
            kept[name] = _row(value, defaults) if name in _ROWS else value
    return kept


def _listed(name: str, rows: list[Any], defaults: Row) -> Row:
    """The rows, after the values that many of them share, which become this list's defaults."""
    if name not in _EVENTS:
        shared = _shared(rows, defaults)
        rows = [_row(row, defaults, shared) for row in rows]
    else:
        usual = {"kind": "event", "project": defaults["project"]}
        if name == "messages":
            usual["direct"], rows = False, _messages(rows)
        shared = _shared(rows, usual)
        rows = [_event(row, usual | shared) for row in rows]
    return {f"{name}_defaults": shared, name: rows} if shared else {name: rows}


def _shared(rows: list[Any], defaults: Row) -> Row:
    shared: Row = {}
    if len(rows) >= _SHARED_BY and all(isinstance(row, dict) for row in rows):
        for name in _SHARED:
            if name in rows[0] and all(name in row for row in rows):
                spelt = [repr(row[name]) for row in rows]
                ((commonest, count),) = Counter(spelt).most_common(1)
                # Rows that have the usual value would then have to say so.
                if count - spelt.count(repr(defaults.get(name))) >= _SHARED_BY:
                    shared[name] = rows[spelt.index(commonest)][name]
    return shared


def _event(event: Row, defaults: Row) -> Row:
    """Only what the bus fills in goes. An author's empty field is the author's word."""
    known = defaults | {"speaker_type": ids.actor_type(str(event.get("source")))}
    if "source_key" in event:
        known["timestamp"] = event.get("ts")
    return {
        name: value
        for name, value in short_ids.shortened(event).items()
        if value is None or name not in known or value != known[name]
    }


def _messages(events: list[Row]) -> list[Row]:
    newest = {event.get("source"): event for event in events if event.get("direct")}
    return [_message(event, is_newest=newest.get(event.get("source")) is event) for event in events]


def _message(event: Row, *, is_newest: bool) -> Row:
    """In mail, a time defaults to now, and an id that the bus made up stays only if an answer is likely.

    That is so for direct mail that has a kind, or that is the newest from its sender.
    """
    message, ts = dict(event), event.get("ts")
    if isinstance(ts, int) and time.time() - _RECENT_S < ts // 1000 < time.time() + _RECENT_S:
        del message["ts"]
    is_answerable = is_newest or (event.get("direct") and event.get("kind") != "event")
    if not is_answerable and short_ids.has_short_id(event):
        del message["correlationId"]
    return message


def _membership(held: Any) -> Any:
    if not isinstance(held, dict):
        return held
    return {
        name: value
        for name, value in held.items()
        if name != "joined_at" and (name, value) != ("role", "participant")
    }
