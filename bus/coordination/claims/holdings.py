"""The view of claims. One past its expiry counts for nothing, and stays here until its lapse is logged."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic_core import from_json

from acmi_bus.bus.coordination.claims import resources
from acmi_bus.bus.core import Change, Condition, Draft, Entry, Projection, Snapshot
from acmi_bus.bus.core.indexes import padded
from acmi_bus.bus.core.listener import DEADLINES
from acmi_bus.bus.mail.notices import notice
from acmi_bus.bus.redis import Read, reads
from acmi_bus.schemas import ids
from acmi_bus.schemas.coordination import (
    ClaimAcquired,
    ClaimLapsed,
    ClaimReleased,
    ClaimRenewed,
    ClaimRow,
    ClaimsRenewed,
    Outcome,
)
from acmi_bus.schemas.times import iso

CLAIMS = "acmi-bus:claims"  # hash: name -> Holding
FENCES = "acmi-bus:claims:fences"  # hash: fence -> Holding
EXPIRIES = "acmi-bus:claims:expiries"  # rows: expiry, name
PATHS = "acmi-bus:claims:paths"  # rows: fixed folder, name

# hash: work resource -> the fences of the paths claimed for it
_PATHS_OF_WORK = "acmi-bus:claims:paths-of-work"
_TAKEN_AWAY = "acmi-bus:claims:taken-away"  # set: the fences of the claims that a person has ended

FREED = "#freed"  # wakes those who wait for a claim or for work

_ANY_PATH = "the paths of any project"

holdings = Projection()


def held_key(agent: str) -> str:
    return f"acmi-bus:claims:of:{agent}"  # sorted set: name -> expiry


def name_of(resource: str, project: str | None) -> str:
    """Only a path belongs to a project; on anything else the project is a label."""
    return f"{resource}\t{project or ''}" if resource.startswith(resources.PATH) else resource


def subject_of(name: str) -> str:
    return f"the claim on {name}"


def project_subject(project: str | None) -> str:
    return f"the paths of project {ids.project_in(project) or '(none)'}"


def subjects_of(resource: str, project: str | None) -> list[str]:
    """What a grant or a renewal moves. Paths overlap, so all those of a project are decided in turn."""
    own = subject_of(name_of(resource, project))
    return [own, _ANY_PATH, project_subject(project)] if resource.startswith(resources.PATH) else [own]


def rival_subjects(resource: str, project: str | None) -> list[str]:
    """What must not move before a grant. A path with no project conflicts with every project's."""
    subjects = subjects_of(resource, project)
    return [project_subject(None) if project and subject == _ANY_PATH else subject for subject in subjects]


@dataclass(frozen=True)
class Holding:
    resource: str
    project: str | None
    holder: str
    fence: str
    ttl_ms: int
    acquired_at: int
    expires_at: int
    work: str | None = None  # of a path: the item that it was claimed for
    job: str | None = None  # which of its holder's jobs took it

    @classmethod
    def parse(cls, stored: bytes) -> Holding:
        return cls(**from_json(stored))

    @property
    def name(self) -> str:
        return name_of(self.resource, self.project)

    @property
    def subject(self) -> str:
        return subject_of(self.name)

    @property
    def renew_at(self) -> float:
        """Halfway, which leaves the other half to outlast an outage."""
        return self.expires_at - self.ttl_ms / 2

    def still_held(self, snapshot: Snapshot[Any]) -> Condition:
        ends_with = [subject_of(resources.WORK + self.work)] if self.work else []
        return snapshot.unchanged(self.subject, *ends_with, before_ms=self.expires_at)

    @property
    def identity(self) -> dict[str, Any]:
        """The fields that every event of this claim has."""
        return {"resource": self.resource, "project": self.project, "holder": self.holder}

    def is_of(self, agent: str | None, job: str | None) -> bool:
        """A job has the claims that it took, and that on its work item, whose fence is the job's name."""
        is_its_item = job == self.fence and self.resource.startswith(resources.WORK)
        return self.holder == agent and (job in (None, self.job) or is_its_item)

    def is_in(self, project: str | None) -> bool:
        """True of any claim for None or "*"."""
        return ids.project_in(project) in (None, ids.project_in(self.project))

    def row(self) -> ClaimRow:
        row: ClaimRow = {
            "resource": self.resource,
            "holder": self.holder,
            "acquired_at": self.acquired_at,
            "expires_at": self.expires_at,
        }
        if self.project:
            row["project"] = self.project
        if self.work:
            row["work_id"] = self.work
        return row

    def ending(
        self, snapshot: Snapshot[Any], outcome: Outcome | None = None, by: str | None = None
    ) -> Change:
        """A release; or, past its expiry, the lapse and the mail that tells its holder."""
        conditions, is_work = [snapshot.unchanged(self.subject)], self.resource.startswith(resources.WORK)
        if snapshot.now_ms < self.expires_at:
            released = ClaimReleased(**self.identity, outcome=outcome if is_work else None, by=by)
            return Change([released], conditions, [self.subject], essential=True)
        mail = notice(
            f"agent:{self.holder}",
            [self.holder],
            kind="claim-lapsed",
            summary=f"Your claim on {self.resource} lapsed at {iso(self.expires_at)}, "
            "and others may take it. Acquire it again before you go on.",
            payload=self.row(),
        )
        events = [ClaimLapsed(**self.identity, outcome="lapsed" if is_work else None), *mail.events]
        return Change(events, conditions, [self.subject], mail.adopt, essential=True)

    def taken_away(self, snapshot: Snapshot[Any], person: str, why: str = "") -> Change:
        """A person ends it, and its holder is told."""
        summary = f"{person} freed your claim on {self.resource}{why}. Stop work on it."
        mail = notice(
            f"agent:{self.holder}", [self.holder], source=person, kind="claim-freed", summary=summary
        )
        return Change.join([self.ending(snapshot, "given_back", person), mail])


