"""Turns what a model sent into a tool's Python arguments, and a tool's signature into a flat schema."""

import difflib
import inspect
from collections.abc import Callable, Mapping, Sequence, Sized
from functools import cached_property
from typing import Annotated, Any, NotRequired, TypedDict, get_args, get_type_hints

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    WithJsonSchema,
    with_config,
)
from pydantic.alias_generators import to_camel
from pydantic_core import from_json

from acmi_bus.mcp_server.flat_schema import flat_schema
from acmi_bus.schemas import limits
from acmi_bus.schemas.errors import InvalidArgument, TooLarge, quoted
from acmi_bus.schemas.values import TOO_DEEP, check_json


def doc(text: str) -> Any:
    """An argument's description, for the model that will read it."""
    return Field(description=text)


MaxBytes = Annotated[int, Field(ge=limits.MIN_REPLY_BYTES, le=limits.MAX_REPLY_BYTES)]
When = Annotated[str, doc("Such as 24h, or ISO 8601")]
Project = Annotated[str, doc("* for all")]
# Advertised as an object, which is what it mostly is; any JSON value is kept.
AnyJson = Annotated[Any, WithJsonSchema({"type": "object"})]
# `confirm: true` is a wrong confirmation rather than a wrong type, and `false` is none.
Confirm = Annotated[
    str, BeforeValidator(lambda value: {True: "true", False: ""}[value] if isinstance(value, bool) else value)
]

_SNAKE_EVERYWHERE = ("max_bytes",)
_CAMEL_EVERYWHERE = ("idempotency_key",)
# The SDK's arguments that tools know by another name.
_SYNONYMS = {
    "agent": ("agent_id",),
    "entities": ("keys",),
    "events": ("limit",),
    "memory_id": ("id",),
    "new_id": ("new_memory_id",),
    "old_id": ("old_memory_id",),
    "source": ("source_memory_id",),
    "target": ("target_memory_id",),
    "thread": ("thread_key",),
    "ttl_s": ("ttl",),
    "value": ("profile", "signals"),
    "wait_s": ("wait",),
    "work_id": ("id",),
}
# acmi-mcp takes these values for "not given", and models fill in unused arguments with them. An empty
# fence, resource or agent stays an error: to ignore one would widen what the call does.
_UNUSED: dict[str, Any] = {"limit": 0} | dict.fromkeys(
    (
        *("source", "kind", "correlation_id", "parent_correlation_id", "due", "tag", "since", "until"),
        *("session_id", "model_id", "thread_key", "role"),
    ),
    "",
)


def _spelling(name: str) -> str:
    return name.replace("_", "").lower()


