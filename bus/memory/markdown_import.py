"""Makes the memories of some Markdown files equal to what the files now say.

A memory's id comes from its file and its point, so a repeat knows what is here already. It also knows what
someone has deleted or replaced since, and does not bring that back.
"""

from collections.abc import Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import NamedTuple

import anyio.to_thread

from acmi_bus.bus.core import Capability, Change, Part
from acmi_bus.bus.core.chunks import chunks, slices
from acmi_bus.bus.core.indexes import rows_between
from acmi_bus.bus.memory import keys, records, statements
from acmi_bus.bus.memory.adapting import supersession
from acmi_bus.bus.memory.graph import Edges
from acmi_bus.bus.memory.markdown_files import MarkdownFiles
from acmi_bus.bus.memory.records import Record
from acmi_bus.bus.memory.results import MarkdownReport
from acmi_bus.bus.redis import reads, together
from acmi_bus.schemas import limits
from acmi_bus.schemas.memory import MemoryClass, MemoryStored, MemoryUpdated, MemoryWithdrawn

_STEPS_PER_WRITE = 100
_LEAST_OVERLAP = 0.5
_COMPARED = 200  # of a file's points that went, for each that came
_LEFT = "leftSource"  # in the provenance of a memory that an import retired


class _Step(NamedTuple):
    """A point that came, one that went, or an edit."""

    new: MemoryStored | None
    old: Record | None


class MarkdownImport(Capability):
    _edges = Part(Edges)

    async def run(
        self,
        paths: Sequence[Path],
        root: Path | None,
        memory_class: MemoryClass | None,
        context: str | None,
        dry_run: bool,
    ) -> MarkdownReport:
        self._caller.check_writer()
        project = self._caller.project
        files = MarkdownFiles(root.resolve() if root and project else None, project, memory_class, context)
        # Everything is read before anything is written, so a bad file changes nothing.
        await anyio.to_thread.run_sync(files.read, paths)
        before: dict[str, Record] = {}
        for source, is_folder in files.named:
            before |= await self._imported(records.source_row(project, source) + "\t" * (not is_folder))
        by_source: dict[str, list[Record]] = {}
        for point, record in before.items():
            if point not in files.points and files.covers(source := record["provenance"]["source"]):
                by_source.setdefault(source, []).append(record)
        absent = [point for point in files.points if point not in before]
        new_ids = await self._free_ids(absent)
        steps = []
        for point in filter(new_ids.__contains__, absent):
            fields = files.points[point].fields
            old = _take_likest(fields["content"], by_source.get(fields["provenance"]["source"], []))
            steps.append(_Step(MemoryStored(key=keys.subject(new_ids[point]), **fields), old))
        steps += [_Step(None, old) for gone in by_source.values() for old in gone]
        for batch in () if dry_run else chunks(steps, _size, _STEPS_PER_WRITE, limits.BATCH_BYTES // 8):
            await self._write(partial(self._decide, batch))
        return MarkdownReport(
            files=len(files.sources),
            added=sum(old is None for _, old in steps),
            changed=sum(bool(new and old) for new, old in steps),
            removed=sum(new is None for new, _ in steps),
            unchanged=len(files.points) - len(absent),
            skipped=len(absent) - len(new_ids),
            masked=sum(files.points[point].masked for point in new_ids),
        )

    async def _imported(self, prefix: str) -> dict[str, Record]:
        """The current memories of the sources that start so, by their point."""
        found: dict[str, Record] = {}
        after = prefix
        while rows := await self._get(
            rows_between(keys.SOURCES, after, f"{prefix}\U0010ffff", limits.PAGE_ROWS)
        ):
            stored = await self._get(records.read_all([row.last for row in rows]))
            found |= {record["id"].partition(".")[0]: record for record in stored if record}
            after = rows[-1]
        return found

    async def _free_ids(self, points: Sequence[str]) -> dict[str, str]:
        """For each point that may be stored. One that left its file and has come back gets a new id."""
        free: dict[str, str] = {}
        for some in slices(points, limits.PAGE_ROWS):
            waiting, returns = list(some), count()
            while waiting:
                suffix = f".{number}" if (number := next(returns)) else ""
                ids = [point + suffix for point in waiting]
                used, stored = await self._get(
                    together(reads.are_scored(keys.CHANGES, ids), records.read_all(ids))
                )
                free |= {
                    point: point + suffix for point, is_used in zip(waiting, used, strict=True) if not is_used
                }
                left = zip(waiting, stored, strict=True)
                waiting = [point for point, record in left if record and _LEFT in record["provenance"]]
        return free

    async def _decide(self, steps: Sequence[_Step]) -> Change:
        """What another import has done meanwhile is left out."""
        new_ids = [keys.memory_id(new.key) for new, _ in steps if new]
        old_ids = [old["id"] for _, old in steps if old]
        used = reads.are_scored(keys.CHANGES, new_ids) if new_ids else reads.constant([])
        snapshot = await self._read(together(used, records.read_all(old_ids)))
        taken = {memory_id for memory_id, is_used in zip(new_ids, snapshot.value[0], strict=True) if is_used}
        current = {record["id"]: record for record in snapshot.value[1] if record and "retired" not in record}
        changes: list[Change] = [Change([], [snapshot.unchanged(*map(keys.subject, [*new_ids, *old_ids]))])]
        for new, was in steps:
            if new and keys.memory_id(new.key) not in taken:
                changes.append(Change([new]))
            if old := current.get(was["id"]) if was else None:
                patch = {"provenance": old["provenance"] | {_LEFT: True}}
                changes.append(Change([MemoryUpdated(key=keys.subject(old["id"]), patch=patch)]))
                if new:
                    changes.append(
                        await supersession(self._edges, keys.memory_id(new.key), old["id"], snapshot)
                    )
                else:
                    changes.append(Change([MemoryWithdrawn(memory=old["id"])]))
        return Change.join(changes)


def _size(step: _Step) -> int:
    return len(step.new.content) if step.new else 0


def _take_likest(content: str, gone: list[Record]) -> Record | None:
    """Removes from `gone` the point of which this is an edit, if there is one."""
    if not gone:
        return None
    new = statements.read(content)
    overlaps = [statements.overlap(new, statements.read(old["content"])) for old in gone[:_COMPARED]]
    return gone.pop(overlaps.index(best)) if (best := max(overlaps)) >= _LEAST_OVERLAP else None
