"""JSON that a command is given: in an argument, in a file or on stdin."""

import json
import sys
from pathlib import Path
from typing import Any

from acmi_bus.schemas.errors import InvalidArgument


def json_argument(text: str, name: str) -> Any:
    """JSON typed on the command line, or read from stdin if it is `-`."""
    return _parsed(sys.stdin.buffer.read() if text == "-" else text, name)


def json_file(file: str, name: str) -> Any:
    try:
        return _parsed(sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes(), name)
    except OSError as error:
        raise InvalidArgument(f"cannot read {file}: {error.strerror}", field=name) from None


def _parsed(text: str | bytes, name: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidArgument(f"is not valid JSON: {error}", field=name) from None
