"""Mail to the base of windows' names, such as @codex: it reaches those that are open, or the next to open."""

from acmi_bus.bus.coordination.presence import Presence
from acmi_bus.bus.coordination.window_names import Seat, collected
from acmi_bus.bus.core import Capability, Change, Entries, Entry, Part
from acmi_bus.bus.mail.feeds import Feeds
from acmi_bus.bus.mail.keys import READ_MARKS, subscriptions_key
from acmi_bus.bus.redis import each, reads, together
from acmi_bus.bus.state.rules import PostRule
from acmi_bus.schemas import ids
from acmi_bus.schemas.coordination import PostNotes, WindowOpened
from acmi_bus.schemas.events import Event, MailForwarded, Subscribed, TimelineAppended

_POSTS_PER_WRITE = 200
_CHECKED_RECIPIENTS = 50


def address_windows(post: TimelineAppended, windows: dict[str, Seat]) -> None:
    """Adds to its recipients the open windows of each group that it names."""
    named, project = post.recipients or [], ids.project_in(post.event.get("project"))
    reached = {
        name: seat.group
        for name, seat in windows.items()
        if seat.group in named
        and name != ids.agent_of(post.event["source"])
        and (project is None or seat.project in (None, project))
    }
    if reached:
        post.recipients = list(dict.fromkeys([*named, *reached]))
        post.groups_reached = sorted(set(reached.values()))


class GroupAddresses(Capability, PostRule):
    """Also tells the writer which recipients are not there, since one read answers both."""

    _presence = Part(Presence)

    def applies_to(self, post: TimelineAppended) -> bool:
        return bool(post.recipients)

    async def before(self, post: TimelineAppended) -> Change[PostNotes]:
        named = (post.addressees or post.recipients or [])[:_CHECKED_RECIPIENTS]
        windows, absent = await self._presence.windows_and_absent(named)
        address_windows(post, windows)
        reached = post.groups_reached or ()
        absent = await self._presence.still_absent([name for name in absent if name not in reached])
        return Change([], result={"absent": absent} if absent else {})


class WaitingMail(Capability):
    _entries = Part(Entries)
    _feeds = Part(Feeds)

    async def has_news(self, seat: Seat) -> bool:
        after = (await self._get(collected(seat)))[1] or 0
        return bool((await self._feeds.unread(seat.group, 1, in_order=0, after=after)).direct)

    async def reached_windows(self, group: str, positions: list[int]) -> set[int]:
        """Those of these posts that a window of the group was given, when they were sent or as it opened."""
        posts = [entry for entry in await self._entries.at(positions) if "event" in entry.data]
        seats = [Seat(group, ids.project_in(post.data["event"].get("project"))) for post in posts]
        marks = await self._get(each(map(collected, seats)), fresh=False)
        return {
            post.position
            for post, seat, (by_any, by_own) in zip(posts, seats, marks, strict=True)
            if group in post.data.get("groups_reached", ())
            or post.position <= ((by_own if seat.project else by_any) or 0)
        }

    async def collect(self, name: str, seat: Seat) -> Change[bool]:
        """A window's opening, with the mail that waited for it. The result says whether that was all."""
        subject = f"the mail that waits for {seat.group}"
        snapshot = await self._read(collected(seat))
        by_any, by_own = snapshot.value
        unread = await self._feeds.unread(seat.group, _POSTS_PER_WRITE, in_order=0, after=by_own or 0)
        entries = await self._entries.at(unread.direct)
        is_all = len(unread.direct) == len(entries) < _POSTS_PER_WRITE
        through = entries[-1].position if entries else by_own or 0

        def waits(post: Entry) -> bool:
            if "event" not in post.data or seat.group in post.data.get("groups_reached", ()):
                return False
            project = ids.project_in(post.data["event"].get("project"))
            return seat.project in (None, project) if project else post.position > (by_any or 0)

        events: list[Event] = [WindowOpened(agent=name, **seat._asdict(), collected=through)]
        events += [MailForwarded(key=e.data["key"], agent=name, post=e.position) for e in entries if waits(e)]
        if by_any is None:
            events += await self._inherited(name, seat.group)
        return Change(
            events, [snapshot.unchanged(subject)], [subject], essential=True, author=name, result=is_all
        )

    async def _inherited(self, name: str, group: str) -> list[Event]:
        """A group's first window goes on from where the agent with the plain name stopped reading."""
        joined, marks = await self._get(
            together(reads.all_fields(subscriptions_key(group), int), reads.json_field(READ_MARKS, group))
        )
        key, read_to = ids.slot_key(f"agent:{name}", "active_context"), marks[1] if marks else 0
        return [
            Subscribed(key=key, thread=entity, role="participant", since=max(position, read_to))
            for entity, position in joined.items()
        ]