class Arguments:
    """The parameters of a tool's function, after its first, which is the bus.

    `**options: Unpack[...]` adds that TypedDict's fields. `extra` collects arguments that have no parameter.
    """

    def __init__(
        self, function: Callable[..., Any], *, camel_case: bool, unlisted: Sequence[str] = ()
    ) -> None:
        self._camel_case = camel_case
        self._unlisted = unlisted
        _, *parameters = inspect.signature(function).parameters.values()
        self._types = {each.name: each.annotation for each in parameters}
        self._defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
        self._required = self._types.keys() - self._defaults.keys()
        if options := self._types.pop("options", None):
            self._types |= get_type_hints(get_args(options)[0], include_extras=True)
        self._keeps_extra = self._types.pop("extra", None) is not None
        self._python_names = {self._advertised_name(name): name for name in self._types}
        self._names = {spelt: name for name in self._python_names for spelt in (name, _spelling(name))}
        optional = (_UNUSED.keys() & self._types.keys()) - self._required
        self._unused = {self._advertised_name(name): _UNUSED[name] for name in optional}

    def spell(self, field: str) -> str:
        """An error's field, as this tool's callers know it."""
        known = [name for name in (field, *_SYNONYMS.get(field, ())) if name in self._types]
        return self._advertised_name(known[0]) if known else field

    def _advertised_name(self, name: str) -> str:
        is_camel = name in _CAMEL_EVERYWHERE or (self._camel_case and name not in _SNAKE_EVERYWHERE)
        return to_camel(name) if is_camel else name

    @cached_property
    def _adapter(self) -> TypeAdapter[dict[str, Any]]:
        fields = {
            name: self._types[python] if python in self._required else NotRequired[self._types[python]]
            for name, python in self._python_names.items()
        }
        shape = TypedDict("Arguments", fields)  # type: ignore[misc]
        return TypeAdapter(with_config(ConfigDict(allow_inf_nan=False))(shape))  # type: ignore[arg-type]

    @cached_property
    def schema(self) -> dict[str, Any]:
        properties = {name: flat_schema(self._types[python]) for name, python in self._python_names.items()}
        for name, schema in properties.items():
            default = self._defaults.get(self._python_names[name])
            if default and name != "max_bytes":
                schema["default"] = default
        required = [name for name, python in self._python_names.items() if python in self._required]
        return {"type": "object", "properties": properties} | ({"required": required} if required else {})

    @cached_property
    def advertised(self) -> dict[str, Any]:
        """A model reads the tool list with every request, so it leaves out what a model can do without."""
        properties = {
            name: {part: value for part, value in schema.items() if part != "default" or "enum" in schema}
            for name, schema in self.schema["properties"].items()
            if self._python_names[name] not in self._unlisted
        }
        return self.schema | {"properties": properties}

    @cached_property
    def _kinds(self) -> dict[str, str]:
        return {name: schema["type"] for name, schema in self.schema["properties"].items()}

    def parse(self, sent: Mapping[str, Any]) -> dict[str, Any]:
        _check_length(sent, "arguments")
        kinds, unused = self._kinds, self._unused
        given: dict[str, Any] = {}
        extra: dict[str, Any] = {}
        for sent_name, value in sent.items():
            name = self._names.get(sent_name) or self._names.get(_spelling(sent_name))
            if value is None:
                continue
            if name is None:
                if not self._keeps_extra:
                    raise InvalidArgument(self._unknown(sent_name))
                extra[check_json(sent_name, "argument name")] = value
                continue
            kind = kinds[name]
            if not (kind == "string" and type(value) is str and value.isascii()):
                value = _as_type(value, kind, name)
                if kind == "array" and isinstance(value, list):
                    _check_length(value, name)
            if name in unused and value == unused[name]:
                continue
            if name in given and given[name] != value:
                raise InvalidArgument("was given twice, in two spellings; give it once", field=name)
            given[name] = value
        try:
            valid = self._adapter.validator.validate_python(given)
        except ValidationError as error:
            raise InvalidArgument.from_validation(error) from None
        parsed = {self._python_names[name]: value for name, value in valid.items()}
        return parsed | {"extra": extra} if extra else parsed

    def _unknown(self, sent_name: str) -> str:
        nearest = difflib.get_close_matches(sent_name[:100], self._python_names, n=1)
        hint = f"did you mean {nearest[0]}?" if nearest else f"it takes {', '.join(self._python_names)}"
        return f"{quoted(sent_name)}: is not an argument of this tool; {hint}"


def _check_length(items: Sized, field: str) -> None:
    """Before any is looked at: a request has room for millions, and no other call runs meanwhile."""
    if len(items) > limits.ARGUMENT_ITEMS:
        raise TooLarge(f"has {len(items):,} items, over the limit of {limits.ARGUMENT_ITEMS:,}", field=field)


def _as_type(value: Any, kind: str, name: str) -> Any:
    """Models often send JSON as text, and an id as a number. Pydantic reads "10" and "false" itself."""
    if isinstance(value, str):
        if kind == "string":
            return check_json(value, name)
        opening = value.lstrip()[:1]
        if kind in ("object", "array") and opening in ("{", "["):
            try:
                return from_json(check_json(value, name))
            except ValueError as error:
                if "recursion" in str(error):
                    raise TooLarge(TOO_DEEP, field=name) from None
                if opening == "{" or kind == "array":
                    raise InvalidArgument(f"is not valid JSON: {error}", field=name) from None
        return [value] if kind == "array" else value
    if kind == "array" and type(value) is int:
        return [value]
    if isinstance(value, bool):
        if kind in ("integer", "number"):
            raise InvalidArgument("must be a number", field=name)
    elif kind == "string" and isinstance(value, int | float):
        return str(check_json(value, name))
    return value
