"""An argument's type as hosts accept it: they reject unions and references, so it has exactly one type.

Pydantic could derive these, but only by building every tool's validator, which would slow the start.
"""

from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import WithJsonSchema
from pydantic.fields import FieldInfo

_KINDS = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


def flat_schema(annotation: Any) -> dict[str, Any]:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        stated = [note.json_schema for note in parts[1:] if isinstance(note, WithJsonSchema)]
        said = [note.description for note in parts[1:] if isinstance(note, FieldInfo) and note.description]
        flat = dict(stated[-1] or {}) if stated else flat_schema(parts[0])
        return {"description": said[-1]} | flat if said else flat
    if origin is Union:
        return flat_schema(parts[0])
    if origin is Literal:
        return {"enum": list(parts), "type": _KINDS[type(parts[0])]}
    items = {"items": flat_schema(parts[0])} if origin is list else {}
    return items | {"type": _KINDS[origin or annotation]}
