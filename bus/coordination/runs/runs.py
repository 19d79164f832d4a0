"""The calls behind `acmi-bus run`. Each acts as the caller's own agent."""

from collections.abc import Callable

from acmi_bus.bus.coordination.claims.holdings import FREED
from acmi_bus.bus.coordination.claims.results import Candidate, Claim
from acmi_bus.bus.coordination.presence import Presence
from acmi_bus.bus.coordination.runs.attempts import Attempts, Ended, Ending
from acmi_bus.bus.coordination.runs.expected_work import ExpectedWork
from acmi_bus.bus.coordination.runs.mail import TakenMail, UnseenMail
from acmi_bus.bus.coordination.windows import Windows
from acmi_bus.bus.coordination.work.queue import DUE_TIMES
from acmi_bus.bus.core import Capability, Part
from acmi_bus.bus.core.listener import DEADLINES, Watch
from acmi_bus.bus.mail.inbox import Inbox, Message
from acmi_bus.bus.mail.keys import inbox_name
from acmi_bus.schemas.coordination import ALIVE_MS

_SOON_MS = 2_000
_IDLE_MS = ALIVE_MS - 60_000  # each look also shows that the agent is alive


class Runs(Capability):
    """For a program that starts commands for an agent's work and mail."""

    _attempts = Part(Attempts)
    _mail = Part(UnseenMail)
    _expected_work = Part(ExpectedWork)
    _presence = Part(Presence)
    _windows = Part(Windows)

    async def unseen_mail(self) -> list[Message]:
        """The oldest direct mail that no live window will see."""
        return await self._mail.waiting()

    async def take_mail(self, *, ttl_s: float) -> TakenMail | None:
        """Claim that mail. None if there is none, another runner has it, or it is backing off.

        Call it again only after `end_mail`.
        """
        return await self._mail.take(ttl_s)

    async def hold(self, claim: Claim) -> bool:
        """Renew a claim until it ends. True if that is because its item is done, and False if it is lost."""
        return await self._attempts.hold(claim)

    async def end_item(self, claim: Claim, ending: Ending, *, done_on_success: bool = False) -> Ended:
        """Post how the command ended, and in the same write finish the item or give it back."""
        return await self._attempts.end(claim, ending, done_on_success)

    async def end_mail(self, mail: TakenMail, ending: Ending) -> Ended:
        """Post how the command ended. A message is passed over after three failures, and a person asked."""
        return await self._mail.end(mail, ending)

    async def expects_work(
        self, *, ready_now: bool = False, only: Callable[[Candidate], bool] | None = None
    ) -> bool:
        """Whether an item of the agent's is ready, backing off, with a runner, or behind one under way."""
        return await self._expected_work.expects_work(ready_now, only)

    async def wait(self, watch: Watch, *, briefly: bool = False) -> None:
        """Until there may be more to take. `watch` is `bus.log.watch()`, opened before the last look.

        With `briefly` it returns within seconds, for a caller that also waits for something else.
        """
        agent = self._caller.named(None)
        await self._presence.note_seen(agent)
        # Nothing announces that the reader of waiting mail has gone, or that the mail may be tried again.
        briefly = briefly or bool(
            (await Inbox(self._handle, None).read(limit=1, order="direct_only")).messages
        )
        snapshot, seat = await self._read(DUE_TIMES), await self._windows.find(agent)
        left_ms = [at - snapshot.now_ms if at > snapshot.now_ms else _SOON_MS for at in snapshot.value if at]
        names = [FREED, DEADLINES, inbox_name(agent), inbox_name(seat.group if seat else agent)]
        await watch.wait(names, min([*left_ms, _SOON_MS if briefly else _IDLE_MS]) / 1000)
