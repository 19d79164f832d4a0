"""Consumers: your own code, given every event of the log in order, at least once."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, TypedDict, Unpack

import anyio.to_thread

from acmi_bus.bus.consumers import keys, notifiers, notion_state, webhooks
from acmi_bus.bus.consumers.delivery import CaughtUp, Delivery, Retries
from acmi_bus.bus.consumers.progress import ConsumerState, Parked, Progress, Start, check_name
from acmi_bus.bus.consumers.runner import LEASE_S, Runner
from acmi_bus.bus.consumers.selection import Patterns, Selection
from acmi_bus.bus.consumers.webhooks import Webhook, WebhookFeed, Webhooks
from acmi_bus.bus.core import Capability, Entry, Part
from acmi_bus.bus.redis import reads
from acmi_bus.schemas.errors import Conflict, InvalidArgument, NotFound, Unavailable, quoted

_LONGEST_PAUSE_S = 60


class ConsumerOptions(TypedDict, total=False):
    types: Patterns  # such as "timeline.appended" or "memory.*"; by default all
    entities: Patterns  # such as "thread:releases" or "work:*"; by default all, and events of no entity
    start: Start  # where a new consumer begins; by default "beginning"
    attempts: int | None  # before an event is parked; by default 5. None: never park
    backoff_s: float  # the first pause, which doubles up to a minute; by default 0.5
    timeout_s: float | None  # after which an async handler is cancelled, and has failed; by default 600
    follow: bool  # False: return once the events that exist now are delivered
    lease_s: float  # how long a runner that died keeps a standby waiting; by default 15


class ConsumerStatus(TypedDict):
    name: str
    position: int  # nothing up to here is owed to it, except what it has parked
    lag: int  # events of the log past `position`
    lag_s: float  # the age of the first of them
    parked: int
    running: bool
    disabled: bool  # by an answer of 410, or by a restore from elsewhere; `retry` enables it again
    error: str | None  # why it is held up


class Consumers(Capability):
    """Your own code, given every event of the log in order, at least once."""

    _webhooks = Part(Webhooks)
    _webhook_feed = Part(WebhookFeed)

    async def run(
        self, name: str, handler: Callable[[Entry], object], **options: Unpack[ConsumerOptions]
    ) -> None:
        """Call `handler` with each event, until cancelled. A second runner of one name stands by.

        If it raises, the event is tried again and at last parked. A plain function runs in a thread.
        """
        await self._run(name, _awaitable(handler), None, options)

    async def run_batches(
        self, name: str, handler: Callable[[Sequence[Entry]], object], **options: Unpack[ConsumerOptions]
    ) -> None:
        """Like `run`, with up to 1,000 events a call. The events of a batch that fails come again singly."""
        deliver_all = _awaitable(handler)
        await self._run(name, lambda entry: deliver_all([entry]), deliver_all, options)

    async def _run(
        self,
        name: str,
        deliver: Callable[[Entry], Awaitable[object]],
        deliver_all: Callable[[Sequence[Entry]], Awaitable[object]] | None,
        options: ConsumerOptions,
    ) -> None:
        self._caller.check_writer()
        if unknown := options.keys() - ConsumerOptions.__optional_keys__:
            raise InvalidArgument("is not an argument of this call", field=unknown.pop())
        if not 0.1 <= (lease_s := options.get("lease_s", LEASE_S)) <= 86_400:
            raise InvalidArgument("must be from 0.1 to 86,400 seconds", field="lease_s")
        progress = Progress(self._engine, check_name(name))
        selection = Selection(self._handle, options.get("types"), options.get("entities"))
        attempts, backoff_s = options.get("attempts", 5), options.get("backoff_s", 0.5)
        retries = Retries(attempts, backoff_s, 2, _LONGEST_PAUSE_S, options.get("timeout_s", 600))
        delivery = Delivery(self._handle, progress, selection.read, retries, deliver, deliver_all)
        runner = Runner(self._engine, progress, delivery.step, lease_s)
        await runner.run(options.get("start", "beginning"), follow=options.get("follow", True))

    async def run_notion_mirror(
        self, make_mirror: Callable[[notion_state.NotionState], notion_state.Mirror]
    ) -> None:
        """What a worker does for the Notion mirror: a consumer that also writes a row at each step."""
        self._caller.check_operator()
        mirror = make_mirror(notion_state.NotionState(self._engine))
        progress = Progress(self._engine, notion_state.CONSUMER)
        read = Selection(self._handle, None, None).read
        retries = Retries(None, 0.5, 2, _LONGEST_PAUSE_S)
        delivery = Delivery(self._handle, progress, read, retries, lambda e: mirror.note([e]), mirror.note)
        read_to = 0  # catch up to here before the next write; one batch per slow write would fall behind

        async def step(state: ConsumerState) -> float | CaughtUp:
            nonlocal read_to
            noted = await delivery.step(state)
            if noted == 0 and state.position < read_to:
                return 0
            pause_s = await mirror.write_next()
            read_to = await self._engine.log.head()
            return noted if pause_s is None else pause_s

        await Runner(self._engine, progress, step).run("beginning")

    async def report_error(self, name: str, error: str) -> None:
        """Have `list` show why this process cannot run a consumer, until some process does."""
        self._caller.check_operator()
        progress = Progress(self._engine, name)
        if name == notion_state.CONSUMER:  # it may never have run
            await progress.create(await progress.trail_at("beginning"))
        if (state := await progress.load()) and not state.is_disabled and not await progress.is_running():
            await progress.save(state, state.trail[0], state.failure_with(error, 0))

    async def parked(self, name: str) -> Sequence[Parked]:
        """Oldest first. `bus.log.read(position - 1, 1)` gives the event itself."""
        progress, _ = await self._find(name)
        return await progress.parked()

    async def retry(self, name: str, *positions: int) -> int:
        """Have the runner try these parked events once more; without any, all of them, and whatever it is
        pausing at. Returns how many are parked among them."""
        self._caller.check_writer()
        progress, state = await self._find(name)
        chosen = await _choose(progress, positions)
        await progress.ask_retry(chosen)
        if state.failure and not positions:
            await progress.save(state, state.trail[0], state.failure._replace(retry_at_s=0))
        await progress.wake()
        return len(chosen)

    async def discard(self, name: str, *positions: int) -> int:
        """Give up on these parked events, or on all. They stay in the log."""
        self._caller.check_writer()
        progress, _ = await self._find(name)
        chosen = await _choose(progress, positions)
        await progress.unpark(chosen)
        return len(chosen)

    async def reset(self, name: str, start: Start) -> int:
        """Move the checkpoint, also while the consumer runs. Returns the new position."""
        self._caller.check_writer()
        progress, _ = await self._find(name)
        trail = await progress.trail_at(start)
        await progress.reset(trail)
        # Parked events past the new checkpoint will be delivered again anyway.
        parked = [note["position"] for note in await progress.parked()]
        await progress.unpark([position for position in parked if position > trail[0].position])
        await progress.wake()
        return trail[0].position

    async def remove(self, name: str) -> None:
        """Forget a consumer's checkpoint and parked events."""
        self._caller.check_writer()
        progress, _ = await self._find(name)
        if any(webhook.consumer == name for webhook in await self._webhooks.list()):
            raise InvalidArgument(f"{name!r} is a webhook; use `acmi-bus webhook remove`", field="name")
        if name.startswith(f"{notifiers.COMMAND}:"):
            raise InvalidArgument(f"{name!r} is a notifier; use `acmi-bus notify remove`", field="name")
        if await progress.is_running():
            raise Conflict(f"the consumer {name!r} is running; stop it first", field="name")
        if name == notion_state.CONSUMER:
            await notion_state.NotionState(self._engine).forget()
        await progress.forget()

    async def list(self) -> Sequence[ConsumerStatus]:
        """Every consumer by name, with the webhooks and the Notion mirror."""
        names = sorted(await self._engine.store.fetch(reads.names("HKEYS", keys.CONSUMERS)))
        hooks = {webhook.consumer: webhook for webhook in await self._webhooks.list()}
        rows = await asyncio.gather(*(self._status(name, hooks.get(name)) for name in names))
        return [row for row in rows if row is not None]

    async def _status(self, name: str, webhook: Webhook | None) -> ConsumerStatus | None:
        progress = Progress(self._engine, name)
        if (state := await progress.load()) is None:
            return None
        log = self._engine.log
        position, error = state.position, state.failure.error if state.failure else None
        head = await log.head()
        if webhook is not None:
            with suppress(Unavailable):  # the views are far behind, so report the webhook's own checkpoint
                position = await self._webhook_feed.reached(webhook, position, head)
        elif name == notion_state.CONSUMER:
            oldest, notion_error = await notion_state.NotionState(self._engine).backlog()
            position, error = min(position, oldest - 1 if oldest else position), error or notion_error
        now_ms = await self._engine.store.fetch(reads.CLOCK_MS)
        return {
            "name": name,
            "position": position,
            "lag": max(head - position, 0),
            "lag_s": await log.age_s(position + 1, now_ms) if position < head else 0.0,
            "parked": state.parked,
            "running": await progress.is_running(),
            "disabled": state.is_disabled,
            "error": error,
        }

    async def _find(self, name: str) -> tuple[Progress, ConsumerState]:
        check_name(name.removeprefix(f"{webhooks.COMMAND}:").removeprefix(f"{notifiers.COMMAND}:"))
        progress = Progress(self._engine, name)
        if (state := await progress.load()) is None:
            raise NotFound(f"there is no consumer {quoted(name)}; see `acmi-bus consumer list`", field="name")
        return progress, state


async def _choose(progress: Progress, positions: Sequence[int]) -> Sequence[int]:
    parked = {note["position"] for note in await progress.parked()}
    if missing := set(positions) - parked:
        raise NotFound(f"{progress.name!r} has no parked event at {quoted(min(missing))}", field="position")
    return sorted(set(positions) or parked)


def _awaitable(handler: Callable[[Any], object]) -> Callable[[Any], Awaitable[object]]:
    if not callable(handler):
        raise InvalidArgument("must be a function", field="handler")
    if inspect.iscoroutinefunction(handler):
        return handler

    async def in_thread(argument: Any) -> object:
        result = await anyio.to_thread.run_sync(handler, argument)
        return await result if inspect.isawaitable(result) else result

    return in_thread
