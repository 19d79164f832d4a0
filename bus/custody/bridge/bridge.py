"""Running the bridge, switching it, and saying how it stands."""

import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from acmi_bus.bus.core import Capability, Handle, Part
from acmi_bus.bus.core.caller import Caller
from acmi_bus.bus.core.outages import outlast_outages
from acmi_bus.bus.custody.bridge.follower import NOTIFIED, POLLING, Follower
from acmi_bus.bus.custody.bridge.intake import Intake
from acmi_bus.bus.custody.bridge.ledger import Ledger
from acmi_bus.bus.legacy.sharing import DUE, SWITCHED, Sharing, SharingState
from acmi_bus.schemas.errors import Conflict, Unavailable

logger = logging.getLogger(__name__)

_LOOKS = 5
_DESCRIPTIONS = {
    "unused": "no other program has been seen to write here",
    "noticed": "another program has written here, and what it posts reaches nobody; run `acmi-bus adopt`",
    "due": "adopted by an earlier release; `acmi-bus worker` or `acmi-bus adopt` switches it on",
    "on": "on, but nothing runs it; start `acmi-bus worker`, or `acmi-bus adopt --follow`",
    "notified": "on, and Redis tells it of each change",
    "polling": "on, and polling, which is slow after a silence; switch on keyspace notifications",
    "off": "off; `acmi-bus adopt --bridge on` switches it on",
}


def damage_report(vanished: int) -> str:
    return (
        f"{vanished:,} of ACMI's keys vanished at once, so the bridge has stopped logging deletions; "
        "`acmi-bus rebuild` restores them, and `acmi-bus adopt --accept-deletions` says that it was meant"
    )


@dataclass(slots=True)
class BridgeStatus:
    # "noticed": another program has written here, but the store has not been adopted.
    state: Literal["unused", "noticed", "due", "on", "off", "stopped"]
    running: Literal["notified", "polling"] | None  # how a process that runs it learns of changes
    vanished: int  # the keys that stopped it

    def __str__(self) -> str:
        if self.state == "stopped":
            return damage_report(self.vanished)
        return _DESCRIPTIONS[self.running or self.state]


class Bridge(Capability):
    """Turns what old programs write under ACMI's keys into events. `custody.adopt` switches it on."""

    _sharing = Part(Sharing)

    @cached_property
    def _anonymous(self) -> Handle:
        self._caller.check_operator()
        return Handle(self._engine, Caller())

    async def status(self) -> BridgeStatus:
        is_shared, switch, vanished = await self._sharing.state()
        if switch == DUE and not vanished:
            return BridgeStatus("due", None, 0)
        if switch != "on" and not vanished:
            return BridgeStatus("off" if switch else "noticed" if is_shared else "unused", None, 0)
        status = BridgeStatus("stopped" if vanished else "on", None, vanished)
        if await self._engine.listener.is_present(NOTIFIED):
            status.running = "notified"
        elif await self._engine.listener.is_present(POLLING):
            status.running = "polling"
        return status

    async def catch_up(self) -> int:
        """Log what other programs have done so far. Returns the events written: none unless they share."""
        return await self._take_in()

    async def try_to_catch_up(self) -> None:
        """For a backup or a repair, which must work even on a store that is full or damaged."""
        try:
            await self.catch_up()
        except Unavailable as error:
            logger.warning("the latest writes of old programs are not in the log yet: %s", error)

    async def accept_deletions(self) -> int:
        """Log every deletion, however many keys have vanished. Returns the events written."""
        events = await self._take_in(accepting_damage=True)
        await self._sharing.clear_damage()
        return events

    async def switch_on(self) -> None:
        """Whatever the log lacks then counts as news, so adopt a store first."""
        self._caller.check_operator()
        await self._sharing.switch_on()

    async def switch_off(self) -> int:
        """For when the last old program has gone. Returns the events that were still to be logged."""
        events = await self.catch_up()
        await self._sharing.switch_off()
        return events

    async def follow(self, *, raising: bool = False) -> None:
        """Until the bridge is switched off. Damage is logged, or with `raising` ends it with a Conflict."""
        reported = 0

        def report(state: SharingState) -> None:
            nonlocal reported
            if state.vanished and raising:
                raise Conflict(damage_report(state.vanished))
            if state.vanished and not reported:
                logger.error("%s", damage_report(state.vanished))
            reported = state.vanished

        await outlast_outages("the bridge", Follower(self._anonymous, report).run)

    async def until_wanted(self) -> None:
        """Until it is on, or due to be switched on by `custody.resume_adoption`."""
        with self._engine.listener.watch() as watch:
            while (await self._sharing.state()).switch not in ("on", DUE):
                await watch.wait([SWITCHED])

    async def _take_in(self, *, accepting_damage: bool = False) -> int:
        handle, ledger, events = self._anonymous, Ledger(), 0
        if not (await self._sharing.state()).is_shared:
            return 0
        names = None
        for _ in range(_LOOKS):
            intake = Intake(handle, ledger, window=0, deleting=True, accepting_damage=accepting_damage)
            await intake.run(names)
            events += intake.events
            if not (names := intake.overtaken):
                break
        return events
