"""Windows: ordinary agents whose names are leased."""

import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from pydantic_core import to_json

from acmi_bus.bus.coordination.claims import resources
from acmi_bus.bus.coordination.claims.search import ClaimSearch
from acmi_bus.bus.coordination.group_mail import WaitingMail
from acmi_bus.bus.coordination.recent_edits import RecentEdits, edits_key
from acmi_bus.bus.coordination.window_names import OPEN, Seat, open_windows, seats_of
from acmi_bus.bus.core import Capability, Change, Engine, Handle, Part, keys
from acmi_bus.bus.core.caller import Caller
from acmi_bus.bus.core.log import LOG_FUNCTIONS
from acmi_bus.bus.redis import Script, reads, together
from acmi_bus.bus.state.directory import AGENTS
from acmi_bus.schemas import ids
from acmi_bus.schemas.coordination import WINDOW_LEASE_S, EditRow
from acmi_bus.schemas.errors import InvalidArgument, StoreFull, TooLarge, Unavailable
from acmi_bus.schemas.values import digest

_LEASE = Script(__file__, "window_lease.lua", LOG_FUNCTIONS)
_REFUSED, _HELD, _WAS_FREE = 0, 1, 2
_LESSEES = f"{OPEN}:lessees"  # hash: name -> the member of OPEN that last leased it

_MAX_NUMBER = 200
_CLOCK_MARGIN_MS = 10_000
_SESSION_S = 90 * 86_400
_REMEMBERED_NAMES = 20_000


@dataclass(frozen=True, slots=True)
class Window:
    name: str
    lease: str  # proves that the name is still this window's
    position: int  # of its opening


def _known_seats(engine: Engine) -> dict[str, Seat]:
    return {}


def _expiries(engine: Engine) -> dict[str, int]:
    return {}  # by lease, of those that this process has taken or extended


def _member(name: str, lease: str, seat: Seat) -> bytes:
    return f"{name}\t{digest(lease)}\t".encode() + to_json(seat)


def _slug(text: str) -> str:
    """Only the characters that an @mention can hold."""
    return re.sub(r"[^A-Za-z0-9_.]+", "-", text)[:24].strip("-.")


