"""Timelines: each entity's events, in ACMI's sorted sets."""

import math
import time
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, Unpack, cast

from acmi_bus.bus.core import Capability, Change, Draft, Entries, Entry, Part, Projection, WriteOptions, keys
from acmi_bus.bus.core.change import Decision
from acmi_bus.bus.core.trimmed import Trimmed, index_key, summary_of
from acmi_bus.bus.core.trimmed_format import tag_of
from acmi_bus.bus.legacy import members
from acmi_bus.bus.legacy.adoption import note_bridged
from acmi_bus.bus.redis import OtherType, reads, together
from acmi_bus.bus.state import posts
from acmi_bus.bus.state.directory import Directory
from acmi_bus.bus.state.posts import StoredPost
from acmi_bus.bus.state.rules import PostRule
from acmi_bus.bus.state.scan import Row, Scan
from acmi_bus.bus.state.search.distant import FEW_ROWS, DistantPosts
from acmi_bus.bus.state.search.words import post_filter, words_of
from acmi_bus.bus.state.sorted_sets import size_of
from acmi_bus.schemas import ids, limits, times
from acmi_bus.schemas.coordination import PostNotes
from acmi_bus.schemas.errors import InvalidArgument, NotFound, TooLarge
from acmi_bus.schemas.events import Event, KeyDeleted, TimelineAppended, WorkSessionAdded
from acmi_bus.schemas.paging import Page
from acmi_bus.schemas.times import Moment, check_milliseconds, moment_ms
from acmi_bus.schemas.values import check_count, check_json, check_position, digest
from acmi_bus.schemas.views import MergedEvent, TimelineEvent

timelines = Projection()

_OPTIONAL = ("ts", "correlationId", "parentCorrelationId", "tags", "to", "due", "payload", "choices")
_NONE_GIVEN = (None,) * len(_OPTIONAL)
_SCANNED_BYTES = 16 * limits.MIB
_SPARSE = 4  # rows for each that a project sees, from which its lanes are quicker


def dated_key(key: str) -> str:
    return f"acmi-bus:dated:{key}"  # hash: digest of an event with its own `ts` -> position, until archived


@timelines.on(TimelineAppended)
def _append(view: Draft, entry: Entry) -> None:
    key, event = entry.data["key"], posts.event_of(entry)
    view.index(key, *posts.member_of(entry, event))
    if "original" in entry.data:
        note_bridged(view, entry)
    view.add(keys.OWNED, key)
    if "digest" in entry.data:
        view.put(dated_key(key), entry.data["digest"], entry.position)


@timelines.on(KeyDeleted)
def _delete(view: Draft, entry: Entry) -> None:
    view.drop(dated_key(entry.data["target"]))
    view.drop(index_key(entry.data["target"]))


@dataclass(slots=True)
class Posted:
    key: str
    position: int
    event: TimelineEvent
    unknown_mentions: list[str]  # their mail waits until they appear
    notes: PostNotes


@dataclass(slots=True)
class Merged(Page[MergedEvent]):
    positions: list[int | None] = field(default_factory=list)  # of each row; None if another program wrote it


def _unruled(post: TimelineAppended, beside: Sequence[Event]) -> Change[PostNotes]:
    return Change([post, *beside], adopt=[post.key], author=ids.agent_of(post.event["source"]))


