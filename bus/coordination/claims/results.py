"""What a caller is told about a claim."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from acmi_bus.bus.coordination.claims.holdings import Holding, fence_of
from acmi_bus.bus.core import Entry, Snapshot
from acmi_bus.schemas.coordination import BoardRow, ClaimAcquired, ClaimReleased, NextItem
from acmi_bus.schemas.times import iso


class Candidate(NamedTuple):
    """A work item that `next` may take."""

    work_id: str
    creator: str | None  # the author of the write that created it
    created: int  # the position of that write
    failed_attempts: int


@dataclass
class Claim:
    """True if granted. Otherwise `reason` says why not, and `holder` who is in the way."""

    granted: bool
    resource: str | None = None
    project: str | None = None
    holder: str | None = None
    fence: str | None = None
    expires_at: int | None = None
    position: int = 0
    reason: str | None = None
    item: NextItem | None = None  # from `next`
    replaced: Sequence[str] = ()  # the resources whose claims a takeover ended
    paths: Sequence[str] = ()  # claimed together with it
    warning: str | None = None  # it was granted, but see this
    waiting: Sequence[BoardRow] = ()  # when `next` finds nothing: the first items that it could not take
    candidate: Candidate | None = None  # from `next`
    lost: bool = False  # set by `hold` and `keep`
    ttl_s: float = field(default=0, repr=False)

    def __bool__(self) -> bool:
        return self.granted

    def summary(self) -> dict[str, Any]:
        """As a tool or a command reports it."""
        always = ("granted", "resource", "holder", "fence", "expires_at", "position")
        if_any = ("project", "reason", "replaced", "paths", "warning", "waiting")
        return {
            name: value for name, value in vars(self).items() if name in always or (name in if_any and value)
        }


@dataclass(frozen=True)
class Released:
    resource: str | None
    released: bool  # False if the claim had already ended
    position: int


def granted_by(entry: Entry) -> Claim:
    data = entry.data
    return Claim(
        True,
        data["resource"],
        data.get("project"),
        data["holder"],
        data.get("fence") or fence_of(entry),
        entry.at + data["ttl_ms"],
        entry.position,
        ttl_s=data["ttl_ms"] / 1000,
    )


def already_held(held: Holding) -> Claim:
    term = held.holder, held.fence, held.expires_at
    return Claim(True, held.resource, held.project, *term, ttl_s=held.ttl_ms / 1000)


def replaced_in(entries: Sequence[Entry]) -> list[str]:
    """The resources whose claims a takeover ended."""
    return [entry.data["resource"] for entry in entries if entry.type == ClaimReleased.event_type]


def refused(wanted: ClaimAcquired, rival: Holding, snapshot: Snapshot[Any]) -> Claim:
    what = (
        wanted.resource
        if rival.resource == wanted.resource
        else f"{wanted.resource} overlaps {rival.resource}, which"
    )
    reason = f"{what} is held by {rival.holder!r} until {iso(rival.expires_at)}"
    if rival.holder == wanted.holder and not rival.is_of(wanted.holder, wanted.job):
        reason += "; that is another job under your name, so wait for it or do something else"
    elif rival.holder == wanted.holder:
        reason += "; that is you or another session of yours, so renew it, or pass takeover to end that claim"
    return Claim(
        False,
        wanted.resource,
        wanted.project,
        rival.holder,
        None,
        rival.expires_at,
        snapshot.mark.position,
        reason,
    )