class Windows(Capability):
    """Agents that last as long as a host's window. `bus.as_window(name)` acts as one."""

    _claims = Part(ClaimSearch)
    _edits = Part(RecentEdits)
    _mail = Part(WaitingMail)

    async def open(self, group: str | None = None, *, session: str | None = None) -> Window:
        """Lease the lowest free name for the group (by default the caller's agent) in the caller's project.

        A `session` that has been seen before gets its old name, if that is free. Call `keep` once a minute.
        """
        self._caller.check_writer()
        seat, lease = Seat(self._caller.acting_as(group), self._caller.project), secrets.token_hex(8)
        stem = "-".join(filter(None, map(_slug, (seat.group, seat.project or "")))) or "window"
        names = [f"{stem}-{number}" for number in range(1, _MAX_NUMBER + 1)]
        names[:0] = filter(None, [await self.name_of(session, seat.group)] if session else [])
        taken = await open_windows(self._engine.store)
        seats, is_agent = await self._get(together(seats_of(names), reads.are_members(AGENTS, names)))
        for name, its_seat, is_known in zip(names, seats, is_agent, strict=True):
            fits = its_seat == seat if its_seat else not is_known
            if fits and name not in taken and await self._lease(name, lease, seat):
                position = await self._collect(name, seat)
                await self._clear(name)  # in case the last window with this name was killed
                await self._remember(session, name, seat)
                return Window(name, lease, position)
        raise TooLarge(f"{_MAX_NUMBER} windows of {seat.group} are open in this project; close some")

    async def keep(self, lease: str, *, session: str | None = None) -> bool:
        """Extend the calling window's lease. False if it ran out, and another window has the name now."""
        name, seat = self._own()
        outcome = _HELD if await self._extend(name, lease, seat) else await self._lease(name, lease, seat)
        if outcome == _WAS_FREE:  # as after a laptop's sleep, when mail to its group may have had to wait
            await self._collect(name, seat)
        if outcome != _REFUSED:
            await self._remember(session, name, seat)
        return outcome != _REFUSED

    async def close(self, lease: str) -> None:
        """Free the calling window's path claims, and its name. Its other claims wait for its successor."""
        name, seat = self._own()
        if await self._lease(name, lease, seat):
            await self._clear(name)
            await self._lease(name, lease, seat, 0)

    async def note_edit(self, paths: Sequence[str]) -> Sequence[EditRow]:
        """Returns other open windows' recent edits of these files, if unclaimed, and tells each once."""
        self._caller.check_writer()
        return await self._edits.note(paths) if paths else []

    async def list(self) -> dict[str, Seat]:
        """The open windows of every project, by name."""
        return await open_windows(self._engine.store)

    async def find(self, name: str) -> Seat | None:
        """The group and project of a window's name, open or not."""
        known = self._engine.shared(_known_seats)
        if name not in known and (seat := (await self._get(seats_of([ids.agent(name, "name")])))[0]):
            if len(known) > _REMEMBERED_NAMES:
                known.clear()
            known[name] = seat
        return known.get(name)

    async def name_of(self, session: str, group: str | None = None) -> str | None:
        """The name that a host's session last had."""
        seat = Seat(self._caller.acting_as(group), self._caller.project) if group else self._own()[1]
        name = await self._engine.store.fetch(reads.string(_session_key(session, seat)))
        return name.decode() if name else None

    async def collect_for(self, name: str) -> None:
        """Gives a closed window's name the mail that waits for its group, as its next opening would."""
        if (seat := await self.find(name)) and await self._mail.has_news(seat):
            self._caller.check_writer()
            await self._collect(self._caller.acting_as(name), seat)

    def _own(self) -> tuple[str, Seat]:
        self._caller.check_writer()
        if self._caller.group is None:
            raise InvalidArgument("only a window can do this; use `bus.as_window(name)`")
        return self._caller.named(None), Seat(self._caller.group, self._caller.project)

    async def _lease(self, name: str, lease: str, seat: Seat, ttl_s: float = WINDOW_LEASE_S) -> int:
        store = self._engine.store
        arguments = (name, _member(name, lease, seat), int(ttl_s * 1000))
        until_ms = self._engine.views.now_ms() + int(ttl_s * 1000)
        command = _LEASE([store.prefix + OPEN, store.prefix + _LESSEES], arguments)
        if outcome := int(await store.call(*command)):
            if len(expiries := self._engine.shared(_expiries)) > _REMEMBERED_NAMES:
                expiries.clear()
            expiries[lease] = until_ms
        return outcome

    async def _extend(self, name: str, lease: str, seat: Seat) -> bool:
        """In one command, which is most of an idle window's cost. Only if the lease cannot have lapsed."""
        store, expiries = self._engine.store, self._engine.shared(_expiries)
        now_ms = self._engine.views.now_ms()
        if not _CLOCK_MARGIN_MS < expiries.get(lease, 0) - now_ms <= WINDOW_LEASE_S * 1000:
            return False
        until_ms = now_ms + WINDOW_LEASE_S * 1000
        with suppress(StoreFull):
            if await store.call(
                "ZADD", store.prefix + OPEN, "XX", "CH", until_ms, _member(name, lease, seat)
            ):
                expiries[lease] = until_ms
                return True
        return False

    async def _collect(self, name: str, seat: Seat) -> int:
        writer = Handle(self._engine, Caller(name)).writer
        while not (receipt := await writer.write_now(partial(self._mail.collect, name, seat))).result:
            pass
        return receipt.position

    async def _clear(self, name: str) -> None:
        async def decide() -> Change:
            snapshot = await self._claims.held_by(name)
            paths = [claim for claim in snapshot.value if claim.resource.startswith(resources.PATH)]
            return Change.join([claim.ending(snapshot) for claim in paths])

        await Handle(self._engine, Caller(name)).writer.write_now(decide)
        await self._engine.store.call("DEL", self._engine.store.prefix + edits_key(name))

    async def _remember(self, session: str | None, name: str, seat: Seat) -> None:
        if session:
            store = self._engine.store
            with suppress(Unavailable):  # a full Redis must not keep a window from opening
                await store.call("SET", store.prefix + _session_key(session, seat), name, "EX", _SESSION_S)


def _session_key(session: str, seat: Seat) -> str:
    return f"{keys.CACHE}window-of:{digest([session, *seat])}"