class Timelines(Capability):
    """What happened to each entity, in order."""

    _directory = Part(Directory)
    _distant = Part(DistantPosts)
    _entries = Part(Entries)
    _trimmed = Part(Trimmed)

    async def append(
        self,
        entity: str,
        *,
        summary: str,
        source: str | None = None,
        kind: str = "event",
        correlation_id: str | None = None,
        parent_correlation_id: str | None = None,
        tags: Sequence[str] | None = None,
        payload: Any = None,
        ts: float | None = None,
        to: Sequence[str] | None = None,
        due: Moment | None = None,
        choices: Sequence[str] | None = None,
        project: str | None = None,
        extra: dict[str, Any] | None = None,
        session_id: str | None = None,
        **options: Unpack[WriteOptions],
    ) -> Posted:
        """Post an event. Subscribers of `entity` get it; so does whoever is in `to`, or @mentioned.

        It belongs to the caller's project, or to `project`; "*" reaches all.
        A question for a person, of the kind `hitl-required`, may offer `choices`.
        `extra` holds further fields to keep. Two identical calls are two events, unless they give `ts`.
        """
        entity = ids.entity(entity)
        key = ids.slot_key(entity, "timeline")
        self._caller.check_key(key)
        source = self._caller.source(source)
        given: dict[str, Any] = {"source": source, "kind": kind, "summary": summary}
        optional = (ts, correlation_id, parent_correlation_id, tags, to, due, payload, choices)
        if optional != _NONE_GIVEN:
            given |= {
                name: value for name, value in zip(_OPTIONAL, optional, strict=True) if value is not None
            }
        if session_id is not None:
            given["session_id"] = session_id
        if extra:
            given = {name: check_json(value, name) for name, value in extra.items()} | given
        if project is None and self._caller.project:
            given.setdefault("project", self._caller.project)
        elif project is not None and ids.project(project):
            given["project"] = project
        event = self._checked_event(key, given)
        beside: list[Event] = []
        if session_id is not None:
            beside.append(WorkSessionAdded(key=ids.slot_key(entity, "sessions"), session_id=session_id))
        unknown = await self._resolve_names(event) if event.recipients else []
        request, rules = (key, given, session_id), self._rules_for(event)
        plan = await self._ruled_plan(event, beside, rules) if rules else _unruled(event, beside)
        if event.digest is None:
            receipt = await self._write(plan, request, options)
            entry, notes = receipt.entries[0], receipt.result
        else:
            entry, notes = await self._append_once(plan, event, event.digest, request, options)
        notes = plan.result if isinstance(plan, Change) else notes
        posted = Posted(key, entry.position, posts.event_of(entry), unknown, notes or {})
        for rule in rules:
            if rule.applies_to(event):
                posted.notes |= await rule.after(posted.event)
        return posted

    def _rules_for(self, post: TimelineAppended) -> Sequence[PostRule]:
        """All if any applies, since one may make another apply. Most posts have none."""
        rules = self._handle.rules(PostRule)
        for rule in rules:
            if rule.applies_to(post):
                return rules
        return ()

    async def _ruled_plan(
        self, post: TimelineAppended, beside: Sequence[Event], rules: Sequence[PostRule]
    ) -> Change[PostNotes] | Decision[PostNotes]:
        async def decide() -> Change[PostNotes]:
            # The rules fill a post in, so each attempt starts from a copy.
            return await self._ruled(post.model_copy(update={"event": {**post.event}}), beside, rules)

        return decide if any(rule.decides(post) for rule in rules) else await self._ruled(post, beside, rules)

    async def _ruled(
        self, post: TimelineAppended, beside: Sequence[Event], rules: Sequence[PostRule]
    ) -> Change[PostNotes]:
        change, notes = _unruled(post, beside), PostNotes()
        for rule in rules:  # in turn, since one may add recipients for the next
            if rule.applies_to(post):
                also = await rule.before(post)
                change, notes = Change.join([change, also]), notes | (also.result or {})
        change.result = notes
        return change

    async def _resolve_names(self, event: TimelineAppended) -> list[str]:
        """Replaces each unknown name with the agent that it means. Returns those that mean none."""
        recipients, named = event.recipients or [], {ids.member(name) for name in event.event.get("to", ())}
        if not (unknown := await self._directory.unknown(recipients)):
            return []
        meant = await self._directory.meant_by([name for name in unknown if name in named], as_mentions=False)
        for name in unknown:
            if name in named and name not in meant and name not in ids.HOSTS:
                await self._directory.refuse(name, "to")
        meant |= await self._directory.meant_by(
            [name for name in unknown if name not in named], as_mentions=True
        )
        unknown = [name for name in unknown if name not in meant]
        # An agent that has yet to appear may well write its name in lower case.
        resolved = [*(meant.get(name, name) for name in recipients), *map(str.lower, unknown)]
        event.recipients = list(dict.fromkeys(resolved))
        return unknown

    def _checked_event(self, key: str, given: dict[str, Any]) -> TimelineAppended:
        post = dict(given)
        if isinstance(post["source"], str) and (speaker_type := ids.actor_type(post["source"])):
            post.setdefault("speaker_type", speaker_type)
        if not self._caller.vouches_for(post["source"], post.get("speaker_type")):
            post["unverified"] = True
        if "due" in post:
            post["due"] = moment_ms(post["due"], "due", self._engine.views.now_ms(), forward=True)
        event = TimelineAppended(key=key, event=post)  # type: ignore[arg-type]
        if "to" in post or "@" in post["summary"] or "＠" in post["summary"]:
            author = ids.member_of(post["source"])
            named = [ids.member(name, "to") for name in event.event.get("to", ())]
            mentioned = [name for name in ids.mentions(post["summary"]) if name != author]
            event.recipients = list(dict.fromkeys(named + mentioned)) or None
            if len(event.recipients or ()) > limits.RECIPIENTS:
                raise TooLarge(
                    f"names over {limits.RECIPIENTS:,} agents; post on a thread they follow", field="summary"
                )
        if "ts" in post:
            check_milliseconds(post["ts"], "ts")
            event.digest = digest(given)
        return event

    async def _append_once(
        self,
        plan: Change[PostNotes] | Decision[PostNotes],
        post: TimelineAppended,
        event_digest: str,
        request: Any,
        options: WriteOptions,
    ) -> tuple[Entry, PostNotes | None]:
        key, ts = post.key, float(post.event["ts"])
        subject = f"the same event on {key} ({event_digest})"

        async def decide() -> Change[int | PostNotes]:
            snapshot = await self._read(
                together(reads.position(dated_key(key), event_digest), summary_of(key))
            )
            earlier, archived = snapshot.value
            if not earlier and archived and ts <= archived.highest:
                async for entry in self._trimmed.tagged(key, {(ts, tag_of(event_digest, adopted=False))}):
                    earlier = entry.position if entry.data.get("digest") == event_digest else earlier
            if earlier:
                return Change([], result=earlier)
            change = plan if isinstance(plan, Change) else await plan()
            return Change.join([change, Change([], [snapshot.unchanged(subject)], [subject])])

        receipt = await self._write(decide, request, options)
        if isinstance(receipt.result, int):
            return (await self._entries.at([receipt.result]))[0], None
        return receipt.entries[0], receipt.result

    async def at(self, position: int) -> StoredPost:
        """The whole post at a position of the log, whatever its project."""
        check_position(position, "position")
        exists = 0 < position <= (await self._engine.views.current()).mark.position
        entries = await self._entries.undeleted_at([position]) if exists else []
        if not entries or (post := posts.post_in(entries[0])) is None:
            raise NotFound(
                f"there is no post at {position}, or it has been deleted or forgotten", field="position"
            )
        return post

    async def size(self, entity: str) -> int:
        size = await self._get(size_of(ids.slot_key(ids.entity(entity), "timeline")))
        return len(await self.read(entity)) if isinstance(size, OtherType) else size

    async def read(
        self,
        entity: str,
        *,
        limit: int | None = None,
        reverse: bool = False,
        since: Moment | None = None,
        until: Moment | None = None,
    ) -> list[TimelineEvent]:
        """Oldest first, unless `reverse`. `since` and `until` are inclusive."""
        if limit:
            check_count(limit, "limit")
        wanted = math.inf if limit is None else limit
        scan = self._scan([ids.slot_key(ids.entity(entity), "timeline")], reverse, since, until)
        events: list[TimelineEvent] = []
        async with aclosing(scan.runs(min(limit or limits.PAGE_ROWS, limits.PAGE_ROWS), limits.MIB)) as runs:
            async for run in runs:
                events += [members.event_in(row.member, row.score) for row in run]
                if len(events) >= wanted:
                    break
        return events[:limit]

    async def search(
        self,
        entities: Sequence[str],
        *,
        since: Moment | None = None,
        until: Moment | None = None,
        kind: str | None = None,
        source: str | None = None,
        tag: str | None = None,
        query: str | None = None,
        limit: int = 50,
        cursor: str | None = None,
        reverse: bool = True,
        max_bytes: int = limits.MAX_REPLY_BYTES,
    ) -> Merged:
        """Several timelines as one, newest first. An event must hold every word of `query`.

        A call does a bounded amount of work, so follow `next_cursor` even after an empty page.
        """
        if isinstance(entities, str) or not 0 < len(entities) <= limits.MERGED_TIMELINES:
            raise InvalidArgument(
                f"give a list of 1 to {limits.MERGED_TIMELINES} timelines", field="entities"
            )
        sources = list(dict.fromkeys(key for name in entities for key in ids.event_keys(name)))
        limit = check_count(limit, "limit")
        scan = self._scan(sources, reverse, since, until, cursor)
        words = words_of(query or "")
        matches = post_filter(self._caller, kind, source, tag, words)
        events: list[MergedEvent] = []
        positions: list[int | None] = []
        last: dict[int, Row] = {}  # seen in each timeline
        ends: list[list[Row]] = []  # the same, when each event was taken
        rows = size_bytes = 0
        deadline_s, more = time.monotonic() + limits.SEARCH_SECONDS, False
        is_by_project = bool(self._caller.project) and (kind, source, tag) == (None, None, None)
        may_skip = (words or is_by_project) and all(ids.split_key(key)[1] == "timeline" for key in sources)
        async with aclosing(scan.runs(limit + 1, limits.MIB if matches else max_bytes)) as runs:
            async for run in runs:
                for row in run:
                    is_far = rows >= limits.SCANNED_ROWS or size_bytes > _SCANNED_BYTES
                    # A search for words, or for a project's posts, goes on until it has something to show.
                    goes_on = (words or is_by_project) and not events and time.monotonic() < deadline_s
                    if more := len(events) == limit or max_bytes < 0 or (is_far and not goes_on):
                        break
                    last[row.source] = row
                    rows, size_bytes = rows + 1, size_bytes + len(row.member)
                    event = cast(MergedEvent, members.event_in(row.member, row.score))
                    if matches is None or matches(event):
                        event["timestamp"] = int(row.score) if row.score.is_integer() else event["ts"]
                        event["source_key"] = sources[row.source]
                        events.append(event)
                        positions.append(members.position_in(row.member))
                        ends.append(list(last.values()))
                        max_bytes -= len(row.member)
                if more or not run:
                    break
                patience = FEW_ROWS if words else max(limit, _SPARSE * len(events))
                if words and not events and since is until is None:
                    patience = limit  # a page with no match foretells a long scan, unless a time will end it
                if may_skip and rows >= patience and len(events) < limit and scan.may_skip_from(run[-1]):
                    may_skip, lacking = False, limit + 1 - len(events)
                    holding = await (
                        self._distant.rows(sources, words)
                        if words
                        else self._distant.in_project(sources, scan.edges(run[-1]), lacking, reverse=reverse)
                    )
                    if holding is not None:
                        scan.keep_only(holding, after=run[-1])
                        rows = size_bytes = 0
        return Merged(
            events,
            scan.cursor_after(list(last.values())) if more else None,
            lambda count: scan.cursor_after(ends[count - 1]),
            positions=positions,
        )

    def _scan(
        self,
        sources: Sequence[str],
        reverse: bool,
        since: Moment | None,
        until: Moment | None,
        cursor: str | None = None,
    ) -> Scan:
        now_ms = self._engine.views.now_ms()
        low = None if since is None else times.since_ms(since, now_ms)
        # A fractional `ts` still falls within its millisecond.
        high = None if until is None else math.nextafter(times.until_ms(until, now_ms) + 1, 0)
        return Scan(self._handle, sources, reverse=reverse, since=low, until=high, cursor=cursor)
