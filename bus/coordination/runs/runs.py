"""The calls behind `acmi-bus run`. Each acts as the caller's own agent."""

from collections.abc import Callable

from acmi_bus.bus.coordination.claims.holdings import FREED
from acmi_bus.bus.coordination.claims.results import Candidate, Claim
from acmi_bus.bus.coordination.presence import Presence
from acmi_bus.bus.coordination.runs.attempts import Attempts, Ended, Ending
from acmi_bus.bus.coordination.runs.mail import TakenMail, UnseenMail
from acmi_bus.bus.coordination.runs.outlook import Outlook
from acmi_bus.bus.coordination.work.queue import DUE_TIMES
from acmi_bus.bus.core import Capability, Part
from acmi_bus.bus.core.listener import Watch
from acmi_bus.bus.mail.inbox import Message
from acmi_bus.bus.mail.keys import inbox_name

_LOOK_AGAIN_MS = 2_000  # nothing announces that a window has closed, or that mail may be tried again


class Runs(Capability):
    """For a program that starts commands for an agent's work and mail."""

    _attempts = Part(Attempts)
    _mail = Part(UnseenMail)
    _outlook = Part(Outlook)
    _presence = Part(Presence)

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
        return await self._outlook.expects_work(ready_now, only)

    async def wait(self, watch: Watch) -> None:
        """Until there may be more to take. `watch` is `bus.log.watch()`, opened before the last look."""
        agent = self._caller.named(None)
        await self._presence.note_seen(agent)
        snapshot = await self._read(DUE_TIMES)
        left_ms = [at - snapshot.now_ms for at in snapshot.value if at and at > snapshot.now_ms]
        await watch.wait([FREED, inbox_name(agent)], min([*left_ms, _LOOK_AGAIN_MS]) / 1000)
