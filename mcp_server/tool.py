"""A tool is a typed function of the bus. Its docstring is its description."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, Literal

from acmi_bus.mcp_server.arguments import Arguments

Reply = dict[str, Any] | bytes  # a JSON object without `ok`, or its text
Effect = Literal["reads", "adds", "overwrites"]


class Tool:
    def __init__(
        self, function: Callable[..., Awaitable[Reply]], effect: Effect, *, camel_case: bool
    ) -> None:
        self.name = function.__name__
        self.description = " ".join((inspect.getdoc(function) or "").split())
        self.effect = effect
        self.function = function
        self.arguments = Arguments(function, camel_case=camel_case)


class Tools(list[Tool]):
    """A module's tools. Parameters are written in snake_case; `camel_case` is how they are advertised."""

    def __init__(self, *, camel_case: bool = True) -> None:
        super().__init__()
        self._camel_case = camel_case

    def that[Function: Callable[..., Awaitable[Reply]]](
        self, effect: Effect
    ) -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            self.append(Tool(function, effect, camel_case=self._camel_case))
            return function

        return register
