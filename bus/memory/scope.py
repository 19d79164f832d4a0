"""Which memories a recall may return, and how many."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from acmi_bus.bus.memory import records
from acmi_bus.bus.memory.periods import Period
from acmi_bus.bus.memory.spelling import same_context
from acmi_bus.schemas import memory as schema
from acmi_bus.schemas.errors import InvalidArgument
from acmi_bus.schemas.values import check_count


class Scope(NamedTuple):
    context: str | None
    strict: bool
    limit: int
    token_budget: int | None
    limit_requested: int
    project: str | None
    period: Period | None

    @classmethod
    def checked(
        cls,
        context: str | None,
        strict: bool,
        limit: int,
        token_budget: int | None,
        project: str | None,
        period: Period | None = None,
    ) -> Self:
        if token_budget is not None and token_budget <= 0:
            raise InvalidArgument("must be above 0; leave it out for no budget", field="token_budget")
        applied = check_count(limit, "limit", schema.RECALLED_ITEMS)
        return cls(records.checked_context(context), strict, applied, token_budget, limit, project, period)

    @property
    def bounds(self) -> tuple[str | None, bool, str | None, Period | None]:
        """The arguments of `Index.admitted`."""
        return self.context, self.strict, self.project, self.period

    def admits(self, context: str | None) -> bool:
        return same_context(context, self.context) or (not self.strict and None in (context, self.context))


class NeighborOptions(NamedTuple):
    edge_types: set[str] | None
    depth: int
    neighbor_limit: int

    @classmethod
    def checked(cls, edge_types: Sequence[str] | None, depth: int, neighbor_limit: int) -> Self:
        for field, value in (("depth", depth), ("neighbor_limit", neighbor_limit)):
            if value < 0:
                raise InvalidArgument("must be 0 or more", field=field)
        types = {edge_types} if isinstance(edge_types, str) else set(edge_types or ())
        return cls(types or None, depth, neighbor_limit)
