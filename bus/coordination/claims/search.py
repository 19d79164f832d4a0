"""Finding claims: those in the way of a resource, those of an agent, and all of them."""

from typing import Any

from acmi_bus.bus.coordination.claims import resources
from acmi_bus.bus.coordination.claims.holdings import (
    EXPIRIES,
    PATHS,
    Holding,
    held_key,
    holding_by_fence,
    live_in,
    live_names,
    name_of,
    read_holding,
    read_holdings,
)
from acmi_bus.bus.core import Capability, Snapshot
from acmi_bus.bus.core.indexes import IndexRow, padded, page_of, row_after, rows_between, rows_under
from acmi_bus.bus.redis import each, reads
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.coordination import ClaimRow
from acmi_bus.schemas.errors import Conflict, Fenced, InvalidArgument, TooLarge
from acmi_bus.schemas.paging import Page
from acmi_bus.schemas.times import iso

_MANY_FILES = 4
_ROWS_FOR_A_FILE = 10  # about as many can be read in the time of one file's own search


def _may_meet(project: str | None, other: str | None) -> bool:
    return len({ids.project_in(project), ids.project_in(other)} - {None}) < 2


class ClaimSearch(Capability):
    async def rivals(
        self, resource: str, project: str | None, *, fresh: bool = True
    ) -> Snapshot[list[Holding]]:
        """The claims that overlap a resource, lapsed or not."""
        if not resource.startswith(resources.PATH):
            return await self._read(read_holdings([resource]), fresh=fresh)
        *above, own = resources.fixed_folders(resource)
        count = limits.SCANNED_ROWS
        around = [rows_under(PATHS, folder, count) for folder in above]
        # "0" is the character after "/".
        around.append(rows_between(PATHS, own, f"{own[:-1]}0" if own else None, count))
        snapshot = await self._read(each(around), fresh=fresh)
        if any(len(rows) == count for rows in snapshot.value):
            raise TooLarge(
                f"{count:,} claims or more lie around {resource}; claim something narrower", field="resource"
            )
        nearby = [row.split("\t")[1:] for rows in snapshot.value for row in rows]
        names = [
            name_of(other, its_project)
            for other, its_project in nearby
            if _may_meet(project, its_project) and resources.overlap(resource, other)
        ]
        # A decision must rest on the earlier of the two reads.
        return Snapshot(await self._get(read_holdings(names), fresh=False), snapshot.mark, snapshot.now_ms)

    async def near_a_claim(self, files: dict[str, str], project: str | None) -> dict[str, str]:
        """Those of these files' resources that may have rivals. For many, one read rules out most."""
        count = min(len(files) * _ROWS_FOR_A_FILE, limits.SCANNED_ROWS)
        if (
            len(files) < _MANY_FILES
            or len(rows := await self._get(rows_between(PATHS, "", None, count))) == count
        ):
            return files
        claims = [row.split("\t")[1:] for row in rows]
        chains = [resources.fixed_folders(other) for other, its in claims if _may_meet(project, its)]
        claimed, above = {chain[-1] for chain in chains}, {folder for chain in chains for folder in chain}
        return {
            path: file
            for path, file in files.items()
            if (folders := resources.fixed_folders(file))[-1] in above or not claimed.isdisjoint(folders)
        }

    async def own(
        self, resource: str | None, agent: str | None, project: str | None, fence: str | None
    ) -> tuple[Snapshot[Any], Holding | None]:
        """The caller's claim, lapsed or not. Refused if the one that it names is live and another's."""
        if resource is not None:
            resource = resources.normalised(resource)
            snapshot = await self._read(read_holding(name_of(resource, project or self._caller.project)))
        elif fence is not None:
            snapshot = await self._read(holding_by_fence(fence))
        else:
            raise InvalidArgument("is required, unless you give the claim's fence", field="resource")
        claim = snapshot.value
        by_fence_alone = fence is not None and agent is None and not self._caller.bound
        holder = None if by_fence_alone else self._caller.acting_as(agent)

        def is_own(found: Holding) -> bool:
            if fence is None:
                return found.is_of(holder, self._caller.job_of(holder))
            return holder in (None, found.holder) and fence == found.fence

        if claim and is_own(claim):
            return snapshot, claim
        if resource and resource.startswith(resources.PATH):
            # The project need not be repeated, nor its letter case.
            later = await self._in_any_project(resource, holder, fence)
            elsewhere = [
                found for found in later.value if is_own(found) and _may_meet(project, found.project)
            ]
            if len(elsewhere) > 1:
                raise InvalidArgument(f"is required, because you hold {resource} in several", field="project")
            if elsewhere:
                return later, elsewhere[0]
        if claim is None or claim.expires_at <= snapshot.now_ms:
            return snapshot, None
        held = f"{claim.resource} is held by {claim.holder!r} until {iso(claim.expires_at)}"
        if fence not in (None, claim.fence):
            raise Fenced(f"is not that of the current claim; {held}", field="fence")
        raise Conflict(f"{held}; only the holder can renew or release it", field="agent")

    async def _in_any_project(
        self, resource: str, holder: str | None, fence: str | None
    ) -> Snapshot[list[Holding]]:
        if fence is not None:
            by_fence = holding_by_fence(fence)
            return await self._read(
                by_fence.then(lambda claim: [claim] if claim and claim.resource == resource else [])
            )
        names = await self._get(reads.names("ZRANGE", held_key(holder or ""), -limits.SCANNED_ROWS, -1))
        return await self._read(read_holdings([name for name in names if name.startswith(f"{resource}\t")]))

    async def held_by(self, agent: str) -> Snapshot[list[Holding]]:
        """An agent's live claims, or a job's: of the 1,000 that expire soonest, if it has more."""
        names = await self._engine.views.read_now(lambda now_ms: live_names(agent, now_ms, limits.PAGE_ROWS))
        snapshot = await self._read(read_holdings(names.value), fresh=False)
        job = self._caller.job_of(agent)
        snapshot.value = [claim for claim in live_in(snapshot) if claim.is_of(agent, job)]
        return snapshot

    async def listed(
        self, holder: str | None, project: str | None, resource: str | None, limit: int, cursor: str | None
    ) -> Page[ClaimRow]:
        """A filter looks at a bounded number of claims, so even a short page may have a cursor."""
        after, views = row_after(cursor), self._engine.views
        scanned = (
            limit if holder is None and project is None and not self._caller.project else limits.PAGE_ROWS
        )
        if resource is not None:
            rivals = (await self.rivals(resource, project or self._caller.project)).value
            rows = sorted(IndexRow(f"{padded(claim.expires_at)}\t{claim.name}") for claim in rivals)
            found, project = [row for row in rows if row > after][: scanned + 1], None
        else:
            found = (
                await views.read_now(
                    lambda now_ms: rows_between(EXPIRIES, max(after, padded(now_ms)), None, scanned + 1)
                )
            ).value
        names = [row.after_number for row in found]
        snapshot = await self._read(read_holdings(names))
        wanted = {
            claim.name: claim.row()
            for claim in live_in(snapshot)
            if holder in (None, claim.holder)
            and (claim.is_in(project) if project else bool(resource) or self._caller.sees(claim.project))
        }
        return page_of(found, list(map(wanted.get, names)), scanned).first(limit)
