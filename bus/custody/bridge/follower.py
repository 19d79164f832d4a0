"""Keeps the log up with other programs: it hears which keys have changed, and looks at those."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection
from contextlib import AsyncExitStack, suppress

from redis.exceptions import RedisError

from acmi_bus.bus.core import Handle
from acmi_bus.bus.core.listener import ANYTHING
from acmi_bus.bus.custody.bridge.drift import WINDOW
from acmi_bus.bus.custody.bridge.intake import Intake, is_bridged
from acmi_bus.bus.custody.bridge.ledger import Ledger
from acmi_bus.bus.legacy import notifications, polling
from acmi_bus.bus.legacy.key_names import is_timeline
from acmi_bus.bus.legacy.notifications import Notifications, own_connection
from acmi_bus.bus.legacy.sharing import SWITCHED, Sharing, SharingState
from acmi_bus.schemas.errors import StoreFull, Unavailable

logger = logging.getLogger(__name__)

NOTIFIED, POLLING = "bridge:notified", "bridge:polling"  # the names under which one is present

_GATHER_S = 0.05
# Deletions wait until none has been seen for this long, so that a sweep of many is judged whole.
_SETTLE_S = 0.5
_RECONNECT_S = 0.5
_FULL_S = 30
_BUSY_FOR_MS = 600_000
_AUDIT_S = 3_600
_AUDIT_COMMANDS_A_DAY = 500
_MEMBERS_PER_COMMAND = 500


class Follower:
    def __init__(self, handle: Handle, on_state: Callable[[SharingState], None]) -> None:
        self._handle = handle
        self._engine = handle.engine
        self._sharing = handle.part(Sharing)
        self._on_state = on_state
        self._ledger = Ledger()
        self._woken = asyncio.Event()
        self._changed: set[str] = set()
        self._has_missed = False  # any key may have changed
        self._shrunk: set[str] = set()
        self._shrunk_at_s = 0.0
        self._active_at_s = self._audited_at_s = time.monotonic()
        self._is_polling = False

    async def run(self) -> None:
        """Until the bridge is switched off. It may be run again after an outage."""
        self._shrunk.clear()
        tasks = [
            asyncio.create_task(work()) for work in (self._listen, self._until_off, self._process_changes)
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        except StoreFull as error:
            logger.warning("the bridge is waiting for room: %s", error)
            await asyncio.sleep(_FULL_S)  # each new start looks at every key
            raise
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _until_off(self) -> None:
        with self._engine.listener.watch() as watch:
            was_damaged = False
            while (state := await self._sharing.state()).is_followed:
                self._on_state(state)
                if was_damaged and not state.vanished:
                    self._note_changes(None)
                was_damaged = bool(state.vanished)
                await watch.wait([SWITCHED])

    def _note_changes(self, names: list[str] | None) -> None:
        self._has_missed |= names is None
        self._changed.update(filter(is_bridged, names or ()))
        if self._has_missed or self._changed:
            self._woken.set()

    async def _listen(self) -> None:
        store, present_as = self._engine.store, self._engine.listener.present_as
        while True:
            try:
                async with own_connection(store) as connection:
                    heard = Notifications(store, connection)
                    self._is_polling = not await heard.subscribe()
                    if not self._is_polling:
                        self._note_changes(None)
                        async with present_as(NOTIFIED):
                            await heard.relay(self._note_changes)
                if self._is_polling:
                    async with present_as(POLLING):
                        await self._poll()
            except (RedisError, Unavailable, TimeoutError) as error:
                logger.info("the bridge lost its connection: %s", error)
            await asyncio.sleep(_RECONNECT_S)

    async def _poll(self) -> None:
        """Returns once the server has notifications."""
        store, asked_s = self._engine.store, time.monotonic()
        async with AsyncExitStack() as stack:
            watch = stack.enter_context(self._engine.listener.watch())
            poller, is_first = polling.Poller(store, is_bridged, stack), True
            while True:
                since_ms = self._engine.views.now_ms() - _BUSY_FOR_MS
                busy = [key for key, at_ms in self._ledger.written_at_ms.items() if at_ms > since_ms]
                if await poller.poll(self._ledger.keys(), busy, self._note_changes):
                    self._active_at_s = time.monotonic()
                if is_first:
                    self._note_changes(None)
                is_first, now_s = False, time.monotonic()
                if now_s - asked_s > notifications.ASK_AGAIN_S:
                    if await notifications.has_keyspace_notifications(store):
                        return
                    asked_s = now_s
                await asyncio.sleep(shortest_s := polling.pause_s(0, poller.commands))
                # A write on the bus ends a silence, since an old program may be about to answer it.
                pause_s = polling.pause_s(now_s - self._active_at_s, poller.commands)
                await watch.wait([ANYTHING], pause_s - shortest_s)

    async def _process_changes(self) -> None:
        while True:
            due_s = self._shrunk_at_s + _SETTLE_S if self._shrunk else self._audit_due_s()
            with suppress(TimeoutError):
                async with asyncio.timeout(None if due_s is None else due_s - time.monotonic()):
                    await self._woken.wait()
                await asyncio.sleep(_GATHER_S)
            self._woken.clear()
            changed, self._changed, now_s = self._changed, set(), time.monotonic()
            if self._has_missed or now_s >= (self._audit_due_s() or float("inf")):
                has_missed, self._has_missed, self._audited_at_s = self._has_missed, False, now_s
                if has_missed:  # so that what waits is not held up by reading every timeline whole
                    await self._take_in(None, window=1)
                await self._take_in(None, window=0)
            elif changed:
                await self._take_in_changed(changed)
            if self._shrunk and time.monotonic() >= self._shrunk_at_s + _SETTLE_S:
                await self._log_deletions()

    async def _log_deletions(self) -> None:
        """Logs the deletions that wait, unless more keys have gone that we have yet to hear of."""
        vanished, _ = await self._sharing.vanished()
        if vanished <= self._shrunk:
            shrunk, self._shrunk = self._shrunk, set()
            await self._take_in(list(filter(is_bridged, shrunk)), window=0, deleting=True)
        else:
            self._shrunk |= vanished
            self._shrunk_at_s = time.monotonic()

    async def _take_in_changed(self, changed: set[str]) -> None:
        """Nearly every change to a timeline shows in its size or its last member. If none does, read more."""
        intake = await self._take_in(changed, window=1)
        if self._is_polling and (intake.events or intake.shrunk or intake.explained & changed):
            return  # a poll tells only that one of these keys has changed
        if timelines := list(filter(is_timeline, changed - intake.explained)):
            await self._take_in(timelines, window=WINDOW)

    def _audit_due_s(self) -> float | None:
        """Reading every timeline whole finds what its size and its newest members do not show."""
        if self._active_at_s <= self._audited_at_s:
            return None
        commands = sum(2 + len(held) / _MEMBERS_PER_COMMAND for held in self._ledger.sorted_sets.values())
        return self._audited_at_s + max(_AUDIT_S, commands * 86_400 / _AUDIT_COMMANDS_A_DAY)

    async def _take_in(self, names: Collection[str] | None, *, window: int, deleting: bool = False) -> Intake:
        intake = await Intake(self._handle, self._ledger, window=window, deleting=deleting).run(names)
        if intake.events or (names is not None and not self._is_polling):
            self._active_at_s = time.monotonic()
        self._note_changes(list(intake.overtaken))
        if deleting:
            self._on_state(await self._sharing.state())
        elif not intake.sharing.vanished and not intake.shrunk <= self._shrunk:
            self._shrunk |= intake.shrunk
            self._shrunk_at_s = time.monotonic()
        return intake
