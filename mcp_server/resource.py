"""A resource is a function of the bus and of the variables in its URI."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

_LONGEST_URI = 8_192  # fits the longest names, percent-encoded
_VARIABLE = re.compile(r"\\\{(\w+)\\\}")


@dataclass(frozen=True)
class Resource:
    uri: str  # may hold {variables}
    name: str
    description: str
    read: Callable[..., Awaitable[Any]]  # gives text, JSON as bytes, or a value to send as JSON
    mime_type: str = "application/json"

    @property
    def listing(self) -> dict[str, Any]:
        return {"name": self.name, "description": self.description, "mime_type": self.mime_type}

    def match(self, uri: str) -> dict[str, str] | None:
        if len(uri) > _LONGEST_URI:
            return None
        found = re.fullmatch(_VARIABLE.sub(r"(?P<\1>.+)", re.escape(self.uri)), uri, re.DOTALL)
        return None if found is None else {name: unquote(value) for name, value in found.groupdict().items()}
