"""A file that belongs to a host: read it, change it in memory, and replace it in one step."""

import hashlib
import json
import os
import stat
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from acmi_bus.cli.hosts import json_text, toml_text
from acmi_bus.schemas.errors import Conflict, InvalidArgument

Table = dict[str, Any]

_BOM = "\ufeff"


def private_folder() -> Path:
    """Not under ~/.config, which people keep in dotfiles repositories."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state").absolute() / "acmi-bus"


def short_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:12]


@dataclass
class _Original:
    """What setup remembers of a file, so that `--remove` can put it back."""

    text: str | None  # without acmi-bus; None if there was no file
    folder: str  # the nearest one above it that existed
    written: str = ""  # a digest of what setup wrote


class TextFile:
    """With `blank`, it starts empty whatever is on disk. A `text` of None means no file."""

    def __init__(self, path: Path, *, blank: bool = False) -> None:
        self.path = path
        self.holds_secret = False
        self._found = self.text = None if blank else self._read()
        self._record = private_folder() / "originals" / f"{short_digest(str(path))}.json"
        self._remembered = None if blank else self._recall()
        folder = next(parent for parent in path.parents if parent.exists())
        self._original = _Original(None, self._remembered.folder if self._remembered else str(folder))
        self._holds_ours = True

    def render(self) -> str | None:
        return self.text

    @property
    def changed(self) -> bool:
        return self.render() != self._found or self.is_exposed

    @property
    def is_exposed(self) -> bool:
        return self.holds_secret and self.path.exists() and bool(self.path.stat().st_mode & 0o077)

    def save(self) -> Path | None:
        """Write or remove the file. Returns the backup of what was there; our own secrets get none."""
        if self._read() != self._found:
            raise Conflict(f"{self.path} changed while setup ran; run setup again")
        target, text = self.path.resolve(), self.render()  # keep a link into a dotfiles repository a link
        try:
            backup = None if self._found is None or self.holds_secret else self._back_up(self._found)
            if text is None:
                target.unlink()
                self._remove_new_folders()
            else:
                is_private = self._found is None or self.holds_secret
                _replace(target, text, 0o600 if is_private else stat.S_IMODE(target.stat().st_mode))
            if text is not None and self._holds_ours:
                self._original.written = short_digest(text)
                _replace(self._record, json.dumps(asdict(self._original)), 0o600)
            else:
                self._record.unlink(missing_ok=True)
        except OSError as error:
            raise InvalidArgument(f"cannot write {error.filename or self.path}: {error.strerror}") from error
        return backup

    def _read(self) -> str | None:
        try:
            return self.path.read_bytes().decode()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise InvalidArgument(f"cannot read {self.path}: {error.strerror}") from error
        except UnicodeDecodeError:
            raise InvalidArgument(f"{self.path} is not UTF-8 text; save it as UTF-8") from None

    def _recall(self) -> _Original | None:
        try:
            return _Original(**json.loads(self._record.read_bytes()))
        except OSError, ValueError, TypeError:
            return None

    def _back_up(self, text: str) -> Path:
        name = f"{self.path.name.lstrip('.')}.{time.strftime('%Y%m%d-%H%M%S')}.{short_digest(text)}"
        backup = private_folder() / "backups" / name
        _replace(backup, text, 0o600)
        return backup

    def _remove_new_folders(self) -> None:
        with suppress(OSError):  # a folder that holds something else stays
            for folder in self.path.parents:
                if Path(self._original.folder) not in folder.parents:
                    break
                folder.rmdir()


class ConfigFile(TextFile):
    """JSON, with or without comments, or TOML, by its suffix. Change `data`, and the text follows."""

    def __init__(self, path: Path, *, blank: bool = False) -> None:
        super().__init__(path, blank=blank)
        self._format = toml_text if path.suffix == ".toml" else json_text
        self.data = self._parse(self.text)

    def table(self, *keys: str) -> Table:
        """The table under `keys`, created if it is missing."""
        table = self.data
        for key in keys:
            if table.get(key) is None:
                table[key] = {}
            if not isinstance(table := table[key], dict):
                raise InvalidArgument(f"{self.path}: {key!r} should hold an object; nothing was written")
        return table

    def items(self, *keys: str) -> list[Any]:
        """The list under `keys`, created if it is missing."""
        if not isinstance(items := self.table(*keys[:-1]).setdefault(keys[-1], []), list):
            raise InvalidArgument(f"{self.path}: {'.'.join(keys)} should hold a list; nothing was written")
        return items

    def original(self) -> Table:
        """The data from before setup, or today's if setup remembers none."""
        return self._parse(self._remembered.text if self._remembered else self._found)

    def had(self, *keys: str) -> bool:
        """Whether setup remembers a value under `keys` from before its own changes."""
        return self._remembered is not None and lookup(self.original(), keys) is not None

    def prune(self, keys: Sequence[str]) -> None:
        """Drop the containers along `keys` that are empty and that the user did not have."""
        for length in range(len(keys), 0, -1):
            path = keys[:length]
            if lookup(self.data, path) in ({}, []) and not self.had(*path):
                del lookup(self.data, path[:-1])[path[-1]]

    def remember_original(self, take_out: Callable[[ConfigFile], None]) -> None:
        """Call it before adding to `data`. `take_out` removes what is ours from a file's data."""
        self._original.text = self._without_ours(take_out)
        self.data = self._parse(self.text)

    def restore(self, take_out: Callable[[ConfigFile], None], *, completely: bool = True) -> None:
        self.text = self._original.text = self._without_ours(take_out)
        self.data = self._parse(self.text)
        self._holds_ours = not completely

    def render(self) -> str | None:
        if self.data == self._parse(self.text):
            return self.text
        text = self.text or ""
        try:
            edited: str = self._format.edit(text.removeprefix(_BOM), self.data)
        except ValueError as error:
            raise InvalidArgument(f"{self.path}: {error}. Nothing was written") from None
        return _BOM + edited if text.startswith(_BOM) else edited

    def _without_ours(self, take_out: Callable[[ConfigFile], None]) -> str | None:
        take_out(self)
        text, remembered = self.render(), self._remembered
        if text == self.text or text is None:
            return text
        untouched = remembered and remembered.written == short_digest(self.text or "")
        if remembered and untouched and self._parse(remembered.text) == self.data:
            return remembered.text
        had_file = remembered.text is not None if remembered else self.path.is_symlink()
        return text if had_file or text.strip("{} \t\r\n") else None

    def _parse(self, text: str | None) -> Table:
        try:
            data = self._format.loads((text or "").removeprefix(_BOM))
        except ValueError as error:
            name = "TOML" if self._format is toml_text else "JSON"
            raise InvalidArgument(f"{self.path} is not valid {name}: {error}; nothing was written") from None
        if not isinstance(data, dict):
            raise InvalidArgument(f"{self.path} should hold a JSON object; nothing was written")
        return data


def lookup(data: Any, keys: Sequence[str]) -> Any:
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data


def _replace(path: Path, text: str, mode: int) -> None:
    if path.is_relative_to(folder := private_folder()) or path.is_relative_to(folder.resolve()):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (folder / ".gitignore").write_text("*\n")  # some people's whole home is a repository
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            # A lone surrogate can only be inside a JSON string, where its backslash form means the same.
            file.write(text.encode(errors="backslashreplace"))
            file.flush()
            os.fsync(descriptor)
        Path(name).chmod(mode)
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)
