"""Makes the memories of some Markdown files equal to what the files now say.

A memory's id comes from its file and its point, so a repeat knows what is here already. It also knows what
someone has deleted or replaced since, and does not bring that back.
"""

import os
from collections.abc import Iterator, Sequence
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
from acmi_bus.bus.memory.markdown_points import points_in
from acmi_bus.bus.memory.records import Record
from acmi_bus.bus.memory.results import MarkdownReport
from acmi_bus.bus.memory.storing import Proposal
from acmi_bus.bus.redis import reads, together
from acmi_bus.schemas import limits
from acmi_bus.schemas.errors import InvalidArgument, NotFound, TooLarge
from acmi_bus.schemas.memory import MemoryClass, MemoryStored, MemoryUpdated, MemoryWithdrawn

_SUFFIXES = (".md", ".markdown", ".mdc")
_OTHERS_FOLDERS = ("node_modules", "venv", "site-packages", "vendor")
_TOOLS_FOLDERS = (".claude", ".cursor", ".github")  # of the hidden ones, only these are read
_CONVENTIONS = ("claude", "agents", "agent", "gemini", "contributing", "conventions", "copilot-instructions")
_FILES, _FILE_BYTES, _POINTS = 5_000, limits.MIB // 2, 50_000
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
        files = _Files(root.resolve() if root and project else None, project, memory_class, context)
        # Everything is read before anything is written, so a bad file changes nothing.
        await anyio.to_thread.run_sync(files.read, paths)
        before: dict[str, Record] = {}
        for source, is_folder in files.named:
            before |= await self._imported(records.source_row(project, source) + "\t" * (not is_folder))
        by_source: dict[str, list[Record]] = {}
        for point, record in before.items():
            if point not in files.points and files.speaks_for(source := record["provenance"]["source"]):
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


class _Files:
    def __init__(
        self, root: Path | None, project: str | None, memory_class: MemoryClass | None, context: str | None
    ) -> None:
        self.points: dict[str, Proposal] = {}  # by the id that each would first get
        self.named: list[tuple[str, bool]] = []  # the source of each path given, and whether it is a folder
        self.sources: set[str] = set()
        self._root, self._project, self._class, self._context = root, project, memory_class, context

    def read(self, paths: Sequence[Path]) -> None:
        files: dict[Path, None] = {}
        for path in (path.expanduser().resolve() for path in paths):
            if not path.exists():
                raise NotFound(f"there is no file or folder {path}; nothing was imported")
            for file in _markdown_in(path) if path.is_dir() else [path]:
                files[file] = None
                if len(files) > _FILES:
                    raise TooLarge(f"{path} has over {_FILES:,} Markdown files; name its folders in turn")
            source = self._source(path)
            self.named.append(
                (f"{source.rstrip('/')}/".removeprefix("./") if path.is_dir() else source, path.is_dir())
            )
        for file in files:
            self._add(file)

    def speaks_for(self, source: str) -> bool:
        """Whether that file was read, or is gone. A folder's walk passes over some that can be named."""
        if source in self.sources:
            return True
        folders = (name for name, is_folder in self.named if is_folder)
        is_under = any(
            source.startswith(name) and (name or not Path(source).is_absolute()) for name in folders
        )
        return is_under and not Path(self._root or "", source).exists()

    def _source(self, path: Path) -> str:
        """From the root, so that a project's worktrees agree."""
        named = path.relative_to(self._root) if self._root and path.is_relative_to(self._root) else path
        return os.fsencode(named.as_posix()).decode(errors="replace")

    def _add(self, file: Path) -> None:
        self.sources.add(source := self._source(file))
        is_conventions = file.name.lower().partition(".")[0] in _CONVENTIONS or file.suffix == ".mdc"
        memory_class = self._class or ("procedural" if is_conventions else "semantic")
        for point in points_in(_text_of(file)):
            heading = {"heading": " > ".join(point.headings)} if point.headings else {}
            provenance = {"source": source, **heading, "imported": True}
            given = {"content": point.content, "provenance": provenance, "context": self._context}
            proposal = Proposal.of(given | {"memory_class": memory_class}, self._project)
            self.points[f"md-{proposal.request}"] = proposal
        if len(self.points) > _POINTS:
            raise TooLarge(f"these files have over {_POINTS:,} points; import them in parts")


def _markdown_in(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise InvalidArgument(f"{error.filename} cannot be read ({error.strerror}); nothing was imported")

    for parent, folders, names in folder.walk(on_error=refuse):
        is_read = (name for name in folders if name in _TOOLS_FOLDERS or not name.startswith("."))
        # A repository or a worktree inside this one has its own notes.
        folders[:] = sorted(
            name for name in is_read if name not in _OTHERS_FOLDERS and not (parent / name / ".git").exists()
        )
        files = (parent / name for name in sorted(names) if not name.startswith("."))
        yield from (file for file in files if file.suffix.lower() in _SUFFIXES and not file.is_symlink())


def _text_of(file: Path) -> str:
    try:
        if not file.is_file() or file.stat().st_size > _FILE_BYTES:
            raise InvalidArgument(f"{file} is not a file of at most 512 KiB; nothing was imported")
        if "\0" not in (text := file.read_text(encoding="utf-8-sig")):
            return text
    except OSError as error:
        raise InvalidArgument(f"{file} cannot be read ({error.strerror}); nothing was imported") from None
    except UnicodeDecodeError:
        pass
    raise InvalidArgument(f"{file} is not UTF-8, or holds NUL bytes; save it as UTF-8. Nothing was imported")
