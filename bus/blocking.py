"""The SDK for code that is not async: the same Bus, run on an event loop in another thread."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, ExitStack, contextmanager, suppress
from dataclasses import fields, is_dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from anyio.from_thread import BlockingPortal, start_blocking_portal

from acmi_bus.bus.client import Bus
from acmi_bus.bus.core import Capability
from acmi_bus.bus.redis.settings import Settings

if TYPE_CHECKING:
    from acmi_bus.bus.blocking_types import TypedParts
else:
    TypedParts = object


class Blocking:
    """Stands for an object of the SDK: calls wait for their result, `async for` becomes `for`,
    and `async with` becomes `with`."""

    def __init__(self, target: Any, portal: BlockingPortal) -> None:
        self._target = target
        self._portal = portal

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._target, name)
        return partial(self._call, attribute) if inspect.ismethod(attribute) else self._wrap(attribute)

    def __iter__(self) -> Iterator[Any]:
        return self._iterate(aiter(self._target))

    def __dir__(self) -> list[str]:
        return dir(self._target)

    def __repr__(self) -> str:
        return repr(self._target)

    def _call(self, method: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        return self._wrap(self._wait(partial(method, *arguments, **options)))

    def _wait(self, function: Callable[[], Any]) -> Any:
        future = self._portal.start_task_soon(function)
        try:
            return future.result()
        finally:
            future.cancel()  # it is still running only after Ctrl-C

    def _wrap(self, value: Any) -> Any:
        if isinstance(value, AsyncIterator):
            return self._iterate(value)
        if isinstance(value, Bus):
            return BlockingHandle(value, self._portal)
        if isinstance(value, Capability) or _has_async_parts(type(value)):
            return Blocking(value, self._portal)
        if isinstance(value, AbstractAsyncContextManager):
            return self._enter(value)
        if isinstance(value, list) and value and _has_async_parts(type(value[0])):
            return list(map(self._wrap, value))
        if is_dataclass(value) and not isinstance(value, type):  # such as a page of messages
            parts = {field.name: getattr(value, field.name) for field in fields(value)}
            wrapped = {name: new for name, part in parts.items() if (new := self._wrap(part)) is not part}
            return replace(value, **wrapped) if wrapped else value
        return value

    def _iterate(self, items: Any) -> Iterator[Any]:
        end, idle = object(), asyncio.Lock()

        async def following() -> Any:
            async with idle:
                return await anext(items, end)

        async def close() -> None:
            async with idle:
                await items.aclose()

        try:
            while (item := self._wait(following)) is not end:
                yield self._wrap(item)
        finally:
            with suppress(RuntimeError):  # the bus was closed first
                self._portal.call(close)

    @contextmanager
    def _enter(self, context: AbstractAsyncContextManager[Any]) -> Iterator[Any]:
        with self._portal.wrap_async_context_manager(context) as entered:
            yield self._wrap(entered)


def _has_async_parts(kind: type) -> bool:
    is_ours = kind.__module__.startswith("acmi_bus.")
    return is_ours and any(map(inspect.iscoroutinefunction, vars(kind).values()))


class BlockingHandle(Blocking, TypedParts):
    def __init__(self, bus: Bus, portal: BlockingPortal) -> None:
        super().__init__(bus, portal)
        self.later: Bus = bus  # its calls, unawaited, are the items of `batch`

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """A handle from `as_agent` only borrows the connections."""


class BlockingBus(BlockingHandle):
    """Has everything that Bus has. Use it as `with BlockingBus.connect() as bus`; threads may share it."""

    def __init__(self, open_bus: Callable[[], AbstractAsyncContextManager[Bus]]) -> None:
        with ExitStack() as stack:
            portal = stack.enter_context(start_blocking_portal())
            stack.callback(portal.call, portal.stop, True)  # cancels what other threads still wait for
            bus = stack.enter_context(portal.wrap_async_context_manager(open_bus()))
            self._closing = stack.pop_all()
        super().__init__(bus, portal)

    @classmethod
    def connect(
        cls,
        url: str | None = None,
        *,
        tenant: str | None = None,
        agent: str | None = None,
        project: str | None = None,
        settings: Settings | None = None,
    ) -> Self:
        return cls(partial(Bus.connect, url, tenant=tenant, agent=agent, project=project, settings=settings))

    @classmethod
    def temporary(cls, *, agent: str | None = None) -> Self:
        return cls(partial(Bus.temporary, agent=agent))

    def close(self) -> None:
        self._closing.close()
