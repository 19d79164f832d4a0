"""Finds and reads the Markdown files of an import, and proposes a memory for each of their points."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from acmi_bus.bus.memory.markdown_points import points_in
from acmi_bus.bus.memory.storing import Proposal
from acmi_bus.schemas import limits
from acmi_bus.schemas.errors import InvalidArgument, NotFound, TooLarge
from acmi_bus.schemas.memory import MemoryClass

_SUFFIXES = (".md", ".markdown", ".mdc")
_OTHERS_FOLDERS = ("node_modules", "venv", "site-packages", "vendor")
_TOOLS_FOLDERS = (".claude", ".cursor", ".github")  # of the hidden ones, only these are read
_CONVENTIONS = ("claude", "agents", "agent", "gemini", "contributing", "conventions", "copilot-instructions")
_FILES, _FILE_BYTES, _POINTS = 5_000, limits.MIB // 2, 50_000


class MarkdownFiles:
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

    def covers(self, source: str) -> bool:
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
