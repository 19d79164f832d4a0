"""Reads the items of a plan, as a caller gives them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from acmi_bus.bus.coordination.work.dependencies import checked_dependencies, checked_id
from acmi_bus.schemas.errors import BusError, InvalidArgument


class PlanItem(NamedTuple):
    number: int
    id: str
    profile: dict[str, Any]
    signals: Any
    needed: list[str]


@contextmanager
def in_item(number: int) -> Iterator[None]:
    """So that an error says which item of the plan it is about."""
    try:
        yield
    except BusError as error:
        raise error.within(f"items.{number}") from None


def checked_plan(items: Sequence[Mapping[str, Any]]) -> dict[str, PlanItem]:
    """By id, in the order given."""
    if isinstance(items, str) or not items:
        raise InvalidArgument("must be a list with at least one item", field="items")
    planned: dict[str, PlanItem] = {}
    for number, given in enumerate(items):
        with in_item(number):
            if (item := _plan_item(number, given)).id in planned:
                raise InvalidArgument(f"{item.id!r} is given twice", field="id")
            planned[item.id] = item
    return planned


def _plan_item(number: int, item: Any) -> PlanItem:
    if not isinstance(item, Mapping):
        raise InvalidArgument("must be an object, with an id and a title")
    fields = dict(item)
    given_id, signals = fields.pop("id", None), fields.pop("signals", None)
    work_id = checked_id(given_id, "id")
    needed = {*checked_dependencies(fields.pop("depends_on", None) or ())}
    needed |= {*checked_dependencies(fields.pop("dependsOn", None) or ())}
    if not isinstance(profile := fields.pop("profile", None) or {}, Mapping):
        raise InvalidArgument("must be an object", field="profile")
    return PlanItem(number, work_id, dict(profile) | fields, signals, sorted(needed))