def read_holding(name: str) -> Read[Holding | None]:
    """Lapsed or not, as in the reads below."""
    return reads.field(CLAIMS, name, Holding.parse)


def holding_by_fence(fence: str) -> Read[Holding | None]:
    return reads.field(FENCES, ids.label(fence, "fence"), Holding.parse)


def read_holdings_in_order(names: Sequence[str]) -> Read[list[Holding | None]]:
    return reads.fields(CLAIMS, names, Holding.parse)


def read_holdings(names: Sequence[str]) -> Read[list[Holding]]:
    return read_holdings_in_order(names).then(lambda found: list(filter(None, found)))


def was_taken_away(fence: str) -> Read[bool]:
    return reads.test("SISMEMBER", _TAKEN_AWAY, fence)


def live_names(agent: str, now_ms: int, count: int) -> Read[list[str]]:
    """Of an agent's claims, soonest to expire first."""
    return reads.names("ZRANGE", held_key(agent), now_ms, "+inf", "BYSCORE", "LIMIT", 0, count)


def live_in(snapshot: Snapshot[list[Holding]]) -> list[Holding]:
    return [claim for claim in snapshot.value if claim.expires_at > snapshot.now_ms]


def live_row(claim: Holding | None, now_ms: int) -> ClaimRow | None:
    return claim.row() if claim and claim.expires_at > now_ms else None


def fence_of(entry: Entry) -> str:
    return f"{entry.position}-{entry.stamp}"


def _rows(claim: Holding) -> list[tuple[str, str]]:
    rows = [(EXPIRIES, f"{padded(claim.expires_at)}\t{claim.name}")]
    if claim.resource.startswith(resources.PATH):
        folder = resources.fixed_folders(claim.resource)[-1]
        rows.append((PATHS, f"{folder}\t{claim.name}"))
    return rows


def _put(view: Draft, claim: Holding) -> None:
    view.wake(DEADLINES)
    stored = {name: value for name, value in vars(claim).items() if value or name != "job"}
    view.put(CLAIMS, claim.name, stored)
    view.put(FENCES, claim.fence, stored)
    view.index(held_key(claim.holder), claim.name, claim.expires_at)
    for key, row in _rows(claim):
        view.index(key, row)


def _take_out(view: Draft, named: Mapping[str, Any]) -> Holding | None:
    stored = view.get(CLAIMS, name_of(named["resource"], named.get("project")))
    if stored is None:
        return None
    claim = Holding(**stored)
    view.remove(CLAIMS, claim.name)
    view.remove(FENCES, claim.fence)
    view.unindex(held_key(claim.holder), claim.name)
    for key, row in _rows(claim):
        view.unindex(key, row)
    return claim


@holdings.on(ClaimAcquired)
def _acquire(view: Draft, entry: Entry) -> None:
    # Whatever claim came before was ended by an event of its own.
    data, ttl_ms = entry.data, entry.data["ttl_ms"]
    identity = data["resource"], data.get("project"), data["holder"]
    term = ttl_ms, entry.at, entry.at + ttl_ms
    _put(view, Holding(*identity, fence_of(entry), *term, data.get("work"), data.get("job")))
    if "work" in data:
        item = resources.WORK + data["work"]
        view.put(_PATHS_OF_WORK, item, [*view.get(_PATHS_OF_WORK, item, ()), fence_of(entry)])


def _paths_of(view: Draft, resource: str) -> list[Holding]:
    """Those claimed for a work item, and still held."""
    fences = view.get(_PATHS_OF_WORK, resource, ()) if resource.startswith(resources.WORK) else ()
    return [Holding(**stored) for fence in fences if (stored := view.get(FENCES, fence))]


@holdings.on(ClaimRenewed, ClaimsRenewed)
def _renew(view: Draft, entry: Entry) -> None:
    for renewal in entry.data.get("claims") or [entry.data]:
        paths = [vars(path) for path in _paths_of(view, renewal["resource"]) if path.expires_at > entry.at]
        for named in (renewal, *paths):
            if claim := _take_out(view, named):
                _put(view, replace(claim, ttl_ms=renewal["ttl_ms"], expires_at=entry.at + renewal["ttl_ms"]))


@holdings.on(ClaimReleased, ClaimLapsed)
def _end(view: Draft, entry: Entry) -> None:
    for named in (entry.data, *map(vars, _paths_of(view, entry.data["resource"]))):
        if (claim := _take_out(view, named)) and entry.data.get("by"):
            view.add(_TAKEN_AWAY, claim.fence)
    view.remove(_PATHS_OF_WORK, entry.data["resource"])
    view.wake(FREED)
